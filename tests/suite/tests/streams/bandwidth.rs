//! Large messages on each kind of CUDA memory and call. What is printed shows their speeds.

use std::hint::black_box;
use std::time::Instant;

use cudarc::driver::{result, sys};
use rankwire::layout::Layout;
use rankwire::{BufferMut, Communicator, MemoryKind, RawBuffer, Route, SharedBuffer};
use rankwire_suite::{Gpu, expect};

use crate::{Check, named};

pub const CHECKS: &[Check] = named![a_buffer_in_several_mappings_takes_the_ipc_route];
pub const TIMINGS: &[Check] = named![time_stream_calls, time_the_bus, time_each_allocator];

const LEN: usize = 64 << 20;
/// What PyTorch's expandable segments map at a time.
const MAPPING: usize = 20 << 20;

/// Reserves five mappings' addresses, for the life of the process.
fn reserve(gpu: &Gpu) -> u64 {
    gpu.cuda_stream().context().bind_to_thread().unwrap();
    let mut start = 0;
    // SAFETY: the output is ours.
    unsafe { sys::cuMemAddressReserve(&mut start, 5 * MAPPING, 0, 0, 0) }.result().unwrap();
    (0..5).for_each(|index| map(start + index * MAPPING as u64));
    start
}

fn map(address: u64) {
    // A `CUmemAllocationProp` for sharing by descriptor, and a `CUmemAccessDesc`, both for device 0.
    let (properties, access, mut handle) = ([1 | 1 << 32, 1, 0, 0_u64], [1, 0, 3_u32], 0);
    // SAFETY: the range is reserved and vacant.
    unsafe {
        sys::cuMemCreate(&mut handle, MAPPING, properties.as_ptr().cast(), 0).result().unwrap();
        sys::cuMemMap(address, MAPPING, 0, handle, 0).result().unwrap();
        sys::cuMemRelease(handle).result().unwrap();
        sys::cuMemSetAccess(address, MAPPING, access.as_ptr().cast(), 1).result().unwrap();
    }
}

fn pass(world: &Communicator, buffer: &mut impl BufferMut<Element = u8>) -> Route {
    let status =
        if world.rank() == 0 { world.send(&*buffer, 1, 0) } else { world.recv(buffer, 0, 0) };
    status.unwrap().route()
}

fn a_buffer_in_several_mappings_takes_the_ipc_route(world: &Communicator, gpu: &Gpu) {
    let start = reserve(gpu);
    for round in 1..4_u8 {
        let (address, mut bytes) = (start + 12_345, vec![0; LEN]);
        // SAFETY: the range is mapped, and no message is under way while a mapping is replaced.
        unsafe {
            sys::cuMemUnmap(start + 2 * MAPPING as u64, MAPPING).result().unwrap();
            map(start + 2 * MAPPING as u64);
            result::memset_d8_sync(address, if world.rank() == 0 { round } else { 0 }, LEN)
                .unwrap();
            gpu.device().synchronize().unwrap();
            assert_eq!(pass(world, &mut RawBuffer::new(address as *const u8, LEN)), Route::Ipc);
            result::memcpy_dtoh_sync(&mut bytes, address).unwrap();
        }
        expect!(bytes == vec![round; LEN], "round {round} is wrong");
        world.barrier().unwrap();
    }
}

