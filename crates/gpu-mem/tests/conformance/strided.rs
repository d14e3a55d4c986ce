//! Trials of `Copies::copy_strided`.

use gpu_mem::{Copies, Device, Strided};
use rankwire_core::Token;

use crate::rig::{Buffer, Place, device_kind, finish, pattern, places};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    strided_shapes_reach_every_kind_and_spare_the_gaps,
    random_shapes_arrive_at_every_alignment,
    shapes_longer_than_any_buffer_of_ours_arrive,
    an_indexed_layout_takes_a_handful_of_calls,
    a_column_moves_within_its_own_grid,
];

/// Offset, block, stride and count.
pub type Shape = (usize, usize, usize, usize);

fn line(offset: usize, len: usize) -> Shape {
    (offset, len, len, 1)
}

fn end((offset, block, stride, count): Shape) -> usize {
    offset + (count - 1) * stride + block
}

fn offsets((offset, block, stride, count): Shape) -> impl Iterator<Item = usize> {
    (0..count).flat_map(move |index| (0..block).map(move |at| offset + index * stride + at))
}

pub fn lend(buffer: &Buffer, (offset, block, stride, count): Shape) -> Strided {
    Strided { span: buffer.span.part(offset, buffer.span.len() - offset), block, stride, count }
}

/// Copies shapes together, checks every byte, and returns the driver calls that it took.
#[track_caller]
pub fn check(
    copies: &mut Copies,
    to: &Buffer,
    from: &Buffer,
    pairs: &[(Shape, Shape)],
    what: &str,
) -> u64 {
    let extent = pairs.iter().map(|&(to, from)| end(to).max(end(from))).max().unwrap() + 32;
    let before = copies.counts();
    let (source, mut expected) = (pattern(before.copies, extent), vec![0xEE; extent]);
    from.write(&source);
    to.write(&expected);
    for (&(target, origin), number) in pairs.iter().zip(0..) {
        copies.copy_strided(lend(to, target), lend(from, origin), Token(number));
        offsets(target).zip(offsets(origin)).for_each(|(at, start)| expected[at] = source[start]);
    }
    let what = format!("{what}, {} shapes from {:?} on", pairs.len(), pairs[0]);
    finish(copies, pairs.len(), &what);
    to.assert_holds(&expected, &what);
    copies.counts().driver_calls - before.driver_calls
}

fn strided_shapes_reach_every_kind_and_spare_the_gaps(device: &Device) {
    let pairs = [
        (line(0, 24), (3, 8, 100, 3)),
        ((1, 1, 2, 999), line(2, 999)),
        ((0, 8, 16, 5000), line(0, 40_000)),
        (line(0, 40_000), (8, 8, 24, 5000)),
        ((16, 64, 128, 300), (0, 64, 80, 300)),
        ((0, 20_001, 20_100, 3), (5, 20_001, 30_000, 3)),
        ((0, 12, 20, 2000), (4, 8, 9, 3000)),
        ((0, 8, 16, 1024), (0, 4096, 5000, 2)),
        ((7, 101, 102, 103), (0, 103, 200, 101)),
    ];
    let mut copies = Copies::new();
    copies.prepare(device).unwrap();
    let mut buffers = || -> Vec<_> {
        let buffer = |place| (place, Buffer::new(device, place, 1 << 17, &mut copies));
        places(device).into_iter().map(buffer).collect()
    };
    let (targets, sources) = (buffers(), buffers());
    for (to_place, to) in &targets {
        for (from_place, from) in &sources {
            let what = format!("{from_place:?} to {to_place:?}");
            for pair in pairs {
                let calls = check(&mut copies, to, from, &[pair], &what);
                assert!(calls <= 4, "{what}: {calls} driver calls for {pair:?}");
            }
        }
    }
}

fn random_shapes_arrive_at_every_alignment(device: &Device) {
    let (mut copies, mut random) = (Copies::new(), fastrand::Rng::with_seed(3));
    copies.prepare(device).unwrap();
    let (to, from) = (Buffer::on(device, 4 << 20), Buffer::on(device, 4 << 20));
    for round in 0..200 {
        let (unit, periods) = (1 << (round % 5), random.usize(1..40));
        let blocks = [random.usize(1..40), random.usize(1..40)];
        let [target, origin] = blocks.map(|block| {
            let (offset, gap) = (random.usize(..9), random.usize(..4));
            let count = blocks[0] * blocks[1] / block * periods;
            (offset * unit, block * unit, (block + gap) * unit, count)
        });
        check(&mut copies, &to, &from, &[(target, origin)], &format!("round {round}"));
    }
}

fn shapes_longer_than_any_buffer_of_ours_arrive(device: &Device) {
    let (mut copies, gpu) = (Copies::new(), Buffer::on(device, 6 << 20));
    let heap = Buffer::heap(vec![0; 6 << 20]);
    let pair = ((1, 1000, 1001, 5005), (0, 1001, 1100, 5000));
    check(&mut copies, &gpu, &heap, &[pair], "upload");
    check(&mut copies, &heap, &gpu, &[pair], "download");
}

fn an_indexed_layout_takes_a_handful_of_calls(device: &Device) {
    let (mut copies, mut random) = (Copies::new(), fastrand::Rng::with_seed(4));
    copies.prepare(device).unwrap();
    let (mut packed, mut spread) = (0, 0);
    let block = |index| {
        let len = if index % 30_000 == 7 { 100_000 } else { random.usize(1..40) };
        (packed, spread) = (packed + len, spread + len + random.usize(1..9));
        (line(packed - len, len), line(spread - len, len))
    };
    let pack: Vec<_> = (0..100_000).map(block).collect();
    let unpack: Vec<_> = pack.iter().map(|&(to, from)| (from, to)).collect();
    let grid = Buffer::on(device, 4 << 20);
    for place in [Place::Gpu(device_kind(device)), Place::Staging] {
        let other = Buffer::new(device, place, 4 << 20, &mut copies);
        for (to, from, pairs) in [(&other, &grid, &pack), (&grid, &other, &unpack)] {
            let calls = check(&mut copies, to, from, pairs, &format!("{place:?}"));
            assert!(calls <= 8, "{calls} driver calls with {place:?}");
        }
    }
}

fn a_column_moves_within_its_own_grid(device: &Device) {
    for place in [Place::Heap, Place::Gpu(device_kind(device))] {
        let (mut copies, mut expected) = (Copies::new(), pattern(1, 8000));
        let grid = Buffer::new(device, place, 8000, &mut copies);
        grid.write(&expected);
        copies.copy_strided(lend(&grid, (0, 8, 80, 100)), lend(&grid, (8, 8, 80, 100)), Token(0));
        finish(&mut copies, 1, "a column");
        expected.chunks_mut(80).for_each(|row| row.copy_within(8..16, 0));
        grid.assert_holds(&expected, &format!("{place:?}"));
    }
}
