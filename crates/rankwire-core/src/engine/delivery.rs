//! The life of a message at its receiver: kept, answered, and landed in the receive it matched.

use super::copying::Direction;
use super::outbox::Outgoing;
use super::receiving::Stage;
use super::{Engine, Job, Operation, Transfer, credit_for};
use crate::wire::{Grant, Terms, flag};
use crate::{Envelope, Failure, Fault, Offer, Path, Reason, Route};

#[derive(Clone, Copy)]
pub(super) struct Announcement {
    pub serial: u64,
    pub send: u32,
    pub terms: Terms,
    pub gated: bool,
    pub follows: bool,
}

pub(super) enum Body {
    Bytes(Vec<u8>),
    Announced(Announcement),
    /// The sender could not read its buffer.
    Lost,
}

/// A message whose envelope has come and whose bytes are not yet on their way into a buffer.
pub(super) struct Message {
    pub envelope: Envelope,
    pub len: usize,
    pub body: Body,
    /// What its sender gets back when it is gone.
    pub credit: usize,
    pub receive: Option<u32>,
    /// It is in `deliverable` or `to_unpack`, which will look at it again.
    pub is_queued: bool,
    /// The transport is moving its offer, and will give a verdict.
    pub is_accepted: bool,
}

impl<A: Copy> Engine<A> {
    /// Queues a matched message to be looked at outside the transport's poll.
    pub(super) fn reconsider(&mut self, id: u32) {
        let message = &mut self.messages[id as usize];
        if message.receive.is_some()
            && !message.is_accepted
            && !std::mem::replace(&mut message.is_queued, true)
        {
            self.deliverable.push_back(id);
        }
    }

    /// Takes the next step with a matched message, if nothing stands in its way.
    pub(super) fn deliver(&mut self, message_id: u32) {
        let message = &mut self.messages[message_id as usize];
        message.is_queued = false;
        let Some(id) = message.receive else { return };
        if self.receives[id as usize].transfer.gated {
            return;
        }
        match &mut message.body {
            Body::Announced(announcement) if announcement.gated => {}
            &mut Body::Announced(announcement) => self.answer(id, message_id, announcement),
            Body::Lost => {
                self.receives[id as usize].transfer.report.fail(Failure::SenderFailed);
                self.retire(message_id);
                self.let_go(Operation::Receive(id));
            }
            Body::Bytes(_) => {
                if !self.land_kept(message_id) {
                    self.messages[message_id as usize].is_queued = true;
                    self.to_unpack.push_back(message_id);
                }
            }
        }
    }

    /// Lands the bytes that a matched message holds. False if staging has no room for them yet.
    pub(super) fn land_kept(&mut self, message_id: u32) -> bool {
        let message = &mut self.messages[message_id as usize];
        let (Some(id), Body::Bytes(kept)) = (message.receive, &mut message.body) else {
            return true;
        };
        let bytes = std::mem::take(kept);
        let landed = self.land(id, &bytes);
        self.messages[message_id as usize].body = Body::Bytes(bytes);
        if landed {
            self.retire(message_id);
        }
        landed
    }

    /// Puts a payload into a fitted receive. False if staging has no room for it yet.
    #[inline]
    pub(super) fn land(&mut self, id: u32, payload: &[u8]) -> bool {
        let to = &self.receives[id as usize].transfer.buffer;
        let payload = &payload[..to.len()];
        if !to.is_device() || to.is_empty() {
            to.unpack(0, payload);
            self.let_go(Operation::Receive(id));
            return true;
        }
        self.land_on_gpu(id, payload)
    }

    fn land_on_gpu(&mut self, id: u32, payload: &[u8]) -> bool {
        let to = self.receives[id as usize].transfer.buffer.clone();
        let Some(lease) = self.staging().and_then(|staging| staging.inward.arena.lease(to.len()))
        else {
            return false;
        };
        lease.span.write(payload);
        self.receives[id as usize].stage = Stage::Unpacking(lease);
        self.copy(&to, lease.span, Direction::OutOfStaging, Job::Unpack(id));
        true
    }

    pub(super) fn unpacked(&mut self, id: u32, verdict: Result<(), Fault>) {
        let receive = &mut self.receives[id as usize];
        if let (Stage::Unpacking(lease), Some(staging)) = (receive.stage, &mut self.staging) {
            staging.inward.arena.give_back(lease);
        }
        if let Err(fault) = verdict {
            receive.transfer.report.fail(Failure::Fault(fault));
        }
        self.let_go(Operation::Receive(id));
    }

