//! Exchanges and collectives that are matched once, and repeated by a stream or a graph.

use std::time::Duration;

use cudarc::driver::PushKernelArg;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use rankwire::collective::{InPlace, Op};
use rankwire::layout::Layout;
use rankwire::pool::{Options, Pool};
use rankwire::stream::Connected;
use rankwire::{Backend, Communicator, ErrorKind, GpuBuffer, Stream};
use rankwire_suite::{Gpu, expect};

use crate::cuda::{LEN, add, load};
use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    columns_go_round_a_ring_from_plain_and_pool_memory,
    collectives_give_the_bits_of_the_ordinary_calls,
    a_message_that_does_not_fit_fails_both_ends,
    the_end_of_one_connection_holds_up_no_step_of_another,
];
pub const IN_GRAPHS: &[Check] =
    named![a_graph_replays_an_exchange_and_an_allreduce_between_kernels];
/// A relayed message cannot tell that its partner has left, short of its finalizing.
pub const IN_NODE: &[Check] = named![a_step_without_a_partner_fails_and_frees_its_stream];

fn neighbours(world: &Communicator) -> (usize, usize) {
    ((world.rank() + 1) % world.size(), (world.rank() + world.size() - 1) % world.size())
}

/// Sends the first `sent` elements to the next rank, and receives into the last `room`.
fn ring(
    world: &Communicator,
    stream: &Stream,
    buffer: GpuBuffer<u32>,
    [sent, room]: [usize; 2],
) -> rankwire::Result<Connected<GpuBuffer<u32>>> {
    let ((next, last), len) = (neighbours(world), buffer.len());
    let (part, mut messages) =
        (|range| Layout::of::<u32>().indexed([range]), world.persistent(buffer));
    messages.add_send(&part(0..sent)?, next, 3)?.add_recv(&part(len - room..len)?, last, 3)?;
    world.on(stream).connect(messages)
}

fn columns_go_round_a_ring_from_plain_and_pool_memory(world: &Communicator, gpu: &Gpu) {
    let (stream, pool) =
        (gpu.device().new_stream().unwrap(), Pool::new(gpu.device(), Options::new()).unwrap());
    let (next, last) = neighbours(world);
    // Level Zero takes a command for each row.
    let most_rows = if gpu.device().backend() == Backend::Cuda { 100_000 } else { 1000 };
    for (rows, is_pooled) in [(1, false), (300, false), (most_rows, true)] {
        let tile =
            if is_pooled { pool.alloc(3 * rows, &stream) } else { gpu.device().alloc(3 * rows) };
        let column = |at| Layout::of::<u32>().subarray(&[rows, 3], &[0..rows, at..at + 1]).unwrap();
        let mut messages = world.persistent(tile.unwrap());
        messages.add_send(&column(0), next, 0).unwrap().add_recv(&column(2), last, 0).unwrap();
        let mut halo = world.on(&stream).connect(messages).unwrap();
        for step in 0..4 {
            let cell = |rank: usize, at: usize| (at * 16 + step * 4 + rank) as u32;
            let own: Vec<_> = (0..3 * rows).map(|at| cell(world.rank(), at)).collect();
            halo.slice_mut(..).unwrap().write(0, &own).unwrap();
            halo.step().unwrap();
            let due =
                (0..3 * rows).map(|at| if at % 3 == 2 { cell(last, at - 2) } else { own[at] });
            expect!(due.eq(halo.buffer().to_vec().unwrap()), "{rows} rows, step {step}");
        }
        halo.free().unwrap();
        world.barrier().unwrap();
    }
}

fn a_graph_replays_an_exchange_and_an_allreduce_between_kernels(world: &Communicator, gpu: &Gpu) {
    const LAUNCHES: u32 = 50;
    let (cuda, stream) = (gpu.cuda_stream(), Stream::from(gpu.cuda_stream()));
    let (kernel, alloc) = (load(cuda), |len| gpu.device().alloc::<u32>(len).unwrap());
    let mut halo = ring(world, &stream, alloc(2 * LEN), [LEN; 2]).unwrap();
    let mut sum = world.on(&stream).connect_allreduce(alloc(LEN), Op::Sum).unwrap();
    let (edge, total) = (halo.buffer().address(), sum.buffer().address());
    let ghost = edge + LEN * size_of::<u32>();
    cuda.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert_eq!(halo.step().unwrap_err().kind(), ErrorKind::Unsupported);
    add(cuda.launch_builder(&kernel).arg(&edge).arg(&ghost), &1, &0);
    // SAFETY: the graph is launched only on this stream, and before these are freed.
    unsafe { halo.capture() }.unwrap();
    add(cuda.launch_builder(&kernel).arg(&total).arg(&ghost), &0, &0);
    // SAFETY: as above.
    unsafe { sum.capture() }.unwrap();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = cuda.end_capture(flags).unwrap().unwrap();
    // Between threads, a first launch that has to upload its graph can deadlock.
    graph.upload().unwrap();
    cuda.synchronize().unwrap();
    world.barrier().unwrap();
    (0..LAUNCHES).for_each(|_| graph.launch().unwrap());
    halo.step().unwrap();
    let (halo, sum) = (halo.free().unwrap(), sum.free().unwrap());
    assert_eq!(halo.to_vec().unwrap(), [LAUNCHES; 2 * LEN]);
    assert_eq!(sum.to_vec().unwrap(), [LAUNCHES * world.size() as u32; LEN]);
    world.barrier().unwrap();
}

