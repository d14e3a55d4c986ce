//! Fails the endpoint of a peer that has died, and leaves the others working.

use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use super::agreement::Agreement;
use super::notices::Notices;
use super::revocation::Revocation;
use super::transfer::Payload;
use super::{Endpoint, Engine};
use crate::wire::Cts;
use crate::{Failure, Fault, Pattern, Request, RequestId, RequestKind};

/// The peers that are a communicator's members, in an order that all of them share.
pub trait Roster: Send + Sync {
    /// How many there are.
    fn size(&self) -> u32;
    /// The member at a position.
    fn peer(&self, position: u32) -> u32;
    /// The position of a peer, if it is a member.
    fn position(&self, peer: u32) -> Option<u32>;
}

/// A communicator's members, and this rank's position among them.
#[derive(Clone)]
pub(super) struct Seat {
    pub roster: Arc<dyn Roster>,
    pub own: u32,
}

struct Enrolled {
    roster: Weak<dyn Roster>,
    own: u32,
    /// So many of its failed members no longer fail a receive from any source.
    acknowledged: usize,
    /// The communicator with which it is revoked.
    parent: Option<u32>,
}

/// What a rank needs to go on after others have died. A communicator is named by its even id.
#[derive(Default)]
pub(super) struct Recovery {
    /// The peers that are lost, or that an agreement has found failed, as they became known.
    pub failed: Vec<u32>,
    communicators: FxHashMap<u32, Enrolled>,
    /// How many were left when the freed ones were last dropped.
    survivors: usize,
    pub revoked: FxHashMap<u32, Revocation>,
    pub agreements: FxHashMap<u32, Agreement>,
    pub notices: Notices,
    /// The lost peers that their transports may not know of in every part.
    untold: Vec<u32>,
    /// The requests whose own lanes are retired, each with the number that it uses instead.
    spare_lanes: FxHashMap<RequestId, u32>,
    spares_taken: u32,
}

impl Recovery {
    /// The number from which a receive's lanes are made.
    pub fn lanes_of(&self, id: RequestId) -> u32 {
        self.spare_lanes.get(&id).copied().unwrap_or(id.0)
    }

    /// A dead peer's fragment may arrive long after its receive has failed, and must then find no
    /// other receive on its lane. The spare numbers lie above those of requests.
    fn retire_lanes(&mut self, id: RequestId) {
        self.spares_taken += 1;
        self.spare_lanes.insert(id, Cts::RECEIVES - self.spares_taken);
    }

    pub fn seat(&self, communicator: u32) -> Option<Seat> {
        let enrolled = self.communicators.get(&communicator)?;
        Some(Seat { roster: enrolled.roster.upgrade()?, own: enrolled.own })
    }

    /// Any peer may be a member of a communicator that is not enrolled.
    fn failed_in(&self, communicator: u32) -> impl Iterator<Item = u32> {
        let seat = self.seat(communicator & !1);
        let is_member =
            move |&peer: &u32| seat.as_ref().is_none_or(|it| it.roster.position(peer).is_some());
        self.failed.iter().copied().filter(is_member)
    }

    /// Whether a peer is a member of any communicator that is still kept.
    pub fn has_member(&self, peer: u32) -> bool {
        let mut rosters = self.communicators.values().filter_map(|it| it.roster.upgrade());
        rosters.any(|roster| roster.position(peer).is_some())
    }

    pub fn withdraw(&mut self, communicator: u32) {
        self.communicators.remove(&communicator);
    }

    /// The communicators in use that are revoked with this one.
    pub fn dependants(&self, communicator: u32) -> Vec<u32> {
        let depends =
            |it: &Enrolled| it.parent == Some(communicator) && it.roster.strong_count() > 0;
        self.communicators.iter().filter(|(_, it)| depends(it)).map(|(&id, _)| id).collect()
    }

    pub fn acknowledged(&self, communicator: u32) -> usize {
        self.communicators.get(&communicator).map_or(0, |it| it.acknowledged)
    }
}

fn loss_of(peer: u32) -> Failure {
    Failure::Fault(Fault::PeerLost(peer as usize))
}

