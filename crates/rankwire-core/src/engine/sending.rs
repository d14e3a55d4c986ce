//! The life of a send: eager, or announced and then offered, granted or sent unasked.

use super::copying::Direction;
use super::outbox::Outgoing;
use super::{Engine, Job, Operation, Transfer, credit_for};
use crate::staging::Lease;
use crate::wire::{Grant, Terms, flag};
use crate::{Buffer, Envelope, Failure, Fault, Offer, Path, Plan, Reason, Report, Route, Span};

/// Ticks after which a small offer is taken back and its payload sent, so that small sends
/// complete without a receive whatever memory they are in.
const PATIENCE: u64 = 2;

/// How a send is posted.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendMode {
    /// It ends only after a receive has matched it.
    pub synchronous: bool,
    /// Its buffer is not read before [`Engine::open_gate`].
    pub gated: bool,
    /// More posts may follow at once, so it may be held back to share a call with them.
    pub batchable: bool,
}

/// What became of a post.
#[derive(Debug)]
pub enum Started {
    /// It has ended already.
    Ended(Report),
    /// It is under way.
    Pending(Operation),
}

/// Where the payload of a send that fits a packet is.
#[derive(Clone, Copy)]
pub(super) enum Payload<A> {
    InPlace,
    WaitingForArena,
    Packing(Lease<A>),
    Packed(Lease<A>),
}

/// What a send has heard from its receiver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    /// The receiver does not know its terms yet.
    Unasked,
    Awaited,
    /// Grants of pieces, of which more may come.
    Pieces,
    Final,
}

pub(super) struct Send<A> {
    pub transfer: Transfer<A>,
    pub payload: Payload<A>,
    /// Credit has paid for the payload, so no grant comes.
    pub follows: bool,
    /// It was gated when it was posted, and said so.
    pub announced_gated: bool,
    /// Its place among the envelopes to its peer, known once the envelope has left.
    pub serial: u64,
    pub terms: Terms,
    pub answer: Answer,
    pub grant: Grant,
    pub pieces_started: u64,
    pub pieces_ended: u64,
}

impl<A> Send<A> {
    #[inline(always)]
    pub fn new(transfer: Transfer<A>, follows: bool, terms: Terms) -> Self {
        Self {
            announced_gated: transfer.gated,
            transfer,
            payload: Payload::InPlace,
            follows,
            serial: 0,
            terms,
            answer: Answer::Unasked,
            grant: Grant::default(),
            pieces_started: 0,
            pieces_ended: 0,
        }
    }
}

impl<A: Copy> Engine<A> {
    /// Posts a send to `envelope.peer`, which must be a rank of the job.
    #[inline]
    pub fn send(&mut self, envelope: Envelope, span: Span<A>, mode: SendMode) -> Started {
        self.send_laid_out(envelope, span.into(), mode)
    }

    /// Like [`Self::send`], from a buffer that may have a layout. The receive may have any other.
    #[inline]
    pub fn send_laid_out(
        &mut self,
        envelope: Envelope,
        buffer: Buffer<A>,
        mode: SendMode,
    ) -> Started {
        if !mode.synchronous
            && !mode.gated
            && let Some(span) = buffer.contiguous().filter(|it| !it.is_device() || it.is_empty())
            && span.len() <= self.limits_for(envelope.peer).eager
            && let Some(route) = self.send_at_once(envelope, span.bytes(), mode.batchable)
        {
            return Started::Ended(Report::new(envelope, span.len(), Path::small(route)));
        }
        if !mode.synchronous
            && !mode.gated
            && let Some(span) = buffer.contiguous().filter(|it| it.is_device())
            && let Some(started) = self.send_from_gpu(envelope, span, mode.batchable)
        {
            return started;
        }
        self.send_in_full(envelope, buffer, mode)
    }

