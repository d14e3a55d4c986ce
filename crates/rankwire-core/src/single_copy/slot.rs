//! The shared state of an offer, and every way in which it can change.
//!
//! `state` decides between withdrawal and answer. After an answer all else is in `work`, one word,
//! so that both ends always come to the same verdict.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::side::{Shape, Side, Terms};
use super::why::Why;
use crate::Reason;

/// The most offers that a rank has open.
pub const MOST_SLOTS: usize = 1024;
/// The longest offer.
pub const MAX_LEN: usize = CLAIMED as usize;
/// The bytes of a [`Handle`].
pub const HANDLE_LEN: usize = 128;

/// What a GPU's driver needs in order to map another process's allocation.
pub type Handle = [u8; HANDLE_LEN];

/// One of an offer's two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It made the offer.
    Sender,
    /// It answers.
    Receiver,
}

impl End {
    /// The opposite end.
    pub fn other(self) -> Self {
        if self == Self::Sender { Self::Receiver } else { Self::Sender }
    }
}

/// Bytes copied or being copied.
const CLAIMED: u64 = (1 << 48) - 1;
// These three have a bit for each end.
const BUSY: u64 = 1 << 48;
const UNABLE: u64 = 1 << 50;
const WANTS_DESCRIPTOR: u64 = 1 << 52;
const MAY_BOUNCE: u64 = 1 << 54;
/// The sender's side now describes bytes in its bounce buffer.
const FILLED: u64 = 1 << 55;
const CANCELLED: u64 = 1 << 56;
const RECEIVER_GONE: u64 = 1 << 57;
/// The receiver's CPU copied it all before it answered.
const COPIED_AT_ONCE: u64 = 1 << 58;
/// An end died while it was copying.
const WRITTEN_OFF: u64 = 1 << 59;
const WHY_SHIFT: u32 = 60;

const fn of(end: End, flag: u64) -> u64 {
    flag << end as u32
}

const fn both(flag: u64) -> u64 {
    flag | flag << 1
}

/// A reading of an offer's progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work(u64);

impl Work {
    pub(super) fn claimed(self) -> usize {
        (self.0 & CLAIMED) as usize
    }

    /// Whether `end` is touching the other's memory.
    pub(super) fn is_busy(self, end: End) -> bool {
        self.0 & of(end, BUSY) != 0
    }

    pub(super) fn is_unable(self, end: End) -> bool {
        self.0 & of(end, UNABLE) != 0
    }

    /// Whether `end` still waits for the file descriptor that it has asked for.
    pub fn wants_descriptor(self, end: End) -> bool {
        self.0 & of(end, WANTS_DESCRIPTOR) != 0
    }

    /// Whether the bytes go through the sender's device staging.
    pub fn is_bouncing(self) -> bool {
        self.0 & (both(UNABLE) | MAY_BOUNCE) == both(UNABLE) | MAY_BOUNCE
    }

    #[inline]
    pub(super) fn was_copied_at_once(self) -> bool {
        self.0 & COPIED_AT_ONCE != 0
    }

    pub(super) fn is_filled(self) -> bool {
        self.0 & FILLED != 0
    }

    /// Whether the receiver has read the verdict, so that the slot can be used again.
    #[inline]
    pub(super) fn is_vacated(self) -> bool {
        self.0 & RECEIVER_GONE != 0
    }

    fn is_doomed(self) -> bool {
        self.0 & CANCELLED != 0 || self.0 & (both(UNABLE) | MAY_BOUNCE) == both(UNABLE)
    }

    /// How a transfer of `len` bytes has ended, if it has. This never changes afterwards.
    #[inline]
    pub(super) fn verdict(self, len: usize) -> Option<Result<(), Reason>> {
        if self.0 & both(BUSY) != 0 {
            None
        } else if self.claimed() == len && self.0 & WRITTEN_OFF == 0 {
            Some(Ok(()))
        } else {
            self.is_doomed().then(|| Err(Why::reason_of((self.0 >> WHY_SHIFT) as usize)))
        }
    }

    fn with(self, flags: u64, why: Why) -> u64 {
        if self.is_doomed() {
            return self.0 | flags;
        }
        self.0 & !(u64::MAX << WHY_SHIFT) | flags | (why as u64) << WHY_SHIFT
    }
}

pub(super) fn load_handle(words: &[AtomicU64; HANDLE_LEN / 8]) -> Handle {
    bytemuck::cast(words.each_ref().map(|word| word.load(Relaxed)))
}

#[inline]
pub(super) fn store_handle(words: &[AtomicU64; HANDLE_LEN / 8], handle: &Handle) {
    for (word, bytes) in words.iter().zip(handle.as_chunks().0) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
}

/// The shared state of one offer.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Slot {
    /// The offer's generation while it is unanswered, else 0.
    state: AtomicU64,
    work: AtomicU64,
    sides: [[AtomicU64; 6]; 2],
    shapes: [AtomicU64; 2],
    handles: [[AtomicU64; HANDLE_LEN / 8]; 2],
}

impl Slot {
    #[inline]
    pub(super) fn side(&self, end: End) -> Side {
        let words = self.sides[end as usize].each_ref().map(|word| word.load(Relaxed));
        let mut side = Side::from_words(words);
        if side.is(Side::STRIDED) {
            side.shape = Shape::from_word(self.shapes[end as usize].load(Relaxed));
        }
        side
    }

    #[inline]
    pub(super) fn receiver_side(&self) -> &[AtomicU64; 6] {
        &self.sides[End::Receiver as usize]
    }

