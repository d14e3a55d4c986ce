//! Takes a transport's events. The transport is busy polling, so answers are queued, not sent.

use super::delivery::{Announcement, Body, Message};
use super::{Engine, Job, Operation, credit_for};
use crate::wire::{Announce, Grant, Header, Ready, flag, kind, split, whole};
use crate::{Envelope, Fault, Reason, Route, Sink, Token};

impl<A: Copy> Sink for Engine<A> {
    #[inline]
    fn packet(&mut self, peer: usize, bytes: &[u8]) {
        if self.fault.is_none() && self.land_expected(peer as u32, bytes).is_none() {
            self.read_packet(peer, bytes);
        }
    }

    fn piece_done(&mut self, token: Token, len: usize) {
        if let Job::Piece(id) = Job::of(token) {
            self.piece_crossed(id, len);
        }
    }

    fn offer_done(&mut self, token: Token, verdict: Result<Route, Reason>) {
        match Job::of(token) {
            Job::Offer(id) => self.offer_ended(id, verdict),
            Job::Accept(message) => self.acceptance_ended(message, verdict),
            Job::AcceptBriefly(id) => self.brief_acceptance_ended(id, verdict),
            _ => unreachable!("the token is not an offer's"),
        }
    }
}

impl<A: Copy> Engine<A> {
    #[cold]
    pub(super) fn distrust(&mut self, peer: usize) {
        self.fault.get_or_insert(Fault::Transport(format!(
            "a frame from rank {peer} is damaged or out of order; try another provider with \
             FI_PROVIDER, and report this"
        )));
    }

    #[inline(never)]
    fn read_packet(&mut self, peer: usize, bytes: &[u8]) {
        if self.read_frame(peer as u32, bytes).is_none() {
            self.distrust(peer);
        }
    }