    fn send_in_full(&mut self, envelope: Envelope, buffer: Buffer<A>, mode: SendMode) -> Started {
        // A transport may just have refused the short way with a fault.
        self.break_down_on_fault();
        let (plan, len) = (self.plan_buffer(envelope.peer, &buffer), buffer.len());
        let mut report = Report::new(envelope, len, plan.path);
        let peer = &self.peers[envelope.peer as usize];
        let obstacle = self.obstacle(self.sends.count());
        if let Some(failure) =
            obstacle.or_else(|| peer.has_finalized.then_some(Failure::PeerFinalized))
        {
            report.fail(failure);
            return Started::Ended(report);
        }
        let is_small = len <= self.links[peer.link].limits.eager && !mode.synchronous;
        if is_small && peer.credit < credit_for(len) {
            // A rank that only sends has not yet read the credit that came back.
            self.progress();
            if let Some(failure) = self.obstacle(0) {
                report.fail(failure);
                return Started::Ended(report);
            }
        }
        let peer = &mut self.peers[envelope.peer as usize];
        let follows = is_small && peer.credit >= credit_for(len);
        if follows {
            peer.credit -= credit_for(len);
        }
        self.queue_send(Transfer::new(buffer, report, mode.gated), plan, follows, mode.batchable)
    }

    pub(super) fn queue_send(
        &mut self,
        transfer: Transfer<A>,
        plan: Plan,
        follows: bool,
        batchable: bool,
    ) -> Started {
        let (peer, gated) = (transfer.report.envelope.peer, transfer.gated);
        let id = self.sends.insert_with(|| Send::new(transfer, follows, Terms::default())) as u32;
        self.unfinished += 1;
        self.note_posted(Operation::Send(id));
        if !gated {
            self.prepare_terms(id, plan);
        }
        let is_offered = self.sends[id as usize].terms.offer != 0;
        if follows && !gated && !is_offered {
            self.queue_payload(id, Outgoing::Eager(id));
        } else {
            self.enqueue(peer, Outgoing::Announce(id));
        }
        self.pump();
        self.after_post(peer, batchable);
        let operation = Operation::Send(id);
        self.take_report(operation).map_or(Started::Pending(operation), Started::Ended)
    }

    /// Makes the offer, and readies the route that is taken without it.
    fn prepare_terms(&mut self, id: u32, plan: Plan) {
        let send = &self.sends[id as usize];
        let (len, peer, follows) =
            (send.transfer.buffer.len(), send.transfer.report.envelope.peer, send.follows);
        let limits = *self.limits_for(peer);
        let mut terms = Terms { chunk: limits.bulk as u64, offer: 0 };
        if len > limits.eager {
            terms.chunk = self.prepare_pieces(Operation::Send(id)) as u64;
        }
        let transfer = &self.sends[id as usize].transfer;
        if plan.offer.is_some()
            && transfer.report.failure.is_none()
            && let Some(blocks) = transfer.buffer.strided()
        {
            let (transport, token) = (self.transport_for(peer), Job::Offer(id).token());
            let offered = match blocks.count {
                1 => transport.offer(peer as usize, blocks.span, token),
                _ => transport.offer_strided(peer as usize, blocks, token),
            };
            match offered {
                Ok(offer) => {
                    terms.offer = offer.0;
                    self.sends[id as usize].transfer.holds += 1;
                    if follows {
                        self.impatient.push_back((id, offer, self.ticks));
                    }
                }
                Err(reason) => {
                    self.sends[id as usize].transfer.report.path.reason = self.stats.refused(reason)
                }
            }
        }
        self.sends[id as usize].terms = terms;
    }

    pub(super) fn ungate_send(&mut self, id: u32) {
        let transfer = &mut self.sends[id as usize].transfer;
        // A buffer whose gate failed is not even registered: its empty pieces come from staging.
        transfer.report.path.staged |= transfer.report.failure.is_some();
        let peer = transfer.report.envelope.peer;
        self.prepare_terms(id, self.plan_buffer(peer, &self.sends[id as usize].transfer.buffer));
        self.enqueue(peer, Outgoing::Ready(id));
        let send = &self.sends[id as usize];
        if send.follows && send.terms.offer == 0 {
            self.queue_payload(id, Outgoing::Payload(id));
        }
    }

    /// Queues a frame that carries the send's bytes, packing them first if they are on a GPU.
    fn queue_payload(&mut self, id: u32, frame: Outgoing) {
        let send = &mut self.sends[id as usize];
        let report = &send.transfer.report;
        if report.path.staged && report.failure.is_none() {
            send.payload = Payload::WaitingForArena;
            self.to_pack.push_back(id);
        }
        let peer = report.envelope.peer;
        self.enqueue(peer, frame);
    }