impl<A: Copy> Engine<A> {
    /// Tells the engine a communicator's members, for as long as the roster is kept. Messages carry
    /// its even id or the next, and `own` is this rank's position.
    pub fn enrol(&mut self, communicator: u32, roster: Weak<dyn Roster>, own: u32) {
        let Recovery { communicators, survivors, revoked, .. } = &mut *self.recovery;
        if communicators.len() > 2 * *survivors + 8 {
            communicators.retain(|_, enrolled| enrolled.roster.strong_count() > 0);
            *survivors = communicators.len();
        }
        communicators.insert(communicator, Enrolled { roster, own, acknowledged: 0, parent: None });
        if revoked.contains_key(&communicator) {
            self.revoke(communicator);
        }
    }

    /// Has an enrolled communicator revoked whenever another is, as a window's is with its parent.
    pub fn revoke_along_with(&mut self, communicator: u32, parent: u32) {
        if let Some(enrolled) = self.recovery.communicators.get_mut(&communicator) {
            enrolled.parent = Some(parent);
        }
        if self.is_revoked(parent) {
            self.revoke(communicator);
        }
    }

    /// The first rank of this job that has died.
    pub fn lost_peer(&self) -> Option<u32> {
        self.recovery.failed.iter().copied().find(|&peer| !self.endpoints.is_added(peer))
    }

    /// Hears from the launcher that a peer has died. A poll then fails what depends on it.
    pub fn hear_of_death(&mut self, peer: u32) {
        self.transport(peer).into_iter().for_each(|it| it.give_up_on(peer as usize));
    }

    /// A communicator's members that are known to have failed, in the order in which that became known.
    pub fn failed_members(&self, communicator: u32) -> Vec<u32> {
        self.recovery.failed_in(communicator).collect()
    }

    /// Lets receives from any source wait again despite the first `count` of those. Gives how many
    /// are acknowledged now.
    pub fn acknowledge(&mut self, communicator: u32, count: usize) -> usize {
        let count = self.recovery.failed_in(communicator).take(count).count();
        let Some(enrolled) = self.recovery.communicators.get_mut(&communicator) else { return 0 };
        enrolled.acknowledged = enrolled.acknowledged.max(count);
        enrolled.acknowledged
    }

    /// Whether any peer has failed or any communicator is revoked.
    #[inline(always)]
    pub fn has_trouble(&self) -> bool {
        self.has_trouble
    }

    /// Why work that needs all of a communicator's ranks cannot end well, if that is so.
    pub fn trouble_in(&self, communicator: u32) -> Option<Failure> {
        let among_peers = || {
            let failed = || self.recovery.failed_in(communicator).next().map(loss_of);
            self.is_revoked(communicator).then_some(Failure::Revoked).or_else(failed)
        };
        self.obstacle(0).or_else(|| self.has_trouble.then(among_peers)?)
    }

    /// Why nothing more will come from a peer, if that is so.
    #[inline]
    pub(super) fn silence_of(&self, peer: u32) -> Option<Failure> {
        let endpoint = self.endpoints.find(peer).filter(|endpoint| endpoint.has_finalized)?;
        Some(if endpoint.is_lost && !endpoint.has_left {
            loss_of(peer)
        } else {
            Failure::PeerFinalized
        })
    }

    /// Why a peer will receive nothing more, if that is known.
    #[inline]
    pub(super) fn refusal_by(&self, peer: u32) -> Option<Failure> {
        let may_receive = |it: &Endpoint| it.still_receives && !it.is_lost;
        self.silence_of(peer).filter(|_| !self.endpoints.find(peer).is_some_and(may_receive))
    }

    /// Why a pattern should not be waited for. Any source may have been a member that has failed.
    #[inline]
    pub(super) fn silence_for(
        &self,
        Pattern { communicator, source, .. }: Pattern,
    ) -> Option<Failure> {
        match source {
            _ if self.is_revoked(communicator) => Some(Failure::Revoked),
            Some(peer) => self.silence_of(peer),
            None if self.has_trouble => {
                let acknowledged = self.recovery.acknowledged(communicator);
                self.recovery.failed_in(communicator).nth(acknowledged).map(loss_of)
            }
            None => None,
        }
    }

