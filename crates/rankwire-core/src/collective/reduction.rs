//! Schedules that combine the ranks' data, and the barrier, which combines nothing.
//!
//! Apart from scans, all of them bracket the operands alike: within each node, then across nodes,
//! each time as [`Bracket`] says. So a floating-point result does not depend on the algorithm.

use std::mem::replace;
use std::ops::Range;

use super::schedule::Seat;
use super::topology::{Team, distances};
use super::{
    Area, Blocks, Call, Place, Placement, Ranges, Reduction, SMALL_REDUCTION, Schedule, Share,
};

/// On one node, what a rank receives should still be in its cache when it is combined.
const CACHED_SEGMENT: usize = 512 << 10;
/// Between nodes, each message also has to pay for its handshake.
pub(super) const NETWORK_SEGMENT: usize = 4 << 20;
/// A GPU combines this much in little more than the time that it takes to start.
const GPU_SEGMENT: usize = 16 << 20;

/// Above this size, four ranks or more split the work of an allreduce instead of repeating it.
const SPLIT_FROM: usize = 8 << 10;
/// Two ranks move as many bytes either way, so they split later.
const PAIR_SPLIT_FROM: usize = 64 << 10;

/// Up to so many members of a reduce-scatter send each block straight to the one that wants it.
const FEW_MEMBERS: usize = 4;

/// How a team's operands are bracketed. The first members pair up until a power of two of *slots*
/// is left; then neighbouring slots combine, neighbouring pairs of slots, and so on.
#[derive(Clone, Copy)]
struct Bracket {
    slots: usize,
    pairs: usize,
}

impl Bracket {
    #[inline]
    fn new(members: usize) -> Self {
        let slots = 1 << members.ilog2();
        Self { slots, pairs: members - slots }
    }

    #[inline]
    fn first_of(self, slot: usize) -> usize {
        slot + slot.min(self.pairs)
    }

    #[inline]
    fn slot_of(self, member: usize) -> usize {
        member - member.div_ceil(2).min(self.pairs)
    }

    /// The first member of the right operand, for a bracket round two members or more.
    #[inline]
    fn middle(self, members: &Range<usize>) -> usize {
        match (self.slot_of(members.start), self.slot_of(members.end)) {
            (first, end) if end - first == 1 => members.start + 1,
            (first, end) => self.first_of((first + end) / 2),
        }
    }
}

/// The halves that a slot keeps and gives away in the last round of halving `len` bytes among
/// `slots`. Neighbours meet first, as the bracket requires.
#[inline]
fn halves(slot: usize, slots: usize, len: usize, element: usize) -> (Range<usize>, Range<usize>) {
    distances(slots).fold((0..len, 0..0), |(Range { start, end }, _), distance| {
        let middle = start + (end - start) / element / 2 * element;
        let (low, high) = (start..middle, middle..end);
        if slot & distance == 0 { (low, high) } else { (high, low) }
    })
}

/// How the schedules bracket the operands of the ranks of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// In every reduction but a scan.
    Reduction,
    /// In a scan.
    Scan,
}

impl Order {
    /// The first rank of the right operand, for a bracket round two or more of `count` ranks.
    #[inline]
    pub fn middle(self, count: usize, ranks: &Range<usize>) -> usize {
        match self {
            Self::Reduction => Bracket::new(count).middle(ranks),
            Self::Scan => ranks.end - (1 << (ranks.len() - 1).ilog2()),
        }
    }
}

/// One rank's partial result.
#[derive(Clone, Copy)]
struct Partial {
    /// Where it is now: at first the input, later `result`.
    value: Place,
    result: Place,
    spare: Place,
}

impl Schedule {
    #[inline]
    pub(super) fn barrier(&mut self, seat: Seat<'_>) {
        let nothing = self.scratch(0);
        let partial = Partial { value: nothing, result: nothing, spare: nothing };
        self.allreduce(seat, true, 1, partial);
    }

