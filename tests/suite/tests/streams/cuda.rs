//! Stream calls beside real kernels, module loads and graphs.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use cudarc::driver::{CudaFunction, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg, result};
use rankwire::layout::{Layout, split};
use rankwire::pool::{Options, Pool};
use rankwire::{
    BufferMut, Communicator, ErrorKind, GpuBuffer, MemoryKind, RawBuffer, Route, Stream,
};
use rankwire_suite::{Gpu, expect};

use crate::work::Stall;
use crate::{Check, named};

pub const CHECKS: &[Check] = named![
    a_kernel_is_loaded_and_first_launched_while_its_stream_waits,
    a_reading_kernel_sees_what_a_slow_kernel_wrote,
    an_ordinary_receive_releases_a_kernel_spinning_on_the_default_stream,
    a_capture_is_refused_and_not_spoilt,
    a_users_own_exportable_pool_takes_the_ipc_route,
    a_part_keeps_the_stream_that_it_waits_for,
];
pub const SHARED_GPU: &[Check] = named![
    short_messages_between_kernels_keep_off_the_compute_engine,
    virtual_memory_and_slices_of_a_shared_pool_take_the_ipc_route,
];
pub const TIMINGS: &[Check] = named![time_a_halo_step, time_pool_and_plain_buffers];
pub const FAULT: &[Check] = named![a_call_behind_a_faulting_kernel_fails];

pub const LEN: usize = 1024;

pub fn load(stream: &Arc<CudaStream>) -> CudaFunction {
    let module = stream.context().load_module(include_str!("add.ptx").into()).unwrap();
    module.load_function("add").unwrap()
}

/// Launches `add`, whose two buffers of `LEN` words are the arguments so far.
pub fn add(launch: &mut LaunchArgs<'_>, addend: &'static u32, nanoseconds: &'static u64) {
    let config =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (LEN as u32, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: these are the kernel's arguments, and each thread takes one word.
    unsafe { launch.arg(addend).arg(nanoseconds).arg(&u32::MAX).launch(config) }.unwrap();
}

/// A part may be dropped after its slice, which may be all that keeps the context.
fn a_part_keeps_the_stream_that_it_waits_for(world: &Communicator, gpu: &Gpu) {
    let stream = gpu.cuda_stream().context().new_stream().unwrap();
    let mut slice = stream.alloc_zeros::<u8>(1).unwrap();
    let stall = Stall::new(world, &Stream::from(&stream));
    let before = Arc::strong_count(&stream);
    let parts = split(&mut slice, &[Layout::of::<u8>()], &[]).unwrap();
    expect!(Arc::strong_count(&stream) > before, "the part does not keep its stream");
    drop(parts);
    stall.end(world);
}

fn a_kernel_is_loaded_and_first_launched_while_its_stream_waits(world: &Communicator, gpu: &Gpu) {
    if world.rank() == 0 {
        world.barrier().unwrap();
        sleep(Duration::from_millis(400));
        return world.send(&[5_u32; LEN], 1, 0).map(drop).unwrap();
    }
    let stream = gpu.cuda_stream();
    let [mut heard, mut sum] = [(); 2].map(|()| stream.alloc_zeros::<u32>(LEN).unwrap());
    let call = world.on(stream).recv(&mut heard, 0, 0).unwrap();
    world.barrier().unwrap();
    let (start, kernel) = (Instant::now(), load(stream));
    add(stream.launch_builder(&kernel).arg(&mut sum).arg(&heard), &1, &0);
    println!("a load and first launch behind a wait of 400 ms took {:.0?}", start.elapsed());
    assert_eq!(stream.clone_dtoh(&sum).unwrap(), [6; LEN]);
    call.wait().unwrap();
}

fn a_reading_kernel_sees_what_a_slow_kernel_wrote(world: &Communicator, gpu: &Gpu) {
    let (stream, pool) = (gpu.cuda_stream(), Pool::new(gpu.device(), Options::new()).unwrap());
    let [mut first, mut second] = [(); 2].map(|()| pool.alloc::<u32>(LEN, stream).unwrap());
    let kernel = load(stream);
    let call = if world.rank() == 0 {
        add(stream.launch_builder(&kernel).arg(&mut second).arg(&first), &41, &100_000_000);
        world.on(stream).send(&second, 1, 1).unwrap()
    } else {
        let call = world.on(stream).recv(&mut first, 0, 1).unwrap();
        add(stream.launch_builder(&kernel).arg(&mut second).arg(&first), &1, &0);
        call
    };
    assert_eq!(second.to_vec().unwrap(), [41 + world.rank() as u32; LEN]);
    call.wait().unwrap();
}

fn an_ordinary_receive_releases_a_kernel_spinning_on_the_default_stream(
    world: &Communicator,
    gpu: &Gpu,
) {
    let [mut message, mut seen] = [(); 2].map(|()| gpu.device().alloc::<u32>(LEN).unwrap());
    if world.rank() == 0 {
        message.write(0, &[u32::MAX; LEN]).unwrap();
        world.barrier().unwrap();
        return world.send(&message, 1, 2).map(drop).unwrap();
    }
    let stream = gpu.cuda_stream().context().default_stream();
    let kernel = load(&stream);
    add(stream.launch_builder(&kernel).arg(&mut seen).arg(&message), &0, &4_000_000_000);
    world.barrier().unwrap();
    let status = world.recv(&mut message, 0, 2).unwrap();
    stream.synchronize().unwrap();
    expect!(seen.to_vec().unwrap()[0] == u32::MAX, "{status:?} waited for the kernel to give up");
}

fn a_capture_is_refused_and_not_spoilt(world: &Communicator, gpu: &Gpu) {
    let (stream, other) = (gpu.cuda_stream(), gpu.device().new_stream().unwrap());
    let (kernel, pool) = (load(stream), Pool::new(gpu.device(), Options::new()).unwrap());
    let [mut sum, zeros, mut heard] = [(); 3].map(|()| gpu.device().alloc::<u32>(LEN).unwrap());
    let (doomed, peer) = (pool.alloc::<u32>(LEN, stream).unwrap(), 1 - world.rank());
    stream.synchronize().unwrap();

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    add(stream.launch_builder(&kernel).arg(&mut sum).arg(&zeros), &3, &0);
    let error = world.on(stream).send(&zeros, peer, 3).unwrap_err();
    expect!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("graph"),
        "{error}"
    );
    expect!(pool.alloc::<u32>(1, stream).is_err(), "a pool allocated in a capture");
    drop(doomed);
    // Long enough for the keeper to ask after the GPU.
    let call = world.on(&other).recv(&mut heard, peer, 4).unwrap();
    sleep(Duration::from_millis(350));
    world.send(&[8_u32; LEN], peer, 4).unwrap();
    call.wait().unwrap();
    // SAFETY: the stream is capturing, and the graph is used only here.
    unsafe {
        let graph = result::stream::end_capture(stream.cu_stream()).expect("the capture is whole");
        let mut runnable = std::ptr::null_mut();
        sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result().unwrap();
        result::graph::launch(runnable, stream.cu_stream()).unwrap();
        stream.synchronize().unwrap();
        result::graph::exec_destroy(runnable).and(result::graph::destroy(graph)).unwrap();
    }
    assert_eq!((sum.to_vec().unwrap(), heard.to_vec().unwrap()), (vec![3; LEN], vec![8; LEN]));
}

