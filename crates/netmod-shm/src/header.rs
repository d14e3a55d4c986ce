//! What the members of a node tell each other of themselves, such as that they sleep.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use crate::layout::MAX_MEMBERS;
use crate::region::{Apart, Shared};
use crate::sync::{AtomicU32, AtomicU64, fence, light_fence};

const LOST: u32 = 2;

/// What concerns the whole node.
#[repr(C)]
pub struct NodeHeader {
    /// Grows whenever a member is found to have died, or leaves in a panic or after a failure.
    pub losses: AtomicU32,
    /// One more than the first of those, which is the one to blame.
    pub first_lost: AtomicU32,
    /// 1 once a member has said that it cannot map another's GPU memory.
    pub has_told_of_ipc: AtomicU32,
}

/// What others need to know of a member.
#[repr(C)]
pub struct MemberHeader {
    /// Read at every packet and seldom written.
    pub calm: Apart<Calm>,
    /// A bit for each member that sleeps until this one's inbox has room.
    pub waiting_for_room: [AtomicU64; MAX_MEMBERS / 64],
    /// A bit for each higher member that made its pair's last copy on a GPU that they share.
    pub higher_has_turn: [AtomicU64; MAX_MEMBERS / 64],
    /// Counts its copies that have waited for a turn at a GPU that it shares.
    pub turns_waited: Apart<AtomicU32>,
    pub unmapping: Apart<Unmapping>,
    /// One more than the member in whose common ring this one may be writing, or 0.
    pub writing_to: Apart<AtomicU32>,
    /// A bit for each of its pool's buffers that another member has given back.
    pub returned_buffers: Apart<AtomicU32>,
}

/// How others reach the thread that unmaps their GPU memory for a member.
#[repr(C)]
pub struct Unmapping {
    /// A futex that counts the reasons to wake.
    pub bell: AtomicU32,
    pub holds_mappings: AtomicU32,
    /// An allocation to unmap, until that is done. Otherwise 0.
    pub request: AtomicU64,
}

#[repr(C)]
pub struct Calm {
    /// Not 0 while the member wants its doorbell rung.
    asleep: AtomicU32,
    /// Not 0 once the member has left: in order, or as [`LOST`].
    closed: AtomicU32,
    /// How many of its lanes have a producer.
    pub lanes_taken: AtomicU32,
    /// Not 0 if `waiting_for_room` may have a bit set.
    pub room_wanted: AtomicU32,
}

// SAFETY: only atomics.
unsafe impl Shared for NodeHeader {}
// SAFETY: only atomics.
unsafe impl Shared for MemberHeader {}

impl Calm {
    /// Asks for the doorbell. The member must look for news once more before it sleeps.
    pub fn fall_asleep(&self) {
        self.asleep.store(1, Relaxed);
        fence(SeqCst);
    }

    pub fn get_up(&self) {
        self.asleep.store(0, Relaxed);
    }

    /// Whether the member has asked for the doorbell and nobody has rung it.
    pub fn is_asleep(&self) -> bool {
        self.asleep.load(Relaxed) != 0
    }

    /// Calls `ring` if the member sleeps and nobody else has. The news must have been stored first.
    #[inline]
    pub fn wake(&self, ring: impl FnOnce()) {
        light_fence();
        if self.asleep.load(Relaxed) != 0 && self.asleep.swap(0, SeqCst) != 0 {
            ring();
        }
    }

    pub fn close(&self) {
        self.closed.store(1, SeqCst);
    }

    pub fn mark_lost(&self) {
        self.closed.store(LOST, SeqCst);
    }

    pub fn is_lost(&self) -> bool {
        self.closed.load(Acquire) == LOST
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire) != 0
    }
}
