//! Where requests are posted: the engine, and the GPU work that buffers wait for.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use qcell::QCellOwner;
use rankwire_core::{Claimed, Envelope, Failure, Fault, Pattern, RequestId, SendMode, Started};
use rustc_hash::FxHashMap;

use super::abort_on_panic;
use crate::buffer::Loan;

pub(crate) type Engine = rankwire_core::Engine<Attributes>;

const TICK: Duration = Duration::from_micros(50);

/// A look at the clock takes longer than a poll.
const POLLS_PER_CLOCK: u32 = 32;

/// How long a wait outlives its last peer, in case a new thread sends to this rank or cancels it.
const PATIENCE_ALONE: Duration = Duration::from_millis(1500);

/// More than the fruitless polls that a rank makes while it answers itself.
const POLLS_FOR_OWN_ANSWER: usize = 8;
const POLLS_FOR_OWN_MESSAGE: usize = 64;

/// GPU work that must end before a buffer is touched.
pub(crate) trait Gate: Send {
    /// Never blocks.
    fn is_open(&mut self) -> Result<bool, Fault>;
}

impl Gate for gpu_mem::Fence {
    fn is_open(&mut self) -> Result<bool, Fault> {
        self.is_done()
    }
}

/// Work that may take long, such as a user's reduction. It runs once the lock has been released.
#[derive(Default)]
pub(crate) struct Errands(pub(super) Vec<Box<dyn FnOnce() + Send>>);

/// The result of such work, once it has run.
pub(crate) type Errand<T> = Arc<OnceLock<T>>;

impl Errands {
    pub fn add<T: Send + Sync + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Errand<T> {
        let errand = Errand::default();
        let result = Arc::clone(&errand);
        self.0.push(Box::new(move || _ = result.set(work())));
        errand
    }
}

pub(crate) struct Worker {
    pub engine: Engine,
    /// Opens the values that [`Progress::guard`](super::Progress::guard) has put under the lock.
    pub cells: QCellOwner,
    /// The request of the activity that is being advanced.
    pub advancing: Option<RequestId>,
    /// The thread will sleep unless this look finds news, so it must have asked to be woken.
    pub is_about_to_sleep: bool,
    /// An activity has moved since a wait last cleared this.
    pub(super) has_moved: bool,
    /// Whether any thread but the rank's first has made a call here, and at any worker.
    pub is_shared: bool,
    has_other_callers: Arc<AtomicBool>,
    pub errands: Errands,
    /// The launcher's news of dead ranks, if the job outlives them, and how many the engine has had.
    pub failures: Option<rankwire_pmi::Failures>,
    deaths_heard: usize,
    /// Each with the generation of its request, which may be freed first.
    gates: FxHashMap<RequestId, (u32, Box<dyn Gate>)>,
    last_tick: Instant,
    polls_since_tick: u32,
    rank: u32,
    /// The number of other ranks, of any job, unless there are none.
    peers: usize,
}

impl Worker {
    pub(super) fn new(
        engine: Engine,
        [rank, size]: [usize; 2],
        has_other_callers: Arc<AtomicBool>,
    ) -> Self {
        Self {
            engine,
            cells: QCellOwner::new(),
            advancing: None,
            is_about_to_sleep: false,
            has_moved: false,
            is_shared: false,
            has_other_callers,
            errands: Errands::default(),
            failures: None,
            deaths_heard: 0,
            gates: FxHashMap::default(),
            last_tick: Instant::now(),
            polls_since_tick: 0,
            rank: rank as u32,
            peers: if size > 1 { size - 1 } else { usize::MAX },
        }
    }

    /// Posts a send, and takes the loan's gate. Its memory must stay until the send has ended.
    #[inline(always)]
    pub fn send(&mut self, envelope: Envelope, loan: &mut Loan, mode: SendMode) -> Started {
        let mode = SendMode { gated: loan.gate.is_some(), ..mode };
        let started = abort_on_panic(
            #[inline(always)]
            || self.engine.send(envelope, &loan.buffer, mode),
        );
        if let Started::Request(id) = started {
            self.follow_send(id, loan, mode);
        }
        started
    }

    #[inline(never)]
    fn follow_send(&mut self, id: RequestId, loan: &mut Loan, mode: SendMode) {
        self.keep_gate(id, loan);
        let report = self.engine.requests()[id].report();
        let peer = report.envelope.peer;
        // An eager send waits for no receive, so it ends as it would have before the goodbye came.
        if report.failure.as_deref() == Some(&Failure::PeerFinalized)
            && report.len <= self.engine.limits_for(peer).eager
            && !mode.synchronous
        {
            self.engine.clear_failure(id);
            tracing::warn!("rank {peer} has finalized, and will not receive a message");
        }
    }

    /// As [`Self::send`], for a caller that wants a request even if the send has ended.
    #[inline(always)]
    pub fn start_send(&mut self, envelope: Envelope, loan: &mut Loan, mode: SendMode) -> RequestId {
        match self.send(envelope, loan, mode) {
            Started::Sent(route) => self.engine.record_sent(envelope, loan.len(), route),
            Started::Request(id) => id,
        }
    }

    /// As [`Self::start_send`], for a long loan with a gate, whose RTS carries a note.
    pub fn send_with_note(&mut self, envelope: Envelope, loan: &mut Loan, note: u64) -> RequestId {
        let id = abort_on_panic(|| self.engine.send_with_note(envelope, &loan.buffer, note));
        self.keep_gate(id, loan);
        id
    }

