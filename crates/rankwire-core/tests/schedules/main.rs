//! Checks the schedules of collectives against a sequential model.

mod costs;
mod inter;
mod machine;
mod moving;
mod neighbours;
mod reducing;

use rankwire_core::collective::Topology;

/// Ways to place `size` ranks: one node, a node each, full nodes, dealt round, and unevenly.
fn placements(size: usize) -> [Vec<usize>; 5] {
    let rules: [fn(usize) -> usize; 5] =
        [|_| 0, |rank| rank, |rank| rank / 4, |rank| rank % 3, |rank| (rank * rank / 5) % 4];
    rules.map(|node| (0..size).map(node).collect())
}

/// Every placement of 1 to 9 ranks and of a few more.
fn small_jobs() -> impl Iterator<Item = Topology> {
    (1..=9).chain([13, 16, 35]).flat_map(placements).map(Topology::new)
}

fn large_jobs() -> impl Iterator<Item = Topology> {
    [(1024, 1), (1024, 2), (1000, 4), (257, 3)]
        .into_iter()
        .map(|(size, rule)| Topology::new(placements(size)[rule].clone()))
}

/// Words that differ by rank and by index.
fn pattern(rank: usize, count: usize) -> Vec<u64> {
    let mixed = |index: u64| ((rank as u64) << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (1..=count as u64).map(mixed).collect()
}