    #[inline]
    pub(super) fn reduction(
        &mut self,
        seat: Seat<'_>,
        call: &Call,
        reduction: &Reduction,
        start: usize,
    ) -> Option<usize> {
        let &Reduction { ref share, len, element, commutes, .. } = reduction;
        let most = match call.placement {
            Placement::Host => CACHED_SEGMENT,
            Placement::Network => NETWORK_SEGMENT,
            _ => GPU_SEGMENT,
        };
        if let Share::Scattered(blocks) = share
            && len > SPLIT_FROM
            && !matches!(call.placement, Placement::OneGpu { .. })
        {
            return self.reduce_scatter(seat, call.staged, reduction, blocks, start, most);
        }
        let end = if len - start <= most { len } else { start + reduction.whole_elements_in(most) };
        let segment = start..end;

        // The part of the segment's result that this rank keeps, and where in its output.
        let (kept, origin) = match share {
            Share::Root(root) if *root != seat.rank => (start..start, 0),
            Share::Exclusive if seat.rank == 0 => (start..start, 0),
            Share::Scattered(blocks) => {
                let block = blocks.of(seat.rank);
                (block.start.clamp(start, end)..block.end.clamp(start, end), block.start)
            }
            _ => (segment.clone(), 0),
        };
        let output =
            Area::Output.at(kept.start.saturating_sub(origin)..kept.end.saturating_sub(origin));
        let input = if seat.in_place { Area::Output } else { Area::Input }.at(segment.clone());
        let is_direct = !call.staged && kept == segment && origin == 0;
        let result = if is_direct { output } else { self.scratch(segment.len()) };
        let mut partial = Partial { value: input, result, spare: self.scratch(segment.len()) };
        if call.staged {
            self.settle(&mut partial);
        }
        match (share, call.placement) {
            (Share::Inclusive, _) => self.scan_from(0, seat, partial),
            (Share::Exclusive, _) => self.exclusive_scan(seat, partial),
            (_, Placement::OneGpu { leader }) => self.funnel(seat, leader, share, partial),
            (&Share::Root(root), _) => self.reduce_to_root(seat, commutes, root, partial),
            _ => self.allreduce(seat, commutes, element, partial),
        }
        if !is_direct {
            self.wait();
            self.copy(output, result.part(kept.start - start..kept.end - start));
        }
        (end < len).then_some(end)
    }

    /// Combines the inputs at rank 0, and says where in its scratch memory the result is.
    pub(super) fn reduce_to_first(
        &mut self,
        seat: Seat<'_>,
        input: Place,
        commutes: bool,
        staged: bool,
    ) -> Place {
        let (result, spare) = (self.scratch(input.len), self.scratch(input.len));
        let mut partial = Partial { value: input, result, spare };
        if staged {
            self.settle(&mut partial);
        }
        self.reduce_to_root(seat, commutes, 0, partial);
        result
    }

    /// Moves the partial result to where the result belongs, if it is not there.
    #[inline]
    fn settle(&mut self, partial: &mut Partial) {
        self.copy(partial.result, partial.value);
        self.wait();
        partial.value = partial.result;
    }

    /// Receives a peer's operand for `range` and combines it with this rank's.
    #[inline]
    fn absorb(&mut self, peer: usize, is_left: bool, range: Range<usize>, partial: &mut Partial) {
        let (own, to) = (partial.value.part(range.clone()), partial.result.part(range));
        let via = if own == to { partial.spare.part(0..to.len) } else { to };
        self.receive(peer, via);
        if is_left {
            self.reduce(to, via, own)
        } else {
            self.reduce(to, own, via)
        }
        partial.value = partial.result;
    }

    #[inline]
    fn allreduce(&mut self, seat: Seat<'_>, commutes: bool, element: usize, mut partial: Partial) {
        let (local, leaders) = seat.topology.grouping(commutes).teams(seat.rank, 0);
        if local.len() == seat.size {
            return self.allreduce_in(local, element, partial);
        }
        self.reduce_in(local, 0..local.len(), &mut partial);
        if let Some(leaders) = leaders {
            self.allreduce_in(leaders, element, partial);
        }
        self.spread(local, partial.result, 2);
    }

    #[inline]
    fn pair_split_from(&self) -> usize {
        match self.placement {
            // Over tcp, one exchange of 64 KiB took longer than two of half the size.
            Placement::Network => SMALL_REDUCTION,
            _ => PAIR_SPLIT_FROM,
        }
    }

