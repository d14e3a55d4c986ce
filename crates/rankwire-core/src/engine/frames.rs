//! Takes a transport's events. The transport is busy polling, so answers are queued, not sent.

use super::arrivals::{Announcement, Holder, Message};
use super::outbox::Outgoing;
use super::{Engine, Purpose};
use crate::credit::cost;
use crate::wire::{Cts, Header, Ready, Rts, flag, kind, split, whole};
use crate::{Envelope, Failure, Fault, Reason, RequestId, Route, Sink, Token};

impl<A: Copy> Sink for Engine<A> {
    fn packet(&mut self, peer: usize, bytes: &[u8]) -> bool {
        let (was_awaited, endings) = (!self.posted.is_empty(), self.endings);
        if self.fault.is_none() && self.read_frame(peer as u32, bytes).is_none() {
            self.distrust(peer as u32);
        }
        // A caller whose send has ended may be about to post the receive for the next frame.
        (was_awaited || self.endings != endings) && self.posted.is_empty()
    }

    fn fragment_done(&mut self, token: Token, len: usize) {
        match Purpose::of(token) {
            Purpose::Fragment(fragment) => self.fragment_crossed(fragment, len),
            Purpose::Delivered(fragment) => self.end_fragment(fragment),
            Purpose::Access(id) => self.let_go(id),
            _ => {}
        }
    }

    fn offer_done(&mut self, token: Token, verdict: Result<Route, Reason>) {
        match Purpose::of(token) {
            Purpose::Offer(id) => self.offer_ended(id, verdict),
            Purpose::Accept(id) => self.acceptance_ended(id, verdict),
            _ => unreachable!("the token is not an offer's"),
        }
    }

    fn peer_lost(&mut self, peer: usize) {
        self.lose_peer(peer as u32);
    }
}

impl<A: Copy> Engine<A> {
    #[cold]
    pub(super) fn distrust(&mut self, peer: u32) {
        // A late frame from a lost peer may name what has been failed since.
        if self.endpoints.get(peer).is_lost {
            return;
        }
        self.note(Fault::Transport(format!(
            "a frame from rank {peer} is damaged or out of order; try another provider with \
             FI_PROVIDER, and report this"
        )));
    }

    /// `None` if the frame makes no sense. Nothing in it is trusted.
    #[inline(always)]
    fn read_frame(&mut self, peer: u32, bytes: &[u8]) -> Option<()> {
        let (header, rest) = split::<Header>(bytes)?;
        let mut endpoint = self.endpoints.get(peer);
        if header.credit != 0 {
            endpoint.credit += header.credit as usize;
            endpoint.has_asked_for_credit = false;
            if endpoint.credit > self.config.eager_room {
                // Another job may have more room to lend.
                self.endpoints.is_added(peer).then_some(())?;
                endpoint = self.endpoints.get(peer);
            }
        }
        let eager = endpoint.limits.eager;
        if (header.kind, header.flags) != (kind::EAGER, 0) || rest.len() > eager {
            return self.read_control_frame(peer, header, rest, eager);
        }
        let (envelope, _) = endpoint.next_envelope(peer, header)?;
        let route = endpoint.limits.small_route(rest.len());
        match self.posted.take(envelope) {
            Some(id) if self.land_eager(id, envelope, rest, route) => {
                self.return_credit(peer, cost(rest.len()));
            }
            receive => self.keep_eager(envelope, rest, receive),
        }
        Some(())
    }

    #[inline(never)]
    fn keep_eager(&mut self, envelope: Envelope, payload: &[u8], receive: Option<RequestId>) {
        if let Some(id) = receive
            && self.land_eager_on_gpu(id, envelope, payload)
        {
            return self.return_credit(envelope.peer, cost(payload.len()));
        }
        let message = self.arrivals.keep(payload);
        self.admit(envelope, message, receive);
    }

    #[inline(never)]
    fn read_control_frame(
        &mut self,
        peer: u32,
        header: Header,
        rest: &[u8],
        eager: usize,
    ) -> Option<()> {
        match (header.kind, header.flags) {
            (kind::EAGER, flag::FAILED) => {
                let (envelope, _) = self.endpoints.get(peer).next_envelope(peer, header)?;
                let len = whole::<u64>(rest).filter(|&len| len <= eager as u64)? as u32;
                let receive = self.posted.take(envelope);
                self.admit(envelope, Message::Lost { len }, receive);
            }
            (kind::RTS, flags) if flags & !flag::OF_RTS == 0 => {
                self.rts_arrived(peer, header, split(rest)?, eager)?;
            }
            (kind::READY, 0) => {
                let Ready { serial, terms } = whole(rest)?;
                let key = *self.arrivals.by_serial.get(&(peer, serial))?;
                let announcement = &mut self.arrivals.announcements[key as usize];
                if !announcement.is(flag::GATED) || terms.chunk == 0 {
                    return None;
                }
                (announcement.terms, announcement.flags) =
                    (terms, announcement.flags & !flag::GATED);
                match announcement.holder {
                    Holder::Receive(id) => self.reconsider(id),
                    Holder::Unmatched(_) => self.await_room(key),
                }
            }
            (kind::PAYLOAD, 0 | flag::FAILED) => {
                let (serial, payload) = split::<u64>(rest)?;
                let key = *self.arrivals.by_serial.get(&(peer, serial))?;
                let (expected, is_whole) = (self.awaited_len(key)?, header.flags == 0);
                if payload.len() != if is_whole { expected } else { 0 } {
                    return None;
                }
                self.payload_arrived(key, is_whole.then_some(payload));
            }
            (kind::CTS, 0 | flag::TAKEN | flag::UNWANTED | flag::CANCELLED | flag::REVOKED) => {
                let cts: Cts = whole(rest)?;
                self.cts_arrived(peer, cts, header.flags)?;
            }
            (kind::CANCEL, 0) => self.cancel_arrived(peer, whole(rest)?),
            (kind::NOTICE, flags @ (0 | flag::MORE)) => self.notice_arrived(peer, flags, rest)?,
            (kind::KNOCK, 0) if rest.is_empty() => self.peer_knocked(peer),
            (kind::CREDIT, 0) if rest.is_empty() => {}
            (kind::GOODBYE, flags @ (0 | flag::STILL_RECEIVES))
                if rest.is_empty() && !self.endpoints.has_finalized(peer) =>
            {
                self.peer_finalized(peer, flags != 0)
            }
            _ => return None,
        }
        Some(())
    }

