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

/// A longer message takes more time over the bus than a turn does.
const LONGEST_STAGED: usize = 256 << 10;
/// Of two ranks, the later one can make every copy with no turn at all.
const LONGEST_STAGED_IN_PAIR: usize = 8 << 10;
/// A rank's copy to itself needs no handshake and no copy by a CPU.
const LONGEST_STAGED_TO_SELF: usize = 1 << 20;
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
        let before = std::mem::replace(&mut self.seen, self.turns.is_paused().then(Instant::now));
        if before.zip(self.seen).is_some_and(|(before, now)| now - before >= ABSENCE) {
            self.has_leader = false;
            take_turns(node);
        }
    }

    /// Whether a rank's copy of `len` bytes within its GPU had better go as a message.
    pub fn stages_own_copy(&self, len: usize) -> bool {
        self.turns.is_paused() && !self.has_leader && len <= LONGEST_STAGED_TO_SELF
    }

    /// Fails if device memory had better be staged than offered.
    #[inline]
    pub fn admit(&self, node: &Node, peer: usize, blocks: &Strided) -> Result<(), Reason> {
        let longest = match node.members.len() {
            _ if peer == node.me => LONGEST_STAGED_TO_SELF,
            2 => LONGEST_STAGED_IN_PAIR,
            _ => LONGEST_STAGED,
        };
        // Staging managed memory takes the compute engine too, and so may packing.
        let is_staged = self.turns.is_paused()
            && !self.has_leader
            && blocks.count == 1
            && blocks.span.len() <= longest
            && blocks.span.attributes().kind() != MemoryKind::CudaManaged;
        if is_staged { Err(CONTENDED) } else { Ok(()) }
    }
}
