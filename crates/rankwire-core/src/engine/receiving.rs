//! The life of a receive until it has matched a message, or never will.

use super::Engine;
use super::arrivals::{Holder, Message};
use crate::credit::cost;
use crate::request::Listener;
use crate::{Buffer, Envelope, Failure, Path, Pattern, Request, RequestId, RequestKind, Route};

/// A message that a matched probe took out of matching.
#[derive(Debug, PartialEq, Eq)]
pub struct Claimed(u32);

impl<A: Copy> Engine<A> {
    /// Posts a receive, which may end at once. A named source must be a rank of the job. If
    /// `gated`, the buffer is not written before [`Self::open_gate`].
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, buffer: &Buffer<A>, gated: bool) -> RequestId {
        let is_clear = self.requests.count(RequestKind::Receive) < self.fast_path_limit
            && self.arrivals.count() | self.finalized_peers == 0;
        let (id, request) = self.add_receive(pattern, buffer, gated);
        if is_clear {
            request.is_posted = true;
            self.posted.push(pattern, id);
        } else {
            self.match_or_post(id);
        }
        id
    }

    /// As [`Self::receive`] from any source, but a death only [interrupts](Self::is_interrupted) it.
    pub fn receive_despite_failures(
        &mut self,
        pattern: Pattern,
        buffer: &Buffer<A>,
        gated: bool,
    ) -> RequestId {
        let (id, request) = self.add_receive(pattern, buffer, gated);
        request.outlasts_failures = true;
        self.match_or_post(id);
        id
    }

    #[inline(always)]
    fn add_receive(
        &mut self,
        pattern: Pattern,
        buffer: &Buffer<A>,
        gated: bool,
    ) -> (RequestId, &mut Request<A>) {
        self.unfinished += 1;
        let (id, request) = self.requests.insert(RequestKind::Receive);
        request.buffer.set_from(buffer);
        (request.pattern, request.capacity, request.gated) = (pattern, buffer.len(), gated);
        (id, request)
    }

    #[inline(never)]
    fn match_or_post(&mut self, id: RequestId) {
        self.note_posted(id);
        if let Some(failure) = self.obstacle(self.requests.count(RequestKind::Receive) - 1) {
            return self.end_unmatched(id, failure);
        }
        let pattern = self.requests[id].pattern;
        if let Some(key) = self.arrivals.claim(pattern) {
            self.take_claimed(id, key);
        } else if let Some(failure) = self.reason_to_fail(id) {
            self.end_unmatched(id, failure);
        } else {
            self.requests[id].is_posted = true;
            self.posted.push(pattern, id);
        }
    }

    /// The envelope and length of the message that a receive would match now.
    pub fn probe(&mut self, pattern: Pattern) -> Result<Option<(Envelope, usize)>, Failure> {
        if let Some(failure) = self.obstacle(0) {
            return Err(failure);
        }
        match self.arrivals.find(pattern) {
            None => self.silence_for(pattern).map_or(Ok(None), Err),
            found => Ok(found),
        }
    }

    /// Takes the message that [`Self::probe`] has just found out of matching.
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        self.arrivals.claim(pattern).inspect(|&key| self.arrivals.note_claimed(key)).map(Claimed)
    }

    /// As [`Self::receive`], for a claimed message. `pattern` is only kept with the request.
    pub fn receive_claimed(
        &mut self,
        Claimed(key): Claimed,
        pattern: Pattern,
        buffer: &Buffer<A>,
        gated: bool,
    ) -> RequestId {
        let (id, _) = self.add_receive(pattern, buffer, gated);
        self.note_posted(id);
        match self.obstacle(0) {
            Some(failure) => self.end_unmatched(id, failure),
            None => self.take_claimed(id, key),
        }
        id
    }

    #[inline]
    fn take_claimed(&mut self, id: RequestId, key: u32) {
        let (envelope, message) = self.arrivals.take(key);
        let limits = self.endpoints.limits(envelope.peer);
        match message.payload().map(|payload| (payload, limits.small_route(payload.len()))) {
            Some((payload, route)) if self.land_eager(id, envelope, payload, route) => {
                self.return_credit(envelope.peer, cost(payload.len()));
                self.arrivals.forget(message);
                if !self.backlog.is_empty() {
                    // The sender may be waiting for its credit.
                    self.flush();
                }
            }
            _ => {
                self.pair(id, envelope, message);
                self.pump();
                self.after_post(envelope.peer, true);
            }
        }
    }

    /// Throws a claimed message away. Its send ends normally.
    pub fn discard(&mut self, Claimed(key): Claimed) {
        if self.obstacle(0).is_none() {
            let (envelope, message) = self.arrivals.take(key);
            self.receive_into_nowhere(envelope, message);
            self.flush();
        }
    }

    /// Cancels a receive if it has not matched, and says whether it had not.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.unpost(id, Failure::Cancelled)
    }

    /// Ends a receive with a failure if it has not matched, and says whether it had not.
    pub(super) fn unpost(&mut self, id: RequestId, failure: Failure) -> bool {
        let Some(pattern) = self.requests[id].unmatched() else { return false };
        self.posted.remove(pattern, id);
        self.end_unmatched(id, failure);
        true
    }

    #[cold]
    pub(super) fn end_unmatched(&mut self, id: RequestId, failure: Failure) {
        let request = &mut self.requests[id];
        let Pattern { communicator, source, .. } = request.pattern;
        let envelope = Envelope { communicator, peer: source.unwrap_or(0), tag: 0 };
        let route = self.endpoints.limits(envelope.peer).small_route(0);
        request.is_posted = false;
        request.report.describe(envelope, 0, Path::small(route));
        request.report.fail(failure);
        self.end(id);
    }

    pub(super) fn receive_into_nowhere(
        &mut self,
        envelope: Envelope,
        message: Message,
    ) -> RequestId {
        let (id, request) = self.add_receive(Pattern::default(), &self.nowhere.into(), false);
        request.listener = Listener::Nobody;
        self.note_posted(id);
        self.pair(id, envelope, message);
        id
    }

    /// Ends a receive with the eager message that it has matched, unless it needs a GPU for that.
    #[inline(always)]
    pub(super) fn land_eager(
        &mut self,
        id: RequestId,
        envelope: Envelope,
        payload: &[u8],
        route: Route,
    ) -> bool {
        let request = &mut self.requests[id];
        if request.gated || request.buffer.is_device() || payload.len() > request.capacity {
            return false;
        }
        request.is_posted = false;
        request.buffer.unpack(0, payload);
        request.report.describe(envelope, payload.len(), Path::small(route));
        self.note_matched(id);
        self.end(id);
        true
    }

    /// Starts to copy an eager message from its packet into the receive that it has matched,
    /// unless it has to wait for the receive's gate or for room in staging.
    pub(super) fn land_eager_on_gpu(
        &mut self,
        id: RequestId,
        envelope: Envelope,
        payload: &[u8],
    ) -> bool {
        if self.requests[id].gated {
            return false;
        }
        self.fit(id, envelope, payload.len());
        self.land(id, payload)
    }

    /// Fits a receive to the message that it matched: afterwards its buffer is the bytes to move.
    fn fit(&mut self, id: RequestId, envelope: Envelope, len: usize) {
        self.note_matched(id);
        let request = &mut self.requests[id];
        let accepted = len.min(request.buffer.len());
        request.is_posted = false;
        request.buffer.narrow(0, accepted);
        request.begin_transfer();
        let path = self.plan_buffer(envelope.peer, &self.requests[id].buffer).path;
        let report = &mut self.requests[id].report;
        report.describe(envelope, len, path);
        if accepted < len {
            report.fail(Failure::Truncated);
        }
    }

    /// Gives a receive the message that it has matched.
    pub(super) fn pair(&mut self, id: RequestId, envelope: Envelope, message: Message) {
        self.fit(id, envelope, self.arrivals.len_of(&message));
        let receiver = &mut self.requests[id].transfer_mut().receiver;
        receiver.credit = self.arrivals.cost_of(&message);
        if let Message::Announced(key) = message {
            self.arrivals.announcements[key as usize].holder = Holder::Receive(id);
        }
        receiver.message = Some(message);
        self.reconsider(id);
    }

    pub(super) fn ungate_receive(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        if let Some(Failure::Fault(fault)) = request.failure().cloned() {
            request.buffer = self.nowhere.into();
            request.report.path.staged = false;
            if self.unpost(id, Failure::Fault(fault)) {
                return;
            }
        }
        if !self.requests[id].is_posted {
            self.reconsider(id);
        }
    }
}
