//! Schedules between the two groups of an inter-communicator.
//!
//! What all of a group need crosses once, to its first rank, which passes it on. A block that is
//! meant for one rank goes straight to it.

use std::ops::Range;

use super::reduction::NETWORK_SEGMENT;
use super::rooted::radix_for;
use super::schedule::{Seat, WINDOW};
use super::{Area, Blocks, Call, Collective, Place, Reduction, Schedule, Share};

/// The root, as the other ranks of its own group name it. They take no part.
pub const NOT_THE_ROOT: usize = u32::MAX as usize;

/// A rank's place between the two groups.
#[derive(Clone, Copy)]
struct Sides<'a> {
    /// Its seat in its own group, and the number of that group's first rank among all.
    own: Seat<'a>,
    first_own: usize,
    first_other: usize,
    others: usize,
}

impl<'a> Sides<'a> {
    fn of(seat: Seat<'a>) -> Self {
        let groups = seat.topology.groups.as_deref().expect("the topology has two groups");
        let (starts, side) = ([0, groups[0].size()], usize::from(seat.rank >= groups[0].size()));
        let (topology, first_own) = (&groups[side], starts[side]);
        let own = Seat { topology, rank: seat.rank - first_own, size: topology.size(), ..seat };
        Self { own, first_own, first_other: starts[1 - side], others: groups[1 - side].size() }
    }

    fn leads(self) -> bool {
        self.own.rank == 0
    }
}

impl Schedule {
    #[inline(never)]
    pub(super) fn between_groups(
        &mut self,
        seat: Seat<'_>,
        call: &Call,
        start: usize,
    ) -> Option<usize> {
        let sides = Sides::of(seat);
        match call.collective {
            Collective::Broadcast { root: NOT_THE_ROOT, .. }
            | Collective::Gather { root: NOT_THE_ROOT, .. }
            | Collective::Scatter { root: NOT_THE_ROOT, .. }
            | Collective::Reduce(Reduction { share: Share::Root(NOT_THE_ROOT), .. }) => {}
            Collective::Barrier => {
                let nothing = self.scratch(0);
                self.within(sides, |this| this.reduce_to_first(sides.own, nothing, true, false));
                self.swap(sides, nothing, nothing);
                self.pass_on(sides, nothing);
            }
            Collective::Broadcast { root, len } if root == seat.rank => {
                self.send(sides.first_other, Area::Output.at(0..len));
            }
            Collective::Broadcast { root, len } => {
                if sides.leads() {
                    self.receive(root, Area::Output.at(0..len));
                    self.wait();
                }
                self.within(sides, |this| this.broadcast(sides.own, 0, len));
            }
            Collective::Gather { root, ref blocks, .. } if root == seat.rank => {
                self.receive_blocks(sides, |rank| Area::Output.at(blocks.of(rank)));
            }
            Collective::Gather { root, own, .. } => self.send(root, Area::Input.at(0..own)),
            Collective::Scatter { root, ref blocks, .. } if root == seat.rank => {
                self.in_windows(sides.others, |this, rank| {
                    this.send(sides.first_other + rank, Area::Input.at(blocks.of(rank)));
                });
            }
            Collective::Scatter { root, own, .. } => self.receive(root, Area::Output.at(0..own)),
            Collective::Allgather { own, ref blocks } => self.allgather_between(sides, own, blocks),
            Collective::Alltoall { ref sent, ref received } => {
                let (rank, turns) = (sides.own.rank, sides.own.size.max(sides.others));
                self.in_windows(turns, |this, turn| {
                    let (from, to) = ((rank + turns - turn) % turns, (rank + turn) % turns);
                    if from < sides.others {
                        this.receive(sides.first_other + from, Area::Output.at(received.of(from)));
                    }
                    if to < sides.others {
                        this.send(sides.first_other + to, Area::Input.at(sent.of(to)));
                    }
                });
            }
            Collective::Reduce(ref reduction) => {
                let end = reduction.len.min(start + reduction.whole_elements_in(NETWORK_SEGMENT));
                self.reduce_between(sides, reduction, start..end, call.staged);
                return (end < reduction.len).then_some(end);
            }
        }
        None
    }

