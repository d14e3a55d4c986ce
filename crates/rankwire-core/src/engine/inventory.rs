//! Lists what an engine waits for and holds, for hang reports and leak checks.

use super::Engine;
use crate::staging::Pools;
use crate::wire::flag;
use crate::{Envelope, Pattern, Request, RequestKind};

/// What an engine holds. All are 0 once every message is received and every request freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// Requests, messages and fragments that it keeps a record of.
    pub records: usize,
    /// The bytes of staging in use.
    pub staging: usize,
    /// Memory that holds the payloads of unreceived messages, beside their records.
    pub buffered_bytes: usize,
}

impl<A: Copy> Engine<A> {
    /// What each receive that has not matched waits for, in no order.
    pub fn unmatched_receives(&self) -> impl Iterator<Item = Pattern> {
        self.requests.iter().filter_map(|(_, request)| request.unmatched())
    }

    /// The envelope and length of each message that has no receive, claimed or not, in no order.
    pub fn unexpected_messages(&self) -> impl Iterator<Item = (Envelope, usize)> {
        self.arrivals.list()
    }

    /// The envelope of each send that has not ended, in no order, and whether it would have been
    /// eager if its receiver had had room for it.
    pub fn unfinished_sends(&self) -> impl Iterator<Item = (Envelope, bool)> {
        let is_pending = |it: &&Request<A>| it.kind() == RequestKind::Send && !it.has_ended();
        let sends = self.requests.iter().map(|(_, request)| request).filter(is_pending);
        sends.map(|it| (it.report.envelope, it.transfer().sender.flags & flag::UNPAID != 0))
    }

    /// Counts what this engine holds.
    pub fn holdings(&self) -> Holdings {
        let in_use = |it: &Pools<A>| it.small.lent_bytes() + it.fragments.lent_bytes();
        let (arrivals, steps) = (&self.arrivals, self.fragments.len() + self.groups.len());
        let messages = arrivals.count() + arrivals.announcements.count() + arrivals.by_serial.len();
        Holdings {
            records: self.requests.iter().count() + steps + messages,
            staging: self.staging.as_ref().map_or(0, |it| in_use(&it.outward) + in_use(&it.inward)),
            buffered_bytes: arrivals.buffered_bytes(),
        }
    }

    /// The eager credit that this rank may spend on messages to a peer.
    pub fn credit_with(&self, peer: u32) -> usize {
        self.endpoints.find(peer).map_or(self.budget.share(), |endpoint| endpoint.credit)
    }

    /// The eager room that this rank has given to a peer, less the credit that it still owes it.
    pub fn room_given_to(&self, peer: u32) -> usize {
        let account = self.endpoints.find(peer).map(|endpoint| endpoint.account);
        account.map_or(self.budget.share(), |account| account.window - account.owed)
    }
}
