//! The cache of peers' buffers that GPUs of this rank can reach.
//!
//! Unmapping may wait for the user's kernels, which may in turn wait for a message, so it never
//! happens in a poll. A thread does it, started with the first mapping. That thread also lets idle
//! mappings expire and answers recalls, while the rank sleeps or computes, and maps for stream calls.

use std::collections::hash_map::Entry as Slot;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use gpu_attr::{Attributes, MemoryKind};
use gpu_mem::{Copies, Device, ExitHold, FreePermit, Handle, Mapping, Uuid};
use rankwire_core::single_copy::Side;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::thread::futex;

use super::recall;
use crate::header::{MemberHeader, Unmapping};
use crate::node::Node;
use crate::region::{Region, View};
use crate::watch::coarse_now;
use crate::{Config, lock};

/// The most refused mappings remembered.
const MOST_REFUSALS: usize = 4096;
/// How soon the thread asks again for leave to unmap.
const RETRY_PAUSE: Duration = Duration::from_millis(2);

/// A peer's buffer in this process.
pub enum Mapped {
    /// With the GPU that it is mapped for.
    Device(Mapping, Uuid),
    /// A shared host buffer, and the copier that has pinned it.
    Host(Region, Arc<Mutex<Copies>>),
}

impl Mapped {
    /// Maps a peer's allocation for the GPU and context of some memory of this rank's.
    pub fn open(own: &Attributes, handle: &Handle, fd: Option<OwnedFd>) -> Result<Self, String> {
        let device = Device::of(own).map_err(|fault| fault.to_string())?;
        // SAFETY: the peer exported the handle. The mapping is used only for offers that name its
        // allocation by a key that is never reused, so only while the allocation lives.
        let mapping = unsafe { Mapping::open(&device, handle, fd.as_ref().map(AsFd::as_fd)) };
        mapping.map(|it| Self::Device(it, device.uuid())).map_err(|refusal| refusal.to_string())
    }

    pub fn start(&self) -> (usize, Attributes) {
        match self {
            Self::Device(mapping, _) => (mapping.address(), *mapping.attributes()),
            Self::Host(region, _) => (region.address(), Attributes::HOST),
        }
    }

    /// A mapping dies with its context, whose handle and addresses a new one may get.
    fn is_alive(&self) -> bool {
        let Self::Device(mapping, _) = self else { return true };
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
    /// A peer's staging memory, which neither expires nor counts towards the bounds.
    is_lasting: bool,
    used_at: Duration,
    use_number: u64,
}

impl Entry {
    /// Several runs of virtual memory may share mappings, and all be alive.
    fn may_overlap(&self) -> bool {
        self.mapped.start().1.kind() == MemoryKind::CudaVirtual
    }

    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.mapped) == 1
    }
}

/// What the cache knows of a buffer that a stream call wants.
pub enum Wanted {
    Unknown,
    Pending,
    Refused,
    /// With the GPU that it is mapped for.
    Mapped(Arc<Mapped>, Uuid),
}

/// A mapping for the thread to make.
struct Order {
    key: Key,
    theirs: Side,
    export: (Handle, Option<OwnedFd>),
    own: Attributes,
}

struct Cache {
    orders: Vec<Order>,
    /// What has been ordered and is not yet mapped or refused.
    pending: FxHashSet<Key>,
    refused: FxHashSet<Key>,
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
    fn insert(&mut self, key: Key, theirs: &Side, mapped: Arc<Mapped>, is_lasting: bool) {
        self.uses += 1;
        let (&Side { base, size, .. }, used_at, use_number) = (theirs, coarse_now(), self.uses);
        let entry = Entry { mapped, base, size, is_lasting, used_at, use_number };
        // A poll and the thread may both have mapped it.
        match self.entries.entry(key) {
            Slot::Vacant(slot) => _ = slot.insert(entry),
            Slot::Occupied(_) => {
                self.evicted.push(entry);
                self.unmapping += 1;
            }
        }
        self.trim();
    }

    fn refuse(&mut self, key: Key, theirs: &Side, why: &str) {
        tracing::info!("cannot map a peer's buffer at {:#x}: {why}", theirs.base);
        if self.refused.len() >= MOST_REFUSALS {
            self.refused.clear();
        }
        self.refused.insert(key);
    }

    /// Evicts the allocations whose addresses their owner has reused for `theirs`.
    fn make_way(&mut self, key: &Key, theirs: &Side) {
        self.evict(|old, entry| {
            let overlaps =
                entry.base < theirs.base + theirs.size && theirs.base < entry.base + entry.size;
            old.member == key.member && old.buffer != key.buffer && overlaps && !entry.may_overlap()
        });
    }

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
            orders: Vec::new(),
            pending: FxHashSet::default(),
            refused: FxHashSet::default(),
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

