//! Schedules that move data from or to one rank: broadcast, gather and scatter.

use std::ops::Range;

use super::schedule::{Seat, WINDOW};
use super::topology::{Team, distances};
use super::{Area, Blocks, Place, Schedule};

/// The radix of a tree for short data, where a further level costs more than a few more sends.
pub(super) const RADIX: usize = 4;
const SHORT_BROADCAST: usize = 16 << 10;

/// A long broadcast flows down its tree in segments, so that all levels work at once. Between
/// nodes it aims at this many, within these lengths.
const SEGMENTS: usize = 32;
const MIN_SEGMENT: usize = 128 << 10;
const MAX_SEGMENT: usize = 2 << 20;

/// Blocks up to this size are gathered and scattered along a tree, among more than a few ranks.
/// Larger ones cost more to pass on than the tree saves in messages.
const TREE_BLOCK: usize = 2048;
/// Among up to this many ranks, a gather or a scatter sends each block straight to its rank.
pub const FEW_RANKS: usize = 4;

/// The radix of a tree that passes on `len` bytes whole.
pub(super) fn radix_for(len: usize) -> usize {
    if len <= SHORT_BROADCAST { RADIX } else { 2 }
}

/// A child's rank, and the run of members that it heads, counted from its parent.
type Child = (usize, Range<usize>);

/// This rank's parent and children, farthest first, in a k-nomial tree from the team's head. The
/// radix is a power of two.
#[inline]
pub(super) fn knomial(
    team: Team<'_>,
    radix: usize,
) -> (Option<usize>, impl Iterator<Item = Child> + Clone) {
    let (me, bits) = (team.distance(), radix.ilog2());
    let span = if me == 0 { team.len() } else { 1 << (me.trailing_zeros() / bits * bits) };
    let heads = span.min(team.len() - me);
    let levels = distances(heads).rev().filter(move |step| step.ilog2().is_multiple_of(bits));
    let children = levels.flat_map(move |step| {
        let child = move |at| (team.after_head(me + at), at..heads.min(at + step));
        (step..heads.min(radix * step)).step_by(step).map(child)
    });
    ((me > 0).then(|| team.after_head(me - me % (span * radix))), children)
}

/// A tree over the nodes' leaders, with one over its node below each. Runs count ranks.
fn tree_by_node(
    seat: Seat<'_>,
    root: usize,
) -> (Option<usize>, impl Iterator<Item = Child> + Clone) {
    let nodes = seat.topology.grouping(true);
    let (local, leaders) = nodes.teams(seat.rank, root);
    let (parent, near) = knomial(local, RADIX);
    let (far_parent, far) = leaders.map(|team| knomial(team, RADIX)).unzip();
    let ranks = move |count| nodes.ranks_in(seat.rank, count);
    let in_ranks = move |(peer, run): Child| (peer, ranks(run.start)..ranks(run.end));
    (parent.or(far_parent.flatten()), far.into_iter().flatten().map(in_ranks).chain(near))
}

/// Only the root knows varying counts, so those blocks go straight to it.
fn suits_tree(seat: Seat<'_>, blocks: &Blocks) -> bool {
    seat.size > FEW_RANKS && matches!(blocks, Blocks::Even(..=TREE_BLOCK))
}

