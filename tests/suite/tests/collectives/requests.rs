//! Collectives as requests: many at once, awaited, dropped, and beside users' messages.

use rankwire::collective::{InPlace, Op};
use rankwire::{Communicator, Source, Tag};
use rankwire_suite::Case;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("requests_may_be_waited_for_in_any_order", 4, any_order),
        Case::new("requests_can_be_awaited_or_dropped", 3, awaited_or_dropped),
        Case::new("a_barrier_waits_for_the_last_rank", 5, barrier_waits),
        Case::new("wildcard_receives_never_take_a_collective_message", 3, wildcards),
    ]
}

fn any_order(world: &Communicator) {
    let count = |turn: usize| if turn.is_multiple_of(10) { 20_000 } else { 2 };
    let start = |turn| world.iallreduce(InPlace, vec![turn + world.rank(); count(turn)], Op::Sum);
    let mut requests: Vec<_> = (0..200).map(|turn| (turn, start(turn))).collect();
    world.barrier().unwrap();
    fastrand::Rng::with_seed(world.rank() as u64).shuffle(&mut requests);
    for (turn, request) in requests {
        assert_eq!(request.wait().unwrap().0.1, vec![4 * turn + 6; count(turn)]);
    }
}

fn awaited_or_dropped(world: &Communicator) {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        // Arrays lie within the request, which moves.
        let ((_, all), _) = world.iallgather([world.rank()], [9; 3]).await.unwrap();
        assert_eq!(all, [0, 1, 2]);
        let request = world.iallreduce(InPlace, vec![1_u32; 100_000], Op::Sum);
        if world.rank() == 1 {
            return drop(request);
        }
        assert_eq!(request.await.unwrap().0.1, [3; 100_000]);
    });
}

fn barrier_waits(world: &Communicator) {
    for last in 0..world.size() {
        if world.rank() == last {
            for _ in 1..world.size() {
                world.recv(&mut 0, Source::Any, last as u32).unwrap();
            }
            world.barrier().unwrap();
        } else {
            let mut request = world.ibarrier();
            assert!((0..50).all(|_| !request.test()));
            world.send(&0, last, last as u32).unwrap();
            request.wait().unwrap();
        }
    }
}

fn wildcards(world: &Communicator) {
    let mut request = world.irecv([0_u64; 4], Source::Any, Tag::Any);
    world.allreduce(InPlace, &mut [1_u64; 4], Op::Sum).unwrap();
    assert!(!request.test());
    world.barrier().unwrap();
    world.send(&[7_u64; 4], (world.rank() + 1) % 3, 1).unwrap();
    assert_eq!(request.wait().unwrap().0, [7; 4]);
}
