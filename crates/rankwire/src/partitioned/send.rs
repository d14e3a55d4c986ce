//! The sending end of a partitioned message.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rankwire_core::{Envelope, Failure, RequestId, Started};
use spin::mutex::SpinMutex;

use super::{check_count, check_index, label, scoped};
use crate::buffer::{Loan, Span, bytes_of};
use crate::communicator::Context;
use crate::kernel::{KernelPartitions, Marks};
use crate::p2p::{Call, Handshake, NONBLOCKING, error_of, park_until};
use crate::progress::{Activity, Purpose, Step, Worker};
use crate::request::Held;
use crate::topology::partitioned_address;
use crate::{Buffer, Communicator, Error, Request, Result, Status};

const NAME: &str = "partitioned_send";

/// The sending end of a partitioned message of `T`s. See [the module](super).
pub struct PartitionedSend<T> {
    shared: Arc<Shared>,
    element: PhantomData<fn(T)>,
}

/// One round of a [`PartitionedSend`], which any thread may use. Its partitions stay borrowed for
/// `'env`, which outlasts the round.
pub struct Departures<'env, T> {
    shared: Arc<Shared>,
    borrows: PhantomData<fn(&'env T) -> &'env T>,
}

struct Shared {
    context: Arc<Context>,
    /// For the words of errors.
    call: Call,
    status: Status,
    /// That of each partition, but for the tag.
    envelope: Envelope,
    partition_len: usize,
    /// Locked only under the rank's lock.
    state: SpinMutex<State>,
}

#[derive(Default)]
struct State {
    /// The request of the round that is under way.
    round: Option<RequestId>,
    is_ready: Vec<bool>,
    unready: usize,
    posted: Vec<RequestId>,
    error: Option<Error>,
    marks: Option<Marks>,
    /// The memory whose partitions a kernel marks.
    marked: Option<Span>,
}

impl Communicator {
    /// Makes the sending end of a message of `partitions` times `count` elements. It does not block.
    pub fn partitioned_send<T: Pod>(
        &self,
        partitions: usize,
        count: usize,
        to: usize,
        tag: u32,
    ) -> Result<PartitionedSend<T>> {
        let (context, call) = (&self.context, Call::send(to, tag));
        let peer = call.envelope(context)?.peer;
        let len =
            check_count(partitions).and_then(|()| bytes_of::<T>(count.saturating_mul(partitions)));
        let (len, id) = (call.explain(context, len)?, self.private_id()?);
        let partition_len = len / partitions.max(1);

        let terms = [id.into(), partitions as u64, partition_len as u64, label(context.id, tag)];
        let (communicator, handshake_tag) = partitioned_address(context.id, tag);
        let first = Envelope { communicator, peer, tag: handshake_tag };
        Handshake::start(context, NAME, vec![(first, terms)], Vec::new());
        let shared = Shared {
            context: Arc::clone(context),
            call,
            status: Status { tag, len, ..Status::blank(to) },
            envelope: Envelope { communicator: id, peer, tag: 0 },
            partition_len,
            state: SpinMutex::new(State { is_ready: vec![false; partitions], ..State::default() }),
        };
        Ok(PartitionedSend { shared: Arc::new(shared), element: PhantomData })
    }
}

impl<T: Pod> PartitionedSend<T> {
    /// Sends the message once: `body` makes each partition [ready](Departures::ready), and then
    /// this blocks until all have left. As with an ordinary send, that may wait for the receiver.
    ///
    /// If `body` leaves a partition out, the round fails at both ends, and later rounds still work.
    pub fn run<'env, R>(&mut self, body: impl FnOnce(&Departures<'env, T>) -> R) -> Result<R>
    where
        T: 'env,
    {
        let round = Departures { shared: Arc::clone(&self.shared), borrows: PhantomData };
        // SAFETY: every round ends before its call returns.
        let request = unsafe { self.start() };
        let _forgetting = Forgetting(&self.shared);
        scoped(request, true, || body(&round)).map(|(outcome, _)| outcome)
    }

    /// Starts a round for a binding.
    ///
    /// # Safety
    /// The last round has ended.
    #[doc(hidden)]
    pub unsafe fn start(&self) -> Request<()> {
        let round = Round { shared: Arc::clone(&self.shared), has_begun: false };
        Request::start(Held::new((), false), &self.shared.context, Box::new(round))
    }

    /// [`Departures::for_kernels`] for a binding. It holds in all later rounds.
    ///
    /// # Safety
    /// The memory stays for as long as this value does.
    #[doc(hidden)]
    pub unsafe fn for_kernels(&self, whole: &impl Buffer) -> Result<KernelPartitions> {
        self.shared.for_kernels(whole.lend())
    }

    /// [`Departures::ready`] for a binding. Unless it `is_last`, it may wait to share a system call.
    ///
    /// # Safety
    /// The partition's memory stays, unchanged, until the round has ended.
    #[doc(hidden)]
    pub unsafe fn ready(&self, index: usize, partition: &impl Buffer, is_last: bool) -> Result<()> {
        self.shared.ready(index, partition.lend_spread(), is_last)
    }
}

impl<'env, T: Pod> Departures<'env, T> {
    /// Sends a partition at once, from any kind of memory. It does not block.
    pub fn ready<B>(&self, index: usize, partition: &'env B) -> Result<()>
    where
        B: Buffer<Element = T> + ?Sized,
    {
        self.shared.ready(index, partition.lend_spread(), true)
    }

    /// The handle by which a [kernel](crate::kernel) marks the partitions of `whole` as ready, while
    /// it runs. Wait for that kernel before the round's body ends.
    pub fn for_kernels<B>(&self, whole: &'env B) -> Result<KernelPartitions>
    where
        B: Buffer<Element = T> + ?Sized,
    {
        self.shared.for_kernels(whole.lend())
    }
}

/// Forgets the memory that a round has borrowed for its kernels.
struct Forgetting<'a>(&'a Shared);

impl Drop for Forgetting<'_> {
    fn drop(&mut self) {
        let _entered = self.0.context.progress.enter();
        self.0.state.lock().marked = None;
    }
}

