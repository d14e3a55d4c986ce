//! The short way of a small host message, which never gets the full record of a transfer.
//!
//! Such a record is some hundred bytes, and making one costs more than the message does.

use std::ops::{Index, IndexMut};

use bytemuck::bytes_of;

use super::delivery::{Body, Message};
use super::diversions::Diversions;
use super::receiving::{Receive, Stage};
use super::{Engine, Operation, Transfer, credit_for};
use crate::wire::{Header, kind, split};
use crate::{Envelope, Pattern, Posted, Route, Slots, Span};

/// A small host message that went into its receive as it came, or a GPU message that its offer
/// moved.
#[derive(Clone, Copy, Debug)]
pub struct Landed {
    /// Its envelope.
    pub envelope: Envelope,
    /// Its length.
    pub len: usize,
    /// Its route, for [`Path::small`](crate::Path::small).
    pub route: Route,
}

pub(super) enum Brief<A> {
    /// A receive into contiguous host memory that has not matched.
    Posted(Pattern, Span<A>),
    /// The same into GPU memory.
    PostedOnGpu(Pattern, Span<A>),
    /// A receive into GPU memory that has matched an offer.
    Offered(Span<A>),
    Landed(Landed),
    /// It has a full record.
    Expanded,
}

/// All receives. Indexing reaches the full record of one that has it.
pub(super) struct Receives<A> {
    pub briefs: Slots<Brief<A>>,
    records: Vec<Option<Receive<A>>>,
}

impl<A> Receives<A> {
    pub fn new() -> Self {
        Self { briefs: Slots::new(), records: Vec::new() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.briefs.count()
    }

    pub fn insert(&mut self, receive: Receive<A>) -> usize {
        let id = self.briefs.insert_with(|| Brief::Expanded);
        self.put(id, receive);
        id
    }

    fn put(&mut self, id: usize, receive: Receive<A>) {
        if self.records.len() <= id {
            self.records.resize_with(id + 1, || None);
        }
        self.records[id] = Some(receive);
    }

    pub fn remove(&mut self, id: usize) -> Receive<A> {
        self.briefs.remove(id);
        self.records[id].take().expect("the receive has a full record")
    }

    pub fn get_mut(&mut self, id: usize) -> Option<&mut Receive<A>> {
        self.records.get_mut(id)?.as_mut()
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.briefs.keys().map(|id| id as u32)
    }

    #[inline]
    pub fn has_ended(&self, id: u32) -> bool {
        match self.briefs[id as usize] {
            Brief::Posted(..) | Brief::PostedOnGpu(..) | Brief::Offered(_) => false,
            Brief::Landed(_) => true,
            Brief::Expanded => self[id as usize].transfer.holds == 0,
        }
    }

    /// What a receive waits for, if it has not matched.
    pub fn unmatched(&self, id: u32) -> Option<Pattern> {
        match self.briefs[id as usize] {
            Brief::Posted(pattern, _) | Brief::PostedOnGpu(pattern, _) => Some(pattern),
            Brief::Offered(_) | Brief::Landed(_) => None,
            Brief::Expanded => match self[id as usize].stage {
                Stage::Posted(pattern) => Some(pattern),
                _ => None,
            },
        }
    }
}

impl<A: Copy> Receives<A> {
    /// Fills a receive into host memory that has no full record, if the payload fits.
    #[inline(always)]
    fn land(
        &mut self,
        id: u32,
        diversions: &mut Diversions,
        payload: &[u8],
        landed: Landed,
    ) -> Option<()> {
        let brief = self.briefs.get_mut(id as usize)?;
        match brief {
            Brief::Posted(_, span) if diversions.take(id, span.len(), payload) => {}
            Brief::Posted(_, span) if payload.len() <= span.len() => span.write(payload),
            _ => return None,
        }
        *brief = Brief::Landed(landed);
        Some(())
    }
}

impl<A> Index<usize> for Receives<A> {
    type Output = Receive<A>;

