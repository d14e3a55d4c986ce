//! Graphs, and neighbour collectives on them and on grids.

use std::ops::Range;

use rankwire::layout::Layout;
use rankwire::topology::{Axis, Graph};
use rankwire::{Communicator, ErrorKind, Source, Tag};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup};

use crate::rig::Rig;

const GAP: u64 = u64::MAX;

pub fn cases() -> Vec<Case> {
    let name = |ranks| format!("neighbours_of_{ranks}_ranks_get_their_blocks");
    let on_host = |world: &Communicator| check_all(&Rig::new(world, None, &Kind::HOST));
    let on_any =
        |world: &Communicator, gpu: &Gpu| check_all(&Rig::new(world, Some(gpu), &gpu.kinds()));
    let on_device = |world: &Communicator, gpu: &Gpu| {
        check_all(&Rig::new(world, Some(gpu), &[gpu.device_kind()]));
    };
    let mut cases = Vec::from([1, 2, 3].map(|ranks| Case::new(name(ranks), ranks, on_host)));
    cases.extend([
        Case::new(name(4), 4, on_host).over(Setup::TwoNodes),
        Case::new("neighbours_that_disagree_fail_and_go_on", 2, disagreement),
        Case::new("neighbours_match_exchanges_by_their_making", 2, matching),
    ]);
    let batch = "neighbours_faces_leave_and_enter_a_gpu_in_one_batch_each_way";
    cases.push(Case::on_gpu(rankwire::Backend::LevelZero, batch, 2, one_batch));
    for backend in BACKENDS {
        cases.push(Case::on_gpu(backend, name(3), 3, on_any));
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            cases.push(Case::on_gpu(backend, name(2), 2, on_device).over(setup));
        }
    }
    cases
}

fn check_all(rig: &Rig<'_>) {
    let (world, rank, size) = (rig.world, rig.world.rank(), rig.world.size());
    for first in [Axis::periodic(size), Axis::bounded(size)] {
        let grid = world.grid(&[first, Axis::periodic(1), Axis::bounded(1)]).unwrap().unwrap();
        check(rig, &grid.as_graph(), &[1, 0, 3, 2, 5, 4]);
    }
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let repeated = world.graph(&[previous, rank, previous], &[next, rank, next]).unwrap();
    check(rig, &repeated, &[0, 1, 2]);

    // Only the last rank gives edges, and only the first has destinations.
    let star: Vec<_> = (0..size).map(|to| (0, to)).filter(|_| rank == size - 1).collect();
    let star = world.graph_of_edges(&star).unwrap();
    assert_eq!(star.sources(), [Some(0)]);
    assert_eq!(star.destinations().len(), if rank == 0 { size } else { 0 });
    check(rig, &star.with_communicator(star.duplicate().unwrap()).unwrap(), &[rank]);
}

/// `answers` gives, for each source, which of its blocks comes here.
fn check(rig: &Rig<'_>, graph: &Graph, answers: &[usize]) {
    let (rank, outs, ins) = (graph.rank(), graph.destinations().len(), graph.sources().len());
    let value = |rank: usize, index: usize, step: usize| (index * 100 + rank * 10 + step) as u64;
    // Blocks that share a message, that are packed, and that go as they lie.
    for count in [0, 3, 700, 4500] {
        let own = |step| (0..outs.max(1) * count).map(move |at| value(rank, at, step));
        let due = |is_gather: bool, step| {
            let each = graph.sources().iter().zip(answers).flat_map(move |(from, block)| {
                let start = if is_gather { 0 } else { block * count };
                (start..start + count).map(move |at| from.map_or(GAP, |from| value(from, at, step)))
            });
            each.collect::<Vec<_>>()
        };
        let ranges =
            |blocks| (0..blocks).map(|at| at * count..(at + 1) * count).collect::<Vec<_>>();
        let (input, first): (Vec<_>, Vec<_>) = (own(0).collect(), own(0).take(count).collect());
        let (input, first) = (rig.data(&input), rig.data(&first));
        let blank = || rig.data(&vec![GAP; ins * count]);

        let output = blank();
        graph.neighbour_alltoall(&input.lend(), &mut output.lend()).unwrap();
        output.expect(&due(false, 0), format_args!("alltoall of {count}"));
        let (gathered, exchanged) = (blank(), blank());
        let gathering = graph.ineighbour_allgather(first.lend(), gathered.lend());
        let backwards: Vec<_> = ranges(ins).into_iter().rev().collect();
        let exchanging =
            graph.ineighbour_alltoallv(input.lend(), exchanged.lend(), &ranges(outs), &backwards);
        exchanging.wait().and(gathering.wait()).unwrap();
        gathered.expect(&due(true, 0), format_args!("iallgather of {count}"));
        let reversed: Vec<_> =
            due(false, 0).chunks(count.max(1)).rev().flatten().copied().collect();
        exchanged.expect(&reversed, format_args!("ialltoallv of {count}"));
        let output = blank();
        graph.neighbour_allgatherv(&first.lend(), &mut output.lend(), &ranges(ins)).unwrap();
        output.expect(&due(true, 0), format_args!("allgatherv of {count}"));

        // One buffer holds the blocks to send, and then those to receive, both with or without gaps.
        for stride in [1, 2] {
            let layout = |start: usize| {
                let block = Layout::of::<u64>().strided(count, 1, stride).unwrap();
                block.shifted((start * stride * 8) as isize).unwrap()
            };
            let after = outs.max(1) * count;
            let layouts = |blocks, first| {
                ranges(blocks)
                    .iter()
                    .map(|it: &Range<usize>| layout(first + it.start))
                    .collect::<Vec<_>>()
            };
            let (sent, received) = (layouts(outs, 0), layouts(ins, after));
            let image = |step, ghosts: Vec<u64>| {
                let with_gap = |it| [it, GAP].into_iter().take(stride);
                own(step).chain(ghosts).flat_map(with_gap).collect::<Vec<_>>()
            };
            let fresh = |step| rig.data(&image(step, vec![GAP; ins * count]));
            let what = format!("blocks of {count} with stride {stride}");

            let (from, mut all) = (fresh(0), fresh(0));
            graph.neighbour_alltoallw(&from.lend(), &mut all.lend(), &sent, &received).unwrap();
            all.expect(&image(0, due(false, 0)), &what);
            let mut halo = graph.neighbour_exchange(all.lend(), &sent, &received).unwrap();
            for step in 1..4 {
                if step == 3 {
                    all = fresh(step);
                    *halo.buffer_mut() = all.lend();
                }
                all.write(&image(step, vec![GAP; ins * count]));
                if step == 2 {
                    halo = halo.start().wait().unwrap().0
                } else {
                    halo.run().unwrap()
                }
                all.expect(&image(step, due(false, step)), format_args!("step {step}: {what}"));
            }
        }
    }
}

