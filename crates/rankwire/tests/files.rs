//! Tests the files of the Rust API on ranks that are threads.

use std::io::ErrorKind as Io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use rankwire::file::File;
use rankwire::layout::{LaidOut, Layout};
use rankwire::{Communicator, ErrorKind};

/// A little more than one domain of `u32`s.
const SHAPE: [usize; 3] = [18, 60, 1000];

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()))
}

/// This rank's block if one axis is divided, and the index of each of its elements.
fn block(world: &Communicator, axis: usize) -> (Layout, Vec<u32>) {
    let mut ranges: [Range<usize>; 3] = SHAPE.map(|len| 0..len);
    let edge = |rank| SHAPE[axis] * rank / world.size();
    ranges[axis] = edge(world.rank())..edge(world.rank() + 1);
    let mut indices = Vec::new();
    for row in ranges[0].clone().flat_map(|z| ranges[1].clone().map(move |y| z * SHAPE[1] + y)) {
        indices.extend(ranges[2].clone().map(|x| (row * SHAPE[2] + x) as u32));
    }
    (Layout::of::<u32>().subarray(&SHAPE, &ranges).unwrap(), indices)
}

#[test]
fn an_array_is_read_back_on_another_number_of_ranks() {
    let path = scratch("array");
    std::fs::write(&path, vec![1; 5 << 20]).unwrap();
    let write = |world: Communicator| {
        let (file, (place, own)) = (File::create(&world, &path).unwrap(), block(&world, 2));
        if world.rank() == 0 {
            file.write_at(0, "head").unwrap();
        }
        file.write_all(4, &place, &own).unwrap();
        file.sync().and_then(|()| file.close()).unwrap();
    };
    rankwire::local(3, write).unwrap();
    let expected = (0..SHAPE.iter().product::<usize>() as u32).collect::<Vec<_>>();
    assert!(std::fs::read(&path).unwrap() == [b"head", bytemuck::cast_slice(&expected)].concat());

    for (ranks, axis) in [(2, 1), (5, 2), (2, 0)] {
        let read = |world: Communicator| {
            let (file, (place, own)) = (File::open(&world, &path).unwrap(), block(&world, axis));
            let mut padded = vec![0_u32; own.len() + 2];
            let inner = Layout::of::<u32>().repeat(own.len()).unwrap().shifted(4).unwrap();
            file.read_all(4, &place, &mut LaidOut::new(&mut padded, &inner)).unwrap();
            assert!(padded == [&[0], &own[..], &[0]].concat());
        };
        rankwire::local(ranks, read).unwrap();
    }
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_collective_call_that_fails_on_one_rank_fails_on_all() {
    let path = scratch("errors");
    let fail = |world: Communicator| {
        let (rank, four) = (world.rank(), Layout::of::<[u8; 4]>());
        assert_eq!(File::open(&world, &path).unwrap_err().io_kind(), Some(Io::NotFound));
        let full = File::open_for_update(&world, "/dev/full").unwrap();
        let error = full.write_all(4 * rank as u64, &four, &[0_u8; 4]).unwrap_err();
        assert_eq!((error.kind(), error.io_kind()), (ErrorKind::File, Some(Io::StorageFull)));

        let file = File::create(&world, &path).unwrap();
        let error = file.write_all(0, &four, &vec![0_u8; 4 + rank]).unwrap_err();
        assert!(error.to_string().contains("has 5 bytes, and its place 4"), "{error}");
        assert_eq!(file.size().unwrap(), 0);
        world.barrier().unwrap();
        file.write_all(4 * rank as u64, &four, &[7_u8; 4]).unwrap();
        let error = file.read_all(5 * rank as u64, &four, &mut [0_u8; 4]).unwrap_err();
        assert_eq!(error.io_kind(), Some(Io::UnexpectedEof));
        assert!(file.write_at(u64::MAX, &[0_u8]).is_err());
    };
    rankwire::local(2, fail).unwrap();
    std::fs::remove_file(path).unwrap();
}
