//! New communicators, groups and grids.
//!
//! Making a communicator is a [collective](crate::collective) of the one that it comes from.
//! Dropping its last clone frees it, on that rank alone; requests that are under way go on.

mod derive;
mod duplicating;
mod grid;
mod group;
mod ids;

pub(crate) use self::derive::decide;
pub use self::duplicating::Duplicating;
pub use self::grid::{Axis, Grid};
pub use self::group::Group;
pub(crate) use self::ids::{ContextIds, FOUNDERS_ID};
