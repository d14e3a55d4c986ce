//! A slab whose every method inlines, for the path of small messages.
//!
//! `slab` inserts out of line, so a value is built on the stack and copied. Reading it back so soon
//! stalls the CPU, which cost a quarter of a small message's time.

use std::ops::{Index, IndexMut};

/// Values under small keys, which are reused.
pub struct Slots<T> {
    values: Vec<Option<T>>,
    vacant: Vec<u32>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Slots<T> {
    /// Holds nothing.
    pub const fn new() -> Self {
        Self { values: Vec::new(), vacant: Vec::new() }
    }

    /// How many values it holds.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.values.len() - self.vacant.len()
    }

    /// All keys are below this.
    pub fn room(&self) -> usize {
        self.values.len()
    }

    /// The key that the next value gets.
    #[inline(always)]
    pub fn next_key(&self) -> usize {
        self.vacant.last().map_or(self.values.len(), |&key| key as usize)
    }

    /// Stores what `make` gives, in place, and returns its key.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> usize {
        let key = self.vacant.pop().map_or_else(|| self.grow(), |key| key as usize);
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(self.values[key].replace(make()));
        key
    }

    #[inline(always)]
    fn grow(&mut self) -> usize {
        self.values.push(None);
        self.values.len() - 1
    }

    /// Takes a value out. Panics if the key has none.
    #[inline(always)]
    pub fn remove(&mut self, key: usize) -> T {
        self.vacant.push(key as u32);
        self.values[key].take().expect("the key is in use")
    }

    /// The value under a key, if it has one.
    #[inline(always)]
    pub fn get(&self, key: usize) -> Option<&T> {
        self.values.get(key)?.as_ref()
    }

    /// As [`Self::get`], to be changed.
    #[inline(always)]
    pub fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.values.get_mut(key)?.as_mut()
    }

    /// Drops every value. Keys then count up from 0 again.
    pub fn clear(&mut self) {
        self.values.clear();
        self.vacant.clear();
    }

    /// The keys in use, lowest first.
    pub fn keys(&self) -> impl Iterator<Item = usize> {
        (0..self.values.len()).filter(|&key| self.values[key].is_some())
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: usize) -> &T {
        self.values[key].as_ref().expect("the key is in use")
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut T {
        self.values[key].as_mut().expect("the key is in use")
    }
}
