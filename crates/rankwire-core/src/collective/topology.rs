//! Which ranks of a communicator share a node.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Which ranks of a communicator share a node. The same on every rank, and cheap to clone.
#[derive(Clone, Debug)]
pub struct Topology {
    nodes: Grouping,
    /// Runs of consecutive ranks on one node, which can be combined first in any reduction.
    runs: Grouping,
    is_one_node: bool,
    /// Those of the two groups of an inter-communicator, whose ranks follow each other here.
    pub(super) groups: Option<Arc<[Self; 2]>>,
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
        let (nodes, runs) = (Grouping::new(node_of), Grouping::new(run_of));
        Self { nodes, runs, is_one_node: numbers.len() == 1, groups: None }
    }

    /// Each node holds `per_node` consecutive ranks, and the last may hold fewer. This takes no
    /// time or memory for each rank.
    pub fn in_blocks(size: usize, per_node: usize) -> Self {
        let nodes = Grouping::in_blocks(size, per_node);
        Self { runs: nodes.clone(), nodes, is_one_node: size <= per_node, groups: None }
    }

    /// That of both groups of an inter-communicator, of which the first has `first` ranks.
    pub fn of_two_groups(nodes: &[usize], first: usize) -> Self {
        let of = |nodes: &[usize]| Self::new(nodes.iter().copied());
        Self { groups: Some(Arc::new([of(&nodes[..first]), of(&nodes[first..])])), ..of(nodes) }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.nodes.size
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
    size: usize,
    groups: usize,
    /// Without tables, every group but the last has this many consecutive ranks.
    block: usize,
    tables: Option<Arc<Tables>>,
}

#[derive(Debug)]
struct Tables {
    /// The ranks, group by group.
    order: Vec<u32>,
    /// Each rank's index in `order`.
    position: Vec<u32>,
    group_of: Vec<u32>,
    /// The index in `order` of each group's first rank, and then the number of ranks.
    starts: Vec<u32>,
}

impl Grouping {
    fn in_blocks(size: usize, block: usize) -> Self {
        // With every rank on its own there is only one level.
        let block = if block > 1 { block } else { size.max(1) };
        Self { size, groups: size.div_ceil(block), block, tables: None }
    }

    /// Groups are numbered from 0 in the order of their first ranks.
    fn new(group_of: Vec<usize>) -> Self {
        let (size, block) = (group_of.len(), group_of.iter().take_while(|&&it| it == 0).count());
        if group_of.iter().enumerate().all(|(rank, &group)| group == rank / block) {
            return Self::in_blocks(size, block);
        }
        let group_of: Vec<u32> = group_of.into_iter().map(|group| group as u32).collect();
        let mut order: Vec<u32> = (0..size as u32).collect();
        order.sort_by_key(|&rank| group_of[rank as usize]);
        let mut position = vec![0; size];
        order.iter().zip(0..).for_each(|(&rank, index)| position[rank as usize] = index);
        let groups = order.chunk_by(|&a, &b| group_of[a as usize] == group_of[b as usize]);
        let starts: Vec<u32> =
            groups.map(|group| position[group[0] as usize]).chain([size as u32]).collect();
        let groups = starts.len() - 1;
        Self {
            size,
            groups,
            block,
            tables: Some(Arc::new(Tables { order, position, group_of, starts })),
        }
    }

    /// The rank at a place, when the ranks are listed group by group.
    #[inline]
    pub fn rank_at(&self, position: usize) -> usize {
        self.tables.as_ref().map_or(position, |it| it.order[position] as usize)
    }

    /// The reverse of [`Self::rank_at`].
    #[inline]
    pub fn position(&self, rank: usize) -> usize {
        self.tables.as_ref().map_or(rank, |it| it.position[rank] as usize)
    }

    /// The ranks, group by group.
    pub fn order(&self) -> impl Iterator<Item = usize> {
        (0..self.size).map(|position| self.rank_at(position))
    }

    #[inline]
    fn group_of(&self, rank: usize) -> usize {
        self.tables.as_ref().map_or_else(|| rank / self.block, |it| it.group_of[rank] as usize)
    }

    #[inline]
    fn start_of(&self, group: usize) -> usize {
        let in_blocks = self.size.min(group * self.block);
        self.tables.as_ref().map_or(in_blocks, |it| it.starts[group] as usize)
    }

    #[inline]
    fn positions(&self, group: usize) -> Range<usize> {
        self.start_of(group)..self.start_of(group + 1)
    }

    /// Counts round the group of `first`, starting with it, and then round the other groups.
    pub fn rank_after(&self, first: usize, distance: usize) -> usize {
        let own = self.positions(self.group_of(first));
        self.rank_at(match distance < own.len() {
            true => own.start + (self.position(first) - own.start + distance) % own.len(),
            false => (own.start + distance) % self.size,
        })
    }

    /// The number of ranks in the first `count` groups, counted round from that of `first`.
    pub fn ranks_in(&self, first: usize, count: usize) -> usize {
        let (start, end) = (self.group_of(first), self.group_of(first) + count);
        end / self.groups * self.size + self.start_of(end % self.groups) - self.start_of(start)
    }

    /// A rank's own group, and the team of all groups' leaders if it is one of several. The root
    /// leads its group; other groups are led by their first rank.
    #[inline]
    pub fn teams(&self, rank: usize, root: usize) -> (Team<'_>, Option<Team<'_>>) {
        let (group, root_group) = (self.group_of(rank), self.group_of(root));
        let Range { start, end } = self.positions(group);
        let leader = if group == root_group { root } else { self.rank_at(start) };
        let local = Team {
            grouping: self,
            start: Some(start),
            len: end - start,
            me: self.position(rank) - start,
            head: self.position(leader) - start,
            head_rank: leader,
        };
        let (me, head, head_rank) = (group, root_group, root);
        let leaders = Team { grouping: self, start: None, len: self.groups, me, head, head_rank };
        (local, (rank == leader && self.groups > 1).then_some(leaders))
    }
}

/// The ranks that take part in one level of an algorithm, named by index.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    grouping: &'a Grouping,
    /// Where its group starts. `None` in the team of the groups' leaders.
    start: Option<usize>,
    len: usize,
    /// This rank.
    pub me: usize,
    /// The member at which a rooted algorithm starts or ends.
    pub head: usize,
    head_rank: usize,
}

impl Team<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn rank(&self, member: usize) -> usize {
        match self.start {
            _ if member == self.head => self.head_rank,
            Some(start) => self.grouping.rank_at(start + member),
            None => self.grouping.rank_at(self.grouping.start_of(member)),
        }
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
