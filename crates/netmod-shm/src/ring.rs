//! A queue of records in shared memory, with one consumer and one or many producers.
//!
//! Each record takes one slot, a cache line that holds its flag and, if they fit, its bytes.
//! Longer records lie in a byte ring beside the slots. Flags are sequence numbers, so the consumer
//! never writes a slot, and producers read the consumer's position only when they seem out of room.
//!
//! Where producers are many, one may die between its reservation and its header. So a long record
//! there has its place in the byte ring written in its slot, and can be found after such a gap.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::Buffer;
use crate::layout::RING_SLOTS as SLOTS;
use crate::region::{
    Apart, Region, Shared, View, demote, is_amd, prefetch, prefetch_for_write, prefetch_lines,
};
use crate::streaming::Stores;
use crate::sync::AtomicU64;

const LINE: usize = 64;
const INLINE: usize = LINE - size_of::<u64>();
/// How many slots ahead a producer takes ownership. This up to doubles the message rate.
const SLOTS_AHEAD: u32 = 3;
/// How many slots ahead a consumer reads once it has found two records in a row.
const BURST_AHEAD: u32 = 4;
/// The longest record after which a producer readies the bytes of the next.
const READY_UP_TO: usize = 8448;
/// How much of a record the consumer asks for at once, so that it comes during the matching.
pub const FETCH_AHEAD: usize = 512;
/// The longest record whose lines are all asked for together with its slot.
const SHORT_RECORD: usize = 9 * LINE;
/// So many records in a row may each be waited for. More are a stream, whose rate counts.
const LONE_PUSHES: u32 = 2;
/// The most records that one `drain` takes.
const BATCH: u32 = 128;

/// The bytes that a ring needs before its byte ring.
pub const FRONT: usize = size_of::<Front>().next_multiple_of(4096);

/// What a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Packet,
    /// A part of a bulk fragment. These leave a quarter of the ring to packets.
    Cell,
    /// Says where a packet lies in the pool.
    Pooled,
}

#[repr(C, align(64))]
struct Slot {
    header: AtomicU64,
    body: UnsafeCell<[u8; INLINE]>,
}

#[repr(C)]
struct Front {
    slots: [Slot; SLOTS],
    consumed: Apart<AtomicU64>,
    among_many: Apart<AmongMany>,
}

/// What several producers share. It is one cache line, which the consumer seldom reads.
#[repr(C)]
struct AmongMany {
    reserved: AtomicU64,
    /// The consumer's position when one of them last ran out of room.
    consumed: AtomicU64,
}

// SAFETY: a body is written only between its reservation and its header, and read only after.
unsafe impl Sync for Front {}
// SAFETY: atomics and cells of bytes.
unsafe impl Shared for Front {}

/// How far a ring has got. Both counts wrap.
#[derive(Clone, Copy, Default)]
struct Position {
    slots: u32,
    bytes: u32,
}

impl Position {
    #[inline]
    fn from_word(word: u64) -> Self {
        Self { slots: word as u32, bytes: (word >> 32) as u32 }
    }

    #[inline]
    fn word(self) -> u64 {
        u64::from(self.slots) | u64::from(self.bytes) << 32
    }
}

/// How far a ring with many producers was reserved at some moment.
#[derive(Clone, Copy)]
pub struct Reserved(Position);

struct Ring {
    front: View<Front>,
    bytes: NonNull<u8>,
    capacity: u32,
}

// SAFETY: `bytes` lies in the region that `front` keeps mapped.
unsafe impl Send for Ring {}

impl Ring {
    fn new(region: &Arc<Region>, offset: usize, capacity: usize) -> Self {
        assert!(capacity.is_power_of_two());
        let bytes = region.at(offset + FRONT, capacity);
        Self { front: region.view(offset), bytes, capacity: capacity as u32 }
    }

    #[inline]
    fn slot(&self, count: u32) -> &Slot {
        &self.front.slots[count as usize % SLOTS]
    }

