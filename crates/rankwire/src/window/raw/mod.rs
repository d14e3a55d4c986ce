//! A window with MPI's own rules, on which the safe API and the C library both stand.
//!
//! This is internal to rankwire's crates, and may change in any release.

mod epochs;
mod operations;
mod run;
mod setup;

use std::sync::atomic::{AtomicU8, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use qcell::QCell;
use rankwire_core::rma::{Failure, Origin, Ticket};
pub use rankwire_core::rma::{Lock, Place, Rule, Update};
use rankwire_core::{Exposure, Remote, RequestId};

use self::epochs::Epochs;
pub use self::operations::{laid_out, update_by};
pub use self::run::{Change, Run};
pub use self::setup::Memory;
pub use super::exposed::Operations;
use super::exposed::{ControlMemory, Own};
use crate::buffer::Span;
use crate::communicator::Context;
use crate::kernel::{KernelWindow, WindowForKernels};
use crate::p2p::error_of;
use crate::progress::{Activity, Entered, Step, Worker};
use crate::request::Held;
use crate::{Communicator, Error, ErrorKind, Request, Result, Status};

/// How long a task sleeps between two tries for a lock.
const LOCK_PAUSE: Duration = Duration::from_micros(50);

/// A peer's host memory, which this rank's CPU reads and writes itself.
struct Mapped {
    memory: Span,
    control: ControlMemory,
    _mapping: Option<Arc<dyn Send + Sync>>,
}

/// What a rank knows of one rank's part of the window.
struct Part {
    mapped: Option<Mapped>,
    /// In a dynamic window, the greatest number.
    len: usize,
    unit: usize,
    is_device: bool,
    remote: Option<Remote>,
    /// Its device memory in this process, and what keeps it there.
    on_gpu: Option<(Span, Option<gpu_mem::Mapping>)>,
    /// Whether a provider's or a GPU's puts and gets there may outlast their calls.
    is_accessed_later: bool,
    /// This rank's epoch there, in the terms of [`epochs`].
    access: AtomicU8,
}

/// One rank's handle to a window. Any thread may call.
///
/// One that is dropped without [`Self::free`] goes on serving its memory until the rank finalizes.
pub struct RawWindow {
    ranks: Communicator,
    parts: Vec<Part>,
    own: Arc<Own>,
    origin: Arc<QCell<Origin>>,
    /// Whether any part is reached by messages.
    sends_messages: bool,
    /// The activity that serves other ranks' messages, unless all have mapped this one's memory.
    server: Option<RequestId>,
    /// How ranks beyond the node reach this one's memory, and one of those ranks.
    exposure: Option<(Exposure, u32)>,
    epochs: Epochs,
    for_kernels: OnceLock<WindowForKernels>,
    /// Counts the calls that a program may spin on.
    idle_calls: AtomicU32,
    /// Counts the copies that this rank has sent to itself.
    copies: AtomicU32,
}

impl RawWindow {
    /// A communicator of the window's ranks, whose messages and collectives are the window's own.
    pub fn ranks(&self) -> &Communicator {
        &self.ranks
    }

    #[inline(always)]
    fn part(&self, rank: usize) -> Result<&Part> {
        self.parts
            .get(rank)
            .ok_or_else(|| self.ranks.context.members.in_job(rank).expect_err("it is no member"))
    }

    /// The bytes that a rank exposes, and those in the unit that it counts in.
    #[inline(always)]
    pub fn extent(&self, rank: usize) -> Result<(usize, usize)> {
        self.part(rank).map(|part| (part.len, part.unit))
    }

    /// Where a rank's memory lies in this process, if it is mapped.
    pub fn address(&self, rank: usize) -> Result<Option<usize>> {
        self.part(rank).map(|part| part.mapped.as_ref().map(|it| it.memory.address()))
    }

    /// As [`Window::for_kernels`](super::Window::for_kernels).
    pub fn for_kernels(&self) -> Result<KernelWindow> {
        if let Some(made) = self.for_kernels.get() {
            return Ok(made.handle);
        }
        let parts = self.parts.iter().map(|part| (part.len, part.on_gpu.as_ref().map(|it| it.0)));
        let made = WindowForKernels::new(&self.ranks, &parts.collect::<Vec<_>>())
            .map_err(|error| error.during("readying a window for kernels"))?;
        Ok(self.for_kernels.get_or_init(|| made).handle)
    }

    /// How many signals this rank has been sent.
    pub fn signals(&self) -> u64 {
        self.own.control.signals()
    }

    /// A request that ends once they are at least `count`.
    pub fn await_signals(&self, count: u64) -> Request<()> {
        let work = Box::new(Signals {
            own: Arc::clone(&self.own),
            id: self.ranks.context.id,
            count,
            is_cancelled: false,
        });
        Request::start(Held::new((), false), &self.ranks.context, work)
    }

    /// Tries to take a lock until it has it. Nothing is held between tries, so it may be dropped.
    pub(super) async fn retry(&self, try_lock: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        while !try_lock(self)? {
            let pause = Pause { id: self.ranks.context.id, end: Instant::now() + LOCK_PAUSE };
            Request::start(Held::new((), false), &self.ranks.context, Box::new(pause)).await?;
        }
        Ok(())
    }

    #[inline(always)]
    fn enter(&self) -> Entered<'_> {
        self.ranks.context.progress.enter()
    }

    /// Blocks until some tickets have ended, and gives the first failure on their targets.
    fn await_tickets(&self, entered: &mut Entered<'_>, tickets: &[Ticket]) -> Result<()> {
        let mut left = tickets;
        entered.flush();
        entered.wait(|state| {
            let Worker { engine, cells, .. } = &mut state.worker;
            while left
                .first()
                .is_some_and(|&ticket| cells.rw(&self.origin).has_ended(engine, ticket))
            {
                left = &left[1..];
            }
            Step::from(left.is_empty().then_some(()))
        });
        outcome(&self.ranks.context, entered.worker.cells.rw(&self.origin), tickets)
    }

    /// A request that owns `held` until some tickets have ended.
    fn request<B: Send>(&self, held: Held<B>, tickets: Result<Vec<Ticket>>) -> Request<B> {
        let context = &self.ranks.context;
        match tickets {
            Ok(tickets) if tickets.is_empty() => Request::ended(held, Status::blank(context.rank)),
            Ok(tickets) => {
                let (origin, context) = (Arc::clone(&self.origin), Arc::clone(context));
                let work = Box::new(Tickets { origin, context, tickets, ended: 0 });
                let request = Request::start(held, &self.ranks.context, work);
                self.enter().flush();
                request
            }
            Err(error) => Request::failed(held, error),
        }
    }
}

