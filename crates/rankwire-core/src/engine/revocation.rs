//! Revokes a communicator: fails its unmatched messages here, and spreads the word to all members.
//!
//! A rank that hears tells those at each power of two after it, which takes few steps. It also
//! sees to it that the next member who can pass the word on has it, so that it goes all the way
//! round whoever dies or has freed the communicator.

use super::Engine;
use super::loss::Seat;
use super::notices::Notice;
use crate::{Failure, Pattern};

#[derive(Default)]
pub(super) struct Revocation {
    /// Kept from when the word was first passed on, since it may have to be again.
    seat: Option<Seat>,
    /// How far round the member is that was told last, in order to carry on.
    reach: u32,
    /// The peers that cannot.
    passed_over: Vec<u32>,
}

impl<A: Copy> Engine<A> {
    /// Has every message of an enrolled communicator fail that has not matched, on all its ranks.
    pub fn revoke(&mut self, communicator: u32) {
        if self.obstacle(0).is_none() {
            self.note_revoked(communicator);
            self.flush();
        }
    }

    /// Revokes an id that has no communicator, and under which only one peer and this rank talk.
    pub fn revoke_with_peer(&mut self, id: u32, peer: u32) {
        if self.obstacle(0).is_none() && !self.is_revoked(id) {
            self.note_revoked(id & !1);
            self.notify(peer, id, &Notice::Revoke);
            self.flush();
        }
    }

    /// Whether this rank knows a communicator to be revoked.
    #[inline]
    pub fn is_revoked(&self, communicator: u32) -> bool {
        self.has_trouble && self.recovery.revoked.contains_key(&(communicator & !1))
    }

    pub(super) fn note_revoked(&mut self, communicator: u32) {
        if !self.is_revoked(communicator) {
            self.recovery.revoked.insert(communicator, Revocation::default());
            self.note_trouble();
            for communicator in [communicator, communicator | 1] {
                while let Some(key) =
                    self.arrivals.claim(Pattern { communicator, source: None, tag: None })
                {
                    let (envelope, message) = self.arrivals.take(key);
                    self.refuse(envelope, message, Failure::Revoked);
                }
            }
            self.recovery.dependants(communicator).into_iter().for_each(|it| self.note_revoked(it));
        }
        self.pass_on_revocation(communicator);
    }

    pub(super) fn revocation_arrived(&mut self, peer: u32, communicator: u32) {
        self.note_revoked(communicator & !1);
        if self.recovery.revoked[&(communicator & !1)].seat.is_none() {
            self.notify(peer, communicator, &Notice::CannotPassOn);
        }
    }

    pub(super) fn pass_over(&mut self, peer: u32, communicator: u32) {
        if let Some(revocation) = self.recovery.revoked.get_mut(&communicator) {
            revocation.passed_over.push(peer);
            self.pass_on_revocation(communicator);
        }
    }

    pub(super) fn pass_on_revocation(&mut self, communicator: u32) {
        let enrolled = self.recovery.seat(communicator);
        let Some(revocation) = self.recovery.revoked.get_mut(&communicator) else { return };
        let Some(seat) = revocation.seat.take().or(enrolled) else { return };
        let size = seat.roster.size();
        let after = |distance: u32| seat.roster.peer((seat.own + distance) % size);
        let mut told = Vec::new();
        if revocation.reach == 0 {
            told.extend((0..size.next_power_of_two().ilog2()).map(|bit| after(1 << bit)));
            revocation.reach = 1;
        }
        let is_out = |peer| self.endpoints.is_lost(peer) || revocation.passed_over.contains(&peer);
        while revocation.reach + 1 < size && is_out(after(revocation.reach)) {
            revocation.reach += 1;
            told.extend((!revocation.reach.is_power_of_two()).then(|| after(revocation.reach)));
        }
        revocation.seat = Some(seat);
        told.into_iter().for_each(|peer| self.notify(peer, communicator, &Notice::Revoke));
    }
}