    /// The offset of the bytes of a record at `at`, and the position after it. Bytes never wrap.
    #[inline]
    fn place(&self, at: Position, len: usize) -> (usize, Position) {
        let slots = at.slots.wrapping_add(1);
        if len <= INLINE {
            return (0, Position { slots, ..at });
        }
        let len = len.next_multiple_of(LINE) as u32;
        assert!(len <= self.capacity / 2, "record too long for its ring");
        let offset = at.bytes & (self.capacity - 1);
        let (offset, skipped) =
            if offset + len > self.capacity { (0, self.capacity - offset) } else { (offset, 0) };
        (offset as usize, Position { slots, bytes: at.bytes.wrapping_add(skipped + len) })
    }

    /// The first byte of a record that `place` put at `offset`.
    #[inline]
    fn record(&self, slot: &Slot, offset: usize, len: usize) -> *mut u8 {
        if len <= INLINE {
            slot.body.get().cast()
        } else {
            self.bytes.as_ptr().wrapping_add(offset)
        }
    }
}

/// The writing end.
pub struct Producer {
    ring: Ring,
    source: u16,
    is_alone: bool,
    /// Just after this producer's last record.
    written: Position,
    /// The consumer's position when last read.
    consumed: Position,
    stores: Stores,
    pushes_since_arrival: u32,
}

impl Producer {
    /// If `is_alone`, the ring is new and gets no other producer.
    pub fn new(
        region: &Arc<Region>,
        offset: usize,
        capacity: usize,
        source: u16,
        is_alone: bool,
    ) -> Self {
        let ring = Ring::new(region, offset, capacity);
        let consumed = Position::from_word(ring.front.consumed.0.load(Acquire));
        Self {
            ring,
            source,
            is_alone,
            written: consumed,
            consumed,
            stores: Stores::default(),
            pushes_since_arrival: 0,
        }
    }

    /// Like [`Self::push_packet`], but only into one slot of a lane that is known to have room.
    #[inline]
    pub fn push_tiny(&mut self, head: &[u8], payload: &[u8]) -> bool {
        let (len, count) = (head.len() + payload.len(), self.written.slots);
        let is_full = count.wrapping_sub(self.consumed.slots) >= SLOTS as u32;
        if len > INLINE || is_full || !self.is_alone {
            return false;
        }
        let slot = self.ring.slot(count);
        let body = slot.body.get().cast::<u8>();
        // SAFETY: the slot was consumed, and its body holds `len` bytes.
        unsafe {
            copy_short(head, body);
            copy_short(payload, body.add(head.len()));
        }
        self.written.slots = count.wrapping_add(1);
        self.publish(slot, self.written, Kind::Packet, 0, len);
        prefetch_for_write(self.ring.slot(self.written.slots.wrapping_add(SLOTS_AHEAD)));
        true
    }

    /// Appends `head` and `payload` as one record, unless there is no room.
    #[inline]
    pub fn push_packet(&mut self, head: &[u8], payload: &[u8]) -> bool {
        self.push(Kind::Packet, head, payload.len(), |stores, to| stores.copy(payload, to))
    }

    /// Appends `head` and the `len` bytes of `from` at `offset`, unless there is no room.
    pub fn push_cell(&mut self, head: &[u8], from: &Buffer, offset: usize, len: usize) -> bool {
        self.push(Kind::Cell, head, len, |stores, to| stores.pack(from, offset, to))
    }

    /// Appends a few bytes about a bulk fragment or a pooled packet, unless there is no room.
    pub fn push_note(&mut self, kind: Kind, note: &[u8]) -> bool {
        self.push(kind, note, 0, |_, _| {})
    }

