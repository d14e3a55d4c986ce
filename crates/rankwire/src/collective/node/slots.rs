//! The shared memory of one communicator's collectives, which needs no matching.
//!
//! A call is a series of steps. In a step each rank may *post* some bytes, which any other may read:
//! it fills a slot, or a part of its ring, and then sets the slot's flag. A slot's place follows
//! from the call and the step. Each rank also publishes how far it has read, and a writer uses
//! memory again only once all have passed it.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence, fence};

use netmod_shm::{Stores, demote, prefetch, prefetch_for_write};
use rankwire_core::SharedMemory;

use super::cells::Cells;
use crate::buffer::{Span, host_span};

/// The most ranks. Each reads a line of every other, which a tree beats beyond this.
pub const MAX_RANKS: usize = 256;

/// The longest post.
pub const MAX_POST: usize = RING / 2;

/// So many calls a rank that only writes may run ahead.
const SLOTS: usize = 32;
/// The bytes that a slot holds, and those of them that share a cache line with its flag.
const INLINE: usize = BESIDE_FLAG + 5 * LINE;
const BESIDE_FLAG: usize = 40;
const RING: usize = 256 << 10;
const LINE: usize = 64;

/// The longest post after which a writer readies the ring for the next.
const READY_UP_TO: usize = 4 << 10;

/// The rings start on a page, whatever its size.
const PAGE: usize = 64 << 10;

/// A position counts calls above its low bits, and the steps of a call in them.
const STEP_BITS: u32 = 24;
const SIGNATURE_BITS: u32 = 12;

/// The offset of bytes that lie in their slot.
const IN_SLOT: u32 = u32::MAX;

/// Whole pairs of cache lines, since processors fetch those together.
#[repr(C, align(128))]
struct Slot {
    /// The call, the low bits of the step, and the call's signature.
    flag: AtomicU64,
    total: AtomicU64,
    /// The offset in the ring, the length and the form.
    place: AtomicU64,
    inline: UnsafeCell<[u8; INLINE]>,
}

impl Slot {
    /// The lines after the flag's that `len` bytes fill.
    #[inline(always)]
    fn further_lines(&self, len: usize) -> impl Iterator<Item = *const u8> {
        let bytes = self.inline.get().cast_const().cast::<u8>();
        (BESIDE_FLAG..len).step_by(LINE).map(move |offset| bytes.wrapping_add(offset))
    }

    /// Takes back from the readers' caches the lines of a post of `len` bytes.
    #[inline(always)]
    fn own(&self, len: usize) {
        prefetch_for_write(self);
        self.further_lines(len).for_each(prefetch_for_write);
    }
}

#[repr(C, align(128))]
struct Reading {
    /// The rank reads no post before this position again.
    passed: AtomicU64,
}

/// What seldom changes.
#[repr(C, align(128))]
struct Calm {
    /// A bit for each rank that sleeps until this one posts or passes something.
    sleepers: [AtomicU64; MAX_RANKS / 64],
    /// The last call that the rank has given up.
    given_up: AtomicU64,
}

/// All of a rank's part but its ring.
#[repr(C)]
struct Front {
    reading: Reading,
    calm: Calm,
    slots: [Slot; SLOTS],
    /// Keeps the ranks' slots of one step in different cache sets.
    skew: [Reading; 1],
}

/// What a post's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The writer's data, or its next fragment.
    Data,
    /// An offset and a length for each rank, and then the blocks that they describe.
    Listed,
    /// Where the writer's buffer lies, for the readers to map. An offset and a length for each rank
    /// may follow.
    Mapped,
    /// Nothing: the writer's data goes in messages.
    Messages,
}

/// What a rank has posted.
#[derive(Clone, Copy)]
pub struct Post {
    pub signature: u32,
    pub form: Form,
    /// The length of all that the writer posts in this call, or of each rank's block of it.
    pub total: usize,
    address: usize,
    len: usize,
}

impl Post {
    /// Its bytes, which stay until this rank has passed its step.
    #[inline(always)]
    pub fn bytes(&self) -> Span {
        // SAFETY: they lie in the shared memory, whose writer leaves them alone until then.
        unsafe { host_span(self.address, self.len) }
    }
}

/// Memory that is free for this rank's next post.
pub struct Room {
    step: u32,
    offset: u32,
    address: usize,
    len: usize,
}

impl Room {
    #[inline(always)]
    pub fn bytes(&self) -> Span {
        // SAFETY: it lies in this rank's part, and every reader has passed its last use.
        unsafe { host_span(self.address, self.len) }
    }
}

