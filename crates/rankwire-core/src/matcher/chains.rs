//! One first-in, first-out chain of ids per pattern, with removal from the middle.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::put;
use crate::Pattern;

/// Chains are circular: the first id's `previous` is the last.
#[derive(Clone, Copy, Default)]
struct Link {
    previous: u32,
    next: u32,
}

#[derive(Default)]
pub(super) struct Chains {
    firsts: FxHashMap<Pattern, u32>,
    links: Vec<Link>,
}

impl Chains {
    pub fn first(&self, pattern: Pattern) -> Option<u32> {
        self.firsts.get(&pattern).copied()
    }

    pub fn push(&mut self, pattern: Pattern, id: u32) {
        let first = *self.firsts.entry(pattern).or_insert(id);
        let last = if first == id { id } else { self.links[first as usize].previous };
        put(&mut self.links, id, Link { previous: last, next: first });
        self.links[last as usize].next = id;
        self.links[first as usize].previous = id;
    }

    pub fn remove(&mut self, pattern: Pattern, id: u32) {
        let Link { previous, next } = self.links[id as usize];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        if let Entry::Occupied(mut first) = self.firsts.entry(pattern) {
            if next == id {
                first.remove();
            } else if *first.get() == id {
                first.insert(next);
            }
        }
    }

    /// Every id, each chain in its own order.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.firsts.values().flat_map(move |&first| {
            std::iter::successors(Some(first), move |&id| {
                Some(self.links[id as usize].next).filter(|&next| next != first)
            })
        })
    }
}
