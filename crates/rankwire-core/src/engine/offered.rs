//! The short way of a GPU message whose offer simply succeeds.
//!
//! Its receive has no full record, and its message none at all. Whatever else happens to it, it is
//! first [expanded](Engine::expand) into the state that the long way would have reached.

use super::briefs::Brief;
use super::delivery::{Announcement, Body, Message};
use super::outbox::Outgoing;
use super::receiving::Stage;
use super::sending::{Send, Started};
use super::{Audience, Engine, Job, Landed, Operation, Transfer, credit_for};
use crate::wire::Terms;
use crate::{Envelope, Offer, Path, Pattern, Plan, Reason, Report, Route, Span, plan};

/// Marks a receive among the messages in `deliverable`.
pub(super) const BRIEF: u32 = 1 << 31;

/// The message of a [`Brief::Offered`] receive.
#[derive(Clone, Copy)]
pub(super) struct Offered {
    envelope: Envelope,
    len: usize,
    /// Its offer is 0 once that has been answered.
    announcement: Announcement,
    is_accepted: bool,
}

impl<A: Copy> Engine<A> {
    /// Offers and announces contiguous GPU memory, if nothing stands in the way.
    #[inline]
    pub(super) fn send_from_gpu(
        &mut self,
        envelope: Envelope,
        span: Span<A>,
        batchable: bool,
    ) -> Option<Started> {
        let (rank, len, is_open) = (envelope.peer, span.len(), self.is_open(self.sends.count()));
        let peer = &mut self.peers[rank as usize];
        let limits = &self.links[peer.link].limits;
        let (plan, follows) =
            (plan(len, true, limits, self.config.hmem_allowed), len <= limits.eager);
        let credit = peer.credit.checked_sub(if follows { credit_for(len) } else { 0 })?;
        if !is_open || plan.offer.is_none() || !peer.outbox.is_empty() || peer.has_finalized {
            return None;
        }
        peer.credit = credit;
        let chunk = if follows { limits.bulk } else { limits.staged_piece(self.config.chunk) };
        let id = self.sends.next_key() as u32;
        let transfer = |path| Transfer::new(span.into(), Report::new(envelope, len, path), false);
        let offer =
            match self.transports[peer.link].offer(rank as usize, span, Job::Offer(id).token()) {
                Ok(offer) => offer,
                Err(reason) => {
                    let path = Path { reason: self.stats.refused(reason), ..plan.path };
                    let plan = Plan { offer: None, path };
                    return Some(self.queue_send(transfer(path), plan, follows, batchable));
                }
            };
        let terms = Terms { chunk: chunk as u64, offer: offer.0 };
        // The offer's token is the second hold.
        self.sends.insert_with(|| {
            Send::new(Transfer { holds: 2, ..transfer(plan.path) }, follows, terms)
        });
        self.unfinished += 1;
        if follows {
            self.impatient.push_back((id, offer, self.ticks));
        }
        if !self.try_frame(rank, Outgoing::Announce(id)) {
            self.enqueue(rank, Outgoing::Announce(id));
        }
        self.after_post(rank, batchable);
        let operation = Operation::Send(id);
        Some(self.take_report(operation).map_or(Started::Pending(operation), Started::Ended))
    }

    /// Posts a receive into GPU memory if it must simply wait. Otherwise the caller posts it with
    /// [`Self::receive`].
    #[inline]
    pub fn receive_on_gpu(&mut self, pattern: Pattern, span: &Span<A>) -> Option<Operation> {
        let must_wait = span.is_device()
            && self.is_open(self.receives.len())
            && (self.messages.is_empty() || self.unexpected.find(pattern).is_none());
        if !must_wait {
            return None;
        }
        self.post_brief(pattern, || Brief::PostedOnGpu(pattern, *span))
    }