    fn allgather_between(&mut self, sides: Sides<'_>, own: usize, blocks: &Blocks) {
        self.send(sides.first_other, Area::Input.at(0..own));
        let block = |rank| Area::Output.at(blocks.of(rank));
        if let Blocks::Even(len) = blocks {
            if sides.leads() {
                self.receive_blocks(sides, block);
            }
            self.wait();
            return self.within(sides, |this| this.broadcast(sides.own, 0, sides.others * len));
        }
        let mut edges = vec![0];
        (0..sides.others).for_each(|rank| edges.push(edges[rank] + block(rank).len));
        let held = self.scratch(edges[sides.others]);
        let packed = |rank: usize| held.part(edges[rank]..edges[rank + 1]);
        if sides.leads() {
            self.receive_blocks(sides, packed);
        }
        self.wait();
        self.pass_on(sides, held);
        (0..sides.others).for_each(|rank| self.copy(block(rank), packed(rank)));
    }

    fn reduce_between(
        &mut self,
        sides: Sides<'_>,
        reduction: &Reduction,
        segment: Range<usize>,
        staged: bool,
    ) {
        let (input, output) = (Area::Input.at(segment.clone()), Area::Output.at(segment.clone()));
        if reduction.share == Share::Root(sides.first_own + sides.own.rank) {
            return self.receive(sides.first_other, output);
        }
        let ours = self.within(sides, |this| {
            this.reduce_to_first(sides.own, input, reduction.commutes, staged)
        });
        match &reduction.share {
            &Share::Root(root) if sides.leads() => self.send(root, ours),
            Share::Root(_) => {}
            Share::All => {
                self.swap(sides, ours, output);
                self.pass_on(sides, output);
            }
            Share::Scattered(blocks) => {
                let theirs = self.scratch(segment.len());
                self.swap(sides, ours, theirs);
                // A rank's part of the segment, counted from `origin`.
                let part = |rank, origin: usize| {
                    let edge =
                        |at: usize| at.clamp(segment.start, segment.end).saturating_sub(origin);
                    edge(blocks.of(rank).start)..edge(blocks.of(rank).end)
                };
                let rank = sides.own.rank;
                let output = Area::Output.at(part(rank, blocks.of(rank).start));
                self.within(sides, |this| match sides.leads() {
                    true => {
                        let due = |rank| theirs.part(part(rank, segment.start));
                        this.copy(output, due(0));
                        this.with_each_other(sides.own, |this, peer| this.send(peer, due(peer)));
                    }
                    false => this.receive(0, output),
                });
            }
            Share::Inclusive | Share::Exclusive => unreachable!("a scan has one group"),
        }
    }

    /// Plans steps whose peers are counted within this rank's group.
    fn within<T>(&mut self, sides: Sides<'_>, plan: impl FnOnce(&mut Self) -> T) -> T {
        self.first_peer = sides.first_own;
        let outcome = plan(self);
        self.first_peer = 0;
        outcome
    }

    /// The first ranks of the groups exchange a message.
    fn swap(&mut self, sides: Sides<'_>, outgoing: Place, incoming: Place) {
        if sides.leads() {
            self.receive(sides.first_other, incoming);
            self.send(sides.first_other, outgoing);
            self.wait();
        }
    }

    /// Gives the first rank's data to the rest of its group.
    fn pass_on(&mut self, sides: Sides<'_>, data: Place) {
        let (local, leaders) = sides.own.topology.grouping(true).teams(sides.own.rank, 0);
        self.within(sides, |this| {
            for team in leaders.into_iter().chain([local]) {
                this.spread(team, data, radix_for(data.len));
            }
        });
    }

    fn receive_blocks(&mut self, sides: Sides<'_>, place: impl Fn(usize) -> Place) {
        self.in_windows(sides.others, |this, rank| {
            this.receive(sides.first_other + rank, place(rank))
        });
    }

    fn in_windows(&mut self, count: usize, mut plan: impl FnMut(&mut Self, usize)) {
        for index in 0..count {
            plan(self, index);
            if (index + 1) % WINDOW == 0 {
                self.wait();
            }
        }
    }
}
