//! What the engine asks of a transport.
//!
//! A transport moves bytes in up to three ways and knows nothing of tags or matching:
//! *packets* are small, copied and ordered; *bulk* fragments go between spans posted at both ends;
//! *offers* let ranks of one node copy straight between their buffers, by the protocol in
//! [`single_copy`](crate::single_copy).
//!
//! No method blocks. Peers are named by their rank in the job. Dropping a transport returns only
//! once provider, GPU and peers have let go of every span it was given, or aborts the process.

use std::ops::Range;

use crate::{Buffer, Fault, Reason, Route, Span, Strided};

/// The most bytes that the head of a packet has.
pub const MAX_HEAD: usize = 64;

/// Lanes are below `1 << LANE_BITS`.
pub const LANE_BITS: u32 = 40;

/// The engine's name for an operation that it started. Its top bit is clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

impl Token {
    /// The bit that marks a transport's token for an offer of its own, which moves a fragment.
    pub const OF_TRANSPORT: u64 = 1 << 63;

    /// Whether it has that bit.
    #[inline]
    pub fn is_transports(self) -> bool {
        self.0 & Self::OF_TRANSPORT != 0
    }
}

/// A transport's name for memory that it has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration(pub u64);

/// A transport's name, good at both ends and never 0, for a buffer offered to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer(pub u64);

/// Whether a transport took an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It did.
    Taken,
    /// A queue is full and nothing happened: poll, then try again.
    Busy,
}

/// How to wait for a transport's next event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// There is work now, or soon and unannounced: poll again.
    NotNow,
    /// This file descriptor becomes readable.
    Descriptor(i32),
    /// Nothing announces events: poll after a pause.
    Timed,
}

/// What a transport can do. Constant for its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest payload that leaves without a completion to wait for.
    pub inject: usize,
    /// The largest payload of a packet, at least 1024 and the same on every rank.
    pub eager: usize,
    /// The largest bulk fragment.
    pub bulk: usize,
    /// The largest fragment that should pass through staging.
    pub staged_bulk: usize,
    /// Whether device spans may be given to [`Transport::register`].
    pub hmem: bool,
    /// Whether this is a shared-memory transport, which also takes offers.
    pub one_node: bool,
    /// The smallest host message worth offering.
    pub offer_from: usize,
    /// The same for memory that [peers can map](Transport::locate). It is no larger.
    pub mapped_offer_from: usize,
    /// The fewest bytes for which a put or a get is better made by [`Transport::access`].
    pub access_from: usize,
    /// From this many on, messages are better again, since both ends then copy.
    pub access_below: usize,
    /// Whether packets wait for [`Transport::flush`], to share a system call.
    pub coalesces: bool,
}

/// One fragment of a bulk transfer.
#[derive(Clone, Copy, Debug)]
pub struct Fragment<A> {
    /// The other end.
    pub peer: usize,
    /// Pairs the send with its receive. Unique among a receiver's posted fragments, from any peer.
    pub lane: u64,
    /// The bytes, inside the registered span. A send may be empty or shorter than its receive.
    pub span: Span<A>,
    /// From [`Transport::register`].
    pub registration: Registration,
    /// Comes back in [`Sink::fragment_done`].
    pub token: Token,
}

/// Where an origin finds bytes that a peer has [exposed](Transport::expose).
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Remote {
    /// Names the memory, and is the right to reach it.
    pub key: u64,
    /// The number that the transport gives the first of those bytes.
    pub address: u64,
}

/// Memory that peers can write and read by [`Transport::access`].
#[derive(Clone, Copy, Debug)]
pub struct Exposure {
    /// What they need for that.
    pub remote: Remote,
    /// The transport's name for it.
    pub name: u64,
}

/// Takes a transport's events.
pub trait Sink {
    /// A packet came: its head and its payload, joined, with no alignment promised. True if it
    /// was the last that anyone waits for, so that a look for the next would only cost time.
    fn packet(&mut self, peer: usize, bytes: &[u8]) -> bool;
    /// The transport has let go of a fragment. `len` is the bytes received; for a send, anything.
    fn fragment_done(&mut self, token: Token, len: usize);
    /// An offer has ended and nobody touches this end's span any more. Both ends get the same
    /// verdict: the route that moved the bytes, or why they must go another way.
    fn offer_done(&mut self, token: Token, verdict: Result<Route, Reason>);

