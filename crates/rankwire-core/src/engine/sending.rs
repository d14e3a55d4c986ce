//! The life of a send: eager, or an RTS and then a single copy, a payload or fragments.

use bytemuck::bytes_of;

use super::backlog::Queue;
use super::copying::Direction;
use super::outbox::{Outgoing, payload_of_rts};
use super::transfer::{Answer, Payload, Sender};
use super::{Engine, Purpose};
use crate::credit::cost;
use crate::wire::{Cts, Header, Terms, flag, kind};
use crate::{
    Buffer, Envelope, Failure, Fault, Offer, Path, Plan, Posted, Reason, RequestId, RequestKind,
    Route,
};

/// Ticks after which a small offer is taken back and its payload sent, so that small sends
/// complete without a receive whatever memory they are in.
const PATIENCE: u64 = 2;

/// So many eager messages make up for the time that was lost on one such offer.
const BACK_OFF: u32 = 512;

/// How a send is posted.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(4))]
pub struct SendMode {
    /// It ends only after a receive has matched it.
    pub synchronous: bool,
    /// Its buffer is not read before [`Engine::open_gate`].
    pub gated: bool,
    /// More posts may follow at once, so it may be held back to share a call with them.
    pub batchable: bool,
}

/// What became of a send as it was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// It has left in one packet, on this route, and needed no request.
    Sent(Route),
    /// It has become a request, which may have ended already.
    Request(RequestId),
}

impl<A: Copy> Engine<A> {
    /// Posts a send to `envelope.peer`, which must be a rank of the job. The receive may have any
    /// other layout.
    #[inline(always)]
    pub fn send(&mut self, envelope: Envelope, buffer: &Buffer<A>, mode: SendMode) -> Started {
        match self.send_inline(envelope, buffer, mode, self.fast_path_limit) {
            Some(route) => Started::Sent(route),
            None if self.has_trouble => self.send_despite_trouble(envelope, buffer, mode),
            None => Started::Request(self.send_by_request(envelope, buffer, mode, 0)),
        }
    }

    /// Opens the fast path again for a communicator that is not revoked.
    #[inline(never)]
    fn send_despite_trouble(
        &mut self,
        to: Envelope,
        buffer: &Buffer<A>,
        mode: SendMode,
    ) -> Started {
        let is_open = self.obstacle(0).is_none()
            && self.observer.is_none()
            && !self.is_revoked(to.communicator);
        match self.send_inline(to, buffer, mode, if is_open { self.config.max_pending } else { 0 })
        {
            Some(route) => Started::Sent(route),
            None => Started::Request(self.send_by_request(to, buffer, mode, 0)),
        }
    }

    /// The fast path: hands a small host message to its transport, if nothing stands in the way.
    #[inline(always)]
    fn send_inline(
        &mut self,
        to: Envelope,
        buffer: &Buffer<A>,
        mode: SendMode,
        limit: usize,
    ) -> Option<Route> {
        let (payload, endpoint) = (buffer.host_bytes()?, self.endpoints.find_mut(to.peer)?);
        let len = payload.len();
        let is_clear = !(mode.synchronous | mode.gated | endpoint.has_finalized)
            && self.requests.count(RequestKind::Send) < limit
            && len <= endpoint.limits.eager
            && endpoint.outbox.is_empty()
            && (len < endpoint.limits.mapped_offer_from
                || !endpoint.prefers_offer(
                    buffer.span(),
                    &mut *self.transports[endpoint.link],
                    &mut self.back_off,
                ));
        if !is_clear {
            return None;
        }
        let credit_left = endpoint.credit.checked_sub(cost(len))?;
        let (serial, credit) = (endpoint.envelopes_sent as u16, endpoint.account.owed as u32);
        let Envelope { communicator, peer, tag } = to;
        let header =
            Header { kind: kind::EAGER, flags: 0, serial, communicator, tag, credit }.words();
        match self.transports[endpoint.link].send_packet(peer as usize, bytes_of(&header), payload)
        {
            Ok(Posted::Taken) => {}
            refusal => return self.checked(refusal).and(None),
        }
        (endpoint.credit, endpoint.account.owed) = (credit_left, 0);
        endpoint.envelopes_sent += 1;
        let (limits, route) = (&endpoint.limits, endpoint.limits.small_route(len));
        self.stats.sent.count_small(route, len);
        if !limits.one_node {
            self.has_unflushed |= limits.coalesces;
            self.may_be_undrained = true;
            self.after_post(peer, mode.batchable);
            return self.fault.is_none().then_some(route);
        }
        Some(route)
    }

