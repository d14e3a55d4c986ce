//! A queue for the path of small messages, where `VecDeque`'s wrapping takes as long as matching.

pub(super) struct Fifo<T> {
    items: Vec<T>,
    /// The items before this have been taken.
    first: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), first: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    #[inline(always)]
    pub fn push_back(&mut self, item: T) {
        if self.items.len() == self.items.capacity() {
            self.make_room();
        }
        self.items.push(item);
    }

    /// Leaves at least half of the room free, so that moving the items costs O(1) for each.
    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.first));
        self.items.reserve(self.items.len().max(128));
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.items.get(self.first)
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        let item = *self.front()?;
        self.first += 1;
        Some(item)
    }

    pub fn items(&self) -> &[T] {
        &self.items[self.first..]
    }

    /// Takes out the item at this place in the queue, and moves up those before it.
    pub fn remove(&mut self, place: usize) -> T {
        let (first, item) = (self.first, self.items()[place]);
        self.items.copy_within(first..first + place, first + 1);
        self.first += 1;
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_never_empties_keeps_its_order_in_bounded_room() {
        let mut queue = Fifo::default();
        (0..300).for_each(|item| queue.push_back(item));
        for item in 0..100_000 {
            queue.push_back(item + 300);
            assert_eq!(queue.pop_front(), Some(item));
        }
        assert!(queue.items.capacity() <= 4 * 300);
    }
}
