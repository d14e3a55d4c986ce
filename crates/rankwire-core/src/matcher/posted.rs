//! Receives that wait for a message.

use super::chains::Chains;
use super::fifo::Fifo;
use super::{SHAPES, SHORT_QUEUE, pattern_for, put, shape_of};
use crate::{Envelope, Pattern, RequestId};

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
    pub fn push(&mut self, pattern: Pattern, id: RequestId) {
        self.fresh.push_back((pattern, id.0));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.front().is_none() && self.indexed == [0; SHAPES]
    }

    /// Removes the oldest receive that wants this message.
    #[inline(always)]
    pub fn take(&mut self, envelope: Envelope) -> Option<RequestId> {
        if self.indexed == [0; SHAPES] {
            let &(pattern, id) = self.fresh.front()?;
            if pattern.matches(envelope) {
                self.fresh.pop_front();
                return Some(RequestId(id));
            }
        }
        self.search(envelope).map(RequestId)
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<u32> {
        if let Some(id) = self.take_indexed(envelope) {
            return Some(id);
        } else if self.fresh.items().len() <= SHORT_QUEUE {
            let place = self.fresh.items().iter().position(|it| it.0.matches(envelope))?;
            return Some(self.fresh.remove(place).1);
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
    pub fn remove(&mut self, pattern: Pattern, RequestId(id): RequestId) {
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
