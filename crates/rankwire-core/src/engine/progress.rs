//! Polls the transports and the GPUs, starts the work that they free, and says when to sleep.

use super::offered::BRIEF;
use super::{Engine, Job};
use crate::Sleep;

impl<A: Copy> Engine<A> {
    /// Does a bounded amount of work. Returns whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.round += 1;
        if self.has_unflushed {
            self.flush();
        }
        let mut moved = self.copies_in_flight > 0 && self.poll_copies();
        // The engine is the transports' sink, so it cannot hold them meanwhile.
        let mut transports = std::mem::take(&mut self.transports);
        for transport in &mut transports {
            let polled = transport.poll(self);
            moved |= self.checked(polled).unwrap_or(true);
        }
        // What stood in its place is empty, and dropping it would cost a call.
        std::mem::forget(std::mem::replace(&mut self.transports, transports));
        if self.has_queued_work() || self.has_unflushed {
            moved |= self.flush();
        }
        self.break_down_on_fault();
        moved
    }

    /// Starts everything that waits only to be batched. Returns whether any frame or piece left.
    pub fn flush(&mut self) -> bool {
        let moved = self.pump();
        self.flush_copies();
        self.flush_transports();
        self.has_unflushed = false;
        self.break_down_on_fault();
        moved
    }

    /// Whether a post is held back until the next [`Self::flush`] or [`Self::progress`].
    #[inline]
    pub fn has_unflushed(&self) -> bool {
        self.has_unflushed
    }

    /// Whether anything here, or at a peer, needs this rank to call [`Self::progress`].
    #[inline]
    pub fn needs_progress(&self) -> bool {
        self.unfinished > 0
            || !self.backlogged_peers.is_empty()
            || self.transports.iter().any(|transport| !transport.is_drained())
    }

    /// Whether large messages are on their way. Their bytes move in polls that report nothing.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Prepares for sleep, and adds the descriptors to sleep on to `descriptors`. The answer is
    /// [`Sleep::NotNow`], [`Sleep::Timed`] if some event has no descriptor, or else `None`.
    pub fn arm(&mut self, descriptors: &mut Vec<i32>) -> Option<Sleep> {
        if self.has_unflushed || !self.deliverable.is_empty() {
            return Some(Sleep::NotNow);
        }
        let mut answer = (self.copies_in_flight > 0 || self.wants_ticks()).then_some(Sleep::Timed);
        for transport in &mut self.transports {
            match transport.arm() {
                Sleep::NotNow => return Some(Sleep::NotNow),
                Sleep::Timed => answer = Some(Sleep::Timed),
                Sleep::Descriptor(descriptor) => descriptors.push(descriptor),
            }
        }
        answer
    }

    /// The first post to a peer, and the first copy, of each round start at once, for latency.
    /// Those that follow with no progress between are a burst, and share calls.
    #[inline]
    pub(super) fn after_post(&mut self, peer: u32, batchable: bool) {
        if self.has_unflushed {
            let first_to_peer =
                std::mem::replace(&mut self.peers[peer as usize].flushed_in, self.round)
                    != self.round;
            let first_copy = self.copies_in_flight > 0
                && std::mem::replace(&mut self.copies_flushed_in, self.round) != self.round;
            if !batchable || first_copy || (first_to_peer && self.copies_in_flight == 0) {
                self.flush();
            }
        }
        self.break_down_on_fault();
    }

    #[inline]
    fn has_queued_work(&self) -> bool {
        let queues = [
            &self.deliverable,
            &self.to_pack,
            &self.to_unpack,
            &self.to_stage,
            &self.to_post_direct,
            &self.to_post_staged,
        ];
        let others = self.backlogged_peers.len() | self.to_release.len();
        queues.iter().fold(others, |all, queue| all | queue.len()) != 0
    }

    /// Starts the queued work that has its resources. Returns whether any frame or piece left.
    pub(super) fn pump(&mut self) -> bool {
        if self.fault.is_some() {
            return false;
        }
        while let Some(&message) = self.to_unpack.front()
            && self.land_kept(message)
        {
            self.to_unpack.pop_front();
        }
        while let Some(id) = self.deliverable.pop_front() {
            if id & BRIEF == 0 { self.deliver(id) } else { self.accept_briefly(id & !BRIEF) }
        }
        self.post_pieces();
        self.stage_pieces();
        self.start_packing();
        let moved = self.drain_outboxes();
        // The frames that left have made room in the arena.
        self.start_packing();
        while let Some((link, registration)) = self.to_release.pop() {
            self.transports[link].release(registration);
        }
        moved
    }

    fn flush_copies(&mut self) {
        if let Some(copier) = self.copier.as_mut().filter(|_| self.copies_in_flight > 0) {
            copier.flush();
        }
    }

    fn flush_transports(&mut self) {
        for link in 0..self.transports.len() {
            let flushed = self.transports[link].flush();
            self.checked(flushed);
        }
    }

    fn poll_copies(&mut self) -> bool {
        let mut ended = std::mem::take(&mut self.ended_copies);
        if let Some(copier) = &mut self.copier {
            copier.poll(&mut ended);
        }
        let moved = !ended.is_empty();
        self.copies_in_flight -= ended.len();
        for (token, verdict) in ended.drain(..) {
            self.copy_ended(Job::of(token), verdict);
        }
        self.ended_copies = ended;
        if moved {
            // What the GPU has packed should not wait for the transports to be polled.
            self.flush();
        }
        moved
    }
}
