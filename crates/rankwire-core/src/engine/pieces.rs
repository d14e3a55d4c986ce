//! Moves large messages in pieces, straight from the buffer or through staging chunks.
//!
//! The receiver posts a piece before it grants it, and each end stages or not as it must.

use super::copying::Direction;
use super::outbox::Outgoing;
use super::receiving::Inflow;
use super::{Engine, Job, Operation, Transfer};
use crate::wire::Grant;
use crate::{Buffer, Failure, Fault, Path, Piece, Posted, Registration, Span};

/// The largest piece that the CPU packs or unpacks, so that both overlap with the wire. Over tcp,
/// 1 MiB took a fifth longer in pieces of 128 KiB.
const PACKED_PIECE: usize = 96 << 10;

/// Whether the CPU, and not a GPU, moves a buffer to or from staging.
fn is_packed_by_cpu<A: Copy>(buffer: &Buffer<A>) -> bool {
    !buffer.is_device() && buffer.contiguous().is_none()
}

pub(super) struct PieceState<A> {
    operation: Operation,
    lane: u64,
    /// The piece's part of the user's buffer.
    part: Buffer<A>,
    chunk: Option<Span<A>>,
}

impl<A: Copy> Engine<A> {
    /// Registers a buffer, or settles for staging. Returns the largest piece that it can move.
    pub(super) fn prepare_pieces(&mut self, operation: Operation) -> usize {
        let Transfer { buffer, report, .. } = &*self.transfer(operation);
        let span = buffer.memory();
        let most = if is_packed_by_cpu(buffer) { PACKED_PIECE } else { usize::MAX };
        let (peer, staged) = (report.envelope.peer, report.path.staged);
        let limits = *self.limits_for(peer);
        if !staged {
            match self
                .transport_for(peer)
                .register(span, matches!(operation, Operation::Receive(_)))
            {
                Ok(registration) => {
                    self.transfer(operation).registration = Some(registration);
                    return limits.bulk;
                }
                Err(reason) => {
                    self.transfer(operation).report.path = Path::staged(self.stats.refused(reason))
                }
            }
        }
        limits.staged_piece(self.config.chunk).min(most)
    }