    /// The handle of an end's buffer, if that is exported.
    pub fn handle(&self, end: End) -> Handle {
        load_handle(&self.handles[end as usize])
    }

    /// Writes what the next change of `state` or `work` publishes.
    #[inline]
    pub(super) fn describe(&self, end: End, side: &Side, handle: Option<&Handle>) {
        for (word, value) in self.sides[end as usize].iter().zip(side.to_words()) {
            word.store(value, Relaxed);
        }
        if side.is(Side::STRIDED) {
            self.shapes[end as usize].store(side.shape.to_word(), Relaxed);
        }
        let Some(handle) = handle.filter(|_| side.is(Side::EXPORTED)) else { return };
        store_handle(&self.handles[end as usize], handle);
    }

    pub(super) fn open(&self, generation: u64) {
        self.work.store(0, Relaxed);
        self.state.store(generation, Release);
    }

    /// Wins the right to answer or withdraw. Only one caller does for each generation.
    pub(super) fn take(&self, generation: u64) -> bool {
        generation != 0 && self.state.compare_exchange(generation, 0, AcqRel, Relaxed).is_ok()
    }

    /// How far the offer has got.
    #[inline]
    pub fn work(&self) -> Work {
        Work(self.work.load(Acquire))
    }

    #[inline]
    fn update(&self, mut change: impl FnMut(Work) -> u64) {
        let _ = self.work.fetch_update(AcqRel, Acquire, |word| Some(change(Work(word))));
    }

    pub(super) fn agree(&self, terms: Terms) {
        let flags = (u64::from(!terms.sender_can) * of(End::Sender, UNABLE))
            | (u64::from(!terms.receiver_can) * of(End::Receiver, UNABLE))
            | (u64::from(terms.may_bounce) * MAY_BOUNCE);
        if flags != 0 {
            self.work.fetch_or(flags, AcqRel);
        }
    }

    /// Lets no further copy start.
    pub(super) fn cancel(&self, why: Why) {
        self.update(|work| work.with(CANCELLED, why));
    }

    /// The receiver's whole answer to an offer that it will not copy. It gives back what it `claimed`.
    pub(super) fn refuse(&self, claimed: usize, why: Why) {
        // Any length but 0 keeps the sender from reading "all bytes copied".
        self.describe(End::Receiver, &Side { len: 1, ..Side::default() }, None);
        self.update(|work| {
            (work.with(CANCELLED | RECEIVER_GONE, why) - claimed as u64) & !of(End::Receiver, BUSY)
        });
    }

    /// Ends the claim of an end that has died, and lets no further copy start.
    pub(super) fn write_off(&self, dead: End) {
        self.update(|work| {
            let lost = if work.is_busy(dead) { WRITTEN_OFF } else { 0 };
            work.with(CANCELLED | lost, Why::Closed) & !of(dead, BUSY)
        });
    }

    /// Gives back a claim that was not used.
    pub(super) fn unclaim(&self, end: End, share: usize) {
        self.work.fetch_sub(of(end, BUSY) + share as u64, AcqRel);
    }

    /// The receiver's last touch.
    pub(super) fn vacate(&self) {
        self.work.fetch_or(RECEIVER_GONE, Release);
    }

    /// Takes on up to `most` of the `len` bytes. The receiver's claims run from the front and the
    /// sender's from the back, so a count is enough and a claim can be given back.
    #[inline]
    pub(super) fn claim(&self, end: End, len: usize, most: usize) -> Option<usize> {
        let mut share = 0;
        let claim = |word| {
            share = most.min(len - Work(word).claimed());
            (share != 0 && !Work(word).is_doomed()).then(|| (word + share as u64) | of(end, BUSY))
        };
        self.work.fetch_update(AcqRel, Acquire, claim).ok().map(|_| share)
    }

    /// Ends a claim whose bytes have arrived.
    #[inline]
    pub(super) fn finish(&self, end: End) {
        self.work.fetch_and(!(of(end, BUSY) | FILLED), AcqRel);
    }

    /// [`Self::finish`] and [`Self::vacate`] in one, for the receiver.
    #[inline]
    pub(super) fn finish_and_vacate(&self) {
        self.work.fetch_xor(of(End::Receiver, BUSY) | RECEIVER_GONE, AcqRel);
    }

    /// As [`Self::finish_and_vacate`], for a whole message that the CPU has copied.
    #[inline]
    pub(super) fn finish_on_host(&self) {
        self.work.fetch_xor(of(End::Receiver, BUSY) | RECEIVER_GONE | COPIED_AT_ONCE, AcqRel);
    }

    /// Gives back a claim of `share` bytes, which may be 0, and makes no more.
    pub(super) fn give_up(&self, end: End, share: usize, why: Why) {
        self.update(|work| {
            let flag = if work.is_bouncing() { CANCELLED } else { of(end, UNABLE) };
            (work.with(flag, why) - share as u64) & !of(end, BUSY)
        });
    }

    pub(super) fn mark_filled(&self) {
        self.work.fetch_or(FILLED, AcqRel);
    }

    /// Asks the other end for its allocation's file descriptor.
    pub fn ask_for_descriptor(&self, asker: End) {
        self.work.fetch_or(of(asker, WANTS_DESCRIPTOR), AcqRel);
    }

    pub(super) fn mark_descriptor_sent(&self, asker: End) {
        self.work.fetch_and(!of(asker, WANTS_DESCRIPTOR), AcqRel);
    }
}