    /// A peer has died. Each fragment and offer that is open with it
    /// still ends by an event, a receive as empty. The transport is given nothing more for it.
    fn peer_lost(&mut self, peer: usize);
}

/// A range of one rank's memory that the others of its node can map.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Mappable {
    /// Where it starts in its owner's process.
    pub address: usize,
    /// Its bytes.
    pub len: usize,
    /// Where the allocation around it starts.
    pub base: usize,
    /// The bytes of that allocation.
    pub size: usize,
    /// Names the allocation to the transport, and is never used again by its owner.
    pub key: u64,
}

/// A peer's [`Mappable`] range in this process.
#[derive(Clone, Default)]
pub struct Attached {
    /// Where it starts, with its provenance exposed.
    pub address: usize,
    /// Keeps it mapped. A thread of this process needs none.
    pub mapping: Option<std::sync::Arc<dyn Send + Sync>>,
}

/// Memory that several ranks of a node have mapped. It stays mapped until this is dropped, which
/// may be after its transport.
pub trait SharedMemory: Send + Sync {
    /// Where it starts in this process: on a page, with its provenance exposed.
    fn address(&self) -> usize;

    /// Backs a page-aligned range now, near the calling thread. False if memory is short.
    fn reserve(&mut self, range: Range<usize>) -> bool;
}

fn no_layouts() -> Fault {
    Fault::Transport("this transport takes no layouts".to_owned())
}

/// Carries bytes between ranks.
///
/// A peer that is known to have died is [lost](Sink::peer_lost) alone. A [`Fault`] is final: messages
/// to live peers may have gone missing, so the engine drops the transport and fails every request.
pub trait Transport<A>: Send {
    /// What this transport can do.
    fn limits(&self) -> Limits;

