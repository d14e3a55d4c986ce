//! Trials of living beside a CUDA application's own kernels, contexts, streams and graphs.

pub mod loading;
mod user;

use std::thread;

use gpu_attr::MemoryKind;
use gpu_mem::{Allocation, Copies, Device, Fence, Mapping, export};
use rankwire_core::Copier;

use self::user::{Pushed, Spinner, cu, current_context};
use crate::copies::check;
use crate::rig::{Buffer, Place, assert_same, pattern, run};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    a_window_of_small_copies_shares_one_driver_call,
    a_fence_waits_for_earlier_work_only,
    a_users_context_is_used_and_may_be_destroyed,
    default_pool_memory_is_copied_but_not_exported,
    a_process_cannot_map_its_own_memory,
];

fn a_window_of_small_copies_shares_one_driver_call(device: &Device) {
    let can_batch = user::driver_has("cuMemcpyBatchAsync");
    let [gpu, managed] = [MemoryKind::CudaDevice, MemoryKind::CudaManaged].map(Place::Gpu);
    let mut copies = Copies::new();
    copies.prepare(device).unwrap();
    let by_kernel = [(gpu, gpu), (managed, Place::Staging), (Place::Staging, managed)];
    let by_driver = [(gpu, Place::Staging), (Place::Staging, gpu), (gpu, Place::Heap)];
    for route @ (to, from) in by_kernel.into_iter().chain(by_driver) {
        let irregular_calls = if can_batch || by_kernel.contains(&route) { 1 } else { 64 };
        let [to, from] = [to, from].map(|place| Buffer::new(device, place, 8192, &mut copies));
        for (growth, calls) in [(0, 1), (2, irregular_calls)] {
            let what = format!("to and from {route:?}, lengths varying by {growth}");
            let window: Vec<_> =
                (0..64).map(|at| (at * 100, at * 90, 8 + at % 2 * growth)).collect();
            let before = copies.counts().driver_calls;
            check(&mut copies, &to, &from, &window, &what);
            assert_eq!(copies.counts().driver_calls - before, calls, "{what}");
        }
    }
}

fn a_fence_waits_for_earlier_work_only(device: &Device) {
    let (context, _pushed) = (device.context(), Pushed::new(device.context()));
    let (stream, mut event, mut copies) = (user::stream(false), 0, Copies::new());
    // SAFETY: the copier outlives the span's use.
    let one = unsafe { copies.staging(4) }.unwrap();
    one.write(&[1; 4]);
    // SAFETY: the stream and the event are never destroyed, and the device keeps the context.
    let (spinner, fences) = unsafe {
        assert!(Fence::after_stream(context, stream).unwrap().is_none(), "an idle stream");
        cu!(cuEventCreate(&mut event => *mut usize, 2 => u32));
        let spinner = Spinner::start(stream, false);
        cu!(cuEventRecord(event => usize, stream => usize));
        (spinner, [Fence::after_stream(context, stream), Fence::after_event(context, event)])
    };
    let fences = fences.map(|fence| fence.unwrap().expect("a fence for running work"));
    thread::scope(|scope| {
        scope.spawn(|| assert!(fences.iter().all(|fence| fence.is_done() == Ok(false))));
    });
    run(&mut copies, &[(spinner.release.part(0, 4), one)]);
    while !fences.iter().all(|fence| fence.is_done().unwrap()) {
        thread::yield_now();
    }
    spinner.assert_not_waited_for("the first fence");

    let later = Spinner::start(stream, false);
    assert_eq!(fences[0].is_done(), Ok(true), "a fence with later work behind it");
    run(&mut copies, &[(later.release.part(0, 4), one)]);
    device.synchronize().unwrap();
}

fn a_users_context_is_used_and_may_be_destroyed(device: &Device) {
    const LEN: usize = 4097;
    let mut copies = Copies::new();
    // SAFETY: the copier outlives the span's use.
    let (sent, received) =
        (unsafe { copies.staging(LEN) }.unwrap(), unsafe { copies.staging(LEN) }.unwrap());
    let primary = Buffer::on(device, LEN);
    // A new context may get the handle of the one destroyed before it.
    for seed in 0..3 {
        let mut context = 0;
        // SAFETY: the output is ours.
        unsafe { cu!(cuCtxCreate_v2(&mut context => *mut usize, 0 => u32, 0 => i32)) };
        let own = user::device_memory(LEN);
        let owner = Device::of(own.attributes()).unwrap();
        assert_eq!(owner.context(), context);
        let left_over = Allocation::new(&owner, MemoryKind::CudaDevice, LEN).unwrap();

        sent.write(&pattern(seed, LEN));
        for pair in [(own, sent), (primary.span, own), (received, primary.span)] {
            run(&mut copies, &[pair]);
            assert_eq!(current_context(), context, "the caller's context");
        }
        assert_same(received.bytes(), &pattern(seed, LEN), "through both contexts");

        // SAFETY: no copy is using the context.
        unsafe { cu!(cuCtxDestroy_v2(context => usize)) };
        assert!(left_over.write(0, &[1]).is_err() && owner.synchronize().is_err());
        sent.write(&pattern(seed + 10, LEN));
        run(&mut copies, &[(primary.span, sent)]);
        primary.assert_holds(&pattern(seed + 10, LEN), "after the context that pinned staging");
        assert_eq!(current_context(), 0, "the caller's context");
    }
}

fn default_pool_memory_is_copied_but_not_exported(device: &Device) {
    let (mut address, _pushed) = (0, Pushed::new(device.context()));
    // SAFETY: the output is ours.
    unsafe { cu!(cuMemAllocAsync(&mut address => *mut usize, 999 => usize, 0 => usize)) };
    device.synchronize().unwrap();
    let pooled = user::span(address, 999);
    let refusal = export(pooled.attributes()).unwrap_err();
    assert!(refusal.reason.contains("not created for sharing"), "{refusal}");

    let (mut copies, heap, gpu) =
        (Copies::new(), Buffer::heap(pattern(1, 999)), Buffer::on(device, 999));
    copies.prepare(device).unwrap();
    run(&mut copies, &[(pooled, heap.span)]);
    run(&mut copies, &[(gpu.span, pooled)]);
    gpu.assert_holds(&pattern(1, 999), "through the default pool");
}

fn a_process_cannot_map_its_own_memory(device: &Device) {
    let buffer = Buffer::on(device, 64);
    let exported = export(buffer.span.attributes()).unwrap();
    // SAFETY: the buffer outlives any mapping.
    let refusal = unsafe { Mapping::open(device, &exported.handle, None) }.unwrap_err();
    assert!(refusal.reason.contains("its own process"), "{refusal}");
}
