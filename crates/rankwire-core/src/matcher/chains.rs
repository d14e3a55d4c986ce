//! One first-in, first-out chain of ids per pattern, with removal from the middle.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};

use rustc_hash::FxBuildHasher;

use super::put;
use crate::Pattern;

/// Chains are circular: the first id's `previous` is the last.
#[derive(Clone, Copy, Default)]
struct Link {
    previous: u32,
    next: u32,
}

/// Consecutive tags hash to neighbouring buckets, in runs of this many. A large table then costs a
/// cache miss for each run, and not for each tag.
const RUN: u32 = 8;

#[derive(PartialEq, Eq)]
struct Key(Pattern);

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let run =
            FxBuildHasher.hash_one(Pattern { tag: self.0.tag.map(|tag| tag / RUN), ..self.0 });
        let place = u64::from(self.0.tag.unwrap_or(0) % RUN);
        // The table tells neighbours apart by the top bits.
        state.write_u64(run ^ place ^ place.reverse_bits());
    }
}

/// Passes on what a [`Key`] has worked out.
#[derive(Default)]
struct Unmixed(u64);

impl Hasher for Unmixed {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a key writes one word");
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[derive(Default)]
pub(super) struct Chains {
    firsts: HashMap<Key, u32, BuildHasherDefault<Unmixed>>,
    links: Vec<Link>,
}

impl Chains {
    pub fn first(&self, pattern: Pattern) -> Option<u32> {
        self.firsts.get(&Key(pattern)).copied()
    }

    pub fn push(&mut self, pattern: Pattern, id: u32) {
        let first = *self.firsts.entry(Key(pattern)).or_insert(id);
        let last = if first == id { id } else { self.links[first as usize].previous };
        put(&mut self.links, id, Link { previous: last, next: first });
        self.links[last as usize].next = id;
        self.links[first as usize].previous = id;
    }

    pub fn remove(&mut self, pattern: Pattern, id: u32) {
        let Link { previous, next } = self.links[id as usize];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        if let Entry::Occupied(mut first) = self.firsts.entry(Key(pattern)) {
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
