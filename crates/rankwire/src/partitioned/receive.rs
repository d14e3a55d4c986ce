//! The receiving end of a partitioned message.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use rankwire_core::{Failure, Pattern, Report, RequestId};
use spin::mutex::SpinMutex;

use super::{check_index, label, scoped};
use crate::buffer::{Loan, Picked};
use crate::communicator::Context;
use crate::p2p::{Call, Handshake, Terms, error_of, park_until};
use crate::progress::{Activity, Engine, Purpose, Step, Worker};
use crate::request::Held;
use crate::topology::partitioned_address;
use crate::{BufferMut, Communicator, Error, ErrorKind, Request, Result, Status};

const NAME: &str = "partitioned_recv";

/// The receiving end of a partitioned message. See [the module](super).
pub struct PartitionedRecv(Arc<Shared>);

/// One round of a [`PartitionedRecv`] into a buffer of `T`s, which any thread may use.
pub struct Arrivals<T> {
    shared: Arc<Shared>,
    buffer: Picked,
    element: PhantomData<T>,
}

struct Shared {
    context: Arc<Context>,
    /// For the words of errors.
    call: Call,
    from: usize,
    /// The sender's rank in the job.
    source: Option<u32>,
    tag: u32,
    partitions: usize,
    handshake: Handshake,
    /// Locked only under the rank's lock.
    state: SpinMutex<State>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    /// It waits for the handshake, or for GPU work on the buffer.
    Starting,
    Posted,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// The bytes of the buffer, and of one of the sender's partitions.
    room: usize,
    sent_len: usize,
    /// A receive for each of the sender's partitions. The first `freed` have ended.
    receives: Vec<RequestId>,
    freed: usize,
    /// The last round's first error.
    error: Option<Error>,
    /// A cancelled round leaves its partitions to be mistaken for those of the next.
    is_out_of_step: bool,
}

impl Communicator {
    /// Makes the receiving end of a message that this rank sees as `partitions` equal parts. It
    /// does not block.
    pub fn partitioned_recv(
        &self,
        partitions: usize,
        from: usize,
        tag: u32,
    ) -> Result<PartitionedRecv> {
        let (context, call) = (Arc::clone(&self.context), Call::receive(from.into(), tag.into()));
        let source = call.pattern(&context)?.source;
        let (communicator, handshake_tag) = partitioned_address(context.id, tag);
        let first = Pattern { communicator, source, tag: Some(handshake_tag) };
        let handshake = Handshake::start(&context, NAME, Vec::new(), vec![first]);
        let state = SpinMutex::default();
        let shared = Shared { context, call, from, source, tag, partitions, handshake, state };
        Ok(PartitionedRecv(Arc::new(shared)))
    }
}

impl PartitionedRecv {
    /// Receives the message once, into a buffer of any kind that divides into the partitions. `body`
    /// may use them as they arrive, and then this blocks until all have.
    ///
    /// As with an ordinary receive, the message may be shorter than the buffer but not longer.
    pub fn run<B: BufferMut + ?Sized, R>(
        &mut self,
        buffer: &mut B,
        body: impl FnOnce(&Arrivals<B::Element>) -> R,
    ) -> Result<(R, Status)> {
        let loan = self.lend(buffer)?;
        let (shared, buffer) = (Arc::clone(&self.0), loan.buffer.clone());
        let round = Arrivals { shared, buffer, element: PhantomData };
        scoped(self.begin(loan), false, || body(&round))
    }

    /// Starts a round for a binding.
    ///
    /// # Safety
    /// The last round has ended. The buffer's memory stays until this one has, and nothing uses a
    /// partition that has not arrived.
    #[doc(hidden)]
    pub unsafe fn start(&self, buffer: &mut impl BufferMut) -> Result<Request<()>> {
        self.lend(buffer).map(|loan| self.begin(loan))
    }

    /// [`Arrivals::has_arrived`] for a binding. It is true between rounds.
    #[doc(hidden)]
    pub fn has_arrived(&self, index: usize) -> Result<bool> {
        self.0.test(index)
    }

