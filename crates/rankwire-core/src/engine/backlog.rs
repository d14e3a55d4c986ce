//! Work that waits for its turn or for a resource. One test tells a poll that there is none.

use std::collections::VecDeque;

use crate::{Registration, RequestId};

/// What a request in the backlog waits to do.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    /// A matched receive, to take its next step outside the transport's poll.
    Deliver,
    /// A small GPU send, for room in staging.
    Pack,
    /// A small GPU receive, for room in staging.
    Unpack,
    /// A staged send, for chunks to copy its fragments into.
    Stage,
    /// A receive, to post fragments of its own buffer.
    PostDirect,
    /// A receive, for chunks to post.
    PostStaged,
}

#[derive(Default)]
pub(super) struct Backlog {
    /// The entries of all the lists below.
    len: usize,
    queues: [VecDeque<RequestId>; 6],
    /// The peers that have frames or fragments waiting to leave.
    peers: Vec<u32>,
    /// Registrations to end, each with its transport.
    releases: Vec<(usize, Registration)>,
    /// Whether a message that came without credit may now be given room.
    may_lend: bool,
    /// Whether requests with a lost peer have yet to end.
    has_doomed: bool,
}

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, queue: Queue, id: RequestId) {
        self.len += 1;
        self.queues[queue as usize].push_back(id);
    }

    #[inline]
    pub fn front(&self, queue: Queue) -> Option<RequestId> {
        self.queues[queue as usize].front().copied()
    }

    #[inline]
    pub fn pop(&mut self, queue: Queue) -> Option<RequestId> {
        self.queues[queue as usize].pop_front().inspect(|_| self.len -= 1)
    }

    pub fn remove_all(&mut self, is_unwanted: impl Fn(RequestId) -> bool) {
        for queue in &mut self.queues {
            self.len -= queue.len();
            queue.retain(|&id| !is_unwanted(id));
            self.len += queue.len();
        }
    }

    #[inline]
    pub fn has_doomed(&self) -> bool {
        self.has_doomed
    }

    pub fn set_has_doomed(&mut self, has_doomed: bool) {
        self.len = self.len + usize::from(has_doomed) - usize::from(self.has_doomed);
        self.has_doomed = has_doomed;
    }

    #[inline]
    pub fn peers(&self) -> &[u32] {
        &self.peers
    }

    pub fn add_peer(&mut self, peer: u32) {
        self.len += 1;
        self.peers.push(peer);
    }

    /// The last peer takes its place.
    pub fn remove_peer(&mut self, place: usize) {
        self.len -= 1;
        self.peers.swap_remove(place);
    }

    pub fn add_release(&mut self, link: usize, registration: Registration) {
        self.len += 1;
        self.releases.push((link, registration));
    }

    #[inline]
    pub fn pop_release(&mut self) -> Option<(usize, Registration)> {
        self.releases.pop().inspect(|_| self.len -= 1)
    }

    #[inline]
    pub fn may_lend(&self) -> bool {
        self.may_lend
    }

    pub fn set_may_lend(&mut self, may_lend: bool) {
        self.len = self.len + usize::from(may_lend) - usize::from(self.may_lend);
        self.may_lend = may_lend;
    }
}