fn a_users_own_exportable_pool_takes_the_ipc_route(world: &Communicator, gpu: &Gpu) {
    const BYTES: usize = 1 << 20;
    let (stream, mut pool, mut address) = (gpu.cuda_stream(), std::ptr::null_mut(), 0);
    stream.context().bind_to_thread().unwrap();
    // A `CUmemPoolProps`: resident memory, shared by descriptor, on device 0.
    let mut properties = [0_u64; 11];
    properties[..2].copy_from_slice(&[1 | 1 << 32, 1]);
    // SAFETY: the outputs are ours, and the memory is never freed.
    let mut buffer = unsafe {
        sys::cuMemPoolCreate(&mut pool, properties.as_ptr().cast()).result().unwrap();
        sys::cuMemAllocFromPoolAsync(&mut address, BYTES, pool, stream.cu_stream())
            .result()
            .unwrap();
        result::memset_d8_async(address, 7 - world.rank() as u8, BYTES, stream.cu_stream())
            .unwrap();
        RawBuffer::<u8>::new(address as *const u8, BYTES).with_stream(stream)
    };
    let status =
        if world.rank() == 0 { world.send(&buffer, 1, 5) } else { world.recv(&mut buffer, 0, 5) };
    expect!(status.as_ref().unwrap().route() == Route::Ipc, "{status:?}");
    let (rank, mut bytes) = (world.rank(), vec![0_u8; BYTES]);
    world.sendrecv(&buffer, rank, 6, &mut bytes, rank, 6).unwrap();
    expect!(bytes == vec![7; BYTES], "the pool's bytes arrived as {}", bytes[0]);
}

fn short_messages_between_kernels_keep_off_the_compute_engine(world: &Communicator, gpu: &Gpu) {
    const STEPS: u32 = 300;
    let (stream, peer) = (gpu.cuda_stream(), 1 - world.rank());
    let kernel = load(stream);
    let [mut edge, mut ghost] = [(); 2].map(|()| gpu.device().alloc::<u32>(LEN).unwrap());
    let mut staged = 0;
    for _ in 0..STEPS {
        add(stream.launch_builder(&kernel).arg(&mut edge).arg(&ghost), &1, &0);
        stream.synchronize().unwrap();
        let status = world.sendrecv(&edge, peer, 0, &mut ghost, peer, 0).unwrap();
        staged += u32::from(status.route() != Route::Ipc);
    }
    assert_eq!(ghost.to_vec().unwrap(), [STEPS; LEN]);
    expect!(staged > STEPS / 2, "only {staged} of {STEPS} messages were staged");
}

