//! Messages that wait for a receive.

use std::collections::VecDeque;

use super::chains::Chains;
use super::{ANY_SOURCE_AND_TAG, SHAPES, SHORT_QUEUE, pattern_for, put, shape_of};
use crate::{Envelope, Pattern};

pub(crate) struct UnexpectedMessages {
    /// All newer than anything in `indexes`.
    fresh: VecDeque<u32>,
    /// A shape's index is built when it is first searched, from the one that is always there.
    indexes: [Option<Chains>; SHAPES],
    indexed: usize,
    envelopes: Vec<Envelope>,
}

impl Default for UnexpectedMessages {
    fn default() -> Self {
        Self {
            fresh: VecDeque::new(),
            indexes: std::array::from_fn(|shape| {
                (shape == ANY_SOURCE_AND_TAG).then(Chains::default)
            }),
            indexed: 0,
            envelopes: Vec::new(),
        }
    }
}

impl UnexpectedMessages {
    #[inline]
    pub fn push(&mut self, envelope: Envelope, id: u32) {
        put(&mut self.envelopes, id, envelope);
        self.fresh.push_back(id);
    }

    /// The envelope of a message, until its id passes to another.
    #[inline]
    pub fn envelope(&self, id: u32) -> Envelope {
        self.envelopes[id as usize]
    }

    /// The oldest message that the pattern wants.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<u32> {
        if self.indexed > 0
            && let Some(id) = self.index_of(shape_of(pattern)).first(pattern)
        {
            return Some(id);
        } else if self.fresh.len() <= SHORT_QUEUE {
            return self.fresh.iter().copied().find(|&id| pattern.matches(self.envelope(id)));
        }
        while let Some(&id) = self.fresh.front() {
            let envelope = self.envelope(id);
            if pattern.matches(envelope) {
                return Some(id);
            }
            self.fresh.pop_front();
            self.add_to_indexes(envelope, id);
        }
        None
    }

    /// Removes what [`Self::find`] finds.
    #[inline]
    pub fn take(&mut self, pattern: Pattern) -> Option<u32> {
        let id = self.find(pattern)?;
        match self.fresh.iter().take(SHORT_QUEUE).position(|&it| it == id) {
            Some(0) => _ = self.fresh.pop_front(),
            Some(place) => _ = self.fresh.remove(place),
            None => self.remove_from_indexes(id),
        }
        Some(id)
    }

    /// Removes a message that is in the queue.
    pub fn remove(&mut self, id: u32) {
        while let Some(fresh) = self.fresh.pop_front() {
            self.add_to_indexes(self.envelope(fresh), fresh);
        }
        self.remove_from_indexes(id);
    }

    fn index_of(&mut self, shape: usize) -> &Chains {
        let index = self.indexes[shape].take().unwrap_or_else(|| {
            let mut index = Chains::default();
            for id in self.indexes[ANY_SOURCE_AND_TAG].iter().flat_map(Chains::ids) {
                index.push(pattern_for(self.envelopes[id as usize], shape), id);
            }
            index
        });
        self.indexes[shape].insert(index)
    }

    fn add_to_indexes(&mut self, envelope: Envelope, id: u32) {
        self.indexed += 1;
        for (shape, index) in self.indexes.iter_mut().enumerate() {
            if let Some(index) = index {
                index.push(pattern_for(envelope, shape), id);
            }
        }
    }

    fn remove_from_indexes(&mut self, id: u32) {
        self.indexed -= 1;
        for (shape, index) in self.indexes.iter_mut().enumerate() {
            if let Some(index) = index {
                index.remove(pattern_for(self.envelopes[id as usize], shape), id);
            }
        }
    }
}
