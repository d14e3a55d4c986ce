//! Copies that have a GPU end: which rank makes each, and when.
//!
//! Two processes on one GPU pay about 140 µs whenever its compute engine passes between them. So
//! the end that made a pair's last copy makes the next, and a rank tells of its bounce copies only
//! when all have ended, so that a whole window of messages passes the engine on once.

mod bounce;
mod exports;
mod fast_path;
mod launches;
mod mappings;
mod reach;
mod recall;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpu_attr::MemoryKind;
use gpu_mem::{Handle, Strided};
use rankwire_core::{Copier, Fault, Reason, Token};
use slab::Slab;

use self::bounce::{Bounce, Room};
use self::exports::Exports;
pub use self::fast_path::Taken;
use self::fast_path::{EXPRESS, FastPath};
use self::launches::Launches;
use self::mappings::Mapped;
use self::reach::Reach;
pub use self::recall::take_back;
use super::board::Board;
use super::side::Side;
use super::slot::{End, Slot, Work};
use super::transfer::{Transfer, Wait};
use super::why::Why;
use crate::node::Node;
use crate::{Config, Span};

/// So many open offers make a burst, and so many offers in bursts a stream.
const BURST: usize = 8;
const STREAM: u32 = 256;

/// What a transport has done with GPU memory so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpcCounts {
    /// Copies that this rank made.
    pub copies: u64,
    /// The batches that it made them in.
    pub launches: u64,
    /// Buffers of peers that it has mapped.
    pub mapped: u64,
    /// Those still mapped.
    pub held: usize,
    /// Their bytes.
    pub held_bytes: usize,
}

/// A copy that this end has started and not yet told the other of.
struct Flight {
    len: usize,
    is_bounce: bool,
    mapped: Option<Arc<Mapped>>,
}

/// The part of a transfer's state that concerns GPUs.
pub struct Progress {
    shares_gpu: bool,
    waiting_since: Option<Instant>,
    /// The allocation whose descriptor this transfer has asked for.
    asked_for: Option<u64>,
    flight: Option<Flight>,
    room: Option<Room>,
}

impl Progress {
    #[inline]
    pub fn new(own: &Side, theirs: &Side) -> Self {
        let shares_gpu =
            own.is(Side::EXPORTED) && theirs.is(Side::EXPORTED) && own.gpu == theirs.gpu;
        Self { shares_gpu, waiting_since: None, asked_for: None, flight: None, room: None }
    }

    #[inline]
    pub fn is_copying(&self) -> bool {
        self.flight.is_some()
    }

    fn waited(&mut self, now: Instant) -> Duration {
        now - *self.waiting_since.get_or_insert(now)
    }
}

pub struct Gpu {
    config: Config,
    is_in_use: bool,
    exports: Exports,
    reach: Reach,
    launches: Launches,
    fast_path: FastPath,
    /// Offers that have ended without a transfer, for the sink.
    pub verdicts: Vec<(Token, Result<(), Reason>)>,
    /// The peer of the latest offers, and how many of them came in bursts with no other traffic.
    streak: (usize, u32),
    bounce: Bounce,
    bounces_running: usize,
    /// The transfers whose bounce copy has ended, untold.
    bounced: Vec<usize>,
    ended: Vec<(Token, Result<(), Fault>)>,
    /// The time of this round, read on first need.
    now: Option<Instant>,
    copies: u64,
}