fn collectives_give_the_bits_of_the_ordinary_calls(world: &Communicator, gpu: &Gpu) {
    let (stream, root) = (gpu.device().new_stream().unwrap(), world.size() - 1);
    for len in [0, 1, 3001, 5_000_001] {
        let numbers =
            |rank: usize| (0..len).map(|at| 1.0 / (at % 97 + rank + 3) as f32).collect::<Vec<_>>();
        let (own, alloc) = (numbers(world.rank()), || gpu.device().alloc::<f32>(len).unwrap());
        let (mut due, on) = (own.clone(), world.on(&stream));
        world.allreduce(InPlace, &mut due, Op::Sum).unwrap();
        let sum = on.connect_allreduce(alloc(), Op::Sum);
        if gpu.device().backend() != Backend::Cuda {
            assert_eq!(sum.as_ref().unwrap_err().kind(), ErrorKind::Unsupported);
        } else {
            expect!(sum.is_ok(), "{sum:?}");
        }
        let share = on.connect_broadcast(alloc(), root).unwrap();
        for (mut call, due) in sum.into_iter().zip([due]).chain([(share, numbers(root))]) {
            for _ in 0..2 {
                call.slice_mut(..).unwrap().write(0, &own).unwrap();
                call.step().unwrap();
                expect!(call.buffer().to_vec().unwrap() == due, "{len} elements are wrong");
            }
            call.free().unwrap();
            world.barrier().unwrap();
        }
    }
    let uneven = gpu.device().alloc::<u8>(1 + world.rank()).unwrap();
    assert_eq!(
        world.on(&stream).connect_broadcast(uneven, 0).unwrap_err().kind(),
        ErrorKind::Mismatch
    );
}

fn a_message_that_does_not_fit_fails_both_ends(world: &Communicator, gpu: &Gpu) {
    let (stream, buffer) = (gpu.device().new_stream().unwrap(), gpu.device().alloc(10).unwrap());
    assert_eq!(ring(world, &stream, buffer, [6, 4]).unwrap_err().kind(), ErrorKind::Mismatch);
}

/// Unpinning waits for all streams and keeps other threads from queueing, so it must not happen
/// behind the ranks' backs while one of them has queued a step and the other has not.
fn the_end_of_one_connection_holds_up_no_step_of_another(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.device().new_stream().unwrap();
    let connect = || ring(world, &stream, gpu.device().alloc(8).unwrap(), [4, 4]).unwrap();
    let mut lasting = connect();
    for round in 0..20 {
        connect().free().unwrap();
        lasting.slice_mut(..).unwrap().write(0, &[round; 4]).unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            std::thread::sleep(Duration::from_millis(20));
        }
        lasting.step().unwrap();
        assert_eq!(lasting.buffer().to_vec().unwrap(), [round; 8]);
    }
    lasting.free().unwrap();
}

fn a_step_without_a_partner_fails_and_frees_its_stream(world: &Communicator, gpu: &Gpu) {
    let (stream, buffer) = (gpu.device().new_stream().unwrap(), gpu.device().alloc(8).unwrap());
    let mut halo = ring(world, &stream, buffer, [4, 4]).unwrap();
    halo.step().unwrap();
    if world.rank() == 0 {
        halo.step().unwrap();
        assert_eq!(halo.free().unwrap_err().kind(), ErrorKind::PeerFailed);
    }
}

pub fn other_backends_are_refused(world: &Communicator, gpu: &Gpu) {
    let (stream, buffer) = (gpu.device().new_stream().unwrap(), gpu.device().alloc(8).unwrap());
    let error = ring(world, &stream, buffer, [4, 4]).unwrap_err();
    expect!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("CUDA"),
        "{error}"
    );
}