    /// Posts a receive, and takes the loan's gate. Its memory must stay until the receive has ended.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, loan: &mut Loan) -> RequestId {
        let id = abort_on_panic(
            #[inline(always)]
            || self.engine.receive(pattern, &loan.buffer, loan.gate.is_some()),
        );
        self.keep_gate(id, loan);
        id
    }

    /// As [`Self::receive`], for one from any source that a death is not to end.
    #[inline(never)]
    pub fn receive_despite_failures(&mut self, pattern: Pattern, loan: &mut Loan) -> RequestId {
        let is_gated = loan.gate.is_some();
        let id = abort_on_panic(|| {
            self.engine.receive_despite_failures(pattern, &loan.buffer, is_gated)
        });
        self.keep_gate(id, loan);
        id
    }

    /// As [`Self::receive`], for a message that was claimed.
    pub fn receive_claimed(&mut self, it: Claimed, pattern: Pattern, loan: &mut Loan) -> RequestId {
        let is_gated = loan.gate.is_some();
        let id =
            abort_on_panic(|| self.engine.receive_claimed(it, pattern, &loan.buffer, is_gated));
        self.keep_gate(id, loan);
        self.settle_with_self(|engine| {
            let request = &engine.requests()[id];
            (!request.has_ended() && !is_gated).then(|| request.report().envelope.peer)
        });
        id
    }

    /// Polls while the peer that is `awaited` is this rank itself and anything moves. Programs
    /// expect one test to end what needs no other rank, and some then free the buffer. A message of
    /// many megabytes is left unfinished, since it would hold up a task's executor.
    pub(super) fn settle_with_self(&mut self, awaited: impl Fn(&Engine) -> Option<u32>) {
        let mut idle_polls = 0;
        for _ in 0..POLLS_FOR_OWN_MESSAGE {
            if awaited(&self.engine) != Some(self.rank) || idle_polls == POLLS_FOR_OWN_ANSWER {
                break;
            }
            idle_polls += usize::from(!abort_on_panic(|| self.poll()));
        }
    }

    #[inline(always)]
    fn keep_gate(&mut self, id: RequestId, loan: &mut Loan) {
        #[cold]
        fn keep(worker: &mut Worker, id: RequestId, loan: &mut Loan) {
            let generation = worker.engine.requests()[id].generation();
            worker.gates.extend(loan.gate.take().map(|gate| (id, (generation, gate))));
        }
        if loan.gate.is_some() {
            keep(self, id, loan);
        }
    }

    #[inline(always)]
    pub(super) fn has_gates(&self) -> bool {
        !self.gates.is_empty()
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        let opened = self.has_gates() && self.open_gates();
        if self.engine.wants_ticks() {
            self.polls_since_tick += 1;
            if self.polls_since_tick >= POLLS_PER_CLOCK {
                self.tick_if_due();
            }
        }
        self.engine.progress() | opened
    }

    #[inline(never)]
    fn open_gates(&mut self) -> bool {
        let (engine, before) = (&mut self.engine, self.gates.len());
        self.gates.retain(|&id, (generation, gate)| {
            let request = &engine.requests()[id];
            if request.generation() == *generation && !request.has_ended() {
                match gate.is_open() {
                    Ok(false) => return true,
                    verdict => engine.open_gate(id, verdict.map(drop)),
                }
            }
            false
        });
        self.gates.len() < before
    }

    #[inline(never)]
    pub(super) fn tick_if_due(&mut self) {
        let now = Instant::now();
        self.polls_since_tick = 0;
        if now - self.last_tick >= TICK {
            self.last_tick = now;
            self.engine.tick();
        }
    }

    #[cold]
    pub(super) fn note_other_caller(&mut self) {
        self.is_shared = true;
        self.has_other_callers.store(true, Relaxed);
    }

    /// Why the job cannot end in order: this engine has stopped, or a peer has died that it
    /// does not outlive.
    pub fn failure(&self) -> Option<Fault> {
        let lost = self.engine.lost_peer().filter(|_| self.failures.is_none());
        lost.map(|peer| Fault::PeerLost(peer as usize)).or_else(|| self.engine.fault().cloned())
    }

    /// As [`Self::failure`], for work that any member of a communicator may hold up.
    pub fn failure_among(&self, communicator: u32) -> Option<Fault> {
        let failed = || self.engine.failed_members(communicator).first().map(|&it| it as usize);
        self.failure().or_else(|| failed().map(Fault::PeerLost))
    }

    /// Passes the launcher's news on to the engine, and says whether there was any.
    pub fn hear_of_deaths(&mut self) -> bool {
        // A launcher that cannot be asked is ending the job.
        let dead = self.failures.as_ref().and_then(|it| it.ranks().ok()).unwrap_or_default();
        let news = dead.get(self.deaths_heard..).unwrap_or_default();
        news.iter().for_each(|&rank| self.engine.hear_of_death(rank as u32));
        self.deaths_heard += news.len();
        !news.is_empty()
    }

    /// Makes a peer of a rank of another job, which that transport serves, and gives its number.
    pub fn add_peer(&mut self, link: usize) -> u32 {
        let peer = self.engine.add_peer(link);
        self.peers = self.engine.known_ranks() - 1;
        peer
    }

    /// Whether all other ranks have finalized.
    #[inline(always)]
    pub fn is_alone(&self) -> bool {
        self.engine.finalized_peers() == self.peers
    }

    /// Whether no second thread has ever called, though one has been given some time to. `since`
    /// is the wait's to keep.
    pub fn has_one_caller(&self, since: &mut Option<Instant>) -> bool {
        !self.has_other_callers.load(Relaxed)
            && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE_ALONE
    }
}