/// One rank's view of the memory.
pub struct SharedSlots {
    /// The address of the ranks' fronts, and of their rings.
    fronts: usize,
    rings: usize,
    rank: usize,
    size: usize,
    /// The call whose turn it is, and its signature.
    call: u64,
    signature: u32,
    /// The last call in which this rank has read a post.
    last_read: AtomicU64,
    /// Every other rank is known to have passed all before this position.
    all_passed: u64,
    /// The position that the last post without room needs all to pass.
    awaited: u64,
    /// The position of each slot's last post.
    slot_uses: [u64; SLOTS],
    /// The bytes that this call's last post has put in its slot.
    last_inline: usize,
    /// The position and the start of each post that may still be in the ring, oldest first.
    ring_uses: VecDeque<(u64, usize)>,
    /// Counts the bytes that have gone into the ring.
    ring_end: usize,
    stores: Stores,
    /// What a distant rank had passed when the stores last timed its cache.
    last_gauged: u64,
    pub cells: Cells,
    _memory: Box<dyn SharedMemory>,
    _counted: Arc<()>,
}

impl SharedSlots {
    /// The bytes that `size` ranks need.
    pub fn len(size: usize) -> usize {
        Self::ring_of(size, size).start + Cells::len(size)
    }

    fn ring_of(rank: usize, size: usize) -> Range<usize> {
        let start = (size * size_of::<Front>()).next_multiple_of(PAGE) + rank * RING;
        start..start + RING
    }

    /// `None` if this rank's part cannot be backed. The first call is not 0.
    ///
    /// # Safety
    /// The memory is new and has [`Self::len`] bytes. Only the other ranks' views use it.
    pub unsafe fn new(
        mut memory: Box<dyn SharedMemory>,
        rank: usize,
        size: usize,
        counted: Arc<()>,
    ) -> Option<Self> {
        let [rings, cells] = [0, size].map(|rank| Self::ring_of(rank, size).start);
        let Range { start, end } = Cells::part_of(rank);
        let own = [0..rings, Self::ring_of(rank, size), cells + start..cells + end];
        own.into_iter().all(|part| memory.reserve(part)).then(|| Self {
            fronts: memory.address(),
            rings: memory.address() + rings,
            rank,
            size,
            call: 0,
            signature: 0,
            last_read: 0.into(),
            all_passed: 1,
            awaited: 0,
            slot_uses: [0; SLOTS],
            last_inline: 0,
            ring_uses: VecDeque::new(),
            ring_end: 0,
            stores: Stores::default(),
            last_gauged: 0,
            // SAFETY: they follow the rings, in memory that this keeps.
            cells: unsafe { Cells::new(memory.address() + cells, rank, size) },
            _memory: memory,
            _counted: counted,
        })
    }

    #[inline(always)]
    fn front(&self, rank: usize) -> &Front {
        assert!(rank < self.size);
        // SAFETY: the memory starts with a front for each rank, of which any bytes are valid.
        unsafe { &*std::ptr::with_exposed_provenance::<Front>(self.fronts).add(rank) }
    }

    #[inline(always)]
    fn index(&self, step: u32) -> usize {
        (self.call as usize + step as usize) % SLOTS
    }

    #[inline(always)]
    fn position(&self, step: u32) -> u64 {
        self.call << STEP_BITS | u64::from(step)
    }

    /// A flag without its signature. A step's low bits tell it from all that a slot may still hold.
    #[inline(always)]
    fn stamp(&self, step: u32) -> u64 {
        self.call << 8 | u64::from(step as u8)
    }

    #[inline(always)]
    pub fn call(&self) -> u64 {
        self.call
    }

    /// Starts a call, whose number is above that of the last.
    #[inline(always)]
    pub fn begin(&mut self, call: u64, signature: u32) {
        (self.call, self.signature, self.last_inline) = (call, signature, 0);
    }

    /// Finds room for `len` bytes, which start on a cache line if `is_aligned`. An error names a
    /// rank that has yet to read what is there.
    #[inline(always)]
    pub fn reserve(&mut self, step: u32, len: usize, is_aligned: bool) -> Result<Room, usize> {
        let index = self.index(step);
        if self.slot_uses[index] >= self.all_passed {
            self.await_readers(self.slot_uses[index])?;
        }
        if len <= INLINE && !is_aligned {
            let slot = &self.front(self.rank).slots[index];
            if len > BESIDE_FLAG {
                // Stores would take the lines back from the readers one after the other.
                slot.own(len);
            }
            let address = slot.inline.get().expose_provenance();
            self.last_inline = len;
            return Ok(Room { step, offset: IN_SLOT, address, len });
        }
        self.reserve_in_ring(step, len)
    }

