//! Carries kernels' puts to the ranks whose memory they cannot reach, and tells them of failures.
//!
//! A kernel fills the slots of a ring in pinned memory, and each slot becomes one message. Its
//! target copies the bytes into the window, and then counts the signal.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::ptr::with_exposed_provenance;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use gpu_attr::Attributes;
use gpu_mem::{Copies, Device};
use rankwire_core::{Copier, Envelope, Failure, Pattern, RequestId, Token};

use crate::buffer::{Loan, Span, host_span};
use crate::communicator::Context;
use crate::p2p::{NONBLOCKING, error_of, synchronous};
use crate::progress::{Activity, Step, Worker};
use crate::stream::keeper;
use crate::{Error, Result, Status};

const SLOTS: usize = 32;
const SLOT_BYTES: usize = 32 << 10;

/// A `rankwire_slot`.
#[repr(C, align(64))]
struct Slot {
    ticket: AtomicU64,
    _unused: u64,
    target: AtomicU32,
    is_signal: AtomicU32,
    offset: AtomicUsize,
    len: AtomicUsize,
}

/// The front of a `rankwire_relay`.
#[repr(C, align(64))]
struct Counts {
    has_failed: AtomicU64,
    signals: AtomicU64,
    sent: AtomicU64,
}

const SLOT_LEN: usize = size_of::<Slot>() + SLOT_BYTES;
const _: () = assert!(size_of::<Slot>() == 64 && offset_of!(Slot, len) == 32);

/// The pinned memory: the counts, the ring, and one more slot to receive into.
pub(super) struct Relay {
    memory: Box<dyn gpu_mem::Relay>,
    is_stopping: AtomicBool,
    has_ended: AtomicBool,
    error: OnceLock<Error>,
}

impl Relay {
    pub fn new(beside: &Span) -> Result<Arc<Self>> {
        let memory = super::pinned(beside, size_of::<Counts>() + (SLOTS + 1) * SLOT_LEN)?;
        let (is_stopping, has_ended, error) = Default::default();
        Ok(Arc::new(Self { memory, is_stopping, has_ended, error }))
    }

    pub fn address(&self) -> usize {
        self.memory.address()
    }

    fn counts(&self) -> &Counts {
        // SAFETY: the memory starts with these, of which any bytes are valid.
        unsafe { &*with_exposed_provenance(self.address()) }
    }

    /// A slot's head, and the whole of it.
    fn slot(&self, index: usize) -> (&Slot, Span) {
        let address = self.address() + size_of::<Counts>() + index.min(SLOTS) * SLOT_LEN;
        // SAFETY: it lies in the memory, and any bytes are valid.
        unsafe { (&*with_exposed_provenance(address), host_span(address, SLOT_LEN)) }
    }

    /// The slot of the put that follows the first `count`, if a kernel has filled it.
    fn filled(&self, count: u64) -> Option<(&Slot, Span)> {
        Some(self.slot(count as usize % SLOTS)).filter(|it| it.0.ticket.load(SeqCst) == count + 1)
    }

