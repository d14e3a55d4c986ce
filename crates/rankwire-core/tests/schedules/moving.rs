//! Collectives that move data without combining it.

use std::ops::Range;

use rankwire_core::collective::{Blocks, Call, Collective, Placement, Topology};

use crate::machine::{Cost, Rank, UNTOUCHED, WORD, run};
use crate::{large_jobs, pattern, placements, small_jobs};

/// The words that one rank has for another.
#[derive(Clone, Copy, Debug)]
pub enum Counts {
    Even(usize),
    /// Up to four times this, and often none.
    Uneven(usize),
    /// This many between ranks 0 and 1, and one between any others.
    Skewed(usize),
}

const COUNTS: [Counts; 6] = {
    use Counts::*;
    [Even(0), Even(1), Even(3), Even(300), Uneven(1), Uneven(300)]
};

impl Counts {
    /// The blocks of `rank`'s buffer, and its words. Uneven blocks lie backwards, with gaps.
    fn layout(self, rank: usize, size: usize) -> (Blocks, usize) {
        if let Self::Even(count) = self {
            return (Blocks::Even(count * WORD), count * size);
        }
        let (mut ranges, mut end) = (vec![0..0; size], 0);
        for peer in (0..size).rev() {
            let start = end + 1;
            end = start
                + match self {
                    Self::Uneven(unit) => (rank + peer) * 7 % 5 * unit,
                    Self::Skewed(count) if rank + peer == 1 => count,
                    _ => 1,
                };
            ranges[peer] = start * WORD..end * WORD;
        }
        (Blocks::Varying(ranges.into_iter().collect()), end)
    }
}

fn words(blocks: &Blocks, rank: usize) -> Range<usize> {
    blocks.of(rank).start / WORD..blocks.of(rank).end / WORD
}

fn check(topology: &Topology, ranks: impl Iterator<Item = (Rank, Vec<u64>)>) -> Cost {
    let (mut ranks, expected): (Vec<_>, Vec<_>) = ranks.unzip();
    let cost = run(topology, &mut ranks, |_, _| unreachable!("nothing is combined"));
    for (number, (rank, expected)) in ranks.iter().zip(expected).enumerate() {
        assert!(rank.output == expected, "rank {number} of {topology:?} in {:?}", rank.call);
    }
    cost
}

pub fn broadcast(topology: &Topology, root: usize, count: usize) -> Cost {
    broadcast_placed(topology, root, count, Placement::Host)
}

#[test]
fn on_a_shared_gpu_no_rank_passes_a_broadcast_on() {
    for (size, root) in [(3, 0), (4, 2), (9, 8)] {
        let (topology, placement) = (Topology::new(vec![0; size]), Placement::OneGpu { leader: 1 });
        assert_eq!(broadcast_placed(&topology, root, (3 << 20) / WORD, placement).depth, 1);
    }
}

fn broadcast_placed(topology: &Topology, root: usize, count: usize, placement: Placement) -> Cost {
    let collective = Collective::Broadcast { root, len: count * WORD };
    let call = Call { placement, ..Call::new(collective, true) };
    let rank = |rank| Rank { call: call.clone(), input: vec![], output: pattern(rank, count) };
    check(topology, (0..topology.size()).map(|number| (rank(number), pattern(root, count))))
}

/// A gather, or without a root an allgather.
pub fn gather(topology: &Topology, root: Option<usize>, counts: Counts, in_place: bool) -> Cost {
    gather_placed(topology, root, (counts, in_place), Placement::Host)
}

#[test]
fn on_a_shared_gpu_an_allgather_goes_through_the_leader() {
    for (size, leader, in_place) in [(3, 0, false), (4, 2, true), (9, 8, false)] {
        let (topology, placement) = (Topology::new(vec![0; size]), Placement::OneGpu { leader });
        for counts in [Counts::Even(100), Counts::Uneven(100)] {
            assert_eq!(gather_placed(&topology, None, (counts, in_place), placement).depth, 2);
        }
    }
}

fn gather_placed(
    topology: &Topology,
    root: Option<usize>,
    (counts, in_place): (Counts, bool),
    placement: Placement,
) -> Cost {
    let (blocks, total) = counts.layout(0, topology.size());
    let input = |rank| pattern(rank, words(&blocks, rank).len());
    let mut all = vec![UNTOUCHED; total];
    (0..topology.size()).for_each(|rank| all[words(&blocks, rank)].copy_from_slice(&input(rank)));
    let rank = |rank| {
        let (own, blocks) = (blocks.of(rank).len(), blocks.clone());
        let gathers = root.is_none_or(|root| root == rank);
        let expected = if gathers { all.clone() } else { vec![] };
        let (mut input, mut output) = (input(rank), vec![UNTOUCHED; expected.len()]);
        if in_place && gathers {
            output[words(&blocks, rank)].copy_from_slice(&std::mem::take(&mut input));
        }
        let collective = match root {
            Some(root) => Collective::Gather { root, own, blocks },
            None => Collective::Allgather { own, blocks },
        };
        let call = Call { placement, ..Call::new(collective, in_place && gathers) };
        (Rank { call, input, output }, expected)
    };
    check(topology, (0..topology.size()).map(rank))
}

