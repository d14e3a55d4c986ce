//! Reductions, scans and the barrier.

use rankwire_core::collective::{
    Blocks, Call, Collective, Placement, Reduction, Schedule, Share, Topology,
};

use crate::machine::{Combine, Cost, Rank, UNTOUCHED, WORD, run};
use crate::{large_jobs, pattern, placements, small_jobs};

/// Composes two maps `x -> ax + b`, which is associative but does not commute.
fn compose(first: u64, second: u64) -> u64 {
    let split = |map: u64| ((map >> 32) as u32 | 1, map as u32);
    let ((a, b), (c, d)) = (split(first), split(second));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

/// Gives another result for any other order or bracketing of the operands.
fn fingerprint(left: u64, right: u64) -> u64 {
    (left.rotate_left(17) ^ right).wrapping_mul(0x2545_f491_4f6c_dd1d)
}

#[derive(Clone, Debug)]
struct Case {
    share: Share,
    count: usize,
    commutes: bool,
    placement: Placement,
    /// Shifts which ranks work in place and which stage.
    mix: usize,
}

impl Case {
    fn new(share: Share, count: usize) -> Self {
        Self { share, count, commutes: true, placement: Placement::Host, mix: 0 }
    }

    fn run(&self, topology: &Topology, combine: Combine) -> (Vec<Rank>, Cost) {
        let Self { count, commutes, placement, .. } = *self;
        let rank = |rank: usize| {
            let (share, len) = (self.share.clone(), count * WORD);
            let reduction = Reduction { share, len, element: WORD, commutes, operation: 0 };
            let (in_place, staged) = ((rank + self.mix) & 1 != 0, (rank + self.mix) & 2 != 0);
            let call =
                Call { staged, placement, ..Call::new(Collective::Reduce(reduction), in_place) };
            match in_place {
                true => Rank { call, input: vec![], output: pattern(rank, count) },
                false => Rank { call, input: pattern(rank, count), output: vec![UNTOUCHED; count] },
            }
        };
        let mut ranks: Vec<Rank> = (0..topology.size()).map(rank).collect();
        let cost = run(topology, &mut ranks, combine);
        (ranks, cost)
    }

    fn check(&self, topology: &Topology) -> Cost {
        let combine = if self.commutes { u64::wrapping_add } else { compose };
        let (ranks, cost) = self.run(topology, combine);
        let mut prefixes = vec![pattern(0, self.count)];
        for rank in 1..ranks.len() {
            let pairs = prefixes[rank - 1].iter().zip(pattern(rank, self.count));
            prefixes.push(pairs.map(|(&left, right)| combine(left, right)).collect());
        }
        let total = &prefixes[ranks.len() - 1][..];
        for (number, rank) in ranks.iter().enumerate() {
            let result = match &self.share {
                Share::Root(root) if *root != number => &[],
                Share::All | Share::Root(_) => total,
                Share::Scattered(blocks) => {
                    &total[blocks.of(number).start / WORD..blocks.of(number).end / WORD]
                }
                Share::Inclusive => &prefixes[number][..],
                Share::Exclusive => number.checked_sub(1).map_or(&[][..], |last| &prefixes[last]),
            };
            let mut expected = match rank.call.in_place {
                true => pattern(number, self.count),
                false => vec![UNTOUCHED; self.count],
            };
            expected[..result.len()].copy_from_slice(result);
            assert!(rank.output == expected, "rank {number} of {topology:?} in {self:?}");
        }
        cost
    }
}

/// A reduce-scatter of `count` words for each rank.
pub fn reduce_scatter(topology: &Topology, count: usize) -> Cost {
    let case = Case::new(Share::Scattered(Blocks::Even(count * WORD)), count * topology.size());
    Case { placement: Placement::Network, ..case }.check(topology)
}

/// Every way to share out `count` words, with blocks that grow from nothing.
fn shares(size: usize, count: usize) -> Vec<Share> {
    let edge = |rank: usize| count * rank * rank / (size * size) * WORD;
    let blocks = Blocks::Varying((0..size).map(|rank| edge(rank)..edge(rank + 1)).collect());
    let mut shares = vec![Share::All, Share::Scattered(blocks), Share::Inclusive, Share::Exclusive];
    shares.extend((0..size).rev().step_by(1 + size / 10 * 3).take(9).map(Share::Root));
    shares
}

#[test]
fn reductions_agree_with_the_model_in_rank_order() {
    for topology in small_jobs() {
        for count in [0, 1, 1027] {
            for share in shares(topology.size(), count) {
                for (mix, commutes) in (0..4).flat_map(|mix| [(mix, false), (mix, true)]) {
                    Case { mix, commutes, ..Case::new(share.clone(), count) }.check(&topology);
                }
            }
        }
    }
}

#[test]
fn long_reductions_go_in_segments_with_bounded_scratch() {
    for size in [1, 2, 3, 5] {
        for (mix, share) in shares(size, 150_001).into_iter().enumerate() {
            let case = Case { mix, commutes: false, ..Case::new(share, 150_001) };
            assert!(case.check(&Topology::new(vec![0; size])).scratch <= 1 << 20);
        }
    }
}

#[test]
fn a_long_reduce_scatter_agrees_with_the_model_wherever_its_ranks_are() {
    for topology in placements(7).map(Topology::new) {
        let lens = [9, 70_000, 0, 30_001, 1, 50_000, 0].map(|count| count * WORD);
        let next = |end: &mut usize, len: &usize| Some(std::mem::replace(end, *end + len)..*end);
        let share = Share::Scattered(Blocks::Varying(lens.iter().scan(0, next).collect()));
        for mix in 0..4 {
            let case = Case { mix, commutes: mix < 2, ..Case::new(share.clone(), 150_011) };
            assert!(case.check(&topology).scratch <= 1 << 20);
        }
    }
}

#[test]
fn reductions_over_a_network_agree_with_the_model() {
    for nodes in [vec![0, 1], vec![0, 0, 1]] {
        for (mix, count) in [6000, 600_001].into_iter().enumerate() {
            let (placement, case) = (Placement::Network, Case::new(Share::All, count));
            Case { placement, mix, commutes: false, ..case }.check(&Topology::new(nodes.clone()));
        }
    }
}

#[test]
fn on_a_shared_gpu_only_the_leader_combines() {
    for size in (1..=9).chain([21]) {
        let topology = Topology::new(vec![0; size]);
        for (leader, mix) in (0..size).flat_map(|leader| (0..4).map(move |mix| (leader, mix))) {
            for share in shares(size, 20) {
                let is_scan = matches!(share, Share::Inclusive | Share::Exclusive);
                let placement = Placement::OneGpu { leader };
                let case = Case { placement, mix, commutes: false, ..Case::new(share, 20) };
                let combiners = case.check(&topology).combiners;
                assert!(is_scan || combiners == vec![leader; size - 1]);
            }
        }
    }
}

#[test]
fn bracketing_is_the_same_on_every_rank_and_in_every_algorithm() {
    for topology in small_jobs() {
        let last = topology.size() - 1;
        let expected = Case::new(Share::All, 1).run(&topology, fingerprint).0[0].output[0];
        let mut cases = vec![Case::new(Share::All, 1), Case::new(Share::All, 9000)];
        for count in [1, 3000, 6000] {
            cases.push(Case { placement: Placement::Network, ..Case::new(Share::All, count) });
        }
        if topology.is_one_node() {
            let placement = Placement::OneGpu { leader: last / 2 };
            cases.push(Case { placement, ..Case::new(Share::All, 1) });
        }
        for case in cases {
            let (ranks, _) = case.run(&topology, fingerprint);
            assert!(ranks.iter().all(|rank| rank.output[0] == expected), "{case:?} {topology:?}");
            assert!(ranks.iter().all(|rank| rank.output == ranks[0].output));
        }
        let (ranks, _) = Case::new(Share::Root(last), 1).run(&topology, fingerprint);
        assert_eq!(ranks[last].output[0], expected);
        for block in [1, 1100] {
            let run = |share| Case::new(share, block * topology.size()).run(&topology, fingerprint);
            let (all, scattered) =
                (run(Share::All), run(Share::Scattered(Blocks::Even(block * WORD))));
            for (rank, expected) in scattered.0.iter().zip(all.0[0].output.chunks(block)) {
                assert!(rank.output[..block] == *expected, "{block} {topology:?}");
            }
        }
    }
}

#[test]
fn a_thousand_ranks_reduce_in_few_rounds() {
    for topology in large_jobs() {
        for (share, commutes) in shares(topology.size(), 3)
            .into_iter()
            .flat_map(|share| [(share.clone(), false), (share, true)])
        {
            let cost = Case { commutes, ..Case::new(share, 3) }.check(&topology);
            // Each level may have a round more than its logarithm, with two messages in each.
            assert!(
                cost.depth <= 20 && cost.busiest <= 2 * (10 + 3),
                "{} {}",
                cost.depth,
                cost.busiest
            );
        }
        Case::new(Share::All, 1100).check(&topology);
    }
}

#[test]
fn only_one_rank_of_each_node_talks_to_other_nodes() {
    let cost = Case::new(Share::All, 1).check(&Topology::new((0..32).map(|rank| rank % 4)));
    let crossing: Vec<_> =
        cost.messages.iter().filter(|(from, to, _)| from % 4 != to % 4).collect();
    assert_eq!(crossing.len(), 8);
    assert!(crossing.iter().all(|&&(from, to, _)| from < 4 && to < 4));
}

#[test]
fn a_short_allreduce_of_two_ranks_is_one_exchange_without_scratch() {
    let reduction =
        Reduction { share: Share::All, len: 8, element: 4, commutes: true, operation: 0 };
    let mut schedule = Schedule::default();
    let call = Call::new(Collective::Reduce(reduction), false);
    assert_eq!(schedule.plan(&call, &Topology::new([0, 0]), 1, 0), None);
    assert_eq!((schedule.steps().len(), schedule.scratch_len()), (5, 0));
}

#[test]
fn a_barrier_ends_nowhere_before_every_rank_has_entered() {
    for topology in (1..=20).flat_map(placements).map(Topology::new) {
        let size = topology.size();
        let call = Call::new(Collective::Barrier, false);
        let rank = |_| Rank { call: call.clone(), input: vec![], output: vec![] };
        let cost = run(&topology, &mut (0..size).map(rank).collect::<Vec<_>>(), compose);
        let mut heard: Vec<u32> = (0..size).map(|rank| 1 << rank).collect();
        for (from, to, _) in cost.messages {
            heard[to] |= heard[from];
        }
        assert!(heard.iter().all(|heard| heard.count_ones() as usize == size), "{topology:?}");
    }
}

#[test]
fn a_few_ranks_reduce_and_scatter_uneven_blocks_in_one_exchange() {
    for size in 2..=4 {
        let edge = |rank: usize| (3000 * rank + rank * rank) * WORD;
        let blocks = Blocks::Varying((0..size).map(|rank| edge(rank)..edge(rank + 1)).collect());
        let cost =
            Case::new(Share::Scattered(blocks), edge(size) / WORD).check(&Topology::new(0..size));
        assert_eq!((cost.depth, cost.messages.len()), (1, size * (size - 1)));
    }
}