    /// Answers an announcement: takes its offer, or asks for a payload or for pieces.
    fn answer(&mut self, id: u32, message_id: u32, announcement: Announcement) {
        let transfer = &self.receives[id as usize].transfer;
        let (len, peer) = (transfer.buffer.len(), transfer.report.envelope.peer);
        let is_unwanted = transfer.report.failure.as_deref() == Some(&Failure::Finalized);
        let offer = Offer(announcement.terms.offer);
        if offer.0 != 0 {
            let message = &mut self.messages[message_id as usize];
            message.body = Body::Announced(Announcement {
                terms: Terms { offer: 0, ..announcement.terms },
                ..announcement
            });
            if self.accept(id, offer, Job::Accept(message_id)) {
                self.messages[message_id as usize].is_accepted = true;
                return;
            }
        }
        if announcement.follows {
            return;
        }
        let mut grant = Grant {
            send: announcement.send,
            receive: id,
            accepted: len as u64,
            ..Grant::default()
        };
        if len > self.limits_for(peer).eager {
            self.retire(message_id);
            grant.chunk =
                announcement.terms.chunk.min(self.prepare_pieces(Operation::Receive(id)) as u64);
            return self.expect_pieces(id, grant);
        }
        self.enqueue(peer, Outgoing::Grant(grant, u8::from(is_unwanted) * flag::UNWANTED));
        if len == 0 {
            self.retire(message_id);
            self.let_go(Operation::Receive(id));
        } else {
            self.awaited.insert((peer, announcement.serial), message_id);
        }
    }

    /// Accepts an offer into a fitted receive, or else turns it down. Returns whether it accepted.
    fn accept(&mut self, id: u32, offer: Offer, job: Job) -> bool {
        let Transfer { buffer, report, .. } = &self.receives[id as usize].transfer;
        let peer = report.envelope.peer;
        let blocks =
            buffer.strided().filter(|it| it.block > 0 && (it.count == 1 || buffer.is_device()));
        let (transport, peer) = (self.transport_for(peer), peer as usize);
        let accepted = match blocks {
            Some(blocks) if blocks.count == 1 => {
                transport.accept(peer, offer, blocks.span, job.token())
            }
            Some(blocks) => transport.accept_strided(peer, offer, blocks, job.token()),
            None => {
                transport.decline(peer, offer);
                return false;
            }
        };
        if let Err(reason) = accepted {
            self.receives[id as usize].transfer.report.path.reason = self.stats.refused(reason);
        }
        accepted.is_ok()
    }

    pub(super) fn acceptance_ended(&mut self, message_id: u32, verdict: Result<Route, Reason>) {
        let message = &mut self.messages[message_id as usize];
        message.is_accepted = false;
        let Some(id) = message.receive else { return };
        let path = &mut self.receives[id as usize].transfer.report.path;
        match verdict {
            Ok(route) => {
                *path = Path::offered(route);
                self.retire(message_id);
                self.let_go(Operation::Receive(id));
            }
            Err(reason) => {
                path.reason = self.stats.refused(reason);
                self.reconsider(message_id);
            }
        }
    }

    /// Forgets a message that is in no queue, and gives its credit back.
    pub(super) fn retire(&mut self, id: u32) {
        let message = self.messages.remove(id as usize);
        self.owe_credit(message.envelope.peer, message.credit);
        if let Some(receive) = message.receive.and_then(|id| self.receives.get_mut(id as usize))
            && matches!(receive.stage, Stage::Matched(_))
        {
            receive.stage = Stage::Moving;
        }
        match message.body {
            Body::Announced(announcement) if announcement.follows => {
                self.awaited.remove(&(message.envelope.peer, announcement.serial));
            }
            Body::Bytes(buffer) => self.spares.give_back(buffer),
            _ => {}
        }
    }

    pub(super) fn keep(&mut self, payload: &[u8]) -> Body {
        Body::Bytes(self.spares.copy_of(payload))
    }
}

impl Message {
    pub(super) fn announcement(&mut self) -> Option<&mut Announcement> {
        match &mut self.body {
            Body::Announced(announcement) => Some(announcement),
            _ => None,
        }
    }

    pub(super) fn new(envelope: Envelope, len: usize, body: Body) -> Self {
        let is_paid = !matches!(body, Body::Announced(Announcement { follows: false, .. }));
        let credit = if is_paid { credit_for(len) } else { 0 };
        Self { envelope, len, body, credit, receive: None, is_queued: false, is_accepted: false }
    }
}
