//! Calls that reuse what earlier ones left behind: plans, working memory and names of receives.

use rankwire::Communicator;
use rankwire::collective::{InPlace, Op};

/// Draws among more kinds of call than a thread keeps plans for.
pub fn vary(world: &Communicator) {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..6 {
        // Its ranks differ from those of the last round's, whose memory it may get.
        let part = world.split((world.rank() + round) % 3 / 2, 0).unwrap();
        for call in 0..400_u64 {
            let ranks = if random.bool() { world } else { &part };
            let (size, count) = (ranks.size() as u64, [0, 1, 2, 4096][random.usize(..4)]);
            let (op, expected) = match random.bool() {
                true => (Op::Sum, size * call + size * (size - 1) / 2),
                false => (Op::Max, call + size - 1),
            };
            let mut data = vec![call + ranks.rank() as u64; count];
            match (random.usize(..4) + world.rank()) % 4 {
                0 => ranks.allreduce(InPlace, &mut data, op).unwrap(),
                1 => ((_, data), _) = ranks.iallreduce(InPlace, data, op).wait().unwrap(),
                _ => ranks.allreduce(data.clone(), &mut data, op).unwrap(),
            }
            assert_eq!(data, vec![expected; count]);
            if random.u8(..8) == 0 {
                ranks.barrier().unwrap();
            }
        }
    }
}

/// So many at once fill the rings, and make packets come both before and after their receives.
pub fn overlap(world: &Communicator) {
    let data =
        |call: u32, factor: u32| (0..70_001).map(|at| (at + call) * factor).collect::<Vec<_>>();
    let start = |call| world.iallreduce(InPlace, data(call, 1 + world.rank() as u32), Op::Sum);
    let requests: Vec<_> = (0..40).map(start).collect();
    for (call, request) in (0..).zip(requests) {
        let ((_, sum), _) = request.wait().unwrap();
        assert!(sum == data(call, 3), "call {call}");
    }
}
