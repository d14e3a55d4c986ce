//! Gathers each peer's packets into messages, in a fixed set of buffers, and sends them in order.

use std::collections::VecDeque;

use rankwire_core::{Fault, PeerMap, Posted};

use crate::link::{Link, Peer, Sent};
use crate::message::{self, CAPACITY, GRID, Header, PREFIX};
use crate::share::Share;

/// Many small buffers let a rank talk to many peers at once. One holds a 4 KiB payload.
const SMALL: usize = 4096 + GRID;
const SMALL_SLOTS: usize = 192;
const LARGE_SLOTS: usize = 32;

/// How often a connection's first message is sent again before its peer is taken for dead.
const MOST_RETRIES: u8 = 8;

/// A buffer. Its number is also that of its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Slot(usize);

impl Slot {
    fn is_large(self) -> bool {
        self.0 < LARGE_SLOTS
    }

    fn capacity(self) -> usize {
        if self.is_large() { CAPACITY } else { SMALL }
    }

    fn offset(self) -> usize {
        GRID / 2 + self.0.min(LARGE_SLOTS) * CAPACITY + self.0.saturating_sub(LARGE_SLOTS) * SMALL
    }
}

/// A message that the provider has not taken yet.
#[derive(Clone, Copy)]
struct Message {
    slot: Slot,
    len: usize,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<Message>,
    sequence: u32,
    /// The slots that are queued or pending.
    held: usize,
    /// The message that is pending on an [untried](Link::is_untried) connection. Others wait.
    first: Option<Message>,
    retries: u8,
    is_listed: bool,
    is_lost: bool,
}

/// The sending half of the packet path. It has the first operations and bytes of the arena.
pub(crate) struct Outbox {
    queues: PeerMap<Queue>,
    /// The slots that are pending with lost peers, and may stay so.
    stranded: usize,
    /// The peers that may have messages queued.
    listed: Vec<usize>,
    /// Stacks, so that the buffer used next is still in the cache.
    free_small: Vec<Slot>,
    free_large: Vec<Slot>,
    pending: [Sent; Self::OPERATIONS],
    places: Share,
    /// Whether anything has changed since the last flush.
    is_stale: bool,
}

impl Outbox {
    pub const OPERATIONS: usize = LARGE_SLOTS + SMALL_SLOTS;
    pub const BYTES: usize = GRID / 2 + LARGE_SLOTS * CAPACITY + SMALL_SLOTS * SMALL;

    /// An outbox with at most `places` sends pending.
    pub fn new(rank: u32, peers: usize, places: usize) -> Self {
        Self {
            places: Share::new(places, peers),
            is_stale: false,
            queues: PeerMap::around(rank, peers),
            stranded: 0,
            listed: Vec::new(),
            free_small: (LARGE_SLOTS..Self::OPERATIONS).rev().map(Slot).collect(),
            free_large: (0..LARGE_SLOTS).rev().map(Slot).collect(),
            pending: [Sent::default(); Self::OPERATIONS],
        }
    }

    pub fn is_drained(&self) -> bool {
        self.free_small.len() + self.free_large.len() + self.stranded == Self::OPERATIONS
    }

    /// Whether packets wait for a flush or for the provider.
    pub fn has_queued(&self) -> bool {
        !self.listed.is_empty()
    }

    /// Whether a flush could send something that the last one did not.
    pub fn needs_flush(&self) -> bool {
        self.is_stale && self.has_queued()
    }

    /// Copies in a packet that is within the limits.
    #[inline]
    pub fn push(
        &mut self,
        link: &mut Link,
        peer: usize,
        head: &[u8],
        payload: &[u8],
    ) -> Result<Posted, Fault> {
        link.address_of(peer)?;
        let needed = PREFIX + head.len() + payload.len();
        if !self.make_room(link, peer, needed)? {
            return Ok(Posted::Busy);
        }
        let last = self.queues[peer].messages.back_mut().expect("room was made");
        let start = last.slot.offset() + last.len;
        // SAFETY: a queued message has not been posted.
        message::write_packet(
            unsafe { link.arena.bytes_mut(start..start + needed) },
            head,
            payload,
        );
        last.len += needed;
        self.is_stale = true;
        if last.len + needed > CAPACITY {
            // Another such packet would not fit, so the peer may as well start on these.
            self.flush_peer(link, peer)?;
        }
        Ok(Posted::Taken)
    }

    /// Sees to it that the peer's last message has room for `needed` more bytes, if it can.
    #[inline]
    fn make_room(&mut self, link: &mut Link, peer: usize, needed: usize) -> Result<bool, Fault> {
        if let Some(&Message { slot, len }) = self.queues[peer].messages.back() {
            if len + needed <= slot.capacity() {
                return Ok(true);
            }
            if len + needed <= CAPACITY
                && let Some(large) = self.take(peer, len + needed)
            {
                // SAFETY: one slot is queued and the other was free.
                unsafe { link.arena.copy(slot.offset()..slot.offset() + len, large.offset()) };
                self.queues[peer].messages.back_mut().expect("seen above").slot = large;
                self.give_back(peer, slot);
                return Ok(true);
            }
            self.flush_peer(link, peer)?;
        }
        let Some(slot) = self.take(peer, Header::LEN + needed) else { return Ok(false) };
        self.queues[peer].messages.push_back(Message { slot, len: Header::LEN });
        self.list(peer);
        Ok(true)
    }

