//! Moves large messages in fragments, straight from the buffer or through staging chunks.
//!
//! The receiver posts a fragment before its CTS names it, and each end stages or not as it must.

use super::backlog::Queue;
use super::copying::Direction;
use super::outbox::Outgoing;
use super::{Engine, Purpose};
use crate::wire::Cts;
use crate::{
    Buffer, Failure, Fault, Fragment, Path, Posted, Registration, Request, RequestId, RequestKind,
    Span,
};

/// The largest fragment that the CPU packs or unpacks, so that both overlap with the wire. Over tcp,
/// 1 MiB took a fifth longer in fragments of 128 KiB.
const PACKED_FRAGMENT: usize = 96 << 10;

/// Whether the CPU, and not a GPU, moves a buffer to or from staging.
fn is_packed_by_cpu<A: Copy>(buffer: &Buffer<A>) -> bool {
    !buffer.is_device() && buffer.has_layout()
}

pub(super) struct FragmentState<A> {
    pub request: RequestId,
    lane: u64,
    /// The fragment's part of the user's buffer.
    part: Buffer<A>,
    chunk: Option<Span<A>>,
}

impl<A: Copy> Engine<A> {
    /// Registers a buffer, or settles for staging. Returns the largest fragment that it can move.
    pub(super) fn prepare_fragments(&mut self, id: RequestId) -> usize {
        let request = &mut self.requests[id];
        let (span, peer) = (request.buffer.memory(), request.peer());
        let (limits, link) = (self.endpoints.limits(peer), self.endpoints.link(peer));
        if !request.report.path.staged {
            match self.transports[link].register(span, request.kind() == RequestKind::Receive) {
                Ok(registration) => {
                    request.transfer_mut().registration = Some(registration);
                    request.is_registered = true;
                    return limits.bulk;
                }
                Err(reason) => request.report.path = Path::staged(self.stats.refused(reason)),
            }
        }
        let most = if is_packed_by_cpu(&request.buffer) { PACKED_FRAGMENT } else { usize::MAX };
        limits.staged_fragment(self.config.chunk).min(most)
    }

    /// The registration of the staging memory with the transport that serves a peer.
    fn staging_registration(&mut self, peer: u32) -> Option<Registration> {
        let link = self.endpoints.link(peer);
        if self.links[link].staging.is_none() {
            let memory = self.staging()?.memory;
            let registered = self.transports[link].register(memory, true).map_err(|reason| {
                Fault::Transport(format!(
                    "cannot register {} bytes of staging memory: {}; raise `ulimit -l`, or lower \
                     RANKWIRE_STAGING_CHUNKS",
                    memory.len(),
                    reason.0
                ))
            });
            self.links[link].staging = self.checked(registered);
        }
        self.links[link].staging
    }

    /// Takes a CTS for a send's fragments, the first or a later one.
    pub(super) fn start_fragments(&mut self, id: RequestId, cts: Cts) {
        let transfer = self.requests[id].transfer_mut();
        let was_waiting = transfer.sender.fragments_started < transfer.cts.posted;
        transfer.cts = cts;
        match transfer.registration {
            Some(registration) => {
                while let Some(fragment) = self.next_fragment_out(id, None) {
                    self.queue_fragment(fragment, registration);
                }
            }
            None if was_waiting => {}
            None => self.backlog.push(Queue::Stage, id),
        }
    }

    fn next_fragment_out(&mut self, id: RequestId, chunk: Option<Span<A>>) -> Option<u32> {
        let transfer = self.requests[id].transfer_mut();
        let (fragment, cts) = (transfer.sender.fragments_started, transfer.cts);
        if fragment == cts.posted {
            return None;
        }
        transfer.sender.fragments_started += 1;
        let (offset, len) = cts.extent(fragment);
        let part = self.requests[id].buffer.part(offset, len);
        let state = FragmentState { request: id, lane: cts.lane(fragment), part, chunk };
        Some(self.fragments.insert(state) as u32)
    }

    fn queue_fragment(&mut self, fragment: u32, registration: Registration) {
        let peer = self.requests[self.fragments[fragment as usize].request].peer();
        self.endpoints.get(peer).fragments_out.push_back((fragment, registration));
        self.mark_backlogged(peer);
    }