    #[inline]
    fn index(&self, id: usize) -> &Receive<A> {
        self.records[id].as_ref().expect("the receive has a full record")
    }
}

impl<A> IndexMut<usize> for Receives<A> {
    #[inline]
    fn index_mut(&mut self, id: usize) -> &mut Receive<A> {
        self.records[id].as_mut().expect("the receive has a full record")
    }
}

impl<A: Copy> Engine<A> {
    /// Sends host bytes now if nothing stands in the way, as an ordinary send that ends at once.
    /// Otherwise the caller posts them with [`Self::send`].
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        batchable: bool,
    ) -> Option<Route> {
        let Envelope { communicator, peer: rank, tag } = envelope;
        let is_open = self.is_open(self.sends.count());
        let peer = &mut self.peers[rank as usize];
        let (limits, len) = (&self.links[peer.link].limits, bytes.len());
        let is_clear = is_open
            && len <= limits.eager
            && (len < limits.offer_from || !limits.one_node)
            && peer.credit >= credit_for(len)
            && peer.outbox.is_empty()
            && !peer.has_finalized;
        if !is_clear {
            return None;
        }
        let (serial, credit) = (peer.envelopes_sent as u16, peer.credit_owed as u32);
        let header = Header { kind: kind::EAGER, flags: 0, serial, communicator, tag, credit };
        match self.transports[peer.link].send_packet(rank as usize, bytes_of(&header), bytes) {
            Ok(Posted::Taken) => {}
            refusal => return self.checked(refusal).and(None),
        }
        (peer.credit, peer.credit_owed) = (peer.credit - credit_for(len), 0);
        peer.envelopes_sent += 1;
        let route = limits.small_route(len);
        self.has_unflushed |= limits.coalesces;
        if self.has_unflushed {
            self.after_post(envelope.peer, batchable);
            if self.fault.is_some() {
                return None;
            }
        }
        self.stats.sent.count_small(route, len);
        Some(route)
    }

    /// Posts a receive into host memory if it must simply wait, or if its message is here and fits,
    /// which ends it at once. Otherwise the caller posts it with [`Self::receive`].
    #[inline(always)]
    pub fn receive_briefly(&mut self, pattern: Pattern, span: Span<A>) -> Option<Operation> {
        if span.is_device() || !self.is_open(self.receives.len()) {
            return None;
        }
        if !self.messages.is_empty()
            && let Some(message) = self.find_unexpected(pattern)
        {
            return self.receive_kept(pattern, span, message);
        }
        self.post_brief(pattern, || Brief::Posted(pattern, span))
    }

    /// Posts a receive that no message has come for, unless none can come.
    #[inline(always)]
    pub(super) fn post_brief(
        &mut self,
        pattern: Pattern,
        brief: impl FnOnce() -> Brief<A>,
    ) -> Option<Operation> {
        if self.can_never_match(pattern) {
            return None;
        }
        let id = self.receives.briefs.insert_with(brief) as u32;
        self.unfinished += 1;
        self.posted.push(pattern, id);
        Some(Operation::Receive(id))
    }

    #[inline(never)]
    fn find_unexpected(&mut self, pattern: Pattern) -> Option<u32> {
        self.unexpected.find(pattern)
    }

    #[inline(never)]
    fn receive_kept(&mut self, pattern: Pattern, span: Span<A>, id: u32) -> Option<Operation> {
        let &Message { envelope, len, body: Body::Bytes(ref bytes), .. } =
            &self.messages[id as usize]
        else {
            return None;
        };
        if len > span.len() {
            return None;
        }
        span.write(bytes);
        self.unexpected.take(pattern);
        self.retire(id);
        let route = self.limits_for(envelope.peer).small_route(len);
        self.stats.received.count_small(route, len);
        let landed = Brief::Landed(Landed { envelope, len, route });
        let receive = Operation::Receive(self.receives.briefs.insert_with(|| landed) as u32);
        if !self.backlogged_peers.is_empty() {
            // The sender may be waiting for its credit.
            self.flush();
        }
        Some(receive)
    }

