//! The messages of a neighbour collective: which block answers which, and which blocks share one.

use std::collections::BTreeMap;

/// One rank's neighbours, each with a block of its input or output. `None` has a block and no peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edges {
    /// The ranks that the blocks of the output come from.
    pub sources: Vec<Option<usize>>,
    /// The ranks that the blocks of the input go to.
    pub destinations: Vec<Option<usize>>,
    /// Both lists hold the lower and then the upper neighbour along each axis of a grid.
    pub is_grid: bool,
}

/// A block, and the rank at its other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    /// Its place in its buffer's list.
    pub block: usize,
    /// The rank.
    pub peer: usize,
}

impl Edges {
    /// The blocks to send. The nth for a peer fills that peer's nth [incoming](Self::incoming) block
    /// from this rank.
    pub fn outgoing(&self) -> impl Iterator<Item = Edge> {
        let edge = |(block, peer): (usize, &Option<usize>)| Some(Edge { block, peer: (*peer)? });
        self.destinations.iter().enumerate().filter_map(edge)
    }

    /// The blocks to receive. What a rank of a grid sends downwards arrives from above, which
    /// matters on a periodic axis of one or two ranks, where both neighbours are the same.
    pub fn incoming(&self) -> impl Iterator<Item = Edge> {
        let blocks = (0..self.sources.len()).map(|block| block ^ usize::from(self.is_grid));
        blocks.filter_map(|block| Some(Edge { block, peer: self.sources[block]? }))
    }
}

/// The blocks of one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bundle {
    /// The rank at its other end.
    pub peer: usize,
    /// In the message's order.
    pub blocks: Vec<usize>,
    /// Their bytes.
    pub len: usize,
}

/// Joins a peer's successive blocks into messages of at most `most(peer)` bytes. A longer block
/// goes alone, and an empty one not at all. Both ends cut alike if they agree on the lengths.
pub fn bundle(
    edges: impl Iterator<Item = Edge>,
    lens: &[usize],
    most: impl Fn(usize) -> usize,
) -> Vec<Bundle> {
    let (mut bundles, mut last_of) = (Vec::<Bundle>::new(), BTreeMap::<usize, usize>::new());
    for Edge { block, peer } in edges.filter(|edge| lens[edge.block] > 0) {
        match last_of.get(&peer).map(|&last| &mut bundles[last]) {
            Some(last) if last.len.saturating_add(lens[block]) <= most(peer) => {
                last.blocks.push(block);
                last.len += lens[block];
            }
            _ => {
                last_of.insert(peer, bundles.len());
                bundles.push(Bundle { peer, blocks: vec![block], len: lens[block] });
            }
        }
    }
    bundles
}
