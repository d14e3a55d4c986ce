//! Buffers for long packets, which pass to the receiver with the packet.
//!
//! A ring moves each cache line twice: to the reader, and back when the writer comes round again.
//! A rank that sends in a buffer which it has just read finds the lines in its own cache, so where
//! traffic goes both ways they move only once. Nobody waits for a buffer: without one, a packet
//! takes the ring, as all of a one-way stream does.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Pod, Zeroable};
use rankwire_core::{MAX_HEAD, copy_bytes};

use crate::EAGER;
use crate::layout::{POOL_BUFFER, POOL_BUFFERS};
use crate::node::Node;
use crate::region::prefetch_lines;
use crate::ring::FETCH_AHEAD;

/// Shorter packets are faster in a ring, whose lines the writer takes back while it waits.
const SHORTEST: usize = 1 << 10;

/// A payload starts on a buffer's second cache line, and its head lies just before it.
const PAYLOAD_AT: usize = 64;
const _: () = assert!(MAX_HEAD <= PAYLOAD_AT && PAYLOAD_AT + EAGER <= POOL_BUFFER);

/// Names a buffer: the member in whose part of the segment it lies, and its place there.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BufferId {
    home: u16,
    index: u16,
}

impl BufferId {
    fn start(self, node: &Node) -> NonNull<u8> {
        let offset = node.layout.pool_buffer(self.home.into(), self.index.into());
        node.segment.at(offset, POOL_BUFFER)
    }
}

/// The record that stands for a packet in a buffer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pooled {
    buffer: BufferId,
    head: u16,
    payload: u16,
}

pub struct EagerPool {
    /// The buffers that this rank has received, oldest first, each with the length that it has read.
    held: Vec<(usize, BufferId)>,
    /// The lengths of the latest long packets that came in a ring and have had no reply.
    unanswered: Vec<usize>,
    /// A bit for each of this member's own buffers that nobody holds.
    idle: u32,
}

impl EagerPool {
    pub fn new() -> Self {
        Self {
            held: Vec::with_capacity(POOL_BUFFERS),
            unanswered: Vec::with_capacity(POOL_BUFFERS),
            idle: (1 << POOL_BUFFERS) - 1,
        }
    }

    /// Copies a packet into a buffer, if one of about its length has lately arrived.
    #[inline]
    pub fn fill(&mut self, node: &Node, head: &[u8], payload: &[u8]) -> Option<Pooled> {
        assert!(head.len() <= MAX_HEAD && payload.len() <= EAGER, "packet beyond the limits");
        let len = payload.len();
        let buffer = (len >= SHORTEST).then(|| self.take(node, len))??;
        // SAFETY: only this rank holds the buffer, which has room for both parts.
        unsafe {
            let start = buffer.start(node).as_ptr().add(PAYLOAD_AT);
            start.sub(head.len()).copy_from_nonoverlapping(head.as_ptr(), head.len());
            copy_bytes(payload.as_ptr(), start, len);
        }
        Some(Pooled { buffer, head: head.len() as u16, payload: len as u16 })
    }

    /// A buffer whose lines are in this rank's cache, or else one that will be after a reply.
    fn take(&mut self, node: &Node, len: usize) -> Option<BufferId> {
        let suits = |arrived: usize| (len - len / 4..=2 * len).contains(&arrived);
        if let Some(place) = self.held.iter().rposition(|it| suits(it.0)) {
            return Some(self.held.remove(place).1);
        }
        self.unanswered.remove(self.unanswered.iter().rposition(|&it| suits(it))?);
        self.take_idle(node).or_else(|| (!self.held.is_empty()).then(|| self.held.remove(0).1))
    }

    fn take_idle(&mut self, node: &Node) -> Option<BufferId> {
        let returned = &node.members[node.me].header.returned_buffers.0;
        if self.idle == 0 && returned.load(Relaxed) != 0 {
            // Pairs with the update in `keep`.
            self.idle = returned.swap(0, Acquire);
        }
        let index = (self.idle != 0).then(|| self.idle.trailing_zeros())?;
        self.idle &= !(1 << index);
        Some(BufferId { home: node.me as u16, index: index as u16 })
    }

    /// Keeps the buffer of a packet that has been read, or whose record found no room. A rank that
    /// receives more than it sends gives the oldest back to its home.
    pub fn keep(&mut self, node: &Node, packet: Pooled) {
        if self.held.len() == POOL_BUFFERS {
            let (_, BufferId { home, index }) = self.held.remove(0);
            node.members[usize::from(home)].header.returned_buffers.0.fetch_or(1 << index, Release);
        }
        self.held.push((packet.payload.into(), packet.buffer));
    }

    /// Shows `read` the packet that a record stands for, and keeps its buffer.
    #[inline]
    pub fn open<T>(&mut self, node: &Node, record: &[u8], read: impl FnOnce(&[u8]) -> T) -> T {
        let packet: Pooled = bytemuck::pod_read_unaligned(record);
        let (head, payload) = (usize::from(packet.head), usize::from(packet.payload));
        assert!(head <= MAX_HEAD && payload <= EAGER, "packet beyond the limits");
        let start = packet.buffer.start(node).as_ptr();
        prefetch_lines(start, FETCH_AHEAD);
        // SAFETY: the packet lies inside the buffer, which its record has passed to this rank.
        let outcome = read(unsafe {
            std::slice::from_raw_parts(start.add(PAYLOAD_AT - head), head + payload)
        });
        self.keep(node, packet);
        outcome
    }

    /// Notes a packet that came in a ring, so that a reply may put a buffer into circulation.
    #[inline(always)]
    pub fn note_in_ring(&mut self, len: usize) {
        if len >= SHORTEST {
            if self.unanswered.len() == POOL_BUFFERS {
                self.unanswered.remove(0);
            }
            self.unanswered.push(len);
        }
    }
}