pub fn scatter(topology: &Topology, root: usize, counts: Counts, in_place: bool) -> Cost {
    let (blocks, total) = counts.layout(0, topology.size());
    let all = pattern(root, total);
    let rank = |rank| {
        let in_place = in_place && rank == root;
        let expected = if in_place { vec![] } else { all[words(&blocks, rank)].to_vec() };
        let scatter =
            Collective::Scatter { root, own: blocks.of(rank).len(), blocks: blocks.clone() };
        let input = if rank == root { all.clone() } else { vec![] };
        let output = vec![UNTOUCHED; expected.len()];
        (Rank { call: Call::new(scatter, in_place), input, output }, expected)
    };
    check(topology, (0..topology.size()).map(rank))
}

pub fn alltoall(topology: &Topology, counts: Counts, in_place: bool) -> Cost {
    let size = topology.size();
    let layouts: Vec<_> = (0..size).map(|rank| counts.layout(rank, size)).collect();
    let inputs: Vec<_> = (0..size).map(|rank| pattern(rank, layouts[rank].1)).collect();
    let rank = |rank: usize| {
        let (blocks, total) = &layouts[rank];
        let (input, output) = match in_place {
            true => (vec![], inputs[rank].clone()),
            false => (inputs[rank].clone(), vec![UNTOUCHED; *total]),
        };
        let mut expected = output.clone();
        for peer in 0..size {
            let block = &inputs[peer][words(&layouts[peer].0, rank)];
            expected[words(blocks, peer)].copy_from_slice(block);
        }
        let alltoall = Collective::Alltoall { sent: blocks.clone(), received: blocks.clone() };
        (Rank { call: Call::new(alltoall, in_place), input, output }, expected)
    };
    check(topology, (0..size).map(rank))
}

#[test]
fn rooted_collectives_agree_with_the_model_from_every_root() {
    for topology in small_jobs() {
        for root in 0..topology.size() {
            broadcast(&topology, root, 0);
            broadcast(&topology, root, 5);
            for (counts, in_place) in COUNTS.into_iter().flat_map(|c| [(c, false), (c, true)]) {
                gather(&topology, Some(root), counts, in_place);
                scatter(&topology, root, counts, in_place);
            }
        }
    }
}

#[test]
fn exchanges_agree_with_the_model() {
    for topology in small_jobs() {
        for (counts, in_place) in COUNTS.into_iter().flat_map(|c| [(c, false), (c, true)]) {
            gather(&topology, None, counts, in_place);
            alltoall(&topology, counts, in_place);
        }
    }
}

#[test]
fn long_data_takes_the_other_algorithms_and_agrees_too() {
    for topology in [2, 6, 13].into_iter().flat_map(placements).map(Topology::new) {
        broadcast(&topology, 1, 3000);
        broadcast(&topology, topology.size() - 1, 65_537);
        broadcast(&topology, 1, 300_000);
        gather(&topology, None, Counts::Skewed(100_001), false);
        gather(&topology, None, Counts::Skewed(100_001), true);
        alltoall(&topology, Counts::Skewed(50_000), true);
        gather(&topology, None, Counts::Even(9000), true);
        gather(&topology, None, Counts::Uneven(9000), false);
    }
}

#[test]
fn short_blocks_among_a_thousand_ranks_take_few_rounds() {
    for topology in large_jobs() {
        let (root, one) = (topology.size() / 3, Counts::Even(1));
        for cost in [
            broadcast(&topology, root, 1),
            gather(&topology, Some(root), one, false),
            scatter(&topology, root, one, false),
        ] {
            assert!(cost.depth <= 6 && cost.busiest <= 18, "{} {}", cost.depth, cost.busiest);
        }
        // An allgather goes up its node's tree and down again.
        let cost = gather(&topology, None, Counts::Uneven(1), false);
        assert!(cost.depth <= 12 && cost.busiest <= 2 * 16, "{} {}", cost.depth, cost.busiest);
        gather(&topology, Some(root), Counts::Uneven(1), true);
    }
    let cost = alltoall(&Topology::new(0..1024), Counts::Even(1), false);
    assert_eq!((cost.depth, cost.busiest), (10, 20));
    alltoall(&Topology::new(0..150), Counts::Uneven(1), false);
}

#[test]
fn room_to_spare_never_moves_a_block() {
    for (topology, is_rooted) in small_jobs().flat_map(|it| [(it.clone(), false), (it, true)]) {
        let size = topology.size();
        let (blocks, total) = Counts::Uneven(2).layout(0, size);
        let input = |rank| pattern(rank, words(&blocks, rank).len() / 2);
        let mut all = vec![UNTOUCHED; total];
        for rank in 0..size {
            all[words(&blocks, rank)][..input(rank).len()].copy_from_slice(&input(rank));
        }
        let rank = |rank| {
            let (own, blocks) = (input(rank).len() * WORD, blocks.clone());
            let collective = match is_rooted {
                true => Collective::Gather { root: 0, own, blocks },
                false => Collective::Allgather { own, blocks },
            };
            let call = Call { has_room: true, ..Call::new(collective, false) };
            let expected = if is_rooted && rank > 0 { vec![] } else { all.clone() };
            (Rank { call, input: input(rank), output: vec![UNTOUCHED; expected.len()] }, expected)
        };
        check(&topology, (0..size).map(rank));
    }
}