    #[inline]
    fn push(
        &mut self,
        kind: Kind,
        head: &[u8],
        payload_len: usize,
        fill: impl FnOnce(&mut Stores, &mut [u8]),
    ) -> bool {
        assert!(head.len() <= LINE, "head too long");
        // Long payloads start on a cache line, where copies run fastest.
        let padding = if payload_len < 1024 { 0 } else { head.len().wrapping_neg() % LINE };
        let len = padding + head.len() + payload_len;
        self.stores.gauge(payload_len, || {
            let now = Position::from_word(self.ring.front.consumed.0.load(Acquire));
            std::mem::replace(&mut self.consumed, now).word() != now.word()
        });
        let Some((offset, end)) = self.reserve(kind, len) else { return false };
        let slot = self.ring.slot(end.slots.wrapping_sub(1));
        let start = self.ring.record(slot, offset, len);
        if len > INLINE && len <= SHORT_RECORD {
            // Stores would take the lines from the consumer one after the other.
            prefetch_for_write(slot);
            (0..len).step_by(LINE).for_each(|line| prefetch_for_write(start.wrapping_add(line)));
        }
        // SAFETY: the `len` bytes at `start` are reserved for this record and were consumed.
        unsafe {
            copy_short(head, start.add(padding));
            let payload = start.add(padding + head.len());
            fill(&mut self.stores, std::slice::from_raw_parts_mut(payload, payload_len));
        }
        if !self.is_alone && len > INLINE {
            let first_byte = end.bytes.wrapping_sub(len.next_multiple_of(LINE) as u32);
            // SAFETY: the slot is reserved, and a long record leaves its body unused.
            unsafe { slot.body.get().cast::<u32>().write(first_byte) };
        }
        self.publish(slot, end, kind, padding, len);
        self.written = end;
        let is_awaited = self.pushes_since_arrival < LONE_PUSHES;
        self.pushes_since_arrival += u32::from(is_awaited);
        if len > INLINE && is_awaited {
            demote(start, len);
        }
        if self.is_alone {
            prefetch_for_write(self.ring.slot(end.slots.wrapping_add(SLOTS_AHEAD)));
            if len > INLINE && len <= READY_UP_TO {
                self.ready_next(len);
            }
        }
        true
    }

    /// Reserves a record and never writes it, as a producer that dies does.
    #[cfg(test)]
    pub fn abandon(&mut self, len: usize) -> bool {
        self.reserve(Kind::Packet, len).is_some()
    }

    /// Says that the producer has received something, so that its next records are likely to be waited for.
    #[inline]
    pub fn note_arrival(&mut self) {
        self.pushes_since_arrival = 0;
    }

    /// Hands the consumer the record that ends at `end`.
    #[inline]
    fn publish(&self, slot: &Slot, end: Position, kind: Kind, padding: usize, len: usize) {
        let header = u64::from(end.slots as u16)
            | u64::from(self.source) << 16
            | (padding as u64) << 32
            | (kind as u64) << 38
            | (len as u64) << 40;
        slot.header.store(header, Release);
    }

    /// Takes back from the consumer's cache the lines that a record of `len` bytes would need.
    pub fn ready_next(&self, len: usize) {
        let (offset, end) = self.ring.place(self.written, len);
        if self.fits(Kind::Packet, end) && !self.stores.streams(len) {
            for line in (offset..offset + len).step_by(LINE) {
                prefetch_for_write(self.ring.bytes.as_ptr().wrapping_add(line));
            }
        }
    }

    #[inline]
    fn reserve(&mut self, kind: Kind, len: usize) -> Option<(usize, Position)> {
        if self.is_alone {
            let (offset, end) = self.ring.place(self.written, len);
            return (self.fits(kind, end) || self.fits_now(kind, end)).then_some((offset, end));
        }
        self.reserve_among_many(kind, len)
    }

