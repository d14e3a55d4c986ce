//! Messages without a request's bookkeeping, for a binding that has a table of requests of its own.
//!
//! Nothing on the short way here needs dropping, which keeps its values in registers.
//! This is internal to rankwire's crates, and may change in any release.

use gpu_attr::{Attributes, MemoryKind};
use rankwire_core::{Envelope, Landed, Operation, Started};

use super::brief::{Plain, running};
use super::{Call, Inbound, NONBLOCKING, Outbound};
use crate::buffer::{Lend, LendMut, Loan};
use crate::progress::{Entered, Step};
pub use crate::request::binding::{has_ended, wait_any_or, wake};
use crate::request::{Flight, Held, Running};
use crate::{Buffer, BufferMut, Communicator, RawBuffer, Request, Result, Source, Status, Tag};

/// Memory of any kind, for one message. The drivers are asked about it once, whichever way it goes.
pub struct Range {
    address: usize,
    len: usize,
    /// Ordinary host memory has this in place of attributes, which cost more to store.
    is_plain: bool,
    attributes: Option<Attributes>,
}

impl Range {
    /// Wraps `len` bytes at `address`, whose provenance is exposed.
    ///
    /// # Safety
    /// As for [`RawBuffer::new`], until the message has ended, however soon this value is dropped.
    /// Its [`Ticket`] or [`Sending`] is used only with the communicator that it came from.
    #[inline(always)]
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len, is_plain: false, attributes: None }
    }

    #[inline(always)]
    fn plain(&mut self) -> Option<Plain> {
        let Self { address, len, .. } = *self;
        let attributes = gpu_attr::query(std::ptr::with_exposed_provenance(address), len).ok()?;
        if attributes.kind() != MemoryKind::Host {
            self.attributes = Some(attributes);
            return None;
        }
        self.is_plain = true;
        // SAFETY: the caller of `new` lent it, and no driver knows it.
        Some(unsafe { Plain::new(address, len) })
    }

    fn known(&self) -> Option<Loan> {
        let attributes = self.attributes.or(self.is_plain.then_some(Attributes::HOST));
        // SAFETY: the caller of `new` lent it, and the attributes are the drivers' answer for it.
        attributes.map(|it| unsafe { Loan::known(self.address, self.len, it) })
    }
}

impl Buffer for Range {
    type Element = u8;
}

impl BufferMut for Range {}

impl Lend for Range {
    fn lend(&self) -> Result<Loan> {
        // SAFETY: the caller of `new` lent it.
        self.known().map_or_else(|| unsafe { Loan::classify(self.address, self.len) }, Ok)
    }
}

impl LendMut for Range {
    fn lend_mut(&mut self) -> Result<Loan> {
        self.lend()
    }
}

/// What requests hold here, since a range's memory needs no owner.
fn nothing() -> Held<RawBuffer> {
    // SAFETY: the range is empty.
    Held::new(unsafe { RawBuffer::new(std::ptr::null(), 0) }, false)
}

/// Lets the collectives of a communicator, and of those made from it, receive blocks that are
/// shorter than their room, as C programs expect. Every rank calls it before the first of them.
pub fn allow_spare_room(ranks: &Communicator) {
    ranks.context.allows_spare_room.store(true, std::sync::atomic::Ordering::Relaxed);
}

/// What came of [`send`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sending {
    /// It has ended.
    Ended,
    /// It waits to share a system call, which waiting for its request makes.
    HeldBack,
    /// It must go the general way.
    Declined,
}

/// Sends now, if nothing stands in the way. Only a `batchable` send is held back.
#[inline(always)]
pub fn send(
    ranks: &Communicator,
    range: &mut Range,
    to: usize,
    tag: u32,
    batchable: bool,
) -> Sending {
    let Some(plain) = range.plain() else { return Sending::Declined };
    match ranks.context.send_plain(plain, to, tag, batchable) {
        Some((_, true)) if batchable => Sending::HeldBack,
        Some(_) => Sending::Ended,
        None => Sending::Declined,
    }
}

impl Sending {
    /// The request of a batchable send, which is posted now if it was declined.
    pub fn into_request(
        self,
        ranks: &Communicator,
        range: &Range,
        to: usize,
        tag: u32,
    ) -> Request<RawBuffer> {
        let context = &ranks.context;
        if self == Self::Declined {
            return ranks.isend_in_full(
                nothing(),
                Outbound::new(context, range, to, tag),
                NONBLOCKING,
            );
        }
        Request::of_sent(nothing(), context, Status::blank(context.rank), self == Self::HeldBack)
    }
}