    /// `None` if the frame makes no sense. Nothing in it is trusted.
    #[inline]
    fn read_frame(&mut self, peer: u32, bytes: &[u8]) -> Option<()> {
        let (header, rest) = split::<Header>(bytes)?;
        let state = self.peers.get_mut(peer as usize)?;
        state.credit += header.credit as usize;
        let eager = self.links[state.link].limits.eager;
        if state.credit > self.config.credit {
            return None;
        }
        if header.kind == kind::EAGER && header.flags == 0 && rest.len() <= eager {
            let (envelope, _) = self.next_envelope(peer, header)?;
            self.eager_arrived(envelope, rest);
            return Some(());
        }
        self.read_control_frame(peer, header, rest, eager)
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
                let (envelope, _) = self.next_envelope(peer, header)?;
                let len = whole::<u64>(rest).filter(|&len| len <= eager as u64)?;
                let receive = self.posted.take(envelope);
                self.admit(Message::new(envelope, len as usize, Body::Lost), receive);
            }
            (kind::ANNOUNCE, flags) if flags & !(flag::GATED | flag::FOLLOWS) == 0 => {
                let (envelope, serial) = self.next_envelope(peer, header)?;
                let Announce { len, send, terms } = whole(rest)?;
                let (gated, follows) = (flags & flag::GATED != 0, flags & flag::FOLLOWS != 0);
                let longest = if follows { eager } else { isize::MAX as usize };
                if len > longest as u64 || (terms.chunk == 0 && !gated) {
                    return None;
                }
                let send = u32::try_from(send).ok()?;
                let announcement = Announcement { serial, send, terms, gated, follows };
                let (receive, len) = (self.posted.take(envelope), len as usize);
                if receive.is_some_and(|id| self.match_briefly(id, envelope, len, announcement)) {
                    return Some(());
                }
                let body = Body::Announced(announcement);
                let id = self.admit(Message::new(envelope, len, body), receive);
                if gated || follows {
                    self.awaited.insert((peer, serial), id);
                }
            }
            (kind::READY, 0) => {
                let Ready { serial, terms } = whole(rest)?;
                let id = *self.awaited.get(&(peer, serial))?;
                let announcement = self.messages[id as usize].announcement()?;
                if !announcement.gated || terms.chunk == 0 {
                    return None;
                }
                (announcement.terms, announcement.gated) = (terms, false);
                if !announcement.follows {
                    self.awaited.remove(&(peer, serial));
                }
                self.reconsider(id);
            }
            (kind::PAYLOAD, 0 | flag::FAILED) => {
                let (serial, payload) = split::<u64>(rest)?;
                let id = self.take_awaited((peer, serial))?;
                let (expected, is_whole) = (self.awaited_len(id)?, header.flags == 0);
                if payload.len() != if is_whole { expected } else { 0 } {
                    return None;
                }
                self.payload_arrived(id, is_whole.then_some(payload));
            }
            (kind::GRANT, 0 | flag::UNWANTED) => {
                let grant: Grant = whole(rest)?;
                self.note_matched(Operation::Send(grant.send));
                self.granted(peer, grant, header.flags)?;
            }
            (kind::KNOCK, 0) if rest.is_empty() => self.peer_knocked(peer),
            (kind::CREDIT, 0) if rest.is_empty() => {}
            (kind::GOODBYE, 0) if rest.is_empty() && !self.peers[peer as usize].has_finalized => {
                self.peer_finalized(peer)
            }
            _ => return None,
        }
        Some(())
    }

    /// The length of the payload that a message waits for, if it waits for one.
    fn awaited_len(&mut self, id: u32) -> Option<usize> {
        let message = &mut self.messages[id as usize];
        match message.announcement()? {
            Announcement { gated: true, .. } => None,
            Announcement { follows: true, .. } => Some(message.len),
            _ => Some(self.receives[message.receive? as usize].transfer.buffer.len()),
        }
    }

    #[inline]
    fn next_envelope(&mut self, peer: u32, header: Header) -> Option<(Envelope, u64)> {
        let state = &mut self.peers[peer as usize];
        let serial = state.envelopes_received;
        state.envelopes_received += 1;
        let envelope = Envelope { communicator: header.communicator, peer, tag: header.tag };
        (header.serial == serial as u16 && !state.has_finalized).then_some((envelope, serial))
    }

    #[inline]
    fn eager_arrived(&mut self, envelope: Envelope, payload: &[u8]) {
        let receive = self.posted.take(envelope);
        if receive.is_some_and(|id| self.land_briefly(id, envelope, payload)) {
            self.owe_credit(envelope.peer, credit_for(payload.len()));
        } else {
            self.eager_in_full(envelope, payload, receive);
        }
    }

    #[inline(never)]
    fn eager_in_full(&mut self, envelope: Envelope, payload: &[u8], receive: Option<u32>) {
        if let Some(id) = receive {
            self.expand(id);
            if !self.receives[id as usize].transfer.gated {
                self.fit(id, envelope, payload.len());
                if self.land(id, payload) {
                    return self.owe_credit(envelope.peer, credit_for(payload.len()));
                }
            }
        }
        let body = self.keep(payload);
        self.admit(Message::new(envelope, payload.len(), body), receive);
    }

    fn payload_arrived(&mut self, id: u32, payload: Option<&[u8]>) {
        let message = &self.messages[id as usize];
        if let (Some(receive), Some(payload)) = (message.receive, payload)
            && !message.is_queued
            && !message.is_accepted
            && !self.receives[receive as usize].transfer.gated
            && self.land(receive, payload)
        {
            return self.retire(id);
        }
        self.messages[id as usize].body = payload.map_or(Body::Lost, |payload| self.keep(payload));
        self.reconsider(id);
    }

    /// Files a message under the receive that it matched, or as unexpected.
    fn admit(&mut self, message: Message, receive: Option<u32>) -> u32 {
        let envelope = message.envelope;
        let id = self.messages.insert(message) as u32;
        match receive {
            Some(receive) => self.pair(receive, id),
            None if self.is_closing => {
                self.turn_away(id);
                self.say_goodbye(envelope.peer);
            }
            None => self.unexpected.push(envelope, id),
        }
        let limit = self.config.max_unexpected;
        if self.messages.len() > limit {
            self.fault = Some(Fault::Transport(format!(
                "more than {limit} messages wait for a receive, the last from rank {} \
                 with tag {}; receive them, or have the senders wait",
                envelope.peer, envelope.tag
            )));
        }
        id
    }
}
