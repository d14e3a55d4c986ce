//! A segment whose rings fill and wrap within a few records.

use crate::ring::FRONT;

pub const MAX_MEMBERS: usize = 64;
pub const RING_SLOTS: usize = 4;
pub const RECORDS_BEFORE_LANE: u32 = 1;
pub const CAPACITY: usize = 256;
const PAGE: usize = 4096;

#[derive(Clone, Copy)]
pub struct Layout {
    pub lanes: usize,
    pub has_common_ring: bool,
    pub capacity: usize,
}

impl Layout {
    /// Where a member's header lies. Its rings follow.
    pub fn part(&self, member: usize) -> usize {
        member * (PAGE + (self.lanes + 1) * self.ring_len())
    }

    pub fn ring(&self, member: usize, index: usize) -> usize {
        self.part(member) + PAGE + index * self.ring_len()
    }

    pub fn ring_len(&self) -> usize {
        FRONT + CAPACITY
    }
}
