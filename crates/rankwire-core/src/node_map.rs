//! Which ranks of a job share a node.

use std::sync::Arc;

/// Which ranks of a job share a node. A node is named by its lowest rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeMap {
    size: usize,
    /// The ranks of every node but the last, if nodes hold consecutive ranks and are that regular.
    per_node: usize,
    /// Each rank's node, in any other case.
    listed: Option<Arc<[u32]>>,
}

impl NodeMap {
    /// Each node holds `per_node` consecutive ranks, and the last may hold fewer.
    pub fn in_blocks(size: usize, per_node: usize) -> Self {
        Self { size, per_node: per_node.max(1), listed: None }
    }

    /// Takes the lowest rank on each rank's node.
    pub fn listed(nodes: Vec<u32>) -> Self {
        let blocks = Self::in_blocks(nodes.len(), nodes.iter().take_while(|&&it| it == 0).count());
        if nodes.iter().enumerate().all(|(rank, &node)| node as usize == blocks.node_of(rank)) {
            return blocks;
        }
        Self { listed: Some(nodes.into()), ..blocks }
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ranks of a full node, if the map is as [`Self::in_blocks`] makes it.
    pub fn block(&self) -> Option<usize> {
        self.listed.is_none().then_some(self.per_node)
    }

    /// The lowest rank on a rank's node. A peer of another job is alone on its own.
    pub fn node_of(&self, rank: usize) -> usize {
        if rank >= self.size {
            return rank;
        }
        self.listed.as_ref().map_or(rank - rank % self.per_node, |nodes| nodes[rank] as usize)
    }

    /// Whether two ranks share a node.
    pub fn are_together(&self, one: usize, other: usize) -> bool {
        self.node_of(one) == self.node_of(other)
    }

    /// The ranks on a rank's node, rising.
    pub fn neighbours(&self, rank: usize) -> impl Iterator<Item = usize> {
        let first = self.node_of(rank);
        let end = self.block().map_or(self.size, |block| self.size.min(first + block));
        (first..end).filter(move |&other| self.node_of(other) == first)
    }
}
