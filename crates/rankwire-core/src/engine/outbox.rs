//! Hands each peer's frames to its transport, in order, as room and packing allow.

use bytemuck::Pod;

use super::Engine;
use super::transfer::{Payload, Sender};
use crate::wire::{Cts, Head, Header, Ready, Rts, flag, kind};
use crate::{Envelope, Limits, Posted, Request, RequestId, Span};

/// A frame that has not left yet. Those of a send are built as they leave.
#[derive(Clone, Copy)]
pub(super) enum Outgoing {
    Eager(RequestId),
    Rts(RequestId),
    Ready(RequestId),
    Payload(RequestId),
    Cts(Cts, u8),
    Cancel(u64),
    Credit,
    /// A frame with no news, which ends the peer's sleep.
    WakeUp,
    Goodbye(u8),
    Knock,
    Notice,
}

fn header(kind: u8, flags: u8) -> Header {
    Header { kind, flags, ..Header::default() }
}

/// What a send's RTS carries in the hope of a posted receive. Nothing keeps it, so it needs no credit.
pub(super) fn payload_of_rts<A: Copy>(send: &Request<A>, limits: &Limits) -> Option<Span<A>> {
    let Sender { flags, terms, .. } = send.transfer().sender;
    let is_plain = flags == 0 && terms.offer == 0 && send.failure().is_none();
    send.buffer.contiguous().filter(|it| is_plain && !it.is_device() && it.len() <= limits.eager)
}

impl<A: Copy> Engine<A> {
    /// Ends the sleep of a peer that waits for something other than a message.
    pub fn wake(&mut self, peer: u32) {
        if self.obstacle(0).is_none() {
            self.send_or_enqueue(peer, Outgoing::WakeUp);
            self.after_post(peer, false);
        }
    }

    /// Not for use within a transport's poll.
    pub(super) fn send_or_enqueue(&mut self, peer: u32, frame: Outgoing) {
        if !self.endpoints.get(peer).outbox.is_empty() || !self.try_frame(peer, frame) {
            self.enqueue(peer, frame);
        }
    }

    #[inline(never)]
    pub(super) fn enqueue(&mut self, peer: u32, frame: Outgoing) {
        self.endpoints.get(peer).outbox.push_back(frame);
        self.mark_backlogged(peer);
    }

    pub(super) fn mark_backlogged(&mut self, peer: u32) {
        if !std::mem::replace(&mut self.endpoints.get(peer).is_backlogged, true) {
            self.backlog.add_peer(peer);
        }
    }

    /// Returns whether the transport took the frame.
    fn send_envelope<B: Pod>(
        &mut self,
        envelope: Envelope,
        header: Header,
        body: B,
        payload: &[u8],
    ) -> bool {
        let Envelope { communicator, peer, tag } = envelope;
        let serial = self.endpoints.get(peer).envelopes_sent as u16;
        let taken =
            self.send_frame(peer, Header { serial, communicator, tag, ..header }, body, payload);
        self.endpoints.get(peer).envelopes_sent += u64::from(taken);
        taken
    }

    pub(super) fn send_frame<B: Pod>(
        &mut self,
        peer: u32,
        header: Header,
        body: B,
        payload: &[u8],
    ) -> bool {
        let endpoint = self.endpoints.get(peer);
        if endpoint.is_lost {
            return true;
        }
        let head = Head::new(Header { credit: endpoint.account.owed as u32, ..header }, body);
        match self.transports[endpoint.link].send_packet(peer as usize, head.as_bytes(), payload) {
            Ok(Posted::Taken) => {}
            refusal => {
                self.checked(refusal);
                return false;
            }
        }
        endpoint.account.owed = 0;
        self.has_unflushed |= endpoint.limits.coalesces;
        self.may_be_undrained |= !endpoint.limits.one_node;
        true
    }

