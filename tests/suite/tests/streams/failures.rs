//! Whatever goes wrong, the stream goes on and the request says why.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwire::{Backend, Communicator, ErrorKind, MemoryKind, Source};
use rankwire_suite::{Gpu, expect};

use crate::work::{Stall, expect_all, fill, filled};
use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    a_short_message_leaves_the_rest_and_a_long_one_is_an_error,
    a_message_that_comes_before_its_stream_leaves_the_rest_to_earlier_work,
    a_cancelled_receive_leaves_its_buffer_and_releases_only_itself,
    a_bad_member_starts_nothing,
    groups_that_are_swapped_start_nothing,
    buffers_that_a_stream_cannot_order_are_refused,
    a_refused_copy_fails_both_ends,
];

fn a_short_message_leaves_the_rest_and_a_long_one_is_an_error(world: &Communicator, gpu: &Gpu) {
    if world.rank() == 0 {
        world.send(&[1_u8; 3], 1, 0).unwrap();
        return world.send(&[2_u8; 9], 1, 0).map(drop).unwrap();
    }
    let stream = gpu.device().new_stream().unwrap();
    let (mut buffer, on) = (filled(gpu, &stream, 5, 7), world.on(&stream));
    assert_eq!(on.recv(&mut buffer, Source::Any, 0).unwrap().wait().unwrap().1.bytes(), 3);
    assert_eq!(buffer.to_vec().unwrap(), [1, 1, 1, 7, 7]);
    let failed = on.recv(&mut buffer, 0, 0).unwrap().wait().unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::Truncated, "{failed}");
    expect_all(&buffer, 2, "the start of a long message");
}

fn a_message_that_comes_before_its_stream_leaves_the_rest_to_earlier_work(
    world: &Communicator,
    gpu: &Gpu,
) {
    if world.rank() == 0 {
        // These end only once the stalled stream's receives have taken them.
        [3, 5].into_iter().for_each(|len| _ = world.ssend(&[1_u8; 5][..len], 1, 1).unwrap());
        return world.send(&[0_u8; 0], 1, 2).map(drop).unwrap();
    }
    let stream = gpu.device().new_stream().unwrap();
    let [mut short, mut whole] = [(); 2].map(|()| filled(gpu, &stream, 5, 7));
    let stall = Stall::new(world, &stream);
    [&mut short, &mut whole].into_iter().for_each(|buffer| fill(&stream, buffer, 8));
    let call = world.on(&stream).group(|group| {
        group.recv(&mut short, 0, 1);
        group.recv(&mut whole, 0, 1);
    });
    world.recv(&mut [0_u8; 0], 0, 2).unwrap();
    stall.end(world);
    call.unwrap().wait().unwrap();
    assert_eq!(short.to_vec().unwrap(), [1, 1, 1, 8, 8]);
    expect_all(&whole, 1, "a whole message");
}

fn a_cancelled_receive_leaves_its_buffer_and_releases_only_itself(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    let (mut buffer, stall) = (filled(gpu, &stream, 100, 7), Stall::new(world, &stream));
    let mut call = world.on(&stream).recv(&mut buffer, 1 - world.rank(), 5).unwrap();
    assert!(call.try_cancel());
    expect!(!(0..100).any(|_| call.test()), "a cancelled call let the stream past an earlier one");
    stall.end(world);
    assert_eq!(call.wait().unwrap_err().error.kind(), ErrorKind::Cancelled);
    expect_all(&buffer, 7, "a cancelled receive");
}

fn a_bad_member_starts_nothing(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    let (mut ghost, edge) = (filled(gpu, &stream, 8, 0), filled(gpu, &stream, 8, 0));
    let on = world.on(&stream);
    let refused = on.group(|group| {
        group.recv(&mut ghost, 0, 6);
        group.send(&edge, 2, 6);
    });
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidRank);
    assert_eq!(on.send_owned(vec![1_u8], 2, 6).wait().unwrap_err().buffer, [1]);
    assert_eq!(on.broadcast(&mut ghost, 2).unwrap_err().kind(), ErrorKind::InvalidRank);
    on.group(|_| {}).unwrap().wait().unwrap();
    stream.synchronize().unwrap();
}

fn groups_that_are_swapped_start_nothing(world: &Communicator, gpu: &Gpu) {
    let [own, other] = [(); 2].map(|()| gpu.device().new_stream().unwrap());
    let (edge, twin) = (filled(gpu, &own, 8, 0), world.duplicate().unwrap());
    for inner in [world.on(&other), twin.on(&own)] {
        let (outer, mut second) = (world.on(&own), None);
        let first = outer.group(|first| {
            first.send(&edge, world.rank(), 9);
            second = Some(inner.group(|second| std::mem::swap(first, second)));
        });
        for call in [first, second.unwrap()] {
            let error = call.expect_err("a swapped group was queued");
            expect!(error.to_string().contains("swapped"), "{error}");
        }
    }
}

fn buffers_that_a_stream_cannot_order_are_refused(world: &Communicator, gpu: &Gpu) {
    let [own, other] = [(); 2].map(|()| gpu.device().new_stream().unwrap());
    let error = world.on(&other).send(&filled(gpu, &own, 8, 0), 0, 7).unwrap_err();
    expect!(error.to_string().contains("set_stream"), "{error}");
    if gpu.backend() == Backend::Cuda {
        let pinned = gpu.device().alloc_kind::<u8>(MemoryKind::CudaPinned, 8).unwrap();
        let error = world.on(&own).send(&pinned, 0, 7).unwrap_err();
        expect!(error.to_string().contains("send_owned"), "{error}");
    }
}

/// Only a test driver can be told to refuse.
fn a_refused_copy_fails_both_ends(world: &Communicator, gpu: &Gpu) {
    use ze_test_driver::Switch;
    let Some(driver) = rankwire_suite::test_driver(gpu.backend()) else { return };
    let stream = gpu.device().new_stream().unwrap();
    let mut buffer = filled(gpu, &stream, 64, 7);
    let (call, kind) = if world.rank() == 0 {
        driver.set(Switch::RefuseCopy, true);
        let call = world.on(&stream).send(&buffer, 1, 8);
        driver.set(Switch::RefuseCopy, false);
        (call, ErrorKind::Gpu)
    } else {
        (world.on(&stream).recv(&mut buffer, 0, 8), ErrorKind::PeerFailed)
    };
    assert_eq!(call.unwrap().wait().unwrap_err().error.kind(), kind);
    expect_all(&buffer, 7, "after a refused copy");
}

/// Rank 1 finalizes or panics, while the streams of both ranks wait for messages.
pub fn leaving_releases_streams(backend: Backend) {
    let gpu = Gpu::open(backend, 0);
    for panics in [false, true] {
        let streams = [(); 2].map(|()| gpu.device().new_stream().unwrap());
        let job = || {
            rankwire::local(2, |world| {
                let (rank, stream) = (world.rank(), &streams[world.rank()]);
                let mut buffer = filled(&gpu, stream, 64, 7);
                world.barrier().unwrap();
                let call = world.on(stream).recv(&mut buffer, 1 - rank, 0).unwrap();
                if rank == 1 {
                    drop(call);
                    assert!(!panics, "this panic is part of the test");
                } else {
                    expect!(call.wait().is_err(), "a message that was never sent arrived");
                }
            })
            .map(drop)
        };
        assert_eq!(catch_unwind(AssertUnwindSafe(job)).is_err(), panics);
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
    }
}
