//! The offer of one stream call to another: the receiver's stream copies from the sender's buffer.
//!
//! Neither end can make a copy when it likes, so both requests stay gated while they settle this in
//! a [`StreamSlot`], which the RTS names. If they do not agree, the gates open on host copies.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::slot::{load_handle, store_handle};
use super::{HANDLE_LEN, Handle, Side};

/// The receive is a stream call too.
const INTERESTED: u64 = 1;
/// The receiver will claim it, whenever it is ready.
const PROMISED: u64 = 2;
/// The two are processes on one GPU.
const SHARES_GPU: u64 = 4;
const WANTS_DESCRIPTOR: u64 = 8;
const READY: u64 = 16;
const CLAIMED: u64 = 32;
const COPIED: u64 = 64;
/// Withdrawn or refused.
const CLOSED: u64 = 128;
const FLAG_BITS: u32 = 8;

/// A reading of such an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing(u64);

impl Standing {
    fn has(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    /// Whether a stream call has matched it.
    pub fn has_interest(self) -> bool {
        self.has(INTERESTED)
    }

    /// Whether the sender may do without a way to send the bytes through the host.
    pub fn is_promised(self) -> bool {
        self.has(PROMISED) && !self.is_closed()
    }

    /// Whether the receiver has promised, and a kernel of the sender's would take the GPU from it.
    pub fn shares_gpu(self) -> bool {
        self.has(SHARES_GPU)
    }

    /// Whether the receiver waits for the allocation's file descriptor.
    pub fn wants_descriptor(self) -> bool {
        self.has(WANTS_DESCRIPTOR)
    }

    /// Whether the receiver's stream has been told to copy it.
    pub fn is_claimed(self) -> bool {
        self.has(CLAIMED)
    }

    /// Whether that copy has ended.
    pub fn is_copied(self) -> bool {
        self.has(COPIED)
    }

    /// Whether the bytes must go through the host.
    pub fn is_closed(self) -> bool {
        self.has(CLOSED)
    }
}

/// The shared state of one such offer. Its sender may reuse it once it is copied or closed.
#[derive(Default)]
#[repr(C, align(64))]
pub struct StreamSlot {
    /// The offer's generation, above its flags.
    state: AtomicU64,
    /// The GPU context of the sender's stream.
    context: AtomicU64,
    side: [AtomicU64; 6],
    handle: [AtomicU64; HANDLE_LEN / 8],
}

/// One offer in a slot. After the slot has been reused, it stands as closed.
#[derive(Clone, Copy)]
pub struct StreamOffer<'a> {
    /// Where it lies.
    pub slot: &'a StreamSlot,
    /// Never 0, and never repeated in a slot.
    pub generation: u64,
}

impl StreamOffer<'_> {
    /// The sender's start. `context` is its stream's.
    pub fn open(self, side: &Side, handle: Option<&Handle>, context: usize) {
        self.slot.state.store(self.generation << FLAG_BITS, Relaxed);
        // Pairs with the fence in `buffer`, for a receiver of the slot's last offer.
        fence(Release);
        self.slot.side.iter().zip(side.to_words()).for_each(|(it, word)| it.store(word, Relaxed));
        handle.into_iter().for_each(|handle| store_handle(&self.slot.handle, handle));
        self.slot.context.store(context as u64, Release);
    }

    /// What was given to [`Self::open`], unless the offer is closed.
    pub fn buffer(self) -> Option<(Side, Handle, usize)> {
        let StreamSlot { side, handle, context, .. } = self.slot;
        let side = Side::from_words(side.each_ref().map(|word| word.load(Relaxed)));
        let found = (side, load_handle(handle), context.load(Relaxed) as usize);
        fence(Acquire);
        (!self.standing().is_closed()).then_some(found)
    }

    /// How far it has got.
    pub fn standing(self) -> Standing {
        self.read(self.slot.state.load(Acquire))
    }

    fn read(self, state: u64) -> Standing {
        Standing(if state >> FLAG_BITS == self.generation { state } else { CLOSED })
    }

    /// Flips `flags` if `allows` says so, and says whether it did.
    fn flip(self, flags: impl Fn(Standing) -> u64, allows: impl Fn(Standing) -> bool) -> bool {
        let change = |state: u64| {
            let is_due = state >> FLAG_BITS == self.generation && allows(Standing(state));
            is_due.then(|| state ^ flags(Standing(state)))
        };
        self.slot.state.fetch_update(AcqRel, Acquire, change).is_ok()
    }

    fn set(self, flags: u64, allows: impl Fn(Standing) -> bool) -> bool {
        self.flip(|it| flags & !it.0, allows)
    }

    /// The sender's stream has reached the send.
    pub fn mark_ready(self) {
        self.set(READY, |_| true);
    }

    /// Either end gives it up. False if it has been claimed.
    pub fn close(self) -> bool {
        self.set(CLOSED, |it| !it.is_claimed()) || self.standing().is_closed()
    }

    /// The receiver's first touch.
    pub fn show_interest(self) {
        self.set(INTERESTED, |_| true);
    }

    /// The receiver will close it only if its GPU fails.
    pub fn promise(self, shares_gpu: bool) {
        self.set(PROMISED | (u64::from(shares_gpu) * SHARES_GPU), |_| true);
    }

    /// The receiver's stream has reached the receive. False unless the bytes are ready and offered.
    pub fn claim(self) -> bool {
        self.set(CLAIMED, |it| it.has(READY) && !it.is_closed())
    }

    /// The receiver's last touch.
    pub fn mark_copied(self) {
        self.set(COPIED, Standing::is_claimed);
    }

    /// The receiver asks for the file descriptor.
    pub fn ask_for_descriptor(self) {
        self.set(WANTS_DESCRIPTOR, |_| true);
    }

    /// The sender has left it, if it could.
    pub fn mark_descriptor_sent(self) {
        self.flip(|_| WANTS_DESCRIPTOR, Standing::wants_descriptor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_any_order_of_events_an_offer_is_either_claimed_or_closed() {
        let (slot, mut random) = (StreamSlot::default(), fastrand::Rng::with_seed(1));
        for generation in 1..2000 {
            let offer = StreamOffer { slot: &slot, generation };
            let stale = StreamOffer { generation: generation - 1, ..offer };
            offer.open(&Side { len: generation as usize, ..Side::default() }, None, 7);
            let (mut is_ready, mut is_claimed, mut is_closed) = (false, false, false);
            for _ in 0..6 {
                match random.u8(..4) {
                    0 => (_, is_ready) = (offer.mark_ready(), true),
                    1 => is_closed |= offer.close(),
                    2 if offer.claim() => {
                        assert!(is_ready);
                        is_claimed = true;
                    }
                    _ => assert!(!stale.claim() && stale.close() && stale.buffer().is_none()),
                }
                let standing = offer.standing();
                assert_eq!((standing.is_claimed(), standing.is_closed()), (is_claimed, is_closed));
                assert!(!(is_claimed && is_closed));
                let len = offer.buffer().map(|(side, ..)| side.len as u64);
                assert_eq!(len, (!is_closed).then_some(generation));
            }
        }
    }
}
