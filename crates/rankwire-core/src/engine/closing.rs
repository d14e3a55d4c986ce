//! Ends a rank: in order, by saying goodbye, or at once after a fault.
//!
//! Only peers that have been in touch get a goodbye, so that closing opens no connection. A rank
//! that waits for any other *knocks*, which puts the two in touch. A closed rank goes on polling
//! until all are closed, and says goodbye to whoever gets in touch meanwhile.

use super::outbox::Outgoing;
use super::receiving::Stage;
use super::{Engine, Operation, Peer};
use crate::matcher::{PostedReceives, UnexpectedMessages};
use crate::{Failure, Fault};

impl Peer {
    fn is_in_touch(&self) -> bool {
        self.envelopes_sent > 0
            || self.envelopes_received > 0
            || !self.outbox.is_empty()
            || self.has_knocked
            || self.has_finalized
    }
}

impl<A: Copy> Engine<A> {
    /// Starts to finalize: unmatched receives fail, unreceived messages are turned away, and
    /// everything else goes on. Make progress until [`Self::is_closed`].
    pub fn close(&mut self) {
        if self.obstacle(0).is_some() {
            return;
        }
        self.is_closing = true;
        self.unpost_all(None, &Failure::Finalized);
        self.unexpected = UnexpectedMessages::default();
        let unreceived = self.messages.iter().filter(|(_, message)| message.receive.is_none());
        for id in unreceived.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            self.turn_away(id);
        }
        for peer in 0..self.peers.len() {
            if self.peers[peer].is_in_touch() {
                self.say_goodbye(peer as u32);
            }
        }
        self.flush();
    }

    /// Sees to it that this rank will hear when `peer` has finalized. The next flush sends it.
    pub fn knock(&mut self, peer: u32) {
        if self.obstacle(0).is_none() && !self.peers[peer as usize].is_in_touch() {
            self.peers[peer as usize].has_knocked = true;
            self.enqueue(peer, Outgoing::Knock);
        }
    }

    /// Knocks for a rank that waits for any source. One live peer is enough to keep it waiting, so
    /// it asks one of the ranks after its `own`, and one more for each that has finalized.
    pub fn knock_around(&mut self, own: u32) {
        let size = self.peers.len() as u32;
        let others = (own + 1..size).chain(0..own);
        let open = others.filter(|&peer| !self.peers[peer as usize].has_finalized);
        for peer in open.take(self.finalized_peers + 1).collect::<Vec<_>>() {
            self.knock(peer);
        }
    }

    /// Whether this rank and all that are in touch with it have finalized, and nothing of it is
    /// under way. It must still make progress until every rank has got this far.
    pub fn is_closed(&self) -> bool {
        self.is_closing && self.goodbyes_due == 0 && !self.needs_progress()
    }

    /// How many ranks are known to have finalized.
    pub fn finalized_peers(&self) -> usize {
        self.finalized_peers
    }

    /// Lets go of transports and GPUs, once all ranks have closed. Anything still under way, and
    /// anything posted later, fails.
    pub fn shut_down(&mut self) {
        self.is_closing = true;
        self.stop(&Failure::Finalized);
    }

    /// The fault that stopped this engine.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Stops for good. Every operation ends with the fault, once nothing touches its buffer.
    pub fn abandon(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.break_down_on_fault();
    }

    #[inline]
    pub(super) fn break_down_on_fault(&mut self) {
        if let Some(fault) = &self.fault
            && self.copier.is_some()
        {
            self.stop(&Failure::Fault(fault.clone()));
        }
    }

    #[cold]
    fn stop(&mut self, failure: &Failure) {
        self.transports = Box::default();
        self.staging = None;
        self.copier = None;
        let sends = self.sends.keys().map(|id| Operation::Send(id as u32));
        let receives = self.receives.ids().filter(|&id| !self.receives.has_ended(id));
        for operation in sends.chain(receives.map(Operation::Receive)).collect::<Vec<_>>() {
            if let Operation::Receive(id) = operation {
                self.expand(id);
                self.receives[id as usize].stage = Stage::Moving;
            }
            let transfer = self.transfer(operation);
            if transfer.holds > 0 {
                (transfer.holds, transfer.registration) = (1, None);
                transfer.report.failure = Some(Box::new(failure.clone()));
                self.let_go(operation);
            }
        }
        self.posted = PostedReceives::default();
        self.backlogged_peers.clear();
        self.deliverable.clear();
        self.to_pack.clear();
        self.to_unpack.clear();
        self.to_stage.clear();
        self.to_post_direct.clear();
        self.to_post_staged.clear();
        self.to_release.clear();
        self.impatient.clear();
        self.copies_in_flight = 0;
    }

    pub(super) fn turn_away(&mut self, message: u32) {
        self.stats.unreceived += 1;
        let id = self.receive_into_nowhere(message);
        self.receives[id as usize].transfer.report.fail(Failure::Finalized);
    }

    /// Says it once, and only if this rank is closing.
    pub(super) fn say_goodbye(&mut self, peer: u32) {
        let state = &mut self.peers[peer as usize];
        if self.is_closing && !std::mem::replace(&mut state.has_our_goodbye, true) {
            self.goodbyes_due += usize::from(!state.has_finalized);
            self.enqueue(peer, Outgoing::Goodbye);
        }
    }

    pub(super) fn peer_knocked(&mut self, peer: u32) {
        self.peers[peer as usize].has_knocked = true;
        self.say_goodbye(peer);
    }

    pub(super) fn peer_finalized(&mut self, peer: u32) {
        self.say_goodbye(peer);
        self.goodbyes_due -= usize::from(self.peers[peer as usize].has_our_goodbye);
        self.peers[peer as usize].has_finalized = true;
        self.finalized_peers += 1;
        self.unpost_all(Some(peer), &Failure::PeerFinalized);
    }

    /// Fails the unmatched receives that name `source`, or all of them.
    fn unpost_all(&mut self, source: Option<u32>, failure: &Failure) {
        let doomed = self.receives.ids().filter(|&id| {
            self.receives.unmatched(id).is_some_and(|it| source.is_none() || it.source == source)
        });
        for id in doomed.collect::<Vec<_>>() {
            self.unpost(id, failure.clone());
        }
    }
}
