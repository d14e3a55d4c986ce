//! Several layouts of one grid in flight at once.

use rankwire::layout::{Layout, split};
use rankwire::{Communicator, ErrorKind};
use rankwire_suite::{Gpu, Kind, expect};

const ROWS: usize = 5000;
const COLUMNS: usize = 6;

fn column(at: usize) -> Layout {
    Layout::of::<u64>().subarray(&[ROWS, COLUMNS], &[0..ROWS, at..at + 1]).unwrap()
}

pub fn halos(world: &Communicator, gpu: &Gpu) {
    let (me, size, last) = (world.rank(), world.size(), COLUMNS - 1);
    let (left, right) = ((me + size - 1) % size, (me + 1) % size);
    for kind in [Kind::Host, gpu.device_kind()] {
        let grid = gpu.buffer(kind, ROWS * COLUMNS * 8);
        let mut halo = world.persistent(grid.part_of::<u64>(..));
        halo.add_send(&column(1), left, 0).unwrap().add_recv(&column(last), right, 0).unwrap();
        halo.add_send(&column(last - 1), right, 1).unwrap().add_recv(&column(0), left, 1).unwrap();
        for step in 0..6 {
            let value = |rank: usize, index: usize| (step * 10 + rank) as u64 | (index as u64) << 8;
            grid.write(0, &(0..ROWS * COLUMNS).map(|index| value(me, index)).collect::<Vec<_>>());
            match step % 3 {
                0 => halo.run().unwrap(),
                1 => halo = halo.start().wait().unwrap().0,
                _ => {
                    let (sent, received) = ([1, last - 1].map(column), [last, 0].map(column));
                    let (edges, mut ghosts) = split(halo.buffer_mut(), &sent, &received).unwrap();
                    let exchange = world.scope(|scope| {
                        for ((edge, ghost), tag) in edges.iter().zip(&mut ghosts).zip(0_u32..) {
                            scope.isend(edge, [left, right][tag as usize], tag);
                            scope.irecv(ghost, [right, left][tag as usize], tag);
                        }
                    });
                    exchange.unwrap();
                }
            }
            let due = (0..ROWS * COLUMNS).map(|index| match index % COLUMNS {
                0 => value(left, index + last - 1),
                at if at == last => value(right, index - last + 1),
                _ => value(me, index),
            });
            expect!(grid.read::<u64>(..).into_iter().eq(due), "step {step} on {kind}");
        }
    }
}

pub fn short_message(world: &Communicator) {
    if world.rank() == 0 {
        world.send(&[1_u64; 3], 1, 0).unwrap();
    } else {
        let mut halo = world.persistent(vec![0_u64; ROWS * COLUMNS]);
        halo.add_recv(&column(0), 0, 0).unwrap().add_recv(&column(1), 0, 1).unwrap();
        let error = halo.run().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    }
    world.barrier().unwrap();
}