    /// Returns whether anything left.
    pub(super) fn drain_outboxes(&mut self) -> bool {
        let (mut moved, mut place) = (false, 0);
        while let Some(&peer) = self.backlog.peers().get(place) {
            while let Some(&frame) = self.endpoints.get(peer).outbox.front()
                && self.try_frame(peer, frame)
            {
                self.endpoints.get(peer).outbox.pop_front();
                moved = true;
            }
            while let Some(&(fragment, registration)) =
                self.endpoints.get(peer).fragments_out.front()
                && self.hand_over(fragment, registration)
            {
                self.endpoints.get(peer).fragments_out.pop_front();
                moved = true;
            }
            let endpoint = self.endpoints.get(peer);
            endpoint.is_backlogged =
                !endpoint.outbox.is_empty() || !endpoint.fragments_out.is_empty();
            if endpoint.is_backlogged {
                place += 1;
            } else {
                self.backlog.remove_peer(place);
            }
        }
        moved
    }

    fn try_frame(&mut self, peer: u32, frame: Outgoing) -> bool {
        match frame {
            Outgoing::Eager(id) => self.try_payload(id, true),
            Outgoing::Payload(id) => self.try_payload(id, false),
            Outgoing::Rts(id) => {
                let request = &mut self.requests[id];
                let (envelope, len) = (request.report.envelope, request.buffer.len() as u64);
                let payload = payload_of_rts(request, self.endpoints.limits(peer));
                let sender = &mut request.transfer_mut().sender;
                sender.serial = self.endpoints.get(peer).envelopes_sent;
                let (flags, rts) =
                    (sender.flags, Rts { len, send: id.0.into(), terms: sender.terms });
                let payload = payload.as_ref().map_or(&[][..], Span::bytes);
                let taken = self.send_envelope(envelope, header(kind::RTS, flags), rts, payload);
                if taken && flags & flag::GATED == 0 {
                    self.await_answer(id);
                }
                taken
            }
            Outgoing::Ready(id) => {
                let sender = &self.requests[id].transfer().sender;
                let ready = Ready { serial: sender.serial, terms: sender.terms };
                let taken = self.send_frame(peer, header(kind::READY, 0), ready, &[]);
                if taken {
                    self.await_answer(id);
                }
                taken
            }
            Outgoing::Cts(cts, flags) => self.send_frame(peer, header(kind::CTS, flags), cts, &[]),
            Outgoing::Credit if self.is_closing || self.endpoints.get(peer).account.owed == 0 => {
                true
            }
            Outgoing::Credit | Outgoing::WakeUp => {
                self.send_frame(peer, header(kind::CREDIT, 0), (), &[])
            }
            Outgoing::Cancel(serial) => self.send_frame(peer, header(kind::CANCEL, 0), serial, &[]),
            Outgoing::Notice => self.try_notice(peer),
            Outgoing::Knock => self.send_frame(peer, header(kind::KNOCK, 0), (), &[]),
            Outgoing::Goodbye(flags) => {
                self.send_frame(peer, header(kind::GOODBYE, flags), (), &[])
            }
        }
    }

    fn try_payload(&mut self, id: RequestId, is_eager: bool) -> bool {
        let request @ Request { buffer, report, .. } = &self.requests[id];
        let span = match request.transfer().payload {
            Payload::InPlace => buffer.contiguous(),
            Payload::Staged(room) => Some(room),
            Payload::WaitingForStaging | Payload::Copying(_) => return false,
        };
        let (envelope, serial, len) =
            (report.envelope, request.transfer().sender.serial, buffer.len());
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
        let flags = if payload.is_some() { 0 } else { flag::FAILED };
        let (peer, eager) = (envelope.peer, header(kind::EAGER, flags));
        let taken = match payload {
            Some(payload) if is_eager => self.send_envelope(envelope, eager, (), payload),
            None if is_eager => self.send_envelope(envelope, eager, len as u64, &[]),
            _ => {
                self.send_frame(peer, header(kind::PAYLOAD, flags), serial, payload.unwrap_or(&[]))
            }
        };
        self.scratch = scratch;
        if taken {
            self.payload_left(id);
        }
        taken
    }
}
