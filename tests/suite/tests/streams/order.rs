//! Stream calls follow earlier work and precede later work, however many there are.

use rankwire::collective::Op;
use rankwire::{Communicator, GpuBuffer, wait_all, wait_any};
use rankwire_suite::{Gpu, expect, pattern};

use crate::work::{Stall, expect_all, fill, filled};
use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    a_send_waits_for_earlier_work_and_later_work_for_a_receive,
    stream_calls_match_ordinary_ones_in_posting_order,
    groups_exchange_beyond_the_bound_on_relays,
    a_halo_loop_needs_no_host_synchronisation,
    many_streams_are_received_in_reverse,
    completion_means_that_the_copy_has_ended,
    a_borrowed_buffer_may_be_dropped_at_once,
    collectives_run_in_stream_order,
];

fn a_send_waits_for_earlier_work_and_later_work_for_a_receive(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    for len in [1, 4096, 100_000] {
        let (mut buffer, on) = (filled(gpu, &stream, len, 1), world.on(&stream));
        if world.rank() == 0 {
            let stall = Stall::new(world, &stream);
            fill(&stream, &mut buffer, 2);
            let mut sent = on.send(&buffer, 1, 0).unwrap();
            fill(&stream, &mut buffer, 3);
            world.barrier().unwrap();
            expect!(!sent.test(), "a send ended before its stream reached it");
            stall.end(world);
            sent.wait().unwrap();
            let (echo, _) = on.recv_owned(vec![0_u8; len], 1, 1).wait().unwrap();
            expect!(echo == vec![2; len], "{len} bytes came back as {}", echo[0]);
        } else {
            let calls = [on.recv(&mut buffer, 0, 0).unwrap(), on.send(&buffer, 0, 1).unwrap()];
            world.barrier().unwrap();
            for call in calls {
                assert_eq!(call.wait().unwrap().1.bytes(), len);
            }
        }
    }
}

fn stream_calls_match_ordinary_ones_in_posting_order(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    for len in [8, 300_000] {
        let (mut first, mut second) =
            (filled(gpu, &stream, len, 1), gpu.device().alloc(len).unwrap());
        if world.rank() == 0 {
            let stall = Stall::new(world, &stream);
            let early = world.on(&stream).send(&first, 1, 0).unwrap();
            let late = world.isend(vec![2_u8; len], 1, 0);
            stall.end(world);
            early.wait().unwrap();
            late.wait().unwrap();
            world.send(&first, 1, 1).unwrap();
        } else {
            world.recv(&mut second, 0, 0).unwrap();
            expect_all(&second, 1, "the stream's send, made first");
            world.on(&stream).recv(&mut first, 0, 0).unwrap().wait().unwrap();
            expect_all(&first, 2, "the host's send, made second");
            let (first, _) = world.on(&stream).recv_owned(first, 0, 1).wait().unwrap();
            expect_all(&first, 1, "an ordinary send of GPU memory");
        }
    }
}

fn groups_exchange_beyond_the_bound_on_relays(world: &Communicator, gpu: &Gpu) {
    const LEN: usize = 16 << 20;
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let mut mine = filled(gpu, &stream, LEN, world.rank() as u8 + 1);
    let mut theirs = filled(gpu, &stream, LEN, 0);
    let (on, stall) = (world.on(&stream), Stall::new(world, &stream));
    let mut calls = Vec::new();
    for _ in 0..7 {
        calls.push(on.group(|group| {
            group.send(&mine, peer, 0);
            group.recv(&mut theirs, peer, 0);
        }));
        std::mem::swap(&mut mine, &mut theirs);
    }
    stall.end(world);
    calls.into_iter().for_each(|call| _ = call.unwrap().wait().unwrap());
    expect_all(&mine, peer as u8 + 1, "after an odd number of swaps");
    expect_all(&theirs, world.rank() as u8 + 1, "after an even number of swaps");
}

fn a_halo_loop_needs_no_host_synchronisation(world: &Communicator, gpu: &Gpu) {
    const STEPS: usize = 200;
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let (mut edge, mut log) = (filled(gpu, &stream, 64, 0), filled(gpu, &stream, 64 * STEPS, 0));
    let on = world.on(&stream);
    for (step, mut ghost) in log.slice_mut(..).unwrap().chunks(64).enumerate() {
        fill(&stream, &mut edge, (step + world.rank()) as u8);
        drop(on.group(|group| {
            group.recv(&mut ghost, peer, 0);
            group.send(&edge, peer, 0);
        }));
    }
    let wanted: Vec<_> = (0..64 * STEPS).map(|at| (at / 64 + peer) as u8).collect();
    expect!(log.to_vec().unwrap() == wanted, "the ghosts of {STEPS} steps are wrong");
}

