//! Collectives on buffers with gaps.

use rankwire::Communicator;
use rankwire::collective::{InPlace, Op};
use rankwire::layout::{LaidOut, Layout};
use rankwire_suite::{BACKENDS, Case, Kind, Setup};

use crate::rig::Rig;

const GAP: u64 = u64::MAX;

pub fn cases() -> Vec<Case> {
    let name = "buffers_with_gaps_stand_for_their_messages";
    let on_host = |world: &Communicator| check(&Rig::new(world, None, &Kind::HOST));
    let mut cases = vec![Case::new(name, 3, on_host), Case::new(name, 2, on_host).over(Setup::Tcp)];
    cases.extend(BACKENDS.map(|backend| {
        Case::on_gpu(backend, name, 3, |world, gpu| {
            check(&Rig::new(world, Some(gpu), &gpu.kinds()))
        })
    }));
    cases
}

/// Enough calls to go by messages first, and then through shared memory.
fn check(rig: &Rig<'_>) {
    let (world, rank, size) = (rig.world, rig.world.rank(), rig.world.size());
    let spread = |values: &[u64]| values.iter().flat_map(|&it| [it, GAP]).collect::<Vec<_>>();
    let own = |rank: usize, count: usize| {
        (0..count).map(|at| (at * 10 + rank) as u64).collect::<Vec<_>>()
    };
    for count in [6, 6000, 6, 6, 6000] {
        let layout = Layout::of::<u64>().strided(count, 1, 2).unwrap();
        let (mine, blank, each) = (own(rank, count), vec![7; count], count / size);
        let (input, dense) = (rig.data(&spread(&mine)), rig.data(&mine));
        let laid_out = || LaidOut::new(input.lend(), &layout);
        let expect = |what: &str, before: &[u64], after: &[u64], call: &dyn Fn(_)| {
            let output = rig.data(&spread(before));
            call(LaidOut::new(output.lend(), &layout));
            output.expect(&spread(after), format_args!("{what} of {count}"));
        };
        let sums: Vec<_> =
            (0..count).map(|at| (at * 10 * size + size * (size - 1) / 2) as u64).collect();
        expect("allreduce", &blank, &sums, &|mut to| {
            world.allreduce(laid_out(), &mut to, Op::Sum).unwrap()
        });
        expect("iallreduce in place", &mine, &sums, &|to| {
            world.iallreduce(InPlace, to, Op::Sum).wait().map(drop).unwrap();
        });
        expect("broadcast", &mine, &own(1, count), &|mut to| world.broadcast(&mut to, 1).unwrap());
        let swapped: Vec<_> =
            (0..size).flat_map(|from| own(from, count)[rank * each..][..each].to_vec()).collect();
        expect("alltoall", &blank, &swapped, &|mut to| {
            world.alltoall(dense.lend(), &mut to).unwrap()
        });
        let earlier = if rank == 0 { blank.clone() } else { own(rank - 1, count) };
        expect("exscan", &blank, &earlier, &|mut to| {
            world.exscan(laid_out(), &mut to, Op::Max).unwrap()
        });

        let all = rig.data(&vec![0_u64; size * count]);
        world.allgather(laid_out(), &mut all.lend()).unwrap();
        all.expect(&(0..size).flat_map(|from| own(from, count)).collect::<Vec<_>>(), "allgather");
        input.expect(&spread(&mine), "the input");
    }

    let mut pairs = [1_u64, 0, 2, 0];
    let column = |at| Layout::of::<u64>().subarray(&[2, 2], &[0..2, at..at + 1]).unwrap();
    let (left, mut right) =
        rankwire::layout::split(&mut pairs, &[column(0)], &[column(1)]).unwrap();
    world.allreduce(&left[0], &mut right[0], Op::Sum).unwrap();
    drop((left, right));
    assert_eq!(pairs, [1, size as u64, 2, 2 * size as u64]);
}
