//! The short way of a small host message, which never gets the full record of a transfer.
//!
//! Such a record is some hundred bytes, and making one costs more than the message does.

use std::ops::{Index, IndexMut};

use super::receiving::{Receive, Stage};
use super::{Engine, Operation, Transfer, credit_for};
use crate::{Envelope, Pattern, Route, Slots, Span};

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
        let peer = &self.peers[envelope.peer as usize];
        let (limits, len) = (&self.links[peer.link].limits, bytes.len());
        let is_clear = len <= limits.eager
            && (len < limits.offer_from || !limits.one_node)
            && peer.credit >= credit_for(len)
            && peer.outbox.is_empty()
            && !peer.has_finalized
            && self.is_open(self.sends.len());
        let route = limits.small_route(len);
        if !is_clear || !self.send_eager(envelope, bytes) {
            return None;
        }
        self.peers[envelope.peer as usize].credit -= credit_for(len);
        if self.has_unflushed {
            self.after_post(envelope.peer, batchable);
            if self.fault.is_some() {
                return None;
            }
        }
        self.stats.sent.count_small(route, len);
        Some(route)
    }

    /// Posts a receive into host memory if it must simply wait. Otherwise the caller posts it with
    /// [`Self::receive`].
    #[inline(always)]
    pub fn receive_briefly(&mut self, pattern: Pattern, span: Span<A>) -> Option<Operation> {
        let must_wait = !span.is_device()
            && self.is_open(self.receives.len())
            && !self.can_never_match(pattern)
            && (self.messages.is_empty() || self.unexpected.find(pattern).is_none());
        if !must_wait {
            return None;
        }
        let id = self.receives.briefs.insert_with(|| Brief::Posted(pattern, span)) as u32;
        self.unfinished += 1;
        self.posted.push(pattern, id);
        Some(Operation::Receive(id))
    }

    /// [`Self::take_report`], cheaper, for a receive that a small host message has simply filled.
    #[inline(always)]
    pub fn take_landed(&mut self, operation: Operation) -> Option<Landed> {
        let Operation::Receive(id) = operation else { return None };
        let &Brief::Landed(landed) = &self.receives.briefs[id as usize] else { return None };
        self.receives.briefs.remove(id as usize);
        Some(landed)
    }

    /// Ends the receive that a payload has matched, if it has no full record and needs none.
    #[inline(always)]
    pub(super) fn land_briefly(&mut self, id: u32, envelope: Envelope, payload: &[u8]) -> bool {
        let (brief, len) = (&mut self.receives.briefs[id as usize], payload.len());
        match brief {
            Brief::Posted(_, span) if len == span.len() && self.diversions.take(id, payload) => {}
            Brief::Posted(_, span) if len <= span.len() => span.write(payload),
            _ => return false,
        }
        let route = self.links[self.peers[envelope.peer as usize].link].limits.small_route(len);
        *brief = Brief::Landed(Landed { envelope, len, route });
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
