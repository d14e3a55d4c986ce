//! Schedules that move data from or to one rank: broadcast, gather and scatter.

use std::ops::Range;

use super::schedule::{Seat, WINDOW};
use super::topology::{Team, distances};
use super::{Area, Blocks, Place, Schedule};

/// A longer broadcast flows down its tree in segments, so that all levels work at once.
const BROADCAST_SEGMENT: usize = 2 << 20;

/// Blocks up to this size are gathered and scattered along a tree, among more than a few ranks.
/// Larger ones cost more to pass on than the tree saves in messages.
const TREE_BLOCK: usize = 2048;
/// Among up to this many ranks, a gather or a scatter sends each block straight to its rank.
pub const FEW_RANKS: usize = 4;

/// One member of a binomial tree. Members are counted from the root, and each heads a run of them.
struct Binomial {
    me: usize,
    /// The members that it heads, itself included.
    heads: usize,
}

impl Binomial {
    fn new(me: usize, size: usize) -> Self {
        let heads = if me == 0 { size } else { (1 << me.trailing_zeros()).min(size - me) };
        Self { me, heads }
    }

    fn parent(&self) -> Option<usize> {
        (self.me > 0).then(|| self.me & (self.me - 1))
    }

    /// The run that each child heads, counted from this member, farthest first.
    fn children(&self) -> impl Iterator<Item = Range<usize>> {
        distances(self.heads).rev().map(|distance| distance..(2 * distance).min(self.heads))
    }
}

/// This rank's place in a binomial tree over all ranks, node by node, and the rank of each member.
fn tree_by_node(seat: Seat<'_>, root: usize) -> (Binomial, impl Fn(usize) -> usize) {
    let (nodes, size) = (seat.topology.grouping(true), seat.size);
    let first = nodes.position[root];
    let tree = Binomial::new((nodes.position[seat.rank] + size - first) % size, size);
    (tree, move |member| nodes.order[(first + member) % size])
}

/// Only the root knows varying counts, so those blocks go straight to it.
fn suits_tree(seat: Seat<'_>, blocks: &Blocks) -> bool {
    seat.size > FEW_RANKS && matches!(blocks, Blocks::Even(..=TREE_BLOCK))
}

impl Schedule {
    /// Plans the first segment of `rest`.
    pub(super) fn broadcast(
        &mut self,
        seat: Seat<'_>,
        root: usize,
        rest: Range<usize>,
    ) -> Option<usize> {
        let flows = seat.size > 2 && rest.end > BROADCAST_SEGMENT;
        let end = if flows { rest.end.min(rest.start + BROADCAST_SEGMENT) } else { rest.end };
        let data = Area::Output.at(rest.start..end);
        let (local, leaders) = seat.topology.grouping(true).teams(seat.rank, root);
        for team in leaders.into_iter().chain([local]) {
            if flows { self.flow_down(team, data) } else { self.spread(team, data) }
        }
        (end < rest.end).then_some(end)
    }

    /// Passes the head's data down a binomial tree, which has the fewest rounds.
    #[inline]
    pub(super) fn spread(&mut self, team: Team<'_>, data: Place) {
        let size = team.len();
        let rank = |member| team.rank((team.head + member) % size);
        let tree = Binomial::new((team.me + size - team.head) % size, size);
        if let Some(parent) = tree.parent() {
            self.receive(rank(parent), data);
            self.wait();
        }
        for child in tree.children() {
            self.send(rank(tree.me + child.start), data);
        }
    }

    /// Passes the head's data down a binary tree, in which nobody sends it more than twice.
    fn flow_down(&mut self, team: Team<'_>, data: Place) {
        let size = team.len();
        let rank = |member| team.rank((team.head + member) % size);
        let me = (team.me + size - team.head) % size;
        if me > 0 {
            self.receive(rank((me - 1) / 2), data);
            self.wait();
        }
        for child in 2 * me + 1..size.min(2 * me + 3) {
            self.send(rank(child), data);
        }
    }

    pub(super) fn gather(&mut self, seat: Seat<'_>, root: usize, own: usize, blocks: &Blocks) {
        let input = Area::Input.at(0..own);
        let block = |rank| Area::Output.at(blocks.of(rank));
        if seat.rank == root && !seat.in_place {
            self.copy(block(root), input);
        }
        if !suits_tree(seat, blocks) {
            return match seat.rank == root {
                true => self.with_each_other(seat, |this, peer| this.receive(peer, block(peer))),
                false => self.send(root, input),
            };
        }
        let (tree, rank) = tree_by_node(seat, root);
        let held = self.scratch(tree.heads * own);
        let run = |members: Range<usize>| held.part(members.start * own..members.end * own);
        for child in tree.children() {
            self.receive(rank(tree.me + child.start), run(child));
        }
        match tree.parent() {
            Some(parent) if tree.heads == 1 => self.send(rank(parent), input),
            Some(parent) => {
                self.copy(run(0..1), input);
                self.wait();
                self.send(rank(parent), held);
            }
            None => {
                self.wait();
                for member in 1..seat.size {
                    self.copy(block(rank(member)), run(member..member + 1));
                }
            }
        }
    }

    pub(super) fn scatter(&mut self, seat: Seat<'_>, root: usize, own: usize, blocks: &Blocks) {
        let output = Area::Output.at(0..own);
        let block = |rank| Area::Input.at(blocks.of(rank));
        if seat.rank == root && !seat.in_place {
            self.copy(output, block(root));
        }
        if !suits_tree(seat, blocks) {
            return match seat.rank == root {
                true => self.with_each_other(seat, |this, peer| this.send(peer, block(peer))),
                false => self.receive(root, output),
            };
        }
        let (tree, rank) = tree_by_node(seat, root);
        let held = self.scratch(tree.heads * own);
        let run = |members: Range<usize>| held.part(members.start * own..members.end * own);
        match tree.parent() {
            Some(parent) if tree.heads == 1 => self.receive(rank(parent), output),
            Some(parent) => {
                self.receive(rank(parent), held);
                self.wait();
                self.copy(output, run(0..1));
            }
            None => {
                for member in 1..seat.size {
                    self.copy(run(member..member + 1), block(rank(member)));
                }
                self.wait();
            }
        }
        for child in tree.children() {
            self.send(rank(tree.me + child.start), run(child));
        }
    }

    /// Plans something with every other rank, a window of them at a time.
    pub(super) fn with_each_other(
        &mut self,
        seat: Seat<'_>,
        mut plan: impl FnMut(&mut Self, usize),
    ) {
        for distance in 1..seat.size {
            plan(self, (seat.rank + distance) % seat.size);
            if distance % WINDOW == 0 {
                self.wait();
            }
        }
    }
}
