//! Schedules in which every rank gets a block from every other: allgather and all-to-all.

use std::ops::Range;

use super::rooted::{RADIX, knomial, radix_for};
use super::schedule::{ALIGNMENT, Seat, WINDOW};
use super::topology::distances;
use super::{Area, Blocks, Place, Placement, Schedule};

/// Up to this many bytes in all, an allgather takes the fewest rounds rather than the fewest
/// copies.
const SHORT_ALLGATHER: usize = 256 << 10;
/// Between nodes it also does so up to this mean block, whose bytes cost less than a round.
const SHORT_RING_BLOCK: usize = 2 << 10;
/// The ring cuts no block into shorter segments.
const MIN_SEGMENT: usize = 64 << 10;

/// An all-to-all in place receives from as many peers at once as this much scratch memory holds.
const IN_PLACE_SCRATCH: usize = 1 << 20;

/// Up to this block size, and among more than a few ranks, an all-to-all passes blocks on.
const SHORT_BLOCK: usize = 256;
const FEW_RANKS: usize = 8;

impl Schedule {
    pub(super) fn allgather(&mut self, seat: Seat<'_>, len: usize, blocks: &Blocks) {
        let block = |rank| Area::Output.at(blocks.of(rank));
        let own = block(seat.rank);
        let mut input = if seat.in_place { own } else { Area::Input.at(0..len) };
        if input.len < own.len {
            // Only this rank knows how much of its block is filled, so all of it travels.
            self.copy(own.part(0..len), input);
            self.wait();
            input = own;
        }
        if let Placement::OneGpu { leader } = self.placement {
            return self.allgather_through(leader, seat, input, blocks);
        }
        let total: usize = (0..seat.size).map(|rank| blocks.of(rank).len()).sum();
        let (size, mean) = (seat.size, total.div_ceil(seat.size));
        let is_short = !seat.topology.is_one_node() && mean <= SHORT_RING_BLOCK;
        if size > 3 && (total <= SHORT_ALLGATHER || is_short) {
            return self.allgather_by_doubling(seat, input, block);
        }
        // A ring that visits the ranks node by node enters each node once.
        let nodes = seat.topology.grouping(true);
        let before = |distance| nodes.rank_at((nodes.position(seat.rank) + size - distance) % size);
        // A block far above the mean goes in segments, or each round would wait for all of it.
        let segments = |distance| {
            let whole = if distance == 0 { input } else { block(before(distance)) };
            let count = (whole.len / mean.max(MIN_SEGMENT)).max(1);
            let step = whole.len.div_ceil(count).next_multiple_of(ALIGNMENT);
            let edge = move |index: usize| whole.len.min(index * step);
            (0..count).map(move |index| whole.part(edge(index)..edge(index + 1)))
        };
        self.copy(own, input);
        let mut leaving = (0..size - 1).flat_map(segments);
        for landing in (1..size).flat_map(segments) {
            if let Some(from) = leaving.next() {
                self.send(before(size - 1), from);
            }
            self.receive(before(1), landing);
            self.wait();
        }
        leaving.for_each(|from| self.send(before(size - 1), from));
    }

    /// One rank takes in every block and hands out all of them, so that it makes every copy.
    fn allgather_through(&mut self, leader: usize, seat: Seat<'_>, input: Place, blocks: &Blocks) {
        let block = |rank| Area::Output.at(blocks.of(rank));
        // The ranks may lay out varying blocks differently.
        let parts: Vec<_> = match *blocks {
            Blocks::Even(len) => vec![Area::Output.at(0..len * seat.size)],
            Blocks::Varying(_) => (0..seat.size).map(block).collect(),
        };
        if seat.rank != leader {
            self.send(leader, input);
            self.wait();
            return parts.iter().for_each(|&to| self.receive(leader, to));
        }
        self.copy(block(leader), input);
        self.with_each_other(seat, |this, peer| this.receive(peer, block(peer)));
        self.wait();
        self.with_each_other(seat, |this, peer| parts.iter().for_each(|&it| this.send(peer, it)));
    }

