//! Waits that something other than the engine may end.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rankwire::{Communicator, Pending, Request};

use crate::comm;
use crate::registry::lock;

/// Waits for what the engine cannot block on. The longer it takes, the more seldom it looks.
pub fn poll_until(mut is_done: impl FnMut() -> bool) {
    const SPIN: Duration = Duration::from_millis(1);
    const LONGEST_NAP: Duration = Duration::from_millis(2);
    let mut since = None;
    while !is_done() {
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited > SPIN {
            std::thread::sleep((waited / 16).min(LONGEST_NAP));
        }
    }
}

/// The tag of the next alarm, and those of the alarms that have not rung.
static ALARMS: Mutex<(u32, Vec<u32>)> = Mutex::new((0, Vec::new()));

/// A receive from this rank, by which a thread that cancels wakes one that blocks in the engine.
pub struct Alarm {
    tag: u32,
    request: Request<Vec<u8>>,
}

impl Alarm {
    /// The caller then looks for wishes to cancel, before it blocks.
    pub fn set(own: &Communicator) -> Self {
        let (next, waiting) = &mut *lock(&ALARMS);
        let tag = std::mem::replace(next, (*next + 1) & i32::MAX as u32);
        waiting.push(tag);
        Self { tag, request: own.irecv(Vec::new(), 0, tag) }
    }

    pub fn pending(&mut self) -> &mut dyn Pending {
        &mut self.request
    }

    pub fn ring_all() {
        let Ok(own) = comm::for_alarms() else { return };
        // A send fails only if the engine has, which ends every wait.
        lock(&ALARMS).1.drain(..).for_each(|tag| _ = own.send(&[0_u8; 0], 0, tag));
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        lock(&ALARMS).1.retain(|&tag| tag != self.tag);
    }
}
