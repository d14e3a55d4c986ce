//! Trials of `Copies`.

use std::thread;

use gpu_attr::Attributes;
use gpu_mem::{Copies, Device};
use rankwire_core::{Copier, Span, Token};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::rig::{Buffer, Place, assert_same, device_kind, pattern, places, run};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    every_kind_reaches_every_kind_at_odd_sizes_and_offsets,
    batches_of_any_size_land_where_they_should,
    even_and_shuffled_windows_land_where_they_should,
    device_copies_work_at_every_alignment,
    copies_longer_than_any_buffer_of_ours_arrive,
    neighbouring_staging_ranges_are_copied_apart,
    a_shared_mapping_is_copied_directly_while_pinned,
    a_copier_moves_between_threads_that_never_used_the_gpu,
    dropping_a_copier_waits_for_its_copies,
];

/// A copy: offset in the target, offset in the source, and length.
type Move = (usize, usize, usize);

/// Makes copies together, and checks that they changed the bytes they should and no others.
#[track_caller]
pub fn check(copies: &mut Copies, to: &Buffer, from: &Buffer, moves: &[Move], what: &str) {
    let end = moves.iter().map(|&(to, from, len)| to.max(from) + len).max().unwrap();
    let extent = (end + 32).min(to.span.len()).min(from.span.len());
    let seed = copies.counts().copies;
    let (source, mut expected) = (pattern(seed, extent), vec![0xEE; extent]);
    from.write(&source);
    to.write(&expected);
    let part = |&(at, start, len): &Move| (to.span.part(at, len), from.span.part(start, len));
    run(copies, &moves.iter().map(part).collect::<Vec<_>>());
    for &(at, start, len) in moves {
        expected[at..at + len].copy_from_slice(&source[start..start + len]);
    }
    to.assert_holds(&expected, &format!("{what}, {} copies from {:?} on", moves.len(), moves[0]));
}

fn check_every_pair(to_device: &Device, from_device: &Device, lens: &[usize]) {
    let (mut copies, room) = (Copies::new(), lens.iter().max().unwrap() + 64);
    let mut buffers = |device| -> Vec<_> {
        let buffer = |place| (place, Buffer::new(device, place, room, &mut copies));
        places(device).into_iter().map(buffer).collect()
    };
    let (targets, sources) = (buffers(to_device), buffers(from_device));
    for (to_place, to) in &targets {
        for (from_place, from) in &sources {
            let what = format!("{from_place:?} to {to_place:?}");
            for (index, &len) in lens.iter().enumerate() {
                check(&mut copies, to, from, &[(index % 4, index % 3, len)], &what);
            }
            let scattered: Vec<_> = (0..20).map(|at| (at * 100 + 1, at * 90, at * 4 + 1)).collect();
            check(&mut copies, to, from, &scattered, &what);
        }
    }
}

fn every_kind_reaches_every_kind_at_odd_sizes_and_offsets(device: &Device) {
    let lens = [8, 1, 2, 3, 255, 4097, 65_535, 65_536, 131_073, (1 << 20) + 1];
    check_every_pair(device, device, &lens);
}

pub fn between(first: &Device, second: &Device) {
    check_every_pair(first, second, &[1, 4097, 600_001]);
    check_every_pair(second, first, &[1, 4097, 600_001]);
}

/// Copies that lie now side by side and now apart, a few of them long.
fn random_moves(count: usize) -> Vec<Move> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let (mut to, mut from) = (0, 0);
    let next = |_| {
        let len =
            if random.u8(..100) == 0 { random.usize(1..300_000) } else { random.usize(1..600) };
        if random.bool() {
            (to, from) = (to + random.usize(..20), from + random.usize(..20));
        }
        (to, from) = (to + len, from + len);
        (to - len, from - len, len)
    };
    (0..count).map(next).collect()
}

fn batches_of_any_size_land_where_they_should(device: &Device) {
    let gpu = Place::Gpu(device_kind(device));
    let routes = [
        (gpu, gpu),
        (gpu, Place::Staging),
        (Place::Staging, gpu),
        (gpu, Place::Heap),
        (Place::Heap, gpu),
    ];
    for prepared in [false, true] {
        let mut copies = Copies::new();
        if prepared {
            copies.prepare(device).unwrap();
        }
        for (to, from) in routes {
            let what = format!("{from:?} to {to:?}, prepared: {prepared}");
            let [to, from] =
                [to, from].map(|place| Buffer::new(device, place, 12 << 20, &mut copies));
            for count in [2, 3, 8, 9, 17, 64, 129, 300, 3000] {
                check(&mut copies, &to, &from, &random_moves(count), &what);
            }
        }
    }
}

fn even_and_shuffled_windows_land_where_they_should(device: &Device) {
    let mut copies = Copies::new();
    copies.prepare(device).unwrap();
    let staging = Buffer::new(device, Place::Staging, 1 << 20, &mut copies);
    for kind in crate::rig::kinds(device) {
        let [first, second] =
            [(); 2].map(|()| Buffer::new(device, Place::Gpu(kind), 1 << 20, &mut copies));
        for (to, from) in [(&first, &staging), (&staging, &first), (&second, &first)] {
            for (len, gap) in [(1, 0), (8, 0), (8, 3), (4096, 0), (4097, 255)] {
                // The source is a ring of slots, which wraps within the window.
                let slot = |at| (at + 62) % 64 * (len + 64);
                let mut moves: Vec<_> =
                    (0..64).map(|at| (at * (len + gap), slot(at), len)).collect();
                check(&mut copies, to, from, &moves, &kind.to_string());
                fastrand::Rng::with_seed(len as u64).shuffle(&mut moves);
                check(&mut copies, to, from, &moves, &kind.to_string());
            }
        }
    }
}

