//! Trials of when our kernels are loaded. Each runs in a fresh process, where neither we nor the
//! driver have set anything up.

use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use gpu_attr::{Attributes, Backend};
use gpu_mem::{Copies, Device, Fence, Strided};
use rankwire_core::{Copier, Span, Token};

use super::user::{self, Pushed, Spinner, cu};
use crate::rig::{self, Buffer, finish, run};
use crate::{Trials, named};

pub const TRIALS: Trials = named![
    kernels_arrive_with_the_first_copies_in_an_idle_context,
    first_copies_pass_a_spinning_kernel,
    first_copies_pass_a_kernel_spinning_on_its_own_stream,
    first_staging_copies_pass_a_kernel_that_fills_the_gpu,
    staging_passes_a_kernel_that_fills_the_gpu_once_ours_are_loaded,
    first_copies_spoil_no_capture,
];

fn in_child(case: &str) {
    rig::run_child(&["spin", case], Stdio::null());
}

fn kernels_arrive_with_the_first_copies_in_an_idle_context(_: &Device) {
    in_child("idle");
}

fn first_copies_pass_a_spinning_kernel(_: &Device) {
    in_child("default");
}

fn first_copies_pass_a_kernel_spinning_on_its_own_stream(_: &Device) {
    in_child("own");
}

fn first_staging_copies_pass_a_kernel_that_fills_the_gpu(_: &Device) {
    in_child("full");
}

fn staging_passes_a_kernel_that_fills_the_gpu_once_ours_are_loaded(_: &Device) {
    in_child("full-loaded");
}

fn first_copies_spoil_no_capture(_: &Device) {
    in_child("capture");
}

type Memory = Span<Attributes>;

pub fn child(arguments: &[&str]) {
    let _watchdog = rig::watchdog(format!("the child for {arguments:?}"));
    let device = Device::open(Backend::Cuda, 0).unwrap();
    let _pushed = Pushed::new(device.context());
    let buffers = [(); 2].map(|()| user::device_memory(1 << 20));
    match arguments[0] {
        "idle" => exchange(buffers),
        "default" => pass_spinner(0, false, buffers),
        "own" => pass_spinner(user::stream(false), false, buffers),
        "full" => pass_spinner(0, true, buffers),
        "full-loaded" => {
            device.load_kernels();
            pass_spinner(0, true, buffers);
        }
        _ => capture(&device, buffers),
    }
}

/// Makes two copies, for each of which the driver would take a call.
fn copies_by_kernel(copies: &mut Copies, [to, from]: [Memory; 2]) -> bool {
    let before = copies.counts().driver_calls;
    run(copies, &[(to.part(0, 8), from.part(0, 8)), (to.part(16, 9), from.part(32, 9))]);
    copies.counts().driver_calls == before + 1
}

/// Older drivers cannot tell whether a context is idle.
fn loads_unasked() -> bool {
    user::driver_has("cuCtxRecordEvent")
}

fn exchange(buffers: [Memory; 2]) {
    let (mut copies, start) = (Copies::new(), Instant::now());
    let by_kernel = (0..3).any(|_| copies_by_kernel(&mut copies, buffers));
    assert_eq!(by_kernel, loads_unasked(), "the copy kernel, after {:?}", start.elapsed());
    assert_eq!(copies.can_reduce(&buffers[0]), by_kernel, "the reduction kernel");
    let elsewhere = thread::spawn(move || copies_by_kernel(&mut Copies::new(), buffers));
    assert_eq!(elsewhere.join().unwrap(), by_kernel, "another thread's copier");
}

