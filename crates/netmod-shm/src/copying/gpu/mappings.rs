//! The cache of peers' buffers that GPUs of this rank can reach.
//!
//! Unmapping may wait for the user's kernels, which may in turn wait for a message, so it never
//! happens in a poll. A thread does it, started with the first mapping. That thread also lets idle
//! mappings expire and answers recalls, while the rank sleeps or computes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use gpu_attr::Attributes;
use gpu_mem::{Copies, ExitHold, Mapping};
use rankwire_core::single_copy::Side;
use rustc_hash::FxHashMap;
use rustix::thread::futex;

use super::recall;
use crate::header::{MemberHeader, Unmapping};
use crate::node::Node;
use crate::region::{Region, View};
use crate::watch::coarse_now;
use crate::{Config, lock};

/// A peer's buffer in this process.
pub enum Mapped {
    Device(Mapping),
    /// A shared host buffer, and the copier that has pinned it.
    Host(Region, Arc<Mutex<Copies>>),
}

impl Mapped {
    pub fn start(&self) -> (usize, Attributes) {
        match self {
            Self::Device(mapping) => (mapping.address(), *mapping.attributes()),
            Self::Host(region, _) => (region.address(), Attributes::HOST),
        }
    }

    /// A mapping dies with its context, whose handle and addresses a new one may get.
    fn is_alive(&self) -> bool {
        let Self::Device(mapping) = self else { return true };
        let now = gpu_attr::query(std::ptr::with_exposed_provenance(mapping.address()), 1);
        now.is_ok_and(|now| now.id() == mapping.attributes().id())
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let Self::Host(region, copies) = self else { return };
        loop {
            let mut copies = lock(copies);
            if copies.is_idle() {
                // SAFETY: the copier has no copy in hand.
                return unsafe { copies.unpin(region.address()) };
            }
            drop(copies);
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Whose buffer is mapped, and for which of our contexts and devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    member: usize,
    buffer: u64,
    is_host: bool,
    user: (usize, Option<u32>),
}

impl Key {
    pub fn new(member: usize, theirs: &Side, own: &Attributes) -> Self {
        let is_host = theirs.is(Side::SHARED);
        let user = if is_host { (0, None) } else { (own.context(), own.device()) };
        Self { member, buffer: theirs.key, is_host, user }
    }
}

struct Entry {
    /// Each copy in flight holds a clone.
    mapped: Arc<Mapped>,
    /// Where it lies in its owner's process.
    base: usize,
    size: usize,
    /// A bounce buffer, which neither expires nor counts towards the bounds.
    is_lasting: bool,
    used_at: Duration,
    use_number: u64,
}

impl Entry {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.mapped) == 1
    }
}

struct Cache {
    config: Config,
    entries: FxHashMap<Key, Entry>,
    uses: u64,
    /// Evicted, for the thread to unmap.
    evicted: Vec<Entry>,
    /// Evicted and not yet unmapped.
    unmapping: usize,
    is_closing: bool,
}

impl Cache {
    fn evict(&mut self, mut is_unwanted: impl FnMut(&Key, &Entry) -> bool) {
        let before = self.evicted.len();
        let unwanted =
            self.entries.extract_if(|key, entry| entry.is_idle() && is_unwanted(key, entry));
        self.evicted.extend(unwanted.map(|(_, entry)| entry));
        self.unmapping += self.evicted.len() - before;
    }

    /// Evicts the least recently used until the rest is within bounds. One allocation may exceed
    /// the bytes alone, or it would be mapped anew for each message.
    fn trim(&mut self) {
        let counted = self.entries.values().filter(|entry| !entry.is_lasting);
        let mut counted: Vec<_> = counted.map(|entry| (entry.use_number, entry.size)).collect();
        counted.sort_unstable_by(|a, b| b.cmp(a));
        let mut bytes = 0;
        let first_excess = counted.iter().enumerate().find(|&(newer, &(_, size))| {
            bytes += size;
            newer >= self.config.ipc_cache_entries
                || (newer > 0 && bytes > self.config.ipc_cache_bytes)
        });
        if let Some((_, &(newest, _))) = first_excess {
            self.evict(|_, entry| !entry.is_lasting && entry.use_number <= newest);
        }
    }
}

pub struct Mappings {
    cache: Arc<Mutex<Cache>>,
    thread: Option<(JoinHandle<()>, View<MemberHeader>)>,
}

impl Mappings {
    pub fn new(config: &Config) -> Self {
        let cache = Cache {
            config: config.clone(),
            entries: FxHashMap::default(),
            uses: 0,
            evicted: Vec::new(),
            unmapping: 0,
            is_closing: false,
        };
        Self { cache: Arc::new(Mutex::new(cache)), thread: None }
    }

