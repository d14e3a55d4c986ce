//! The frames that engines exchange, one to a packet. All ranks have one byte order.

use std::mem::size_of;

use bytemuck::{Pod, Zeroable};

use crate::{LANE_BITS, MAX_HEAD};

/// Changes with every change to the frames; ranks compare it at start-up.
pub const WIRE_VERSION: u32 = 6;

/// What a frame is, and so what follows its [`Header`].
pub(crate) mod kind {
    /// An envelope and its payload.
    pub const EAGER: u8 = 1;
    /// An envelope and an [`Rts`](super::Rts). That of a short synchronous send also has its payload,
    /// which a receive takes if it is already posted.
    pub const RTS: u8 = 2;
    /// A [`Ready`](super::Ready).
    pub const READY: u8 = 3;
    /// A [`Cts`](super::Cts).
    pub const CTS: u8 = 4;
    /// The serial of an earlier RTS, and its payload.
    pub const PAYLOAD: u8 = 5;
    /// Nothing: the header's credit is the news.
    pub const CREDIT: u8 = 6;
    /// Nothing: the sender has finalized, and no envelope follows.
    pub const GOODBYE: u8 = 7;
    /// Nothing: the sender wants a `GOODBYE` when the receiver finalizes.
    pub const KNOCK: u8 = 8;
    /// The serial of an earlier RTS, which the sender wants back unless it has matched.
    pub const CANCEL: u8 = 9;
    /// Words about a revocation or an agreement.
    pub const NOTICE: u8 = 10;
}

pub(crate) mod flag {
    /// RTS: a GPU is still producing the bytes. A `READY` frame follows.
    pub const GATED: u8 = 1;
    /// RTS: credit has paid for the payload, which comes without a CTS unless the offer moves it.
    pub const PAID: u8 = 2;
    /// CTS: the receiver finalized without receiving the message.
    pub const UNWANTED: u8 = 4;
    /// Eager, payload: the sender could not read its buffer. An eager frame holds only the length.
    pub const FAILED: u8 = 8;
    /// RTS: the message would be eager if the sender had credit. A CTS may come before it matches.
    pub const UNPAID: u8 = 16;
    /// RTS: the sender asks for more credit.
    pub const ASKS: u8 = 32;
    /// CTS: the message had not matched when its `CANCEL` came, and never will.
    pub const CANCELLED: u8 = 64;
    /// CTS: the message was turned away, since its communicator is revoked.
    pub const REVOKED: u8 = 128;
    /// CTS: the receive has taken the payload that came with the RTS.
    pub const TAKEN: u8 = 1;
    /// Notice: the next such frame continues it.
    pub const MORE: u8 = 1;
    /// Goodbye: a receive that was freed may yet match a message of the peer's.
    pub const STILL_RECEIVES: u8 = 1;
    /// All that an RTS may carry.
    pub const OF_RTS: u8 = GATED | PAID | UNPAID | ASKS;
    /// Never sent: the receiver notes that a matched probe has taken an RTS.
    pub const CLAIMED: u8 = 64;
    /// Never sent: the receiver notes that it has answered an RTS with a CTS for one payload.
    pub const CLEARED: u8 = 128;
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub kind: u8,
    pub flags: u8,
    /// The low bits of an envelope's serial, which both ends count: a check on the transport.
    pub serial: u16,
    pub communicator: u32,
    pub tag: u32,
    /// Eager credit that the frame's sender gives back.
    pub credit: u32,
}

impl Header {
    /// Its bytes as whole words, which a transport can read back without a stall.
    #[inline(always)]
    pub fn words(self) -> [u64; 2] {
        const { assert!(cfg!(target_endian = "little")) };
        let front =
            u64::from(self.kind) | u64::from(self.flags) << 8 | u64::from(self.serial) << 16;
        [
            front | u64::from(self.communicator) << 32,
            u64::from(self.tag) | u64::from(self.credit) << 32,
        ]
    }
}

/// How a sender can deliver the bytes of a message.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    /// The largest fragment that it can send. In a gated RTS, its owner's note or 0.
    pub chunk: u64,
    /// Its transport's offer, or 0.
    pub offer: u64,
}

/// Request to send: opens the rendezvous of a message.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rts {
    pub len: u64,
    pub send: u64,
    pub terms: Terms,
}

/// The bytes of a gated message now exist.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Ready {
    pub serial: u64,
    pub terms: Terms,
}

/// Clear to send: the receiver's answer to an RTS, repeated as it posts more fragments.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Cts {
    pub send: u32,
    /// The high bits of the fragments' lanes.
    pub receive: u32,
    /// The bytes wanted. If they fit a packet they come in a `PAYLOAD` frame, else in fragments.
    pub accepted: u64,
    pub chunk: u64,
    /// Fragments posted so far.
    pub posted: u64,
}

/// Fragments of one transfer that are posted at once.
const WINDOW: u64 = 32;
/// The low bits of a lane, which number the fragments of a transfer.
const FRAGMENT_BITS: u32 = 16;

impl Cts {
    /// One more than the greatest [`Self::receive`].
    pub const RECEIVES: u32 = 1 << (LANE_BITS - FRAGMENT_BITS);

    /// How many fragments may have been posted once `ended` of them have ended. Fragments end in any
    /// order, so all of one lap of lanes must have before the next starts.
    pub fn may_post(&self, ended: u64) -> u64 {
        let end_of_lap = (ended + 1).next_multiple_of(1 << FRAGMENT_BITS);
        self.fragments().min(ended + WINDOW).min(end_of_lap)
    }

    /// Whether to post more. Waits for half the window, so that one CTS covers several fragments.
    pub fn is_due(&self, ended: u64) -> bool {
        self.posted < self.may_post(ended) && self.posted - ended <= WINDOW / 2
    }

    /// Whether a receiver could have sent this after `earlier`, whose `posted` is 0 if none came.
    pub fn can_follow(&self, earlier: &Self) -> bool {
        let terms = |cts: &Self| (cts.receive, cts.accepted, cts.chunk);
        (earlier.posted == 0 || terms(self) == terms(earlier))
            && self.receive < Self::RECEIVES
            && self.chunk > 0
            && self.posted > earlier.posted
            && self.posted <= self.fragments().min(earlier.posted + WINDOW)
    }

    pub fn fragments(&self) -> u64 {
        self.accepted.div_ceil(self.chunk)
    }

    /// The offset and length of a fragment.
    pub fn extent(&self, fragment: u64) -> (usize, usize) {
        let offset = fragment * self.chunk;
        (offset as usize, self.chunk.min(self.accepted - offset) as usize)
    }

    pub fn lane(&self, fragment: u64) -> u64 {
        u64::from(self.receive) << FRAGMENT_BITS | fragment & ((1 << FRAGMENT_BITS) - 1)
    }
}

/// A header and its body, laid out for the transport.
pub(crate) struct Head {
    bytes: [u8; MAX_HEAD],
    len: usize,
}

impl Head {
    #[inline]
    pub fn new<B: Pod>(header: Header, body: B) -> Self {
        let (mut bytes, start) = ([0; MAX_HEAD], size_of::<Header>());
        let len = start + size_of::<B>();
        bytes[..start].copy_from_slice(bytemuck::bytes_of(&header));
        bytes[start..len].copy_from_slice(bytemuck::bytes_of(&body));
        Self { bytes, len }
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Reads a `T` that is all of `bytes`.
pub(crate) fn whole<T: Pod>(bytes: &[u8]) -> Option<T> {
    bytemuck::try_pod_read_unaligned(bytes).ok()
}

/// Reads a `T` off the front of `bytes`.
#[inline]
pub(crate) fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), rest))
}
