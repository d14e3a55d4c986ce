//! What a rank keeps for each peer that it has been in contact with.

use std::collections::VecDeque;

use super::outbox::Outgoing;
use crate::credit::{Account, Budget};
use crate::{Limits, PeerMap, Registration, Span, Transport};

/// One rank's state of its connection to another.
pub(super) struct Endpoint {
    /// The index of the transport that serves it, and that transport's limits.
    pub link: usize,
    pub limits: Limits,
    /// The eager credit that this rank may spend.
    pub credit: usize,
    /// This rank has asked for more, and none has come since.
    pub has_asked_for_credit: bool,
    /// The eager room that this rank has given to the peer.
    pub account: Account,
    pub envelopes_sent: u64,
    pub envelopes_received: u64,
    pub outbox: VecDeque<Outgoing>,
    pub fragments_out: VecDeque<(u32, Registration)>,
    /// It is listed in the engine's backlog.
    pub is_backlogged: bool,
    /// The last round in which a post to this peer was flushed at once.
    pub flushed_in: u64,
    /// Nothing more comes from it.
    pub has_finalized: bool,
    /// That is because it has died.
    pub is_lost: bool,
    /// Or, though lost, it is of another job and has not failed this rank.
    pub has_left: bool,
    /// Its goodbye said that a freed receive is still posted, so sends to it go on.
    pub still_receives: bool,
    pub has_our_goodbye: bool,
    /// One of the two ranks has knocked at the other.
    pub has_knocked: bool,
    /// The peer has.
    pub has_been_heard: bool,
}

impl Endpoint {
    /// Whether a host message that could go eagerly should be offered for a single copy. It counts
    /// against the engine's `back_off`.
    #[inline(always)]
    pub fn prefers_offer<A: Copy>(
        &self,
        span: &Span<A>,
        by: &mut dyn Transport<A>,
        back_off: &mut u32,
    ) -> bool {
        if span.len() < self.limits.mapped_offer_from {
            return false;
        } else if *back_off > 0 {
            *back_off -= 1;
            return false;
        }
        span.len() >= self.limits.offer_from || by.locate(span).is_some()
    }
}

/// Which transport serves each rank of a job, by its index.
#[derive(Clone, Debug)]
pub struct Links {
    ranks: usize,
    usual: usize,
    /// Rising by rank.
    listed: Vec<(u32, usize)>,
}

impl Links {
    /// `listed` gives the transports of the ranks on this one's node, and `usual` serves the rest.
    pub fn new(ranks: usize, usual: usize, listed: impl IntoIterator<Item = (u32, usize)>) -> Self {
        let mut listed: Vec<_> = listed.into_iter().collect();
        listed.sort_unstable();
        Self { ranks, usual, listed }
    }

    fn of(&self, peer: u32) -> usize {
        let place = self.listed.binary_search_by_key(&peer, |&(rank, _)| rank);
        place.map_or(self.usual, |place| self.listed[place].1)
    }
}

/// The endpoints, by peer. Each is made when it is first needed.
///
/// The job's ranks are the first peers. Those of other jobs follow, in the order of their adding.
pub(super) struct Endpoints {
    made: PeerMap<Option<Box<Endpoint>>>,
    contacts: Vec<u32>,
    links: Links,
    added: usize,
    limits: Vec<Limits>,
    first_credit: usize,
}

impl Endpoints {
    /// `limits` are those of each transport.
    pub fn new(links: Links, limits: Vec<Limits>, room: usize) -> (Self, Budget) {
        let budget = Budget::new(room, links.ranks);
        let middle = links.listed.get(links.listed.len() / 2).map_or(0, |&(rank, _)| rank);
        let (made, first_credit) = (PeerMap::around(middle, links.ranks), budget.share());
        (Self { made, contacts: Vec::new(), links, added: 0, limits, first_credit }, budget)
    }

    /// The number of peers, this rank among them.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.links.ranks + self.added
    }

    /// The peers whose endpoints have been made.
    pub fn contacts(&self) -> &[u32] {
        &self.contacts
    }

    /// The budget has no share for such a peer, nor its budget for us, so both start with a loan.
    pub fn add(&mut self, link: usize) -> u32 {
        let peer = self.ranks() as u32;
        self.added += 1;
        self.contacts.push(peer);
        self.made[peer as usize] = Some(Endpoint::new(link, &self.limits[link], 0));
        peer
    }

    /// Whether a peer is of another job.
    #[inline]
    pub fn is_added(&self, peer: u32) -> bool {
        peer as usize >= self.links.ranks
    }

    pub fn add_link(&mut self, limits: Limits) {
        self.limits.push(limits);
    }

    #[inline]
    pub fn link(&self, peer: u32) -> usize {
        self.find(peer).map_or_else(|| self.links.of(peer), |endpoint| endpoint.link)
    }

    #[inline]
    pub fn limits(&self, peer: u32) -> &Limits {
        &self.limits[self.link(peer)]
    }

    #[inline(always)]
    pub fn find(&self, peer: u32) -> Option<&Endpoint> {
        self.made.get(peer as usize).as_deref()
    }

    #[inline(always)]
    pub fn find_mut(&mut self, peer: u32) -> Option<&mut Endpoint> {
        self.made[peer as usize].as_deref_mut()
    }

    /// The endpoint of a peer, made now if need be.
    #[inline(always)]
    pub fn get(&mut self, peer: u32) -> &mut Endpoint {
        let Self { made, contacts, links, limits, first_credit, .. } = self;
        made[peer as usize].get_or_insert_with(|| {
            contacts.push(peer);
            let link = links.of(peer);
            Endpoint::new(link, &limits[link], *first_credit)
        })
    }

    pub fn is_lost(&self, peer: u32) -> bool {
        self.find(peer).is_some_and(|endpoint| endpoint.is_lost)
    }

    #[inline]
    pub fn has_finalized(&self, peer: u32) -> bool {
        self.find(peer).is_some_and(|endpoint| endpoint.has_finalized)
    }
}

impl Endpoint {
    #[cold]
    fn new(link: usize, limits: &Limits, credit: usize) -> Box<Self> {
        Box::new(Self {
            link,
            limits: *limits,
            credit,
            has_asked_for_credit: false,
            account: Account { window: credit, owed: 0 },
            envelopes_sent: 0,
            envelopes_received: 0,
            outbox: VecDeque::new(),
            fragments_out: VecDeque::new(),
            is_backlogged: false,
            flushed_in: 0,
            has_finalized: false,
            is_lost: false,
            has_left: false,
            still_receives: false,
            has_our_goodbye: false,
            has_knocked: false,
            has_been_heard: false,
        })
    }

    /// Whether a frame has passed between the two ranks, or is about to.
    pub fn is_in_touch(&self) -> bool {
        self.envelopes_sent > 0
            || self.envelopes_received > 0
            || !self.outbox.is_empty()
            || self.has_knocked
            || self.has_finalized
    }
}