    /// Whether an operation is a receive that may yet end the short way.
    #[inline(always)]
    pub fn awaits_landing(&self, operation: Operation) -> bool {
        let Operation::Receive(id) = operation else { return false };
        !matches!(self.receives.briefs[id as usize], Brief::Landed(_) | Brief::Expanded)
    }

    /// [`Self::take_report`], cheaper, for a receive that a small host message has simply filled.
    #[inline(always)]
    pub fn take_landed(&mut self, operation: Operation) -> Option<Landed> {
        let Operation::Receive(id) = operation else { return None };
        let &Brief::Landed(landed) = &self.receives.briefs[id as usize] else { return None };
        self.receives.briefs.remove(id as usize);
        Some(landed)
    }

    /// Lands a sound eager frame in the oldest receive, if that wants it and has no full record.
    /// Otherwise nothing changes, and the frame must be read in full.
    #[inline(always)]
    pub(super) fn land_expected(&mut self, rank: u32, frame: &[u8]) -> Option<()> {
        let (header, payload) = split::<Header>(frame)?;
        let peer = self.peers.get_mut(rank as usize)?;
        let (limits, len) = (&self.links.get(peer.link)?.limits, payload.len());
        let credit = peer.credit + header.credit as usize;
        let owed = peer.credit_owed + credit_for(len);
        let is_ordinary = (header.kind, header.flags) == (kind::EAGER, 0)
            && header.serial == peer.envelopes_received as u16
            && len <= limits.eager
            && credit <= self.config.credit
            && owed < self.config.credit / 4
            && !peer.has_finalized;
        if !is_ordinary {
            return None;
        }
        let envelope = Envelope { communicator: header.communicator, peer: rank, tag: header.tag };
        let (id, route) = (self.posted.oldest_for(envelope)?, limits.small_route(len));
        self.receives.land(id, &mut self.diversions, payload, Landed { envelope, len, route })?;
        (peer.credit, peer.credit_owed) = (credit, owed);
        peer.envelopes_received += 1;
        self.posted.drop_oldest();
        self.unfinished -= 1;
        self.stats.received.count_small(route, len);
        Some(())
    }

    /// Ends the receive that a payload has matched, if it has no full record and needs none.
    #[inline(always)]
    pub(super) fn land_briefly(&mut self, id: u32, envelope: Envelope, payload: &[u8]) -> bool {
        let (route, len) =
            (self.limits_for(envelope.peer).small_route(payload.len()), payload.len());
        let landed = Landed { envelope, len, route };
        if self.receives.land(id, &mut self.diversions, payload, landed).is_none() {
            return false;
        }
        self.unfinished -= 1;
        self.stats.received.count_small(route, len);
        true
    }

    /// Gives a receive that has not ended its full record, unless it has one.
    pub(super) fn expand(&mut self, id: u32) {
        if let Brief::Posted(pattern, span) | Brief::PostedOnGpu(pattern, span) =
            self.receives.briefs[id as usize]
        {
            let transfer = Transfer::new(span.into(), self.unmatched_report(pattern), false);
            self.receives.briefs[id as usize] = Brief::Expanded;
            let receive = Receive { transfer, stage: Stage::Posted(pattern), inflow: None };
            self.receives.put(id as usize, receive);
        } else if let Brief::Offered(span) = self.receives.briefs[id as usize] {
            let report = self.blank_report(Envelope::default());
            let transfer = Transfer::new(span.into(), report, false);
            self.receives.briefs[id as usize] = Brief::Expanded;
            self.receives
                .put(id as usize, Receive { transfer, stage: Stage::Moving, inflow: None });
            self.restore_message(id);
        }
    }
}