fn bytes(range: Range<usize>) -> [Layout; 1] {
    [Layout::of::<u8>().indexed([range]).unwrap()]
}

fn one_batch(world: &Communicator, gpu: &Gpu) {
    let axes = [Axis::periodic(2), Axis::periodic(1), Axis::periodic(1)];
    let graph = world.grid(&axes).unwrap().unwrap().as_graph();
    let faces: Vec<_> = (0..12).flat_map(|face| bytes(face * 512..(face + 1) * 512)).collect();
    let buffer = gpu.device().alloc::<u8>(12 * 512).unwrap();
    let mut halo = graph.neighbour_exchange(buffer, &faces[..6], &faces[6..]).unwrap();
    halo.buffer_mut().write(0, &[world.rank() as u8 + 1; 6 * 512]).unwrap();
    let before = ze_test_driver::counters().submissions;
    halo.run().unwrap();
    assert_eq!(ze_test_driver::counters().submissions - before, 2);
    let (own, other) = (world.rank() as u8 + 1, 2 - world.rank() as u8);
    let due = [vec![own; 6 * 512], vec![other; 2 * 512], vec![own; 4 * 512]].concat();
    assert_eq!(halo.buffer().to_vec().unwrap(), due);
}

fn disagreement(world: &Communicator) {
    let (rank, peer) = (world.rank(), 1 - world.rank());
    let kinds = |first, second| if rank == 0 { first } else { second };
    let lopsided = world.graph(&[peer][..rank], &[peer]).unwrap_err();
    assert_eq!(lopsided.kind(), ErrorKind::Mismatch, "{lopsided}");
    let stray = world.graph_of_edges(&[(0, 2 - rank)]).unwrap_err();
    assert_eq!(stray.kind(), kinds(ErrorKind::InvalidRank, ErrorKind::Mismatch), "{stray}");

    let (pair, long) = (world.graph(&[peer], &[peer]).unwrap(), 100_000);
    let error =
        pair.neighbour_alltoall(&vec![0_u8; long + rank], &mut vec![0; long + rank]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    let block = 0..long + 1 - rank;
    let error =
        pair.neighbour_allgatherv(&vec![0_u8; long], &mut vec![0; long], &[block]).unwrap_err();
    assert_eq!(error.kind(), kinds(ErrorKind::InvalidArgument, ErrorKind::Mismatch), "{error}");

    let (sent, received) = (bytes(0..long - rank), bytes(long..2 * long));
    let mut uneven = pair.neighbour_exchange(vec![0_u8; 2 * long], &sent, &received).unwrap();
    (0..2).for_each(|_| assert_eq!(uneven.run().unwrap_err().kind(), ErrorKind::Mismatch));
    let overlapping = pair.neighbour_exchange([0_u8; 2], &bytes(0..1), &bytes(rank..rank + 1));
    let error = overlapping.and_then(|mut it| it.run()).unwrap_err();
    assert_eq!(error.kind(), kinds(ErrorKind::InvalidArgument, ErrorKind::Mismatch), "{error}");

    let mut heard = 9;
    pair.neighbour_allgather(&rank, &mut heard).unwrap();
    assert_eq!(heard, peer);
}

fn matching(world: &Communicator) {
    let (rank, peer) = (world.rank() as u8, 1 - world.rank());
    let pair = world.graph(&[peer], &[peer]).unwrap();
    let mut wildcard = pair.irecv([0_u8; 64], Source::Any, Tag::Any);
    let make =
        |byte| pair.neighbour_exchange([byte + rank, 0], &bytes(0..1), &bytes(1..2)).unwrap();
    let (first, unused, second) = (make(10), make(20), make(30));
    drop(unused);
    let (first, second) = if rank == 0 {
        (first.start(), second.start())
    } else {
        let second = second.start();
        (first.start(), second)
    };
    assert_eq!(first.wait().unwrap().0.into_inner()[1], 11 - rank);
    assert_eq!(second.wait().unwrap().0.into_inner()[1], 31 - rank);
    assert!(wildcard.try_cancel(), "a wildcard receive took a neighbour's message");
}
