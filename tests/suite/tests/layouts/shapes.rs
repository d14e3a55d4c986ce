//! Each shape against each, compared with a plain list of the bytes that it picks.

use rankwire::layout::{LaidOut, Layout, split};
use rankwire::{Communicator, ErrorKind};
use rankwire_suite::{Gpu, Kind, expect, pattern};

/// Layouts of `len` bytes, a multiple of 192, with the offsets that they pick.
fn shapes(len: usize) -> Vec<(&'static str, Layout, Vec<usize>)> {
    let (byte, rows) = (Layout::of::<u8>(), len / 64);
    let blocks = |starts: &mut dyn Iterator<Item = usize>, block: usize| -> Vec<usize> {
        starts.flat_map(|start| start..start + block).collect()
    };
    let scrambled = |row: usize| (rows - 1 - row) * 100 + row * 7 % 30;
    let record = [(16, Layout::of::<[u8; 4]>()), (0, Layout::of::<u64>())];
    let records = (0..len / 12).flat_map(|it| (16..20).chain(0..8).map(move |at| it * 24 + at));
    vec![
        ("contiguous", byte.repeat(len).unwrap(), (0..len).collect()),
        (
            "strided",
            byte.strided(rows, 64, 128).unwrap(),
            blocks(&mut (0..rows).map(|row| row * 128), 64),
        ),
        (
            "subarray",
            byte.subarray(&[4, rows, 80], &[1..3, 0..rows, 8..40]).unwrap(),
            blocks(&mut (rows..3 * rows).map(|row| row * 80 + 8), 32),
        ),
        (
            "indexed",
            byte.indexed((0..rows).map(|row| scrambled(row)..scrambled(row) + 64)).unwrap(),
            blocks(&mut (0..rows).map(scrambled), 64),
        ),
        (
            "struct",
            Layout::structure(24, record).unwrap().repeat(len / 12).unwrap(),
            records.collect(),
        ),
    ]
}

pub fn matrix(world: &Communicator, gpu: &Gpu) {
    let device = gpu.device_kind();
    let other = *gpu.kinds().iter().rfind(|kind| kind.is_device() && **kind != device).unwrap();
    let pairs = [(Kind::Host, Kind::Host), (device, device), (Kind::Host, device), (device, other)];
    for len in [192 * 3, 192 * 700] {
        let (shapes, room) = (shapes(len), 4 * len);
        let (sent, blank) = (pattern(1, room), pattern(2, room));
        for (from, to) in pairs {
            let buffer = gpu.buffer(if world.rank() == 0 { from } else { to }, room);
            buffer.write(0, &sent);
            for (sender, receiver) in shapes.iter().flat_map(|a| shapes.iter().map(move |b| (a, b)))
            {
                if world.rank() == 0 {
                    world.send(&LaidOut::new(buffer.part(..), &sender.1), 1, 0).unwrap();
                    continue;
                }
                buffer.write(0, &blank);
                let request = world.irecv(LaidOut::new(buffer.part(..), &receiver.1), 0, 0);
                assert_eq!(request.wait().unwrap().1.bytes(), len);
                let mut due = blank.clone();
                receiver.2.iter().zip(&sender.2).for_each(|(&to, &from)| due[to] = sent[from]);
                let (a, b) = (sender.0, receiver.0);
                expect!(buffer.read::<u8>(..) == due, "{len} bytes, {a} {from} to {b} {to}");
            }
        }
    }
}

pub fn handful(world: &Communicator, gpu: &Gpu) {
    const BLOCKS: usize = 100_000;
    let layout = Layout::of::<u64>().strided(BLOCKS, 1, 2).unwrap();
    let mut buffer = gpu.device().alloc::<u64>(2 * BLOCKS).unwrap();
    let numbers: Vec<u64> = (0..2 * BLOCKS as u64).collect();
    buffer.write(0, &numbers[..(1 - world.rank()) * numbers.len()]).unwrap();
    let before = ze_test_driver::counters().copy_calls;
    match world.rank() {
        0 => world.send(&LaidOut::new(&buffer, &layout), 1, 0),
        _ => world.recv(&mut LaidOut::new(&mut buffer, &layout), 0, 0),
    }
    .unwrap();
    let copies = ze_test_driver::counters().copy_calls - before;
    assert!((1..=8).contains(&copies), "{copies} copies");
    let is_kept = |number: u64| world.rank() == 0 || number.is_multiple_of(2);
    let due: Vec<_> = numbers.into_iter().map(|it| if is_kept(it) { it } else { 0 }).collect();
    assert!(buffer.to_vec().unwrap() == due);
}

pub fn refusals(world: &Communicator) {
    let (cell, mut grid) = (Layout::of::<u32>(), [0_u32; 12]);
    let invalid = |error: rankwire::Error, words: &str| {
        expect!(error.kind() == ErrorKind::InvalidArgument, "{error}");
        expect!(error.to_string().contains(words), "{error}");
    };
    for outside in [cell.strided(4, 1, 4).unwrap(), cell.shifted(-1).unwrap()] {
        invalid(world.send(&LaidOut::new(&grid, &outside), 0, 0).unwrap_err(), "a buffer of 48");
    }
    assert_eq!(world.try_probe(0, 0).unwrap(), None);
    let twice = cell.indexed([0..2, 1..3]).unwrap();
    invalid(world.recv(&mut LaidOut::new(&mut grid, &twice), 0, 0).unwrap_err(), "twice");
    invalid(cell.subarray(&[3, 4], &[0..3, 2..5]).unwrap_err(), "leave axis 1");
    invalid(cell.strided(usize::MAX, 1, 2).unwrap_err(), "longer than any memory");

    let row = cell.subarray(&[3, 4], &[0..1, 0..4]).unwrap();
    let column = cell.subarray(&[3, 4], &[0..3, 0..1]).unwrap();
    let (rows, columns) = ([row], [column]);
    invalid(split(&mut grid, &rows, &columns).unwrap_err(), "shares bytes");
    let mut halo = world.persistent(&mut grid);
    halo.add_recv(&rows[0], 0, 0).unwrap();
    invalid(halo.add_send(&columns[0], 0, 0).unwrap_err(), "shares bytes");
    invalid(halo.add_recv(&columns[0], 0, 0).unwrap_err(), "shares bytes");

    let nested = LaidOut::new(LaidOut::new(&grid, &columns[0]), &cell);
    let error = world.send(&nested, 0, 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}
