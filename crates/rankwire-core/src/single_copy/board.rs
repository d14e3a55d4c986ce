//! Hands out a rank's slots, and finds those that peers have answered.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::slot::{MOST_SLOTS, Slot};
use super::{Node, Table};
use crate::{Offer, Span, Token};

/// An offer that waits for its answer.
pub struct Unanswered<A> {
    pub peer: usize,
    pub span: Span<A>,
    pub token: Token,
    pub offer: Offer,
}

/// An offer's slot and generation.
pub fn split(offer: Offer) -> (usize, u64) {
    (offer.0 as usize % MOST_SLOTS, offer.0 / MOST_SLOTS as u64)
}

pub struct Board<A, T> {
    me: usize,
    tables: Vec<T>,
    /// By slot, as far as slots have been used.
    unanswered: Vec<Option<Unanswered<A>>>,
    /// The slots of those, oldest first.
    waiting: Vec<usize>,
    /// Slots that never had a receiver.
    free: Vec<usize>,
    /// Slots that are free once their receiver has read the verdict, oldest first.
    ended: VecDeque<usize>,
    generation: u64,
}

impl<A, T: Table> Board<A, T> {
    pub fn new(me: usize, tables: Vec<T>) -> Self {
        Self {
            me,
            tables,
            unanswered: Vec::new(),
            waiting: Vec::new(),
            free: Vec::new(),
            ended: VecDeque::new(),
            generation: 0,
        }
    }

    /// A slot, by its owner and its index.
    #[inline]
    pub fn slot(&self, (owner, index): (usize, usize)) -> &Slot {
        &self.tables[owner].slots()[index]
    }

    /// The slot that a peer has named, if this end wins the right to answer it.
    #[inline]
    pub fn take(&self, (owner, index): (usize, usize), generation: u64) -> Option<&Slot> {
        self.tables[owner].slots().get(index).filter(|slot| slot.take(generation))
    }

    /// A slot for [`Self::post`], unless all are in use.
    #[inline]
    pub fn vacant(&mut self) -> Option<usize> {
        let slots = self.tables[self.me].slots();
        let is_vacated = |&index: &usize| slots[index].work().is_vacated();
        if let Some(index) = self.free.pop() {
            Some(index)
        } else if self.ended.front().is_some_and(is_vacated) {
            if let Some(&next) = self.ended.get(1) {
                T::prefetch_for_write(&slots[next]);
            }
            self.ended.pop_front()
        } else if self.unanswered.len() < slots.len() {
            self.unanswered.push(None);
            Some(self.unanswered.len() - 1)
        } else {
            self.ended.remove(self.ended.iter().position(is_vacated)?)
        }
    }

    pub fn post(&mut self, index: usize, peer: usize, span: Span<A>, token: Token) -> Offer {
        self.generation += 1;
        let offer = Offer(self.generation * MOST_SLOTS as u64 + index as u64);
        self.slot((self.me, index)).open(self.generation);
        self.unanswered[index] = Some(Unanswered { peer, span, token, offer });
        self.waiting.push(index);
        offer
    }

    pub fn withdraw(&mut self, offer: Offer) -> bool {
        let (index, generation) = split(offer);
        let is_withdrawn = self.slot((self.me, index)).take(generation);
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
    pub fn ready_answer(&self, place: (usize, usize)) {
        T::prefetch_for_write(self.slot(place).receiver_side());
        T::prefetch_for_write(&self.tables[place.0].answered()[place.1]);
    }

    /// Fetches the slot that a peer has named and, in a burst, those that it is likely to name next.
    #[inline]
    pub fn ready(&self, (owner, index): (usize, usize), is_burst: bool) {
        let slots = self.tables[owner].slots();
        for ahead in 0..if is_burst { 3 } else { 1 } {
            T::prefetch_for_write(&slots[(index + ahead) % slots.len()]);
        }
    }

    /// Tells a slot's owner that it has been answered.
    #[inline]
    pub fn answer(&self, node: &impl Node<A>, (owner, index): (usize, usize)) {
        self.tables[owner].answered()[index].store(1, Release);
        node.wake(owner);
    }

    /// The offers that wait for an answer.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn has_answers(&self) -> bool {
        self.waiting.iter().any(|&index| self.tables[self.me].answered()[index].load(Acquire) != 0)
    }

    /// `each` says whether the offer has ended, which retires its slot.
    pub fn take_answers(&mut self, mut each: impl FnMut(usize, &Slot, Unanswered<A>) -> bool) {
        let table = &self.tables[self.me];
        let is_answered = |index: usize| table.answered()[index].load(Acquire) != 0;
        let mut has_any = false;
        // The misses overlap, and the lines are ours by the time that the slots are reused.
        for &index in self.waiting.iter().filter(|&&index| is_answered(index)) {
            T::prefetch_for_write(&table.slots()[index]);
            has_any = true;
        }
        if !has_any {
            return;
        }
        for index in self.waiting.extract_if(.., |&mut index| is_answered(index)) {
            table.answered()[index].store(0, Relaxed);
            let offer = self.unanswered[index].take().expect("an offer is answered once");
            if each(index, &table.slots()[index], offer) {
                self.ended.push_back(index);
            }
        }
    }

    /// Forgets the offers to a lost peer, and gives their tokens. A slot that it took stays unused.
    pub fn write_off(&mut self, peer: usize) -> Vec<Token> {
        let own = self.unanswered.iter().flatten().filter(|it| it.peer == peer);
        let (offers, tokens): (Vec<_>, _) = own.map(|it| (it.offer, it.token)).unzip();
        for offer in offers {
            if !self.withdraw(offer) {
                self.unanswered[split(offer).0] = None;
                self.waiting.retain(|&index| index != split(offer).0);
            }
        }
        tokens
    }

    /// Withdraws what can be, and returns the slot and peer of the rest.
    pub fn withdraw_all(&mut self) -> Vec<(usize, usize)> {
        let all: Vec<_> = self.unanswered.iter().flatten().map(|it| (it.offer, it.peer)).collect();
        let answered = all.into_iter().filter(|&(offer, _)| !self.withdraw(offer));
        answered.map(|(offer, peer)| (split(offer).0, peer)).collect()
    }
}