    /// As [`Self::find`], with no driver call. A stream's context outlives its mappings.
    pub fn find_for_stream(&self, key: &Key) -> Wanted {
        let cache = &mut *lock(&self.cache);
        match cache.entries.get_mut(key) {
            Some(entry) => {
                cache.uses += 1;
                (entry.used_at, entry.use_number) = (coarse_now(), cache.uses);
                let &Mapped::Device(_, gpu) = &*entry.mapped else { return Wanted::Refused };
                Wanted::Mapped(Arc::clone(&entry.mapped), gpu)
            }
            None if cache.pending.contains(key) => Wanted::Pending,
            None if cache.refused.contains(key) => Wanted::Refused,
            None => Wanted::Unknown,
        }
    }

    /// Has the thread map a peer's buffer for the GPU and context of some `own` memory.
    pub fn map_later(
        &mut self,
        node: &Node,
        (key, theirs): (Key, Side),
        export: (Handle, Option<OwnedFd>),
        own: Attributes,
    ) -> std::io::Result<()> {
        self.start(node)?;
        let mut cache = lock(&self.cache);
        cache.make_way(&key, &theirs);
        cache.pending.insert(key);
        cache.orders.push(Order { key, theirs, export, own });
        self.note_holding();
        Ok(())
    }

    fn note_holding(&self) {
        let (_, header) = self.thread.as_ref().expect("the thread has been started");
        header.unmapping.0.holds_mappings.store(1, SeqCst);
        recall::rouse(&header.unmapping.0);
    }

    pub fn is_refused(&self, key: &Key) -> bool {
        lock(&self.cache).refused.contains(key)
    }

    pub fn refuse(&self, key: Key, theirs: &Side, why: &str) {
        lock(&self.cache).refuse(key, theirs, why);
    }

    /// Evicts what stands in the way of mapping `theirs`. Returns whether all unmapping has ended,
    /// which a driver may need before it maps that.
    pub fn make_way(&self, key: &Key, theirs: &Side) -> bool {
        let mut cache = lock(&self.cache);
        cache.make_way(key, theirs);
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
        let (mapped, mut cache) = (Arc::new(mapped), lock(&self.cache));
        cache.insert(key, theirs, Arc::clone(&mapped), is_lasting);
        self.note_holding();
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

fn carry_out(Order { key, theirs, export: (handle, fd), own }: Order, shared: &Mutex<Cache>) {
    let mapped = Mapped::open(&own, &handle, fd);
    let mut cache = lock(shared);
    cache.pending.remove(&key);
    match mapped {
        Ok(mapped) => cache.insert(key, &theirs, Arc::new(mapped), false),
        // A mapping that has yet to go may be in its way, so it is not given up on.
        Err(_) if cache.unmapping != 0 => {}
        Err(why) => cache.refuse(key, &theirs, &why),
    }
}

/// Unmaps what has been evicted, and says whether it could do so now.
fn unmap_evicted(shared: &Mutex<Cache>, is_closing: bool) -> bool {
    if lock(shared).evicted.is_empty() {
        return true;
    }
    let _permit = match (!is_closing).then(FreePermit::take) {
        Some(None) => return false,
        permit => permit,
    };
    let evicted = std::mem::take(&mut lock(shared).evicted);
    let count = evicted.len();
    drop(evicted);
    lock(shared).unmapping -= count;
    true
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
        let orders = std::mem::take(&mut cache.orders);
        drop(cache);

        let is_tidy = match ExitHold::take() {
            Some(_hold) => {
                let is_tidy = unmap_evicted(shared, is_closing);
                orders.into_iter().filter(|_| !is_closing).for_each(|it| carry_out(it, shared));
                is_tidy
            }
            None => {
                let mut cache = lock(shared);
                cache.unmapping -= cache.evicted.drain(..).map(std::mem::forget).count();
                true
            }
        };

        let cache = lock(shared);
        let holds_any =
            !(cache.entries.is_empty() && cache.pending.is_empty()) || cache.unmapping != 0;
        unmapping.holds_mappings.store(u32::from(holds_any && !is_closing), SeqCst);
        let may_expire = cache.entries.values().any(|entry| !entry.is_lasting);
        drop(cache);
        if is_tidy {
            let _ = unmapping.request.compare_exchange(request, 0, SeqCst, SeqCst);
        }
        if is_closing {
            return;
        }
        let expiry = (idle / 4).clamp(Duration::from_millis(1), Duration::from_millis(100));
        let pause = if is_tidy { may_expire.then_some(expiry) } else { Some(RETRY_PAUSE) };
        let pause =
            pause.map(|it| futex::Timespec { tv_sec: 0, tv_nsec: it.subsec_nanos().into() });
        let _ = futex::wait(&unmapping.bell, futex::Flags::empty(), bell, pause.as_ref());
    }
}
