//! The atomics of rings and sleep. `tests/loom` puts its own in their place.

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// Keeps a sender's news before its look at a sleeper's flag, without the stall of a real fence.
///
/// The CPU may still let the look pass the news. The system call that a sleeper makes between its
/// flag and its last look gives such a store time to land, and its time-out covers the rest.
#[inline]
pub fn light_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}