impl Gpu {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            is_in_use: false,
            exports: Exports::default(),
            reach: Reach::new(config),
            launches: Launches::default(),
            fast_path: FastPath::default(),
            verdicts: Vec::new(),
            streak: (0, 0),
            bounce: Bounce::new(config.bounce_bytes),
            bounces_running: 0,
            bounced: Vec::new(),
            ended: Vec::new(),
            now: None,
            copies: 0,
        }
    }

    pub fn counts(&self) -> IpcCounts {
        let (held, held_bytes) = self.reach.mappings.held();
        let (copies, launches, mapped) = (self.copies, self.launches.total, self.reach.opened);
        IpcCounts { copies, launches, mapped, held, held_bytes }
    }

    /// Whether this rank has ever offered, or accepted into, memory of a GPU backend.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    pub fn is_copying(&self) -> bool {
        self.launches.is_running() || self.fast_path.is_gathering()
    }

    /// Whether offers are being taken on the fast path, one after another.
    #[inline]
    pub fn is_in_burst(&self) -> bool {
        self.fast_path.is_gathering()
    }

    /// Adds what a peer needs to know of a span's GPU. An error says why it has no handle.
    #[inline(always)]
    pub fn describe(
        &mut self,
        node: &Node,
        peer: usize,
        span: &Span,
        side: &mut Side,
    ) -> Result<(), Reason> {
        let memory = span.attributes();
        side.traits |= if span.is_device() { Side::DEVICE } else { 0 };
        if !self.config.ipc {
            side.traits |= Side::IPC_OFF;
            return Err(Why::IpcOff.reason());
        }
        (side.backend, side.key) = (exports::backend_number(memory), exports::key(memory));
        (side.base, side.size) = (memory.base(), memory.size());
        self.is_in_use |= side.backend != 0;
        if !span.is_device() || node.shares_process(peer) {
            return Err(Why::NotExported.reason());
        }
        let lies_on_gpu = memory.kind() != MemoryKind::LevelZeroHost && memory.device().is_some();
        // Staging managed memory takes the compute engine too, so a bounce loses nothing.
        let is_worth_it = span.len() >= self.config.bounce_from
            || (memory.kind() == MemoryKind::CudaManaged && span.len() > crate::EAGER);
        if lies_on_gpu && self.config.bounce_bytes > 0 && is_worth_it {
            side.traits |= Side::BOUNCES;
        }
        side.gpu = self.exports.get(node, memory)?;
        side.traits |= Side::EXPORTED;
        Ok(())
    }

    /// The handle of the side that was last described, if it has one.
    #[inline]
    pub fn handle_of(&self, side: &Side) -> Option<&Handle> {
        self.exports.handle().filter(|_| side.is(Side::EXPORTED))
    }

    /// Notes an offer of device memory, made while `open` others are. A long one-way stream hands
    /// the turn to its receiver, whose copies need no answer first.
    #[inline]
    pub fn note_offer(&mut self, node: &Node, peer: usize, open: usize) {
        let count = if self.streak.0 == peer { self.streak.1 } else { 0 };
        self.streak = (peer, count + u32::from(open >= BURST));
        if self.streak.1 == STREAM {
            self.streak.1 = 0;
            set_turn(node, peer, peer);
        }
    }

    /// Starts to copy an offer that was just taken, if it can take the fast path.
    #[inline]
    pub fn take_on_fast_path(
        &mut self,
        node: &Node,
        slot: &Slot,
        taken: Taken,
        [own, theirs]: [&Side; 2],
        into: &Span,
    ) -> bool {
        self.streak.1 = 0;
        let is_plain = |side: &Side| side.is(Side::EXPORTED) && !side.is(Side::STRIDED);
        let parts = (&self.reach.mappings, &mut self.launches);
        let is_started = is_plain(own)
            && is_plain(theirs)
            && (own.backend, own.len) == (theirs.backend, theirs.len)
            && (own.gpu != theirs.gpu || has_shared_turn(node, taken.owner))
            && self.fast_path.start(parts, slot, taken, [own, theirs], into).is_some();
        self.copies += u64::from(is_started);
        is_started
    }

    /// Launches the copies that are queued.
    #[inline]
    pub fn launch(&mut self) {
        self.fast_path.queue_gathered(&mut self.launches);
        self.launches.flush();
    }

    /// Deals with the copies that have ended. Returns whether there were any.
    #[inline]
    pub fn begin_round(
        &mut self,
        node: &Node,
        board: &Board,
        transfers: &mut Slab<Transfer>,
    ) -> bool {
        self.now = None;
        if !self.launches.is_running() {
            return false;
        }
        self.launches.poll(&mut self.ended);
        let any = !self.ended.is_empty();
        for (Token(key), outcome) in self.ended.drain(..) {
            if key as usize & EXPRESS != 0 {
                self.fast_path.end(node, board, key as usize, outcome, &mut self.verdicts);
                continue;
            }
            let transfer = &mut transfers[key as usize];
            let slot = board.slot(transfer.owner, transfer.index);
            let flight = transfer.gpu.flight.as_mut().expect("a copy belongs to a transfer");
            let (len, is_bounce) = (flight.len, flight.is_bounce);
            // The peer may recall its buffer as soon as it hears that the copy has ended.
            flight.mapped = None;
            self.bounces_running -= usize::from(is_bounce);
            match outcome {
                Ok(()) if is_bounce => {
                    self.bounced.push(key as usize);
                    continue;
                }
                Ok(()) => slot.finish(transfer.end),
                Err(fault) => {
                    let rank = node.members[transfer.peer].rank;
                    tracing::info!("a GPU copy to or from rank {rank} failed: {fault}");
                    let is_fill = is_bounce && transfer.end == End::Sender;
                    slot.give_up(transfer.end, if is_fill { 0 } else { len }, Why::CopyFailed);
                }
            }
            (transfer.gpu.flight, transfer.wait) = (None, Wait::Nothing);
            node.wake(transfer.peer);
        }
        any
    }

    /// Launches the round's copies, and tells of the bounce copies once none is left running.
    #[inline]
    pub fn end_round(&mut self, node: &Node, board: &Board, transfers: &mut Slab<Transfer>) {
        self.launch();
        if self.bounces_running != 0 {
            return;
        }
        for key in self.bounced.drain(..) {
            let transfer = &mut transfers[key];
            let slot = board.slot(transfer.owner, transfer.index);
            transfer.done += transfer.gpu.flight.take().map_or(0, |flight| flight.len);
            transfer.wait = Wait::Nothing;
            match transfer.end {
                End::Sender => slot.mark_filled(),
                End::Receiver => slot.finish(End::Receiver),
            }
            node.wake(transfer.peer);
        }
    }

    /// Queues this end's next copy, if one is due.
    pub fn step(
        &mut self,
        node: &mut Node,
        slot: &Slot,
        work: Work,
        key: usize,
        transfer: &mut Transfer,
    ) -> Wait {
        let (end, other) = (transfer.end, transfer.end.other());
        if work.wants_descriptor(other) {
            let lent = transfer.gpu.room.map_or(transfer.span, |room| room.span);
            reach::send_descriptor(node, slot, transfer.peer, other, lent.attributes());
        }
        if transfer.gpu.is_copying() || work.is_busy(other) {
            return Wait::Change;
        }
        let now = *self.now.get_or_insert_with(Instant::now);
        match (work.is_bouncing(), end) {
            (true, End::Sender) if !work.is_filled() => self.fill(node, slot, key, transfer, now),
            (true, End::Receiver) if work.is_filled() => {
                transfer.theirs = slot.side(End::Sender);
                self.copy(node, slot, work, key, transfer, now)
            }
            _ if work.is_unable(end) => Wait::Change,
            _ if work.is_unable(other)
                || has_turn(node, transfer)
                || transfer.gpu.waited(now) >= self.config.ipc_takeover =>
            {
                self.copy(node, slot, work, key, transfer, now)
            }
            _ => Wait::Time,
        }
    }

    /// Copies between this end's span and the other's buffer or bounce buffer.
    fn copy(
        &mut self,
        node: &mut Node,
        slot: &Slot,
        work: Work,
        key: usize,
        transfer: &mut Transfer,
        now: Instant,
    ) -> Wait {
        if self.launches.is_gathering(now) {
            return Wait::Nothing;
        }
        let (end, is_bounce) = (transfer.end, work.is_bouncing());
        let owner = transfer.theirs.is(Side::SHARED).then(|| Arc::clone(&self.launches.pinning));
        let mut pinning = owner.as_ref().and_then(|copies| copies.try_lock().ok());
        if owner.is_some() && pinning.is_none() {
            if transfer.gpu.waited(now) < reach::UNMAPPING_WAIT {
                return Wait::Time;
            }
            return give_up(node, slot, transfer, 0, Why::NotMapped);
        }
        let way = match self.reach.prepare(node, slot, work, transfer, now) {
            Ok(way) => way,
            Err(wait) => return wait,
        };
        let Some(len) = slot.claim(end, transfer.len, transfer.theirs.len) else {
            return Wait::Change;
        };
        let pins = pinning.as_deref_mut().zip(owner.as_ref());
        let Some((theirs, mapped)) = self.reach.open(node, slot, transfer, way, pins) else {
            return give_up(node, slot, transfer, len, Why::NotMapped);
        };
        // Only a bounced transfer comes in several claims, and it has no gaps.
        let rest = transfer.span.part(transfer.done, transfer.span.len() - transfer.done);
        let (own, theirs) =
            (transfer.shape.over(rest, len), transfer.theirs.shape.over(theirs, len));
        let (to, from) = if end == End::Sender { (theirs, own) } else { (own, theirs) };
        if let Some(mut copies) = pinning {
            copies.copy(to.span, from.span, Token(key as u64));
            self.launches.note_pinned();
        } else {
            self.launches.queue(to, from, key);
        }
        if transfer.gpu.shares_gpu && !has_turn(node, transfer) {
            set_turn(node, transfer.peer, node.me);
        }
        self.note_flight(transfer, Flight { len, is_bounce, mapped })
    }

    /// Copies the sender's next bytes into its bounce buffer, whose last have been taken.
    fn fill(
        &mut self,
        node: &Node,
        slot: &Slot,
        key: usize,
        transfer: &mut Transfer,
        now: Instant,
    ) -> Wait {
        if let Some(room) = transfer.gpu.room.take() {
            self.bounce.give_back(room);
        }
        if self.launches.is_gathering(now) {
            return Wait::Nothing;
        }
        let rest = transfer.span.part(transfer.done, transfer.len - transfer.done);
        let room = match self.bounce.take(&rest) {
            Ok(Some(room)) => *transfer.gpu.room.insert(room),
            Ok(None) => return Wait::Time,
            Err(bounce::Refused) => return give_up(node, slot, transfer, 0, Why::NoBounce),
        };
        let len = room.span.len();
        let mut side = Side { address: room.span.address(), len, ..Side::default() };
        if self.describe(node, transfer.peer, &room.span, &mut side).is_err() {
            return give_up(node, slot, transfer, 0, Why::NoBounce);
        }
        slot.describe(End::Sender, &side, self.handle_of(&side));
        self.launches.queue(
            Strided::contiguous(room.span),
            Strided::contiguous(rest.part(0, len)),
            key,
        );
        self.note_flight(transfer, Flight { len, is_bounce: true, mapped: None })
    }

    fn note_flight(&mut self, transfer: &mut Transfer, flight: Flight) -> Wait {
        self.copies += 1;
        self.bounces_running += usize::from(flight.is_bounce);
        (transfer.gpu.flight, transfer.gpu.waiting_since) = (Some(flight), None);
        Wait::Change
    }

    /// Gives back what an ended transfer held.
    #[inline]
    pub fn forget(&mut self, node: &mut Node, transfer: &mut Transfer) {
        self.reach.end_request(node, transfer);
        if let Some(room) = transfer.gpu.room.take() {
            self.bounce.give_back(room);
        }
    }

    /// Unmaps and frees everything. No copy is in flight, here or at a peer.
    pub fn close(&mut self) {
        self.reach.mappings.close();
        self.bounce.close();
    }
}

fn give_up(node: &Node, slot: &Slot, transfer: &Transfer, share: usize, why: Why) -> Wait {
    slot.give_up(transfer.end, share, why);
    node.wake(transfer.peer);
    Wait::Nothing
}

/// Whether this end should copy when both can.
fn has_turn(node: &Node, transfer: &Transfer) -> bool {
    if !transfer.gpu.shares_gpu {
        return transfer.end == End::Receiver;
    }
    has_shared_turn(node, transfer.peer)
}

/// Whether this end makes the pair's next copy on a GPU that both use.
pub fn has_shared_turn(node: &Node, peer: usize) -> bool {
    let (low, high) = (node.me.min(peer), node.me.max(peer));
    let word = node.members[low].header.higher_has_turn[high / 64].load(Relaxed);
    (word >> (high % 64) & 1 == 1) == (node.me == high)
}

fn set_turn(node: &Node, peer: usize, to: usize) {
    let (low, high) = (node.me.min(peer), node.me.max(peer));
    let (word, bit) = (&node.members[low].header.higher_has_turn[high / 64], 1 << (high % 64));
    if to == high {
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}