    /// How many mappings there are, and their bytes.
    pub fn held(&self) -> (usize, usize) {
        let cache = lock(&self.cache);
        (cache.entries.len() + cache.unmapping, cache.entries.values().map(|it| it.size).sum())
    }

    #[inline]
    pub fn find(&self, key: &Key) -> Option<Arc<Mapped>> {
        let now = coarse_now();
        let cache = &mut *lock(&self.cache);
        let entry = cache.entries.get_mut(key)?;
        if entry.used_at != now && entry.is_idle() && !entry.mapped.is_alive() {
            cache.evict(|other, _| other == key);
            return None;
        }
        cache.uses += 1;
        (entry.used_at, entry.use_number) = (now, cache.uses);
        Some(Arc::clone(&entry.mapped))
    }

    /// Evicts the allocations whose addresses their owner has reused for `theirs`. Returns whether
    /// all unmapping has ended, which a driver may need before it maps the new one.
    pub fn make_way(&self, key: &Key, theirs: &Side) -> bool {
        let mut cache = lock(&self.cache);
        cache.evict(|old, entry| {
            let overlaps =
                entry.base < theirs.base + theirs.size && theirs.base < entry.base + entry.size;
            old.member == key.member && old.buffer != key.buffer && overlaps
        });
        self.hand_over(&cache);
        cache.unmapping == 0
    }

    fn hand_over(&self, cache: &Cache) {
        if let Some((_, header)) = self.thread.as_ref().filter(|_| !cache.evicted.is_empty()) {
            recall::rouse(&header.unmapping.0);
        }
    }

    /// Starts the thread, which must run before the first `insert`.
    pub fn start(&mut self, node: &Node) -> std::io::Result<()> {
        if self.thread.is_none() {
            let (cache, header) = (Arc::clone(&self.cache), node.members[node.me].header.clone());
            let builder = std::thread::Builder::new().name("rankwire-unmap".to_owned());
            let thread = builder.spawn(move || keep_tidy(&cache, &header.unmapping.0))?;
            self.thread = Some((thread, node.members[node.me].header.clone()));
        }
        Ok(())
    }

    pub fn insert(&self, key: Key, theirs: &Side, mapped: Mapped, is_lasting: bool) -> Arc<Mapped> {
        let (_, header) = self.thread.as_ref().expect("the thread has been started");
        let mapped = Arc::new(mapped);
        let mut cache = lock(&self.cache);
        cache.uses += 1;
        let entry = Entry {
            mapped: Arc::clone(&mapped),
            base: theirs.base,
            size: theirs.size,
            is_lasting,
            used_at: coarse_now(),
            use_number: cache.uses,
        };
        cache.entries.insert(key, entry);
        cache.trim();
        header.unmapping.0.holds_mappings.store(1, SeqCst);
        recall::rouse(&header.unmapping.0);
        mapped
    }

    /// Unmaps everything. No copy is in flight.
    pub fn close(&mut self) {
        if let Some((thread, header)) = self.thread.take() {
            lock(&self.cache).is_closing = true;
            recall::rouse(&header.unmapping.0);
            let _ = thread.join();
        }
    }
}

fn keep_tidy(shared: &Mutex<Cache>, unmapping: &Unmapping) {
    loop {
        let bell = unmapping.bell.load(SeqCst);
        let request = unmapping.request.load(SeqCst);
        let mut cache = lock(shared);
        let (now, idle, is_closing) = (coarse_now(), cache.config.ipc_idle, cache.is_closing);
        cache.evict(|key, entry| {
            let is_recalled = !key.is_host && recall::request(key.member, key.buffer) == request;
            let has_expired = !entry.is_lasting && now.saturating_sub(entry.used_at) >= idle;
            is_closing || is_recalled || has_expired
        });
        cache.trim();
        let evicted = std::mem::take(&mut cache.evicted);
        drop(cache);

        let count = evicted.len();
        match ExitHold::take() {
            Some(_hold) => drop(evicted),
            None => std::mem::forget(evicted),
        }

        let mut cache = lock(shared);
        cache.unmapping -= count;
        let holds_any = !cache.entries.is_empty() || cache.unmapping != 0;
        unmapping.holds_mappings.store(u32::from(holds_any && !is_closing), SeqCst);
        let may_expire = cache.entries.values().any(|entry| !entry.is_lasting);
        drop(cache);
        let _ = unmapping.request.compare_exchange(request, 0, SeqCst, SeqCst);
        if is_closing {
            return;
        }
        let pause = (idle / 4).clamp(Duration::from_millis(1), Duration::from_millis(100));
        let pause = futex::Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
        let _ =
            futex::wait(&unmapping.bell, futex::Flags::empty(), bell, may_expire.then_some(&pause));
    }
}
