//! The open endpoint with its peers, and the rule for when a send can be trusted to have left.
//!
//! When a socket is full, the TCP providers keep a small message in a buffer of their own and
//! report it sent, though it moves only if we poll again. So we count the bytes that each peer is
//! not known to have received. While they are too few to fill a socket, nothing can be kept back.
//! Beyond that, a small message asks for confirmation and is pending until the peer has it.
//! Every message reports what its sender has received, so two-way traffic seldom has to ask.

use std::ffi::c_int;

use ofi_sys::fi_addr_t;
use rankwire_core::{Fault, PeerMap, Posted, Remote};

use crate::Key;
use crate::address::{Book, not_served};
use crate::fabric::{Arena, Buffer, Descriptor, Fabric};
use crate::message::Header;
use crate::watch::Watch;

/// Fewer bytes than a new TCP connection takes with none acknowledged: 41 KB or more on Linux at an
/// MTU of 1500. It leaves room for the headers of 32 KiB of data, since a confirmation costs a send.
const FITS_A_SOCKET: u64 = 34 << 10;

/// Longer than what a provider keeps back (9000 bytes by default).
const NEVER_KEPT_BACK: usize = 16 << 10;

/// At least what a provider adds to a message.
const OVERHEAD: u64 = 64;

/// The traffic with one peer, in bytes with overhead.
pub(crate) struct Peer {
    /// Known from the first send.
    address: Option<fi_addr_t>,
    pub is_lost: bool,
    sent: u64,
    arrived: u64,
    pub received: u64,
    /// What our messages to it carry, and what its messages to us must.
    pub our_proof: u64,
    its_proof: u64,
}

impl Peer {
    pub fn new(key: &Key, own: u32, rank: u32) -> Self {
        let (our_proof, its_proof) = (key.proof(own, rank), key.proof(rank, own));
        Self {
            address: None,
            is_lost: false,
            sent: 0,
            arrived: 0,
            received: 0,
            our_proof,
            its_proof,
        }
    }

    /// Notes that the peer has received this much in all.
    #[inline]
    pub fn note_arrived(&mut self, total: u64) {
        self.arrived = self.arrived.max(total.min(self.sent));
    }

    /// Notes a message or a fragment from the peer.
    #[inline]
    pub fn note_received(&mut self, len: usize) {
        self.received += len as u64 + OVERHEAD;
    }

    #[inline]
    fn needs_confirmation(&self, len: usize) -> bool {
        len < NEVER_KEPT_BACK && self.sent - self.arrived > FITS_A_SOCKET
    }
}

/// A send that is pending.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    pub peer: usize,
    /// How much the peer is known to have received once this send completes.
    pub proves: u64,
}

/// What packets and fragments share.
pub(crate) struct Link {
    /// Dropped before the arena, which it may write until then.
    pub fabric: Fabric,
    pub arena: Arena,
    pub arena_descriptor: Descriptor,
    pub rank: u32,
    pub size: usize,
    pub peers: PeerMap<Option<Peer>>,
    pub book: Book,
    pub key: Key,
    pub watch: Watch,
    pub keeps_going: bool,
    /// An address could not be looked up, as happens once this rank's launcher has gone.
    pub is_cut_off: bool,
    /// The lost peers that the next poll reports.
    pub losses: Vec<usize>,
}

impl Link {
    #[inline]
    pub fn peer(&mut self, rank: usize) -> Result<&mut Peer, Fault> {
        if rank >= self.size {
            return Err(not_served(rank));
        }
        Ok(self.peers[rank].get_or_insert_with(|| Peer::new(&self.key, self.rank, rank as u32)))
    }

    /// The provider's name for a rank, which is looked up on first need.
    #[inline]
    pub fn address_of(&mut self, rank: usize) -> Result<fi_addr_t, Fault> {
        if let Some(address) = self.peer(rank)?.address {
            return Ok(address);
        }
        let (address, listener) =
            self.book.insert(&mut self.fabric, rank).inspect_err(|_| self.is_cut_off = true)?;
        self.watch.listeners.extend(listener.map(|listener| (rank, listener)));
        Ok(*self.peer(rank)?.address.insert(address))
    }

    /// The peer that wrote a header; `None` if a stranger did.
    #[inline]
    pub fn author(&mut self, header: &Header) -> Option<&mut Peer> {
        let sender = header.sender as usize;
        let known = self.peers.get(sender).as_ref().map(|peer| peer.its_proof);
        let proof = known.unwrap_or_else(|| self.key.proof(header.sender, self.rank));
        (proof == header.proof).then(|| self.peer(sender).ok())?
    }

    /// Has the next poll report a peer as lost, once.
    #[cold]
    pub fn lose(&mut self, rank: usize) {
        if self.peer(rank).is_ok_and(|peer| !std::mem::replace(&mut peer.is_lost, true)) {
            self.losses.push(rank);
        }
    }

    /// Turns a fault that concerns one peer into its loss, if the job goes on without peers. A
    /// rank that is at fault itself must stop instead, or an agreement would exclude living peers.
    #[cold]
    pub fn blame(&mut self, rank: usize, fault: Fault) -> Result<Posted, Fault> {
        if !self.keeps_going || self.is_cut_off || self.watch.is_out_of_sockets {
            return Err(fault);
        } else if !self.peer(rank)?.is_lost {
            tracing::warn!("rank {rank} is taken for dead: {fault}");
        }
        self.lose(rank);
        Ok(Posted::Busy)
    }

