//! Picks routes for a GPU that several processes use, with kernels between their messages.
//!
//! Each IPC copy then waits for a turn at the compute engine. Both ends of a pair time their copies,
//! and after a wait two things change for a while. Short messages are staged through pinned memory,
//! which needs only the copy engines. And the rank that was the last to come back from its own work
//! makes the copies, since the GPU is still with it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpu_attr::MemoryKind;
use gpu_mem::{TURN, Turns};
use rankwire_core::Reason;

use crate::Strided;
use crate::copying::take_turns;
use crate::node::Node;

/// A rank that has not polled for this long has been at its own work.
const ABSENCE: Duration = Duration::from_micros(40);
/// No GPU that is worth sharing copies within itself more slowly.
const BYTES_PER_NANOSECOND: usize = 200;
const CONTENDED: Reason = Reason("copies have waited for a GPU that other processes use too");

#[derive(Default)]
pub struct Contention {
    turns: Turns<128>,
    /// By member: the waits of both ends that this rank has heard of.
    heard: Vec<u32>,
    /// When the copies that are being timed were queued, and their bytes.
    timed: Option<(Instant, usize)>,
    /// When this rank was last seen in a call. It is kept only while the GPU is contended.
    seen: Option<Instant>,
    /// A collective has named the rank that makes the copies, which holds until this one leaves.
    has_leader: bool,
}

impl Contention {
    /// Notes a copy to or from another process on the same GPU. Behind others, its time says nothing.
    #[inline]
    pub fn note_copy(&mut self, len: usize, is_first: bool) {
        match &mut self.timed {
            Some((_, bytes)) => *bytes += len,
            None if is_first && !self.turns.is_paused() => self.timed = Some((Instant::now(), len)),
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

    #[inline]
    pub fn note_poll(&mut self) {
        if let Some(seen) = &mut self.seen {
            *seen = Instant::now();
        }
    }

    /// Notes that a collective has named the rank that makes the copies.
    pub fn note_leader(&mut self) {
        self.has_leader = true;
        self.note_poll();
    }

    /// Notes that device memory is about to be sent to a member, or received from one.
    #[inline]
    pub fn note_message(&mut self, node: &Node, peer: usize) {
        let waits_of = |member: usize| node.members[member].header.turns_waited.0.load(Relaxed);
        let waits = waits_of(node.me).wrapping_add(waits_of(peer));
        self.heard.resize(node.members.len(), 0);
        let has_waited = std::mem::replace(&mut self.heard[peer], waits) != waits;
        if self.turns.allows_copy() {
            self.turns.note(has_waited);
        }
        self.note_call(node);
    }

    /// A rank that comes back from its own work is the last to have had the GPU, for now.
    #[inline]
    fn note_call(&mut self, node: &Node) {
        let before = std::mem::replace(&mut self.seen, self.turns.is_paused().then(Instant::now));
        if before.zip(self.seen).is_some_and(|(before, now)| now - before >= ABSENCE) {
            self.has_leader = false;
            take_turns(node);
        }
    }

    /// Whether copies keep off the compute engine at present.
    #[inline]
    fn is_staging(&self) -> bool {
        self.turns.is_paused() && !self.has_leader
    }

    /// As [`Transport::avoids_gpu`](rankwire_core::Transport::avoids_gpu).
    pub fn avoids_gpu(&mut self, node: &Node, len: usize) -> bool {
        self.note_call(node);
        self.suits_staging(len)
    }

    fn suits_staging(&mut self, len: usize) -> bool {
        len <= longest_staged(Copy::Own) && !self.turns.allows_copy() && !self.has_leader
    }

    /// Fails if device memory had better be staged than offered.
    #[inline]
    pub fn admit(
        &self,
        node: &Node,
        peer: usize,
        blocks: &Strided,
        is_exported: impl FnOnce() -> bool,
    ) -> Result<(), Reason> {
        let is_managed = || blocks.span.attributes().kind() == MemoryKind::CudaManaged;
        // Staging managed memory takes the compute engine too, and so may packing a layout.
        if !self.is_staging() || blocks.count > 1 || is_managed() {
            return Ok(());
        }
        let copy = match node.members.len() {
            _ if peer == node.me => Copy::Own,
            _ if !is_exported() => Copy::Bounced,
            2 => Copy::InPair,
            _ => Copy::AmongMany,
        };
        if blocks.span.len() <= longest_staged(copy) { Err(CONTENDED) } else { Ok(()) }
    }
}

/// How a message would be copied if it were not staged.
#[derive(Clone, Copy)]
enum Copy {
    /// Within this rank.
    Own,
    /// By IPC between the node's only two ranks. The later one can copy with no turn at all.
    InPair,
    /// By IPC, on a node with more ranks.
    AmongMany,
    /// Through device staging, with a turn at each end.
    Bounced,
}

/// A longer message takes more time over the bus than the turns that it would save.
fn longest_staged(copy: Copy) -> usize {
    match copy {
        Copy::InPair => 8 << 10,
        Copy::Own | Copy::AmongMany => 1 << 20,
        Copy::Bounced => 4 << 20,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_keeps_off_the_gpu_only_after_a_wait_and_only_while_it_is_short() {
        let (mut contention, lens) = (Contention::default(), [1, 1 << 20, (1 << 20) + 1]);
        assert_eq!(lens.map(|len| contention.suits_staging(len)), [false; 3]);
        contention.turns.note(true);
        assert_eq!(lens.map(|len| contention.suits_staging(len)), [true, true, false]);
        assert!((0..1000).any(|_| !contention.suits_staging(1)), "the GPU is never tried again");
    }
}
