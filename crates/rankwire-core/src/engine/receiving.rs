//! The life of a receive, and of the message that it matches.

use super::copying::Direction;
use super::outbox::Outgoing;
use super::{Audience, Claimed, Engine, Job, Operation, Started, Transfer, credit_for};
use crate::staging::Lease;
use crate::wire::{Grant, Terms, flag};
use crate::{Buffer, Envelope, Failure, Fault, Offer, Path, Pattern, Reason, Route, Span};

/// Buffers of unexpected messages are kept for reuse within these bounds.
const SPARE_BUFFERS: usize = 1024;
const SPARE_LARGE_BUFFERS: usize = 32;
const LARGE_BUFFER: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum Stage<A> {
    Posted(Pattern),
    /// Matched to this message, whose bytes it does not have yet.
    Matched(u32),
    Unpacking(Lease<A>),
    /// Nothing is left but to wait for its holds.
    Moving,
}

pub(super) struct Receive<A> {
    pub transfer: Transfer<A>,
    pub stage: Stage<A>,
    pub inflow: Option<Box<Inflow>>,
}

/// The pieces of a large receive.
pub(super) struct Inflow {
    pub grant: Grant,
    pub ended: u64,
    pub is_queued: bool,
}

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
    /// Posts a receive. A named source must be a rank of the job. If `gated`, the buffer is not
    /// written before [`Self::open_gate`].
    #[inline]
    pub fn receive(&mut self, pattern: Pattern, span: Span<A>, gated: bool) -> Started {
        self.receive_laid_out(pattern, span.into(), gated)
    }

    /// Like [`Self::receive`], into a buffer that may have a layout.
    #[inline]
    pub fn receive_laid_out(
        &mut self,
        pattern: Pattern,
        buffer: Buffer<A>,
        gated: bool,
    ) -> Started {
        let peer = pattern.source.unwrap_or(0);
        let mut report =
            self.blank_report(Envelope { communicator: pattern.communicator, peer, tag: 0 });
        if let Some(failure) = self.obstacle(self.receives.len()) {
            report.fail(failure);
            return Started::Ended(report);
        }
        if let Some(message) = self.unexpected.take(pattern) {
            return self.receive_claimed_laid_out(Claimed(message), buffer, gated);
        }
        if self.can_never_match(pattern) {
            report.fail(Failure::PeerFinalized);
            return Started::Ended(report);
        }
        let id = self.add_receive(Transfer::new(buffer, report, gated), Stage::Posted(pattern));
        self.posted.push(pattern, id);
        Started::Pending(Operation::Receive(id))
    }

    /// The envelope and length of the message that a receive would match now.
    pub fn probe(&mut self, pattern: Pattern) -> Result<Option<(Envelope, usize)>, Failure> {
        if let Some(failure) = self.obstacle(0) {
            return Err(failure);
        }
        match self.unexpected.find(pattern).map(|id| &self.messages[id as usize]) {
            Some(message) => Ok(Some((message.envelope, message.len))),
            None if self.can_never_match(pattern) => Err(Failure::PeerFinalized),
            None => Ok(None),
        }
    }

    /// Takes the message that [`Self::probe`] has just found out of matching.
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        self.unexpected.take(pattern).map(Claimed)
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&mut self, claimed: Claimed, span: Span<A>, gated: bool) -> Started {
        self.receive_claimed_laid_out(claimed, span.into(), gated)
    }

    /// Like [`Self::receive_claimed`], into a buffer that may have a layout.
    pub fn receive_claimed_laid_out(
        &mut self,
        Claimed(message): Claimed,
        buffer: Buffer<A>,
        gated: bool,
    ) -> Started {
        let mut report = self.blank_report(Envelope::default());
        if let Some(failure) = self.obstacle(0) {
            report.fail(failure);
            return Started::Ended(report);
        }
        let peer = self.messages[message as usize].envelope.peer;
        let id = self.add_receive(Transfer::new(buffer, report, gated), Stage::Moving);
        self.pair(id, message);
        self.pump();
        self.after_post(peer, true);
        let operation = Operation::Receive(id);
        self.take_report(operation).map_or(Started::Pending(operation), Started::Ended)
    }

    /// Throws a claimed message away. Its send ends normally.
    pub fn discard(&mut self, Claimed(message): Claimed) {
        if self.obstacle(0).is_none() {
            self.receive_into_nowhere(message);
            self.flush();
        }
    }

    /// Cancels a receive if it has not matched, and says whether it had not.
    pub fn cancel(&mut self, operation: Operation) -> bool {
        matches!(operation, Operation::Receive(id) if self.unpost(id, Failure::Cancelled))
    }

    /// What a receive waits for, if it has not matched.
    pub fn unmatched(&self, operation: Operation) -> Option<Pattern> {
        match operation {
            Operation::Receive(id) => match self.receives[id as usize].stage {
                Stage::Posted(pattern) => Some(pattern),
                _ => None,
            },
            Operation::Send(_) => None,
        }
    }

    /// Ends a receive with a failure if it has not matched, and says whether it had not.
    pub(super) fn unpost(&mut self, id: u32, failure: Failure) -> bool {
        let receive = &mut self.receives[id as usize];
        let Stage::Posted(pattern) = receive.stage else { return false };
        receive.stage = Stage::Moving;
        receive.transfer.report.fail(failure);
        self.posted.remove(pattern, id);
        self.let_go(Operation::Receive(id));
        true
    }

    #[inline]
    fn can_never_match(&self, pattern: Pattern) -> bool {
        pattern.source.is_some_and(|source| self.peers[source as usize].has_finalized)
    }

    #[inline]
    fn add_receive(&mut self, transfer: Transfer<A>, stage: Stage<A>) -> u32 {
        self.unfinished += 1;
        self.receives.insert(Receive { transfer, stage, inflow: None }) as u32
    }

    pub(super) fn receive_into_nowhere(&mut self, message: u32) -> u32 {
        let mut transfer =
            Transfer::new(self.nowhere.into(), self.blank_report(Envelope::default()), false);
        transfer.audience = Audience::Nobody;
        let id = self.add_receive(transfer, Stage::Moving);
        self.pair(id, message);
        id
    }

    /// Fits a receive to the message that it matched: afterwards its buffer is the bytes to move.
    #[inline]
    pub(super) fn fit(&mut self, id: u32, envelope: Envelope, len: usize) {
        let buffer = &mut self.receives[id as usize].transfer.buffer;
        let accepted = len.min(buffer.len());
        buffer.narrow(0, accepted);
        let path =
            self.plan_buffer(envelope.peer, &self.receives[id as usize].transfer.buffer).path;
        let receive = &mut self.receives[id as usize];
        receive.stage = Stage::Moving;
        let transfer = &mut receive.transfer;
        (transfer.report.envelope, transfer.report.len, transfer.report.path) =
            (envelope, len, path);
        if accepted < len {
            transfer.report.fail(Failure::Truncated);
        }
    }

    pub(super) fn pair(&mut self, id: u32, message_id: u32) {
        let message = &mut self.messages[message_id as usize];
        message.receive = Some(id);
        let (envelope, len) = (message.envelope, message.len);
        self.fit(id, envelope, len);
        self.receives[id as usize].stage = Stage::Matched(message_id);
        self.reconsider(message_id);
    }

    pub(super) fn ungate_receive(&mut self, id: u32) {
        let receive = &mut self.receives[id as usize];
        if let Some(Failure::Fault(fault)) = receive.transfer.report.failure.as_deref().cloned() {
            receive.transfer.buffer = self.nowhere.into();
            receive.transfer.report.path.staged = false;
            if self.unpost(id, Failure::Fault(fault)) {
                return;
            }
        }
        if let Stage::Matched(message) = self.receives[id as usize].stage {
            self.reconsider(message);
        }
    }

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
            Body::Bytes(buffer) => {
                let room = if buffer.capacity() > LARGE_BUFFER {
                    SPARE_LARGE_BUFFERS
                } else {
                    SPARE_BUFFERS
                };
                if self.spare_buffers.len() < room {
                    self.spare_buffers.push(buffer);
                }
            }
            _ => {}
        }
    }

    pub(super) fn keep(&mut self, payload: &[u8]) -> Body {
        // Credit bounds the bytes kept only if a small message never sits in a large buffer.
        let fits = |buffer: &Vec<u8>| buffer.capacity() <= 2 * credit_for(payload.len());
        let mut buffer = self.spare_buffers.pop().filter(fits).unwrap_or_default();
        buffer.clear();
        buffer.reserve_exact(payload.len());
        buffer.extend_from_slice(payload);
        Body::Bytes(buffer)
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