    #[inline(never)]
    pub(super) fn send_by_request(
        &mut self,
        to: Envelope,
        buffer: &Buffer<A>,
        mode: SendMode,
        note: u64,
    ) -> RequestId {
        // A transport may just have refused the fast path with a fault.
        self.break_down_on_fault();
        let (mut plan, len, peer) = (self.plan_buffer(to.peer, buffer), buffer.len(), to.peer);
        let endpoint = self.endpoints.get(peer);
        if len <= endpoint.limits.eager
            && buffer.host_bytes().is_some()
            && let Some(transport) = self.transports.get_mut(endpoint.link)
        {
            let is_offered =
                endpoint.prefers_offer(buffer.span(), &mut **transport, &mut self.back_off);
            plan.offer = is_offered.then_some(Route::Cooperative);
        }
        let is_small = len <= endpoint.limits.eager && !mode.synchronous;

        let mut obstacle = self.obstacle(self.requests.count(RequestKind::Send));
        obstacle =
            obstacle.or_else(|| self.is_revoked(to.communicator).then_some(Failure::Revoked));
        obstacle = obstacle.or_else(|| self.refusal_by(peer));
        if obstacle.is_none() && is_small && self.endpoints.get(peer).credit < cost(len) {
            // A rank that only sends has not yet read the credit that came back.
            self.progress();
            obstacle = self
                .obstacle(0)
                .or_else(|| self.silence_of(peer).filter(|_| self.endpoints.is_lost(peer)));
        }

        self.unfinished += 1;
        let (id, request) = self.requests.insert(RequestKind::Send);
        request.buffer.set_from(buffer);
        (request.capacity, request.gated) = (len, mode.gated);
        request.report.describe(to, len, plan.path);
        let Sender { flags, terms, .. } = &mut request.begin_transfer().sender;
        terms.chunk = note;
        if obstacle.is_none() {
            *flags = u8::from(mode.gated) * flag::GATED;
            if is_small {
                *flags |= self.endpoints.get(peer).pay(cost(len));
            }
        }
        let is_paid = *flags & flag::PAID != 0;
        self.note_posted(id);
        if let Some(failure) = obstacle {
            self.requests[id].report.fail(failure);
            self.end(id);
            return id;
        }

        let is_offered = !mode.gated && self.prepare_terms(id, plan);
        if is_paid && !mode.gated && !is_offered {
            self.queue_payload(id, Outgoing::Eager(id));
        } else {
            self.send_or_enqueue(peer, Outgoing::Rts(id));
        }
        if !self.backlog.is_empty() {
            self.pump();
        }
        self.after_post(peer, mode.batchable);
        id
    }

    /// Makes a request that has ended, for a caller that needs one for a send that did not.
    #[inline(always)]
    pub fn record_sent(&mut self, envelope: Envelope, len: usize, route: Route) -> RequestId {
        let (id, request) = self.requests.insert(RequestKind::Other);
        (request.holds, request.capacity) = (0, len);
        request.report.describe(envelope, len, Path::small(route));
        id
    }

    /// Makes the offer, and readies the route that is taken without it. Says whether it made one.
    fn prepare_terms(&mut self, id: RequestId, plan: Plan) -> bool {
        let (len, peer) = (self.requests[id].buffer.len(), self.requests[id].peer());
        let limits = self.endpoints.limits(peer);
        let chunk = if len > limits.eager { self.prepare_fragments(id) } else { limits.bulk };
        let mut terms = Terms { chunk: chunk as u64, offer: 0 };
        let request = &mut self.requests[id];
        if plan.offer.is_some()
            && request.failure().is_none()
            && let Some(blocks) = request.buffer.strided()
        {
            let transport = &mut self.transports[self.endpoints.link(peer)];
            match transport.offer(peer as usize, blocks, Purpose::Offer(id).token()) {
                Ok(offer) => {
                    (terms.offer, request.holds) = (offer.0, request.holds + 1);
                    if request.transfer().sender.flags & flag::PAID != 0 {
                        self.impatient.push_back((id, offer, self.ticks));
                    }
                }
                Err(reason) => request.report.path.reason = self.stats.refused(reason),
            }
        }
        request.transfer_mut().sender.terms = terms;
        terms.offer != 0
    }

    pub(super) fn ungate_send(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        // A buffer whose gate failed is not even registered: its empty fragments come from staging.
        request.report.path.staged |= request.failure().is_some();
        let (peer, is_paid) = (request.peer(), request.transfer().sender.flags & flag::PAID != 0);
        let is_offered = self.prepare_terms(id, self.plan_buffer(peer, &self.requests[id].buffer));
        self.enqueue(peer, Outgoing::Ready(id));
        if is_paid && !is_offered {
            self.queue_payload(id, Outgoing::Payload(id));
        }
    }

    /// Queues a frame that carries the send's bytes, packing them first if they are on a GPU.
    fn queue_payload(&mut self, id: RequestId, frame: Outgoing) {
        let request = &mut self.requests[id];
        if request.report.path.staged && request.failure().is_none() {
            request.transfer_mut().payload = Payload::WaitingForStaging;
            self.backlog.push(Queue::Pack, id);
        }
        let peer = request.peer();
        self.enqueue(peer, frame);
    }

    pub(super) fn start_packing(&mut self) {
        while let Some(id) = self.backlog.front(Queue::Pack) {
            let from = self.requests[id].buffer.clone();
            let Some(room) =
                self.staging().and_then(|staging| staging.outward.small.take(from.len()))
            else {
                return;
            };
            self.backlog.pop(Queue::Pack);
            self.requests[id].transfer_mut().payload = Payload::Copying(room);
            self.copy(&from, room, Direction::IntoStaging, Purpose::Pack(id));
        }
    }