    /// The registration of the staging memory with the transport that serves a peer.
    fn staging_registration(&mut self, peer: u32) -> Option<Registration> {
        let link = self.peers[peer as usize].link;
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

    /// Takes a grant for a send's pieces, the first or a later one.
    pub(super) fn start_pieces(&mut self, id: u32, grant: Grant) {
        let send = &mut self.sends[id as usize];
        let was_waiting = send.pieces_started < send.grant.posted;
        send.grant = grant;
        match send.transfer.registration {
            Some(registration) => {
                while let Some(piece) = self.next_piece_out(id, None) {
                    self.queue_piece(piece, registration);
                }
            }
            None if was_waiting => {}
            None => self.to_stage.push_back(id),
        }
    }

    fn next_piece_out(&mut self, id: u32, chunk: Option<Span<A>>) -> Option<u32> {
        let send = &mut self.sends[id as usize];
        let piece = send.pieces_started;
        if piece == send.grant.posted {
            return None;
        }
        send.pieces_started += 1;
        let (offset, len) = send.grant.extent(piece);
        let part = send.transfer.buffer.part(offset, len);
        let state = PieceState {
            operation: Operation::Send(id),
            lane: send.grant.lane(piece),
            part,
            chunk,
        };
        Some(self.pieces.insert(state) as u32)
    }

    fn queue_piece(&mut self, id: u32, registration: Registration) {
        let peer = self.transfer(self.pieces[id as usize].operation).report.envelope.peer;
        self.peers[peer as usize].pieces_out.push_back((id, registration));
        self.mark_backlogged(peer);
    }

    /// Posts either half of a piece. Returns whether the transport took it.
    pub(super) fn hand_over(&mut self, id: u32, registration: Registration) -> bool {
        let operation = self.pieces[id as usize].operation;
        let report = &self.transfer(operation).report;
        let (peer, has_failed) = (report.envelope.peer as usize, report.failure.is_some());
        let &PieceState { lane, ref part, chunk, .. } = &self.pieces[id as usize];
        let is_send = matches!(operation, Operation::Send(_));
        // An empty piece tells the receiver that the bytes could not be read.
        let len = if is_send && has_failed { 0 } else { part.len() };
        let plain = chunk.or(part.contiguous()).map(|span| span.part(0, len));
        let (span, token) = (plain.unwrap_or(part.memory()), Job::Piece(id).token());
        let piece = Piece { peer, lane, span, registration, token };
        let transport = &mut self.transports[self.peers[peer].link];
        let posted = match (is_send, plain) {
            (true, Some(_)) => transport.send_piece(piece),
            (true, None) => transport.send_laid_out(piece, part),
            (false, Some(_)) => transport.receive_piece(piece),
            (false, None) => transport.receive_laid_out(piece, part),
        };
        self.checked(posted) == Some(Posted::Taken)
    }

    /// Copies granted pieces into free chunks.
    pub(super) fn stage_pieces(&mut self) {
        while let Some(&id) = self.to_stage.front() {
            let peer = self.sends[id as usize].transfer.report.envelope.peer;
            let Some(registration) = self.staging_registration(peer) else { return };
            let send = &self.sends[id as usize];
            let (_, len) = send.grant.extent(send.pieces_started);
            let Some(chunk) = self.staging().and_then(|staging| staging.outward.take(len)) else {
                return;
            };
            let piece =
                self.next_piece_out(id, Some(chunk)).expect("a queued send has a granted piece");
            let send = &self.sends[id as usize];
            if send.pieces_started == send.grant.posted {
                self.to_stage.pop_front();
            }
            let part = self.pieces[piece as usize].part.clone();
            match send.transfer.report.failure {
                None if is_packed_by_cpu(&part) => {
                    chunk.part(0, part.len()).fill(|packed| part.pack(0, packed));
                    self.queue_piece(piece, registration);
                    // It travels while the next is packed.
                    self.drain_outboxes();
                }
                None => self.copy(&part, chunk, Direction::IntoStaging, Job::Piece(piece)),
                Some(_) => self.queue_piece(piece, registration),
            }
        }
    }

    pub(super) fn expect_pieces(&mut self, id: u32, grant: Grant) {
        self.receives[id as usize].inflow =
            Some(Box::new(Inflow { grant, ended: 0, is_queued: false }));
        self.queue_for_posting(id);
    }

    fn queue_for_posting(&mut self, id: u32) {
        let receive = &mut self.receives[id as usize];
        let Some(inflow) = receive.inflow.as_deref_mut() else { return };
        if !inflow.is_queued && inflow.grant.is_due(inflow.ended) {
            inflow.is_queued = true;
            match receive.transfer.registration {
                Some(_) => self.to_post_direct.push_back(id),
                None => self.to_post_staged.push_back(id),
            }
        }
    }

    /// Posts and grants what the transport and the free chunks have room for.
    pub(super) fn post_pieces(&mut self) {
        while let Some(&id) = self.to_post_direct.front()
            && self.post_pieces_of(id)
        {
            self.to_post_direct.pop_front();
        }
        let enough = self.config.chunks.div_ceil(4);
        while let Some(&id) = self.to_post_staged.front()
            && self.staging().is_some_and(|staging| staging.inward.chunks.len() >= enough)
            && self.post_pieces_of(id)
        {
            self.to_post_staged.pop_front();
        }
    }

    /// Returns whether the receive has posted all that it may for now.
    fn post_pieces_of(&mut self, id: u32) -> bool {
        let Some(mut inflow) = self.receives[id as usize].inflow.take() else { return true };
        let (before, goal) = (inflow.grant.posted, inflow.grant.may_post(inflow.ended));
        while inflow.grant.posted < goal && self.post_piece(id, inflow.grant).is_some() {
            inflow.grant.posted += 1;
        }
        if inflow.grant.posted > before {
            let peer = self.receives[id as usize].transfer.report.envelope.peer;
            self.enqueue(peer, Outgoing::Grant(inflow.grant, 0));
        }
        let is_full = inflow.grant.posted == goal;
        inflow.is_queued = !is_full;
        self.receives[id as usize].inflow = Some(inflow);
        is_full
    }

    fn post_piece(&mut self, id: u32, grant: Grant) -> Option<()> {
        let transfer = &self.receives[id as usize].transfer;
        let (peer, (offset, len)) = (transfer.report.envelope.peer, grant.extent(grant.posted));
        let (part, lane) = (transfer.buffer.part(offset, len), grant.lane(grant.posted));
        let (registration, chunk) = match transfer.registration {
            Some(registration) => (registration, None),
            None => (self.staging_registration(peer)?, Some(self.staging()?.inward.chunks.pop()?)),
        };
        let piece =
            self.pieces.insert(PieceState { operation: Operation::Receive(id), lane, part, chunk });
        if self.hand_over(piece as u32, registration) {
            return Some(());
        }
        self.pieces.remove(piece);
        if let (Some(chunk), Some(staging)) = (chunk, &mut self.staging) {
            staging.inward.chunks.push(chunk);
        }
        None
    }

    /// The transport has sent or received a piece.
    pub(super) fn piece_crossed(&mut self, id: u32, len: usize) {
        let &PieceState { operation, ref part, chunk, .. } = &self.pieces[id as usize];
        if let Operation::Receive(_) = operation {
            if len != part.len() {
                self.transfer(operation).report.fail(Failure::SenderFailed);
            } else if let Some(chunk) = chunk {
                if !is_packed_by_cpu(part) {
                    return self.copy(
                        &part.clone(),
                        chunk,
                        Direction::OutOfStaging,
                        Job::Piece(id),
                    );
                }
                part.unpack(0, chunk.part(0, len).bytes());
            }
        }
        self.end_piece(id);
    }

    /// The GPU has filled or emptied a piece's chunk.
    pub(super) fn piece_copied(&mut self, id: u32, verdict: Result<(), Fault>) {
        let operation = self.pieces[id as usize].operation;
        let report = &mut self.transfer(operation).report;
        if let Err(fault) = verdict {
            report.fail(Failure::Fault(fault));
        }
        let peer = report.envelope.peer;
        match (operation, self.links[self.peers[peer as usize].link].staging) {
            (Operation::Send(_), Some(registration)) => self.queue_piece(id, registration),
            _ => self.end_piece(id),
        }
    }

    fn end_piece(&mut self, id: u32) {
        let PieceState { operation, chunk, .. } = self.pieces.remove(id as usize);
        let is_last = match operation {
            Operation::Send(id) => {
                let send = &mut self.sends[id as usize];
                send.pieces_ended += 1;
                send.pieces_ended == send.grant.pieces()
            }
            Operation::Receive(id) => {
                let inflow = self.receives[id as usize]
                    .inflow
                    .as_deref_mut()
                    .expect("a piece has an inflow");
                inflow.ended += 1;
                let is_last = inflow.ended == inflow.grant.pieces();
                self.queue_for_posting(id);
                is_last
            }
        };
        if let (Some(chunk), Some(staging)) = (chunk, &mut self.staging) {
            match operation {
                Operation::Send(_) => staging.outward.give_back(chunk),
                Operation::Receive(_) => staging.inward.chunks.push(chunk),
            }
        }
        if is_last {
            self.let_go(operation);
        }
    }
}