    /// Posts either half of a fragment. Returns whether the transport took it.
    pub(super) fn hand_over(&mut self, key: u32, registration: Registration) -> bool {
        let &FragmentState { request, lane, ref part, chunk } = &self.fragments[key as usize];
        let request = &self.requests[request];
        let (peer, is_send) = (request.peer(), request.kind() == RequestKind::Send);
        // An empty fragment tells the receiver that the bytes could not be read.
        let len = if is_send && request.failure().is_some() { 0 } else { part.len() };
        let plain = chunk.or(part.contiguous()).map(|span| span.part(0, len));
        let (span, token) = (plain.unwrap_or(part.memory()), Purpose::Fragment(key).token());
        let fragment = Fragment { peer: peer as usize, lane, span, registration, token };
        let transport = &mut self.transports[self.endpoints.link(peer)];
        let posted = match (is_send, plain) {
            (true, Some(_)) => transport.send_fragment(fragment),
            (true, None) => transport.send_laid_out(fragment, part),
            (false, Some(_)) => match part.contiguous().filter(|_| chunk.is_some()) {
                Some(target) if target.is_device() => {
                    transport.receive_for_gpu(fragment, target, Purpose::Delivered(key).token())
                }
                _ => transport.receive_fragment(fragment),
            },
            (false, None) => transport.receive_laid_out(fragment, part),
        };
        self.may_be_undrained = true;
        self.checked(posted) == Some(Posted::Taken)
    }

    /// Copies the fragments that have a CTS into free chunks.
    pub(super) fn stage_fragments(&mut self) {
        while let Some(id) = self.backlog.front(Queue::Stage) {
            let Some(registration) = self.staging_registration(self.requests[id].peer()) else {
                return;
            };
            let transfer = self.requests[id].transfer();
            let (_, len) = transfer.cts.extent(transfer.sender.fragments_started);
            let is_last = transfer.sender.fragments_started + 1 == transfer.cts.posted;
            let Some(chunk) =
                self.staging().and_then(|staging| staging.outward.fragments.take(len))
            else {
                return;
            };
            let fragment =
                self.next_fragment_out(id, Some(chunk)).expect("the send has a fragment to stage");
            if is_last {
                self.backlog.pop(Queue::Stage);
            }
            let part = self.fragments[fragment as usize].part.clone();
            match self.requests[id].failure() {
                None if is_packed_by_cpu(&part) => {
                    chunk.part(0, part.len()).fill(|packed| part.pack(0, packed));
                    self.queue_fragment(fragment, registration);
                    // It travels while the next is packed.
                    self.drain_outboxes();
                }
                None => {
                    self.copy(&part, chunk, Direction::IntoStaging, Purpose::Fragment(fragment))
                }
                Some(_) => self.queue_fragment(fragment, registration),
            }
        }
    }

    pub(super) fn expect_fragments(&mut self, id: RequestId, cts: Cts) {
        self.requests[id].transfer_mut().cts = cts;
        self.queue_for_posting(id);
    }

    fn queue_for_posting(&mut self, id: RequestId) {
        let transfer = self.requests[id].transfer_mut();
        if !transfer.receiver.is_queued && transfer.cts.is_due(transfer.fragments_ended) {
            transfer.receiver.is_queued = true;
            let is_direct = transfer.registration.is_some();
            self.backlog.push(if is_direct { Queue::PostDirect } else { Queue::PostStaged }, id);
        }
    }

    /// Posts what the transport and the free chunks have room for, and sends the CTS for it.
    pub(super) fn post_fragments(&mut self) {
        while let Some(id) = self.backlog.front(Queue::PostDirect)
            && self.post_fragments_of(id)
        {
            self.backlog.pop(Queue::PostDirect);
        }
        let enough = self.config.chunks.div_ceil(4) * self.config.chunk;
        while let Some(id) = self.backlog.front(Queue::PostStaged)
            && self.staging().is_some_and(|staging| staging.inward.fragments.free_bytes() >= enough)
            && self.post_fragments_of(id)
        {
            self.backlog.pop(Queue::PostStaged);
        }
    }

