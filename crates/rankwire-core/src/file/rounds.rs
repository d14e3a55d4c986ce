//! Decides whether a collective call gathers its pieces, and who sends what to whom in each round.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{Layout, LayoutError, Order};

/// A block of this length costs a file system little more for going alone.
const LARGE_BLOCK: u64 = 256 << 10;

/// A node gets an aggregator for this many of its ranks, up to the most. Writes to one file take
/// turns in a node's kernel, so more would only use memory.
const RANKS_PER_AGGREGATOR: usize = 4;
const MOST_ON_A_NODE: usize = 4;

/// What the ranks tell each other of the bytes that they have yet to move.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Outline {
    start: u64,
    end: u64,
    len: u64,
    /// 0 unless the blocks ascend.
    mean_block: u64,
}

impl Outline {
    /// That of a rank which cannot go on.
    pub const FAILED: Self = Self { start: u64::MAX, end: 0, len: 0, mean_block: 0 };

    /// Whether it is [`Self::FAILED`].
    pub fn has_failed(&self) -> bool {
        self.start == u64::MAX
    }

    /// Of a whole access.
    pub fn of(access: &Layout) -> Self {
        let Range { start, end } = access.touched();
        let mean_block = if access.order() == Order::Ascending { access.mean_block() } else { 0 };
        let [start, end, len, mean_block] =
            [start as usize, end as usize, access.len(), mean_block].map(|it| it as u64);
        Self { start, end, len, mean_block }
    }

    /// Of the bytes of the same ascending access that do not lie before an offset.
    pub fn past(self, access: &Layout, offset: u64) -> Self {
        match access.len_before(offset as isize) {
            done if done == access.len() => Self::default(),
            done => {
                let (start, len) = (access.offset_of(done) as u64, (access.len() - done) as u64);
                Self { start, len, ..self }
            }
        }
    }

    /// Whether it may have bytes in a range of the file.
    pub fn meets(&self, range: &Range<u64>) -> bool {
        self.len > 0 && self.start < range.end && range.start < self.end
    }
}

/// Whether the file would see fewer and larger blocks if aggregators served these accesses.
pub fn is_worth_gathering(all: &[Outline]) -> bool {
    let mut busy: Vec<_> = all.iter().filter(|it| it.len > 0).collect();
    if busy.len() < 2 || busy.iter().any(|it| it.mean_block == 0) {
        return false;
    }
    busy.sort_by_key(|it| it.start);
    let are_interleaved = busy.windows(2).any(|pair| pair[1].start < pair[0].end);
    busy.iter().any(|it| if are_interleaved { it.mean_block } else { it.len } < LARGE_BLOCK)
}

/// Picks aggregators, given each rank's node. Every node gets one before any gets a second.
pub fn choose_aggregators(nodes: &[u32], wanted: Option<usize>) -> Vec<usize> {
    let mut sizes = BTreeMap::<u32, usize>::new();
    let with_place = |(rank, node): (usize, &u32)| {
        let size = sizes.entry(*node).or_default();
        *size += 1;
        (*size, rank)
    };
    let mut ranks: Vec<_> = nodes.iter().enumerate().map(with_place).collect();
    ranks.sort_unstable();
    let is_needed = |&(place, rank): &(usize, usize)| {
        wanted.is_some()
            || place <= sizes[&nodes[rank]].div_ceil(RANKS_PER_AGGREGATOR).min(MOST_ON_A_NODE)
    };
    let count = wanted.map_or(usize::MAX, |it| it.max(1));
    ranks.into_iter().filter(is_needed).take(count).map(|(_, rank)| rank).collect()
}

/// How a file is shared out. A domain always has the same aggregator, which suits file systems
/// that lock by stripe.
#[derive(Clone, Debug)]
pub struct Aggregation {
    /// The bytes in a domain.
    pub domain: usize,
    /// At least one.
    pub aggregators: Vec<usize>,
}

impl Aggregation {
    /// The round that holds the lowest byte that any rank has left, so that holes cost nothing.
    pub fn next_round(&self, all: &[Outline]) -> Option<Round<'_>> {
        let lowest = all.iter().filter(|it| it.len > 0).map(|it| it.start).min()?;
        Some(Round { aggregation: self, first: lowest / self.domain as u64 })
    }
}

/// Consecutive domains, one for each aggregator.
pub struct Round<'a> {
    aggregation: &'a Aggregation,
    first: u64,
}

impl Round<'_> {
    /// Each aggregator, with its domain.
    pub fn domains(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        let Aggregation { domain, aggregators } = self.aggregation;
        let (size, count) = (*domain as u64, aggregators.len() as u64);
        (self.first..self.first + count).map(move |index| {
            (aggregators[(index % count) as usize], index * size..(index + 1) * size)
        })
    }

    /// The offset that follows its last domain.
    pub fn end(&self) -> u64 {
        (self.first + self.aggregation.aggregators.len() as u64) * self.aggregation.domain as u64
    }
}

/// The bytes of an access that lie in one domain.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Their place among the access's bytes.
    pub packed: Range<usize>,
    /// Where they lie, from the start of the domain.
    pub layout: Layout,
}

impl Piece {
    /// The access must be ascending.
    pub fn of(access: &Layout, domain: &Range<u64>) -> Result<Self, LayoutError> {
        let [start, end] = [domain.start, domain.end].map(|it| access.len_before(it as isize));
        let layout = access.slice(start..end)?.shifted(-(domain.start as isize))?;
        Ok(Self { packed: start..end, layout })
    }

    /// The message that tells an aggregator of the layout.
    pub fn encode(&self) -> Vec<u8> {
        let mut message = Vec::new();
        self.layout.encode(&mut message);
        message
    }

    /// The layout in such a message, if it lies within a domain of `len` bytes.
    pub fn decode(mut message: &[u8], len: usize) -> Option<Layout> {
        let layout = Layout::decode(&mut message, Layout::MAX_DEPTH)?;
        let Range { start, end } = layout.touched();
        (start >= 0 && end as usize <= len).then_some(layout)
    }
}
