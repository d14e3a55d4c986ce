//! One stream call, as its stream sees it.
//!
//! The stream packs every region into a relay, sets `arrived`, waits for `released`, copies the
//! written regions back and sets `passed`. Written regions are copied out too, so that a short,
//! failed or cancelled receive leaves the rest of its buffer as it was.
//!
//! A small receive has a second place in the relay, where its message can land before the stream
//! arrives. The stream then finds itself released, and never stands still.
//!
//! Host memory needs no place there: it is lent as it lies, from the arrival to the release.
//! A large region that may be [pulled](super::pulls) is copied only as the [`Lists`] say.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use gpu_attr::Attributes;
use gpu_mem::{Flag, Rect};
use rankwire_core::Fault;

use super::lists::Lists;
use super::{Region, Stream, keeper};
use crate::buffer::{Loan, Picked};
use crate::progress::Gate;
use crate::{Error, Result};

/// With this much in relays, a stream's calls share one, and so must wait for their sends.
const PRIVATE_BYTES: usize = 128 << 20;
/// The longest receive that gets a second place.
pub(super) const LONGEST_EARLY: usize = 256 << 10;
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

/// What a call does with a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    /// A message overwrites its start, and [`Passage::note_filled`] hears how far.
    Receive,
    Modify,
    /// As `Read`, unless a peer pulls it.
    Offer,
    /// As `Receive`, unless it is pulled from a peer.
    Pull,
}

/// A region's place in the relay.
struct Part {
    buffer: Picked,
    /// Where the stream copies it to.
    saved: usize,
    /// Where it is lent, and copied back from. Another place than `saved` is lent at once.
    lent: usize,
    len: usize,
    access: Access,
    /// Set once a region that might have been pulled goes through the relay, or cannot.
    opening: OnceLock<Result<(), Fault>>,
    /// The bytes at `lent` that a message has written.
    filled: AtomicUsize,
}

impl Part {
    fn is_on_host(&self) -> bool {
        !self.buffer.is_device()
    }

    fn is_listed(&self) -> bool {
        matches!(self.access, Access::Offer | Access::Pull)
    }

    /// The bytes at `lent` that hold neither a message nor what the region held.
    fn unfilled(&self) -> usize {
        if self.lent == self.saved { 0 } else { self.len - self.filled.load(Relaxed) }
    }
}

pub(crate) struct Passage {
    arrived: Box<dyn Flag>,
    /// `None` if the stream has no cause to wait.
    released: Option<Box<dyn Flag>>,
    is_released: AtomicBool,
    passed: Box<dyn Flag>,
    parts: Vec<Part>,
    pub(super) relay: Option<Arc<Relay>>,
    pub(super) lists: Option<Lists>,
    /// Why the relay cannot be trusted.
    fault: OnceLock<Fault>,
    /// Set if the stream will never say that it has passed.
    is_lost: OnceLock<()>,
}