    fn reserve_among_many(&mut self, kind: Kind, len: usize) -> Option<(usize, Position)> {
        // Reading the line first would fetch it twice.
        prefetch_for_write(&self.ring.front.among_many);
        loop {
            let AmongMany { reserved, consumed } = &self.ring.front.among_many.0;
            // Others may have wrapped the counts since this producer's own last look.
            let (at, known) = (reserved.load(Acquire), consumed.load(Acquire));
            let (offset, end) = self.ring.place(Position::from_word(at), len);
            self.consumed = Position::from_word(known);
            let fits = self.fits(kind, end) || self.fits_now(kind, end);
            let AmongMany { reserved, consumed } = &self.ring.front.among_many.0;
            if self.consumed.word() != known {
                let _ = consumed.compare_exchange(known, self.consumed.word(), Release, Relaxed);
            }
            if !fits && reserved.load(Relaxed) == at {
                return None;
            }
            if fits && reserved.compare_exchange(at, end.word(), Release, Relaxed).is_ok() {
                return Some((offset, end));
            }
        }
    }

    #[inline]
    fn fits(&self, kind: Kind, end: Position) -> bool {
        let quarters = if kind == Kind::Cell { 3 } else { 4 };
        end.slots.wrapping_sub(self.consumed.slots) <= SLOTS as u32 / 4 * quarters
            && end.bytes.wrapping_sub(self.consumed.bytes) <= self.ring.capacity / 4 * quarters
    }

    fn fits_now(&mut self, kind: Kind, end: Position) -> bool {
        self.consumed = Position::from_word(self.ring.front.consumed.0.load(Acquire));
        self.fits(kind, end)
    }

    /// The consumer's position, to be compared with another reading.
    pub fn consumed(&self) -> u64 {
        self.ring.front.consumed.0.load(Acquire)
    }

    /// What `consumed` was when a push last failed, or later.
    pub fn consumed_when_full(&self) -> u64 {
        self.consumed.word()
    }

    /// Whether the consumer is known to have taken all of this producer's records.
    pub fn is_drained(&self) -> bool {
        let pending = self.written.slots.wrapping_sub(Position::from_word(self.consumed()).slots);
        pending == 0 || pending > SLOTS as u32
    }
}

/// Copies up to a cache line of bytes without a call.
///
/// # Safety
/// `from` is no longer than that, and `to` is valid for writing as many bytes, outside `from`.
#[inline(always)]
unsafe fn copy_short(from: &[u8], to: *mut u8) {
    let (start, len) = (from.as_ptr(), from.len());
    // SAFETY: each arm's width is at most `len`, and at least half of it.
    let both_ends = |width: usize| unsafe {
        to.copy_from_nonoverlapping(start, width);
        to.add(len - width).copy_from_nonoverlapping(start.add(len - width), width);
    };
    if (8..=16).contains(&len) {
        both_ends(8);
    } else if len >= 32 {
        both_ends(32);
    } else if len >= 16 {
        both_ends(16);
    } else if len >= 4 {
        both_ends(4);
    } else if len >= 2 {
        both_ends(2);
    } else if len == 1 {
        both_ends(1);
    }
}

/// The reading end, of which a ring has one.
pub struct Consumer {
    ring: Ring,
    next: Position,
    /// The length of the last record, if the lines of another such are fetched while it is awaited.
    likely_len: usize,
    longest_likely: usize,
}

impl Consumer {
    pub fn new(region: &Arc<Region>, offset: usize, capacity: usize) -> Self {
        // Such lines then come with the flag, which takes a fifth off the latency on an EPYC. A Xeon's
        // producer loses more by having to take them back.
        let longest_likely = if is_amd() { SHORT_RECORD } else { 0 };
        let (ring, next) = (Ring::new(region, offset, capacity), Position::default());
        Self { ring, next, likely_len: 0, longest_likely }
    }

    #[inline]
    fn header(&self) -> Option<u64> {
        self.header_at(self.next.slots)
    }

    #[inline]
    fn header_at(&self, count: u32) -> Option<u64> {
        let header = self.ring.slot(count).header.load(Acquire);
        (header as u16 == count.wrapping_add(1) as u16).then_some(header)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.header().is_none()
    }

    /// How far the ring is reserved, if its next record has been reserved among many and not written.
    pub fn held_up(&self) -> Option<Reserved> {
        let reserved = Position::from_word(self.ring.front.among_many.0.reserved.load(Acquire));
        (reserved.slots != self.next.slots && self.is_empty()).then_some(Reserved(reserved))
    }

