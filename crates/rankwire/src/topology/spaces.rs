//! The ids under which neighbour collectives and partitioned messages travel.
//!
//! They need no agreement, and no receive of a user's or of another collective can match them. All
//! are odd, as a collective's is, so that a report of a hang names the call and not its messages.

use super::ids::accept_id;
use crate::{Communicator, Result};

/// No communicator has this id or a greater one.
pub(crate) const FIRST_RESERVED: u32 = 0_u32.wrapping_sub(2 * PARTITIONED_IDS);

const PARTITIONED_IDS: u32 = 1 << 21;

/// Carries neighbour collectives. Their tag is their communicator's id, and that of a persistent
/// one's handshake is the next number.
pub(crate) const NEIGHBOURS_ID: u32 = FIRST_RESERVED + PARTITIONED_IDS + 1;

/// The id and tag of the handshakes of a communicator's partitioned messages with a user's tag.
///
/// The two take more bits than an envelope has. After a job's first million communicators, two
/// pairs can have one address, at odds of one in 2^52, so the handshake repeats both.
pub(crate) fn partitioned_address(id: u32, tag: u32) -> (u32, u32) {
    let rest = (id / PARTITIONED_IDS).wrapping_mul(0x9e37_79b9);
    (FIRST_RESERVED + id % PARTITIONED_IDS + 1, tag ^ rest)
}

impl Communicator {
    /// An id that nothing else in the job has, for messages that a handshake has matched.
    pub(crate) fn private_id(&self) -> Result<u32> {
        accept_id(self.take_id()).map(|id| id + 1)
    }
}
