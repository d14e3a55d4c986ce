//! MPI's matching rules, at a constant cost per message however deep the queues are.
//!
//! Each queue keeps its newest entries in arrival order, and moves one into a hash index only when
//! a search of a long queue passes over it. Traffic that matches in order therefore hashes nothing, and
//! neither does an exchange with a few neighbours.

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

/// A queue of up to this length is searched in order, which costs less than indexing it.
const SHORT_QUEUE: usize = 16;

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RequestId;

    /// Takes the oldest entry that is wanted.
    fn take_from<T>(list: &mut Vec<(T, u32)>, is_wanted: impl Fn(&T) -> bool) -> Option<u32> {
        list.iter().position(|it| is_wanted(&it.0)).map(|place| list.remove(place).1)
    }

    #[test]
    fn both_queues_match_as_plain_lists_do_while_they_grow_and_shrink() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut posted, mut unexpected) =
            (PostedReceives::default(), UnexpectedMessages::default());
        let (mut receives, mut messages) = (Vec::new(), Vec::new());
        for id in 0..20_000 {
            let envelope =
                Envelope { communicator: 0, peer: random.u32(..4), tag: random.u32(..4) };
            let pattern = pattern_for(envelope, random.usize(..SHAPES));
            let goal = [2, SHORT_QUEUE, 3 * SHORT_QUEUE][id as usize / 300 % 3];
            if receives.len() < goal {
                posted.push(pattern, RequestId(id));
                receives.push((pattern, id));
            } else {
                let due = take_from(&mut receives, |it| it.matches(envelope));
                assert_eq!(posted.take(envelope).map(|it| it.0), due);
            }
            if messages.len() < goal {
                unexpected.push(envelope, id);
                messages.push((envelope, id));
            } else {
                let due = take_from(&mut messages, |&it| pattern.matches(it));
                assert_eq!(unexpected.take(pattern), due);
            }
        }
    }
}
