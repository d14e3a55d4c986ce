//! Takes back a send whose RTS has not matched. Only its receiver can tell, so it is asked.

use super::Engine;
use super::arrivals::Holder;
use super::outbox::Outgoing;
use super::transfer::Answer;
use crate::wire::flag;
use crate::{Failure, RequestId, RequestKind};

impl<A: Copy> Engine<A> {
    /// Asks for a send to be cancelled. It ends with [`Failure::Cancelled`] once its receiver has
    /// made progress, unless it has matched by then or is eager. Other requests are left alone.
    pub fn cancel_send(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        if request.kind() != RequestKind::Send || request.has_ended() {
            return;
        }
        let sender = &mut request.transfer_mut().sender;
        if sender.flags & flag::PAID == 0
            && !std::mem::replace(&mut sender.is_cancelled, true)
            && sender.answer == Answer::Awaited
        {
            self.await_answer(id);
            self.flush();
        }
    }

    /// The receiver of a send that was asked to be cancelled and has not ended.
    pub fn cancelling_with(&self, id: RequestId) -> Option<u32> {
        let request = &self.requests[id];
        let is_open = request.kind() == RequestKind::Send && !request.has_ended();
        (is_open && request.transfer().sender.is_cancelled).then(|| request.peer())
    }

    /// Notes that a send's receiver will now know its terms, and can answer a `CANCEL`.
    pub(super) fn await_answer(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        let (peer, sender) = (request.peer(), &mut request.transfer_mut().sender);
        sender.answer = Answer::Awaited;
        if sender.is_cancelled {
            let frame = Outgoing::Cancel(sender.serial);
            self.enqueue(peer, frame);
        }
    }

    pub(super) fn cancel_arrived(&mut self, peer: u32, serial: u64) {
        let Some(&key) = self.arrivals.by_serial.get(&(peer, serial)) else { return };
        let announcement = &self.arrivals.announcements[key as usize];
        if let Holder::Unmatched(unmatched) = announcement.holder
            && !announcement.is(flag::PAID | flag::CLAIMED)
        {
            let (envelope, message) = self.arrivals.withdraw(unmatched);
            self.refuse(envelope, message, Failure::Cancelled);
        }
    }
}
