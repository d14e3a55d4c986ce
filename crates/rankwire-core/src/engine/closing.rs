//! Ends a rank: in order, by saying goodbye to every peer, or at once after a fault.

use super::outbox::Outgoing;
use super::receiving::Stage;
use super::{Engine, Operation};
use crate::matcher::{PostedReceives, UnexpectedMessages};
use crate::{Failure, Fault};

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
            self.enqueue(peer as u32, Outgoing::Goodbye);
        }
        self.flush();
    }

    /// Whether every rank has finalized and nothing of this one is under way.
    pub fn is_closed(&self) -> bool {
        self.finalized_peers == self.peers.len() && !self.needs_progress()
    }

    /// How many ranks have finalized.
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
        self.transports.clear();
        self.staging = None;
        self.copier = None;
        let sends = self.sends.iter().map(|(id, _)| Operation::Send(id as u32));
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

    pub(super) fn peer_finalized(&mut self, peer: u32) {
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
