//! Lists what an engine waits for and holds, for hang reports and leak checks.

use super::Engine;
use super::delivery::Body;
use crate::staging::Pool;
use crate::{Envelope, Pattern};

/// What an engine holds. All are 0 once every message is received and every report taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    /// Sends, receives, messages and pieces that it keeps a record of.
    pub records: usize,
    /// Staging chunks and ranges in use.
    pub staging: usize,
    /// Memory that holds the payloads of unreceived messages.
    pub buffered_bytes: usize,
}

impl<A: Copy> Engine<A> {
    /// What each receive that has not matched waits for, in no order.
    pub fn unmatched_receives(&self) -> impl Iterator<Item = Pattern> {
        self.receives.ids().filter_map(|id| self.receives.unmatched(id))
    }

    /// The envelope and length of each message that has no receive, claimed or not, in no order.
    pub fn unexpected_messages(&self) -> impl Iterator<Item = (Envelope, usize)> {
        let unexpected = self.messages.iter().filter(|(_, message)| message.receive.is_none());
        unexpected.map(|(_, message)| (message.envelope, message.len))
    }

    /// The envelope and length of each send that has not ended, in no order.
    pub fn unfinished_sends(&self) -> impl Iterator<Item = (Envelope, usize)> {
        let transfers = self.sends.keys().map(|id| &self.sends[id].transfer);
        transfers.filter(|it| it.holds > 0).map(|it| (it.report.envelope, it.report.len))
    }

    /// Counts what this engine holds.
    pub fn holdings(&self) -> Holdings {
        let in_use = |pool: &Pool<A>| pool.arena.leases() + self.config.chunks - pool.chunks.len();
        let buffered = self.messages.iter().map(|(_, message)| match &message.body {
            Body::Bytes(buffer) => buffer.capacity(),
            _ => 0,
        });
        let operations = self.sends.count() + self.receives.len();
        let steps = self.pieces.len() + self.groups.len();
        Holdings {
            records: operations + steps + self.messages.len() + self.awaited.len(),
            staging: self.staging.as_ref().map_or(0, |it| in_use(&it.outward) + in_use(&it.inward)),
            buffered_bytes: buffered.sum(),
        }
    }

    /// The eager credit that this rank has with a peer, and what it has yet to give back to it.
    pub fn credit_with(&self, peer: u32) -> (usize, usize) {
        let peer = &self.peers[peer as usize];
        (peer.credit, peer.credit_owed)
    }
}
