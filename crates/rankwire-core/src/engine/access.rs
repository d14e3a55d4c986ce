//! Puts and gets that a provider carries out alone, with no message.

use super::{Engine, Purpose};
use crate::{
    Envelope, Fragment, Path, Posted, Reason, Remote, RequestId, RequestKind, Route, Span,
};

const BY_PROVIDER: Path =
    Path { route: Route::Direct, staged: false, reason: Reason("the provider reaches the window") };

impl<A: Copy> Engine<A> {
    /// Starts to copy a non-empty span of at most a fragment's length to a peer's exposed memory, or
    /// from it. `None` if the transport cannot now, and the bytes must go by messages.
    pub fn access(
        &mut self,
        to: Envelope,
        span: Span<A>,
        remote: Remote,
        writes: bool,
    ) -> Option<RequestId> {
        let (kind, limits) = (
            if writes { RequestKind::Send } else { RequestKind::Receive },
            self.limits_for(to.peer),
        );
        let is_taken = !span.is_device() || limits.hmem && self.config.hmem_allowed;
        let obstacle =
            self.obstacle(self.requests.count(kind)).or_else(|| self.silence_of(to.peer));
        (is_taken && obstacle.is_none()).then_some(())?;
        let registration = self.transport_for(to.peer).register(span, !writes).ok()?;
        let (id, request) = self.requests.insert(kind);
        request.buffer.set_from(&span.into());
        request.report.describe(to, span.len(), BY_PROVIDER);
        let (peer, token) = (to.peer as usize, Purpose::Access(id).token());
        let fragment = Fragment { peer, lane: 0, span, registration, token };
        let posted = self.transport_for(to.peer).access(fragment, remote, writes);
        if self.checked(posted) != Some(Posted::Taken) {
            self.transport_for(to.peer).release(registration);
            self.requests[id].holds = 0;
            self.requests.remove(id);
            self.break_down_on_fault();
            return None;
        }
        let request = &mut self.requests[id];
        (request.capacity, request.is_registered) = (span.len(), true);
        let transfer = request.begin_transfer();
        (transfer.registration, transfer.receiver.is_accepted) = (Some(registration), true);
        self.unfinished += 1;
        self.note_posted(id);
        Some(id)
    }
}
