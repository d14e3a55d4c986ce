//! The sending end of a partitioned message.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rankwire_core::{Envelope, RequestId, Started};
use spin::mutex::SpinMutex;

use super::{check_count, check_index, label, scoped};
use crate::buffer::{Loan, bytes_of};
use crate::communicator::Context;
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
        scoped(unsafe { self.start() }, true, || body(&round)).map(|(outcome, _)| outcome)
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
}

impl Shared {
    fn ready(&self, index: usize, mut loan: Result<Loan>, is_last: bool) -> Result<()> {
        let mut entered = self.context.progress.enter();
        let mut state = self.state.lock();
        let posted = loan.as_mut().map_err(|error| error.clone()).and_then(|loan| {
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
        if state.unready > 0 {
            return Step::Parked;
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