    /// Queues the acceptance of an announcement that has matched a receive, if it can go this way.
    #[inline]
    pub(super) fn match_briefly(
        &mut self,
        id: u32,
        envelope: Envelope,
        len: usize,
        announcement: Announcement,
    ) -> bool {
        let brief = &mut self.receives.briefs[id as usize];
        let &mut Brief::PostedOnGpu(_, span) = brief else { return false };
        let is_offered = announcement.terms.offer != 0 && !announcement.gated;
        if !is_offered || !(1..=span.len()).contains(&len) {
            return false;
        }
        *brief = Brief::Offered(span);
        let offered = Offered { envelope, len, announcement, is_accepted: false };
        if self.offered.len() <= id as usize {
            self.offered.resize(id as usize + 1, offered);
        }
        self.offered[id as usize] = offered;
        self.deliverable.push_back(id | BRIEF);
        true
    }

    #[inline]
    pub(super) fn accept_briefly(&mut self, id: u32) {
        let Brief::Offered(span) = &self.receives.briefs[id as usize] else { return };
        let offered = &mut self.offered[id as usize];
        let offer = Offer(std::mem::take(&mut offered.announcement.terms.offer));
        let (peer, into) = (offered.envelope.peer as usize, span.part(0, offered.len));
        let transport = &mut self.transports[self.peers[peer].link];
        match transport.accept(peer, offer, into, Job::AcceptBriefly(id).token()) {
            Ok(()) => offered.is_accepted = true,
            Err(reason) => {
                self.expand(id);
                self.receives[id as usize].transfer.report.path.reason = self.stats.refused(reason);
            }
        }
    }

    #[inline]
    pub(super) fn brief_acceptance_ended(&mut self, id: u32, verdict: Result<Route, Reason>) {
        let brief = &mut self.receives.briefs[id as usize];
        let (Brief::Offered(_), Ok(route)) = (&brief, verdict) else {
            self.expand(id);
            let Stage::Matched(message) = self.receives[id as usize].stage else {
                unreachable!("an accepted message stays until its verdict");
            };
            return self.acceptance_ended(message, verdict);
        };
        let Offered { envelope, len, announcement, .. } = self.offered[id as usize];
        *brief = Brief::Landed(Landed { envelope, len, route });
        self.unfinished -= 1;
        self.stats.received.count_small(route, len);
        if announcement.follows {
            self.owe_credit(envelope.peer, credit_for(len));
        }
    }

    /// Gives its message to a receive that was [`Brief::Offered`] and has just got its record.
    pub(super) fn restore_message(&mut self, id: u32) {
        let Offered { envelope, len, announcement, is_accepted } = self.offered[id as usize];
        let message = Message::new(envelope, len, Body::Announced(announcement));
        let message = self.messages.insert(Message { is_accepted, ..message }) as u32;
        if announcement.follows {
            self.awaited.insert((envelope.peer, announcement.serial), message);
        }
        self.pair(id, message);
    }

    /// The message that a payload belongs to, which may first have to be restored.
    pub(super) fn take_awaited(&mut self, key: (u32, u64)) -> Option<u32> {
        if !self.awaited.contains_key(&key) {
            let unanswered = self.deliverable.iter().filter(|&&id| id & BRIEF != 0);
            self.expand_offered(unanswered.map(|id| id & !BRIEF).collect());
        }
        // The sender can hear of a failed copy before this end does.
        if !self.awaited.contains_key(&key) {
            self.expand_offered(self.receives.ids().collect());
        }
        self.awaited.remove(&key)
    }

    fn expand_offered(&mut self, receives: Vec<u32>) {
        for id in receives {
            if matches!(self.receives.briefs[id as usize], Brief::Offered(_)) {
                self.expand(id);
            }
        }
    }

    /// [`Self::take_report`], cheaper, for an operation that an offer has simply moved.
    #[inline]
    pub fn take_offered(&mut self, operation: Operation) -> Option<Landed> {
        let Operation::Send(id) = operation else { return self.take_landed(operation) };
        let Transfer { report, holds: 0, audience: Audience::Poller, .. } =
            &self.sends[id as usize].transfer
        else {
            return None;
        };
        let landed =
            Landed { envelope: report.envelope, len: report.len, route: report.path.route };
        let is_plain = report.failure.is_none() && landed.route == Route::Ipc;
        is_plain.then(|| self.sends.remove(id as usize)).map(|_| landed)
    }
}