    /// Why a receive that has not matched must fail, if it must.
    #[inline]
    pub(super) fn reason_to_fail(&self, id: RequestId) -> Option<Failure> {
        let request = &self.requests[id];
        let is_final = |it: &Failure| *it == Failure::Revoked || !request.outlasts_failures;
        self.silence_for(request.pattern).filter(is_final)
    }

    /// Whether a request is a receive that stays posted though a rank that it may wait for has died.
    /// That lasts until it matches or the death is [acknowledged](Self::acknowledge).
    #[inline(always)]
    pub fn is_interrupted(&self, id: RequestId) -> bool {
        #[cold]
        fn look<A: Copy>(engine: &Engine<A>, id: RequestId) -> bool {
            engine.requests[id].unmatched().is_some_and(|it| engine.silence_for(it).is_some())
        }
        self.has_trouble && look(self, id)
    }

    /// Cancels a receive that has not matched, or asks for that of a send.
    pub fn cancel_any(&mut self, id: RequestId) {
        if !self.cancel(id) {
            self.cancel_send(id);
        }
    }

    /// Lists a peer as failed, and fails the receives that may have waited for it.
    pub(super) fn note_failed(&mut self, peer: u32) {
        if !self.recovery.failed.contains(&peer) {
            self.recovery.failed.push(peer);
        }
        self.note_trouble();
    }

    /// Fails the receives that should wait no longer, and has the layer above look at its work.
    pub(super) fn note_trouble(&mut self) {
        // The fast paths look at neither communicators nor failures.
        (self.has_trouble, self.fast_path_limit) = (true, 0);
        // A wait looks again only if this changes, and its receive may now be interrupted.
        self.endings = self.endings.wrapping_add(1);
        for id in self.requests_where(|it| it.is_posted || it.kind() == RequestKind::Other) {
            if !self.requests[id].is_posted {
                self.resume(id);
            } else if let Some(failure) = self.reason_to_fail(id) {
                self.unpost(id, failure);
            }
        }
    }

    /// Fails what depends on a peer. Messages of its that have come whole can still be received.
    #[cold]
    pub(super) fn lose_peer(&mut self, peer: u32) {
        if std::mem::replace(&mut self.endpoints.get(peer).is_lost, true) {
            return;
        }
        let has_left = self.see_off(peer);
        let failure = if has_left { Failure::PeerFinalized } else { loss_of(peer) };
        self.count_finalized(peer);
        if !has_left {
            self.note_failed(peer);
        }
        self.recovery.untold.push(peer);
        self.recovery.notices.forget(peer);
        for communicator in self.recovery.revoked.keys().copied().collect::<Vec<_>>() {
            self.pass_on_revocation(communicator);
        }
        for communicator in self.recovery.agreements.keys().copied().collect::<Vec<_>>() {
            self.advance_agreement(communicator);
        }
        let depends_on_it = |request: &Request<A>| {
            let is_under_way = !request.has_ended() && !request.is_posted && request.peer() == peer;
            match request.kind() {
                RequestKind::Other => false,
                RequestKind::Send => is_under_way,
                RequestKind::Receive if !is_under_way => false,
                // Its fragments have come, though a GPU may still be copying them.
                RequestKind::Receive if has_left && request.transfer().has_posted_all() => false,
                RequestKind::Receive => !request.transfer().has_whole_message(),
            }
        };
        for id in self.requests_where(depends_on_it) {
            let request = &mut self.requests[id];
            request.report.fail(failure.clone());
            if request.kind() == RequestKind::Receive && request.transfer().cts.posted > 0 {
                self.recovery.retire_lanes(id);
            }
            self.doomed.push((id, self.requests[id].generation()));
        }
        self.backlog.set_has_doomed(true);
    }

    /// Drops the queued steps of the requests with lost peers, and ends those that nothing touches.
    #[cold]
    pub(super) fn wind_down(&mut self) {
        while let Some(peer) = self.recovery.untold.pop() {
            self.hear_of_death(peer);
        }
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
