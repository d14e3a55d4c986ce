//! Moves bulk fragments as tagged messages, with the lane as the tag.

use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use rankwire_core::{Fault, Fragment, Posted, Remote, Sink, Token};
use slab::Slab;

use crate::fabric::{Buffer, Descriptor};
use crate::inbox::Inbox;
use crate::link::{Link, Sent};
use crate::share::Share;

/// The most fragments pending in each direction.
const DEPTH: usize = 1024;

/// Ample for a provider to find a connection broken, and to fail all that it was still sending.
const PATIENCE_AFTER_LOSS: Duration = Duration::from_secs(1);

enum Direction {
    Send(Sent),
    Receive { peer: usize },
}

/// The pending fragments. Their operations follow those of the inbox.
pub(crate) struct Fragments {
    /// Each with whether it is a tagged send, whose buffer the provider only reads.
    pending: Slab<(Token, Direction, bool)>,
    /// The lost peers whose sends have yet to be written off, and when that is due.
    forsaken: Vec<(usize, Instant)>,
    /// The pending sends that have been reported done.
    written_off: Vec<usize>,
    /// Counted apart, so that receives that wait for a peer cannot keep our own sends out.
    send_places: Share,
    receive_room: usize,
    was_receive_refused: bool,
}

impl Fragments {
    pub const OPERATIONS: usize = 2 * DEPTH;
    pub const FIRST_OPERATION: usize = Inbox::FIRST_OPERATION + Inbox::OPERATIONS;

