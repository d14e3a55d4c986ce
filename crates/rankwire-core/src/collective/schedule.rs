//! The steps of one rank in one collective, made a segment at a time.

use std::ops::Range;

use super::{Call, Collective, Placement, Topology};

/// Fragments of memory start at multiples of this, which suits any element and any GPU.
pub(super) const ALIGNMENT: usize = 256;

/// The most peers that a rank has messages open with at once.
pub(super) const WINDOW: usize = 32;

/// One of the three buffers of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// What the rank contributes. Never written.
    Input,
    /// Where its result goes.
    Output,
    /// Memory of ours, which holds nothing from one segment to the next.
    Scratch,
}

/// A range of bytes in an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The buffer.
    pub area: Area,
    /// The first byte.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Area {
    #[inline]
    pub(super) fn at(self, range: Range<usize>) -> Place {
        Place { area: self, offset: range.start, len: range.len() }
    }
}

impl Place {
    #[inline]
    pub(super) fn part(self, range: Range<usize>) -> Self {
        debug_assert!(range.end <= self.len);
        self.area.at(self.offset + range.start..self.offset + range.end)
    }

    #[inline]
    fn end(self) -> usize {
        self.offset + self.len
    }

    fn is_followed_by(self, next: Self) -> bool {
        self.area == next.area && self.end() == next.offset
    }
}

/// One thing to do. Steps between two waits start in order, and may then run at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Step {
    /// Sends a message to a rank.
    Send { peer: usize, from: Place },
    /// Receives a message of this length from a rank.
    Receive { peer: usize, to: Place },
    /// Copies between places that do not overlap.
    Copy { to: Place, from: Place },
    /// Combines `left` with `right`, in that order. `to` is one of them, or overlaps neither.
    Reduce { to: Place, left: Place, right: Place },
    /// Waits until all earlier steps have ended. Every segment with steps ends with one.
    Wait,
}

/// The steps of one rank for one segment of a collective. Reusing it allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    steps: Vec<Step>,
    reserved: usize,
    scratch_len: usize,
    pub(super) placement: Placement,
    /// Is added to the peers of the steps that are being planned within one of two groups.
    pub(super) first_peer: usize,
}

impl Schedule {
    /// Replaces the steps by those of the segment at `start`, which is 0 for the first. Returns
    /// where the next segment starts, if there is one.
    #[inline]
    pub fn plan(
        &mut self,
        call: &Call,
        topology: &Topology,
        rank: usize,
        start: usize,
    ) -> Option<usize> {
        self.steps.clear();
        (self.reserved, self.scratch_len) = (0, 0);
        self.placement = call.placement;
        let seat = Seat { topology, rank, size: topology.size(), in_place: call.in_place };
        let mut next = None;
        match &call.collective {
            _ if call.is_between_groups => next = self.between_groups(seat, call, start),
            Collective::Barrier => self.barrier(seat),
            &Collective::Broadcast { root, len } => match call.placement {
                Placement::OneGpu { .. } => self.broadcast_from_root(seat, root, len),
                _ => self.broadcast(seat, root, len),
            },
            Collective::Gather { root, own, blocks } => self.gather(seat, *root, *own, blocks),
            Collective::Scatter { root, own, blocks } => self.scatter(seat, *root, *own, blocks),
            Collective::Allgather { own, blocks } => self.allgather(seat, *own, blocks),
            Collective::Alltoall { sent, received } => self.alltoall(seat, sent, received),
            Collective::Reduce(reduction) => next = self.reduction(seat, call, reduction, start),
        }
        self.wait();
        next
    }

    /// The steps, in order.
    #[inline]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The bytes of scratch memory that the steps use.
    #[inline]
    pub fn scratch_len(&self) -> usize {
        self.scratch_len
    }

    /// Sets scratch memory aside. It counts only once a step writes it.
    #[inline]
    pub(super) fn scratch(&mut self, len: usize) -> Place {
        let offset = self.reserved;
        self.reserved += len.next_multiple_of(ALIGNMENT);
        Place { area: Area::Scratch, offset, len }
    }

    #[inline]
    fn written(&mut self, place: Place) -> Place {
        if place.area == Area::Scratch && place.len > 0 {
            self.scratch_len = self.scratch_len.max(place.end());
        }
        place
    }

    #[inline]
    pub(super) fn send(&mut self, peer: usize, from: Place) {
        self.steps.push(Step::Send { peer: self.first_peer + peer, from });
    }

    #[inline]
    pub(super) fn receive(&mut self, peer: usize, to: Place) {
        let to = self.written(to);
        self.steps.push(Step::Receive { peer: self.first_peer + peer, to });
    }

    /// Copies that continue each other become one, since each may cost a driver call.
    #[inline]
    pub(super) fn copy(&mut self, to: Place, from: Place) {
        if to == from || to.len == 0 {
            return;
        }
        let to = self.written(to);
        match self.steps.last_mut() {
            Some(Step::Copy { to: last_to, from: last_from })
                if last_to.is_followed_by(to) && last_from.is_followed_by(from) =>
            {
                last_to.len += to.len;
                last_from.len += to.len;
            }
            _ => self.steps.push(Step::Copy { to, from }),
        }
    }

    /// Combines once the earlier steps have ended, and before any later one starts.
    #[inline]
    pub(super) fn reduce(&mut self, to: Place, left: Place, right: Place) {
        self.wait();
        if to.len > 0 {
            let to = self.written(to);
            self.steps.push(Step::Reduce { to, left, right });
            self.steps.push(Step::Wait);
        }
    }

    #[inline]
    pub(super) fn wait(&mut self) {
        if !matches!(self.steps.last(), None | Some(Step::Wait)) {
            self.steps.push(Step::Wait);
        }
    }
}

/// The rank that a schedule is made for.
#[derive(Clone, Copy)]
pub(super) struct Seat<'a> {
    pub topology: &'a Topology,
    pub rank: usize,
    pub size: usize,
    pub in_place: bool,
}