impl Passage {
    pub(super) fn new<'a>(
        stream: &Stream,
        regions: impl IntoIterator<Item = (&'a Region<'a>, Access)>,
        lists: Option<Lists>,
    ) -> Result<Arc<Self>> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for (region, access) in regions {
            let buffer = region.buffer.clone();
            let len = if buffer.is_device() { buffer.len() } else { 0 };
            let (saved, room) = (end, len.next_multiple_of(64));
            let is_early = access == Access::Receive && (1..=LONGEST_EARLY).contains(&len);
            let lent = if is_early { saved + room } else { saved };
            let (opening, filled) = Default::default();
            parts.push(Part { buffer, saved, lent, len, access, opening, filled });
            end = lent + room;
        }
        let make = || {
            let relay = (end > 0).then(|| Relay::new(stream, end)).transpose()?;
            // Earlier calls use a shared relay until the stream arrives.
            if relay.as_ref().is_some_and(|relay| relay.turn.is_some()) {
                parts.iter_mut().for_each(|part| part.lent = part.saved);
            }
            let waits = parts.iter().any(|part| part.access != Access::Read || part.is_on_host())
                || relay.as_ref().is_some_and(|relay| relay.turn.is_some());
            let flag = || stream.commands().flag();
            let (arrived, released, passed) = (flag()?, waits.then(flag).transpose()?, flag()?);
            let (is_released, fault, is_lost) = Default::default();
            Ok(Arc::new(Self {
                arrived,
                released,
                is_released,
                passed,
                parts,
                relay,
                lists,
                fault,
                is_lost,
            }))
        };
        make().map_err(Error::of_fault)
    }

    fn relay_start(&self) -> usize {
        self.relay.as_ref().map_or(0, |relay| relay.memory.address())
    }

    /// The host copy of a region. The passage must be kept until the loan's work has ended.
    pub fn loan(self: &Arc<Self>, region: usize) -> Loan {
        let part @ &Part { saved, lent, len, .. } = &self.parts[region];
        if part.is_on_host() {
            return self.gated(Loan { buffer: part.buffer.clone(), gate: None }, None);
        }
        // SAFETY: the relay is host memory. The stream leaves it alone from arrival to release,
        // and a second place until release.
        let loan = unsafe { Loan::known(self.relay_start() + lent, len, Attributes::HOST) };
        match lent == saved {
            true => self.gated(loan, part.is_listed().then_some(region)),
            false => loan,
        }
    }

    /// Where a region's host copy lies.
    pub(super) fn place_in_relay(&self, region: usize) -> usize {
        self.relay_start() + self.parts[region].lent
    }

    /// Lets the message of a region that might have been pulled use the relay.
    pub(super) fn open(&self, region: usize, verdict: Result<(), Fault>) {
        self.parts[region].opening.get_or_init(|| verdict);
    }

    /// Whether a region's message has used the relay.
    pub(super) fn is_relayed(&self, region: usize) -> bool {
        let uses_relay =
            |part: &Part| part.len > 0 && (!part.is_listed() || part.opening.get().is_some());
        self.parts.get(region).is_some_and(uses_relay)
    }

    /// Says that a receive has ended well, with a message of `len` bytes.
    pub(super) fn note_filled(&self, region: usize, len: usize) {
        if let Some(part) = self.parts.get(region) {
            part.filled.store(len.min(part.len), Relaxed);
        }
    }

    /// Holds a loan back until the stream has arrived, and a `listed` region has been opened.
    fn gated(self: &Arc<Self>, mut loan: Loan, listed: Option<usize>) -> Loan {
        loan.gate = Some(Box::new(Arrival(Arc::clone(self), listed)));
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
        let (commands, start) = (stream.commands(), self.relay_start());
        let (mut out, mut back) = (Vec::new(), Vec::new());
        let copied = self.parts.iter().filter(|part| !part.is_listed());
        for Part { buffer, saved, lent, len, access, .. } in copied {
            // SAFETY: the part's places lie in the relay, and only their addresses are used.
            let place = |at| *unsafe { Loan::known(start + at, *len, Attributes::HOST) }.span();
            if *len > 0 {
                buffer.pair_with(place(saved), |own, packed| out.push(Rect::between(packed, own)));
            }
            if *len > 0 && *access != Access::Read {
                buffer.pair_with(place(lent), |own, packed| back.push(Rect::between(own, packed)));
            }
        }
        let lists = self.lists.as_ref().inspect(|lists| lists.await_promises());
        // SAFETY: the regions last as they promise, and the keeper has the rest until `passed`.
        unsafe {
            let queued = commands
                .copy_and_signal(&out, &*self.arrived)
                .and_then(|()| lists.map_or(Ok(()), |lists| lists.queue_early(stream)))
                .and_then(|()| self.released.as_deref().map_or(Ok(()), |flag| commands.wait(flag)))
                .and_then(|()| {
                    lists.and_then(|it| it.late.as_ref()).map_or(Ok(()), |it| it.queue())
                })
                .and_then(|()| commands.copy_and_signal(&back, &*self.passed));
            if let Err(fault) = queued {
                self.fault.get_or_init(|| fault);
                if let Err(fault) = commands.signal(&*self.passed) {
                    self.lose(fault);
                }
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
            && !self.parts.iter().any(Part::is_on_host)
    }

    /// Lets the stream go on, and says whether it could: what a message has not filled is made up
    /// from the stream's copy, which must have come. Nothing else writes the relay any more.
    pub(super) fn try_release(&self) -> bool {
        if self.is_released.load(Relaxed) {
            return true;
        }
        let mut unfilled = self.parts.iter().filter(|part| part.unfilled() > 0).peekable();
        if unfilled.peek().is_some() && self.arrived.is_set() != Ok(true) {
            // Only a stream that has failed passes without arriving, and it copies nothing back.
            if !self.has_passed() {
                return false;
            }
        } else {
            for part in unfilled {
                let rest = self.relay_start() + part.len - part.unfilled();
                let at = |place| std::ptr::with_exposed_provenance_mut::<u8>(rest + place);
                // SAFETY: these are the ends of the part's two places, and the stream is waiting.
                unsafe { at(part.lent).copy_from_nonoverlapping(at(part.saved), part.unfilled()) };
            }
        }
        self.lists.iter().for_each(|lists| self.finish_lists(lists));
        self.is_released.store(true, Relaxed);
        self.released.iter().for_each(|flag| flag.set());
        true
    }

    /// Lists the copies of what has come through the relay.
    fn finish_lists(&self, lists: &Lists) {
        lists.early().into_iter().for_each(|early| early.start.set());
        for (region, part) in self.parts.iter().enumerate() {
            if let (Some(late), Access::Pull, true) =
                (&lists.late, part.access, self.is_relayed(region))
            {
                let (to, from) = (part.buffer.span().address(), self.place_in_relay(region));
                // SAFETY: the stream keeps both, and the activity that lists has ended.
                unsafe { late.push(to, from, part.filled.load(Relaxed)) };
            }
        }
    }

    pub(super) fn has_passed(&self) -> bool {
        self.passed.is_set().map_err(|fault| self.lose(fault)) == Ok(true) || self.is_lost()
    }
}

struct Arrival(Arc<Passage>, Option<usize>);

impl Gate for Arrival {
    fn is_open(&mut self) -> Result<bool, Fault> {
        match self.1.map(|region| self.0.parts[region].opening.get()) {
            Some(None) => Ok(false),
            Some(Some(Err(fault))) => Err(fault.clone()),
            _ => self.0.has_arrived(),
        }
    }
}