    fn rts_arrived(
        &mut self,
        peer: u32,
        header: Header,
        (rts, payload): (Rts, &[u8]),
        eager: usize,
    ) -> Option<()> {
        let (envelope, serial) = self.endpoints.get(peer).next_envelope(peer, header)?;
        let (Rts { len, send, terms }, flags) = (rts, header.flags);
        let is_small = flags & (flag::PAID | flag::UNPAID) != 0;
        let longest = if is_small { eager } else { isize::MAX as usize };
        let is_both = flags & flag::PAID != 0 && flags & flag::UNPAID != 0;
        if len > longest as u64 || is_both || (terms.chunk == 0 && flags & flag::GATED == 0) {
            return None;
        }
        let (send, len, holder) = (u32::try_from(send).ok()?, len as usize, Holder::Unmatched(0));
        if !payload.is_empty()
            && ((payload.len(), flags, terms.offer) != (len, 0, 0) || len > eager)
        {
            return None;
        }
        let receive = self.posted.take(envelope);
        if let Some(id) = receive.filter(|_| !payload.is_empty())
            && self.land_eager(id, envelope, payload, self.endpoints.limits(peer).small_route(len))
        {
            self.enqueue(peer, Outgoing::Cts(Cts { send, ..Cts::default() }, flag::TAKEN));
            return Some(());
        }
        let announcement = Announcement { peer, serial, len, send, terms, flags, holder };
        let key = self.arrivals.announcements.insert_with(|| announcement) as u32;
        if is_small || announcement.is(flag::GATED) || receive.is_none() {
            self.arrivals.by_serial.insert((peer, serial), key);
        }
        if receive.is_none() {
            self.await_room(key);
        }
        self.admit(envelope, Message::Announced(key), receive);
        if announcement.is(flag::ASKS) {
            self.lend_credit(peer);
        }
        Some(())
    }

    /// The length of the payload that an RTS waits for, if it waits for one.
    fn awaited_len(&self, key: u32) -> Option<usize> {
        let announcement = &self.arrivals.announcements[key as usize];
        match announcement.holder {
            _ if announcement.is(flag::GATED) => None,
            _ if announcement.is(flag::PAID) => Some(announcement.len),
            Holder::Receive(id) if announcement.is(flag::CLEARED) => {
                Some(self.requests[id].buffer.len())
            }
            _ => None,
        }
    }

    /// `None` stands for a payload that the sender could not read.
    pub(super) fn payload_arrived(&mut self, key: u32, payload: Option<&[u8]>) {
        let Announcement { holder, len, .. } = self.arrivals.announcements[key as usize];
        if let (Holder::Receive(id), Some(payload)) = (holder, payload)
            && self.land_payload(id, payload)
        {
            return;
        }
        let lost = Message::Lost { len: len as u32 };
        let message = payload.map_or(lost, |payload| self.arrivals.keep(payload));
        match holder {
            Holder::Unmatched(unmatched) => self.arrivals.replace(unmatched, message),
            Holder::Receive(id) => {
                self.requests[id].transfer_mut().receiver.message = Some(message);
                self.arrivals.forget(Message::Announced(key));
                self.reconsider(id);
            }
        }
    }

    /// Files a message under the receive that it matched, or as unexpected.
    #[inline]
    fn admit(&mut self, envelope: Envelope, message: Message, receive: Option<RequestId>) {
        match receive {
            Some(id) => self.pair(id, envelope, message),
            None if self.is_revoked(envelope.communicator) => {
                self.refuse(envelope, message, Failure::Revoked);
                self.say_goodbye(envelope.peer);
            }
            None if self.is_closing => {
                self.turn_away(envelope, message);
                self.say_goodbye(envelope.peer);
            }
            None => {
                self.arrivals.push(envelope, message);
                self.note_caller(envelope);
                if self.arrivals.count() > self.config.max_unexpected {
                    self.overflow(envelope);
                }
            }
        }
    }

    #[cold]
    fn overflow(&mut self, Envelope { peer, tag, .. }: Envelope) {
        self.note(Fault::Transport(format!(
            "more than {} messages wait for a receive, the last from rank {peer} with tag {tag}; \
             receive them, or have the senders wait",
            self.config.max_unexpected
        )));
    }
}

impl super::Endpoint {
    /// The envelope in a header and its serial, if that is the one that is due.
    #[inline(always)]
    fn next_envelope(&mut self, peer: u32, header: Header) -> Option<(Envelope, u64)> {
        let serial = self.envelopes_received;
        self.envelopes_received += 1;
        let envelope = Envelope { communicator: header.communicator, peer, tag: header.tag };
        (header.serial == serial as u16 && !self.has_finalized).then_some((envelope, serial))
    }
}
