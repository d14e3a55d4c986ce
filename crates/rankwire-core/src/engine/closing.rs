//! Ends a rank: in order, by saying goodbye, or at once after a fault.
//!
//! Only peers that have been in touch get a goodbye, so that closing opens no connection. A rank
//! that waits for any other *knocks*, which puts the two in touch. A closed rank goes on polling
//! until all are closed, and says goodbye to whoever gets in touch meanwhile.
//!
//! A receive that was freed stays posted until its message or its source's goodbye has come. That
//! source gets a goodbye even if it was never in touch, which tells it that it may go on sending.

use rustc_hash::FxHashSet;

use super::Engine;
use super::arrivals::Message;
use super::backlog::Backlog;
use super::outbox::Outgoing;
use crate::matcher::PostedReceives;
use crate::wire::flag;
use crate::{Envelope, Failure, Fault, Pattern, Request, RequestId, RequestKind};

impl<A: Copy> Engine<A> {
    /// Starts to finalize: unmatched receives fail unless they were freed, unreceived messages
    /// are turned away, and everything else goes on. Make progress until [`Self::is_closed`].
    pub fn close(&mut self, is_freed: impl Fn(RequestId) -> bool) {
        if self.obstacle(0).is_some() {
            return;
        }
        (self.is_closing, self.fast_path_limit) = (true, 0);
        let mut sources = FxHashSet::default();
        for id in self.requests_where(|request| request.unmatched().is_some()) {
            if is_freed(id) {
                sources.insert(self.requests[id].pattern.source);
            } else {
                self.unpost(id, Failure::Finalized);
            }
        }
        if sources.contains(&None) {
            let ranks = 0..self.endpoints.ranks() as u32;
            sources.extend(ranks.filter(|&peer| !self.endpoints.is_added(peer)).map(Some));
        }
        for peer in sources.into_iter().flatten() {
            self.say_goodbye_with(peer, flag::STILL_RECEIVES);
        }
        for (envelope, message) in self.arrivals.take_all() {
            self.turn_away(envelope, message);
        }
        for peer in self.endpoints.contacts().to_vec() {
            if self.endpoints.find(peer).is_some_and(|endpoint| endpoint.is_in_touch()) {
                self.say_goodbye(peer);
            }
        }
        self.give_up_on_any_source();
        self.flush();
    }

    /// Sees to it that this rank will hear when `peer` has finalized. The next flush sends it.
    pub fn knock(&mut self, peer: u32) {
        if self.obstacle(0).is_none() && !self.endpoints.get(peer).is_in_touch() {
            self.endpoints.get(peer).has_knocked = true;
            self.enqueue(peer, Outgoing::Knock);
        }
    }

    /// Knocks for a rank that waits for any source. One live peer is enough to keep it waiting, so
    /// it asks one of the ranks after its `own`, and one more for each that has finalized.
    pub fn knock_around(&mut self, own: u32) {
        let size = self.endpoints.ranks() as u32;
        let others = (own + 1..size).chain(0..own);
        let open = others.filter(|&peer| !self.endpoints.has_finalized(peer));
        for peer in open.take(self.finalized_peers + 1).collect::<Vec<_>>() {
            self.knock(peer);
        }
    }

    /// Whether this rank and all of its job that are in touch with it have finalized, and nothing
    /// of it is under way. It must still make progress until every rank has got this far.
    pub fn is_closed(&self) -> bool {
        self.is_closing && self.goodbyes_due == 0 && !self.needs_progress()
    }

    /// Whether a rank is known to have finalized.
    pub fn has_finalized(&self, peer: u32) -> bool {
        self.endpoints.has_finalized(peer)
    }

    /// How many ranks are known to have finalized.
    pub fn finalized_peers(&self) -> usize {
        self.finalized_peers
    }

    /// Lets go of transports and GPUs, once all ranks have closed. Anything still under way, and
    /// anything posted later, fails.
    pub fn shut_down(&mut self) {
        (self.is_closing, self.fast_path_limit) = (true, 0);
        self.stop(&Failure::Finalized);
    }

