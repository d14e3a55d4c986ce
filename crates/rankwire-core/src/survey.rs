//! What start-up must know of all ranks, found without any rank reading from all.
//!
//! Each rank leaves a [`Survey`] of itself with the launcher. In each further round, some ranks
//! merge up to [`RADIX`] surveys of the round before, until rank 0 has the whole job's.

use bytemuck::{Pod, Zeroable};

use crate::NodeMap;

/// The most surveys that a rank reads in one round.
pub const RADIX: usize = 64;

/// What is known of some of a job's ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Survey {
    /// The least room that any has for unexpected messages.
    pub eager_room: u64,
    /// The most ranks on any of their nodes.
    most_on_node: u32,
    /// The fewest on any node but the job's last, or 0 if some node's ranks are not consecutive.
    fewest_on_node: u32,
}

impl Survey {
    /// That of one rank in a job of `size`. `node` lists the ranks of its node, rising.
    pub fn of_rank(size: usize, node: &[usize], eager_room: u64) -> Self {
        let (count, end) = (node.len(), node[node.len() - 1] + 1);
        let fewest_on_node = match end - node[0] == count {
            false => 0,
            true if end == size => u32::MAX,
            true => count as u32,
        };
        Self { eager_room, most_on_node: count as u32, fewest_on_node }
    }

    /// That of the ranks of both.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            eager_room: self.eager_room.min(other.eager_room),
            most_on_node: self.most_on_node.max(other.most_on_node),
            fewest_on_node: self.fewest_on_node.min(other.fewest_on_node),
        }
    }

    /// The map of the job that this is the whole survey of, unless that takes a list of all ranks.
    pub fn nodes(self, size: usize) -> Option<NodeMap> {
        let is_regular = self.fewest_on_node >= self.most_on_node;
        is_regular.then(|| NodeMap::in_blocks(size, self.most_on_node as usize))
    }

    /// For each round of merging, the other ranks whose latest surveys `rank` reads.
    pub fn rounds(rank: usize, size: usize) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        let steps = std::iter::successors(Some(1_usize), |step| step.checked_mul(RADIX));
        steps.take_while(move |&step| step < size).map(move |step| {
            let reach = if rank.is_multiple_of(step * RADIX) { step * RADIX } else { 0 };
            (rank + step..size.min(rank + reach)).step_by(step)
        })
    }
}