impl Shared {
    /// The kernel itself says when its bytes exist, so the loan's gate is not waited for.
    fn for_kernels(&self, whole: Result<Loan>) -> Result<KernelPartitions> {
        let (whole, due) = (*whole?.span(), self.status.len);
        if whole.len() != due {
            let text = format!("the buffer has {} bytes, and the message {due}", whole.len());
            return self.call.explain(&self.context, Err(Error::invalid(text)));
        }
        let lacking = {
            let (_entered, state) = (self.context.progress.enter(), self.state.lock());
            state.marks.is_none().then_some(state.is_ready.len())
        };
        let made = lacking.map(|count| Marks::new(&whole, count)).transpose()?;
        let mut entered = self.context.progress.enter();
        let mut state = self.state.lock();
        state.marks = state.marks.take().or(made);
        state.marked = Some(whole);
        state.round.into_iter().for_each(|round| entered.worker.engine.resume(round));
        let handle = state.marks.as_ref().expect("they have been made").handle();
        drop(state);
        entered.hand_over();
        Ok(handle)
    }

    /// Sends the partitions that a kernel has marked, and says whether there were any.
    fn send_marked(&self, state: &mut State, worker: &mut Worker) -> bool {
        let (Some(whole), before) = (state.marked, state.unready) else { return false };
        for index in 0..state.is_ready.len() {
            let marks = state.marks.as_ref().filter(|_| !state.is_ready[index]);
            if let Some(mut loan) = marks.and_then(|marks| marks.take(&whole, index)) {
                self.post(state, worker, index, &mut loan);
            }
        }
        worker.engine.flush();
        state.unready < before
    }

    fn ready(&self, index: usize, mut loan: Result<Loan>, is_last: bool) -> Result<()> {
        let mut entered = self.context.progress.enter();
        let mut state = self.state.lock();
        let posted = loan.as_mut().map_err(|error| error.clone()).and_then(|loan| {
            if entered.worker.engine.is_revoked(self.context.id) {
                return Err(error_of(Failure::Revoked));
            }
            self.check(&state, index, loan.len())?;
            self.post(&mut state, &mut entered.worker, index, loan);
            Ok(())
        });
        drop(state);
        if is_last || posted.is_err() {
            entered.flush();
        }
        self.call.explain(&self.context, posted)
    }

    fn check(&self, state: &State, index: usize, len: usize) -> Result<()> {
        check_index(index, state.is_ready.len())?;
        Err(Error::invalid(match self.partition_len {
            _ if state.round.is_none() => "no round is under way; start one first".to_owned(),
            _ if state.is_ready[index] => format!("partition {index} is ready already"),
            due if len != due => {
                format!("partition {index} has {len} bytes, and each must have {due}")
            }
            _ => return Ok(()),
        }))
    }

    fn post(&self, state: &mut State, worker: &mut Worker, index: usize, loan: &mut Loan) {
        let envelope = Envelope { tag: index as u32, ..self.envelope };
        if let Started::Request(id) = worker.send(envelope, loan, NONBLOCKING) {
            state.posted.push(id);
        }
        (state.is_ready[index], state.unready) = (true, state.unready - 1);
        if let (0, Some(round)) = (state.unready, state.round) {
            worker.engine.resume(round);
        }
    }
}

struct Round {
    shared: Arc<Shared>,
    has_begun: bool,
}

impl Activity for Round {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let (shared, mut state) = (&self.shared, self.shared.state.lock());
        if !std::mem::replace(&mut self.has_begun, true) {
            state.is_ready.fill(false);
            (state.round, state.unready) = (worker.advancing, state.is_ready.len());
        }
        if worker.engine.is_revoked(shared.context.id) {
            worker.engine.revoke_with_peer(shared.envelope.communicator, shared.envelope.peer);
            state.is_ready.fill(true);
            (state.unready, state.error) = (0, Some(error_of(Failure::Revoked)));
        }
        let has_moved = shared.send_marked(&mut state, worker);
        match state.unready {
            0 => {}
            _ if has_moved => return Step::Moved,
            _ if state.marked.is_some() => return Step::Polling,
            _ => return Step::Parked,
        }
        while let Some(&id) = state.posted.last() {
            let Some(report) = worker.engine.take_report(id) else { return park_until(worker, id) };
            state.posted.pop();
            state.error = state.error.take().or(report.failure.map(|failure| error_of(*failure)));
        }
        state.round = None;
        let outcome = state.error.take().map_or(Ok(shared.status), Err);
        Step::Done(shared.call.explain(&shared.context, outcome))
    }

    /// Sends an empty message for each partition that is not ready, so that the receiver fails too.
    fn cancel(&mut self, worker: &mut Worker) -> bool {
        let mut state = self.shared.state.lock();
        self.shared.send_marked(&mut state, worker);
        for index in 0..state.is_ready.len() {
            if !state.is_ready[index] {
                let text =
                    || format!("partition {index} was never ready; send each in every round");
                state.error.get_or_insert_with(|| Error::invalid(text()));
                self.shared.post(&mut state, worker, index, &mut Loan::nothing());
            }
        }
        false
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Collective(NAME, self.shared.context.id))
    }
}

impl<T> fmt::Debug for PartitionedSend<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PartitionedSend({})", self.shared.call)
    }
}

impl<T> fmt::Debug for Departures<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Departures({})", self.shared.call)
    }
}
