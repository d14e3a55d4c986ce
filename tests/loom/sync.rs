//! Loom's atomics, in a form that can start as zeros in a mapping.
//!
//! The word in the mapping names one of loom's atomics, which it gets on first use. Those are all
//! made before any thread starts, since loom counts the making as a write.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use loom::sync::atomic::fence;

const ATOMICS: usize = 24;

/// A sleeper's system call is taken to outlast a sender's store, as if the sender had a fence.
pub fn light_fence() {
    fence(SeqCst);
}

macro_rules! atomic {
    ($name:ident, $pool:ident) => {
        thread_local! {
            static $pool: (RefCell<Vec<loom::sync::atomic::$name>>, Cell<usize>) =
                const { (RefCell::new(Vec::new()), Cell::new(0)) };
        }

        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        impl $name {
            fn start_run() {
                $pool.with(|(atomics, used)| {
                    atomics.replace((0..ATOMICS).map(|_| Default::default()).collect());
                    used.set(0);
                });
            }
        }

        impl Deref for $name {
            type Target = loom::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                $pool.with(|(atomics, used)| {
                    if self.0.load(Relaxed) == 0 {
                        used.set(used.get() + 1);
                        self.0.store(used.get() as _, Relaxed);
                    }
                    let atomic = &raw const atomics.borrow()[self.0.load(Relaxed) as usize - 1];
                    // SAFETY: the pool stays as it is until the next run, when this word has gone.
                    unsafe { &*atomic }
                })
            }
        }
    };
}

atomic!(AtomicU32, NARROW);
atomic!(AtomicU64, WIDE);

pub fn start_run() {
    AtomicU32::start_run();
    AtomicU64::start_run();
}
