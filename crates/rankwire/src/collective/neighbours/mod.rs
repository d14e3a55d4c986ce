//! Collectives in which a rank exchanges blocks with its neighbours in a graph, and with no others.
//!
//! All ranks start them in one order and post every message at once, so plain ordered matching
//! pairs the blocks. They take no turn among the communicator's other collectives.

mod blocks;
mod calls;
mod exchange;
mod persistent;
mod plan;

pub use self::blocks::NeighbourBlocks;
pub use self::persistent::{NeighbourExchange, PlannedExchange};
