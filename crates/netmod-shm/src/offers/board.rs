//! Hands out a rank's slots, and finds those that peers have answered.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rankwire_core::{Offer, Token};

use super::slot::{SLOTS, Slot, Table};
use crate::Span;
use crate::node::Node;
use crate::region::{View, prefetch_for_write};

/// An offer that waits for its answer.
pub struct Unanswered {
    pub peer: usize,
    pub span: Span,
    pub token: Token,
    pub offer: Offer,
}

/// An offer's slot and generation.
pub fn split(offer: Offer) -> (usize, u64) {
    (offer.0 as usize % SLOTS, offer.0 / SLOTS as u64)
}

pub struct Board {
    me: usize,
    tables: Vec<View<Table>>,
    /// By slot, as far as slots have been used.
    unanswered: Vec<Option<Unanswered>>,
    unanswered_count: usize,
    /// Slots that never had a receiver.
    free: Vec<usize>,
    /// Slots that are free once their receiver has read the verdict, oldest first.
    ended: VecDeque<usize>,
    generation: u64,
}

impl Board {
    pub fn new(node: &Node) -> Self {
        let table = |member| node.segment.view(node.layout.offers(member).start);
        Self {
            me: node.me,
            tables: (0..node.members.len()).map(table).collect(),
            unanswered: Vec::new(),
            unanswered_count: 0,
            free: Vec::new(),
            ended: VecDeque::new(),
            generation: 0,
        }
    }

    #[inline]
    pub fn slot(&self, owner: usize, index: usize) -> &Slot {
        &self.tables[owner].slots[index]
    }

    /// A slot for [`Self::post`], unless all are in use.
    #[inline]
    pub fn vacant(&mut self) -> Option<usize> {
        let slots = &self.tables[self.me].slots;
        let is_vacated = |&index: &usize| slots[index].work().is_vacated();
        if let Some(index) = self.free.pop() {
            Some(index)
        } else if self.ended.front().is_some_and(is_vacated) {
            if let Some(&next) = self.ended.get(1) {
                prefetch_for_write(&slots[next]);
            }
            self.ended.pop_front()
        } else if self.unanswered.len() < SLOTS {
            self.unanswered.push(None);
            Some(self.unanswered.len() - 1)
        } else {
            self.ended.remove(self.ended.iter().position(is_vacated)?)
        }
    }

    pub fn post(&mut self, index: usize, peer: usize, span: Span, token: Token) -> Offer {
        self.generation += 1;
        let offer = Offer(self.generation * SLOTS as u64 + index as u64);
        self.slot(self.me, index).open(self.generation);
        self.unanswered[index] = Some(Unanswered { peer, span, token, offer });
        self.unanswered_count += 1;
        offer
    }

    pub fn withdraw(&mut self, offer: Offer) -> bool {
        let (index, generation) = split(offer);
        let is_withdrawn = self.slot(self.me, index).take(generation);
        if is_withdrawn {
            self.unanswered[index] = None;
            self.unanswered_count -= 1;
            self.free.push(index);
        }
        is_withdrawn
    }

    /// Gives back a slot whose verdict its owner has read.
    pub fn retire(&mut self, index: usize) {
        self.ended.push_back(index);
    }

    /// Fetches together the cache lines that an answer writes one after another.
    #[inline]
    pub fn ready_answer(&self, owner: usize, index: usize) {
        self.slot(owner, index).ready_receiver_side();
        prefetch_for_write(&self.tables[owner].answered.0[index / 64]);
    }

    /// Fetches the slots that a burst of offers is likely to use next.
    #[inline]
    pub fn ready_following(&self, owner: usize, index: usize) {
        for ahead in 1..=2 {
            prefetch_for_write(self.slot(owner, (index + ahead) % SLOTS));
        }
    }

    pub fn mark_answered(&self, owner: usize, index: usize) {
        self.mark_all_answered(owner, [index]);
    }

    /// The slots lie in one run of 64.
    #[inline]
    pub fn mark_all_answered(&self, owner: usize, slots: impl IntoIterator<Item = usize>) {
        let add = |(_, bits), index: usize| (index / 64, bits | 1 << (index % 64));
        let (word, bits) = slots.into_iter().fold((0, 0_u64), add);
        self.tables[owner].answered.0[word].fetch_or(bits, SeqCst);
    }

    /// The offers that wait for an answer.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.unanswered_count
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.unanswered_count != 0
    }

    pub fn has_answers(&self) -> bool {
        self.tables[self.me].answered.0.iter().any(|word| word.load(SeqCst) != 0)
    }

    /// `each` says whether the offer has ended, which retires its slot.
    pub fn take_answers(&mut self, mut each: impl FnMut(usize, &Slot, Unanswered) -> bool) {
        let table = &self.tables[self.me];
        let words = &table.answered.0[..self.unanswered.len().div_ceil(64)];
        for (number, word) in words.iter().enumerate() {
            let seen = word.load(Relaxed);
            if seen == 0 {
                continue;
            }
            // The first slot comes while the swap waits for its own line.
            let first = &table.slots[number * 64 + seen.trailing_zeros() as usize];
            prefetch_for_write(first);
            first.ready_receiver_side();
            let rest = |bits: &u64| Some(bits & (bits - 1)).filter(|&rest| rest != 0);
            let all = Some(word.swap(0, SeqCst)).filter(|&bits| bits != 0);
            let indices = std::iter::successors(all, rest)
                .map(|bits| number * 64 + bits.trailing_zeros() as usize);
            // The misses overlap, and the lines are ours by the time that the slots are reused.
            indices.clone().for_each(|index| prefetch_for_write(&table.slots[index]));
            for index in indices {
                let offer = self.unanswered[index].take().expect("an offer is answered once");
                self.unanswered_count -= 1;
                if each(index, &table.slots[index], offer) {
                    self.ended.push_back(index);
                }
            }
        }
    }

    /// Withdraws what can be, and returns the slot and peer of the rest.
    pub fn withdraw_all(&mut self) -> Vec<(usize, usize)> {
        let all: Vec<_> = self.unanswered.iter().flatten().map(|it| (it.offer, it.peer)).collect();
        let answered = all.into_iter().filter(|&(offer, _)| !self.withdraw(offer));
        answered.map(|(offer, peer)| (split(offer).0, peer)).collect()
    }
}