    fn lend<B: BufferMut + ?Sized>(&self, buffer: &mut B) -> Result<Loan> {
        let Shared { context, call, partitions, .. } = &*self.0;
        let loan = call.explain(context, buffer.lend_spread_mut())?;
        let unit = size_of::<B::Element>().max(1);
        if loan.len().is_multiple_of(partitions.saturating_mul(unit)) {
            return Ok(loan);
        }
        let count = loan.len() / unit;
        let text =
            format!("the buffer's {count} elements do not divide into {partitions} partitions");
        call.explain(context, Err(Error::invalid(text)))
    }

    fn begin(&self, loan: Loan) -> Request<()> {
        let round = Round { shared: Arc::clone(&self.0), loan, has_begun: false };
        Request::start(Held::new((), false), &self.0.context, Box::new(round))
    }
}

impl<T: Pod> Arrivals<T> {
    /// Makes progress, and says whether all of a partition is in place. It does not block.
    pub fn has_arrived(&self, index: usize) -> Result<bool> {
        self.shared.test(index)
    }

    /// Blocks until all of a partition is in place.
    pub fn wait(&self, index: usize) -> Result<()> {
        let shared = &self.shared;
        let purpose = || Some(Purpose::Collective(NAME, shared.context.id));
        shared.context.progress.enter().wait_for(purpose, |state| {
            match shared.look(&state.worker.engine, index) {
                Ok(false) => Step::Waiting,
                verdict => Step::Done(verdict.map(drop)),
            }
        })
    }

    /// Waits for a partition, and gives its elements. The buffer is host memory without gaps.
    pub fn read(&self, index: usize) -> Result<&[T]> {
        check_index(index, self.shared.partitions)?;
        let len = self.buffer.len() / self.shared.partitions;
        let whole = self.buffer.contiguous().filter(|span| !span.is_device());
        let part = whole.map(|whole| whole.part(index * len, len));
        let Some(part) = part.filter(|part| part.address().is_multiple_of(align_of::<T>())) else {
            let text = "only aligned host memory without gaps can be read in place; use `wait`";
            return Err(Error::new(ErrorKind::Unsupported, text));
        };
        self.wait(index)?;
        if len == 0 {
            return Ok(&[]);
        }
        let start = std::ptr::with_exposed_provenance(part.address());
        // SAFETY: it is aligned host memory that `run` borrows for longer than this value lives.
        // Every receive that writes it has ended.
        Ok(unsafe { std::slice::from_raw_parts(start, len / size_of::<T>().max(1)) })
    }
}

impl Shared {
    fn test(&self, index: usize) -> Result<bool> {
        let mut entered = self.context.progress.enter();
        if self.look(&entered.worker.engine, index)? {
            return Ok(true);
        }
        entered.poll();
        let has_arrived = self.look(&entered.worker.engine, index)?;
        if !has_arrived {
            entered.give_way(None);
        }
        Ok(has_arrived)
    }

    /// Whether the receives that cover a partition have ended. One beyond the message waits for all.
    fn look(&self, engine: &Engine, index: usize) -> Result<bool> {
        self.call.explain(&self.context, check_index(index, self.partitions))?;
        let state = self.state.lock();
        state.error.clone().map_or(Ok(()), Err)?;
        let (len, sent) = (state.room / self.partitions, state.receives.len());
        if state.phase != Phase::Posted || len == 0 || index * len >= sent * state.sent_len {
            return Ok(state.phase == Phase::Idle);
        }
        let end = ((index + 1) * len).div_ceil(state.sent_len).min(sent);
        for place in (index * len / state.sent_len).max(state.freed)..end {
            let request = &engine.requests()[state.receives[place]];
            if !request.has_ended() {
                return Ok(false);
            }
            self.check(&state, place, request.report())?;
        }
        Ok(true)
    }

    fn status(&self, state: &State) -> Status {
        let len = state.receives.len() * state.sent_len;
        Status { tag: self.tag, len, ..Status::blank(self.from) }
    }

