//! Stream calls on buffers with gaps.

use rankwire::collective::Op;
use rankwire::layout::{LaidOut, Layout};
use rankwire::{Communicator, ErrorKind};
use rankwire_suite::{Gpu, expect};

pub fn gaps(world: &Communicator, gpu: &Gpu) {
    let (stream, rank, peer) = (gpu.device().new_stream().unwrap(), world.rank(), 1 - world.rank());
    let on = world.on(&stream);
    for rows in [2, 300] {
        let columns = |range| Layout::of::<u64>().subarray(&[rows, 4], &[0..rows, range]).unwrap();
        let column = |at| columns(at..at + 1);
        let cell = |rank: usize, row: usize, at: usize| (row * 100 + at * 10 + rank) as u64;
        let image = |cell: &dyn Fn(usize, usize) -> u64| {
            (0..rows * 4).map(|index| cell(index / 4, index % 4)).collect::<Vec<_>>()
        };
        let own = image(&|row, at| cell(rank, row, at));
        let fresh = || {
            let mut grid = gpu.device().alloc::<u64>(rows * 4).unwrap();
            grid.write(0, &own).unwrap();
            grid
        };

        let (from, mut to) = (fresh(), fresh());
        let (edge, mut ghost) =
            (LaidOut::new(&from, &column(1)), LaidOut::new(&mut to, &columns(2..4)));
        let both = on.group(|group| {
            group.send(&edge, peer, 0);
            group.recv(&mut ghost, peer, 0);
        });
        both.unwrap().wait().unwrap();
        let due = image(&|row, at| match row < rows / 2 && at >= 2 {
            true => cell(peer, 2 * row + at - 2, 1),
            false => cell(rank, row, at),
        });
        expect!(to.to_vec().unwrap() == due, "a short message into {rows} rows");

        let mut halo = world.persistent(fresh());
        halo.add_send(&column(1), peer, 0).unwrap().add_recv(&column(3), peer, 0).unwrap();
        halo.add_send(&column(2), peer, 1).unwrap().add_recv(&column(0), peer, 1).unwrap();
        on.step(&mut halo).unwrap().wait().unwrap();
        let due = image(&|row, at| cell([peer, rank, rank, peer][at], row, [2, 1, 2, 1][at]));
        expect!(halo.buffer().to_vec().unwrap() == due, "a halo of {rows} rows");
        let other = world.duplicate().unwrap();
        assert_eq!(
            other.on(&stream).step(&mut halo).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );

        let mut to = fresh();
        let sum = on.allreduce(&edge, &mut LaidOut::new(&mut to, &column(0)), Op::Sum).unwrap();
        let shared = on.broadcast(&mut LaidOut::new(&mut to, &column(3)), 1).unwrap();
        sum.wait().and(shared.wait()).unwrap();
        let due = image(&|row, at| match at {
            0 => cell(0, row, 1) + cell(1, row, 1),
            _ => cell(if at == 3 { 1 } else { rank }, row, at),
        });
        expect!(to.to_vec().unwrap() == due, "collectives on {rows} rows");

        let sent = on.send_owned(LaidOut::new(fresh(), &column(2)), peer, 2);
        let (host, _) =
            on.recv_owned(LaidOut::new(own.clone(), &column(0)), peer, 2).wait().unwrap();
        sent.wait().unwrap();
        let due = image(&|row, at| if at == 0 { cell(peer, row, 2) } else { cell(rank, row, at) });
        expect!(host.into_inner() == due, "owned buffers of {rows} rows");
    }
}