    /// Combines the members that pair up. Gives this rank's slot, unless it is left to its partner.
    #[inline]
    fn pair_up(&mut self, team: Team<'_>, partial: &mut Partial) -> Option<usize> {
        let bracket = Bracket::new(team.len());
        if team.me < 2 * bracket.pairs {
            if team.me % 2 == 1 {
                self.send(team.rank(team.me - 1), partial.value);
                self.wait();
                return None;
            }
            self.absorb(team.rank(team.me + 1), false, 0..partial.result.len, partial);
        }
        Some(bracket.slot_of(team.me))
    }

    /// Recursive halving, which leaves each slot with the result for the half that it kept last.
    fn halve(&mut self, team: Team<'_>, slot: usize, element: usize, partial: &mut Partial) {
        let bracket = Bracket::new(team.len());
        for distance in distances(bracket.slots) {
            let peer = team.rank(bracket.first_of(slot ^ distance));
            let (kept, given) = halves(slot, 2 * distance, partial.result.len, element);
            self.send(peer, partial.value.part(given));
            self.absorb(peer, slot & distance != 0, kept, partial);
        }
        self.settle(partial);
    }

    /// Recursive doubling for short data, and Rabenseifner's halving and doubling for long.
    #[inline]
    fn allreduce_in(&mut self, team: Team<'_>, element: usize, mut partial: Partial) {
        let (bracket, len) = (Bracket::new(team.len()), partial.result.len);
        let Some(slot) = self.pair_up(team, &mut partial) else {
            self.receive(team.rank(team.me - 1), partial.result);
            return self.wait();
        };
        let across = |distance| team.rank(bracket.first_of(slot ^ distance));
        if len <= if bracket.slots > 2 { SPLIT_FROM } else { self.pair_split_from() } {
            for distance in distances(bracket.slots) {
                self.send(across(distance), partial.value);
                self.absorb(across(distance), slot & distance != 0, 0..len, &mut partial);
            }
        } else {
            self.halve(team, slot, element, &mut partial);
            for distance in distances(bracket.slots).rev() {
                let (kept, given) = halves(slot, 2 * distance, len, element);
                self.send(across(distance), partial.result.part(kept));
                self.receive(across(distance), partial.result.part(given));
                self.wait();
            }
        }
        self.settle(&mut partial);
        if slot < bracket.pairs {
            self.send(team.rank(team.me + 1), partial.result);
        }
    }

    /// A segment takes the bytes from `start` of every block, so that all ranks receive at once.
    /// In place, its result then covers only input that has been read.
    fn reduce_scatter(
        &mut self,
        seat: Seat<'_>,
        staged: bool,
        reduction: &Reduction,
        blocks: &Blocks,
        start: usize,
        most: usize,
    ) -> Option<usize> {
        let longer_than = |len| (0..seat.size).filter(|&rank| blocks.of(rank).len() > len).count();
        let is_whole = reduction.len <= most;
        let width =
            if is_whole { most } else { reduction.whole_elements_in(most / longer_than(start)) };
        let input = if seat.in_place { Area::Output } else { Area::Input }.at(0..reduction.len);
        let slice = |rank| {
            let block = input.part(blocks.of(rank));
            block.part(block.len.min(start)..block.len.min(start + width))
        };

        // The slices are packed node by node, unless the input is like that already.
        let nodes = seat.topology.grouping(reduction.commutes);
        let next = |end: &mut usize, rank| Some(replace(end, *end + slice(rank).len)..*end);
        let ranges: Ranges = nodes.order().scan(0, next).collect();
        let (packed, len) =
            (|rank: usize| ranges[nodes.position(rank)].clone(), ranges[seat.size - 1].end);
        let (result, spare) = (self.scratch(len), self.scratch(len));
        let mut partial = Partial { value: input, result, spare };
        if staged || !is_whole || !nodes.order().is_sorted() {
            nodes.order().for_each(|rank| self.copy(result.part(packed(rank)), slice(rank)));
            self.wait();
            partial.value = result;
        }

        let (local, leaders) = nodes.teams(seat.rank, 0);
        let is_flat = local.len() == seat.size;
        if !is_flat {
            self.reduce_in(local, 0..local.len(), &mut partial);
        }
        let output = Area::Output.at(start..start + slice(seat.rank).len);
        if let Some(team) = if is_flat { Some(local) } else { leaders } {
            let edge = |at| if at < team.len() { packed(team.rank(at)).start } else { len };
            let wanted = |at| edge(at)..edge(at + 1);
            // A member that wanted most of the result would receive more than by halving.
            let is_fair = |at| wanted(at).len() * (team.len() - 1) <= len;
            let mut own = result.part(packed(seat.rank));
            if !(2..=FEW_MEMBERS).contains(&team.len()) || !(0..team.len()).all(is_fair) {
                self.reduce_scatter_in(team, reduction.element, wanted, partial);
            } else if is_flat && !staged && !seat.in_place {
                self.exchange_and_reduce(team, wanted, partial, output);
                own = output;
            } else {
                self.exchange_and_reduce(team, wanted, partial, result.part(wanted(team.me)));
            }
            for peer in (1..local.len()).filter(|_| !is_flat).map(|member| local.rank(member)) {
                self.send(peer, result.part(packed(peer)));
            }
            self.copy(output, own);
        } else {
            self.receive(local.rank(0), output);
        }
        (longer_than(start + width) > 0).then_some(start + width)
    }

