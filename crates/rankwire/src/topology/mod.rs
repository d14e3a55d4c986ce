//! New communicators, groups, grids and graphs.
//!
//! Making a communicator is a [collective](crate::collective) of the one that it comes from.
//! Dropping its last clone frees it, on that rank alone; requests that are under way go on.

mod derive;
mod duplicating;
mod founding;
mod graph;
mod grid;
mod group;
mod ids;
mod inter;
mod jobs;
mod recovery;
mod spaces;

pub(crate) use self::derive::decide;
pub use self::duplicating::Duplicating;
pub use self::graph::Graph;
pub use self::grid::{Axis, Grid};
pub use self::group::Group;
pub(crate) use self::ids::{ContextIds, FOUNDERS_ID};
pub(crate) use self::jobs::Side;
pub use self::recovery::{Agreed, Agreeing, Shrinking};
pub(crate) use self::spaces::{FIRST_RESERVED, NEIGHBOURS_ID, partitioned_address};
#[doc(hidden)]
pub use {crate::job::Port, rankwire_pmi::spawn::Program};
