//! Shares out the bounded host memory that GPU data passes through.

use std::collections::VecDeque;

use crate::Span;

const ALIGNMENT: usize = 256;
/// Every range starts this far past a multiple of [`ALIGNMENT`]. On Zen 3 a copy is 14 times slower
/// if its target's page offset is 1 to 31 bytes past its source's, and large buffers of users start
/// just past a page.
const SKEW: usize = 128;

/// A range lent by an [`Arena`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease<A> {
    pub span: Span<A>,
    ticket: u64,
}

/// Lends small ranges in ring order. They may come back in any order.
pub(crate) struct Arena<A> {
    memory: Span<A>,
    /// The start of each lease still in the ring, oldest first, and whether it is back.
    leases: VecDeque<(usize, bool)>,
    first_ticket: u64,
    end: usize,
}

impl<A: Copy> Arena<A> {
    fn new(memory: Span<A>) -> Self {
        Self { memory, leases: VecDeque::new(), first_ticket: 0, end: 0 }
    }

    pub fn lease(&mut self, len: usize) -> Option<Lease<A>> {
        let size = len.next_multiple_of(ALIGNMENT);
        let start = match self.leases.front() {
            None => 0,
            Some(&(oldest, _)) if self.end <= oldest => {
                (self.end + size <= oldest).then_some(self.end)?
            }
            Some(_) if self.end + size <= self.memory.len() => self.end,
            Some(&(oldest, _)) => (size <= oldest).then_some(0)?,
        };
        let ticket = self.first_ticket + self.leases.len() as u64;
        self.leases.push_back((start, false));
        self.end = start + size;
        Some(Lease { span: self.memory.part(start, len), ticket })
    }

    pub fn leases(&self) -> usize {
        self.leases.len()
    }

    pub fn give_back(&mut self, lease: Lease<A>) {
        self.leases[(lease.ticket - self.first_ticket) as usize].1 = true;
        while self.leases.front().is_some_and(|&(_, is_back)| is_back) {
            self.leases.pop_front();
            self.first_ticket += 1;
        }
    }
}

/// The staging memory of one direction.
pub(crate) struct Pool<A> {
    /// For messages that fit a packet.
    pub arena: Arena<A>,
    /// Free chunks for fragments. The last one is the likeliest to be in cache.
    pub chunks: Vec<Span<A>>,
    /// The chunks that [`Self::take`] has handed out parts of, oldest first.
    shared: Vec<Shared<A>>,
}

/// A chunk that holds one fragment or several.
struct Shared<A> {
    chunk: Span<A>,
    used: usize,
    fragments: usize,
}

impl<A: Copy> Pool<A> {
    /// Room for a fragment that fits a chunk. Short ones share, so that more can be under way.
    pub fn take(&mut self, len: usize) -> Option<Span<A>> {
        if self.shared.last().is_none_or(|last| last.used + len > last.chunk.len()) {
            self.shared.push(Shared { chunk: self.chunks.pop()?, used: 0, fragments: 0 });
        }
        let last = self.shared.last_mut()?;
        let room = last.chunk.part(last.used, len);
        (last.used, last.fragments) =
            (last.used + len.next_multiple_of(ALIGNMENT), last.fragments + 1);
        Some(room)
    }

    /// Undoes [`Self::take`].
    pub fn give_back(&mut self, room: Span<A>) {
        let holds =
            |it: &Shared<A>| room.address().wrapping_sub(it.chunk.address()) < it.chunk.len();
        let place = self.shared.iter().position(holds).expect("the room was taken here");
        self.shared[place].fragments -= 1;
        if self.shared[place].fragments == 0 {
            self.chunks.push(self.shared.remove(place).chunk);
        }
    }
}

/// Sending and receiving never share memory, so neither can starve the other.
pub(crate) struct Staging<A> {
    pub memory: Span<A>,
    pub outward: Pool<A>,
    pub inward: Pool<A>,
}

impl<A: Copy> Staging<A> {
    pub fn bytes_needed(chunk: usize, chunks: usize, arena: usize) -> usize {
        2 * (ALIGNMENT + arena + chunk.next_multiple_of(ALIGNMENT) * chunks)
    }

    /// An arena of about `wanted` bytes that holds two of the largest messages.
    pub fn arena_size(wanted: usize, largest: usize) -> usize {
        wanted.next_multiple_of(ALIGNMENT).max(2 * largest.next_multiple_of(ALIGNMENT))
    }

    pub fn new(memory: Span<A>, chunk: usize, chunks: usize, arena: usize) -> Self {
        let pool = |start: usize| Pool {
            arena: Arena::new(memory.part(start, arena)),
            chunks: (0..chunks)
                .rev()
                .map(|n| memory.part(start + arena + n * chunk.next_multiple_of(ALIGNMENT), chunk))
                .collect(),
            shared: Vec::new(),
        };
        Self { memory, outward: pool(SKEW), inward: pool(memory.len() / 2 + SKEW) }
    }
}
