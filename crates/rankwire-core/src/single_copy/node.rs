//! What the single-copy rendezvous asks of a node's transport.

use std::sync::atomic::AtomicU8;
use std::time::Duration;

use super::{End, Handle, Side, Slot, Transfer, Why};
use crate::{Fault, Reason, Span};

/// One member's slots, in memory that the whole node has mapped. It starts as zeros.
pub trait Table: Send {
    /// At most [`MOST_SLOTS`](super::MOST_SLOTS).
    fn slots(&self) -> &[Slot];

    /// Whether each slot has been answered since its owner last looked. Setting a bit in a word
    /// would stall the receiver until it had taken the line from the owner, which polls it.
    fn answered(&self) -> &[AtomicU8];

    /// Says that this end is about to write a value of the table.
    fn prefetch_for_write<T>(_value: &T) {}
}

/// A CPU's copy between a part of this end's buffer and the same part of the other's.
#[derive(Clone, Copy)]
pub struct CpuCopy<'a, A> {
    /// Which end this is.
    pub end: End,
    /// This end's part.
    pub own: Span<A>,
    /// The other end.
    pub peer: usize,
    /// Its buffer.
    pub theirs: &'a Side,
    /// Where the part starts.
    pub offset: usize,
    /// The bytes of all transfers in hand, by which to tell whether the caches would hold them.
    pub in_hand: usize,
}

/// What came of asking for a GPU's copy.
pub enum Launch {
    /// It has queued a copy of the bytes that it claimed.
    Queued(usize),
    /// The peer's buffer is not ready to be mapped, and nothing will announce when it is.
    Later,
    /// There was nothing left to claim.
    Unclaimed,
    /// The peer's buffer cannot be mapped. It has claimed this many bytes, perhaps none.
    Refused(usize),
}

/// No device staging could be allocated.
pub struct NoStaging;

/// The means to reach the buffers of a node's other members, which are numbered from 0.
///
/// A peer's buffer is touched only under a claim in its offer's [`Slot`]. GPU copies are named by
/// the protocol's keys, and each comes out of [`Self::poll_copies`] once.
pub trait Node<A> {
    /// Whether a member is a thread of this process.
    fn shares_process(&self, peer: usize) -> bool;

    /// Ends a member's sleep. The news has been stored.
    fn wake(&self, peer: usize);

    /// The time since any fixed moment.
    fn now(&mut self) -> Duration;

    /// Adds what a peer needs to know of a span. An error says why a GPU's has no handle.
    fn describe(&mut self, peer: usize, span: &Span<A>, side: &mut Side) -> Result<(), Reason>;

    /// The handle of the side that was last described as [exported](Side::EXPORTED).
    fn handle(&self) -> Option<&Handle>;

    /// Makes a copy between host buffers, now.
    fn copy_on_cpu(&mut self, copy: CpuCopy<'_, A>) -> Result<(), Why>;

    /// Whether this member makes the pair's next copy on a GPU that both use.
    fn has_turn(&self, peer: usize) -> bool;

    /// Says which of the pair does.
    fn set_turn(&mut self, peer: usize, to: usize);

    /// Whether a GPU copy should wait, to share a launch with those that follow.
    fn is_gathering(&self) -> bool;

    /// Readies the peer's buffer, calls `claim`, and queues the copy of that many further bytes.
    /// The transfer has been ready for it for as long as it has `waited`.
    fn copy_on_gpu(
        &mut self,
        slot: &Slot,
        transfer: &mut Transfer<A>,
        key: usize,
        waited: Duration,
        claim: impl FnOnce(&Transfer<A>) -> Option<usize>,
    ) -> Launch;

    /// Queues the copy of all of a peer's contiguous device buffer, if that is mapped already.
    fn copy_if_mapped(&mut self, peer: usize, sides: [&Side; 2], to: &Span<A>, key: usize) -> bool;

    /// Takes device staging for the first bytes of a span, or `None` while there is too little.
    fn take_staging(&mut self, from: &Span<A>) -> Result<Option<Span<A>>, NoStaging>;

    /// Undoes [`Self::take_staging`].
    fn give_back_staging(&mut self, room: Span<A>);

    /// Queues a copy between two of this member's own spans.
    fn copy_into_staging(&mut self, room: Span<A>, from: Span<A>, key: usize, shares_gpu: bool);

    /// Starts the queued copies.
    fn launch(&mut self);

    /// Appends the copies that have ended.
    fn poll_copies(&mut self, ended: &mut Vec<(usize, Result<(), Fault>)>);

    /// Leaves the file descriptor of a span's allocation with a peer, if it has one.
    fn send_descriptor(&mut self, peer: usize, span: &Span<A>);

    /// Forgets a transfer that has ended.
    fn forget(&mut self, transfer: &mut Transfer<A>);
}
