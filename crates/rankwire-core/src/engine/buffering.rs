//! Lets a send whose receiver is late go on from a copy of its buffer.

use super::Engine;
use crate::{Offer, Path, Reason, RequestId, Route, Span};

pub(super) const BUFFERED: Reason =
    Reason("the receive was not posted yet, so the message was buffered");

impl<A: Copy> Engine<A> {
    /// Whether a send is a plain offer of host memory that has not ended. A small one is not, since
    /// [`Self::tick`] takes that back.
    #[inline]
    pub fn can_buffer(&self, id: RequestId) -> bool {
        let request = &self.requests[id];
        let is_long = |bytes: &[u8]| bytes.len() > self.endpoints.limits(request.peer()).eager;
        !request.has_ended()
            && request.transfer().sender.terms.offer != 0
            && request.buffer.host_bytes().is_some_and(is_long)
            // Parting from another job must find nothing under way.
            && !self.endpoints.is_added(request.peer())
    }

    /// Copies such a send's bytes to `room`, which must be as long and stay until the send has
    /// ended. Unless the receiver has come, it gives the path, and the first buffer is free. A send
    /// is buffered only once.
    pub fn buffer(
        &mut self,
        id: RequestId,
        room: impl FnOnce(&mut Self) -> Option<Span<A>>,
    ) -> Option<Path> {
        let request = self.can_buffer(id).then(|| &self.requests[id])?;
        let (peer, offer) = (request.peer(), Offer(request.transfer().sender.terms.offer));
        let room = self.transport_for(peer).is_unanswered(offer).then(|| room(self))??;
        room.copy_from(*self.requests[id].buffer.span());
        self.transport_for(peer).replace(peer as usize, offer, room).then(|| {
            self.requests[id].buffer = room.into();
            Path { reason: BUFFERED, ..Path::offered(Route::Cooperative) }
        })
    }
}
