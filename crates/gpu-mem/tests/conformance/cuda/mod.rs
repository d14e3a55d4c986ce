//! Trials of living beside a CUDA application's own kernels, contexts, streams and graphs.

mod user;

use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use gpu_attr::MemoryKind;
use gpu_mem::{Allocation, Copies, Device, Fence, Mapping, export};
use rankwire_core::Copier;

use self::user::{Pushed, Spinner, cu, current_context};
use crate::copies::check;
use crate::rig::{self, Buffer, Place, assert_same, pattern, run};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    a_window_of_small_copies_shares_one_driver_call,
    the_copy_kernel_arrives_without_being_waited_for,
    first_copies_pass_a_spinning_kernel,
    first_copies_pass_a_kernel_spinning_on_its_own_stream,
    first_staging_copies_pass_a_kernel_that_fills_the_gpu,
    a_fence_waits_for_earlier_work_only,
    a_users_context_is_used_and_may_be_destroyed,
    a_capture_on_another_thread_is_not_spoilt,
    default_pool_memory_is_copied_but_not_exported,
    a_process_cannot_map_its_own_memory,
];

fn window(stride: usize) -> Vec<(usize, usize, usize)> {
    (0..64).map(|index| (index * stride, index * stride, 8)).collect()
}

fn a_window_of_small_copies_shares_one_driver_call(device: &Device) {
    let library = gpu_attr::cuda::library().unwrap();
    // SAFETY: the symbol is only looked up.
    let can_batch = unsafe { library.get::<*const ()>("cuMemcpyBatchAsync") }.is_ok();
    let (mut copies, gpu) = (Copies::new(), Place::Gpu(MemoryKind::CudaDevice));
    copies.prepare(device).unwrap();
    for (to, from) in [(gpu, gpu), (gpu, Place::Staging), (Place::Staging, gpu), (gpu, Place::Heap)]
    {
        let what = format!("{from:?} to {to:?}");
        let scattered_calls = if can_batch || to == from { 1 } else { 64 };
        let [to, from] = [to, from].map(|place| Buffer::new(device, place, 8192, &mut copies));
        let before = copies.counts().driver_calls;
        check(&mut copies, &to, &from, &window(100), &what);
        assert_eq!(copies.counts().driver_calls - before, scattered_calls, "{what}");
    }
}

fn the_copy_kernel_arrives_without_being_waited_for(device: &Device) {
    let (to, from, mut copies) = (Buffer::on(device, 64), Buffer::on(device, 64), Copies::new());
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        // The driver would take a call for each of two copies.
        let before = copies.counts().driver_calls;
        check(&mut copies, &to, &from, &[(0, 0, 8), (16, 32, 8)], "while loading");
        if copies.counts().driver_calls == before + 1 {
            return;
        }
        assert!(Instant::now() < deadline, "the kernel was never loaded");
    }
}

fn first_copies_pass_a_spinning_kernel(_: &Device) {
    rig::run_child(&["spin", "default"], Stdio::null());
}

fn first_copies_pass_a_kernel_spinning_on_its_own_stream(_: &Device) {
    rig::run_child(&["spin", "own"], Stdio::null());
}

fn first_staging_copies_pass_a_kernel_that_fills_the_gpu(_: &Device) {
    rig::run_child(&["spin", "full"], Stdio::null());
}

/// Runs in a fresh process, where neither we nor the driver have set anything up.
pub fn child(arguments: &[&str]) {
    let _watchdog = rig::watchdog("the process with the spinning kernel".into());
    let mut context = 0;
    // SAFETY: the output is ours.
    unsafe {
        cu!(cuInit(0 => u32));
        cu!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, 0 => i32));
    }
    let _pushed = Pushed::new(context);
    let (first, second) = (user::device_memory(1 << 20), user::device_memory(1 << 20));
    let stream = if arguments[0] == "own" { user::stream(false) } else { 0 };
    let fill_gpu = arguments[0] == "full";
    let spinner = Spinner::start(stream, fill_gpu);

    let mut copies = Copies::new();
    let (staging, heap) = (copies.staging(1 << 20).unwrap(), Buffer::heap(vec![0; 1 << 20]));
    staging.write(&[1; 4096]);
    let mut routes = vec![("upload", first, staging), ("download", staging, first)];
    routes.extend([("pageable download", heap.span, first), ("pageable upload", first, heap.span)]);
    if !fill_gpu {
        routes.push(("device copy", second, first));
    }
    // Long enough for a kernel of ours to be compiled and for its loading to begin.
    let until = Instant::now() + Duration::from_millis(if fill_gpu { 0 } else { 700 });
    let mut again = true;
    while again {
        for &(name, to, from) in &routes {
            for (count, len) in [(1, 4096), (1, 1), (1, 7), (1, 1 << 20), (64, 8)] {
                let part = |index: usize| (to.part(index * 64, len), from.part(index * 64, len));
                run(&mut copies, &(0..count).map(part).collect::<Vec<_>>());
                spinner.assert_not_waited_for(&format!("{name} of {count} x {len} bytes"));
            }
        }
        again = Instant::now() < until;
    }
    run(&mut copies, &[(spinner.release, staging.part(0, 4096))]);
    // SAFETY: a context is current.
    unsafe { cu!(cuCtxSynchronize()) };
    spinner.assert_not_waited_for("the releasing upload");
}

fn a_fence_waits_for_earlier_work_only(device: &Device) {
    let (context, _pushed) = (device.context(), Pushed::new(device.context()));
    let (stream, mut event, mut copies) = (user::stream(false), 0, Copies::new());
    let one = copies.staging(4).unwrap();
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
    let (sent, received) = (copies.staging(LEN).unwrap(), copies.staging(LEN).unwrap());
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

fn a_capture_on_another_thread_is_not_spoilt(device: &Device) {
    const GLOBAL: u32 = 0;
    let _pushed = Pushed::new(device.context());
    let [first, second, captured] = [(); 3].map(|()| Buffer::on(device, 8192));
    for blocking in [true, false] {
        let (stream, mut graph, mut copies) = (user::stream(blocking), 0, Copies::new());
        // SAFETY: the stream and the memory are live.
        unsafe {
            cu!(cuStreamBeginCapture_v2(stream => usize, GLOBAL => u32));
            let address = captured.span.address();
            cu!(cuMemsetD8Async(address => usize, 1 => u8, 8 => usize, stream => usize));
            assert!(Fence::after_stream(device.context(), stream).is_err(), "a fence in a capture");
        }
        thread::scope(|scope| {
            scope.spawn(|| {
                let staging = Buffer::new(device, Place::Staging, 8192, &mut copies);
                for (to, from) in [(&first, &staging), (&second, &first), (&staging, &second)] {
                    check(&mut copies, to, from, &[(0, 0, 9)], "during a capture");
                    check(&mut copies, to, from, &window(100), "during a capture");
                }
                copies.prepare(device).unwrap();
                check(&mut copies, &first, &second, &window(100), "kernel during a capture");
            });
        });
        // SAFETY: the output is ours. A spoilt capture fails here.
        unsafe {
            cu!(cuStreamEndCapture(stream => usize, &mut graph => *mut usize));
            cu!(cuGraphDestroy(graph => usize));
        }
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
