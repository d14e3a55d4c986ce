//! Bounds on what collectives cost among 64 ranks on 8 nodes.

use rankwire_core::collective::Topology;

use crate::machine::{Cost, WORD};
use crate::moving::Counts::{Even, Skewed, Uneven};
use crate::moving::{alltoall, broadcast, gather, scatter};
use crate::reducing::reduce_scatter;

const MIB: usize = 1 << 20;
/// Not the first rank of its node.
const ROOT: usize = 21;

/// What passed between nodes.
struct Crossing {
    messages: usize,
    bytes: usize,
}

/// Runs a collective on full nodes, and on nodes to which the ranks are dealt round.
fn measure(name: &str, run: impl Fn(&Topology) -> Cost) -> [(Cost, Crossing); 2] {
    let rules: [fn(usize) -> usize; 2] = [|rank| rank / 8, |rank| rank % 8];
    rules.map(|node| {
        let cost = run(&Topology::new((0..64).map(node)));
        let crossing = cost.messages.iter().filter(|&&(from, to, _)| node(from) != node(to));
        let (messages, bytes) = (crossing.clone().count(), crossing.map(|it| it.2).sum());
        let (all, Cost { depth, rounds, time, .. }) = (cost.messages.len(), &cost);
        println!("{name}: {all} messages, {messages} of them and {bytes} bytes between nodes");
        println!("{name}: depth {depth}, {rounds} rounds, time {time}");
        (cost, Crossing { messages, bytes })
    })
}

#[test]
fn a_short_tree_crosses_into_each_node_once() {
    let costs = [
        measure("broadcast", |ranks| broadcast(ranks, ROOT, 1)),
        measure("gather", |ranks| gather(ranks, Some(ROOT), Even(1), false)),
        measure("scatter", |ranks| scatter(ranks, ROOT, Even(1), false)),
    ];
    for (cost, crossing) in costs.into_iter().flatten() {
        assert_eq!((cost.messages.len(), crossing.messages, cost.depth), (63, 7, 4));
    }
}

#[test]
fn a_long_broadcast_is_a_pipeline_that_enters_each_node_once() {
    for (cost, crossing) in
        measure("long broadcast", |ranks| broadcast(ranks, ROOT, 2 * MIB / WORD))
    {
        assert_eq!(crossing.bytes, 7 * 2 * MIB);
        // A node's leader sends each byte once to the next node, and twice within its own.
        // Each level adds a segment.
        assert!(cost.time <= 3 * (2 * MIB + cost.depth * MIB / 8) && cost.depth <= 7 + 3);
    }
}

#[test]
fn a_short_allgather_takes_three_rounds_between_nodes() {
    for (cost, crossing) in measure("allgatherv", |ranks| gather(ranks, None, Uneven(1), false)) {
        assert!(crossing.messages == 8 * 3 && cost.depth <= 2 + 3 + 2);
    }
    // Short blocks stay out of the ring, however many there are.
    let many = Topology::new((0..136).map(|rank| rank / 8));
    assert!(gather(&many, None, Even(256), false).depth <= 2 + 5 + 3);
}

#[test]
fn one_long_block_does_not_hold_up_the_ring() {
    let run = |ranks: &Topology| gather(ranks, None, Skewed(2 * MIB / WORD), false);
    for (cost, crossing) in measure("skewed allgatherv", run) {
        assert!(cost.time <= 4 * 2 * MIB && crossing.bytes <= 8 * (2 * MIB + 63 * WORD));
    }
}

#[test]
fn an_all_to_all_has_many_messages_in_flight_even_in_place() {
    let run = |in_place| move |ranks: &Topology| alltoall(ranks, Uneven(1), in_place);
    let costs = [measure("alltoallv", run(false)), measure("alltoallv in place", run(true))];
    for (cost, _) in costs.into_iter().flatten() {
        assert_eq!((cost.messages.len(), cost.rounds), (64 * 63, 2));
    }
}

#[test]
fn a_reduce_scatter_moves_about_half_of_what_an_allreduce_does() {
    for (cost, crossing) in
        measure("reduce-scatter", |ranks| reduce_scatter(ranks, MIB / 64 / WORD))
    {
        assert!(crossing.bytes <= 8 * MIB && crossing.messages <= 8 * 4);
        assert!(cost.depth <= 3 + 4 + 1);
    }
}

#[test]
fn every_segment_of_a_reduce_scatter_keeps_all_ranks_busy() {
    let cost = reduce_scatter(&Topology::new(0..2), 8 * MIB / WORD);
    assert_eq!(cost.time, 8 * MIB);
}
