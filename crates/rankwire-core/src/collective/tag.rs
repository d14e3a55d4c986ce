//! The tags of a collective's messages: which call they belong to, and what the sender took it for.
//!
//! Receives name their tag exactly, so ranks that disagree never take each other's bytes.

use super::{Blocks, Call, Collective, Share};

const SIGNATURE_BITS: u32 = 12;
const SEQUENCES: u32 = 1 << (u32::BITS - SIGNATURE_BITS);

/// A prime, so that calls that differ in one field, by less than this, never share a signature.
const SIGNATURES: u64 = 4093;
/// Stands in the tag of every reduction whose ranks agree on a placement, so that none takes another's
/// data for its answer. The signatures are compared as part of that agreement.
const LARGE_REDUCTION: u32 = SIGNATURES as u32 + 1;

/// The most collectives that may be pending on one communicator.
pub const MAX_PENDING: usize = 1 << 16;

/// The place of a call among its communicator's collectives. It wraps round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sequence(pub u32);

impl Sequence {
    /// The place of the call with this number, counted from 0.
    #[inline]
    pub fn of(call: u64) -> Self {
        Self((call % u64::from(SEQUENCES)) as u32)
    }

    /// Whether this came shortly before `other`. Anything else is taken to lie ahead, since a rank
    /// that only sends can run far in front.
    pub fn is_before(self, other: Self) -> bool {
        (1..=MAX_PENDING).contains(&((other.0.wrapping_sub(self.0) % SEQUENCES) as usize))
    }
}

/// The tag of a collective's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u32);

impl Tag {
    /// The tag of every message of a call.
    #[inline]
    pub fn of(sequence: Sequence, call: &Call) -> Self {
        let signature =
            if call.is_reduction_to_place() { LARGE_REDUCTION } else { call.signature() };
        Self(sequence.0 << SIGNATURE_BITS | signature)
    }

    /// The tag of the empty message with which a rank says that it has given a call up.
    pub fn giving_up(sequence: Sequence) -> Self {
        Self(sequence.0 << SIGNATURE_BITS)
    }

    /// The call that the message belongs to.
    #[inline]
    pub fn sequence(self) -> Sequence {
        Sequence(self.0 >> SIGNATURE_BITS)
    }
}

impl Call {
    /// A digest of what all ranks must agree on, from 1 to 4093.
    #[inline(always)]
    pub fn signature(&self) -> u32 {
        let even = |blocks: &Blocks| match blocks {
            Blocks::Even(len) if !(self.has_room | self.is_between_groups) => *len as u64 + 1,
            _ => 0,
        };
        // Two groups have different blocks.
        let digest = |blocks: &Blocks| if self.is_between_groups { 0 } else { blocks.digest() };
        let (kind, root, len, detail) = match &self.collective {
            Collective::Barrier => (0, 0, 0, 0),
            Collective::Broadcast { root, len } => (1, *root, *len as u64, 0),
            Collective::Gather { root, blocks, .. } => (2, *root, even(blocks), 0),
            Collective::Scatter { root, blocks, .. } => (3, *root, even(blocks), 0),
            Collective::Allgather { blocks, .. } => (4, 0, digest(blocks), 0),
            Collective::Alltoall { received, .. } => (5, 0, even(received), self.in_place.into()),
            Collective::Reduce(reduction) => {
                let len = reduction.len as u64;
                let (kind, root, len) = match &reduction.share {
                    Share::All => (6, 0, len),
                    Share::Root(root) => (7, *root, len),
                    Share::Scattered(blocks) => (8, 0, digest(blocks)),
                    Share::Inclusive => (9, 0, len),
                    Share::Exclusive => (10, 0, len),
                };
                (kind, root, len, u64::from(reduction.operation))
            }
        };
        let sum = kind * 1201 + root as u64 * 2357 + detail * 3259 + len % SIGNATURES;
        (sum % SIGNATURES) as u32 + 1
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::collective::{Placement, Reduction, SMALL_REDUCTION};

    #[test]
    fn calls_that_differ_in_root_or_length_have_different_tags() {
        let tag = |root, len| {
            Tag::of(Sequence(7), &Call::new(Collective::Broadcast { root, len }, true)).0
        };
        let by_root: HashSet<_> = (0..4093).map(|root| tag(root, 8)).collect();
        let by_len: HashSet<_> = (0..4093).map(|len| tag(0, len << 20)).collect();
        assert_eq!((by_root.len(), by_len.len()), (4093, 4093));
        assert!(!by_root.contains(&Tag::giving_up(Sequence(7)).0));
        assert!(by_root.iter().all(|&tag| Tag(tag).sequence() == Sequence(7)));
    }

    #[test]
    fn no_small_reduction_has_the_tag_of_a_large_one() {
        let tag = |len| {
            let share = Share::All;
            let reduction = Reduction { share, len, element: 1, commutes: true, operation: 0 };
            Tag::of(Sequence(7), &Call::new(Collective::Reduce(reduction), false))
        };
        let large = tag(SMALL_REDUCTION + 1);
        assert!((0..=SMALL_REDUCTION).all(|len| tag(len) != large));
        assert_eq!(large.sequence(), Sequence(7));
    }

    #[test]
    fn over_a_network_only_an_allreduce_of_several_segments_has_that_tag() {
        let has_it = |len| {
            let share = Share::All;
            let reduction = Reduction { share, len, element: 1, commutes: true, operation: 0 };
            let call = Call::new(Collective::Reduce(reduction), false);
            Tag::of(Sequence(0), &Call { placement: Placement::Network, ..call }).0
                == LARGE_REDUCTION
        };
        assert_eq!([SMALL_REDUCTION + 1, 4 << 20, (4 << 20) + 1].map(has_it), [false, false, true]);
    }

    #[test]
    fn order_holds_where_sequences_wrap() {
        let last = Sequence(SEQUENCES - 1);
        let next = Sequence::of(SEQUENCES.into());
        assert_eq!(next, Sequence(0));
        assert!(last.is_before(next));
        assert!(!next.is_before(last) && !last.is_before(last));
    }
}
