//! Hands each peer's frames to its transport, in order, as room and packing allow.

use bytemuck::Pod;

use super::sending::{Answer, Payload};
use super::{Engine, Transfer};
use crate::wire::{Announce, Grant, Head, Header, Ready, flag, kind};
use crate::{Envelope, Posted};

/// A frame that has not left yet. Those of a send are built as they leave.
#[derive(Clone, Copy)]
pub(super) enum Outgoing {
    Eager(u32),
    Announce(u32),
    Ready(u32),
    Payload(u32),
    Grant(Grant, u8),
    Credit,
    Goodbye,
    Knock,
}

fn header(kind: u8, flags: u8) -> Header {
    Header { kind, flags, ..Header::default() }
}

impl<A: Copy> Engine<A> {
    #[inline(never)]
    pub(super) fn enqueue(&mut self, peer: u32, frame: Outgoing) {
        self.peers[peer as usize].outbox.push_back(frame);
        self.mark_backlogged(peer);
    }

    pub(super) fn mark_backlogged(&mut self, peer: u32) {
        if !std::mem::replace(&mut self.peers[peer as usize].is_backlogged, true) {
            self.backlogged_peers.push(peer);
        }
    }

    /// Gives credit back: with the next frame, or in one of its own once enough is owed.
    #[inline]
    pub(super) fn owe_credit(&mut self, peer: u32, credit: usize) {
        let (owed, enough) = (&mut self.peers[peer as usize].credit_owed, self.config.credit / 4);
        let was_enough = *owed >= enough;
        *owed += credit;
        if *owed >= enough && !was_enough && !self.is_closing {
            self.enqueue(peer, Outgoing::Credit);
        }
    }

    /// Returns whether the transport took the frame.
    #[inline(always)]
    fn send_eager(&mut self, envelope: Envelope, payload: &[u8]) -> bool {
        self.send_envelope(envelope, header(kind::EAGER, 0), (), payload)
    }

    #[inline(always)]
    fn send_envelope<B: Pod>(
        &mut self,
        envelope: Envelope,
        header: Header,
        body: B,
        payload: &[u8],
    ) -> bool {
        let Envelope { communicator, peer, tag } = envelope;
        let serial = self.peers[peer as usize].envelopes_sent as u16;
        let taken =
            self.send_frame(peer, Header { serial, communicator, tag, ..header }, body, payload);
        self.peers[peer as usize].envelopes_sent += u64::from(taken);
        taken
    }

    #[inline(always)]
    fn send_frame<B: Pod>(&mut self, peer: u32, header: Header, body: B, payload: &[u8]) -> bool {
        let credit = self.peers[peer as usize].credit_owed as u32;
        let head = Head::new(Header { credit, ..header }, body);
        let posted = self.transport_for(peer).send_packet(peer as usize, head.as_bytes(), payload);
        let taken = self.checked(posted) == Some(Posted::Taken);
        if taken {
            self.peers[peer as usize].credit_owed = 0;
            self.has_unflushed |= self.limits_for(peer).coalesces;
        }
        taken
    }

    /// Returns whether anything left.
    pub(super) fn drain_outboxes(&mut self) -> bool {
        let (mut moved, mut place) = (false, 0);
        while let Some(&peer) = self.backlogged_peers.get(place) {
            while let Some(&frame) = self.peers[peer as usize].outbox.front()
                && self.try_frame(peer, frame)
            {
                self.peers[peer as usize].outbox.pop_front();
                moved = true;
            }
            while let Some(&(piece, registration)) = self.peers[peer as usize].pieces_out.front()
                && self.hand_over(piece, registration)
            {
                self.peers[peer as usize].pieces_out.pop_front();
                moved = true;
            }
            let peer = &mut self.peers[peer as usize];
            peer.is_backlogged = !peer.outbox.is_empty() || !peer.pieces_out.is_empty();
            if peer.is_backlogged {
                place += 1;
            } else {
                self.backlogged_peers.swap_remove(place);
            }
        }
        moved
    }

    #[inline]
    pub(super) fn try_frame(&mut self, peer: u32, frame: Outgoing) -> bool {
        match frame {
            Outgoing::Eager(id) => self.try_payload(id, true),
            Outgoing::Payload(id) => self.try_payload(id, false),
            Outgoing::Announce(id) => {
                let send = &mut self.sends[id as usize];
                send.serial = self.peers[peer as usize].envelopes_sent;
                let flags = (u8::from(send.announced_gated) * flag::GATED)
                    | (u8::from(send.follows) * flag::FOLLOWS);
                let body = Announce {
                    len: send.transfer.buffer.len() as u64,
                    send: id.into(),
                    terms: send.terms,
                };
                let (envelope, has_terms) = (send.transfer.report.envelope, !send.announced_gated);
                let taken = self.send_envelope(envelope, header(kind::ANNOUNCE, flags), body, &[]);
                if taken && has_terms {
                    self.sends[id as usize].answer = Answer::Awaited;
                }
                taken
            }
            Outgoing::Ready(id) => {
                let send = &self.sends[id as usize];
                let body = Ready { serial: send.serial, terms: send.terms };
                let taken = self.send_frame(peer, header(kind::READY, 0), body, &[]);
                if taken {
                    self.sends[id as usize].answer = Answer::Awaited;
                }
                taken
            }
            Outgoing::Grant(grant, flags) => {
                self.send_frame(peer, header(kind::GRANT, flags), grant, &[])
            }
            Outgoing::Credit => {
                self.is_closing
                    || self.peers[peer as usize].credit_owed == 0
                    || self.send_frame(peer, header(kind::CREDIT, 0), (), &[])
            }
            Outgoing::Knock => self.send_frame(peer, header(kind::KNOCK, 0), (), &[]),
            Outgoing::Goodbye => self.send_frame(peer, header(kind::GOODBYE, 0), (), &[]),
        }
    }

    fn try_payload(&mut self, id: u32, is_eager: bool) -> bool {
        let send = &self.sends[id as usize];
        let Transfer { buffer, report, .. } = &send.transfer;
        let span = match send.payload {
            Payload::InPlace => buffer.contiguous(),
            Payload::Packed(lease) => Some(lease.span),
            Payload::WaitingForArena | Payload::Packing(_) => return false,
        };
        let (envelope, serial, len) = (report.envelope, send.serial, buffer.len());
        let mut scratch = std::mem::take(&mut self.scratch);
        let payload = match &span {
            _ if report.failure.is_some() => None,
            Some(span) => Some(span.bytes()),
            None => {
                scratch.resize(len.max(scratch.len()), 0);
                buffer.pack(0, &mut scratch[..len]);
                Some(&scratch[..len])
            }
        };
        // A send that could not be read still reaches its receive, which would otherwise wait for ever.
        let taken = match (payload, is_eager) {
            (Some(payload), true) => self.send_eager(envelope, payload),
            (Some(payload), false) => {
                self.send_frame(envelope.peer, header(kind::PAYLOAD, 0), serial, payload)
            }
            (None, true) => {
                self.send_envelope(envelope, header(kind::EAGER, flag::FAILED), len as u64, &[])
            }
            (None, false) => {
                self.send_frame(envelope.peer, header(kind::PAYLOAD, flag::FAILED), serial, &[])
            }
        };
        self.scratch = scratch;
        if taken {
            self.payload_left(id);
        }
        taken
    }
}