    /// Takes the shares of the provider's queues that packets can spare.
    pub fn new(peers: usize, sends: usize, receives: usize) -> Self {
        Self {
            pending: Slab::new(),
            forsaken: Vec::new(),
            written_off: Vec::new(),
            send_places: Share::new(sends.min(DEPTH), peers),
            receive_room: receives.clamp(1, DEPTH),
            was_receive_refused: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Gives the pending fragments some time to end, and reports none. Only closing may follow.
    pub fn wait_out(&self, link: &mut Link) {
        let (mut left, end) = (self.pending.len(), Instant::now() + PATIENCE_AFTER_LOSS);
        while left > 0 && Instant::now() < end {
            let mut ended = Vec::new();
            let failed = link.fabric.read(&mut ended).err().and_then(|it| it.operation);
            let operations = ended.iter().map(|it| it.operation).chain(failed);
            left =
                left.saturating_sub(operations.filter(|&it| it >= Self::FIRST_OPERATION).count());
        }
    }

    /// Whether a receive awaits a retry, which no descriptor announces.
    pub fn was_receive_refused(&self) -> bool {
        self.was_receive_refused
    }

    /// With `access`, the fragment is written to a peer's window, or read from it.
    pub fn send(
        &mut self,
        link: &mut Link,
        fragment: &Fragment<Attributes>,
        descriptor: Descriptor,
        access: Option<(Remote, bool)>,
    ) -> Result<Posted, Fault> {
        link.peer(fragment.peer)?;
        if !self.send_places.admits(fragment.peer) {
            return Ok(Posted::Busy);
        }
        let operation = Self::FIRST_OPERATION + self.pending.vacant_key();
        let buffer = buffer(link, fragment, descriptor);
        // SAFETY: the operation is vacant, and the span is lent until its fragment is reported done.
        let sent = unsafe {
            match access {
                None => link.send(operation, buffer, fragment.peer, Some(fragment.lane)),
                Some((remote, writes)) => {
                    link.access(operation, buffer, (fragment.peer, remote), writes)
                }
            }
        }?;
        let Some(sent) = sent else { return Ok(Posted::Busy) };
        self.pending.insert((fragment.token, Direction::Send(sent), access.is_none()));
        self.send_places.take(fragment.peer);
        Ok(Posted::Taken)
    }

    pub fn receive(
        &mut self,
        link: &mut Link,
        fragment: &Fragment<Attributes>,
        descriptor: Descriptor,
    ) -> Result<Posted, Fault> {
        link.peer(fragment.peer)?;
        if self.receive_room == 0 {
            return Ok(Posted::Busy);
        }
        let operation = Self::FIRST_OPERATION + self.pending.vacant_key();
        let buffer = buffer(link, fragment, descriptor);
        // SAFETY: the operation is vacant, and the span is lent until its fragment is reported done.
        let posted = unsafe { link.fabric.receive(operation, buffer, Some(fragment.lane)) }
            .map_err(|code| {
                link.fabric.fault(&format!("receive from rank {}", fragment.peer), code)
            })?;
        self.was_receive_refused = posted == Posted::Busy;
        if posted == Posted::Taken {
            self.pending.insert((
                fragment.token,
                Direction::Receive { peer: fragment.peer },
                false,
            ));
            self.receive_room -= 1;
        }
        Ok(posted)
    }

    pub fn complete(
        &mut self,
        link: &mut Link,
        operation: usize,
        len: usize,
        sink: &mut dyn Sink,
    ) -> Result<(), Fault> {
        let (token, direction, _) = self.pending.remove(operation - Self::FIRST_OPERATION);
        match direction {
            Direction::Send(sent) => {
                self.send_places.give_back(sent.peer);
                link.finish(sent)?;
            }
            Direction::Receive { peer } => {
                self.receive_room += 1;
                link.peer(peer)?.note_received(len);
            }
        }
        match self.written_off.iter().position(|&it| it == operation) {
            Some(place) => _ = self.written_off.swap_remove(place),
            None => sink.fragment_done(token, len),
        }
        Ok(())
    }

    /// The peer of a pending operation.
    pub fn peer_of(&self, operation: usize) -> Option<usize> {
        let (Direction::Send(Sent { peer, .. }) | Direction::Receive { peer }) =
            self.pending.get(operation - Self::FIRST_OPERATION)?.1;
        Some(peer)
    }

    /// Asks the provider to give back the fragments that are pending with a lost peer.
    pub fn forsake(&mut self, link: &mut Link, peer: usize) {
        let operations = self.pending.iter().map(|(key, _)| Self::FIRST_OPERATION + key);
        operations
            .filter(|&it| self.peer_of(it) == Some(peer))
            .for_each(|it| link.fabric.cancel(it));
        self.was_receive_refused = false;
        self.forsaken.push((peer, Instant::now() + PATIENCE_AFTER_LOSS));
    }

    #[inline]
    pub fn has_forsaken(&self) -> bool {
        !self.forsaken.is_empty()
    }

    /// Reports the sends as done that a lost peer has left pending. `ofi_rxm` waits for ever for a
    /// dead peer to fetch a long message, and cannot cancel that. Nobody will read the buffer.
    #[cold]
    pub fn write_off(&mut self, sink: &mut dyn Sink) -> bool {
        let (now, before) = (Instant::now(), self.written_off.len());
        for (peer, _) in self.forsaken.extract_if(.., |&mut (_, due)| due <= now) {
            for (key, (token, direction, is_tagged_send)) in &self.pending {
                if *is_tagged_send && matches!(direction, Direction::Send(it) if it.peer == peer) {
                    self.written_off.push(Self::FIRST_OPERATION + key);
                    sink.fragment_done(*token, 0);
                }
            }
        }
        self.written_off.len() > before
    }

    /// What a pending operation is for, as a verb phrase.
    pub fn purpose(&self, operation: usize) -> Option<String> {
        Some(match self.pending.get(operation - Self::FIRST_OPERATION)?.1 {
            Direction::Send(Sent { peer, .. }) => format!("send to rank {peer}"),
            Direction::Receive { peer } => format!("receive from rank {peer}"),
        })
    }
}

/// An empty span may point anywhere, so the provider is shown the arena in its place.
fn buffer(link: &Link, fragment: &Fragment<Attributes>, descriptor: Descriptor) -> Buffer {
    match fragment.span.len() {
        0 => link.buffer(0, 0),
        len => Buffer { address: fragment.span.address(), len, descriptor },
    }
}
