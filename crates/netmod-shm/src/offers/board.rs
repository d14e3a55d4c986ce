//! Hands out a rank's slots, and finds those that peers have answered.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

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
    /// The slots of those, oldest first.
    waiting: Vec<usize>,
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
            waiting: Vec::new(),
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
        self.waiting.push(index);
        offer
    }

    pub fn withdraw(&mut self, offer: Offer) -> bool {
        let (index, generation) = split(offer);
        let is_withdrawn = self.slot(self.me, index).take(generation);
        if is_withdrawn {
            self.unanswered[index] = None;
            self.waiting.retain(|&other| other != index);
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
        prefetch_for_write(&self.tables[owner].answered.0[index]);
    }

    /// Fetches the slots that a burst of offers is likely to use next.
    #[inline]
    pub fn ready_following(&self, owner: usize, index: usize) {
        for ahead in 1..=2 {
            prefetch_for_write(self.slot(owner, (index + ahead) % SLOTS));
        }
    }

    #[inline]
    pub fn mark_answered(&self, owner: usize, index: usize) {
        self.tables[owner].answered.0[index].store(1, Release);
    }

    /// The offers that wait for an answer.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_answers(&self) -> bool {
        self.waiting.iter().any(|&index| self.tables[self.me].answered.0[index].load(Acquire) != 0)
    }

    /// `each` says whether the offer has ended, which retires its slot.
    pub fn take_answers(&mut self, mut each: impl FnMut(usize, &Slot, Unanswered) -> bool) {
        let table = &self.tables[self.me];
        let is_answered = |index: usize| table.answered.0[index].load(Acquire) != 0;
        let mut has_any = false;
        // The misses overlap, and the lines are ours by the time that the slots are reused.
        for &index in self.waiting.iter().filter(|&&index| is_answered(index)) {
            prefetch_for_write(&table.slots[index]);
            has_any = true;
        }
        if !has_any {
            return;
        }
        for index in self.waiting.extract_if(.., |&mut index| is_answered(index)) {
            table.answered.0[index].store(0, Relaxed);
            let offer = self.unanswered[index].take().expect("an offer is answered once");
            if each(index, &table.slots[index], offer) {
                self.ended.push_back(index);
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
