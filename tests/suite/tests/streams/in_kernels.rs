//! Kernels that put, wait for signals and mark partitions, and one that fills the GPU.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use rankwire::layout::{LaidOut, Layout};
use rankwire::{Communicator, ErrorKind, MemoryKind};
use rankwire_suite::{Gpu, expect};

use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    kernels_pass_a_count_to_and_fro,
    blocks_put_their_shares_and_see_their_neighbours,
    a_partition_leaves_while_its_kernel_runs,
    a_window_in_host_memory_is_refused_on_every_rank,
];
pub const FULL_GPU: &[Check] = named![a_staged_layout_passes_a_kernel_that_fills_the_gpu];
pub const TIMINGS: &[Check] = named![time_a_put_between_kernels];

fn load(world: &Communicator, stream: &Arc<CudaStream>, name: &str) -> CudaFunction {
    let module = stream.context().load_module(include_str!("kernels.ptx").into()).unwrap();
    let function = module.load_function(name).unwrap();
    // Ranks that are threads must not load code behind each other's waiting kernels.
    world.barrier().unwrap();
    function
}

fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

/// The seconds of one way, in the second of two launches.
fn ping_pong(world: &Communicator, gpu: &Gpu, rounds: u64) -> f64 {
    let (stream, part) = (gpu.cuda_stream(), gpu.device().alloc::<u64>(1).unwrap());
    let (own, mut faults) = (part.address(), gpu.device().alloc::<u64>(1).unwrap());
    let mut window = world.window(part).unwrap();
    let (handle, kernel) = (window.for_kernels().unwrap(), load(world, stream, "ping_pong"));
    let times = [0, rounds].map(|first| {
        world.barrier().unwrap();
        let (start, mut launch) = (Instant::now(), stream.launch_builder(&kernel));
        launch.arg(&handle).arg(&own).arg(&first).arg(&rounds).arg(&mut faults);
        // SAFETY: these are its arguments.
        unsafe { launch.launch(shape(1, 1)) }.unwrap();
        rankwire::Stream::from(stream).synchronize().unwrap();
        start.elapsed().as_secs_f64() / (2 * rounds) as f64
    });
    assert_eq!(window.free().unwrap().to_vec().unwrap(), [2 * rounds]);
    assert_eq!(faults.to_vec().unwrap(), [0]);
    times[1]
}

fn kernels_pass_a_count_to_and_fro(world: &Communicator, gpu: &Gpu) {
    ping_pong(world, gpu, 40);
}

fn time_a_put_between_kernels(world: &Communicator, gpu: &Gpu) {
    println!("8 bytes from kernel to kernel: {:.2} us", ping_pong(world, gpu, 20_000) * 1e6);
}

fn blocks_put_their_shares_and_see_their_neighbours(world: &Communicator, gpu: &Gpu) {
    // More than a relay's ring holds, in shares that are no whole number of its slots.
    let (blocks, share) = (8, 50_001_u64);
    let (stream, len) = (gpu.cuda_stream(), blocks * share as usize);
    let numbers = |rank: usize| (0..len).map(|it| (it * 7 + rank) as u32).collect::<Vec<_>>();
    let [part, mut source] = [(); 2].map(|()| gpu.device().alloc::<u32>(len).unwrap());
    source.write(0, &numbers(world.rank())).unwrap();
    let (own, mut sum) = (part.address(), gpu.device().alloc::<u64>(1).unwrap());
    let mut window = world.window(part).unwrap();
    let (handle, kernel) = (window.for_kernels().unwrap(), load(world, stream, "shift"));
    let mut launch = stream.launch_builder(&kernel);
    launch.arg(&handle).arg(&own).arg(&source).arg(&share).arg(&mut sum);
    // SAFETY: these are its arguments, and both buffers have a share for each block.
    unsafe { launch.launch(shape(blocks as u32, 128)) }.unwrap();
    rankwire::Stream::from(stream).synchronize().unwrap();
    let due = numbers((world.rank() + world.size() - 1) % world.size());
    expect!(window.free().unwrap().to_vec().unwrap() == due, "the window holds other numbers");
    assert_eq!(sum.to_vec().unwrap(), [due.iter().map(|&it| u64::from(it)).sum::<u64>()]);
}

