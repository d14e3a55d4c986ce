//! Blocks in the engine, also for what only another thread of the program can end.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rankwire::{Pending, tickets};

use crate::abi::*;
use crate::comm;
use crate::environment::is_concurrent;

static WAKE_UPS: AtomicU64 = AtomicU64::new(0);

/// Follows a wish to cancel, or the completion of a generalized request.
pub fn wake_all() {
    WAKE_UPS.fetch_add(1, SeqCst);
    if let Some(world) = comm::predefined_as(COMM_WORLD) {
        tickets::wake(&world.ranks);
    }
}

/// Made before a look at the requests, so that no wake-up is lost between the look and the sleep.
pub struct Waiter(u64);

impl Waiter {
    pub fn new() -> Self {
        Self(WAKE_UPS.load(SeqCst))
    }

    /// Makes progress until one of the requests has ended, or the threads have been woken.
    pub fn block(self, requests: &mut [&mut dyn Pending], awaits_generalized: bool) {
        match comm::predefined_as(COMM_WORLD) {
            _ if !awaits_generalized && !is_concurrent() => _ = rankwire::wait_any(requests),
            Some(world) => {
                let is_woken = || WAKE_UPS.load(SeqCst) != self.0;
                tickets::wait_any_or(&world.ranks, requests, is_woken, awaits_generalized);
            }
            // The rank has finalized, so its requests need no more progress.
            None => rankwire::wait_any(requests).map_or_else(std::thread::yield_now, drop),
        }
    }
}