    pub(super) fn packed(&mut self, id: RequestId, verdict: Result<(), Fault>) {
        let request = &mut self.requests[id];
        if let Payload::Copying(room) = request.transfer().payload {
            request.transfer_mut().payload = Payload::Staged(room);
        }
        if let Err(fault) = verdict {
            request.report.fail(Failure::Fault(fault));
        }
    }

    /// Ends a send whose payload has left.
    pub(super) fn payload_left(&mut self, id: RequestId) {
        if let (Payload::Staged(room), Some(staging)) =
            (self.requests[id].transfer().payload, &mut self.staging)
        {
            staging.outward.small.give_back(room);
        }
        self.let_go(id);
    }

    pub(super) fn offer_ended(&mut self, id: RequestId, verdict: Result<Route, Reason>) {
        let request = &mut self.requests[id];
        let (peer, sender) = (request.peer(), &mut request.transfer_mut().sender);
        sender.terms.offer = 0;
        if self.impatient.front().is_some_and(|waiting| waiting.0 == id) {
            self.impatient.pop_front();
        }
        match verdict {
            Ok(_) if sender.answer != Answer::Awaited => return self.distrust(peer),
            Ok(route) => {
                sender.answer = Answer::Final;
                request.report.path = Path::offered(route);
                request.holds -= 1;
            }
            Err(reason) => {
                let is_paid = sender.flags & flag::PAID != 0;
                request.report.path.reason = self.stats.refused(reason);
                if is_paid && !request.buffer.is_device() {
                    self.back_off = BACK_OFF;
                }
                if is_paid {
                    self.queue_payload(id, Outgoing::Payload(id));
                }
            }
        }
        self.let_go(id);
    }

    /// `None` if the send could not have been given this CTS.
    pub(super) fn cts_arrived(&mut self, peer: u32, cts: Cts, flags: u8) -> Option<()> {
        let (id, request) = self.requests.at(cts.send as usize)?;
        let accepted = usize::try_from(cts.accepted).ok()?;
        let is_due = request.kind() == RequestKind::Send
            && !request.has_ended()
            && request.peer() == peer
            && accepted <= request.buffer.len()
            && request.transfer().sender.flags & flag::PAID == 0;
        is_due.then(|| self.note_matched(id))?;
        let (transfer, limits) = (self.requests[id].transfer_mut(), self.endpoints.limits(peer));
        match transfer.sender.answer {
            Answer::Awaited if accepted <= limits.eager => transfer.sender.answer = Answer::Final,
            Answer::Awaited | Answer::Fragments
                if cts.can_follow(&transfer.cts) && cts.chunk <= transfer.sender.terms.chunk =>
            {
                transfer.sender.answer = Answer::Fragments;
                self.start_fragments(id, cts);
                return Some(());
            }
            _ => return None,
        }
        if flags == flag::TAKEN {
            payload_of_rts(&self.requests[id], self.endpoints.limits(peer))
                .filter(|_| accepted == 0)?;
            self.let_go(id);
            return Some(());
        }
        let small = self.plan_for(peer, accepted, self.requests[id].buffer.is_device()).path;
        let request = &mut self.requests[id];
        if accepted < request.buffer.len() {
            request.buffer.narrow(0, accepted);
            request.report.path = small;
        }
        match flags {
            0 => {}
            _ if request.transfer().sender.is_cancelled => request.report.fail(Failure::Cancelled),
            flag::REVOKED => request.report.fail(Failure::Revoked),
            _ => request.report.fail(Failure::PeerFinalized),
        }
        if flags == flag::REVOKED {
            let communicator = request.report.envelope.communicator;
            self.note_revoked(communicator & !1);
        }
        match accepted {
            0 => self.let_go(id),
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
            let request = &self.requests[id];
            let is_open = request.kind == Some(RequestKind::Send)
                && request.transfer().sender.flags & flag::PAID != 0
                && Offer(request.transfer().sender.terms.offer) == offer;
            if is_open && self.ticks < made + PATIENCE {
                break;
            }
            self.impatient.pop_front();
            if is_open && self.transport_for(request.peer()).withdraw(offer) {
                let reason = Reason("the receive was not posted yet, so the message was buffered");
                self.offer_ended(id, Err(reason));
                self.has_unflushed = true;
            }
        }
        if self.has_unflushed {
            self.flush();
        }
    }
}

impl super::Endpoint {
    /// Spends credit on a small message if there is enough, and gives the flags that say so.
    fn pay(&mut self, cost: usize) -> u8 {
        match self.credit.checked_sub(cost) {
            Some(rest) => {
                self.credit = rest;
                flag::PAID
            }
            None if std::mem::replace(&mut self.has_asked_for_credit, true) => flag::UNPAID,
            None => flag::UNPAID | flag::ASKS,
        }
    }
}
