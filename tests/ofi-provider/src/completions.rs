//! Follows each operation from its posting until the user has read its last completion.

use std::collections::BTreeMap;
use std::ffi::c_int;

use ofi_sys::{FI_ADDR_NOTAVAIL, FI_MULTI_RECV, fi_addr_t};

use crate::memory::Lent;
use crate::regions::{Buffer, Descriptor};
use crate::require;

/// Names an operation: the address of its context.
pub type Context = usize;

/// An entry of the completion queue.
#[derive(Clone, Copy)]
pub struct Completion {
    pub context: Context,
    pub flags: u64,
    pub len: usize,
    pub address: usize,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
    /// 0, or the code of an entry for `fi_cq_readerr`.
    pub error: c_int,
}

impl Completion {
    pub fn new(context: Context, flags: u64) -> Self {
        let source = FI_ADDR_NOTAVAIL;
        Self { context, flags, len: 0, address: 0, data: 0, tag: 0, source, error: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Send,
    Receive,
    MultiReceive,
}

struct Operation {
    class: Class,
    context: Lent,
    scribble: Vec<u8>,
    region: Option<Descriptor>,
    /// Completions that were promised and that the user has not read.
    unread: usize,
    /// Whether more may be promised.
    open: bool,
    cancelled: Option<Completion>,
}

impl Operation {
    fn check_context(&self) {
        let mut now = Vec::new();
        self.context.read(None, &mut now);
        let address = self.context.address();
        require!(now == self.scribble, "the context at {address:#x} was written to while in use");
    }
}

pub struct Completions {
    operations: BTreeMap<Context, Operation>,
    finished: Vec<Completion>,
    random: fastrand::Rng,
}

impl Completions {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { operations: BTreeMap::new(), finished: Vec::new(), random }
    }

    /// True once in `times` calls, at random.
    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    pub fn sends(&self) -> usize {
        self.operations.values().filter(|operation| operation.class == Class::Send).count()
    }

    pub fn receives(&self) -> usize {
        self.operations.len() - self.sends()
    }

    pub fn uses(&self, region: Descriptor) -> bool {
        self.operations.values().any(|operation| operation.region == Some(region))
    }

    pub fn is_empty(&self) -> bool {
        self.finished.is_empty()
    }

    /// Takes over an operation's context.
    pub fn begin(&mut self, class: Class, context: Lent, buffer: Buffer) -> Context {
        let address = context.address();
        require!(address != 0, "an operation has no context, which FI_CONTEXT2 requires");
        let nearby = address.saturating_sub(context.len() - 1)..address + context.len();
        require!(
            self.operations.range(nearby).next().is_none(),
            "the context at {address:#x} overlaps that of an operation still in progress"
        );
        let scribble: Vec<u8> = (0..context.len()).map(|_| self.random.u8(1..)).collect();
        context.write(None, &scribble);
        let (region, cancelled) = (buffer.region, None);
        let operation =
            Operation { class, context, scribble, region, unread: 0, open: true, cancelled };
        self.operations.insert(address, operation);
        address
    }

    /// Promises one call of [`Self::finish`], and says whether it is the operation's last.
    pub fn promise(&mut self, context: Context, last: bool) {
        let operation = self.operation(context);
        operation.unread += 1;
        operation.open = !last;
    }

    pub fn finish(&mut self, completion: Completion) {
        self.finished.push(completion);
    }

    /// Ends a receive with `entry`, which follows the messages that it has already taken.
    pub fn cancel(&mut self, entry: Completion) {
        let operation = self.operation(entry.context);
        if operation.unread == 0 {
            self.promise(entry.context, true);
            self.finish(entry);
        } else {
            operation.cancelled = Some(entry);
        }
    }

    /// Any finished entry that is not an error.
    pub fn take(&mut self) -> Option<Completion> {
        self.take_where(|completion| completion.error == 0)
    }

    pub fn take_error(&mut self) -> Option<Completion> {
        self.take_where(|completion| completion.error != 0)
    }

    pub fn has_error(&self) -> bool {
        self.finished.iter().any(|completion| completion.error != 0)
    }

    fn take_where(&mut self, wanted: impl Fn(&Completion) -> bool) -> Option<Completion> {
        let count = self.finished.len();
        let start = self.random.usize(..count.max(1));
        let index = (start..count).chain(0..start).find(|&index| wanted(&self.finished[index]))?;
        let mut completion = self.finished.swap_remove(index);
        self.account_for(&mut completion);
        Some(completion)
    }

    fn account_for(&mut self, completion: &mut Completion) {
        let (context, release_apart) = (completion.context, self.one_in(2));
        let operation = self.operation(context);
        operation.check_context();
        operation.unread -= 1;
        if operation.unread > 0 {
            return;
        }
        if let Some(entry) = operation.cancelled.take() {
            return self.cancel(entry);
        }
        if operation.open {
            return;
        }
        if operation.class == Class::MultiReceive && completion.flags & FI_MULTI_RECV == 0 {
            // Providers differ: the release rides on the last message, or has its own entry.
            if release_apart && completion.error == 0 {
                self.promise(context, true);
                return self.finish(Completion::new(context, FI_MULTI_RECV));
            }
            completion.flags |= FI_MULTI_RECV;
        }
        self.operations.remove(&context);
    }

    fn operation(&mut self, context: Context) -> &mut Operation {
        self.operations.get_mut(&context).expect("an operation outlives its completions")
    }
}

impl Drop for Completions {
    /// Unfinished operations own their contexts until the endpoint closes.
    fn drop(&mut self) {
        self.operations.values().for_each(Operation::check_context);
    }
}