    fn reserve_in_ring(&mut self, step: u32, len: usize) -> Result<Room, usize> {
        assert!(len <= MAX_POST, "the post is too long for the ring");
        let size = len.next_multiple_of(LINE);
        let wraps = self.ring_end % RING + size > RING;
        let start = if wraps { self.ring_end.next_multiple_of(RING) } else { self.ring_end };
        while let Some(&(position, oldest)) = self.ring_uses.front() {
            if position >= self.all_passed {
                if start + size - oldest <= RING {
                    break;
                }
                self.await_readers(position)?;
            }
            self.ring_uses.pop_front();
        }
        self.ring_uses.push_back((self.position(step), start));
        self.ring_end = start + size;
        let offset = start % RING;
        Ok(Room { step, offset: offset as u32, address: self.ring(self.rank) + offset, len })
    }

    #[inline(always)]
    fn ring(&self, rank: usize) -> usize {
        self.rings + rank * RING
    }

    /// Succeeds if every other rank has passed `position`, and otherwise names the slowest.
    #[inline(never)]
    fn await_readers(&mut self, position: u64) -> Result<(), usize> {
        let others = (0..self.size).filter(|&rank| rank != self.rank);
        // Pairs with the store in `pass`.
        let passed = others.map(|rank| (self.front(rank).reading.passed.load(Acquire), rank));
        let (least, slowest) = passed.min().expect("there are other ranks");
        (self.all_passed, self.awaited) = (self.all_passed.max(least), position);
        if position < self.all_passed { Ok(()) } else { Err(slowest) }
    }

    /// Copies into the start of a part of some [`Room`].
    #[inline(always)]
    pub fn fill(&mut self, room: Span, from: Span) {
        if from.len() <= 1024 { room.write(from.bytes()) } else { self.fill_long(room, from) }
    }

    fn fill_long(&mut self, room: Span, from: Span) {
        let (mut stores, distant) =
            (std::mem::take(&mut self.stores), (self.rank + self.size / 2) % self.size);
        stores.gauge(from.len(), || {
            let passed = self.front(distant).reading.passed.load(Relaxed);
            std::mem::replace(&mut self.last_gauged, passed) != passed
        });
        let start = std::ptr::with_exposed_provenance_mut(room.part(0, from.len()).address());
        // SAFETY: the room is host memory that only this rank uses until it is published.
        stores.copy(from.bytes(), unsafe { std::slice::from_raw_parts_mut(start, from.len()) });
        self.stores = stores;
    }

    /// Hands the other ranks what has been written into `room`.
    #[inline(always)]
    pub fn publish(&mut self, room: Room, form: Form, total: usize) {
        let index = self.index(room.step);
        self.slot_uses[index] = self.position(room.step);
        let slot = &self.front(self.rank).slots[index];
        slot.total.store(total as u64, Relaxed);
        let place = u64::from(room.offset) | (room.len as u64) << 32 | (form as u64) << 56;
        slot.place.store(place, Relaxed);
        let flag = self.stamp(room.step) << SIGNATURE_BITS | u64::from(self.signature);
        slot.flag.store(flag, Release);
        // A rank that only writes runs ahead of its readers, and then its rate counts.
        if room.offset != IN_SLOT && self.call <= self.last_read.load(Relaxed) + 2 {
            demote(std::ptr::without_provenance(room.address), room.len);
        }
    }

    /// What a rank has posted in a step of this call, if it has.
    #[inline(always)]
    pub fn read(&self, rank: usize, step: u32) -> Option<Post> {
        let slot = &self.front(rank).slots[self.index(step)];
        // Pairs with the store in `publish`.
        let flag = slot.flag.load(Acquire);
        if flag >> SIGNATURE_BITS != self.stamp(step) {
            return None;
        }
        self.last_read.store(self.call, Relaxed);
        let place = slot.place.load(Relaxed);
        let (offset, len) = (place as u32, (place >> 32) as usize % (1 << 24));
        let (address, room) = match offset {
            IN_SLOT => (slot.inline.get().expose_provenance(), INLINE),
            _ => (self.ring(rank) + offset as usize, RING.saturating_sub(offset as usize)),
        };
        let form =
            [Form::Data, Form::Listed, Form::Mapped, Form::Messages][(place >> 56) as usize % 4];
        let (signature, total) = (flag as u32 % (1 << SIGNATURE_BITS), slot.total.load(Relaxed));
        Some(Post { signature, form, total: total as usize, address, len: len.min(room) })
    }

    /// Asks for the ranks' slots of a step together, so that the cache misses overlap.
    #[inline(always)]
    pub fn fetch(&self, ranks: Range<usize>, step: u32) {
        ranks.for_each(|rank| prefetch(&self.front(rank).slots[self.index(step)]));
    }