fn a_partition_leaves_while_its_kernel_runs(world: &Communicator, gpu: &Gpu) {
    const PARTITIONS: usize = 4;
    const LEN: usize = 20_000;
    let stream = gpu.cuda_stream();
    let mut hold = gpu.device().alloc_kind::<u32>(MemoryKind::CudaPinned, 1).unwrap();
    let data = gpu.device().alloc::<u32>(PARTITIONS * LEN).unwrap();
    let (kernel, word) = (load(world, stream, "produce"), hold.on_host_mut().unwrap().as_mut_ptr());
    world.barrier().unwrap();
    if world.rank() == 1 {
        let (mut receive, mut came) =
            (world.partitioned_recv(PARTITIONS, 0, 0).unwrap(), vec![0; PARTITIONS * LEN]);
        for base in [10, 20] {
            let heard = receive.run(&mut came, |round| {
                expect!(round.read(0).unwrap() == [base; LEN], "the first partition is wrong");
                world.send(&[0_u8; 0], 0, 1).unwrap();
            });
            heard.unwrap();
            let is_right = came.iter().enumerate().all(|(at, &it)| it == base + (at / LEN) as u32);
            expect!(is_right, "round {base} is wrong");
        }
    } else {
        let mut send = world.partitioned_send::<u32>(PARTITIONS, LEN, 1, 0).unwrap();
        for base in [10_u32, 20] {
            // SAFETY: the word is pinned, and these are the kernel's arguments.
            let sent = send.run(|round| unsafe {
                word.write_volatile(0);
                let (marks, mut launch) =
                    (round.for_kernels(&data).unwrap(), stream.launch_builder(&kernel));
                launch.arg(&marks).arg(&data).arg(&LEN).arg(&base).arg(&hold);
                launch.launch(shape(PARTITIONS as u32, 128)).unwrap();
                // The kernel cannot end before the receiver has had its first partition.
                world.recv(&mut [0_u8; 0], 1, 1).unwrap();
                word.write_volatile(1);
                stream.synchronize().unwrap();
            });
            sent.unwrap();
        }
    }
    world.barrier().unwrap();
}

fn a_window_in_host_memory_is_refused_on_every_rank(world: &Communicator, gpu: &Gpu) {
    let kind = [MemoryKind::CudaDevice, MemoryKind::CudaPinned][world.rank() % 2];
    let mut window = world.window(gpu.device().alloc_kind::<u8>(kind, 8).unwrap()).unwrap();
    assert_eq!(window.for_kernels().unwrap_err().kind(), ErrorKind::Unsupported);
    window.free().unwrap();
}

fn a_staged_layout_passes_a_kernel_that_fills_the_gpu(world: &Communicator, gpu: &Gpu) {
    const ROWS: usize = 20_000;
    let (stream, kernel) = (gpu.cuda_stream(), load(world, gpu.cuda_stream(), "occupy"));
    let column = Layout::of::<u32>().subarray(&[ROWS, 2], &[0..ROWS, 1..2]).unwrap();
    let numbers: Vec<_> = (1..=ROWS as u32).collect();
    if world.rank() == 0 {
        let mut back = vec![0_u32; ROWS];
        for _ in 0..3 {
            world.barrier().unwrap();
            world.send(&numbers, 1, 0).unwrap();
            world.recv(&mut back, 1, 0).unwrap();
            expect!(back == numbers, "the column came back changed");
        }
        return;
    }
    // The second round finds the GPU full, and the third finds the kernel in use again.
    for is_full in [false, true, false] {
        let [mut grid, gave_up] = [2 * ROWS, 1].map(|len| gpu.device().alloc::<u32>(len).unwrap());
        let last = grid.address() + (2 * ROWS - 1) * size_of::<u32>();
        if is_full {
            // SAFETY: these are its arguments.
            unsafe {
                stream.launch_builder(&kernel).arg(&last).arg(&gave_up).launch(shape(4096, 1024))
            }
            .unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        world.barrier().unwrap();
        world.recv(&mut LaidOut::new(&mut grid, &column), 0, 0).unwrap();
        world.send(&LaidOut::new(&grid, &column), 0, 0).unwrap();
        stream.synchronize().unwrap();
        expect!(gave_up.to_vec().unwrap() == [0], "the message waited for the kernel");
        expect!(grid.to_vec().unwrap().iter().step_by(2).all(|&it| it == 0), "a gap was written");
    }
}