fn pass_spinner(stream: usize, fill_gpu: bool, [first, second]: [Memory; 2]) {
    let managed = user::managed_memory(1 << 20);
    let spinner = Spinner::start(stream, fill_gpu);
    let mut copies = Copies::new();
    // SAFETY: the copier outlives the span's use.
    let (staging, heap) =
        (unsafe { copies.staging(1 << 20) }.unwrap(), Buffer::heap(vec![0; 1 << 20]));
    let mut routes = vec![("upload", first, staging), ("download", staging, first)];
    routes.extend([("pageable download", heap.span, first), ("pageable upload", first, heap.span)]);
    if !fill_gpu {
        routes.extend([("device copy", second, first), ("managed upload", managed, staging)]);
    }
    // Long enough for several attempts at loading.
    let until = Instant::now() + Duration::from_millis(if fill_gpu { 0 } else { 300 });
    let mut again = true;
    while again {
        for &(name, to, from) in &routes {
            let windows = [(64, 8, 0), (64, 8, 1), (64, 4096, 0), (64, 4096, 1)];
            let lone = [4096, 1, 7, 1 << 20].map(|len| (1, len, 0));
            for (count, len, growth) in lone.into_iter().chain(windows) {
                let part = |at: usize| [to, from].map(|end| end.part(at * 8192, len + at * growth));
                run(&mut copies, &(0..count).map(|at| part(at).into()).collect::<Vec<_>>());
                let what = format!("{name} of {count} x {len} bytes, growing by {growth},");
                spinner.assert_not_waited_for(&what);
            }
            if !fill_gpu {
                let column = Strided { span: from, block: 8, stride: 64, count: 8192 };
                copies.copy_strided(Strided::contiguous(to.part(0, 65_536)), column, Token(0));
                finish(&mut copies, 1, name);
                assert!(!copies.can_reduce(&first), "a kernel was loaded in a busy context");
                spinner.assert_not_waited_for(&format!("strided {name}"));
            }
        }
        again = Instant::now() < until;
    }
    staging.write(&[1; 4096]);
    run(&mut copies, &[(spinner.release, staging.part(0, 4096))]);
    // SAFETY: a context is current.
    unsafe { cu!(cuCtxSynchronize()) };
    spinner.assert_not_waited_for("the releasing upload");

    let deadline = Instant::now() + Duration::from_secs(20);
    while loads_unasked() && !copies_by_kernel(&mut copies, [second, first]) {
        assert!(Instant::now() < deadline, "the kernel was not loaded once the context was idle");
    }
}

/// A blocking stream's capture is safe from any thread, and any capture from threads of ours.
fn capture(device: &Device, buffers: [Memory; 2]) {
    const GLOBAL: u32 = 0;
    let captured = user::device_memory(8).address();
    for (blocking, load) in [(true, false), (false, false), (false, true)] {
        let (stream, mut graph) = (user::stream(blocking), 0);
        // SAFETY: the stream and the memory are live.
        unsafe {
            cu!(cuStreamBeginCapture_v2(stream => usize, GLOBAL => u32));
            cu!(cuMemsetD8Async(captured => usize, 1 => u8, 8 => usize, stream => usize));
            assert!(Fence::after_stream(device.context(), stream).is_err(), "a fence in a capture");
        }
        let mut copies = Copies::new();
        let work = || {
            let _pushed = blocking.then(|| Pushed::new(device.context()));
            if load {
                copies.prepare(device).unwrap();
            }
            // SAFETY: the copier outlives the span's use.
            let staging = unsafe { copies.staging(4096) }.unwrap();
            run(&mut copies, &[(buffers[0].part(0, 9), staging.part(0, 9))]);
            run(&mut copies, &[(staging, buffers[0].part(0, 4096))]);
            (copies_by_kernel(&mut copies, buffers), copies.can_reduce(&buffers[0]))
        };
        let loaded = thread::scope(|scope| scope.spawn(work).join().unwrap());
        assert_eq!(loaded, (load, load), "kernels during a capture; blocking: {blocking}");
        // SAFETY: the output is ours. A spoilt capture fails here.
        unsafe {
            cu!(cuStreamEndCapture(stream => usize, &mut graph => *mut usize));
            cu!(cuGraphDestroy(graph => usize));
        }
    }
}
