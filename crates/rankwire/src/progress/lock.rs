//! A lock that costs no atomic instruction while only the thread that made it takes it.
//!
//! An atomic exchange waits for all earlier stores, such as those of the last message, to reach the
//! other core. So the *owner* only sets a flag of its own while the lock is biased to it. Any other
//! thread first revokes the bias, and has the kernel put a barrier into the owner's program.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// A revocation costs some microseconds, so the owner earns the bias by this many turns in a row.
const TURNS_FOR_BIAS: u32 = 1024;

static HAS_BARRIERS: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

pub(super) struct BiasedLock<T> {
    owner: usize,
    /// Changed only by the holder of `is_taken`.
    is_biased: AtomicBool,
    /// Written only by the owner, which holds the lock if it sets this and then finds the bias.
    owner_is_in: AtomicBool,
    is_taken: AtomicBool,
    owner_turns: AtomicU32,
    contenders: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only one guard at a time reaches the value.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Differs between live threads, and is cheaper than their id or a thread-local.
#[inline(always)]
fn thread_mark() -> usize {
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
    /// The calling thread is its owner.
    pub fn new(value: T) -> Self {
        Self {
            owner: thread_mark(),
            is_biased: (*HAS_BARRIERS).into(),
            owner_is_in: false.into(),
            is_taken: false.into(),
            owner_turns: 0.into(),
            contenders: 0.into(),
            value: value.into(),
        }
    }

    #[inline(always)]
    pub fn is_owner(&self) -> bool {
        thread_mark() == self.owner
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
        // An owner that is in already must wait for itself, as with any lock.
        if self.is_owner() && !self.owner_is_in.load(Relaxed) {
            self.owner_is_in.store(true, Relaxed);
            // Pairs with the barrier in `revoke`.
            compiler_fence(SeqCst);
            if self.is_biased.load(Acquire) && !self.is_taken.load(Acquire) {
                return &self.owner_is_in;
            }
            self.owner_is_in.store(false, Release);
        }
        self.acquire_unbiased()
    }

    #[inline(never)]
    fn acquire_unbiased(&self) -> &AtomicBool {
        let try_take = || !self.is_taken.load(Relaxed) && !self.is_taken.swap(true, Acquire);
        if !try_take() {
            self.contend_until(try_take);
        }
        if self.is_biased.load(Relaxed) {
            self.revoke();
        }
        let turns = if self.is_owner() { self.owner_turns.load(Relaxed) + 1 } else { 0 };
        self.owner_turns.store(turns % TURNS_FOR_BIAS, Relaxed);
        if turns == TURNS_FOR_BIAS && *HAS_BARRIERS {
            self.is_biased.store(true, Relaxed);
        }
        &self.is_taken
    }

    #[cold]
    fn revoke(&self) {
        self.is_biased.store(false, SeqCst);
        // Afterwards either the owner's flag is seen here, or the owner will see the bias gone.
        if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
            eprintln!("rankwire: the kernel now refuses membarrier ({error}); allow that call");
            std::process::abort();
        }
        self.contend_until(|| !self.owner_is_in.load(Acquire));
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
    /// The owner's flag is the owner's to clear.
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
                    (own_turns + 1, biased_turns + u64::from(lock.is_biased.load(Relaxed)));
            }
        });
        assert_eq!(*lock.lock(), [own_turns + 500; 2]);
        assert_eq!(biased_turns > 0, *HAS_BARRIERS);
    }
}
