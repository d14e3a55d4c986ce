//! Peers of other jobs, which come and go while this rank runs.
//!
//! No launcher holds two jobs at a common barrier. So a rank that finalizes says goodbye to such a
//! peer without waiting for an answer, and the peer's transport later reports it lost. That is a
//! failure only if it said no goodbye while a communicator still had both.

use super::{Engine, Link};
use crate::{Failure, Transport};

impl<A: Copy> Engine<A> {
    /// Takes a further transport, and gives its index. Its packets are no larger than some other's,
    /// since staging has been sized for those.
    pub fn add_transport(&mut self, transport: Box<dyn Transport<A>>) -> Result<usize, Failure> {
        if let Some(failure) = self.obstacle(0) {
            return Err(failure);
        }
        let limits = transport.limits();
        assert!(self.transports.iter().any(|other| other.limits().eager >= limits.eager));
        self.endpoints.add_link(limits);
        self.links.push(Link { takes_layouts: transport.takes_layouts(), staging: None });
        self.transports =
            std::mem::take(&mut self.transports).into_iter().chain([transport]).collect();
        Ok(self.links.len() - 1)
    }

    /// The transport with an index, unless the engine has stopped.
    pub fn transport_at(&mut self, link: usize) -> Option<&mut dyn Transport<A>> {
        Some(&mut **self.transports.get_mut(link)?)
    }

    /// Makes a peer of a rank of another job, and gives its number, which follows all earlier ones.
    /// The transport must know it by that number, and it must add this rank in turn.
    pub fn add_peer(&mut self, link: usize) -> u32 {
        self.endpoints.add(link)
    }

    /// The number of ranks that this one knows, itself among them.
    pub fn known_ranks(&self) -> usize {
        self.endpoints.ranks()
    }

    /// Ends a communicator's tie to other jobs: a death there no longer concerns it.
    pub fn disconnect(&mut self, communicator: u32) {
        self.recovery.withdraw(communicator);
    }

    /// Says whether a lost peer has merely left, and if so fails the receives that wait for it.
    pub(super) fn see_off(&mut self, peer: u32) -> bool {
        let (is_added, endpoint) = (self.endpoints.is_added(peer), self.endpoints.get(peer));
        // One that was never in touch owes this rank no goodbye.
        let owes_goodbye =
            !endpoint.has_finalized && (endpoint.has_been_heard || endpoint.envelopes_received > 0);
        endpoint.has_left = is_added && !(owes_goodbye && self.recovery.has_member(peer));
        let has_left = endpoint.has_left;
        if has_left {
            self.unpost_where(|pattern| pattern.source == Some(peer), &Failure::PeerFinalized);
        }
        has_left
    }
}