    /// Whether the connection to `rank` has carried nothing yet, and so may still be replaced.
    ///
    /// The TCP providers, up to 2.6 at least, reuse a dead peer's record with its process id still
    /// in it. If two ranks then connect to each other at once, one takes the other for restarted and
    /// closes the good connection, with the first messages in it.
    #[inline]
    pub fn is_untried(&mut self, rank: usize) -> bool {
        self.keeps_going && self.peer(rank).is_ok_and(|it| it.received == 0 && it.arrived == 0)
    }

    /// Forgets the first message to `rank`, which has failed and will be sent again.
    pub fn forget_sent(&mut self, rank: usize) -> Result<(), Fault> {
        self.peer(rank).map(|peer| peer.sent = 0)
    }

    #[inline]
    fn needs_confirmation(&mut self, rank: usize, len: usize) -> Result<bool, Fault> {
        Ok(self.peer(rank)?.needs_confirmation(len) || self.is_untried(rank))
    }

    /// The `len` bytes at `offset` in the arena.
    #[inline]
    pub fn buffer(&self, offset: usize, len: usize) -> Buffer {
        Buffer { address: self.arena.address() + offset, len, descriptor: self.arena_descriptor }
    }

    /// Whether a message for `rank` may go by [`Link::inject`].
    #[inline]
    pub fn can_inject(&mut self, rank: usize, len: usize) -> Result<bool, Fault> {
        Ok(len <= self.fabric.offering.inject_size && !self.needs_confirmation(rank, len)?)
    }

    /// Sends bytes of the arena with no completion.
    ///
    /// # Safety
    /// No receive is posted for them.
    #[inline]
    pub unsafe fn inject(
        &mut self,
        rank: usize,
        offset: usize,
        len: usize,
    ) -> Result<Posted, Fault> {
        let to = self.address_of(rank)?;
        // SAFETY: as the caller promises.
        let outcome = self.fabric.inject(to, unsafe { self.arena.bytes(offset..offset + len) });
        self.account(rank, len, outcome)
    }

    /// Posts a send; `None` if the provider is busy.
    ///
    /// # Safety
    /// As for [`Fabric::send`].
    #[inline]
    pub unsafe fn send(
        &mut self,
        operation: usize,
        buffer: Buffer,
        rank: usize,
        tag: Option<u64>,
    ) -> Result<Option<Sent>, Fault> {
        let (to, confirmed) = (self.address_of(rank)?, self.needs_confirmation(rank, buffer.len)?);
        // SAFETY: as the caller promises.
        let outcome = unsafe { self.fabric.send(operation, buffer, to, tag, confirmed) };
        if self.account(rank, buffer.len, outcome)? == Posted::Busy {
            return Ok(None);
        }
        let proves = if confirmed { self.peer(rank)?.sent } else { 0 };
        Ok(Some(Sent { peer: rank, proves }))
    }

    /// Posts a write or a read; `None` if the provider is busy.
    ///
    /// # Safety
    /// As for [`Fabric::access`].
    pub unsafe fn access(
        &mut self,
        operation: usize,
        buffer: Buffer,
        (rank, remote): (usize, Remote),
        writes: bool,
    ) -> Result<Option<Sent>, Fault> {
        let to = self.address_of(rank)?;
        // SAFETY: as the caller promises.
        let outcome = unsafe { self.fabric.access(operation, buffer, (to, remote), writes) };
        let posted = outcome
            .map_err(|code| self.fabric.fault(&format!("reach the window of rank {rank}"), code))?;
        Ok((posted == Posted::Taken).then_some(Sent { peer: rank, proves: 0 }))
    }

    /// Notes that a send has completed.
    #[inline]
    pub fn finish(&mut self, sent: Sent) -> Result<(), Fault> {
        self.peer(sent.peer).map(|peer| peer.note_arrived(sent.proves))
    }

    #[inline]
    fn account(
        &mut self,
        rank: usize,
        len: usize,
        outcome: Result<Posted, c_int>,
    ) -> Result<Posted, Fault> {
        let posted =
            outcome.map_err(|code| self.fabric.fault(&format!("send to rank {rank}"), code))?;
        match posted {
            Posted::Taken => {
                self.peer(rank)?.sent += len as u64 + OVERHEAD;
                self.watch.taken(rank);
            }
            Posted::Busy => self.watch.refused(rank, &self.fabric.offering)?,
        }
        Ok(posted)
    }
}

#[cfg(test)]
mod tests {
    use rankwire_core::MAX_HEAD;

    use super::*;
    use crate::message::PREFIX;

    fn after_sending(payload: usize) -> Peer {
        let sent = (Header::LEN + PREFIX + MAX_HEAD + payload) as u64 + OVERHEAD;
        Peer { sent, ..Peer::new(&Key::default(), 0, 1) }
    }

    #[test]
    fn a_small_message_is_confirmed_only_while_a_socket_may_be_full() {
        assert!(!after_sending(32 << 10).needs_confirmation(8));
        let mut peer = after_sending(40 << 10);
        assert!(peer.needs_confirmation(8));
        assert!(!peer.needs_confirmation(NEVER_KEPT_BACK));
        peer.note_arrived(peer.sent);
        assert!(!peer.needs_confirmation(8));
    }
}