/// Why a wait for a lock or a signal may never end: any dead rank may have held the one or owed the other.
fn hindrance(worker: &Worker, window: u32) -> Option<Error> {
    let revoked = || worker.engine.is_revoked(window).then(revocation);
    worker.failure_among(window).map(Error::of_fault).or_else(revoked)
}

fn revocation() -> Error {
    error_of(rankwire_core::Failure::Revoked)
}

fn outcome(context: &Context, origin: &mut Origin, tickets: &[Ticket]) -> Result<()> {
    let failures = tickets.iter().filter_map(|&it| Some((it.peer(), origin.take_failure(it)?)));
    let Some((peer, failure)) = failures.reduce(|first, _| first) else { return Ok(()) };
    let error = match failure {
        Failure::Outside => Error::new(
            ErrorKind::OutsideWindow,
            "the target has not attached all of those bytes, so none was touched",
        ),
        Failure::AtTarget => Error::new(
            ErrorKind::PeerFailed,
            "the target could not read or write its memory; RANKWIRE_LOG=warn there says why",
        ),
        Failure::Message(failure) => error_of(failure),
    };
    let target = context.members.position(peer).unwrap_or(0);
    Err(error.during(format_args!("rank {}: access to the window of rank {target}", context.rank)))
}

/// Waits for operations that nobody blocks on.
struct Tickets {
    origin: Arc<QCell<Origin>>,
    context: Arc<Context>,
    tickets: Vec<Ticket>,
    ended: usize,
}

impl Activity for Tickets {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let origin = worker.cells.rw(&self.origin);
        while let Some(&ticket) = self.tickets.get(self.ended) {
            if !origin.has_ended(&mut worker.engine, ticket) {
                return Step::Waiting;
            }
            self.ended += 1;
        }
        Step::Done(
            outcome(&self.context, origin, &self.tickets)
                .map(|()| Status::blank(self.context.rank)),
        )
    }
}

/// Ends at a time, unless a lock's holder may have died.
struct Pause {
    id: u32,
    end: Instant,
}

impl Activity for Pause {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        match hindrance(worker, self.id) {
            Some(error) => Step::Done(Err(error)),
            None if Instant::now() >= self.end => Step::Done(Ok(Status::blank(0))),
            None => Step::Polling,
        }
    }
}

struct Signals {
    own: Arc<Own>,
    id: u32,
    count: u64,
    is_cancelled: bool,
}

impl Activity for Signals {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        match hindrance(worker, self.id) {
            _ if self.own.control.signals() >= self.count => Step::Done(Ok(Status::blank(0))),
            _ if self.is_cancelled => Step::Done(Err(error_of(rankwire_core::Failure::Cancelled))),
            Some(error) => Step::Done(Err(error)),
            None => Step::Polling,
        }
    }

    fn cancel(&mut self, _worker: &mut Worker) -> bool {
        self.is_cancelled = true;
        true
    }
}