    /// Sends each member what it wants of the partial result, and combines what this one wants into `to`.
    fn exchange_and_reduce(
        &mut self,
        team: Team<'_>,
        wanted: impl Fn(usize) -> Range<usize>,
        Partial { value, spare, .. }: Partial,
        to: Place,
    ) {
        let others = (team.me + 1..team.len()).chain(0..team.me);
        for member in others.clone().filter(|&member| !wanted(member).is_empty()) {
            self.send(team.rank(member), value.part(wanted(member)));
        }
        let mut operands = [value.part(wanted(team.me)); FEW_MEMBERS];
        for (place, member) in others.enumerate().filter(|_| to.len > 0) {
            operands[member] = spare.part(place * to.len..(place + 1) * to.len);
            self.receive(team.rank(member), operands[member]);
        }
        self.fold(team, 0..team.len(), &operands, Some(to));
    }

    /// Combines the operands of `members` into `to`, or else over one that has been received.
    fn fold(
        &mut self,
        team: Team<'_>,
        members: Range<usize>,
        operands: &[Place],
        to: Option<Place>,
    ) -> Place {
        if members.len() == 1 {
            return operands[members.start];
        }
        let middle = Bracket::new(team.len()).middle(&members);
        let left = self.fold(team, members.start..middle, operands, None);
        let right = self.fold(team, middle..members.end, operands, None);
        let to = to.unwrap_or(if left == operands[team.me] { right } else { left });
        self.reduce(to, left, right);
        to
    }

    /// Halves evenly, whatever the members want, and then sends each part to whoever wants it.
    fn reduce_scatter_in(
        &mut self,
        team: Team<'_>,
        element: usize,
        wanted: impl Fn(usize) -> Range<usize>,
        mut partial: Partial,
    ) {
        let (bracket, result) = (Bracket::new(team.len()), partial.result);
        let due = |slot, member| {
            let (held, wanted) =
                (halves(slot, bracket.slots, result.len, element).0, wanted(member));
            let both = held.start.max(wanted.start)..held.end.min(wanted.end);
            (!both.is_empty() && bracket.first_of(slot) != member).then(|| result.part(both))
        };
        if let Some(slot) = self.pair_up(team, &mut partial) {
            self.halve(team, slot, element, &mut partial);
            for (member, from) in (0..team.len()).filter_map(|at| Some((at, due(slot, at)?))) {
                self.send(team.rank(member), from);
            }
        }
        for (slot, to) in (0..bracket.slots).filter_map(|at| Some((at, due(at, team.me)?))) {
            self.receive(team.rank(bracket.first_of(slot)), to);
        }
        self.wait();
    }

