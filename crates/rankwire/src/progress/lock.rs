//! A lock that costs no atomic instruction while one thread alone takes it.
//!
//! An atomic exchange waits for all earlier stores, such as those of the last message, to reach the
//! other core. So a thread to which the lock is *biased* only sets a flag of its own. Any other
//! first revokes the bias, and has the kernel put a barrier into that thread's program.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// A revocation costs some microseconds, so a thread earns the bias by this many turns in a row.
const TURNS_FOR_BIAS: u32 = 1024;

static HAS_BARRIERS: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

/// The most threads that ever get the bias. A thread's mark is a multiple of this.
const SEATS: usize = 16;

pub(super) struct BiasedLock<T> {
    /// The mark of the thread that has the bias plus its seat, or 0. Changed only under `is_taken`.
    bias: AtomicUsize,
    /// By seat, and written only by that seat's thread, which holds the lock if it sets its flag and
    /// then finds the bias.
    is_in: [AtomicBool; SEATS],
    is_taken: AtomicBool,
    /// Under `is_taken`: each seat's thread, and the last taker with its turns in a row.
    seats: [AtomicUsize; SEATS],
    last_taker: AtomicUsize,
    turns: AtomicU32,
    contenders: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only one guard at a time reaches the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Differs between live threads, and is cheaper than their id or a thread-local.
#[inline(always)]
pub(super) fn thread_mark() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        let control_block;
        // SAFETY: the psABI keeps the address of a thread's control block in its first word.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) control_block, options(nostack, readonly, preserves_flags));
        }
        control_block
    }
    // SAFETY: it has no preconditions.
    #[cfg(not(target_arch = "x86_64"))]
    return unsafe { libc::pthread_self() as usize };
}

impl<T> BiasedLock<T> {
    /// It starts biased to the calling thread.
    pub fn new(value: T) -> Self {
        let (is_in, is_taken, seats, last_taker, turns, contenders) = Default::default();
        let lock = Self {
            bias: 0.into(),
            is_in,
            is_taken,
            seats,
            last_taker,
            turns,
            contenders,
            value: value.into(),
        };
        lock.take_bias();
        lock
    }

    /// Whether the calling thread has the bias.
    #[inline(always)]
    pub fn is_biased_here(&self) -> bool {
        (self.bias.load(Relaxed) ^ thread_mark()) < SEATS
    }

    /// Whether a thread waits for the lock.
    #[inline(always)]
    pub fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        Guard { lock: self, held: self.acquire(), thread: PhantomData }
    }

    /// Returns the flag whose clearing releases the lock.
    #[inline(always)]
    fn acquire(&self) -> &AtomicBool {
        let bias = self.bias.load(Relaxed);
        // A thread that is in already must wait for itself, as with any lock.
        if let Some(is_in) = self.is_in.get(bias ^ thread_mark())
            && !is_in.load(Relaxed)
        {
            is_in.store(true, Relaxed);
            // Pairs with the barrier in `revoke`.
            compiler_fence(SeqCst);
            if self.bias.load(Acquire) == bias && !self.is_taken.load(Acquire) {
                return is_in;
            }
            is_in.store(false, Release);
        }
        self.acquire_unbiased()
    }

    #[inline(never)]
    fn acquire_unbiased(&self) -> &AtomicBool {
        let try_take = || !self.is_taken.load(Relaxed) && !self.is_taken.swap(true, Acquire);
        if !try_take() {
            self.contend_until(try_take);
        }
        if self.bias.load(Relaxed) != 0 {
            self.revoke();
        }
        let is_again = self.last_taker.load(Relaxed) == thread_mark();
        let turns = if is_again { self.turns.load(Relaxed) + 1 } else { 0 };
        self.last_taker.store(thread_mark(), Relaxed);
        self.turns.store(turns % TURNS_FOR_BIAS, Relaxed);
        if turns == TURNS_FOR_BIAS {
            self.take_bias();
        }
        &self.is_taken
    }

    #[cold]
    fn take_bias(&self) {
        let mark = thread_mark();
        let seat = self.seats.iter().position(|seat| [0, mark].contains(&seat.load(Relaxed)));
        if let Some(seat) = seat.filter(|_| *HAS_BARRIERS && mark.is_multiple_of(SEATS)) {
            self.seats[seat].store(mark, Relaxed);
            self.bias.store(mark + seat, Relaxed);
        }
    }

    #[cold]
    fn revoke(&self) {
        let seat = self.bias.swap(0, SeqCst) % SEATS;
        // Afterwards either that thread's flag is seen here, or the thread will see the bias gone.
        if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
            eprintln!("rankwire: the kernel now refuses membarrier ({error}); allow that call");
            std::process::abort();
        }
        self.contend_until(|| !self.is_in[seat].load(Acquire));
    }

    #[cold]
    fn contend_until(&self, is_free: impl Fn() -> bool) {
        self.contenders.fetch_add(1, Relaxed);
        let mut attempts = 0_u32;
        while !is_free() {
            attempts = attempts.saturating_add(1);
            match attempts {
                ..32 => std::hint::spin_loop(),
                32..1024 => std::thread::yield_now(),
                // The holder is in a long driver call.
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
        }
        self.contenders.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    held: &'a AtomicBool,
    /// A thread's flag is its own to clear.
    thread: PhantomData<*mut T>,
}

impl<T> Guard<'_, T> {
    /// Runs `pause` without the lock.
    pub fn unlocked(&mut self, pause: impl FnOnce()) {
        struct Relock<'a, 'b, T>(&'a mut Guard<'b, T>);
        impl<T> Drop for Relock<'_, '_, T> {
            fn drop(&mut self) {
                self.0.held = self.0.lock.acquire();
            }
        }
        self.held.store(false, Release);
        let _also_after_a_panic = Relock(self);
        pause();
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's one guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's one guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.held.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bias_passes_to_the_thread_that_uses_the_lock() {
        let lock = BiasedLock::new(0_u32);
        let take_over = || {
            (0..=TURNS_FOR_BIAS).for_each(|_| *lock.lock() += 1);
            assert_eq!(lock.is_biased_here(), *HAS_BARRIERS);
        };
        std::thread::scope(|scope| _ = scope.spawn(take_over));
        assert!(!lock.is_biased_here());
        take_over();
        assert_eq!(*lock.lock(), 2 * (TURNS_FOR_BIAS + 1));
    }

    #[test]
    fn no_update_is_lost_while_the_bias_comes_and_goes() {
        let (lock, is_done) = (BiasedLock::new([0_u64; 2]), AtomicBool::new(false));
        let add = || {
            let mut counts = lock.lock();
            assert_eq!(counts[0], counts[1]);
            counts[0] += 1;
            std::hint::black_box(&mut *counts)[1] += 1;
        };
        let (mut own_turns, mut biased_turns) = (0, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..500 {
                    add();
                    std::thread::sleep(Duration::from_micros(200));
                }
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                add();
                (own_turns, biased_turns) =
                    (own_turns + 1, biased_turns + u64::from(lock.is_biased_here()));
            }
        });
        assert_eq!(*lock.lock(), [own_turns + 500; 2]);
        assert_eq!(biased_turns > 0, *HAS_BARRIERS);
    }
}
