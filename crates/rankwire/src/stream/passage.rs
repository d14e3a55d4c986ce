//! One stream call, as its stream sees it.
//!
//! The stream copies every region into a relay, sets `arrived`, waits for `released`, copies the
//! written regions back and sets `passed`. Written regions are copied out too, so that a short,
//! failed or cancelled receive leaves the rest of its buffer as it was.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use gpu_attr::Attributes;
use gpu_mem::Flag;
use rankwire_core::Fault;

use super::{Region, Stream, keeper};
use crate::buffer::Loan;
use crate::progress::Gate;
use crate::{Error, Result};

/// With this much in relays, a stream's calls share one, and so must wait for their sends.
const PRIVATE_BYTES: usize = 128 << 20;
static RELAY_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Host memory between a stream and the engine.
pub(super) struct Relay {
    memory: Box<dyn gpu_mem::Relay>,
    pub len: usize,
    /// Held while a call is queued, if later calls on the stream may use the memory too.
    pub turn: Option<Mutex<()>>,
}

impl Relay {
    fn new(stream: &Stream, len: usize) -> Result<Arc<Self>, Fault> {
        let is_shared = RELAY_BYTES.load(Relaxed) >= PRIVATE_BYTES;
        if let Some(relay) = is_shared.then(|| keeper::shared_relay(stream, len)).flatten() {
            return Ok(relay);
        }
        let memory = stream.commands().relay(len)?;
        RELAY_BYTES.fetch_add(len, Relaxed);
        Ok(Arc::new(Self { memory, len, turn: is_shared.then(Mutex::default) }))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        RELAY_BYTES.fetch_sub(self.len, Relaxed);
    }
}

/// A region's place in the relay.
struct Part {
    address: usize,
    offset: usize,
    len: usize,
    is_written: bool,
}

pub(crate) struct Passage {
    arrived: Box<dyn Flag>,
    /// `None` if the stream has no cause to wait.
    released: Option<Box<dyn Flag>>,
    passed: Box<dyn Flag>,
    parts: Vec<Part>,
    pub(super) relay: Option<Arc<Relay>>,
    /// Why the relay cannot be trusted.
    fault: OnceLock<Fault>,
    /// Set if the stream will never say that it has passed.
    is_lost: OnceLock<()>,
}

impl Passage {
    /// `regions` say whether they are written. With `must_wait` the stream waits even if none is.
    pub fn new<'a>(
        stream: &Stream,
        regions: impl IntoIterator<Item = (&'a Region<'a>, bool)>,
        must_wait: bool,
    ) -> Result<Arc<Self>> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for (&Region { address, len, .. }, is_written) in regions {
            parts.push(Part { address, offset: end, len, is_written });
            end += len.next_multiple_of(64);
        }
        let make = || {
            let relay = (end > 0).then(|| Relay::new(stream, end)).transpose()?;
            let waits = must_wait
                || parts.iter().any(|part| part.is_written)
                || relay.as_ref().is_some_and(|relay| relay.turn.is_some());
            let flag = || stream.commands().flag();
            let (arrived, released, passed) = (flag()?, waits.then(flag).transpose()?, flag()?);
            let (fault, is_lost) = Default::default();
            Ok(Arc::new(Self { arrived, released, passed, parts, relay, fault, is_lost }))
        };
        make().map_err(Error::of_fault)
    }

    /// The host copy of a region, gated. The passage must be kept until the loan's work has ended.
    pub fn loan(self: &Arc<Self>, region: usize) -> Loan {
        let Part { offset, len, .. } = self.parts[region];
        let address = self.relay.as_ref().map_or(0, |relay| relay.memory.address()) + offset;
        // SAFETY: the relay is host memory, which the stream leaves alone from arrival to release.
        let loan = unsafe { Loan::known(address, len, Attributes::HOST) };
        self.gated(loan)
    }

    /// Holds a loan back until the stream has arrived.
    pub fn gated(self: &Arc<Self>, mut loan: Loan) -> Loan {
        loan.gate = Some(Box::new(Arrival(Arc::clone(self))));
        loan
    }

    /// Keeps other calls on the stream from coming between this one's commands, where that matters.
    pub(super) fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        let turn = self.relay.as_ref()?.turn.as_ref()?;
        Some(turn.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Queues the commands. A failure is kept for the request.
    ///
    /// # Safety
    /// The regions are still borrowed, and the keeper has the passage.
    pub(super) unsafe fn queue(&self, stream: &Stream) {
        let (commands, start) =
            (stream.commands(), self.relay.as_ref().map_or(0, |relay| relay.memory.address()));
        let parts = || self.parts.iter().filter(|part| part.len > 0);
        let out: Vec<_> = parts().map(|it| (start + it.offset, it.address, it.len)).collect();
        let back = parts().filter(|part| part.is_written);
        let back: Vec<_> = back.map(|it| (it.address, start + it.offset, it.len)).collect();
        // SAFETY: the regions last as they promise, and the keeper has the rest until `passed`.
        unsafe {
            let copy =
                |copies: &[_]| if copies.is_empty() { Ok(()) } else { commands.copy(copies) };
            let queued = copy(&out)
                .and_then(|()| commands.signal(&*self.arrived))
                .and_then(|()| self.released.as_deref().map_or(Ok(()), |flag| commands.wait(flag)))
                .and_then(|()| copy(&back));
            if let Err(fault) = queued {
                self.fault.get_or_init(|| fault);
            }
            if let Err(fault) = commands.signal(&*self.passed) {
                self.lose(fault);
            }
        }
    }

    /// Gives up on hearing from the stream.
    pub(super) fn lose(&self, fault: Fault) {
        self.fault.get_or_init(|| fault);
        self.is_lost.get_or_init(|| ());
    }

    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.get().is_some()
    }

    pub(super) fn fault(&self) -> Option<&Fault> {
        self.fault.get()
    }

    pub(super) fn has_arrived(&self) -> Result<bool, Fault> {
        self.fault().map_or_else(|| self.arrived.is_set(), |fault| Err(fault.clone()))
    }

    /// Whether sends may go on after the release, since no later call writes their bytes.
    pub(super) fn has_own_relay(&self) -> bool {
        self.relay.as_ref().is_some_and(|relay| relay.turn.is_none())
    }

    /// Lets the stream go on. Nothing writes the relay any more.
    pub(super) fn release(&self) {
        self.released.iter().for_each(|flag| flag.set());
    }

    pub(super) fn has_passed(&self) -> bool {
        self.passed.is_set().map_err(|fault| self.lose(fault)) == Ok(true) || self.is_lost()
    }
}

struct Arrival(Arc<Passage>);

impl Gate for Arrival {
    fn is_open(&mut self) -> Result<bool, Fault> {
        self.0.has_arrived()
    }
}
