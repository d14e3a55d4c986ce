//! The words beside a window's memory through which ranks lock it, signal it and update it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rankwire_core::rma::{Lock, Place, Rule, Update};

use super::Bytes;
use crate::buffer::{Span, host_span};
use crate::collective::Operator;

const EXCLUSIVE: u32 = 1 << 31;
/// Accumulates take turns only if their elements start in the same stripes of the window.
const STRIPES: usize = 8;
const STRIPE: usize = 8 << 10;
/// About the most bytes that are updated in one turn.
pub(super) const TILE: usize = 64 << 10;

#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// All zeros is its starting state.
#[derive(Default)]
#[repr(C)]
pub(super) struct Control {
    /// [`EXCLUSIVE`], or the number of shared locks.
    lock: Apart<AtomicU32>,
    signals: Apart<AtomicU64>,
    stripes: [Apart<AtomicBool>; STRIPES],
}

impl Control {
    #[inline]
    pub fn try_lock(&self, lock: Lock) -> bool {
        let taken = |word| match lock {
            Lock::Shared => (word != EXCLUSIVE).then_some(word + 1),
            Lock::Exclusive => (word == 0).then_some(EXCLUSIVE),
        };
        self.lock.0.fetch_update(Acquire, Relaxed, taken).is_ok()
    }

    #[inline]
    pub fn unlock(&self, lock: Lock) {
        self.lock.0.fetch_sub(if lock == Lock::Shared { 1 } else { EXCLUSIVE }, Release);
    }

    pub fn signal(&self) {
        self.signals.0.fetch_add(1, Release);
    }

    pub fn signals(&self) -> u64 {
        self.signals.0.load(Acquire)
    }

    /// Updates the host memory of a place, atomically for each element. The operand and `old` are
    /// host memory of the lengths that the update asks for, apart from it and from each other.
    #[inline(always)]
    pub fn update(
        &self,
        (place, memory): (&Place, &Bytes),
        (update, operator): (Update, Option<&Operator>),
        operand: Span,
        old: Option<Span>,
    ) {
        match memory.contiguous() {
            Some(memory) if place.len <= TILE && place.layout.is_none() => {
                let work = || change(memory, update.rule, operator, operand, old);
                self.alone_in(place.offset, place.len, work);
            }
            _ => self.update_in_tiles((place, memory), (update, operator), operand, old),
        }
    }

    /// Runs `work` while no other update touches a range of the window. It must not unwind.
    #[inline(always)]
    pub fn alone_in(&self, offset: usize, len: usize, work: impl FnOnce()) {
        self.each_stripe(offset, len, take);
        work();
        self.each_stripe(offset, len, release);
    }

    #[inline(never)]
    fn update_in_tiles(
        &self,
        (place, memory): (&Place, &Bytes),
        (update, operator): (Update, Option<&Operator>),
        operand: Span,
        old: Option<Span>,
    ) {
        let (step, mut packed) = (TILE.next_multiple_of(update.element.into()), Vec::new());
        for offset in (0..place.len).step_by(step) {
            let len = step.min(place.len - offset);
            let operand = operand.part(update.operand_len(offset), update.operand_len(len));
            let old = old.map(|old| old.part(offset, len));
            self.alone_in(0, STRIPES * STRIPE, || match memory.contiguous() {
                Some(memory) => {
                    change(memory.part(offset, len), update.rule, operator, operand, old)
                }
                None => {
                    packed.resize(len, 0);
                    memory.pack(offset, &mut packed);
                    let address = packed.as_mut_ptr().expose_provenance();
                    // SAFETY: it is host memory of ours, which nothing else uses during the call.
                    let tile = unsafe { host_span(address, len) };
                    change(tile, update.rule, operator, operand, old);
                    if update.rule != Rule::Keep {
                        memory.unpack(offset, &packed);
                    }
                }
            });
        }
    }

    /// Visits the stripes of a range of the window, in one order wherever the range starts.
    #[inline(always)]
    fn each_stripe(&self, offset: usize, len: usize, visit: impl Fn(&AtomicBool)) {
        let (first, end) = (offset / STRIPE, offset % STRIPE + len);
        if end <= STRIPE {
            return visit(&self.stripes[first % STRIPES].0);
        }
        let is_in_range = |&index: &usize| index.wrapping_sub(first) % STRIPES * STRIPE < end;
        (0..STRIPES).filter(is_in_range).for_each(|index| visit(&self.stripes[index].0));
    }
}

#[inline(always)]
fn release(stripe: &AtomicBool) {
    stripe.store(false, Release);
}

#[inline(always)]
fn take(stripe: &AtomicBool) {
    #[cold]
    fn contend(stripe: &AtomicBool) {
        for attempt in 0_u64.. {
            if !stripe.load(Relaxed) && !stripe.swap(true, Acquire) {
                return;
            }
            // Its holder may need this core.
            if attempt < 256 { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
    if stripe.swap(true, Acquire) {
        contend(stripe);
    }
}

#[inline(always)]
fn change(memory: Span, rule: Rule, operator: Option<&Operator>, operand: Span, old: Option<Span>) {
    if let Some(old) = old {
        old.copy_from(memory);
    }
    match (rule, operator) {
        (Rule::Replace, _) => memory.copy_from(operand),
        (Rule::CompareAndSwap, _) if *memory.bytes() == operand.bytes()[memory.len()..] => {
            memory.copy_from(operand.part(0, memory.len()));
        }
        // Only a user's function can fail, and an accumulate takes none.
        (Rule::Combine(_), Some(operator)) => _ = operator.apply(memory, operand),
        _ => {}
    }
}