    /// Copies a packet out. Packets to one peer arrive whole, once and in order.
    fn send_packet(&mut self, peer: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault>;

    /// Starts everything that was held back to be batched. [`Transport::poll`] does so too.
    fn flush(&mut self) -> Result<(), Fault>;

    /// Readies a non-empty span for bulk fragments, in either direction if `writable`, else for
    /// sending. On a refusal the transport logs the details, once per allocation.
    fn register(&mut self, span: Span<A>, writable: bool) -> Result<Registration, Reason>;

    /// Ends one [`Transport::register`], after its last fragment.
    fn release(&mut self, registration: Registration);

    /// Posts the receiving half of a fragment. It is always posted before the sending half.
    fn receive_fragment(&mut self, fragment: Fragment<A>) -> Result<Posted, Fault>;

    /// Like [`Self::receive_fragment`], into staging from which the bytes would go on to `target`. A
    /// transport that can fill all of `target` itself does so, and reports the token `delivered`.
    fn receive_for_gpu(
        &mut self,
        fragment: Fragment<A>,
        _target: Span<A>,
        _delivered: Token,
    ) -> Result<Posted, Fault> {
        self.receive_fragment(fragment)
    }

    /// Posts the sending half of a fragment. Fragments finish in any order.
    fn send_fragment(&mut self, fragment: Fragment<A>) -> Result<Posted, Fault>;

    /// Whether this transport packs and unpacks laid-out host buffers as it copies them.
    /// Only then are the next two methods called.
    fn takes_layouts(&self) -> bool {
        false
    }

    /// Like [`Self::receive_fragment`], into `part`, whose memory is the fragment's span.
    fn receive_laid_out(
        &mut self,
        _fragment: Fragment<A>,
        _part: &Buffer<A>,
    ) -> Result<Posted, Fault> {
        Err(no_layouts())
    }

    /// Like [`Self::send_fragment`], from `part`, whose memory is the fragment's span.
    fn send_laid_out(
        &mut self,
        _fragment: Fragment<A>,
        _part: &Buffer<A>,
    ) -> Result<Posted, Fault> {
        Err(no_layouts())
    }

    /// Offers a non-empty span, or blocks of device memory, for `peer` to copy from in any shape.
    /// Unless it is refused here or withdrawn, one [`Sink::offer_done`] follows the peer's answer.
    fn offer(&mut self, _peer: usize, _blocks: Strided<A>, _token: Token) -> Result<Offer, Reason> {
        Err(Reason::NO_OFFERS)
    }

    /// Takes an offer back. If true, the peer had not answered, cannot now, and no event follows.
    fn withdraw(&mut self, _offer: Offer) -> bool {
        false
    }

    /// Fills `into`, which is not empty, with the first bytes of a peer's offer; then one
    /// [`Sink::offer_done`] follows. An error means that the offer was withdrawn or is declined.
    fn accept(
        &mut self,
        _peer: usize,
        _offer: Offer,
        _into: Strided<A>,
        _token: Token,
    ) -> Result<(), Reason> {
        Err(Reason::NO_OFFERS)
    }

    /// Turns a peer's offer down, unless it was withdrawn.
    fn decline(&mut self, _peer: usize, _offer: Offer) {}

    /// Lets peers write and read a non-empty span, if the provider can do that on its own.
    fn expose(&mut self, _span: Span<A>) -> Option<Exposure> {
        None
    }

    /// Undoes [`Self::expose`], once no peer uses the memory.
    fn conceal(&mut self, _exposure: Exposure) {}

    /// Copies a fragment's span to a peer's exposed memory, or from it. It has no lane, and ends
    /// when the bytes are where they belong. Within a node all host memory is exposed, by its address.
    fn access(
        &mut self,
        _fragment: Fragment<A>,
        _remote: Remote,
        _writes: bool,
    ) -> Result<Posted, Fault> {
        Ok(Posted::Busy)
    }

    /// Describes a host span, if peers can map it and so read it with no system call.
    fn locate(&mut self, _span: &Span<A>) -> Option<Mappable> {
        None
    }

    /// Lets a peer [attach](Self::attach) all that this rank locates, and says whether it can.
    fn expose_to(&mut self, _peer: usize) -> bool {
        false
    }

    /// Maps what a peer has located.
    fn attach(&mut self, _owner: usize, _memory: &Mappable) -> Option<Attached> {
        None
    }

    /// Whether this end, and not `peer`, would make their next copy on a GPU that they share.
    fn has_gpu_turn(&self, _peer: usize) -> bool {
        false
    }

    /// Hears that a collective has named one rank to make all copies on a GPU that the node shares.
    fn follow_gpu_leader(&mut self, _is_leader: bool) {}

    /// Whether work on `len` bytes within this rank's GPU had better go through host memory, since
    /// it would wait for another process. Each question counts towards the next trial of the GPU.
    fn avoids_gpu(&mut self, _len: usize) -> bool {
        false
    }

    /// The transport as its own type, for what the engine has no part in.
    fn as_any(&mut self) -> Option<&mut dyn std::any::Any> {
        None
    }

    /// Makes `len` bytes of zeroed memory that `peers`, which share this rank's node, can then
    /// [map](Self::map) under `key`. Never blocks.
    fn share(&mut self, _key: u64, _len: usize, _peers: &[u32]) -> Option<Box<dyn SharedMemory>> {
        None
    }

    /// Maps the `len` bytes that `owner` has already shared under `key`.
    fn map(&mut self, _owner: usize, _key: u64, _len: usize) -> Option<Box<dyn SharedMemory>> {
        None
    }

    /// Hears from elsewhere that a peer has died. A poll then [reports](Sink::peer_lost) it, unless
    /// one has already.
    fn give_up_on(&mut self, _peer: usize) {}

    /// Does a bounded amount of work and reports events. Returns whether anything moved.
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault>;

    /// Whether every packet taken has left, so that it arrives without further polls here.
    fn is_drained(&self) -> bool;

    /// Prepares for sleep, which the caller does without holding the transport. The answer holds
    /// until the next call of any method. A descriptor also announces room after [`Posted::Busy`].
    fn arm(&mut self) -> Sleep;
}
