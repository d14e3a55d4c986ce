//! Makes the copies that have a GPU end: exports buffers, maps those of peers, and batches launches.

mod contention;
mod exports;
mod launches;
mod mappings;
mod on_stream;
mod reach;
mod recall;
mod rows;
mod staging;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_attr::{Backend, MemoryKind, Placement};
use rankwire_core::single_copy::{End, Handle, Launch, Side, Slot, Why};
use rankwire_core::{Copier, Fault, Reason, Token};
use rustc_hash::FxHashMap;

use self::contention::Contention;
use self::exports::Exports;
use self::launches::Launches;
use self::mappings::Mapped;
use self::on_stream::StreamSlots;
pub use self::on_stream::{Offered, Pull, Reachable};
use self::reach::Reach;
pub use self::reach::send_descriptor;
pub use self::recall::take_back;
use self::rows::{Merger, ROWS};
use self::staging::DeviceStaging;
use super::Transfer;
use crate::node::Node;
use crate::{Config, Span, Strided};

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

pub struct Gpu {
    config: Config,
    pub contention: Contention,
    exports: Exports,
    pub reach: Reach,
    launches: Launches,
    merger: Merger,
    pub staging: DeviceStaging,
    stream_slots: StreamSlots,
    /// What keeps a peer's buffer mapped, by the key of the copy that uses it.
    in_use: FxHashMap<usize, Arc<Mapped>>,
    ended: Vec<(Token, Result<(), Fault>)>,
    /// The first reading of the clock, and the latest.
    clock: [Instant; 2],
    copies: u64,
}