fn many_streams_are_received_in_reverse(world: &Communicator, gpu: &Gpu) {
    const LEN: usize = 200_000;
    let peer = 1 - world.rank();
    let streams: Vec<_> = (0..24).map(|_| gpu.device().new_stream().unwrap()).collect();
    let buffer = |(tag, stream)| filled(gpu, stream, LEN, tag + world.rank() as u8);
    let mut buffers: Vec<_> = (0..).zip(&streams).map(buffer).collect();
    let send = |tag: usize| world.on(&streams[tag]).send(&buffers[tag], peer, tag as u32).unwrap();
    let mut calls: Vec<_> = (0..streams.len()).map(send).collect();
    for (tag, buffer) in buffers.iter_mut().enumerate().rev() {
        calls.push(world.on(&streams[tag]).recv(buffer, peer, tag as u32).unwrap());
    }
    wait_all(&mut calls);
    calls.into_iter().for_each(|call| _ = call.wait().unwrap());
    for (tag, buffer) in buffers.iter().enumerate() {
        expect_all(buffer, (tag + peer) as u8, "one of many streams");
    }
}

fn completion_means_that_the_copy_has_ended(world: &Communicator, gpu: &Gpu) {
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let lens = (0..64).map(|tag| if tag == 63 { 64 << 20 } else { (1 << (tag % 19)) + tag / 19 });
    let seed = |rank: usize, tag: usize| (rank * 64 + tag) as u64;
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for (tag, len) in lens.enumerate() {
        let mut buffer: GpuBuffer<u8> = gpu.device().alloc(len).unwrap();
        buffer.write(0, &pattern(seed(world.rank(), tag), len)).unwrap();
        sends.push(buffer);
        receives.push(gpu.device().alloc::<u8>(len).unwrap());
    }
    // Owned buffers do not get the stream, so nothing but the call's end orders their next use.
    let on = world.on(&stream);
    let mut calls = Vec::new();
    for (tag, (send, receive)) in (0..).zip(sends.into_iter().zip(receives)) {
        let mut pair = [(true, send), (false, receive)];
        pair.rotate_left(world.rank());
        calls.extend(pair.map(|(sends, buffer)| match sends {
            true => (true, on.send_owned(buffer, peer, tag)),
            false => (false, on.recv_owned(buffer, peer, tag)),
        }));
    }
    let (mut kinds, mut calls): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
    while let Some(ended) = wait_any(&mut calls) {
        let (mut buffer, status) = calls.remove(ended).wait().unwrap();
        let (tag, len) = (status.tag() as usize, buffer.len());
        if kinds.remove(ended) {
            buffer.write(0, &vec![0; len]).unwrap();
        } else {
            expect!(
                buffer.to_vec().unwrap() == pattern(seed(peer, tag), len),
                "{len} bytes differ"
            );
        }
    }
}

fn a_borrowed_buffer_may_be_dropped_at_once(world: &Communicator, gpu: &Gpu) {
    let (stream, peer) = (gpu.device().new_stream().unwrap(), 1 - world.rank());
    let (buffer, bystander) = (filled(gpu, &stream, 5000, 7), gpu.device().alloc::<u8>(1).unwrap());
    let stall = Stall::new(world, &stream);
    drop(world.on(&stream).send(&buffer, peer, 0).unwrap());
    drop((buffer, bystander));
    stall.end(world);
    let mut heard = vec![0_u8; 5000];
    world.recv(&mut heard, peer, 0).unwrap();
    expect!(heard == [7; 5000], "a dropped buffer arrived as {}", heard[0]);
}

fn collectives_run_in_stream_order(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    for len in [0, 16, 300_000] {
        let (mut input, mut sum) = (filled(gpu, &stream, len, 9), filled(gpu, &stream, len, 0));
        let (on, stall) = (world.on(&stream), Stall::new(world, &stream));
        if len > 0 {
            fill(&stream, &mut input, 1 + world.rank() as u8);
        }
        let calls = [on.allreduce(&input, &mut sum, Op::Sum), on.broadcast(&mut input, 1)];
        stall.end(world);
        calls.into_iter().for_each(|call| _ = call.unwrap().wait().unwrap());
        expect_all(&sum, 3, "allreduce");
        expect_all(&input, 2, "broadcast");
    }
}
