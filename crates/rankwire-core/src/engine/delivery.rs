//! The life of a receive that has matched a message which it could not take at once.

use super::arrivals::{Announcement, Message};
use super::backlog::Queue;
use super::copying::Direction;
use super::outbox::Outgoing;
use super::transfer::Payload;
use super::{Engine, Purpose};
use crate::wire::{Cts, flag};
use crate::{Failure, Fault, Offer, Path, Reason, Request, RequestId, Route};

impl<A: Copy> Engine<A> {
    /// Queues a matched receive to be looked at outside the transport's poll.
    pub(super) fn reconsider(&mut self, id: RequestId) {
        let receiver = &mut self.requests[id].transfer_mut().receiver;
        if !receiver.is_accepted && !std::mem::replace(&mut receiver.is_queued, true) {
            self.backlog.push(Queue::Deliver, id);
        }
    }

    /// Takes the next step with a matched receive, if nothing stands in its way.
    pub(super) fn deliver(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        request.transfer_mut().receiver.is_queued = false;
        match request.transfer().receiver.message {
            _ if request.gated => {}
            None => {}
            Some(Message::Announced(key)) => self.answer(id, key),
            Some(Message::Lost { .. }) => {
                request.report.fail(Failure::SenderFailed);
                self.retire_message(id);
                self.let_go(id);
            }
            Some(_) => {
                let has_landed = self.land_kept(id);
                if !has_landed {
                    self.requests[id].transfer_mut().receiver.is_queued = true;
                    self.backlog.push(Queue::Unpack, id);
                }
            }
        }
    }

    /// Lands the payload that a receive's message holds. False if staging has no room for it yet.
    pub(super) fn land_kept(&mut self, id: RequestId) -> bool {
        let message = self.requests[id].transfer_mut().receiver.message.take();
        let payload = message.as_ref().and_then(Message::payload).expect("the payload is kept");
        // The request must outlive its message.
        self.requests[id].holds += 1;
        let has_landed = self.land(id, payload);
        self.requests[id].transfer_mut().receiver.message = message;
        if has_landed {
            self.retire_message(id);
        }
        self.let_go(id);
        has_landed
    }

    /// Lands the payload that a receive's RTS has waited for, if nothing stands in the way.
    pub(super) fn land_payload(&mut self, id: RequestId, payload: &[u8]) -> bool {
        let request = &mut self.requests[id];
        let receiver = &request.transfer().receiver;
        if receiver.is_queued || receiver.is_accepted || request.gated {
            return false;
        }
        request.holds += 1;
        let has_landed = self.land(id, payload);
        if has_landed {
            self.retire_message(id);
        }
        self.let_go(id);
        has_landed
    }

    /// Puts a payload into a fitted receive. False if staging has no room for it yet.
    pub(super) fn land(&mut self, id: RequestId, payload: &[u8]) -> bool {
        let to = &self.requests[id].buffer;
        let payload = &payload[..to.len()];
        if !to.is_device() || to.is_empty() {
            to.unpack(0, payload);
            self.let_go(id);
            return true;
        }
        let to = to.clone();
        let Some(room) = self.staging().and_then(|staging| staging.inward.small.take(to.len()))
        else {
            return false;
        };
        room.write(payload);
        self.requests[id].transfer_mut().payload = Payload::Copying(room);
        self.copy(&to, room, Direction::OutOfStaging, Purpose::Unpack(id));
        true
    }

    pub(super) fn unpacked(&mut self, id: RequestId, verdict: Result<(), Fault>) {
        let request = &mut self.requests[id];
        if let (Payload::Copying(room), Some(staging)) =
            (request.transfer().payload, &mut self.staging)
        {
            staging.inward.small.give_back(room);
        }
        if let Err(fault) = verdict {
            request.report.fail(Failure::Fault(fault));
        }
        self.let_go(id);
    }

    /// Answers an RTS: takes its offer, or sends a CTS for a payload or for fragments.
    fn answer(&mut self, id: RequestId, key: u32) {
        let sender = self.requests[id].peer();
        if let Some(failure) = self.silence_of(sender).filter(|_| self.endpoints.is_lost(sender)) {
            self.requests[id].report.fail(failure);
            self.retire_message(id);
            return self.let_go(id);
        }
        let announcement = &mut self.arrivals.announcements[key as usize];
        if announcement.is(flag::GATED | flag::CLEARED) {
            return;
        }
        let offer = Offer(std::mem::take(&mut announcement.terms.offer));
        let Announcement { peer, serial, send, terms, flags, .. } = *announcement;
        if offer.0 != 0 && self.accept(id, offer) {
            self.requests[id].transfer_mut().receiver.is_accepted = true;
            return;
        }
        if flags & flag::PAID != 0 {
            return;
        }
        let request = &self.requests[id];
        let (len, refusal) = match request.failure() {
            Some(Failure::Finalized) => (request.buffer.len(), flag::UNWANTED),
            Some(Failure::Cancelled) => (0, flag::CANCELLED),
            Some(Failure::Revoked) => (0, flag::REVOKED),
            _ => (request.buffer.len(), 0),
        };
        let mut cts = Cts { send, accepted: len as u64, ..Cts::default() };
        if len > self.endpoints.limits(peer).eager {
            self.retire_message(id);
            cts.receive = self.recovery.lanes_of(id);
            cts.chunk = terms.chunk.min(self.prepare_fragments(id) as u64);
            return self.expect_fragments(id, cts);
        }
        self.enqueue(peer, Outgoing::Cts(cts, refusal));
        if len == 0 {
            self.retire_message(id);
            self.let_go(id);
        } else {
            self.arrivals.announcements[key as usize].flags |= flag::CLEARED;
            self.arrivals.by_serial.insert((peer, serial), key);
        }
    }

    /// Accepts an offer into a fitted receive, or else turns it down. Returns whether it accepted.
    fn accept(&mut self, id: RequestId, offer: Offer) -> bool {
        let request @ Request { buffer, .. } = &self.requests[id];
        let blocks =
            buffer.strided().filter(|it| it.block > 0 && (it.count == 1 || buffer.is_device()));
        let (peer, token) = (request.peer(), Purpose::Accept(id).token());
        let (transport, peer) = (self.transport_for(peer), peer as usize);
        let Some(blocks) = blocks else {
            transport.decline(peer, offer);
            return false;
        };
        let accepted = transport.accept(peer, offer, blocks, token);
        if let Err(reason) = accepted {
            self.requests[id].report.path.reason = self.stats.refused(reason);
        }
        accepted.is_ok()
    }

    pub(super) fn acceptance_ended(&mut self, id: RequestId, verdict: Result<Route, Reason>) {
        let request = &mut self.requests[id];
        request.transfer_mut().receiver.is_accepted = false;
        match verdict {
            Ok(route) => {
                request.report.path = Path::offered(route);
                self.retire_message(id);
                self.let_go(id);
            }
            Err(reason) => {
                request.report.path.reason = self.stats.refused(reason);
                self.reconsider(id);
            }
        }
    }

    /// Forgets a receive's message, and gives its credit back.
    pub(super) fn retire_message(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        let (peer, receiver) = (request.peer(), &mut request.transfer_mut().receiver);
        let credit = std::mem::take(&mut receiver.credit);
        if let Some(message) = receiver.message.take() {
            self.arrivals.forget(message);
        }
        if credit > 0 {
            self.return_credit(peer, credit);
        }
    }
}
