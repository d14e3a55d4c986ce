//! Where operations are posted: the engine, and the GPU work that buffers wait for.

use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use rankwire_core::{
    Buffer, Claimed, Envelope, Failure, Fault, Operation, Pattern, Report, Route, SendMode, Started,
};
use rustc_hash::FxHashMap;

use crate::buffer::{Loan, Span};

pub(crate) type Engine = rankwire_core::Engine<Attributes>;

const TICK: Duration = Duration::from_micros(50);

/// How long a wait outlives its last peer, in case a new thread sends to this rank or cancels it.
const PATIENCE_ALONE: Duration = Duration::from_millis(1500);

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

pub(crate) struct Desk {
    pub engine: Engine,
    gates: FxHashMap<Operation, Box<dyn Gate>>,
    last_tick: Instant,
    size: usize,
    /// The one thread that has called so far, or 0 after a second has.
    only_caller: usize,
}

impl Desk {
    pub(super) fn new(engine: Engine, size: usize) -> Self {
        let (gates, last_tick) = (FxHashMap::default(), Instant::now());
        Self { engine, gates, last_tick, size, only_caller: thread_mark() }
    }

    /// One copy of the engine's short way, however many types of buffer a program sends.
    pub fn send_at_once(&mut self, to: Envelope, bytes: &[u8], batchable: bool) -> Option<Route> {
        self.engine.send_at_once(to, bytes, batchable)
    }

    /// Posts a send. The loan's memory must stay until the report is out.
    pub fn send(&mut self, envelope: Envelope, loan: Loan, mode: SendMode) -> Started {
        let gated = mode.gated || loan.gate.is_some();
        let mut started = self.engine.send_laid_out(
            envelope,
            bytes_of(loan.span, loan.spread),
            SendMode { gated, ..mode },
        );
        // An eager send waits for no receive, so it ends as it would have before the goodbye came.
        if let Started::Ended(report) = &mut started
            && report.failure.as_deref() == Some(&Failure::PeerFinalized)
            && report.len <= self.engine.limits_for(envelope.peer).eager
            && !mode.synchronous
        {
            tracing::warn!("rank {} has finalized, and will not receive a message", envelope.peer);
            report.failure = None;
        }
        self.keep_gate(&started, loan.gate);
        started
    }

    /// Posts a receive. The loan's memory must stay until the report is out.
    pub fn receive(&mut self, pattern: Pattern, loan: Loan) -> Started {
        let started = self.engine.receive_laid_out(
            pattern,
            bytes_of(loan.span, loan.spread),
            loan.gate.is_some(),
        );
        self.keep_gate(&started, loan.gate);
        started
    }

    /// As [`Self::receive`], for a message that was claimed.
    pub fn receive_claimed(&mut self, message: Claimed, loan: Loan) -> Started {
        let started = self.engine.receive_claimed_laid_out(
            message,
            bytes_of(loan.span, loan.spread),
            loan.gate.is_some(),
        );
        self.keep_gate(&started, loan.gate);
        started
    }

    /// The report of an operation that has ended. Its name is then free for another.
    #[inline]
    pub fn take_report(&mut self, operation: Operation) -> Option<Report> {
        let report = self.engine.take_report(operation)?;
        if !self.gates.is_empty() {
            self.gates.remove(&operation);
        }
        Some(report)
    }

    #[inline]
    fn keep_gate(&mut self, started: &Started, gate: Option<Box<dyn Gate>>) {
        if let (Some(gate), Started::Pending(operation)) = (gate, started) {
            self.gates.insert(*operation, gate);
        }
    }

    #[inline]
    pub(super) fn has_gates(&self) -> bool {
        !self.gates.is_empty()
    }

    #[inline]
    pub(super) fn poll(&mut self) -> bool {
        let opened = self.has_gates() && self.open_gates();
        if self.engine.wants_ticks() {
            self.tick_if_due();
        }
        self.engine.progress() | opened
    }

    fn open_gates(&mut self) -> bool {
        let (engine, before) = (&mut self.engine, self.gates.len());
        self.gates.retain(|&operation, gate| {
            if !engine.has_ended(operation) {
                match gate.is_open() {
                    Ok(false) => return true,
                    verdict => engine.open_gate(operation, verdict.map(drop)),
                }
            }
            false
        });
        self.gates.len() < before
    }

    fn tick_if_due(&mut self) {
        let now = Instant::now();
        if now - self.last_tick >= TICK {
            self.last_tick = now;
            self.engine.tick();
        }
    }

    #[inline]
    pub(super) fn note_caller(&mut self) {
        if self.only_caller != thread_mark() {
            self.only_caller = 0;
        }
    }

    /// Whether a blocked call waits in vain for a message from any source: the other ranks have
    /// finalized, and this one has no other thread that sends. `since` is the call's to keep.
    #[inline]
    pub fn is_deserted(&self, since: &mut Option<Instant>) -> bool {
        self.engine.finalized_peers() + 1 == self.size
            && self.size > 1
            && self.has_one_caller(since)
    }

    /// Whether no second thread has ever called, though one has been given some time to.
    pub fn has_one_caller(&self, since: &mut Option<Instant>) -> bool {
        self.only_caller != 0 && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE_ALONE
    }
}

fn bytes_of(span: Span, spread: Option<Box<Buffer<Attributes>>>) -> Buffer<Attributes> {
    spread.map_or_else(|| span.into(), |spread| *spread)
}

/// Differs between live threads, and is cheaper than their id.
#[inline]
fn thread_mark() -> usize {
    // SAFETY: it has no preconditions. In a shared library it is cheaper than a thread-local too.
    unsafe { libc::pthread_self() as usize }
}