    /// Asks for the other lines of a rank's slot that a post of `len` bytes fills. They then come
    /// with the flag, and not a cache miss after it.
    #[inline(always)]
    pub fn fetch_bytes(&self, rank: usize, step: u32, len: usize) {
        if (BESIDE_FLAG + 1..=INLINE).contains(&len) {
            self.front(rank).slots[self.index(step)].further_lines(len).for_each(prefetch);
        }
    }

    /// Says that this rank has read all that it will of the steps before this one.
    #[inline(always)]
    pub fn pass(&self, step: u32) {
        self.front(self.rank).reading.passed.store(self.position(step), Release);
    }

    /// Notes that every rank has posted in this call, and so has passed all earlier calls.
    #[inline(always)]
    pub fn note_all_here(&mut self) {
        self.all_passed = self.all_passed.max(self.position(0));
    }

    /// Says that this rank reads nothing more of this call.
    #[inline(always)]
    pub fn end(&self, has_given_up: bool) {
        let front = self.front(self.rank);
        if has_given_up {
            front.calm.given_up.store(self.call, Relaxed);
            // Pairs with the fence in `has_given_up`.
            fence(SeqCst);
        }
        front.reading.passed.store((self.call + 1) << STEP_BITS, Release);
        // The readers still have the line of the next call's slot from its last use.
        front.slots[self.index(1)].own(self.last_inline);
        if self.ring_uses.back().is_some_and(|&(position, _)| position == self.position(0)) {
            self.ready_ring();
        }
    }

    /// Takes back from the readers' caches the lines that a post like the last would need.
    fn ready_ring(&self) {
        let len = self.ring_uses.back().map_or(0, |&(_, start)| self.ring_end - start);
        if len > READY_UP_TO || self.stores.streams(len) {
            return;
        }
        for offset in (0..len).step_by(LINE) {
            let line = self.ring(self.rank) + (self.ring_end + offset) % RING;
            prefetch_for_write(std::ptr::without_provenance::<u8>(line));
        }
    }

    /// Whether a rank has yet to post in a step or, with no step, to make the room that was lacking.
    pub fn is_held_up_by(&self, rank: usize, step: Option<u32>) -> bool {
        match step {
            Some(step) => self.read(rank, step).is_none(),
            None => self.front(rank).reading.passed.load(Acquire) <= self.awaited,
        }
    }

    /// If a rank has left this call, whether it gave it up. All its posts can then be read.
    pub fn has_left(&self, rank: usize) -> Option<bool> {
        let has_left = self.front(rank).reading.passed.load(Acquire) >> STEP_BITS > self.call;
        has_left.then(|| self.has_given_up(rank))
    }

    /// If not, the rank's buffers were still the call's during all reads before this.
    #[inline(always)]
    pub fn has_given_up(&self, rank: usize) -> bool {
        fence(Acquire);
        self.front(rank).calm.given_up.load(Relaxed) >= self.call
    }

    /// Succeeds if every other rank has left this call, and otherwise names one that has not.
    pub fn await_all_left(&mut self) -> Result<(), usize> {
        self.await_readers(((self.call + 1) << STEP_BITS) - 1)
    }

    /// A rank whose first post in a call shows that it takes the call for another.
    pub fn find_dissent(&self, call: u64, signature: u32) -> Option<usize> {
        (0..self.size).find(|&rank| {
            let flag = self.front(rank).slots[call as usize % SLOTS].flag.load(Relaxed);
            flag >> SIGNATURE_BITS == call << 8 && flag as u32 % (1 << SIGNATURE_BITS) != signature
        })
    }

    /// Asks a rank to wake this one when it next posts or passes. Another look must follow.
    pub fn ask_to_be_woken(&self, by: usize) {
        self.front(by).calm.sleepers[self.rank / 64].fetch_or(1 << (self.rank % 64), SeqCst);
    }

    /// Calls `wake` for each rank that has asked. As with a ring's sleeper, the CPU may let this look
    /// pass the news before it, and the sleep's time-out then ends the wait.
    #[inline(always)]
    pub fn take_sleepers(&self, mut wake: impl FnMut(usize)) {
        compiler_fence(SeqCst);
        let words = &self.front(self.rank).calm.sleepers;
        if words.iter().fold(0, |any, word| any | word.load(Relaxed)) == 0 {
            return;
        }
        for (index, word) in words.iter().enumerate() {
            let mut bits = word.swap(0, SeqCst);
            while bits != 0 {
                wake(index * 64 + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
    }
}