    /// Checks the end of one of the sender's partitions.
    fn check(&self, state: &State, place: usize, report: &Report) -> Result<()> {
        let mut call = self.call;
        call.len = state.room;
        match report.failure.as_deref() {
            None if report.len == state.sent_len => Ok(()),
            None => {
                let text =
                    format!("the sender left out its partition {place}, and its own error says so");
                call.explain(&self.context, Err(Error::new(ErrorKind::PeerFailed, text)))
            }
            Some(failure) => {
                Err(call.failed(&self.context, failure.clone(), Some(self.status(state))))
            }
        }
    }

    /// The sender's terms, once the receives can be posted.
    fn terms(&self, state: &State, loan: &mut Loan) -> Option<Result<Terms>> {
        if state.is_out_of_step {
            let error =
                error_of(Failure::Cancelled).during("a round was cut short; make a new pair");
            return Some(Err(error));
        }
        let terms = self.handshake.answers()?.clone().map(|answers| answers[0]);
        match loan.gate.as_mut().map_or(Ok(true), |gate| gate.is_open()) {
            Ok(is_open) => is_open.then_some(terms),
            Err(fault) => Some(Err(Error::of_fault(fault))),
        }
    }

    fn post(
        &self,
        state: &mut State,
        worker: &mut Worker,
        terms: Terms,
        whole: &Picked,
    ) -> Result<()> {
        let [id, partitions, len, address] = terms;
        if address != label(self.context.id, self.tag) {
            let text = "it has matched a partitioned send of another communicator; use another tag";
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        state.sent_len = len as usize;
        for index in 0..partitions as usize {
            // A partition that does not fit is truncated, so that its send ends.
            let start = (index * state.sent_len).min(state.room);
            let mut loan = match state.sent_len.min(state.room - start) {
                0 => Loan::nothing(),
                len => Loan { buffer: whole.part(start, len), gate: None },
            };
            let (communicator, tag) = (id as u32, Some(index as u32));
            let pattern = Pattern { communicator, source: self.source, tag };
            state.receives.push(worker.receive(pattern, &mut loan));
        }
        worker.engine.flush();
        Ok(())
    }
}

struct Round {
    shared: Arc<Shared>,
    loan: Loan,
    has_begun: bool,
}

impl Activity for Round {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let Self { shared, loan, has_begun } = self;
        let (shared, mut state) = (&**shared, shared.state.lock());
        if !std::mem::replace(has_begun, true) {
            state.receives.clear();
            (state.phase, state.room, state.freed, state.error) =
                (Phase::Starting, loan.len(), 0, None);
        }
        if worker.engine.is_revoked(shared.context.id)
            && let (Some(Ok(answers)), Some(source)) = (shared.handshake.answers(), shared.source)
            && let [id, .., address] = answers[0]
            && address == label(shared.context.id, shared.tag)
        {
            worker.engine.revoke_with_peer(id as u32, source);
        }
        if state.phase == Phase::Starting {
            let Some(terms) = shared.terms(&state, loan) else {
                return if loan.gate.is_some() { Step::Polling } else { Step::Waiting };
            };
            let posted =
                terms.and_then(|terms| shared.post(&mut state, worker, terms, &loan.buffer));
            state.is_out_of_step |= loan.gate.is_some() && posted.is_err();
            (state.phase, state.error) =
                (Phase::Posted, shared.call.explain(&shared.context, posted).err());
            // Threads that wait for a partition must look again, even if no receive has ended.
            return Step::Moved;
        }
        while let Some(&id) = state.receives.get(state.freed) {
            let Some(report) = worker.engine.take_report(id) else { return park_until(worker, id) };
            state.error = state.error.take().or(shared.check(&state, state.freed, &report).err());
            state.freed += 1;
        }
        state.phase = Phase::Idle;
        Step::Done(state.error.clone().map_or(Ok(shared.status(&state)), Err))
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        let mut state = self.shared.state.lock();
        let pending = state.receives[state.freed..].iter();
        let cancelled = pending.filter(|&&id| worker.engine.cancel(id)).count();
        state.is_out_of_step |= cancelled > 0 || state.phase == Phase::Starting;
        false
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Collective(NAME, self.shared.context.id))
    }
}

impl fmt::Debug for PartitionedRecv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PartitionedRecv({})", self.0.call)
    }
}

impl<T> fmt::Debug for Arrivals<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arrivals({})", self.shared.call)
    }
}
