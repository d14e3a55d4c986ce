//! Schedules in which every rank gets a block from every other: allgather and all-to-all.

use super::schedule::Seat;
use super::topology::distances;
use super::{Area, Blocks, Place, Schedule};

/// Up to this many bytes in all, an allgather takes the fewest rounds rather than the fewest
/// copies.
const SHORT_ALLGATHER: usize = 256 << 10;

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
        let total: usize = (0..seat.size).map(|rank| blocks.of(rank).len()).sum();
        if seat.size > 3 && total <= SHORT_ALLGATHER {
            return self.allgather_by_doubling(seat, input, block);
        }
        // A ring that visits the ranks node by node enters each node once.
        let (nodes, size) = (seat.topology.grouping(true), seat.size);
        let before = |distance| nodes.order[(nodes.position[seat.rank] + size - distance) % size];
        self.copy(own, input);
        for distance in 1..size {
            self.send(
                before(size - 1),
                if distance == 1 { input } else { block(before(distance - 1)) },
            );
            self.receive(before(1), block(before(distance)));
            self.wait();
        }
    }

    /// Bruck's algorithm: each round doubles the run of blocks held, which starts with the rank's own.
    fn allgather_by_doubling(
        &mut self,
        Seat { rank, size, .. }: Seat<'_>,
        input: Place,
        block: impl Fn(usize) -> Place,
    ) {
        let after = |distance| (rank + distance) % size;
        let bytes = |count| (0..count).map(|distance| block(after(distance)).len).sum::<usize>();
        let held = self.scratch(bytes(size));
        self.copy(held.part(0..input.len), input);
        self.wait();
        for distance in distances(size) {
            let count = distance.min(size - distance);
            self.send(after(size - distance), held.part(0..bytes(count)));
            self.receive(after(distance), held.part(bytes(distance)..bytes(distance + count)));
            self.wait();
        }
        let mut offset = 0;
        for to in (0..size).map(|distance| block(after(distance))) {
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
            let spare = self.scratch((0..size).map(|peer| incoming(peer).len).max().unwrap_or(0));
            // In each round, ranks pair up whose sum is the round's number.
            for peer in (0..size).map(|round| (round + size - rank) % size) {
                if peer != rank {
                    let landing = spare.part(0..incoming(peer).len);
                    self.send(peer, outgoing(peer));
                    self.receive(peer, landing);
                    self.wait();
                    self.copy(incoming(peer), landing);
                    self.wait();
                }
            }
        } else {
            self.copy(incoming(rank), outgoing(rank));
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