    /// Steps over the next record if it lies before `end` and is unwritten, and says whether it did.
    /// Every producer that has reserved a record before `end` must have written it or died.
    pub fn pass_abandoned(&mut self, Reserved(end): Reserved) -> bool {
        let ahead = end.slots.wrapping_sub(self.next.slots);
        if ahead == 0 || ahead > SLOTS as u32 || !self.is_empty() {
            return false;
        }
        let is_long =
            |&count: &u32| self.header_at(count).is_some_and(|it| it >> 40 > INLINE as u64);
        let next_long = (1..ahead).map(|step| self.next.slots.wrapping_add(step)).find(is_long);
        // SAFETY: its header says that the slot is written.
        let first_byte = |count| unsafe { self.ring.slot(count).body.get().cast::<u32>().read() };
        let bytes = next_long.map_or(end.bytes, first_byte);
        self.next = Position { slots: self.next.slots.wrapping_add(1), bytes };
        self.ring.front.consumed.0.store(self.next.word(), Release);
        true
    }

    /// Hands a bounded number of records to `take`, each with its source, until it says that it has
    /// enough. Returns whether any came.
    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(Kind, usize, &[u8]) -> bool) -> bool {
        if self.likely_len != 0 {
            let offset = (self.next.bytes & (self.ring.capacity - 1)) as usize;
            prefetch_lines(self.ring.bytes.as_ptr().wrapping_add(offset), self.likely_len);
        }
        let Some(mut header) = self.header() else { return false };
        let first = self.next;
        loop {
            let record = self.advance(header);
            let kind = match header >> 38 & 3 {
                0 => Kind::Packet,
                1 => Kind::Cell,
                _ => Kind::Pooled,
            };
            // SAFETY: its header says that the record is written, and no producer touches it until
            // `consumed` passes it.
            let has_enough = take(kind, usize::from((header >> 16) as u16), unsafe { &*record });
            self.ring.front.consumed.0.store(self.next.word(), Release);
            // A look at the next slot would take its line from the producer just before it writes.
            if has_enough {
                return true;
            }
            // After a full packet, the caller gets to post the receive for the next one.
            if kind == Kind::Packet && record.len() >= crate::EAGER {
                break;
            }
            match self.header() {
                Some(next) if !self.has_had_enough_since(first) => header = next,
                _ => break,
            }
            let is_second = self.next.slots.wrapping_sub(first.slots) == 1;
            for ahead in if is_second { 1 } else { BURST_AHEAD }..=BURST_AHEAD {
                prefetch(self.ring.slot(self.next.slots.wrapping_add(ahead)));
            }
        }
        // The look past the next record should not cost its receiver a cache miss.
        prefetch(self.ring.slot(self.next.slots.wrapping_add(1)));
        true
    }

    #[inline]
    fn has_had_enough_since(&self, first: Position) -> bool {
        self.next.slots.wrapping_sub(first.slots) >= BATCH
            || self.next.bytes.wrapping_sub(first.bytes) >= self.ring.capacity
    }

    /// Steps over the record with this header, and returns its bytes, which lie inside the ring.
    #[inline]
    fn advance(&mut self, header: u64) -> *const [u8] {
        let len = (header >> 40) as usize;
        self.likely_len = if len > INLINE && len <= self.longest_likely { len } else { 0 };
        if len <= INLINE {
            let body = self.ring.slot(self.next.slots).body.get();
            self.next.slots = self.next.slots.wrapping_add(1);
            return std::ptr::slice_from_raw_parts(body.cast(), len);
        }
        let padding = ((header >> 32) as usize % LINE).min(len);
        let (offset, end) = self.ring.place(self.next, len);
        let start = self.ring.bytes.as_ptr().wrapping_add(offset);
        prefetch_lines(start, len.min(FETCH_AHEAD));
        self.next = end;
        std::ptr::slice_from_raw_parts(start.wrapping_add(padding), len - padding)
    }
}