    /// Returns whether the receive has posted all that it may for now.
    fn post_fragments_of(&mut self, id: RequestId) -> bool {
        let transfer = self.requests[id].transfer();
        let (before, goal) = (transfer.cts.posted, transfer.cts.may_post(transfer.fragments_ended));
        let mut cts = transfer.cts;
        while cts.posted < goal && self.post_fragment(id, cts).is_some() {
            cts.posted += 1;
        }
        if cts.posted > before {
            self.enqueue(self.requests[id].peer(), Outgoing::Cts(cts, 0));
        }
        let transfer = self.requests[id].transfer_mut();
        (transfer.cts, transfer.receiver.is_queued) = (cts, cts.posted < goal);
        cts.posted == goal
    }

    fn post_fragment(&mut self, id: RequestId, cts: Cts) -> Option<()> {
        let request = &self.requests[id];
        let (peer, (offset, len)) = (request.peer(), cts.extent(cts.posted));
        let (part, lane) = (request.buffer.part(offset, len), cts.lane(cts.posted));
        let (registration, chunk) = match request.transfer().registration {
            Some(registration) => (registration, None),
            None => {
                // A whole chunk for each keeps few under way, and those few in the cache.
                let (registration, chunk) = (self.staging_registration(peer)?, self.config.chunk);
                (registration, Some(self.staging()?.inward.fragments.take(chunk)?))
            }
        };
        let fragment = self.fragments.insert(FragmentState { request: id, lane, part, chunk });
        if self.hand_over(fragment as u32, registration) {
            return Some(());
        }
        self.forget_fragment(fragment as u32);
        None
    }

    /// The transport has sent or received a fragment.
    pub(super) fn fragment_crossed(&mut self, fragment: u32, len: usize) {
        let &FragmentState { request, ref part, chunk, .. } = &self.fragments[fragment as usize];
        let request = &mut self.requests[request];
        if request.kind() == RequestKind::Receive {
            if len != part.len() {
                request.report.fail(Failure::SenderFailed);
            } else if let Some(chunk) = chunk {
                if !is_packed_by_cpu(part) {
                    let (part, purpose) = (part.clone(), Purpose::Fragment(fragment));
                    return self.copy(&part, chunk, Direction::OutOfStaging, purpose);
                }
                part.unpack(0, chunk.part(0, len).bytes());
            }
        }
        self.end_fragment(fragment);
    }

    /// The GPU has filled or emptied a fragment's chunk.
    pub(super) fn fragment_copied(&mut self, fragment: u32, verdict: Result<(), Fault>) {
        let request = &mut self.requests[self.fragments[fragment as usize].request];
        if let Err(fault) = verdict {
            request.report.fail(Failure::Fault(fault));
        }
        match (request.kind(), self.links[self.endpoints.link(request.peer())].staging) {
            (RequestKind::Send, Some(registration)) => self.queue_fragment(fragment, registration),
            _ => self.end_fragment(fragment),
        }
    }

    /// Frees a fragment and its staging, and gives its request.
    pub(super) fn forget_fragment(&mut self, fragment: u32) -> RequestId {
        let FragmentState { request: id, chunk, .. } = self.fragments.remove(fragment as usize);
        if let (Some(chunk), Some(staging)) = (chunk, &mut self.staging) {
            let is_send = self.requests[id].kind() == RequestKind::Send;
            let pools = if is_send { &mut staging.outward } else { &mut staging.inward };
            pools.fragments.give_back(chunk);
        }
        id
    }

    pub(super) fn end_fragment(&mut self, fragment: u32) {
        let id = self.forget_fragment(fragment);
        let request: &mut Request<A> = &mut self.requests[id];
        let (is_send, transfer) = (request.kind() == RequestKind::Send, request.transfer_mut());
        transfer.fragments_ended += 1;
        let is_last = transfer.fragments_ended == transfer.cts.fragments();
        if is_last {
            self.let_go(id);
        } else if !is_send {
            self.queue_for_posting(id);
        }
    }
}
