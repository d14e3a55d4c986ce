//! Where things lie in a node's segment: a header, then an equal part for each member.
//!
//! All zeros is the starting state, so a member's part can be written before that member has come.

use std::ops::Range;

use crate::header::MemberHeader;
use crate::ring;

/// The most ranks on one node.
pub const MAX_MEMBERS: usize = 4096;
/// The most single-producer rings in an inbox.
const MAX_LANES: usize = 8;
/// Where lanes are scarce, the records that a sender must have sent before it takes one, so that
/// they do not all go to the partners of the first barrier.
pub const RECORDS_BEFORE_LANE: u32 = 64;
/// The most records in a ring.
pub const RING_SLOTS: usize = 512;
/// The buffers that each member brings to the [pool](crate::eager_pool), and the size of one.
pub const POOL_BUFFERS: usize = 12;
pub const POOL_BUFFER: usize = crate::EAGER + 128;
/// Parts start on a page, whatever its size.
const ALIGNMENT: usize = 64 << 10;
const HEADER: usize = size_of::<MemberHeader>().next_multiple_of(4096);
const OFFERS: usize = size_of::<crate::copying::Table>().next_multiple_of(4096);
const POOL: usize = (POOL_BUFFERS * POOL_BUFFER).next_multiple_of(4096);

/// The offsets in a segment for some number of members.
#[derive(Clone, Copy)]
pub struct Layout {
    members: usize,
    /// Single-producer rings in each inbox.
    pub lanes: usize,
    /// Whether each inbox has one more ring, for the senders that got no lane.
    pub has_common_ring: bool,
    /// The size of each ring's byte ring.
    pub capacity: usize,
}

impl Layout {
    pub fn new(members: usize) -> Self {
        Self {
            members,
            lanes: members.min(MAX_LANES),
            has_common_ring: members > MAX_LANES,
            capacity: if members <= 4 { 512 << 10 } else { 256 << 10 },
        }
    }

    pub fn len(&self) -> usize {
        self.part(self.members).start
    }

    pub fn node_header(&self) -> Range<usize> {
        0..ALIGNMENT
    }

    /// All that belongs to a member. It starts with the member's header.
    pub fn part(&self, member: usize) -> Range<usize> {
        let rings = self.lanes + usize::from(self.has_common_ring);
        let len = (HEADER + OFFERS + POOL + rings * self.ring_len()).next_multiple_of(ALIGNMENT);
        let start = self.node_header().end + member * len;
        start..start + len
    }

    pub fn offers(&self, member: usize) -> Range<usize> {
        let start = self.part(member).start + HEADER;
        start..start + OFFERS
    }

    /// The offset of one of the buffers that a member brings to the pool.
    #[inline]
    pub fn pool_buffer(&self, member: usize, index: usize) -> usize {
        self.offers(member).end + index * POOL_BUFFER
    }

    /// The offset of a lane or, just after the last lane, of the common ring.
    pub fn ring(&self, member: usize, index: usize) -> usize {
        self.offers(member).end + POOL + index * self.ring_len()
    }

    pub fn ring_len(&self) -> usize {
        ring::FRONT + self.capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_needs_a_few_mebibytes_however_many_there_are() {
        for members in 1..=MAX_MEMBERS {
            assert!(Layout::new(members).len() <= members * (7 << 19), "{members} members");
        }
    }
}
