//! Collectives between two groups.

use std::ops::Range;

use rankwire_core::collective::{
    Blocks, Call, Collective, NOT_THE_ROOT, Ranges, Reduction, Share, Topology,
};

use crate::machine::{Rank, UNTOUCHED, WORD, run};
use crate::{pattern, placements};

/// A rank's view: its number among all, and the ranks of its own group and of the other.
struct View {
    rank: usize,
    own: Range<usize>,
    other: Range<usize>,
}

/// Runs a call on groups of many sizes. `part` gives a rank's call, input, and expected output.
fn check(part: impl Fn(&View) -> (Collective, Vec<u64>, Vec<u64>)) {
    for (first, second) in [(1, 1), (1, 4), (3, 2), (7, 9), (40, 3), (35, 70)] {
        let (size, groups) = (first + second, [0..first, first..first + second]);
        for (index, nodes) in placements(size).into_iter().enumerate() {
            let make = |rank| {
                let side = usize::from(rank >= first);
                let (own, other) = (groups[side].clone(), groups[1 - side].clone());
                let (collective, input, expected) = part(&View { rank, own, other });
                let is_source =
                    matches!(collective, Collective::Broadcast { root, .. } if root == rank);
                let output =
                    if is_source { expected.clone() } else { vec![UNTOUCHED; expected.len()] };
                let call = Call::new(collective, false);
                let call = Call { is_between_groups: true, staged: index % 2 == 1, ..call };
                (Rank { call, input, output }, expected)
            };
            let (mut ranks, expected): (Vec<_>, Vec<_>) = (0..size).map(make).unzip();
            let signatures =
                ranks.iter().filter(|it| !it.input.is_empty() || !it.output.is_empty());
            assert!(signatures.map(|it| it.call.signature()).is_sorted_by(|a, b| a == b));
            run(&Topology::of_two_groups(&nodes, first), &mut ranks, last_and_sum);
            assert!(ranks.into_iter().map(|it| it.output).eq(expected), "{first} and {second}");
        }
    }
}

/// Associative, and not commutative.
fn last_and_sum(left: u64, right: u64) -> u64 {
    right & !0xffff | left.wrapping_add(right) & 0xffff
}

fn combined(ranks: &Range<usize>, count: usize) -> Vec<u64> {
    let pair = |a: Vec<u64>, b| a.into_iter().zip(b).map(|(a, b)| last_and_sum(a, b)).collect();
    ranks.clone().map(|rank| pattern(rank, count)).reduce(pair).unwrap()
}

fn reduction(share: Share, count: usize) -> Collective {
    Collective::Reduce(Reduction {
        share,
        len: count * WORD,
        element: WORD,
        commutes: false,
        operation: 0,
    })
}

fn packed(counts: impl Iterator<Item = usize>) -> Blocks {
    let next = |end: &mut usize, count| Some(std::mem::replace(end, *end + count * WORD)..*end);
    Blocks::Varying(counts.scan(0, next).collect::<Ranges>())
}

#[test]
fn a_root_serves_the_other_group_and_its_own_takes_no_part() {
    let rooted = |call: fn(usize, &View) -> Collective, data: fn(usize, &View) -> [Vec<u64>; 2]| {
        check(|view| {
            let root = view.own.end.max(view.other.end) - 1;
            if view.rank != root && view.own.contains(&root) {
                return (call(NOT_THE_ROOT, view), vec![], vec![]);
            }
            let [input, output] = data(root, view);
            (call(root, view), input, output)
        });
    };
    fn blocks(view: &View) -> Vec<u64> {
        view.other.clone().flat_map(|rank| pattern(rank, 2)).collect()
    }
    rooted(
        |root, _| Collective::Broadcast { root, len: 3 * WORD },
        |root, _| [vec![], pattern(root, 3)],
    );
    rooted(
        |root, _| Collective::Gather { root, own: 2 * WORD, blocks: Blocks::Even(2 * WORD) },
        |root, it| {
            if it.rank == root { [vec![], blocks(it)] } else { [pattern(it.rank, 2), vec![]] }
        },
    );
    rooted(
        |root, _| Collective::Scatter { root, own: 2 * WORD, blocks: Blocks::Even(2 * WORD) },
        |root, it| {
            if it.rank == root { [blocks(it), vec![]] } else { [vec![], pattern(it.rank, 2)] }
        },
    );
    rooted(
        |root, _| reduction(Share::Root(root), 5),
        |root, it| {
            if it.rank == root {
                [vec![], combined(&it.other, 5)]
            } else {
                [pattern(it.rank, 5), vec![]]
            }
        },
    );
}

#[test]
fn each_group_gets_the_blocks_of_the_other() {
    check(|View { rank, own, other }| {
        let count = |group: &Range<usize>| 1 + usize::from(group.start > 0);
        let blocks = Blocks::Even(count(other) * WORD);
        let all = other.clone().flat_map(|rank| pattern(rank, count(other))).collect();
        (Collective::Allgather { own: count(own) * WORD, blocks }, pattern(*rank, count(own)), all)
    });
    check(|View { rank, other, .. }| {
        let blocks = packed(other.clone().map(|rank| rank % 3));
        let all = other.clone().flat_map(|rank| pattern(rank, rank % 3)).collect();
        (Collective::Allgather { own: rank % 3 * WORD, blocks }, pattern(*rank, rank % 3), all)
    });
    check(|&View { rank, ref other, .. }| {
        let block = |from: usize, to: usize| pattern(from * 1000 + to, (2 * from + to) % 3);
        let sent = packed(other.clone().map(|to| block(rank, to).len()));
        let received = packed(other.clone().map(|from| block(from, rank).len()));
        let input = other.clone().flat_map(|to| block(rank, to)).collect();
        let output = other.clone().flat_map(|from| block(from, rank)).collect();
        (Collective::Alltoall { sent, received }, input, output)
    });
}

#[test]
fn each_group_gets_the_other_groups_operands_combined_in_order() {
    check(|_| (Collective::Barrier, vec![], vec![]));
    check(|it| (reduction(Share::All, 7), pattern(it.rank, 7), combined(&it.other, 7)));
    check(|View { rank, own, other }| {
        let (total, count) = (own.len() * other.len(), other.len());
        let block = combined(other, total)[(rank - own.start) * count..][..count].to_vec();
        (
            reduction(Share::Scattered(Blocks::Even(count * WORD)), total),
            pattern(*rank, total),
            block,
        )
    });
}
