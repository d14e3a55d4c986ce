//! Polls the transports and the GPUs, starts the work that they free, and says when to sleep.

use super::backlog::Queue;
use super::{Engine, Purpose};
use crate::Sleep;

impl<A: Copy> Engine<A> {
    /// Does a bounded amount of work. Returns whether anything moved.
    #[inline(always)]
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
        if !self.backlog.is_empty() || self.has_unflushed {
            moved |= self.flush();
        } else if self.may_be_undrained {
            self.may_be_undrained = self.is_undrained();
        }
        self.break_down_on_fault();
        moved
    }

    /// Starts everything that waits only to be batched. Returns whether any frame or fragment left.
    pub fn flush(&mut self) -> bool {
        let moved = self.pump();
        self.flush_copies();
        self.flush_transports();
        self.has_unflushed = false;
        self.may_be_undrained = self.may_be_undrained && self.is_undrained();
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
            || !self.backlog.is_empty()
            || self.may_be_undrained && self.is_undrained()
    }

    #[inline(never)]
    fn is_undrained(&self) -> bool {
        self.transports.iter().any(|transport| !transport.is_drained())
    }

    /// Whether large messages are on their way. Their bytes move in polls that report nothing.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        !self.fragments.is_empty()
    }

    /// Prepares for sleep, and adds the descriptors to sleep on to `descriptors`. The answer is
    /// [`Sleep::NotNow`], [`Sleep::Timed`] if some event has no descriptor, or else `None`.
    pub fn arm(&mut self, descriptors: &mut Vec<i32>) -> Option<Sleep> {
        let has_steps = self.backlog.front(Queue::Deliver).is_some() || self.backlog.may_lend();
        if self.has_unflushed || has_steps {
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
                std::mem::replace(&mut self.endpoints.get(peer).flushed_in, self.round)
                    != self.round;
            let first_copy = self.copies_in_flight > 0
                && std::mem::replace(&mut self.copies_flushed_in, self.round) != self.round;
            if !batchable || first_copy || (first_to_peer && self.copies_in_flight == 0) {
                self.flush();
            }
        }
        self.break_down_on_fault();
    }

    /// Starts the queued work that has its resources. Returns whether any frame or fragment left.
    pub(super) fn pump(&mut self) -> bool {
        if self.fault.is_some() {
            return false;
        } else if self.backlog.has_doomed() {
            self.wind_down();
        }
        while let Some(id) = self.backlog.front(Queue::Unpack)
            && self.land_kept(id)
        {
            self.backlog.pop(Queue::Unpack);
        }
        while let Some(id) = self.backlog.pop(Queue::Deliver) {
            self.deliver(id);
        }
        if self.backlog.may_lend() {
            self.pay_for_unpaid();
        }
        self.post_fragments();
        self.stage_fragments();
        self.start_packing();
        let moved = self.drain_outboxes();
        // The frames that left have made room in the arena.
        self.start_packing();
        while let Some((link, registration)) = self.backlog.pop_release() {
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
            self.copy_ended(Purpose::of(token), verdict);
        }
        self.ended_copies = ended;
        if moved {
            // What the GPU has packed should not wait for the transports to be polled.
            self.flush();
        }
        moved
    }
}
