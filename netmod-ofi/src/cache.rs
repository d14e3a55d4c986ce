//! Decides which registrations are kept for later and which must go. It calls no provider.

use std::collections::BTreeMap;
use std::ops::Range;

use gpu_attr::MemoryKind;
use slab::Slab;

/// Names an allocation for good, unlike its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub kind: MemoryKind,
    pub id: u64,
    /// Whether it is registered as device memory.
    pub is_device: bool,
}

struct Entry<R> {
    region: R,
    range: Range<usize>,
    /// `None` if the entry goes with its last user.
    key: Option<Key>,
    users: usize,
    last_use: u64,
}

/// Registrations in use, and a bounded number of idle ones.
pub(crate) struct Cache<R> {
    entries: Slab<Entry<R>>,
    /// The entries with a key, by their start. They never overlap.
    kept: BTreeMap<usize, usize>,
    kept_bytes: usize,
    max_bytes: usize,
    max_entries: usize,
    clock: u64,
    /// Regions that nobody uses any more, for the owner to close.
    retired: Vec<R>,
}

impl<R> Cache<R> {
    pub fn new(max_bytes: usize, max_entries: usize) -> Self {
        Self {
            entries: Slab::new(),
            kept: BTreeMap::new(),
            kept_bytes: 0,
            max_bytes,
            max_entries,
            clock: 0,
            retired: Vec::new(),
        }
    }

    /// Whether an allocation of this size could ever stay.
    pub fn can_keep(&self, len: usize) -> bool {
        len <= self.max_bytes && self.max_entries > 0
    }

    pub fn region(&self, handle: usize) -> Option<&R> {
        self.entries.get(handle).map(|entry| &entry.region)
    }

    /// Starts another use of the entry that has this key and covers `range`.
    pub fn acquire(&mut self, key: Key, range: &Range<usize>) -> Option<usize> {
        let (_, &handle) = self.kept.range(..=range.start).next_back()?;
        let entry = &mut self.entries[handle];
        (entry.key == Some(key) && range.end <= entry.range.end).then(|| {
            entry.users += 1;
            handle
        })
    }

    /// Gives up the entries that overlap `range`: their memory has been freed and handed out again.
    pub fn forget(&mut self, range: &Range<usize>) {
        while let Some((_, &handle)) = self.kept.range(..range.end).next_back()
            && self.entries[handle].range.end > range.start
        {
            self.give_up(handle);
        }
    }

    /// Adds an entry with one user. With a key, it may stay after its last.
    pub fn insert(&mut self, region: R, range: Range<usize>, key: Option<Key>) -> usize {
        if key.is_some() {
            self.forget(&range);
            self.kept.insert(range.start, self.entries.vacant_key());
            self.kept_bytes += range.len();
        }
        let handle = self.entries.insert(Entry { region, range, key, users: 1, last_use: 0 });
        self.trim(self.max_bytes, self.max_entries);
        handle
    }

    /// Ends one use.
    pub fn release(&mut self, handle: usize) {
        self.clock += 1;
        let entry = &mut self.entries[handle];
        entry.users -= 1;
        entry.last_use = self.clock;
        if entry.users == 0 && entry.key.is_none() {
            self.retired.push(self.entries.remove(handle).region);
        }
        self.trim(self.max_bytes, self.max_entries);
    }

    /// Gives up idle entries, the least recently used first, until these bounds hold.
    pub fn trim(&mut self, bytes: usize, entries: usize) {
        while self.kept_bytes > bytes || self.kept.len() > entries {
            let idle = self.kept.values().filter(|&&handle| self.entries[handle].users == 0);
            let Some(&oldest) = idle.min_by_key(|&&handle| self.entries[handle].last_use) else {
                return;
            };
            self.give_up(oldest);
        }
    }

    /// A region that has been given up and has no users.
    pub fn pop_retired(&mut self) -> Option<R> {
        self.retired.pop()
    }

    fn give_up(&mut self, handle: usize) {
        let entry = &mut self.entries[handle];
        entry.key = None;
        self.kept.remove(&entry.range.start);
        self.kept_bytes -= entry.range.len();
        if entry.users == 0 {
            self.retired.push(self.entries.remove(handle).region);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: u64) -> Key {
        Key { kind: MemoryKind::CudaDevice, id, is_device: true }
    }

    fn add_idle(cache: &mut Cache<u64>, id: u64, range: Range<usize>) {
        let handle = cache.insert(id, range, Some(key(id)));
        cache.release(handle);
    }

    fn retired(cache: &mut Cache<u64>) -> Vec<u64> {
        let mut all: Vec<_> = std::iter::from_fn(|| cache.pop_retired()).collect();
        all.sort_unstable();
        all
    }

    #[test]
    fn a_hit_needs_the_same_allocation_and_a_range_inside_it() {
        let mut cache = Cache::new(1000, 10);
        add_idle(&mut cache, 1, 100..200);
        assert!(cache.acquire(key(1), &(150..200)).is_some());
        assert!(cache.acquire(key(1), &(150..201)).is_none());
        assert!(cache.acquire(key(1), &(99..150)).is_none());
        assert!(cache.acquire(key(2), &(100..200)).is_none());
    }

    #[test]
    fn a_reused_address_retires_every_entry_under_it_and_no_other() {
        let mut cache = Cache::new(1000, 10);
        for id in 1..=4 {
            add_idle(&mut cache, id, id as usize * 100..id as usize * 100 + 100);
        }
        add_idle(&mut cache, 5, 200..400);
        assert_eq!(retired(&mut cache), [2, 3]);
    }

    #[test]
    fn the_least_recently_used_entry_goes_when_either_bound_is_passed() {
        for mut cache in [Cache::new(250, 10), Cache::new(1000, 2)] {
            add_idle(&mut cache, 1, 100..200);
            add_idle(&mut cache, 2, 200..300);
            let first = cache.acquire(key(1), &(100..200)).unwrap();
            cache.release(first);
            add_idle(&mut cache, 3, 300..400);
            assert_eq!(retired(&mut cache), [2]);
        }
    }

    #[test]
    fn an_entry_in_use_outlasts_the_bounds_and_a_reuse_of_its_address() {
        let mut cache = Cache::new(1000, 1);
        let first = cache.insert(1, 100..200, Some(key(1)));
        let second = cache.insert(2, 200..300, Some(key(2)));
        cache.forget(&(100..101));
        assert_eq!(retired(&mut cache), []);
        cache.release(first);
        cache.release(second);
        assert_eq!(retired(&mut cache), [1]);
    }

    #[test]
    fn memory_without_an_id_is_never_kept() {
        let mut cache = Cache::new(1000, 10);
        let handle = cache.insert(1, 100..200, None);
        cache.release(handle);
        assert_eq!(retired(&mut cache), [1]);
    }
}