    /// Bruck's algorithm: each round doubles the run of blocks held, which starts with the rank's
    /// own. Where ranks share several nodes, the leader of each does this for all on it.
    fn allgather_by_doubling(
        &mut self,
        Seat { topology, rank, size, .. }: Seat<'_>,
        input: Place,
        block: impl Fn(usize) -> Place,
    ) {
        let nodes = topology.grouping(true);
        let (local, leaders) = nodes.teams(rank, 0);
        let is_flat = local.len() == size;
        let first = if is_flat { rank } else { local.rank(0) };
        let blocks = |count| (0..count).map(|distance| block(nodes.rank_after(first, distance)));
        let bytes = |count| blocks(count).map(|block| block.len).sum::<usize>();
        let held = self.scratch(bytes(size));
        let run = |ranks: Range<usize>| held.part(bytes(ranks.start)..bytes(ranks.end));
        if rank == first {
            self.copy(run(0..1), input);
        }
        if !is_flat {
            let below = |ranks: Range<usize>| run(local.me + ranks.start..local.me + ranks.end);
            self.gather_up(knomial(local, RADIX), input, below);
        }
        self.wait();
        if let Some(team) = if is_flat { Some(local) } else { leaders } {
            let after = |distance| team.rank((team.me + distance) % team.len());
            let ranks = |members| if is_flat { members } else { nodes.ranks_in(rank, members) };
            for distance in distances(team.len()) {
                let count = distance.min(team.len() - distance);
                self.send(after(team.len() - distance), run(0..ranks(count)));
                self.receive(after(distance), run(ranks(distance)..ranks(distance + count)));
                self.wait();
            }
        }
        if !is_flat {
            self.spread(local, held, radix_for(held.len));
        }
        let mut offset = 0;
        for to in blocks(size) {
            self.copy(to, held.part(offset..offset + to.len));
            offset += to.len;
        }
    }

    pub(super) fn alltoall(&mut self, seat: Seat<'_>, sent: &Blocks, received: &Blocks) {
        let Seat { rank, size, in_place, .. } = seat;
        let incoming = |peer| Area::Output.at(received.of(peer));
        let outgoing = |peer| if in_place { incoming(peer) } else { Area::Input.at(sent.of(peer)) };
        if size > FEW_RANKS && matches!(received, Blocks::Even(..=SHORT_BLOCK)) {
            self.alltoall_by_doubling(seat, outgoing, incoming);
        } else if in_place {
            let longest = (0..size).map(|peer| incoming(peer).len).fold(1, usize::max);
            let window = (IN_PLACE_SCRATCH / longest).clamp(1, WINDOW);
            let spare = self.scratch(window * longest);
            let landing = |at, peer| spare.part(at * longest..at * longest + incoming(peer).len);
            // Ranks pair up in the order of their sum, so their windows need not be alike.
            for first in (0..size).step_by(window) {
                let peers = (first..size.min(first + window)).map(|sum| (sum + size - rank) % size);
                let peers = peers.filter(|&peer| peer != rank).enumerate();
                for (at, peer) in peers.clone() {
                    self.receive(peer, landing(at, peer));
                    self.send(peer, outgoing(peer));
                }
                self.wait();
                peers.for_each(|(at, peer)| self.copy(incoming(peer), landing(at, peer)));
                self.wait();
            }
        } else {
            self.copy(incoming(rank).part(0..outgoing(rank).len), outgoing(rank));
            self.with_each_other(seat, |this, peer| {
                let opposite = (2 * rank + size - peer) % size;
                this.receive(opposite, incoming(opposite));
                this.send(peer, outgoing(peer));
            });
        }
    }

    /// Bruck's algorithm: a block makes one hop for each bit of the distance that it has to go.
    fn alltoall_by_doubling(
        &mut self,
        Seat { rank, size, .. }: Seat<'_>,
        outgoing: impl Fn(usize) -> Place,
        incoming: impl Fn(usize) -> Place,
    ) {
        let len = incoming(rank).len;
        let slot = |place: Place, index: usize| place.part(index * len..(index + 1) * len);
        let [held, leaving, landing] = [size, size / 2, size / 2].map(|n| self.scratch(n * len));
        for way in 0..size {
            self.copy(slot(held, way), outgoing((rank + way) % size));
        }
        self.wait();
        for distance in distances(size) {
            let hopping = (0..size).filter(|way| way & distance != 0).enumerate();
            let bytes = hopping.clone().count() * len;
            hopping.clone().for_each(|(at, way)| self.copy(slot(leaving, at), slot(held, way)));
            self.wait();
            self.send((rank + distance) % size, leaving.part(0..bytes));
            self.receive((rank + size - distance) % size, landing.part(0..bytes));
            self.wait();
            hopping.for_each(|(at, way)| self.copy(slot(held, way), slot(landing, at)));
            self.wait();
        }
        for way in 0..size {
            self.copy(incoming((rank + size - way) % size), slot(held, way));
        }
    }
}
