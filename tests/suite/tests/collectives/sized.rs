//! The collectives that size their own output.

use rankwire::collective::{InPlace, Op};
use rankwire::{Communicator, ErrorKind};
use rankwire_suite::{Case, Setup};

pub fn cases() -> Vec<Case> {
    let name = |ranks| format!("vectors_and_values_of_{ranks}_ranks_arrive_whole");
    vec![
        Case::new(name(1), 1, arrive),
        Case::new(name(2), 2, arrive),
        Case::new(name(5), 5, arrive),
        Case::new(name(5), 5, arrive).over(Setup::TwoNodes),
        Case::new("sized_calls_keep_their_place_among_other_collectives", 3, overlap),
        Case::new("sized_calls_keep_their_place_among_other_collectives", 3, overlap)
            .over(Setup::TwoNodes),
        Case::new("bad_input_to_a_sized_call_fails_the_ranks_that_wait_for_it", 3, bad_input),
    ]
}

/// What one rank sends another. Some parts are empty.
fn part(scale: usize, from: usize, to: usize) -> Vec<u32> {
    let len = (from + 2 * to + 1) % 4 * scale;
    (0..len).map(|index| (index * 100 + from * 10 + to) as u32).collect()
}

/// It makes enough calls to pass from messages to shared memory.
fn arrive(world: &Communicator) {
    let (rank, size) = (world.rank(), world.size());
    for (round, scale) in [1, 0, 3, 9000].into_iter().enumerate() {
        let (root, part) = (round % size, |from, to| part(scale, from, to));
        let all = |make: &dyn Fn(usize) -> Vec<u32>| Vec::from_iter((0..size).map(make));
        let (outgoing, first) = (all(&|to| part(rank, to)), all(&|from| part(from, 0)));
        let gathered = if rank == root { first.clone() } else { Vec::new() };
        assert_eq!(world.broadcast_vec(&outgoing[0], root).unwrap(), part(root, 0));
        assert_eq!(world.gather_vec(&outgoing[0], root).unwrap(), gathered);
        assert_eq!(world.allgather_vec(&outgoing[0]).unwrap(), first);
        assert_eq!(world.scatter_vec(&outgoing, root).unwrap(), part(root, rank));
        assert_eq!(world.alltoall_vec(&outgoing).unwrap(), all(&|from| part(from, rank)));
    }
    let (root, text) = (size - 1, |from: usize, to: usize| format!("{}é{to}", "x".repeat(from)));
    let all = |make: &dyn Fn(usize) -> String| Vec::from_iter((0..size).map(make));
    let (outgoing, first) = (all(&|to| text(rank, to)), all(&|from| text(from, 0)));
    let gathered = if rank == root { first.clone() } else { Vec::new() };
    let own = (rank == root).then_some(&outgoing[0]);
    assert_eq!(world.broadcast_value(own, root).unwrap(), text(root, 0));
    assert_eq!(world.gather_value(&outgoing[0], root).unwrap(), gathered);
    assert_eq!(world.allgather_value(&outgoing[0]).unwrap(), first);
    assert_eq!(world.scatter_value(&outgoing, root).unwrap(), text(root, rank));
    assert_eq!(world.alltoall_value(&outgoing).unwrap(), all(&|from| text(from, rank)));
}

/// Each rank waits at another point, and each offset puts the change to shared memory elsewhere.
fn overlap(world: &Communicator) {
    for offset in 0..3 {
        let world = world.duplicate().unwrap();
        (0..offset).for_each(|_| world.barrier().unwrap());
        for round in 0..8 {
            let mut gather = Some(world.iallgather_vec(&part(round * 700, world.rank(), 0)));
            let mut finish_on = |rank| {
                if let Some(gather) = gather.take_if(|_| rank == world.rank()) {
                    let expected = [0, 1, 2].map(|from| part(round * 700, from, 0));
                    assert_eq!(gather.wait().unwrap(), expected);
                }
            };
            finish_on(0);
            let sum = world.iallreduce(InPlace, round, Op::Sum);
            finish_on(1);
            assert_eq!(sum.wait().unwrap().0.1, 3 * round);
            finish_on(2);
        }
    }
}

fn bad_input(world: &Communicator) {
    let rank = world.rank();
    for _ in 0..4 {
        let parts = vec![[1_u8]; if rank == 1 { 2 } else { 3 }];
        let error = world.alltoall_vec(&parts).unwrap_err();
        let words = "rank 1: alltoall_vec: the input has 2 parts; give one for each of 3 ranks";
        assert!(
            error.to_string() == words || rank != 1 && error.kind() == ErrorKind::Mismatch,
            "{error}"
        );

        let error = world.broadcast_value::<u8>(None, 0).unwrap_err();
        let kind = if rank == 0 { ErrorKind::InvalidArgument } else { ErrorKind::Mismatch };
        assert_eq!(error.kind(), kind, "{error}");
        assert_eq!(world.gather_vec(&[1], 3).unwrap_err().kind(), ErrorKind::InvalidRank);

        if rank == 2 {
            let error = world.broadcast_vec::<u16>(&[], 0).unwrap_err().to_string();
            assert!(error.contains("from rank 0: a message of 3 bytes is not a whole"), "{error}");
        } else {
            assert_eq!(world.broadcast_vec(b"odd", 0).unwrap(), b"odd");
        }
    }
}
