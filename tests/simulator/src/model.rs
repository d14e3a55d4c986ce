//! MPI's matching rules for one rank, as plainly as they can be written.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwire_core::{Envelope, Failure, Pattern};

/// The first bytes of the frames that carry an envelope, and of the one that says goodbye.
const ENVELOPES: [u8; 2] = [1, 2];
/// Stands for a death among the kinds of frame.
pub const LOST: u8 = 255;
/// Stands for the goodbye of a rank that has a freed receive for this one.
const GOODBYE_STILL_RECEIVING: u8 = 254;
const GOODBYE: u8 = 7;

/// The kind of the frame in a packet, as the model tells them apart.
pub fn kind_of(packet: &[u8]) -> Option<u8> {
    if packet.starts_with(&[GOODBYE, 1]) {
        Some(GOODBYE_STILL_RECEIVING)
    } else {
        packet.first().copied()
    }
}

/// Sends and receives are named by their place among all of the job's posts.
#[derive(Default)]
pub struct Model {
    /// By sender: the sends whose envelope has not come.
    pub under_way: BTreeMap<u32, VecDeque<(Envelope, usize)>>,
    pub unexpected: VecDeque<(Envelope, usize)>,
    pub posted: Vec<(Pattern, usize)>,
    /// The send that each receive has matched, or why it never will.
    pub outcomes: BTreeMap<usize, Result<usize, Failure>>,
    /// The receive that took each send, or `None` if it was discarded.
    pub taken: BTreeMap<usize, Option<usize>>,
    pub finalized: BTreeSet<u32>,
    still_receiving: BTreeSet<u32>,
    lost: Option<u32>,
    pub is_closing: bool,
    /// The size of the job, which matters only to a rank that closes.
    ranks: usize,
}

pub fn loss_of(peer: u32) -> Failure {
    Failure::Fault(rankwire_core::Fault::PeerLost(peer as usize))
}

fn wants(pattern: Pattern, envelope: Envelope) -> bool {
    pattern.communicator == envelope.communicator
        && pattern.source.unwrap_or(envelope.peer) == envelope.peer
        && pattern.tag.unwrap_or(envelope.tag) == envelope.tag
}

impl Model {
    pub fn packet_arrived(&mut self, peer: u32, kind: u8) {
        if kind == LOST {
            self.finalized.insert(peer);
            self.lost = Some(peer);
            self.unpost(|pattern, _| pattern.source.is_none_or(|it| it == peer), loss_of(peer));
        } else if matches!(kind, GOODBYE | GOODBYE_STILL_RECEIVING) {
            self.finalized.insert(peer);
            self.still_receiving.extend((kind != GOODBYE).then_some(peer));
            self.unpost(|pattern, _| pattern.source == Some(peer), Failure::PeerFinalized);
            self.give_up_if_last();
        } else if ENVELOPES.contains(&kind) {
            let sent = self.under_way.get_mut(&peer).and_then(VecDeque::pop_front);
            let (envelope, send) = sent.expect("an envelope came that nobody sent");
            match self.posted.iter().position(|&(pattern, _)| wants(pattern, envelope)) {
                Some(place) => {
                    let (_, receive) = self.posted.remove(place);
                    self.pair(Some(receive), send);
                }
                None => self.unexpected.push_back((envelope, send)),
            }
        }
    }

    /// Gives a send to a receive, or with `None` throws it away.
    pub fn pair(&mut self, receive: Option<usize>, send: usize) {
        self.outcomes.extend(receive.map(|receive| (receive, Ok(send))));
        self.taken.insert(send, receive);
    }

    pub fn probe(&self, pattern: Pattern) -> Result<Option<(Envelope, usize)>, Failure> {
        let found = self.unexpected.iter().find(|&&(envelope, _)| wants(pattern, envelope));
        let is_hopeless = pattern.source.is_some_and(|source| self.finalized.contains(&source));
        match found {
            _ if self.is_closing => Err(Failure::Finalized),
            None if self.lost.is_some_and(|it| pattern.source.unwrap_or(it) == it) => {
                Err(loss_of(self.lost.unwrap_or(0)))
            }
            None if is_hopeless => Err(Failure::PeerFinalized),
            _ => Ok(found.copied()),
        }
    }

    pub fn claim(&mut self, send: usize) {
        let place = self.unexpected.iter().position(|&(_, other)| other == send);
        self.unexpected.remove(place.expect("only what was found is claimed"));
    }

    pub fn receive(&mut self, pattern: Pattern, receive: usize) {
        match self.probe(pattern) {
            Ok(Some((_, send))) => {
                self.claim(send);
                self.pair(Some(receive), send);
            }
            Ok(None) => self.posted.push((pattern, receive)),
            Err(failure) => _ = self.outcomes.insert(receive, Err(failure)),
        }
    }

    /// Fails the chosen receives, of those that have not matched. Returns whether there were any.
    pub fn unpost(&mut self, chosen: impl Fn(Pattern, usize) -> bool, failure: Failure) -> bool {
        let before = self.posted.len();
        for (_, receive) in self.posted.extract_if(.., |&mut (pattern, id)| chosen(pattern, id)) {
            self.outcomes.insert(receive, Err(failure.clone()));
        }
        self.posted.len() < before
    }

    /// Whether a send's envelope will leave.
    pub fn may_send_to(&self, peer: u32) -> bool {
        let still_receives = self.still_receiving.contains(&peer) && self.lost != Some(peer);
        !self.is_closing && (still_receives || !self.finalized.contains(&peer))
    }

    pub fn close(&mut self, ranks: usize, is_freed: impl Fn(usize) -> bool) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.ranks = ranks;
            self.unpost(|_, receive| !is_freed(receive), Failure::Finalized);
            self.give_up_if_last();
        }
    }

    /// A freed receive from any source lasts until every rank has finalized.
    fn give_up_if_last(&mut self) {
        if self.is_closing && self.finalized.len() == self.ranks {
            self.unpost(|_, _| true, Failure::Finalized);
        }
    }
}
