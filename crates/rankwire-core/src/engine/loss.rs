//! Fails the endpoint of a peer that has died, and leaves the others working.

use rustc_hash::FxHashSet;

use super::Engine;
use super::transfer::Payload;
use crate::{Failure, Fault, Pattern, Request, RequestId, RequestKind};

impl<A: Copy> Engine<A> {
    /// The first peer that has died.
    pub fn lost_peer(&self) -> Option<u32> {
        self.lost_peer
    }

    /// Why nothing more will come from a source, if that is so. Any source may have been a lost one.
    #[inline]
    pub(super) fn silence_of(&self, source: Option<u32>) -> Option<Failure> {
        let lost = |peer: u32| Failure::Fault(Fault::PeerLost(peer as usize));
        let Some(peer) = source else { return self.lost_peer.map(lost) };
        let endpoint = self.endpoints.find(peer).filter(|endpoint| endpoint.has_finalized)?;
        Some(if endpoint.is_lost { lost(peer) } else { Failure::PeerFinalized })
    }

    /// Fails what depends on a peer. Messages of its that have come whole can still be received.
    #[cold]
    pub(super) fn lose_peer(&mut self, peer: u32) {
        let failure = Failure::Fault(Fault::PeerLost(peer as usize));
        self.lost_peer.get_or_insert(peer);
        self.count_finalized(peer);
        self.endpoints.get(peer).is_lost = true;
        let may_be_its = |pattern: Pattern| pattern.source.is_none_or(|source| source == peer);
        self.unpost_where(may_be_its, &failure);
        let depends_on_it = |request: &Request<A>| {
            let is_under_way = !request.has_ended() && !request.is_posted && request.peer() == peer;
            match request.kind() {
                RequestKind::Other => false,
                RequestKind::Send => is_under_way,
                RequestKind::Receive => is_under_way && !request.transfer().has_whole_message(),
            }
        };
        for id in self.requests_where(depends_on_it) {
            self.requests[id].report.fail(failure.clone());
            self.doomed.push((id, self.requests[id].generation()));
        }
        self.backlog.set_has_doomed(true);
    }

    /// Drops the queued steps of the requests with lost peers, and ends those that nothing touches.
    #[cold]
    pub(super) fn wind_down(&mut self) {
        let requests = &self.requests;
        self.doomed
            .retain(|&(id, it)| requests[id].generation() == it && !requests[id].has_ended());
        let doomed: FxHashSet<RequestId> = self.doomed.iter().map(|&(id, _)| id).collect();
        self.backlog.remove_all(|id| doomed.contains(&id));
        for peer in self.backlog.peers().to_vec() {
            let endpoint = self.endpoints.get(peer);
            if endpoint.is_lost {
                endpoint.outbox.clear();
                for (fragment, _) in std::mem::take(&mut endpoint.fragments_out) {
                    self.forget_fragment(fragment);
                }
            }
        }
        let in_fragments: FxHashSet<_> = self.fragments.iter().map(|(_, it)| it.request).collect();
        for (id, generation) in std::mem::take(&mut self.doomed) {
            let transfer = self.requests[id].transfer();
            if in_fragments.contains(&id) || transfer.is_being_copied() {
                self.doomed.push((id, generation));
                continue;
            }
            if let (Payload::Staged(room), Some(staging)) = (transfer.payload, &mut self.staging) {
                staging.outward.small.give_back(room);
            }
            self.retire_message(id);
            self.requests[id].holds = 1;
            self.let_go(id);
        }
        self.backlog.set_has_doomed(!self.doomed.is_empty());
    }
}
