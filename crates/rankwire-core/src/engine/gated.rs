//! Lets the owners of a gated send and its gated receive move the bytes by means of their own.
//!
//! The RTS carries a note from one to the other. They then both end their requests, or both open
//! their gates.

use super::Engine;
use super::arrivals::Message;
use crate::wire::flag;
use crate::{Buffer, Envelope, Failure, Fault, Path, RequestId, RequestKind, SendMode};

impl<A: Copy> Engine<A> {
    /// Posts a gated send that is too long to be eager, with a `note` that is not 0.
    pub fn send_with_note(&mut self, to: Envelope, buffer: &Buffer<A>, note: u64) -> RequestId {
        self.send_by_request(to, buffer, SendMode { gated: true, ..SendMode::default() }, note)
    }

    /// `None` until a gated receive has matched, and then the note of its send, if that has one and
    /// is still gated.
    pub fn note_for(&self, receive: RequestId) -> Option<Option<u64>> {
        let request = &self.requests[receive];
        request.unmatched().is_none().then(|| {
            let message = (!request.has_ended()).then(|| &request.transfer().receiver.message)?;
            let &Some(Message::Announced(key)) = message else { return None };
            let announcement = &self.arrivals.announcements[key as usize];
            Some(announcement.terms.chunk).filter(|&it| it != 0 && announcement.is(flag::GATED))
        })
    }

    /// Why nothing more can pass between this rank and a peer, if one of them has failed.
    pub fn fault_of(&self, peer: u32) -> Option<Fault> {
        match self.silence_of(peer) {
            Some(Failure::Fault(fault)) => Some(fault),
            _ => self.fault().cloned(),
        }
    }

    /// Ends a send with a note, or its receive, whose bytes have gone by `path`.
    pub fn end_gated(&mut self, id: RequestId, path: Path) {
        let request = &mut self.requests[id];
        if request.has_ended() || !std::mem::take(&mut request.gated) {
            return;
        }
        request.report.path = path;
        if request.kind() == RequestKind::Receive {
            self.retire_message(id);
        }
        self.let_go(id);
    }
}