    /// The fault that stopped this engine.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// Why nothing can be posted any more, if this engine has stopped or is closing.
    pub fn stoppage(&self) -> Option<Failure> {
        self.obstacle(0)
    }

    /// Stops for good. Every request ends with the fault, once nothing touches its buffer.
    pub fn abandon(&mut self, fault: Fault) {
        self.note(fault);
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
        for id in self.requests_where(|it| it.kind() != RequestKind::Other && !it.has_ended()) {
            let request = &mut self.requests[id];
            request.is_registered = false;
            request.report.failure = Some(Box::new(failure.clone()));
            if request.is_posted { self.end_unmatched(id, failure.clone()) } else { self.end(id) }
        }
        (self.posted, self.backlog) = (PostedReceives::default(), Backlog::default());
        self.impatient.clear();
        self.doomed.clear();
        self.copies_in_flight = 0;
    }

    pub(super) fn requests_where(&self, is_wanted: impl Fn(&Request<A>) -> bool) -> Vec<RequestId> {
        self.requests.iter().filter(|(_, request)| is_wanted(request)).map(|(id, _)| id).collect()
    }

    pub(super) fn turn_away(&mut self, envelope: Envelope, message: Message) {
        self.stats.unreceived += 1;
        self.refuse(envelope, message, Failure::Finalized);
    }

    /// Throws a message away, and tells its sender why if that waits for an answer.
    pub(super) fn refuse(&mut self, envelope: Envelope, message: Message, why: Failure) {
        let id = self.receive_into_nowhere(envelope, message);
        self.requests[id].report.fail(why);
    }

    /// Says it once, and only if this rank is closing.
    pub(super) fn say_goodbye(&mut self, peer: u32) {
        self.say_goodbye_with(peer, 0);
    }

    fn say_goodbye_with(&mut self, peer: u32, flags: u8) {
        let (is_added, state) = (self.endpoints.is_added(peer), self.endpoints.get(peer));
        if self.is_closing && !std::mem::replace(&mut state.has_our_goodbye, true) {
            self.goodbyes_due += usize::from(!state.has_finalized && !is_added);
            self.enqueue(peer, Outgoing::Goodbye(flags));
        }
    }

    pub(super) fn peer_knocked(&mut self, peer: u32) {
        let endpoint = self.endpoints.get(peer);
        (endpoint.has_knocked, endpoint.has_been_heard) = (true, true);
        self.say_goodbye(peer);
    }

    pub(super) fn peer_finalized(&mut self, peer: u32, still_receives: bool) {
        self.endpoints.get(peer).still_receives = still_receives;
        self.say_goodbye(peer);
        self.count_finalized(peer);
        self.unpost_where(|pattern| pattern.source == Some(peer), &Failure::PeerFinalized);
    }

    pub(super) fn count_finalized(&mut self, peer: u32) {
        let (is_added, endpoint) = (self.endpoints.is_added(peer), self.endpoints.get(peer));
        if !std::mem::replace(&mut endpoint.has_finalized, true) {
            self.goodbyes_due -= usize::from(endpoint.has_our_goodbye && !is_added);
            self.finalized_peers += 1;
            self.give_up_on_any_source();
        }
    }

    /// Fails the freed receives from any source, once every rank of the job has said goodbye.
    fn give_up_on_any_source(&mut self) {
        if self.is_closing && self.goodbyes_due == 0 {
            self.unpost_where(|pattern| pattern.source.is_none(), &Failure::Finalized);
        }
    }

    /// Fails the unmatched receives whose patterns are chosen.
    pub(super) fn unpost_where(&mut self, is_chosen: impl Fn(Pattern) -> bool, failure: &Failure) {
        for id in self.requests_where(|request| request.unmatched().is_some_and(&is_chosen)) {
            self.unpost(id, failure.clone());
        }
    }
}
