//! Which ranks of a communicator share a node.

use std::ops::Range;

use rustc_hash::FxHashMap;

/// Which ranks of a communicator share a node. The same on every rank.
#[derive(Clone, Debug)]
pub struct Topology {
    nodes: Grouping,
    /// Runs of consecutive ranks on one node, which can be combined first in any reduction.
    runs: Grouping,
    is_one_node: bool,
}

impl Topology {
    /// Takes each rank's node, under any numbering.
    pub fn new(nodes: impl IntoIterator<Item = usize>) -> Self {
        let mut numbers = FxHashMap::default();
        let (mut node_of, mut run_of) = (Vec::new(), Vec::<usize>::new());
        for node in nodes {
            let unused = numbers.len();
            let node = *numbers.entry(node).or_insert(unused);
            let starts_run = node_of.last() != Some(&node);
            run_of.push(run_of.last().map_or(0, |run| run + usize::from(starts_run)));
            node_of.push(node);
        }
        let is_one_node = numbers.len() == 1;
        Self { nodes: Grouping::new(node_of), runs: Grouping::new(run_of), is_one_node }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.nodes.order.len()
    }

    /// Whether all ranks are on one node.
    #[inline]
    pub fn is_one_node(&self) -> bool {
        self.is_one_node
    }

    /// The ranks by node if they may be reordered, and by run if not.
    #[inline]
    pub(super) fn grouping(&self, may_reorder: bool) -> &Grouping {
        if may_reorder { &self.nodes } else { &self.runs }
    }
}

/// Ranks in groups, within which messages are cheap.
#[derive(Clone, Debug)]
pub(super) struct Grouping {
    /// The ranks, group by group.
    pub order: Vec<usize>,
    /// Each rank's index in `order`.
    pub position: Vec<usize>,
    group_of: Vec<usize>,
    /// The first rank of each group.
    leaders: Vec<usize>,
}

impl Grouping {
    /// Groups are numbered from 0 in the order of their first ranks.
    fn new(mut group_of: Vec<usize>) -> Self {
        let size = group_of.len();
        if group_of.last() == Some(&size.wrapping_sub(1)) {
            // With every rank on its own there is only one level.
            group_of.fill(0);
        }
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by_key(|&rank| group_of[rank]);
        let mut position = vec![0; size];
        for (index, &rank) in order.iter().enumerate() {
            position[rank] = index;
        }
        let groups = order.chunk_by(|&a, &b| group_of[a] == group_of[b]);
        let leaders = groups.map(|group| group[0]).collect();
        Self { order, position, group_of, leaders }
    }

    #[inline]
    fn positions(&self, group: usize) -> Range<usize> {
        let end = self.leaders.get(group + 1).map_or(self.order.len(), |&next| self.position[next]);
        self.position[self.leaders[group]]..end
    }

    /// Counts round the group of `first`, starting with it, and then round the other groups.
    pub fn rank_after(&self, first: usize, distance: usize) -> usize {
        let own = self.positions(self.group_of[first]);
        self.order[match distance < own.len() {
            true => own.start + (self.position[first] - own.start + distance) % own.len(),
            false => (own.start + distance) % self.order.len(),
        }]
    }

    /// The number of ranks in the first `count` groups, counted round from that of `first`.
    pub fn ranks_in(&self, first: usize, count: usize) -> usize {
        let group = |distance| (self.group_of[first] + distance) % self.leaders.len();
        (0..count).map(|distance| self.positions(group(distance)).len()).sum()
    }

    /// A rank's own group, and the team of all groups' leaders if it is one of several. The root
    /// leads its group; other groups are led by their first rank.
    #[inline]
    pub fn teams(&self, rank: usize, root: usize) -> (Team<'_>, Option<Team<'_>>) {
        let (group, root_group) = (self.group_of[rank], self.group_of[root]);
        let Range { start, end } = self.positions(group);
        let leader = if group == root_group { root } else { self.leaders[group] };
        let local = Team {
            ranks: &self.order[start..end],
            me: self.position[rank] - start,
            head: self.position[leader] - start,
            head_rank: leader,
        };
        let leaders = Team { ranks: &self.leaders, me: group, head: root_group, head_rank: root };
        (local, (rank == leader && self.leaders.len() > 1).then_some(leaders))
    }
}

/// The ranks that take part in one level of an algorithm, named by index.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    ranks: &'a [usize],
    /// This rank.
    pub me: usize,
    /// The member at which a rooted algorithm starts or ends.
    pub head: usize,
    head_rank: usize,
}

impl Team<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.ranks.len()
    }

    #[inline]
    pub fn rank(&self, member: usize) -> usize {
        if member == self.head { self.head_rank } else { self.ranks[member] }
    }

    /// How far round from the head this rank is.
    #[inline]
    pub fn distance(&self) -> usize {
        (self.me + self.len() - self.head) % self.len()
    }

    /// The rank that is this far round from the head.
    #[inline]
    pub fn after_head(&self, distance: usize) -> usize {
        self.rank((self.head + distance) % self.len())
    }
}

/// The powers of two below `limit`, rising.
#[inline]
pub(super) fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..limit.next_power_of_two().trailing_zeros()).map(|bit| 1 << bit)
}