/// Names a receive, or a send of GPU memory. Dropping it leaves that posted.
pub struct Ticket {
    running: Running,
    /// A GPU message takes more than a moment, and one with a named peer is never given up.
    is_waited_out: bool,
}

/// Posts a send that was declined, if it is of GPU memory. One that fails at once gives a request.
#[inline]
pub fn send_on_gpu(
    ranks: &Communicator,
    range: &Range,
    to: usize,
    tag: u32,
) -> Option<Result<Ticket, Request<RawBuffer>>> {
    let (context, span) = (&ranks.context, Some(range.known()?.span).filter(|it| it.is_device())?);
    let envelope = Envelope { communicator: context.id, peer: context.members.find(to)?, tag };
    let mut call = Call::send(to, tag);
    call.len = span.len();
    let desk = &mut context.progress.enter().desk;
    Some(match desk.engine.send(envelope, span, NONBLOCKING) {
        Started::Pending(operation) => {
            Ok(Ticket { running: Running::new(call, operation), is_waited_out: true })
        }
        ended => Err(Request::new(nothing(), context, desk, Flight::new(context, call, ended))),
    })
}

/// Posts a receive, unless it must go by [`irecv`].
#[inline(always)]
pub fn post(ranks: &Communicator, range: &mut Range, from: Source, tag: Tag) -> Option<Ticket> {
    let (operation, is_waited_out) = match range.plain() {
        Some(plain) => (ranks.context.post_plain(plain, from, tag)?, false),
        None => (post_on_gpu(ranks, range, from, tag)?, from != Source::Any),
    };
    Some(Ticket { running: running(operation, range.len, from, tag), is_waited_out })
}

#[inline(never)]
fn post_on_gpu(ranks: &Communicator, range: &Range, from: Source, tag: Tag) -> Option<Operation> {
    let (span, pattern) = (range.known()?.span, ranks.context.pattern(from, tag)?);
    ranks.context.progress.with_state(|state| state.desk.engine.receive_on_gpu(pattern, &span))
}

/// As [`post`], and gives the status in place of the ticket if a message lands within a moment.
#[inline(always)]
pub fn receive(
    ranks: &Communicator,
    range: &mut Range,
    from: Source,
    tag: Tag,
) -> Option<Result<Status, Ticket>> {
    let plain = range.plain()?;
    Some(match ranks.context.receive_plain(plain, from, tag)? {
        Ok(landed) => Ok(ranks.context.status_of(landed)),
        Err(operation) => {
            Err(Ticket { running: running(operation, range.len, from, tag), is_waited_out: false })
        }
    })
}

/// As [`Communicator::irecv`].
pub fn irecv(
    ranks: &Communicator,
    range: &mut Range,
    from: Source,
    tag: Tag,
) -> Request<RawBuffer> {
    ranks.irecv_in_full(nothing(), Inbound::new(&ranks.context, range, from, tag))
}

impl Ticket {
    /// The bytes that its buffer holds.
    pub fn room(&self) -> usize {
        self.running.room()
    }

    /// Blocks until it has ended. `ranks` is where it was posted, here and below.
    pub fn wait(self, ranks: &Communicator) -> Result<Status> {
        self.running.wait(&ranks.context, &mut ranks.context.progress.enter())
    }

    /// The same work as a request.
    pub fn into_request(self, ranks: &Communicator) -> Request<RawBuffer> {
        Request::of_flight(nothing(), &ranks.context, Flight::Running(self.running))
    }
}

/// Redeems one rank's tickets. It holds the rank's lock, so no other call may be made meanwhile.
pub struct Counter<'a>(Entered<'a>);

impl<'a> Counter<'a> {
    /// Takes the lock, and starts the sends that were held back.
    #[inline]
    pub fn open(ranks: &'a Communicator) -> Self {
        let mut entered = ranks.context.progress.enter();
        entered.flush();
        Self(entered)
    }

    /// Waits for a GPU message, and for others a moment at most.
    /// `None` means that the ticket must become a request.
    ///
    /// # Safety
    /// A ticket that has given its status is not used again.
    #[inline(always)]
    pub unsafe fn redeem(&mut self, ranks: &Communicator, ticket: &Ticket) -> Option<Status> {
        let operation = ticket.running.operation()?;
        if ticket.is_waited_out {
            return Some(ranks.context.status_of(self.wait_out(operation)?));
        }
        Some(ranks.context.status_of(self.0.await_landing(operation)?))
    }

    #[inline(never)]
    fn wait_out(&mut self, operation: Operation) -> Option<Landed> {
        if !self.0.desk.engine.has_ended(operation) {
            self.0.wait(|state| Step::from(state.desk.engine.has_ended(operation).then_some(())));
        }
        self.0.desk.engine.take_offered(operation)
    }
}
