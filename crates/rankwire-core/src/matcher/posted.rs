//! Receives that wait for a message.

use super::chains::Chains;
use super::fifo::Fifo;
use super::{SHAPES, pattern_for, put, shape_of};
use crate::{Envelope, Pattern};

#[derive(Default)]
pub(crate) struct PostedReceives {
    /// All newer than anything in `index`.
    fresh: Fifo<(Pattern, u32)>,
    index: Chains,
    indexed: [u32; SHAPES],
    /// By id: decides between the oldest receives of different shapes.
    ages: Vec<u64>,
    next_age: u64,
}

impl PostedReceives {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, id: u32) {
        self.fresh.push_back((pattern, id));
    }

    /// The oldest receive of all, if it wants this message and no search is needed to tell.
    #[inline(always)]
    pub fn oldest_for(&self, envelope: Envelope) -> Option<u32> {
        let (pattern, id) = self.fresh.front()?;
        (self.indexed == [0; SHAPES] && pattern.matches(envelope)).then_some(*id)
    }

    /// Removes what [`Self::oldest_for`] has found.
    #[inline(always)]
    pub fn drop_oldest(&mut self) {
        self.fresh.pop_front();
    }

    /// Removes the oldest receive that wants this message.
    #[inline]
    pub fn take(&mut self, envelope: Envelope) -> Option<u32> {
        let oldest = self.oldest_for(envelope).inspect(|_| self.drop_oldest());
        oldest.or_else(|| self.search(envelope))
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<u32> {
        if let Some(id) = self.take_indexed(envelope) {
            return Some(id);
        }
        while let Some((pattern, id)) = self.fresh.pop_front() {
            if pattern.matches(envelope) {
                return Some(id);
            }
            self.add_to_index(pattern, id);
        }
        None
    }

    /// Removes a receive that is in the queue.
    pub fn remove(&mut self, pattern: Pattern, id: u32) {
        while let Some((pattern, id)) = self.fresh.pop_front() {
            self.add_to_index(pattern, id);
        }
        self.remove_from_index(pattern, id);
    }

    fn take_indexed(&mut self, envelope: Envelope) -> Option<u32> {
        let (pattern, id) = (0..SHAPES)
            .filter(|&shape| self.indexed[shape] > 0)
            .map(|shape| pattern_for(envelope, shape))
            .filter_map(|pattern| Some((pattern, self.index.first(pattern)?)))
            .min_by(|a, b| self.ages[a.1 as usize].cmp(&self.ages[b.1 as usize]))?;
        self.remove_from_index(pattern, id);
        Some(id)
    }

    fn add_to_index(&mut self, pattern: Pattern, id: u32) {
        put(&mut self.ages, id, self.next_age);
        self.next_age += 1;
        self.indexed[shape_of(pattern)] += 1;
        self.index.push(pattern, id);
    }

    fn remove_from_index(&mut self, pattern: Pattern, id: u32) {
        self.indexed[shape_of(pattern)] -= 1;
        self.index.remove(pattern, id);
    }
}