    #[inline]
    fn list(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.queues[peer].is_listed, true) {
            self.listed.push(peer);
        }
    }

    /// Tries the connection to a peer with an empty message, unless another is doing so.
    #[cold]
    pub fn try_connection(&mut self, link: &mut Link, peer: usize) -> Result<(), Fault> {
        if self.queues[peer].held == 0 && !link.peer(peer)?.is_lost {
            self.make_room(link, peer, 0)?;
        }
        self.flush_peer(link, peer).map(drop)
    }

    /// Queues a failed message again if it was its connection's first. Returns whether it did.
    #[cold]
    pub fn retry(&mut self, link: &mut Link, operation: usize) -> Result<bool, Fault> {
        let peer = self.peer_of(operation);
        let queue = &mut self.queues[peer];
        let may_retry = queue.retries < MOST_RETRIES && !link.peer(peer)?.is_lost;
        let Some(message) = queue.first.take_if(|_| may_retry) else { return Ok(false) };
        queue.messages.push_front(message);
        (queue.sequence, queue.retries) = (0, queue.retries + 1);
        self.list(peer);
        self.places.give_back(peer);
        self.is_stale = true;
        link.forget_sent(peer).map(|()| true)
    }

    /// The last half of the slots go one to a peer, so that slow peers cannot starve the others.
    #[inline]
    fn take(&mut self, peer: usize, len: usize) -> Option<Slot> {
        let (free, all) = match len {
            ..=SMALL => (&mut self.free_small, SMALL_SLOTS),
            _ => (&mut self.free_large, LARGE_SLOTS),
        };
        let held = &mut self.queues[peer].held;
        let reserved = if *held == 0 { 0 } else { all / 2 };
        if free.len() <= reserved {
            return None;
        }
        *held += 1;
        free.pop()
    }

    #[inline]
    fn give_back(&mut self, peer: usize, slot: Slot) {
        self.queues[peer].held -= 1;
        if slot.is_large() { &mut self.free_large } else { &mut self.free_small }.push(slot);
    }

    /// Offers the provider all that is queued. Returns whether it took anything.
    #[inline]
    pub fn flush(&mut self, link: &mut Link) -> Result<bool, Fault> {
        let (mut moved, mut kept) = (false, 0);
        for index in 0..self.listed.len() {
            let peer = self.listed[index];
            moved |=
                self.flush_peer(link, peer).or_else(|it| link.blame(peer, it).map(|_| true))?;
            let queue = &mut self.queues[peer];
            queue.is_listed = !queue.messages.is_empty();
            if queue.is_listed {
                self.listed[kept] = peer;
                kept += 1;
            }
        }
        self.listed.truncate(kept);
        self.is_stale = false;
        Ok(moved)
    }

    /// Offers the provider what is queued for one peer. Returns whether it took anything.
    pub fn flush_peer(&mut self, link: &mut Link, peer: usize) -> Result<bool, Fault> {
        let (sender, &mut Peer { received, our_proof: proof, .. }) = (link.rank, link.peer(peer)?);
        let mut moved = false;
        while let Queue { messages, first: None, .. } = &self.queues[peer]
            && let Some(&Message { slot, len }) = messages.front()
        {
            let (offset, sequence) = (slot.offset(), self.queues[peer].sequence);
            // SAFETY: a queued message has not been posted.
            let room = unsafe { link.arena.bytes_mut(offset..offset + Header::LEN) };
            Header { sender, sequence, received, proof }.write(room);
            if link.can_inject(peer, len)? {
                // SAFETY: no receive is ever posted for these slots.
                if unsafe { link.inject(peer, offset, len) }? == Posted::Busy {
                    break;
                }
                self.give_back(peer, slot);
            } else if !self.places.admits(peer) {
                break;
            } else {
                // SAFETY: the slot is in no queue and on no stack until `complete`.
                match unsafe { link.send(slot.0, link.buffer(offset, len), peer, None) }? {
                    Some(sent) => self.pending[slot.0] = sent,
                    None => break,
                }
                self.places.take(peer);
                self.queues[peer].first = link.is_untried(peer).then_some(Message { slot, len });
            }
            let queue = &mut self.queues[peer];
            queue.messages.pop_front();
            queue.sequence = sequence.wrapping_add(1);
            moved = true;
        }
        Ok(moved)
    }

    /// Throws away what is queued for a lost peer, and no longer waits for what is pending.
    pub fn forsake(&mut self, link: &mut Link, peer: usize) {
        while let Some(Message { slot, .. }) = self.queues[peer].messages.pop_front() {
            self.give_back(peer, slot);
        }
        self.listed.retain(|&other| other != peer);
        self.queues[peer].is_lost = true;
        self.stranded += self.queues[peer].held;
        link.watch.taken(peer);
    }

    /// The peer of a pending operation.
    pub fn peer_of(&self, operation: usize) -> usize {
        self.pending[operation].peer
    }

    #[inline]
    pub fn complete(&mut self, link: &mut Link, operation: usize) -> Result<(), Fault> {
        let sent = self.pending[operation];
        self.give_back(sent.peer, Slot(operation));
        self.queues[sent.peer].first = None;
        self.stranded -= usize::from(self.queues[sent.peer].is_lost);
        self.places.give_back(sent.peer);
        self.is_stale = true;
        link.finish(sent)
    }
}
