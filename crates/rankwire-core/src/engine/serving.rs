//! Tells a request of the messages that come unasked on a communicator, as a window's target needs.
//!
//! A receive that was always posted would slow the matching of every other message.

use super::Engine;
use crate::{Envelope, RequestId};

pub(super) struct Served {
    communicator: u32,
    request: RequestId,
    /// The senders of the messages since they were last asked for.
    callers: Vec<u32>,
}

impl<A: Copy> Engine<A> {
    /// Resumes a request whenever a message of this communicator finds no receive.
    pub fn serve(&mut self, communicator: u32, request: RequestId) {
        let waiting = self.arrivals.list().filter(|(it, _)| it.communicator == communicator);
        let callers = waiting.map(|(envelope, _)| envelope.peer).collect();
        self.served.push(Served { communicator, request, callers });
    }

    /// Undoes [`Self::serve`].
    pub fn stop_serving(&mut self, communicator: u32) {
        self.served.retain(|served| served.communicator != communicator);
    }

    /// The sender of such a message. Each is named at least once.
    #[inline]
    pub fn next_caller(&mut self, communicator: u32) -> Option<u32> {
        self.served.iter_mut().find(|served| served.communicator == communicator)?.callers.pop()
    }

    #[inline]
    pub(super) fn note_caller(&mut self, Envelope { communicator, peer, .. }: Envelope) {
        let served = self.served.iter_mut().find(|served| served.communicator == communicator);
        if let Some(served) = served.filter(|served| served.callers.last() != Some(&peer)) {
            served.callers.push(peer);
            self.resumed.push(served.request);
        }
    }
}
