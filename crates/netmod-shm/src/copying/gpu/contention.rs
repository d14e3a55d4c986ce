//! Keeps short messages off a shared GPU's compute engine while that keeps changing hands.
//!
//! With kernels between the messages, each IPC copy waits for a turn. Staging through pinned memory
//! uses only the copy engines, and is then faster. Both ends of a pair time their copies, and a
//! sender that hears of a wait stages for a while before it tries again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpu_attr::MemoryKind;
use gpu_mem::{TURN, Turns};
use rankwire_core::Reason;

use crate::Strided;
use crate::node::Node;

/// A longer message takes more time over the bus than a turn does.
static LONGEST_STAGED: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
    std::env::var("XLIMIT").map_or(256 << 10, |it| it.parse().unwrap())
});
/// No GPU that is worth sharing copies within itself more slowly.
const BYTES_PER_NANOSECOND: usize = 200;
const CONTENDED: Reason = Reason("copies have waited for a GPU that other processes use too");

#[derive(Default)]
pub struct Contention {
    turns: Turns,
    /// By member: the waits of both ends that this rank has heard of.
    heard: Vec<u32>,
    /// When the copies that are being timed were queued, and their bytes.
    timed: Option<(Instant, usize)>,
}

impl Contention {
    /// Notes a copy to or from another process on the same GPU. Behind others, its time says nothing.
    #[inline]
    pub fn note_copy(&mut self, len: usize, is_first: bool) {
        match &mut self.timed {
            Some((_, bytes)) => *bytes += len,
            None if is_first => self.timed = Some((Instant::now(), len)),
            None => {}
        }
    }

    /// Notes that some copy has ended.
    #[inline]
    pub fn note_end(&mut self, node: &Node) {
        if let Some((start, bytes)) = self.timed.take()
            && start.elapsed() >= TURN + Duration::from_nanos((bytes / BYTES_PER_NANOSECOND) as u64)
        {
            node.members[node.me].header.turns_waited.0.fetch_add(1, Relaxed);
        }
    }

    /// Fails if device memory had better be staged than offered.
    #[inline]
    pub fn admit(&mut self, node: &Node, peer: usize, blocks: &Strided) -> Result<(), Reason> {
        // Staging managed memory takes the compute engine too, and so may packing.
        let is_managed = blocks.span.attributes().kind() == MemoryKind::CudaManaged;
        if is_managed || blocks.count > 1 || blocks.span.len() > *LONGEST_STAGED || peer == node.me
        {
            return Ok(());
        }
        let waits_of = |member: usize| node.members[member].header.turns_waited.0.load(Relaxed);
        let waits = waits_of(node.me).wrapping_add(waits_of(peer));
        self.heard.resize(node.members.len(), 0);
        let has_waited = std::mem::replace(&mut self.heard[peer], waits) != waits;
        if self.turns.allows_copy() {
            self.turns.note(has_waited);
            if !has_waited {
                return Ok(());
            }
        }
        Err(CONTENDED)
    }
}