fn device_copies_work_at_every_alignment(device: &Device) {
    let mut copies = Copies::new();
    copies.prepare(device).unwrap();
    for kind in crate::rig::kinds(device) {
        let [to, from] =
            [(); 2].map(|()| Buffer::new(device, Place::Gpu(kind), 2 << 20, &mut copies));
        for len in [1_usize, 15, 17, 16_383, 16_384, 16_385, 50_001] {
            let stride = (len + 32).next_multiple_of(16);
            for skew in [0, 1, 4, 8] {
                let moves: Vec<_> =
                    (0..16).map(|at| (at * stride + at, at * stride + at + skew, len)).collect();
                check(&mut copies, &to, &from, &moves, &kind.to_string());
            }
        }
    }
}

fn copies_longer_than_any_buffer_of_ours_arrive(device: &Device) {
    const LEN: usize = (33 << 20) + 1;
    let (mut copies, gpu) = (Copies::new(), Place::Gpu(device_kind(device)));
    copies.prepare(device).unwrap();
    let [heap, first, second] =
        [Place::Heap, gpu, gpu].map(|place| Buffer::new(device, place, LEN + 8, &mut copies));
    check(&mut copies, &first, &heap, &[(1, 0, LEN)], "upload");
    check(&mut copies, &second, &first, &[(0, 0, LEN)], "device copy");
    check(&mut copies, &heap, &second, &[(0, 3, LEN)], "download");
}

/// Runs `body` on fresh pages of a file that other processes could map.
fn with_shared_mapping(len: usize, body: impl FnOnce(Span<Attributes>)) {
    let file = memfd_create("shared", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, len as u64).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and is unmapped only after its use.
    unsafe {
        let start = mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0).unwrap();
        body(Span::new(start.expose_provenance(), len, false, Attributes::HOST));
        munmap(start, len).unwrap();
    }
}

fn neighbouring_staging_ranges_are_copied_apart(device: &Device) {
    let page = rustix::param::page_size();
    with_shared_mapping(2 * page, |shared| {
        let (mut copies, gpu) = (Copies::new(), Buffer::on(device, 2 * page));
        let halves = [0, page].map(|at| (gpu.span.part(at, page), shared.part(at, page)));
        for (_, half) in halves {
            // SAFETY: `copies` drops before the mapping goes.
            unsafe { copies.pin(half.address(), page) }.unwrap();
        }
        shared.write(&pattern(1, 2 * page));
        run(&mut copies, &halves);
        gpu.assert_holds(&pattern(1, 2 * page), "two halves");
        shared.write(&pattern(2, 2 * page));
        run(&mut copies, &[(gpu.span, shared)]);
        gpu.assert_holds(&pattern(2, 2 * page), "one copy across both");
    });
}

fn a_shared_mapping_is_copied_directly_while_pinned(device: &Device) {
    const LEN: usize = 1 << 20;
    let (mut copies, gpu) = (Copies::new(), Buffer::on(device, LEN));
    // The second mapping is likely to get the first one's address, and must not get its pages.
    for seed in 0..2 {
        with_shared_mapping(LEN, |shared| {
            gpu.write(&pattern(seed, LEN));
            // SAFETY: the range is unpinned after its copy has ended, and before it is unmapped.
            unsafe {
                copies.pin(shared.address(), LEN).unwrap();
                run(&mut copies, &[(shared, gpu.span)]);
                copies.unpin(shared.address());
            }
            assert_same(shared.bytes(), &pattern(seed, LEN), "shared mapping");
        });
    }
    assert_eq!(copies.counts().relayed, 0);
}

fn a_copier_moves_between_threads_that_never_used_the_gpu(device: &Device) {
    let worker = |seed: u64| {
        let (mut copies, gpu) = (Copies::new(), Buffer::on(device, 5000));
        // SAFETY: the copier outlives the span's use.
        let staging = unsafe { copies.staging(5000) }.unwrap();
        for round in 0..10 {
            let bytes = pattern(seed * 10 + round, 5000);
            staging.write(&bytes);
            copies = thread::spawn(move || {
                run(&mut copies, &[(gpu.span, staging)]);
                copies
            })
            .join()
            .unwrap();
            gpu.assert_holds(&bytes, "upload from a new thread");
        }
    };
    thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || worker(seed));
        }
    });
}

fn dropping_a_copier_waits_for_its_copies(device: &Device) {
    const LEN: usize = 8 << 20;
    let (to, from, mut copies) = (Buffer::on(device, LEN), Buffer::on(device, LEN), Copies::new());
    from.write(&pattern(1, LEN));
    copies.copy(to.span, from.span, Token(0));
    copies.flush();
    drop(copies);
    to.assert_holds(&pattern(1, LEN), "after the drop");
}
