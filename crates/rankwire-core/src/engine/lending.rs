//! The receiver's side of eager flow control: it returns credit, lends more, and asks for the
//! payloads of small messages that came without any, so that their sends can end.

use super::Engine;
use super::arrivals::Holder;
use super::outbox::Outgoing;
use crate::Offer;
use crate::credit::cost;
use crate::wire::{Cts, flag};

impl<A: Copy> Engine<A> {
    /// Gives credit back: with the next frame, or in one of its own once enough is owed.
    #[inline(always)]
    pub(super) fn return_credit(&mut self, peer: u32, credit: usize) {
        let Some(endpoint) = self.endpoints.find_mut(peer) else { return };
        endpoint.account.owed += credit;
        if endpoint.account.is_due() || self.budget.is_in_demand() {
            self.settle_account(peer);
        }
    }

    #[inline(never)]
    fn settle_account(&mut self, peer: u32) {
        let account = &mut self.endpoints.get(peer).account;
        if self.budget.is_in_demand() {
            self.budget.reclaim(account);
            self.backlog.set_may_lend(!self.arrivals.unpaid.is_empty());
        }
        if account.is_due() && account.owed > 0 {
            self.budget.top_up(account);
            self.send_credit(peer);
        }
    }

    /// Answers a sender that has run out of credit.
    pub(super) fn lend_credit(&mut self, peer: u32) {
        let account = &mut self.endpoints.get(peer).account;
        self.budget.lend(account);
        if account.owed > 0 {
            self.send_credit(peer);
        }
    }

    fn send_credit(&mut self, peer: u32) {
        // Whatever is in the outbox will carry it.
        if !self.is_closing && self.endpoints.get(peer).outbox.is_empty() {
            self.enqueue(peer, Outgoing::Credit);
        }
    }

    /// Notes an unmatched RTS that stands for a small message without credit, if this is one.
    pub(super) fn await_room(&mut self, key: u32) {
        let announcement = &self.arrivals.announcements[key as usize];
        if announcement.is(flag::UNPAID) && !announcement.is(flag::GATED) {
            self.arrivals.unpaid.push_back((announcement.peer, announcement.serial));
            self.backlog.set_may_lend(true);
        }
    }

    /// Asks for the payloads of such messages, oldest first, while the budget has room for them.
    pub(super) fn pay_for_unpaid(&mut self) {
        self.backlog.set_may_lend(false);
        while let Some(&(peer, serial)) = self.arrivals.unpaid.front() {
            if let Some(&key) = self.arrivals.by_serial.get(&(peer, serial))
                && let announcement = &mut self.arrivals.announcements[key as usize]
                && let Holder::Unmatched(_) = announcement.holder
                && !self.endpoints.get(peer).is_lost
            {
                let (len, send) = (announcement.len, announcement.send);
                if !self.budget.pay(&mut self.endpoints.get(peer).account, cost(len)) {
                    return;
                }
                announcement.flags = flag::PAID;
                let offer = Offer(std::mem::take(&mut announcement.terms.offer));
                if offer.0 != 0 {
                    self.transport_for(peer).decline(peer as usize, offer);
                }
                let cts = Cts { send, accepted: len as u64, ..Cts::default() };
                self.enqueue(peer, Outgoing::Cts(cts, 0));
                if len == 0 {
                    self.payload_arrived(key, Some(&[]));
                }
            }
            self.arrivals.unpaid.pop_front();
        }
    }
}
