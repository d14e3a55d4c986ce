//! MPI's matching rules, at a constant cost per message however deep the queues are.
//!
//! Each queue keeps its newest entries in arrival order, and moves one into a hash index only when
//! a search passes over it. Traffic that matches in order therefore hashes nothing.

mod chains;
mod fifo;
mod posted;
mod unexpected;

pub(crate) use posted::PostedReceives;
pub(crate) use unexpected::UnexpectedMessages;

use crate::{Envelope, Pattern};

/// Patterns come in four shapes: bit 0 is set for any source, bit 1 for any tag.
const SHAPES: usize = 4;
const ANY_SOURCE_AND_TAG: usize = 3;

fn shape_of(pattern: Pattern) -> usize {
    usize::from(pattern.source.is_none()) | usize::from(pattern.tag.is_none()) << 1
}

/// The one pattern of a shape that matches an envelope.
fn pattern_for(envelope: Envelope, shape: usize) -> Pattern {
    Pattern {
        communicator: envelope.communicator,
        source: (shape & 1 == 0).then_some(envelope.peer),
        tag: (shape & 2 == 0).then_some(envelope.tag),
    }
}

/// Stores `value` at `id` in a table that grows as needed.
fn put<T: Copy + Default>(table: &mut Vec<T>, id: u32, value: T) {
    let id = id as usize;
    if table.len() <= id {
        table.resize(id + 1, T::default());
    }
    table[id] = value;
}