fn virtual_memory_and_slices_of_a_shared_pool_take_the_ipc_route(world: &Communicator, gpu: &Gpu) {
    const BYTES: usize = 4 << 20;
    fn pass(world: &Communicator, buffer: &mut impl BufferMut<Element = u8>, what: &str) {
        let rank = world.rank();
        let status = if rank == 0 { world.send(&*buffer, 1, 5) } else { world.recv(buffer, 0, 5) };
        expect!(status.as_ref().unwrap().route() == Route::Ipc, "{what}: {status:?}");
    }
    let (stream, bytes) = (gpu.cuda_stream(), vec![7 - world.rank() as u8; BYTES]);
    gpu.device().share_current_pool().unwrap();
    // The second round gets the addresses of the first.
    for _ in 0..2 {
        let mut mapped = gpu.device().alloc_kind(MemoryKind::CudaVirtual, BYTES).unwrap();
        mapped.write(0, &bytes).unwrap();
        pass(world, &mut mapped, "virtual memory");
        assert!(mapped.to_vec().unwrap() == [7].repeat(BYTES));
        let mut slice = stream.clone_htod(&bytes).unwrap();
        pass(world, &mut slice, "a slice");
        assert!(stream.clone_dtoh(&slice).unwrap() == [7].repeat(BYTES));
        world.barrier().unwrap();
    }
}

fn time_a_halo_step(world: &Communicator, gpu: &Gpu) {
    const STEPS: u32 = 500;
    let (stream, peer) = (gpu.cuda_stream(), 1 - world.rank());
    let (kernel, pool) = (load(stream), Pool::new(gpu.device(), Options::new()).unwrap());
    for is_ordered in [false, true, false, true] {
        let [mut edge, mut ghost] = [(); 2].map(|()| pool.alloc::<u32>(LEN, stream).unwrap());
        world.barrier().unwrap();
        let (start, on) = (Instant::now(), world.on(stream));
        for _ in 0..STEPS {
            add(stream.launch_builder(&kernel).arg(&mut edge).arg(&ghost), &1, &0);
            if is_ordered {
                drop(on.group(|group| {
                    group.send(&edge, peer, 0);
                    group.recv(&mut ghost, peer, 0);
                }));
            } else {
                world.sendrecv(&edge, peer, 0, &mut ghost, peer, 0).unwrap();
            }
        }
        let queued = start.elapsed() / STEPS;
        stream.synchronize().unwrap();
        let step = start.elapsed() / STEPS;
        println!("halo step, stream-ordered {is_ordered}: {step:.1?}, the host {queued:.1?}");
        assert_eq!(ghost.to_vec().unwrap(), [STEPS; LEN]);
    }
}

fn time_pool_and_plain_buffers(world: &Communicator, gpu: &Gpu) {
    let (stream, pool) = (gpu.cuda_stream(), Pool::new(gpu.device(), Options::new()).unwrap());
    for len in [1 << 20, 64 << 20] {
        let buffers: [(_, GpuBuffer<u8>); 3] = [
            ("plain", gpu.device().alloc(len).unwrap()),
            ("pool", pool.alloc_now(len).unwrap()),
            ("pool with a stream", pool.alloc(len, stream).unwrap()),
        ];
        for (name, mut buffer) in buffers {
            let mut pass = |count| {
                (0..count).for_each(|_| {
                    let status = match world.rank() {
                        0 => world.send(&buffer, 1, 0),
                        _ => world.recv(&mut buffer, 0, 0),
                    };
                    assert_eq!(status.unwrap().route(), Route::Ipc, "{name}");
                });
                Instant::now()
            };
            let (start, end) = (pass(20), pass(200));
            let speed = 200.0 * len as f64 / (end - start).as_secs_f64() / 1e9;
            println!("{len} bytes, {name}: {speed:.1} GB/s");
        }
    }
}

fn a_call_behind_a_faulting_kernel_fails(world: &Communicator, gpu: &Gpu) {
    if world.rank() == 0 {
        let heard = world.recv(&mut [0_u32; LEN], 1, 0);
        return expect!(heard.is_err(), "a faulted GPU's message arrived");
    }
    let stream = gpu.cuda_stream();
    let (kernel, buffer) = (load(stream), gpu.device().alloc::<u32>(LEN).unwrap());
    // Its write to address 0 comes after the call has been queued.
    add(stream.launch_builder(&kernel).arg(&0_u64).arg(&buffer), &0, &200_000_000);
    let failed = world.on(Stream::from(stream)).send(&buffer, 0, 0).unwrap().wait().unwrap_err();
    println!("behind a faulting kernel: {failed}");
    assert_eq!(failed.error.kind(), ErrorKind::Gpu);
}