    /// Whether every put so far has been received by its target, or none will be any more.
    pub fn is_idle(&self) -> bool {
        self.filled(self.counts().sent.load(SeqCst)).is_none()
            || self.counts().has_failed.load(SeqCst) != 0
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn outcome(&self) -> Result<()> {
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    fn fail(&self, error: Error) {
        self.error.get_or_init(|| error.during("a kernel's put"));
        self.counts().has_failed.store(1, SeqCst);
    }
}

pub(super) struct Relaying {
    context: Arc<Context>,
    relay: Arc<Relay>,
    /// This rank's part of the window and what copies into it, unless no rank relays.
    target: Option<(Span, Copies)>,
    sends: VecDeque<RequestId>,
    receive: Option<RequestId>,
    is_copying: bool,
}

impl Relaying {
    pub fn new(context: Arc<Context>, relay: &Arc<Relay>, memory: Option<Span>) -> Result<Self> {
        let ready = |memory: Span| {
            let mut copies = Copies::new();
            copies.prepare(&Device::of(memory.attributes())?).map(|()| (memory, copies))
        };
        let target = memory.map(ready).transpose().map_err(Error::of_fault)?;
        let (sends, receive, is_copying) = Default::default();
        Ok(Self { context, relay: Arc::clone(relay), target, sends, receive, is_copying })
    }

    /// Returns whether it moved. The sends are synchronous, so that a flush leaves none unmatched.
    fn send(&mut self, worker: &mut Worker, is_ending: bool) -> bool {
        let (sent, before) = (&self.relay.counts().sent, self.sends.len());
        while !is_ending
            && let Some((head, slot)) =
                self.relay.filled(sent.load(SeqCst) + self.sends.len() as u64)
            && let Some(peer) = self.context.members.find(head.target.load(SeqCst) as usize)
        {
            let len = size_of::<Slot>() + head.len.load(SeqCst).min(SLOT_BYTES);
            let mut loan = Loan { buffer: slot.part(0, len).into(), gate: None };
            let envelope = Envelope { communicator: self.context.id, peer, tag: 0 };
            self.sends.push_back(worker.start_send(envelope, &mut loan, synchronous(NONBLOCKING)));
        }
        let mut has_moved = self.sends.len() != before;
        if has_moved {
            worker.engine.flush();
        }
        while let Some(report) = self.sends.front().and_then(|&id| worker.engine.take_report(id)) {
            report.failure.into_iter().for_each(|failure| self.relay.fail(error_of(*failure)));
            self.sends.pop_front();
            sent.fetch_add(1, SeqCst);
            has_moved = true;
        }
        has_moved
    }

    /// Returns whether it moved.
    fn receive(&mut self, worker: &mut Worker, is_ending: bool) -> bool {
        let (Some((memory, copies)), (head, slot)) = (&mut self.target, self.relay.slot(SLOTS))
        else {
            return false;
        };
        if self.is_copying {
            let mut ended = Vec::new();
            copies.poll(&mut ended);
            let Some((_, outcome)) = ended.pop() else { return false };
            match outcome {
                Ok(()) => {
                    _ = self
                        .relay
                        .counts()
                        .signals
                        .fetch_add(head.is_signal.load(SeqCst).into(), SeqCst)
                }
                Err(fault) => self.relay.fail(Error::of_fault(fault)),
            }
            self.is_copying = false;
        }
        let Some(id) = self.receive else {
            let any = Pattern { communicator: self.context.id, source: None, tag: None };
            let mut loan = Loan { buffer: slot.into(), gate: None };
            self.receive = (!is_ending).then(|| worker.receive(any, &mut loan));
            return !is_ending;
        };
        if is_ending {
            worker.engine.cancel(id);
        }
        let Some(report) = worker.engine.take_report(id) else { return false };
        let (offset, len) = (head.offset.load(SeqCst), head.len.load(SeqCst));
        match report.failure.map(|it| *it) {
            None if len <= SLOT_BYTES
                && offset.checked_add(len).is_some_and(|end| end <= memory.len()) =>
            {
                let from = slot.part(size_of::<Slot>(), len).address();
                let pinned = gpu_attr::query(with_exposed_provenance(from), len.max(1));
                // SAFETY: it is host memory, which no receive is posted to until the copy has ended.
                let from =
                    unsafe { Span::new(from, len, false, pinned.unwrap_or(Attributes::HOST)) };
                copies.copy(memory.part(offset, len), from, Token(0));
                copies.flush();
                self.is_copying = true;
            }
            None => self.relay.fail(Error::invalid("it lies outside the window")),
            Some(Failure::Cancelled) => {}
            Some(failure) => self.relay.fail(error_of(failure)),
        }
        self.receive = None;
        true
    }
}

impl Activity for Relaying {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        worker.failure().into_iter().for_each(|fault| self.relay.fail(Error::of_fault(fault)));
        let is_ending = self.relay.is_stopping.load(SeqCst) || self.relay.error.get().is_some();
        let has_moved = self.send(worker, is_ending) | self.receive(worker, is_ending);
        if is_ending && self.sends.is_empty() && self.receive.is_none() && !self.is_copying {
            self.relay.counts().has_failed.store(1, SeqCst);
            self.relay.has_ended.store(true, SeqCst);
            return Step::Done(Ok(Status::blank(0)));
        }
        match (has_moved, &self.target) {
            (true, _) => Step::Moved,
            (false, Some(_)) => Step::Polling,
            (false, None) => Step::Waiting,
        }
    }

    fn cancel(&mut self, _worker: &mut Worker) -> bool {
        self.relay.stop();
        false
    }
}

impl Drop for Relaying {
    fn drop(&mut self) {
        // Dropping a copier unpins memory, which waits for the GPU.
        if let Some(target) = self.target.take() {
            keeper::spare_service_thread(|| keeper::free_when_idle(|| drop(target)));
        }
    }
}
