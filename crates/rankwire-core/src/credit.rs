//! Flow control of eager messages: a receiver lends room to its senders out of one budget.
//!
//! A sender's *window* is all the room that it has been given: its unspent credit, its messages on
//! their way or waiting for a receive, and the credit that the receiver has yet to return. Every
//! sender starts with a small share. One that runs out asks for a loan, and loans are taken back as
//! messages are received, once the budget is in demand.

use crate::spares::room_for;

/// The longest payload that is kept in a message's own record.
pub(crate) const INLINE_PAYLOAD: usize = 22;

/// The bytes of a waiting message's record and envelope, and of its links in all the matcher's indexes.
const RECORD: usize = 80;

/// What the allocator adds to a payload that is kept apart.
const ALLOCATION: usize = 16;

/// The bounds of one loan. Unspent credit cannot be taken back, so loans stay small.
const LEAST_LOAN: usize = 4 << 10;
const GREATEST_LOAN: usize = 256 << 10;

/// A window that returns its credit seldom enough not to slow small messages.
const AMPLE_WINDOW: usize = 64 << 10;

/// The memory that a message of `len` bytes takes while it waits for a receive.
#[inline(always)]
pub(crate) fn cost(len: usize) -> usize {
    if len <= INLINE_PAYLOAD { RECORD } else { RECORD + ALLOCATION + room_for(len) }
}

/// A receiver's account of one sender.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub window: usize,
    /// Credit that has yet to be sent.
    pub owed: usize,
}

impl Account {
    /// Whether so much is owed that it is worth a packet of its own.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.owed >= self.window / 4
    }
}

/// The room that a receiver has not yet shared out.
pub(crate) struct Budget {
    share: usize,
    free: usize,
    /// While more than this is free, senders keep their loans.
    plenty: usize,
}

impl Budget {
    /// An eighth of `room` makes up the shares of the `senders`.
    pub fn new(room: usize, senders: usize) -> Self {
        let share = room / 8 / senders.max(1);
        let free = room - share * senders;
        Self { share, free, plenty: free - room / 32 }
    }

    /// The credit that each sender starts with.
    pub fn share(&self) -> usize {
        self.share
    }

    /// Doubles the window of a sender that has run out, but leaves most of the room to others.
    pub fn lend(&mut self, account: &mut Account) {
        let loan = account.window.clamp(LEAST_LOAN, GREATEST_LOAN).min(self.free / 16);
        self.free -= loan;
        (account.window, account.owed) = (account.window + loan, account.owed + loan);
    }

    /// Pays for a message that came without credit, if there is room.
    pub fn pay(&mut self, account: &mut Account, cost: usize) -> bool {
        let Some(rest) = self.free.checked_sub(cost) else { return false };
        (self.free, account.window) = (rest, account.window + cost);
        true
    }

    /// Whether loans are being taken back.
    #[inline(always)]
    pub fn is_in_demand(&self) -> bool {
        self.free < self.plenty
    }

    /// Takes back what it can of a sender's loans, from the credit that the sender is owed.
    pub fn reclaim(&mut self, account: &mut Account) {
        let repaid = account.owed.min(account.window.saturating_sub(self.share));
        self.free += repaid;
        (account.window, account.owed) = (account.window - repaid, account.owed - repaid);
    }

    /// Widens a narrow window while there is plenty, so that credit seldom needs its own packet.
    pub fn top_up(&mut self, account: &mut Account) {
        if account.window < AMPLE_WINDOW && self.free >= self.plenty + AMPLE_WINDOW {
            self.lend(account);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sender_can_borrow_room_for_a_million_small_messages_in_a_job_of_any_size() {
        for senders in [1, 2, 64, 4096, 1 << 20] {
            let mut budget = Budget::new(96 << 20, senders);
            let mut account = Account { window: budget.share(), owed: 0 };
            (0..1000).for_each(|_| budget.lend(&mut account));
            assert!(account.window >= 1_000_000 * cost(8), "{senders} senders");
            assert!(account.window + (senders - 1) * budget.share() <= 96 << 20);
            budget.reclaim(&mut account);
            assert_eq!(account.window, budget.share());
        }
    }
}
