//! The words beside a window's memory through which ranks lock it, signal it and update it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rankwire_core::rma::{Lock, Place, Rule, Update};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::Bytes;
use crate::buffer::{Span, host_span};
use crate::collective::Operator;

const EXCLUSIVE: u32 = 1 << 31;
/// Accumulates take turns only if their elements start in the same stripes of the window.
const STRIPES: usize = 8;
const STRIPE: usize = 8 << 10;
/// About the most bytes that are updated in one turn.
pub(super) const TILE: usize = 64 << 10;

/// How often a rank that waits for a stripe asks whether its holder lives.
const ATTEMPTS_PER_INQUIRY: u64 = 1024;

/// This process's id, which would otherwise take a system call for each update.
static PROCESS: AtomicU32 = AtomicU32::new(0);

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
    /// Each is 0, or the id of the process that has its turn.
    stripes: [Apart<AtomicU32>; STRIPES],
}

impl Control {
    /// Must come before this process's first update.
    pub fn note_process() {
        PROCESS.store(std::process::id(), Relaxed);
    }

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
    fn each_stripe(&self, offset: usize, len: usize, visit: impl Fn(&AtomicU32)) {
        let (first, end) = (offset / STRIPE, offset % STRIPE + len);
        if end <= STRIPE {
            return visit(&self.stripes[first % STRIPES].0);
        }
        let is_in_range = |&index: &usize| index.wrapping_sub(first) % STRIPES * STRIPE < end;
        (0..STRIPES).filter(is_in_range).for_each(|index| visit(&self.stripes[index].0));
    }
}

#[inline(always)]
fn release(stripe: &AtomicU32) {
    stripe.store(0, Release);
}

/// Takes a stripe when it is free, or from a process that has died with it.
#[inline(always)]
fn take(stripe: &AtomicU32) {
    #[inline(always)]
    fn take_from(stripe: &AtomicU32, holder: u32) -> bool {
        stripe.compare_exchange(holder, PROCESS.load(Relaxed), Acquire, Relaxed).is_ok()
    }
    #[cold]
    fn contend(stripe: &AtomicU32) {
        let is_gone = |holder: u32| {
            Pid::from_raw(holder as i32).is_some_and(|it| test_kill_process(it) == Err(Errno::SRCH))
        };
        for attempt in 1_u64.. {
            let holder = stripe.load(Relaxed);
            let is_free =
                holder == 0 || attempt.is_multiple_of(ATTEMPTS_PER_INQUIRY) && is_gone(holder);
            if is_free && take_from(stripe, holder) {
                return;
            }
            // Its holder may need this core.
            if attempt < 256 { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
    if !take_from(stripe, 0) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_takes_its_turn_from_a_process_that_died_in_one() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        Control::note_process();
        let (control, mut has_run) = (Control::default(), false);
        control.stripes[0].0.store(child.id(), Relaxed);
        control.alone_in(0, 8, || has_run = true);
        assert!(has_run && control.stripes[0].0.load(Relaxed) == 0);
    }
}
