//! Schedules of collective operations: what one rank sends, receives, copies and combines.
//!
//! The messages of a schedule follow only from what every rank knows: the [`Collective`], the
//! [`Topology`] and the agreed [`Placement`]. No schedule counts on a send being buffered.

mod call;
mod exchange;
mod reduction;
mod rooted;
mod schedule;
mod tag;
mod topology;

pub use call::{Blocks, Call, Collective, Placement, Reduction, SMALL_REDUCTION, Share};
pub use schedule::{Area, Place, Schedule, Step};
pub use tag::{MAX_PENDING, Sequence, Tag};
pub use topology::Topology;

/// The rounds of a dissemination barrier: in each, send to the first rank and receive from the
/// second.
pub fn barrier_rounds(rank: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    std::iter::successors(Some(1), |distance| Some(distance * 2))
        .take_while(move |&distance| distance < size)
        .map(move |distance| ((rank + distance) % size, (rank + size - distance) % size))
}