/// Prints the best of five passes, after one that is not timed. `run` moves so many messages.
fn time(world: &Communicator, name: &str, mut run: impl FnMut(usize)) {
    const COUNT: usize = 20;
    let pass = |_| {
        world.barrier().unwrap();
        let start = Instant::now();
        run(COUNT);
        world.barrier().unwrap();
        (COUNT * LEN) as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    let best = (0..6).map(pass).collect::<Vec<_>>()[1..].iter().copied().fold(0.0, f64::max);
    if world.rank() == 0 {
        println!("64 MiB, {name}: {best:.1} GB/s");
    }
}

fn time_blocking(world: &Communicator, name: &str, mut buffer: impl BufferMut<Element = u8>) {
    time(world, name, |count| (0..count).for_each(|_| _ = pass(world, &mut buffer)));
}

fn time_each_allocator(world: &Communicator, gpu: &Gpu) {
    let (device, stream) = (gpu.device(), gpu.cuda_stream());
    time_blocking(world, "cuMemAlloc", device.alloc(LEN).unwrap());
    time_blocking(world, "one mapping", device.alloc_kind(MemoryKind::CudaVirtual, LEN).unwrap());
    // SAFETY: the range is mapped for good.
    time_blocking(world, "four mappings", unsafe {
        RawBuffer::new(reserve(gpu) as *const u8, LEN)
    });
    time_blocking(world, "CudaSlice", stream.alloc_zeros(LEN).unwrap());
    device.share_current_pool().unwrap();
    time_blocking(world, "CudaSlice of a shared pool", stream.alloc_zeros(LEN).unwrap());
}

fn time_the_bus(world: &Communicator, gpu: &Gpu) {
    let on_gpu = || gpu.device().alloc::<u8>(LEN).unwrap();
    let pinned = || gpu.device().alloc_kind::<u8>(MemoryKind::CudaPinned, LEN).unwrap();
    let (mut to, from) = (pinned(), on_gpu());
    gpu.cuda_stream().context().bind_to_thread().unwrap();
    time(world, "the bare copy to pinned memory", |count| {
        for _ in 0..count * world.rank() {
            // SAFETY: both have this length.
            unsafe { result::memcpy_dtoh_sync(to.on_host_mut().unwrap(), from.address() as u64) }
                .unwrap();
        }
    });
    let (mut pageable, heap) = (vec![1_u8; LEN], vec![2_u8; LEN]);
    time(world, "the bare copy to pageable memory", |count| {
        for _ in 0..count * world.rank() {
            // SAFETY: both have this length.
            unsafe { result::memcpy_dtoh_sync(&mut pageable, from.address() as u64) }.unwrap();
        }
    });
    time(world, "one core's copy within host memory", |count| {
        (0..count * world.rank()).for_each(|_| black_box(&mut pageable).copy_from_slice(&heap));
    });
    time_blocking(world, "pageable to pageable memory", heap);
    for (way, host_rank) in [("GPU to", 1), ("GPU from", 0)] {
        for kind in ["pageable", "pinned", "shared"] {
            let name = format!("{way} {kind} memory");
            match kind {
                _ if world.rank() != host_rank => time_blocking(world, &name, on_gpu()),
                "pageable" => time_blocking(world, &name, vec![1; LEN]),
                "pinned" => time_blocking(world, &name, pinned()),
                _ => time_blocking(world, &name, SharedBuffer::new(LEN).unwrap()),
            }
        }
    }
}

fn time_stream_calls(world: &Communicator, gpu: &Gpu) {
    let (stream, mut buffer) =
        (gpu.device().new_stream().unwrap(), gpu.device().alloc::<u8>(LEN).unwrap());
    let (on, is_sender) = (world.on(&stream), world.rank() == 0);
    time(world, "stream calls", |count| {
        let call = |_| if is_sender { on.send(&buffer, 1, 0) } else { on.recv(&mut buffer, 0, 0) };
        (0..count)
            .map(call)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| _ = it.unwrap().wait().unwrap());
    });
    let (all, mut message) = (Layout::of::<u8>().repeat(LEN).unwrap(), world.persistent(buffer));
    if is_sender { message.add_send(&all, 1, 0) } else { message.add_recv(&all, 0, 0) }.unwrap();
    let mut message = on.connect(message).unwrap();
    time(world, "connected steps", |count| {
        (0..count).for_each(|_| message.step().unwrap());
        stream.synchronize().unwrap();
    });
    message.free().unwrap();
}