    fn reduce_to_root(
        &mut self,
        seat: Seat<'_>,
        commutes: bool,
        root: usize,
        mut partial: Partial,
    ) {
        let (local, leaders) = seat.topology.grouping(commutes).teams(seat.rank, root);
        for team in [local].into_iter().chain(leaders) {
            self.reduce_in(team, 0..team.len(), &mut partial);
        }
        if seat.rank == root {
            self.settle(&mut partial);
        }
    }

    /// Combines `members`, of which this rank is one, at the head if it is another, and otherwise
    /// at the first.
    fn reduce_in(&mut self, team: Team<'_>, members: Range<usize>, partial: &mut Partial) {
        if members.len() == 1 {
            return;
        }
        let holder =
            |run: &Range<usize>| if run.contains(&team.head) { team.head } else { run.start };
        let middle = Bracket::new(team.len()).middle(&members);
        let (left, right) = (members.start..middle, middle..members.end);
        let (own, other) = if team.me < middle { (left, right) } else { (right, left) };
        self.reduce_in(team, own.clone(), partial);
        let peer = team.rank(holder(&other));
        if team.me == holder(&members) {
            self.absorb(peer, team.me >= middle, 0..partial.result.len, partial);
        } else if team.me == holder(&own) {
            self.send(peer, partial.value);
            self.wait();
        }
    }

    /// The leader takes in every operand and hands out the result. On one node only.
    fn funnel(&mut self, seat: Seat<'_>, leader: usize, share: &Share, mut partial: Partial) {
        let wants_result = |rank| !matches!(share, Share::Root(root) if *root != rank);
        if seat.rank != leader {
            self.send(leader, partial.value);
            self.wait();
            if wants_result(seat.rank) {
                self.receive(leader, partial.result);
            }
            return;
        }
        let mut stack = vec![partial.result, partial.spare];
        stack.retain(|&place| place != partial.value);
        stack.extend(distances(seat.size).map(|_| self.scratch(partial.result.len)));
        partial.value = self.evaluate(seat, 0..seat.size, partial.value, partial.result, &stack);
        self.settle(&mut partial);
        self.with_each_other(seat, |this, peer| {
            if wants_result(peer) {
                this.send(peer, partial.result);
            }
        });
    }

    /// Fetches the operands of `ranks`, combines them into `to` if there are several, and says
    /// where the outcome is. The places on the stack are free.
    fn evaluate(
        &mut self,
        seat: Seat<'_>,
        ranks: Range<usize>,
        own: Place,
        to: Place,
        stack: &[Place],
    ) -> Place {
        if ranks == (seat.rank..seat.rank + 1) {
            return own;
        }
        if ranks.len() == 1 {
            self.receive(ranks.start, to);
            return to;
        }
        let middle = Bracket::new(seat.size).middle(&ranks);
        let left = self.evaluate(seat, ranks.start..middle, own, stack[0], stack);
        let stack = &stack[usize::from(left == stack[0])..];
        let right = self.evaluate(seat, middle..ranks.end, own, stack[0], stack);
        self.reduce(to, left, right);
        to
    }

    /// Each round doubles the run of ranks, ending with this one, that the partial result covers.
    fn scan_from(&mut self, first: usize, seat: Seat<'_>, mut partial: Partial) {
        for distance in distances(seat.size - first) {
            if seat.rank + distance < seat.size {
                self.send(seat.rank + distance, partial.value);
            }
            if seat.rank >= first + distance {
                self.absorb(seat.rank - distance, true, 0..partial.result.len, &mut partial);
            }
        }
        self.settle(&mut partial);
    }

    /// Every operand moves up one rank; then the ranks from 1 make an inclusive scan.
    fn exclusive_scan(&mut self, seat: Seat<'_>, mut partial: Partial) {
        if seat.rank + 1 < seat.size {
            self.send(seat.rank + 1, partial.value);
        }
        if seat.rank == 0 {
            return;
        }
        let landing = if partial.value == partial.result { partial.spare } else { partial.result };
        self.receive(seat.rank - 1, landing);
        self.wait();
        partial.value = landing;
        self.settle(&mut partial);
        self.scan_from(1, seat, partial);
    }
}
