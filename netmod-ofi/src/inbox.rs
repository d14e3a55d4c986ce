//! Keeps receives posted for messages, and delivers their packets in the order of sending.
//!
//! A message without the proof of a peer is dropped.

use rankwire_core::{Fault, Posted, Sink};

use crate::link::Link;
use crate::message::{self, CAPACITY, Header};
use crate::outbox::Outbox;

/// A message that has completed before an earlier one of its sender.
///
/// It keeps its slot. The earlier one has a slot already, since receives are matched in order.
struct Early {
    header: Header,
    slot: usize,
    len: usize,
}

/// The receiving half of the packet path. Its operations and bytes follow those of the outbox.
pub(crate) struct Inbox {
    /// The sequence number that is due from each peer.
    due: Vec<u32>,
    early: Vec<Early>,
    unposted: Vec<usize>,
}

impl Inbox {
    pub const OPERATIONS: usize = 48;
    pub const BYTES: usize = Self::OPERATIONS * CAPACITY;
    pub const FIRST_OPERATION: usize = Outbox::OPERATIONS;

    /// An inbox that uses `slots` receives, none of them posted yet.
    pub fn new(peers: usize, slots: usize) -> Self {
        Self { due: vec![0; peers], early: Vec::new(), unposted: (0..slots).rev().collect() }
    }

    /// Whether a receive awaits a retry.
    pub fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Posts a receive for every idle slot that the provider takes.
    #[inline]
    pub fn post(&mut self, link: &mut Link) -> Result<(), Fault> {
        while let Some(&slot) = self.unposted.last() {
            let buffer = link.buffer(offset(slot), CAPACITY);
            // If the receive fails, the last message's proof must not vouch for it.
            // SAFETY: the slot is idle.
            unsafe { link.arena.bytes_mut(offset(slot)..offset(slot) + Header::LEN) }.fill(0);
            // SAFETY: the slot is idle, and is not read until `complete`.
            match unsafe { link.fabric.receive(Self::FIRST_OPERATION + slot, buffer, None) } {
                Ok(Posted::Taken) => self.unposted.pop(),
                Ok(Posted::Busy) => break,
                Err(code) => return Err(link.fabric.fault("post a receive", code)),
            };
        }
        Ok(())
    }

    #[inline]
    pub fn complete(
        &mut self,
        link: &mut Link,
        operation: usize,
        len: usize,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let slot = operation - Self::FIRST_OPERATION;
        // SAFETY: the slot's receive has completed.
        let bytes = unsafe { link.arena.bytes(offset(slot)..offset(slot) + len.min(CAPACITY)) };
        let Some((header, peer)) = Header::read(bytes).and_then(|it| Some((it, link.author(&it)?)))
        else {
            self.drop_stranger(slot);
            return Ok(());
        };
        if len > CAPACITY {
            return Err(malformed());
        }
        if peer.is_lost {
            self.unposted.push(slot);
            return Ok(());
        }
        let sender = header.sender as usize;
        peer.note_received(len);
        peer.note_arrived(header.received);
        if header.sequence != self.due[sender] {
            // No more messages than there are slots can be under way.
            if header.sequence.wrapping_sub(self.due[sender]) as usize >= Self::OPERATIONS {
                return Err(malformed());
            }
            self.early.push(Early { header, slot, len });
            return Ok(());
        }
        self.deliver(link, sender, slot, len, sink)?;
        while let Some(index) = self.early.iter().position(|early| {
            early.header.sender == header.sender && early.header.sequence == self.due[sender]
        }) {
            let Early { slot, len, .. } = self.early.swap_remove(index);
            self.deliver(link, sender, slot, len, sink)?;
        }
        Ok(())
    }

    /// Takes back a receive that has failed, unless it was a peer's message that broke off.
    /// Returns whether it did.
    #[cold]
    pub fn excuse(&mut self, link: &mut Link, operation: usize) -> bool {
        let slot = operation - Self::FIRST_OPERATION;
        // SAFETY: the slot's receive has ended.
        let bytes = unsafe { link.arena.bytes(offset(slot)..offset(slot) + Header::LEN) };
        let is_strangers = Header::read(bytes).is_none_or(|header| link.author(&header).is_none());
        if is_strangers {
            self.drop_stranger(slot);
        }
        is_strangers
    }

    /// Takes back a receive in which a peer's message broke off, and names that peer.
    #[cold]
    pub fn take_broken(&mut self, link: &Link, operation: usize) -> Option<usize> {
        let slot = operation - Self::FIRST_OPERATION;
        self.unposted.push(slot);
        // SAFETY: the slot's receive has ended.
        let bytes = unsafe { link.arena.bytes(offset(slot)..offset(slot) + Header::LEN) };
        Header::read(bytes).map(|header| header.sender as usize)
    }

    /// Frees the slots of a lost peer's messages that wait for an earlier one.
    pub fn forsake(&mut self, peer: usize) {
        let stuck = self.early.extract_if(.., |early| early.header.sender as usize == peer);
        self.unposted.extend(stuck.map(|early| early.slot));
    }

    #[cold]
    fn drop_stranger(&mut self, slot: usize) {
        tracing::info!("dropped a message that does not come from this job");
        self.unposted.push(slot);
    }

    #[inline]
    fn deliver(
        &mut self,
        link: &Link,
        sender: usize,
        slot: usize,
        len: usize,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        // SAFETY: the slot's receive has completed, and it is posted again only after this.
        let mut rest = unsafe { link.arena.bytes(offset(slot) + Header::LEN..offset(slot) + len) };
        while !rest.is_empty() {
            let (packet, after) = message::split_packet(rest).ok_or_else(malformed)?;
            sink.packet(sender, packet);
            rest = after;
        }
        self.due[sender] = self.due[sender].wrapping_add(1);
        self.unposted.push(slot);
        Ok(())
    }
}

fn offset(slot: usize) -> usize {
    Outbox::BYTES + slot * CAPACITY
}

#[cold]
fn malformed() -> Fault {
    Fault::Transport(
        "libfabric delivered a damaged message from a rank of this job; pick another provider with \
         FI_PROVIDER, and report this"
            .into(),
    )
}
