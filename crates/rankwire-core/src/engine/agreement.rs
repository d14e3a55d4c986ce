//! Gives the survivors of a communicator one and the same decision, whoever dies and when.
//!
//! Each member sends its vote to the *coordinator*, the first member that it has not lost. That
//! one decides once every other has voted or is lost. If it dies, each member tells the next
//! coordinator its vote, or the decision if that has reached it. So a rank keeps a communicator's
//! last decision for good: another may need it long after this one has gone on.

use std::collections::{BTreeMap, VecDeque};

use super::Engine;
use super::loss::Seat;
use super::notices::Notice;

/// One rank's part in an agreement, or all ranks' parts together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vote {
    /// The bits that every voter has set.
    pub flags: u64,
    /// The greatest of the voters' numbers.
    pub most: u64,
    /// The fewest failures that any voter had acknowledged.
    pub acknowledged: u32,
    /// The positions of the members that any voter knew to have failed, or that gave no vote. Rising.
    pub failed: Vec<u32>,
}

impl Vote {
    fn merge(&mut self, other: &Self) {
        self.flags &= other.flags;
        self.most = self.most.max(other.most);
        self.acknowledged = self.acknowledged.min(other.acknowledged);
        self.failed.extend(&other.failed);
        self.failed.sort_unstable();
        self.failed.dedup();
    }
}

/// A communicator's agreements, which take place one after another.
#[derive(Default)]
pub(super) struct Agreement {
    seat: Option<Seat>,
    /// The number of the first that is not decided here, and this rank's votes from that one on.
    round: u32,
    own_votes: VecDeque<Vote>,
    /// The others' votes, by round and then by peer.
    votes: BTreeMap<u32, BTreeMap<u32, Vote>>,
    last: Option<Vote>,
    /// The decisions that have not been taken, by round.
    decisions: BTreeMap<u32, Vote>,
    /// The coordinator that has this rank's vote, and the one that has the last decision.
    has_vote: Option<u32>,
    has_last: Option<u32>,
}

impl<A: Copy> Engine<A> {
    /// Votes in the next agreement of an enrolled communicator, revoked or not, and gives its number.
    pub fn agree(&mut self, communicator: u32, flags: u64, most: u64) -> u32 {
        let seat = self.recovery.seat(communicator).expect("the communicator is enrolled");
        let failed = self.failed_members(communicator).into_iter();
        let mut failed: Vec<u32> = failed.filter_map(|peer| seat.roster.position(peer)).collect();
        failed.sort_unstable();
        let acknowledged = self.recovery.acknowledged(communicator) as u32;
        let agreement = self.recovery.agreements.entry(communicator).or_default();
        let round = agreement.round + agreement.own_votes.len() as u32;
        agreement.seat = Some(seat);
        agreement.own_votes.push_back(Vote { flags, most, acknowledged, failed });
        if self.obstacle(0).is_none() {
            self.advance_agreement(communicator);
            self.flush();
        }
        round
    }

    /// Takes the decision of an agreement, if it has been made.
    pub fn take_decision(&mut self, communicator: u32, round: u32) -> Option<Vote> {
        self.recovery.agreements.get_mut(&communicator)?.decisions.remove(&round)
    }

    pub(super) fn vote_arrived(&mut self, peer: u32, communicator: u32, round: u32, vote: Vote) {
        let agreement = self.recovery.agreements.entry(communicator).or_default();
        if round >= agreement.round {
            agreement.votes.entry(round).or_default().insert(peer, vote);
            self.advance_agreement(communicator);
        } else if let Some(last) = agreement.last.clone().filter(|_| round + 1 == agreement.round) {
            self.notify(peer, communicator, &Notice::Decision(round, last));
        }
    }

    pub(super) fn decision_arrived(
        &mut self,
        peer: u32,
        communicator: u32,
        round: u32,
        decision: Vote,
    ) {
        let agreement = self.recovery.agreements.get(&communicator);
        if agreement.is_some_and(|it| it.round == round && !it.own_votes.is_empty()) {
            self.decide(communicator, decision, Some(peer));
            self.advance_agreement(communicator);
        }
    }

    pub(super) fn advance_agreement(&mut self, communicator: u32) {
        while let Some(agreement) = self.recovery.agreements.get_mut(&communicator)
            && let Some(Seat { roster, own }) = agreement.seat.clone()
        {
            let (round, endpoints) = (agreement.round, &self.endpoints);
            let mut earlier = (0..own).map(|position| roster.peer(position));
            if let Some(coordinator) = earlier.find(|&peer| !endpoints.is_lost(peer)) {
                let is_new =
                    |told: &mut Option<u32>| told.replace(coordinator) != Some(coordinator);
                let last = agreement.last.clone().filter(|_| is_new(&mut agreement.has_last));
                let vote = agreement.own_votes.front().filter(|_| is_new(&mut agreement.has_vote));
                let last = last.map(|last| Notice::Decision(round - 1, last));
                for notice in last.into_iter().chain(vote.map(|it| Notice::Vote(round, it.clone())))
                {
                    self.notify(coordinator, communicator, &notice);
                }
                return;
            }
            let Some(mut decision) = agreement.own_votes.front().cloned() else { return };
            let votes = &*agreement.votes.entry(round).or_default();
            // Counting first spares each vote a look at every member.
            if votes.len() + self.recovery.failed.len() + 1 < roster.size() as usize {
                return;
            }
            let mut lost = Vec::new();
            for position in (0..roster.size()).filter(|&position| position != own) {
                match roster.peer(position) {
                    peer if endpoints.is_lost(peer) => lost.push(position),
                    peer if votes.contains_key(&peer) => {}
                    _ => return,
                }
            }
            decision.merge(&Vote { failed: lost, ..decision });
            votes.values().for_each(|vote| decision.merge(vote));
            self.decide(communicator, decision, None);
        }
    }

    /// Ends the current round, and answers those who have voted here.
    fn decide(&mut self, communicator: u32, decision: Vote, from: Option<u32>) {
        let Some(agreement) = self.recovery.agreements.get_mut(&communicator) else { return };
        let (round, Some(Seat { roster, own })) = (agreement.round, agreement.seat.clone()) else {
            return;
        };
        let voters = agreement.votes.remove(&round).unwrap_or_default();
        agreement.own_votes.pop_front();
        (agreement.round, agreement.has_vote, agreement.has_last) = (round + 1, None, from);
        agreement.last = Some(decision.clone());
        agreement.decisions.insert(round, decision.clone());
        for &position in decision.failed.iter().filter(|&&it| it != own && it < roster.size()) {
            if !self.recovery.failed.contains(&roster.peer(position)) {
                self.note_failed(roster.peer(position));
            }
        }
        let notice = Notice::Decision(round, decision);
        voters.into_keys().for_each(|peer| self.notify(peer, communicator, &notice));
    }
}