impl Schedule {
    pub(super) fn broadcast<'a>(&mut self, seat: Seat<'a>, root: usize, len: usize) {
        let data = Area::Output.at(0..len);
        let (local, leaders) = seat.topology.grouping(true).teams(seat.rank, root);
        let (segment, flows) = match seat.topology.is_one_node() {
            true => (MAX_SEGMENT, len > MAX_SEGMENT),
            false => {
                let segment = (len / SEGMENTS).next_power_of_two();
                (segment.clamp(MIN_SEGMENT, MAX_SEGMENT), len >= 4 * MIN_SEGMENT)
            }
        };
        if !flows || seat.size <= 2 {
            let teams = leaders.into_iter().chain([local]);
            return teams.for_each(|team| self.spread(team, data, radix_for(len)));
        }
        let count = len.div_ceil(segment);
        // A chain takes longer to fill than a binary tree, but uses each node's link only once.
        let tree = |team: Team<'a>, is_remote| {
            let fills_soon = team.len() <= count + 2 * team.len().ilog2() as usize;
            (team, team.distance(), if is_remote && fills_soon { 1 } else { 2 })
        };
        let is_alone_on_node = !seat.topology.is_one_node() && local.len() == seat.size;
        let trees = [leaders.map(|team| tree(team, true)), Some(tree(local, is_alone_on_node))];
        // The odd length goes first, so that ranks that differ on the whole find out at once.
        let edge = |index: usize| len.saturating_sub((count - index) * segment);
        for round in 0..=count {
            for (team, me, fanout) in trees.into_iter().flatten() {
                if me > 0 && round < count {
                    let parent = team.after_head((me - 1) / fanout);
                    self.receive(parent, data.part(edge(round)..edge(round + 1)));
                }
                let children = fanout * me + 1..team.len().min(fanout * (me + 1) + 1);
                for child in children.filter(|_| round > 0) {
                    self.send(team.after_head(child), data.part(edge(round - 1)..edge(round)));
                }
            }
            self.wait();
        }
    }

    /// On one GPU a tree gains nothing, and each rank that passes data on takes a turn at it.
    pub(super) fn broadcast_from_root(&mut self, seat: Seat<'_>, root: usize, len: usize) {
        let data = Area::Output.at(0..len);
        if seat.rank == root {
            (0..seat.size).filter(|&rank| rank != root).for_each(|rank| self.send(rank, data));
        } else {
            self.receive(root, data);
        }
    }

    /// Passes the head's data down a k-nomial tree, whole.
    #[inline]
    pub(super) fn spread(&mut self, team: Team<'_>, data: Place, radix: usize) {
        let (parent, children) = knomial(team, radix);
        if let Some(parent) = parent {
            self.receive(parent, data);
            self.wait();
        }
        children.for_each(|(child, _)| self.send(child, data));
    }

    /// Passes blocks up a tree. `run` gives the place of a run of them, counted from this rank's,
    /// which the root has to fill in itself.
    pub(super) fn gather_up(
        &mut self,
        (parent, children): (Option<usize>, impl Iterator<Item = Child>),
        input: Place,
        run: impl Fn(Range<usize>) -> Place,
    ) {
        let mut heads = 1;
        for (child, members) in children {
            heads = heads.max(members.end);
            self.receive(child, run(members));
        }
        match parent {
            Some(parent) if heads == 1 => self.send(parent, input),
            Some(parent) => {
                self.copy(run(0..1), input);
                self.wait();
                self.send(parent, run(0..heads));
            }
            None => {}
        }
        self.wait();
    }

    pub(super) fn gather(&mut self, seat: Seat<'_>, root: usize, own: usize, blocks: &Blocks) {
        let input = Area::Input.at(0..own);
        let block = |rank| Area::Output.at(blocks.of(rank));
        if seat.rank == root && !seat.in_place {
            self.copy(block(root).part(0..own), input);
        }
        if !suits_tree(seat, blocks) {
            return match seat.rank == root {
                true => self.with_each_other(seat, |this, peer| this.receive(peer, block(peer))),
                false => self.send(root, input),
            };
        }
        let (nodes, held) = (seat.topology.grouping(true), self.scratch(seat.size * own));
        let run = |members: Range<usize>| held.part(members.start * own..members.end * own);
        self.gather_up(tree_by_node(seat, root), input, run);
        if seat.rank == root {
            for member in 1..seat.size {
                self.copy(block(nodes.rank_after(root, member)), run(member..member + 1));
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
        let (nodes, held) = (seat.topology.grouping(true), self.scratch(seat.size * own));
        let run = |members: Range<usize>| held.part(members.start * own..members.end * own);
        let (parent, children) = tree_by_node(seat, root);
        match (parent, children.clone().map(|(_, members)| members.end).max()) {
            (Some(parent), None) => self.receive(parent, output),
            (Some(parent), Some(heads)) => {
                self.receive(parent, run(0..heads));
                self.wait();
                self.copy(output, run(0..1));
            }
            (None, _) => {
                for member in 1..seat.size {
                    self.copy(run(member..member + 1), block(nodes.rank_after(root, member)));
                }
                self.wait();
            }
        }
        children.for_each(|(child, members)| self.send(child, run(members)));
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