impl Gpu {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            contention: Contention::default(),
            exports: Exports::default(),
            reach: Reach::new(config),
            launches: Launches::default(),
            merger: Merger::default(),
            staging: DeviceStaging::new(config.bounce_bytes),
            stream_slots: StreamSlots::default(),
            in_use: FxHashMap::default(),
            ended: Vec::new(),
            clock: [Instant::now(); 2],
            copies: 0,
        }
    }

    pub fn counts(&self) -> IpcCounts {
        let (held, held_bytes) = self.reach.mappings.held();
        let (copies, launches, mapped) = (self.copies, self.launches.total, self.reach.opened);
        IpcCounts { copies, launches, mapped, held, held_bytes }
    }

    pub fn read_clock(&mut self) -> Duration {
        self.clock[1] = Instant::now();
        self.clock[1] - self.clock[0]
    }

    pub fn is_gathering(&self) -> bool {
        self.launches.is_gathering(self.clock[1])
    }

    /// Whether the user allows mapping peers' memory for a GPU.
    pub fn may_map(&self) -> bool {
        self.config.ipc
    }

    /// Notes that device memory is about to be sent, and fails if it had better be staged.
    #[inline]
    pub fn admit(&mut self, node: &Node, peer: usize, blocks: &Strided) -> Result<(), Reason> {
        self.contention.note_message(node, peer);
        let exports = &mut self.exports;
        let is_exported = || exports.get(node, blocks.span.attributes()).1.is_ok();
        self.contention.admit(node, peer, blocks, is_exported)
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
        if !self.config.ipc {
            side.traits |= Side::IPC_OFF;
            return Err(Why::IpcOff.reason());
        }
        (side.backend, side.key) = (exports::backend_number(memory), exports::key(memory));
        (side.base, side.size) = (memory.base(), memory.size());
        if !span.is_device() || node.shares_process(peer) {
            return Err(Why::NotExported.reason());
        }
        let lies_on_gpu =
            memory.kind().placement() >= Placement::Managed && memory.device().is_some();
        // Staging managed memory takes the compute engine too, so a bounce loses nothing.
        let is_worth_it = span.len() >= self.config.bounce_from
            || (memory.kind() == MemoryKind::CudaManaged && span.len() > crate::EAGER);
        if lies_on_gpu && self.config.bounce_bytes > 0 && is_worth_it {
            side.traits |= Side::BOUNCES;
        }
        let exported;
        (side.gpu, exported) = self.exports.get(node, memory);
        exported?;
        side.traits |= Side::EXPORTED;
        Ok(())
    }

    #[inline]
    pub fn handle(&self) -> Option<&Handle> {
        self.exports.handle().map(|handle| &handle.0)
    }

    #[inline]
    pub fn copy_if_mapped(
        &mut self,
        peer: usize,
        sides: [&Side; 2],
        to: &Span,
        key: usize,
    ) -> bool {
        let is_first = !self.launches.is_running();
        let parts = (&self.reach.mappings, &mut self.launches);
        let is_queued = self.merger.add(parts, (peer, key), sides, to).is_some();
        if is_queued && sides[0].gpu == sides[1].gpu && self.times_copies(to) {
            self.contention.note_copy(to.len(), is_first);
        }
        self.copies += u64::from(is_queued);
        is_queued
    }

    /// Only CUDA's turns at a GPU have been measured.
    #[inline]
    fn times_copies(&self, own: &Span) -> bool {
        self.config.adapts_to_contention && own.attributes().backend() == Some(Backend::Cuda)
    }

    /// Copies between this end's span and the other's buffer or device staging.
    pub fn copy(
        &mut self,
        node: &mut Node,
        slot: &Slot,
        (key, transfer): (usize, &mut Transfer),
        waited: Duration,
        claim: impl FnOnce(&Transfer) -> Option<usize>,
    ) -> Launch {
        let may_wait = waited < reach::UNMAPPING_WAIT;
        let owner = transfer.theirs.is(Side::SHARED).then(|| Arc::clone(&self.launches.pinning));
        let mut pinning = owner.as_ref().and_then(|copies| copies.try_lock().ok());
        if owner.is_some() && pinning.is_none() {
            return if may_wait { Launch::Later } else { Launch::Refused(0) };
        }
        let Some(way) = self.reach.prepare(node, slot, transfer, may_wait) else {
            return Launch::Later;
        };
        let Some(len) = claim(transfer) else { return Launch::Unclaimed };
        let pins = pinning.as_deref_mut().zip(owner.as_ref());
        let Some((theirs, mapped)) = self.reach.open(node, slot, transfer, way, pins) else {
            return Launch::Refused(len);
        };
        // Only a staged transfer comes in several claims, and it has no gaps.
        let rest = transfer.span.part(transfer.done, transfer.span.len() - transfer.done);
        let (own, theirs) =
            (transfer.shape.over(rest, len), transfer.theirs.shape.over(theirs, len));
        let (to, from) = if transfer.end == End::Sender { (theirs, own) } else { (own, theirs) };
        if let Some(mut copies) = pinning {
            copies.copy(to.span, from.span, Token(key as u64));
            self.launches.note_pinned();
        } else {
            if transfer.shares_gpu && self.times_copies(&transfer.span) {
                self.contention.note_copy(len, !self.launches.is_running());
            }
            self.launches.queue(to, from, key);
        }
        self.in_use.extend(mapped.map(|mapped| (key, mapped)));
        self.copies += 1;
        Launch::Queued(len)
    }

    pub fn copy_into_staging(&mut self, room: Span, from: Span, key: usize, shares_gpu: bool) {
        if shares_gpu && self.times_copies(&from) {
            self.contention.note_copy(from.len(), !self.launches.is_running());
        }
        self.launches.queue(room.into(), from.into(), key);
        self.copies += 1;
    }

    #[inline]
    pub fn launch(&mut self) {
        self.merger.queue_gathered(&mut self.launches);
        self.launches.flush();
    }

    /// Lets go of mappings first, since a peer may recall its buffer once it hears of the copy's end.
    #[inline]
    pub fn poll(&mut self, node: &Node, ended: &mut Vec<(usize, Result<(), Fault>)>) {
        if self.launches.is_running() {
            self.launches.poll(&mut self.ended);
        }
        if !self.ended.is_empty() {
            self.contention.note_end(node);
        }
        for (Token(key), outcome) in self.ended.drain(..) {
            if let Err(fault) = &outcome {
                tracing::info!("a GPU copy to or from a peer failed: {fault}");
            }
            if key as usize & ROWS != 0 {
                self.merger.end(key as usize, |key| ended.push((key, outcome.clone())));
            } else {
                self.in_use.remove(&(key as usize));
                ended.push((key as usize, outcome));
            }
        }
    }

    /// Unmaps and frees everything. No copy is in flight, here or at a peer.
    pub fn close(&mut self) {
        self.reach.mappings.close();
        self.staging.close();
    }
}
