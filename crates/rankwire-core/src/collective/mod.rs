//! Schedules of collective operations: what one rank sends, receives, copies and combines.
//!
//! The messages of a schedule follow only from what every rank knows: the [`Collective`], the
//! [`Topology`] and the agreed [`Placement`]. No schedule counts on a send being buffered.

mod call;
mod exchange;
mod inter;
mod neighbours;
mod ranges;
mod reduction;
mod rooted;
mod schedule;
mod tag;
mod topology;

pub use call::{Blocks, Call, Collective, Placement, Reduction, SMALL_REDUCTION, Share};
pub use inter::NOT_THE_ROOT;
pub use neighbours::{Bundle, Edge, Edges, bundle};
pub use ranges::Ranges;
pub use reduction::Order;
pub use rooted::FEW_RANKS;
pub use schedule::{Area, Place, Schedule, Step};
pub use tag::{MAX_PENDING, Sequence, Tag};
pub use topology::Topology;