    pub(super) fn start_packing(&mut self) {
        while let Some(&id) = self.to_pack.front() {
            let from = self.sends[id as usize].transfer.buffer.clone();
            let Some(lease) =
                self.staging().and_then(|staging| staging.outward.arena.lease(from.len()))
            else {
                return;
            };
            self.to_pack.pop_front();
            self.sends[id as usize].payload = Payload::Packing(lease);
            self.copy(&from, lease.span, Direction::IntoStaging, Job::Pack(id));
        }
    }

    pub(super) fn packed(&mut self, id: u32, verdict: Result<(), Fault>) {
        let send = &mut self.sends[id as usize];
        if let Payload::Packing(lease) = send.payload {
            send.payload = Payload::Packed(lease);
        }
        if let Err(fault) = verdict {
            send.transfer.report.fail(Failure::Fault(fault));
        }
    }

    /// Ends a send whose payload has left.
    pub(super) fn payload_left(&mut self, id: u32) {
        if let (Payload::Packed(lease), Some(staging)) =
            (self.sends[id as usize].payload, &mut self.staging)
        {
            staging.outward.arena.give_back(lease);
        }
        self.let_go(Operation::Send(id));
    }

    pub(super) fn offer_ended(&mut self, id: u32, verdict: Result<Route, Reason>) {
        let send = &mut self.sends[id as usize];
        send.terms.offer = 0;
        match verdict {
            Ok(_) if send.answer != Answer::Awaited => {
                let peer = send.transfer.report.envelope.peer;
                return self.distrust(peer as usize);
            }
            Ok(route) => {
                send.answer = Answer::Final;
                send.transfer.report.path = Path::offered(route);
                self.let_go(Operation::Send(id));
            }
            Err(reason) => {
                send.transfer.report.path.reason = self.stats.refused(reason);
                if send.follows {
                    self.queue_payload(id, Outgoing::Payload(id));
                }
            }
        }
        self.let_go(Operation::Send(id));
    }

    /// `None` if the send could not have been given this grant.
    pub(super) fn granted(&mut self, peer: u32, grant: Grant, flags: u8) -> Option<()> {
        let (id, eager) = (grant.send, self.limits_for(peer).eager);
        let send = self.sends.get_mut(id as usize).filter(|send| !send.follows)?;
        let accepted = usize::try_from(grant.accepted).ok()?;
        if send.transfer.report.envelope.peer != peer || accepted > send.transfer.buffer.len() {
            return None;
        }
        match send.answer {
            Answer::Awaited if accepted <= eager => send.answer = Answer::Final,
            Answer::Awaited | Answer::Pieces
                if grant.can_follow(&send.grant) && grant.chunk <= send.terms.chunk =>
            {
                send.answer = Answer::Pieces;
                self.start_pieces(id, grant);
                return Some(());
            }
            _ => return None,
        }
        let is_device = send.transfer.buffer.is_device();
        let small = self.plan_for(peer, accepted, is_device).path;
        let transfer = &mut self.sends[id as usize].transfer;
        if accepted < transfer.buffer.len() {
            transfer.buffer.narrow(0, accepted);
            transfer.report.path = small;
        }
        if flags & flag::UNWANTED != 0 {
            transfer.report.fail(Failure::PeerFinalized);
        }
        match accepted {
            0 => self.let_go(Operation::Send(id)),
            _ => self.queue_payload(id, Outgoing::Payload(id)),
        }
        Some(())
    }

    /// Whether [`Self::tick`] has anything to time.
    #[inline]
    pub fn wants_ticks(&self) -> bool {
        !self.impatient.is_empty()
    }

    /// Says that some tens of microseconds have passed.
    pub fn tick(&mut self) {
        self.ticks += 1;
        while let Some(&(id, offer, made)) = self.impatient.front() {
            let send = self
                .sends
                .get(id as usize)
                .filter(|send| send.follows && Offer(send.terms.offer) == offer);
            let peer = send.map(|send| send.transfer.report.envelope.peer);
            if peer.is_some() && self.ticks < made + PATIENCE {
                break;
            }
            self.impatient.pop_front();
            if peer.is_some_and(|peer| self.transport_for(peer).withdraw(offer)) {
                self.offer_ended(
                    id,
                    Err(Reason("the receive was not posted yet, so the message was buffered")),
                );
                self.has_unflushed = true;
            }
        }
        if self.has_unflushed {
            self.flush();
        }
    }
}
