//! What the single-copy rendezvous needs of a node: its slots, and the means to reach peers' buffers.

mod gpu;
mod host;

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use rankwire_core::single_copy::{
    self, CpuCopy, Handle, Launch, MOST_SLOTS, NoStaging, Side, Slot, StreamSlot, Tuning, Why,
};
use rankwire_core::{Fault, Reason};

pub use self::gpu::{Gpu, IpcCounts, Offered, Pull, Reachable, take_back};
use self::host::Host;
use crate::node::Node;
use crate::region::{Apart, Shared, View};
use crate::{Config, EAGER, Span};

/// How long a closing rank waits for a live peer to end a copy.
const LETTING_GO: Duration = Duration::from_secs(30);

/// The most offers that a rank's stream calls have open. Further calls go through the host.
const STREAM_SLOTS: usize = 512;

pub type Offers = single_copy::SingleCopy<Attributes, View<Table>>;
type Transfer = single_copy::Transfer<Attributes>;

/// A member's offers.
#[repr(C)]
pub struct Table {
    answered: Apart<[AtomicU8; MOST_SLOTS]>,
    slots: [Slot; MOST_SLOTS],
    on_streams: [StreamSlot; STREAM_SLOTS],
}

// SAFETY: only atomics.
unsafe impl Shared for Table {}

impl single_copy::Table for View<Table> {
    #[inline(always)]
    fn slots(&self) -> &[Slot] {
        &self.slots
    }

    #[inline(always)]
    fn answered(&self) -> &[AtomicU8] {
        &self.answered.0
    }

    #[inline(always)]
    fn prefetch_for_write<T>(value: &T) {
        crate::region::prefetch_for_write(value);
    }
}

pub fn offers(node: &Node, config: &Config) -> Offers {
    let table = |member| node.segment.view(node.layout.offers(member).start);
    let tuning = Tuning {
        eager: EAGER,
        claim: 512 << 10,
        always_at_once: 8 << 10,
        mapped_at_once: 32 << 10,
        exchanged_at_once: 2 << 20,
        takeover: config.ipc_takeover,
    };
    Offers::new(node.me, (0..node.members.len()).map(table).collect(), tuning)
}

/// What copies to and from peers' buffers.
pub struct Copiers {
    pub host: Host,
    pub gpu: Gpu,
}

impl Copiers {
    pub fn new(node: &Node, config: &Config) -> Self {
        Self { host: Host::new(node, config), gpu: Gpu::new(config) }
    }

    #[inline(always)]
    pub fn on<'a>(&'a mut self, node: &'a mut Node) -> Access<'a> {
        Access { node, host: &mut self.host, gpu: &mut self.gpu }
    }
}

/// A node, with the means to copy within it.
pub struct Access<'a> {
    node: &'a mut Node,
    host: &'a mut Host,
    gpu: &'a mut Gpu,
}

impl Access<'_> {
    /// Ends every offer, and returns once no GPU or peer touches a span of ours.
    pub fn close(mut self, offers: &mut Offers) {
        let deadline = Instant::now() + LETTING_GO;
        offers.close(&mut self, |Self { node, .. }, peer, is_copying| {
            while is_copying() && !node.has_ended(peer) {
                if Instant::now() > deadline {
                    let (rank, peer) = (node.members[node.me].rank, node.members[peer].rank);
                    eprintln!(
                        "rankwire: rank {rank} aborts: rank {peer} will not let go of a buffer"
                    );
                    std::process::abort();
                }
                std::thread::sleep(Duration::from_micros(100));
                node.look_thoroughly();
            }
        });
        self.gpu.close();
    }
}

impl single_copy::Node<Attributes> for Access<'_> {
    #[inline(always)]
    fn shares_process(&self, peer: usize) -> bool {
        self.node.shares_process(peer)
    }

    #[inline(always)]
    fn wake(&self, peer: usize) {
        self.node.wake(peer);
    }

    fn now(&mut self) -> Duration {
        self.gpu.read_clock()
    }

    #[inline(always)]
    fn describe(&mut self, peer: usize, span: &Span, side: &mut Side) -> Result<(), Reason> {
        let exported = self.gpu.describe(self.node, peer, span, side);
        if !span.is_device() {
            self.host.describe(self.node, peer, span, side);
        }
        exported
    }

    #[inline(always)]
    fn handle(&self) -> Option<&Handle> {
        self.gpu.handle()
    }

    #[inline]
    fn copy_on_cpu(&mut self, copy: CpuCopy<'_, Attributes>) -> Result<(), Why> {
        self.host.copy(self.node, copy)
    }

    #[inline]
    fn has_turn(&self, peer: usize) -> bool {
        has_turn(self.node, peer)
    }

    fn set_turn(&mut self, peer: usize, to: usize) {
        set_turn(self.node, peer, to);
    }

    fn is_gathering(&self) -> bool {
        self.gpu.is_gathering()
    }

    fn copy_on_gpu(
        &mut self,
        slot: &Slot,
        transfer: &mut Transfer,
        key: usize,
        waited: Duration,
        claim: impl FnOnce(&Transfer) -> Option<usize>,
    ) -> Launch {
        self.gpu.copy(self.node, slot, (key, transfer), waited, claim)
    }

    #[inline]
    fn copy_if_mapped(&mut self, peer: usize, sides: [&Side; 2], to: &Span, key: usize) -> bool {
        self.gpu.copy_if_mapped(peer, sides, to, key)
    }

    fn take_staging(&mut self, from: &Span) -> Result<Option<Span>, NoStaging> {
        self.gpu.staging.take(from)
    }

    fn give_back_staging(&mut self, room: Span) {
        self.gpu.staging.give_back(room);
    }

    fn copy_into_staging(&mut self, room: Span, from: Span, key: usize, shares_gpu: bool) {
        self.gpu.copy_into_staging(room, from, key, shares_gpu);
    }

    #[inline]
    fn launch(&mut self) {
        self.gpu.launch();
    }

    #[inline]
    fn poll_copies(&mut self, ended: &mut Vec<(usize, Result<(), Fault>)>) {
        self.gpu.poll(self.node, ended);
    }

    fn send_descriptor(&mut self, peer: usize, span: &Span) {
        gpu::send_descriptor(self.node, peer, span.attributes());
    }

    #[inline]
    fn forget(&mut self, transfer: &mut Transfer) {
        self.gpu.reach.end_request(self.node, transfer);
    }
}

/// Whether this member makes the pair's next copy on a GPU that both use.
#[inline]
pub fn has_turn(node: &Node, peer: usize) -> bool {
    let (low, high) = (node.me.min(peer), node.me.max(peer));
    let word = node.members[low].header.higher_has_turn[high / 64].load(Relaxed);
    (word >> (high % 64) & 1 == 1) == (node.me == high)
}

fn set_turn(node: &Node, peer: usize, to: usize) {
    let (low, high) = (node.me.min(peer), node.me.max(peer));
    let (word, bit) = (&node.members[low].header.higher_has_turn[high / 64], high % 64);
    if to == high {
        word.fetch_or(1 << bit, Relaxed);
    } else {
        word.fetch_and(!(1 << bit), Relaxed);
    }
}

/// Has this member make the next copy of each of its pairs.
pub fn take_turns(node: &Node) {
    let others = (0..node.members.len()).filter(|&peer| peer != node.me && !has_turn(node, peer));
    others.for_each(|peer| set_turn(node, peer, node.me));
}
