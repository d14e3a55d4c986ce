//! The runtime's own promises, and what only it can show of gpu-attr and gpu-mem.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::ptr::{with_exposed_provenance, without_provenance};
use std::time::Duration;

use gpu_attr::MemoryKind::{HipDevice, HipManaged, HipPinned};
use gpu_attr::{Attributes, Backend, Error};
use gpu_mem::{Allocation, Copies, Device, Rect, Stream};
use hip_sys::*;
use hip_test_runtime::{CONTROLS, install};
use rankwire_core::{Copier, Fault, Span, Token};
use test_gpu::isolated::{self, child};
use test_gpu::{Switch, named};

macro_rules! hip {
    ($function:ident($($argument:expr),*)) => {{
        install();
        #[allow(clippy::undocumented_unsafe_blocks)]
        // SAFETY: the tests pass only live handles and memory of their own.
        let code = unsafe { (load().unwrap().$function)($($argument),*) };
        assert_eq!(code, hipSuccess, stringify!($function));
    }};
}

fn query(address: usize, len: usize) -> Result<Attributes, Error> {
    gpu_attr::query(without_provenance(address), len)
}

fn open(ordinal: u32) -> Device {
    install();
    Device::open(Backend::Hip, ordinal).unwrap()
}

fn device_memory(len: usize) -> Allocation {
    Allocation::new(&open(1), HipDevice, len).unwrap()
}

/// Device memory, allocated as an application would.
fn own_memory(len: usize) -> usize {
    let mut address = 0;
    hip!(hipMalloc(&mut address, len));
    address
}

fn span(memory: &Allocation) -> Span<Attributes> {
    // SAFETY: each test waits for its copies before it touches or drops the memory.
    unsafe { memory.span() }
}

fn copy(copies: &mut Copies, to: Span<Attributes>, from: Span<Attributes>) -> Result<(), Fault> {
    copies.copy(to, from, Token(0));
    copies.flush();
    finish(copies)
}

fn finish(copies: &mut Copies) -> Result<(), Fault> {
    let mut ended = Vec::new();
    while ended.is_empty() {
        copies.poll(&mut ended);
    }
    ended.remove(0).1
}

fn each_kind_is_known_from_inside_and_up_to_its_end() {
    for (kind, is_device) in [(HipDevice, true), (HipManaged, true), (HipPinned, false)] {
        let memory = Allocation::new(&open(1), kind, 1000).unwrap();
        let found = query(memory.address() + 10, 990).unwrap();
        assert_eq!((found.kind(), found.device(), found.is_device()), (kind, Some(1), is_device));
        assert_eq!((found.base(), found.size()), (memory.address(), 1000));
        let beyond = query(memory.address() + 10, 991);
        assert!(matches!(beyond, Err(Error::OutOfBounds { available: 990, .. })), "{beyond:?}");
    }
    assert_eq!((CONTROLS.counters().contexts, CONTROLS.counters().live_bytes), (1, 0));
}

fn registered_memory_has_its_own_bounds() {
    let pages = vec![0_u8; 1000];
    let start = pages.as_ptr().addr();
    hip!(hipHostRegister(start, 1000, 0));
    let found = query(start + 10, 990).unwrap();
    assert_eq!((found.kind(), found.base(), found.size()), (HipPinned, start, 1000));
}

fn an_allocation_may_be_longer_than_4_gib() {
    const LEN: usize = (4 << 30) + 8;
    assert_eq!(query(own_memory(LEN) + 8, 4 << 30).unwrap().size(), LEN);
}

fn a_reused_address_has_a_new_id() {
    let [old, new] = [100, 200].map(|len| *device_memory(len).attributes());
    assert_eq!(old.base(), new.base());
    assert!(old.id().is_some() && new.id().is_some() && old.id() != new.id());
}

fn a_range_over_several_mappings_has_no_id_and_no_handle() {
    const LEN: usize = 1 << 20;
    // Managed allocations get neighbouring addresses, which are then used again.
    drop([LEN; 16].map(|len| Allocation::new(&open(0), HipManaged, len).unwrap()));
    let starts: Vec<_> = (0..16).map(|_| own_memory(LEN)).collect();
    let first = *starts.iter().find(|&start| starts.contains(&(start + LEN))).expect("neighbours");
    let found = query(first + LEN - 1, 2).unwrap();
    assert_eq!(
        (found.kind(), found.base(), found.size(), found.id()),
        (HipDevice, first, 2 * LEN, None)
    );
    assert!(gpu_mem::export(&found).is_err());
}

fn memory_of_another_client_of_rocr_has_no_id_and_no_handle() {
    let address = own_memory(100);
    CONTROLS.set(Switch::ForeignMemory, true);
    let found = query(address + 10, 50).unwrap();
    assert_eq!(
        (found.kind(), found.base(), found.size(), found.id()),
        (HipDevice, address + 10, 50, None)
    );
    assert!(gpu_mem::export(&found).is_err());
}

fn a_query_does_not_start_the_runtime() {
    install();
    assert_eq!(gpu_attr::query(&0, 1), Ok(Attributes::HOST));
    assert!(!load().unwrap().has_started());
    assert_eq!(query(own_memory(100), 100).unwrap().kind(), HipDevice);
}

fn a_runtime_that_is_loaded_after_the_first_query_is_found() {
    gpu_attr::hip::watch();
    assert_eq!(gpu_attr::query(&0, 1), Ok(Attributes::HOST));
    assert!(already_loaded().is_none());
    assert_eq!(query(own_memory(100), 100).unwrap().kind(), HipDevice);
}

fn without_devices_everything_is_host() {
    CONTROLS.set(Switch::NoDevices, true);
    let fault = Device::open(Backend::Hip, 0).unwrap_err();
    assert!(fault.to_string().contains("HIP_VISIBLE_DEVICES"), "{fault}");
    assert_eq!((gpu_attr::query(&0, 1), Device::count(Backend::Hip)), (Ok(Attributes::HOST), 0));
}

fn devices_without_serial_numbers_are_told_apart() {
    assert_ne!(open(0).uuid(), open(1).uuid());
}

fn the_threads_device_capture_mode_and_last_error_are_left_alone() {
    let (to, from) = (device_memory(8), device_memory(8));
    copy(&mut Copies::new(), span(&to), span(&from)).unwrap();
    assert_eq!(gpu_attr::query(&0, 1), Ok(Attributes::HOST));
    assert!(Allocation::new(to.device(), HipDevice, 1 << 50).is_err());
    let (mut device, mut mode) = (-1, 0);
    hip!(hipGetLastError());
    hip!(hipGetDevice(&mut device));
    hip!(hipThreadExchangeStreamCaptureMode(&mut mode));
    assert_eq!((device, mode), (0, 0));
}

fn a_copy_with_pageable_memory_blocks_nobody_and_is_not_reported_early() {
    let (from, mut copies, mut bytes) = (device_memory(3), Copies::new(), [0_u8; 3]);
    from.write(0, b"abc").unwrap();
    // SAFETY: the array is not touched until the copy has ended.
    let to =
        unsafe { Span::new(bytes.as_mut_ptr().expose_provenance(), 3, false, Attributes::HOST) };
    CONTROLS.set(Switch::HoldCopies, true);
    copies.copy(to, span(&from), Token(0));
    copies.flush();
    let mut ended = Vec::new();
    (0..20).for_each(|_| copies.poll(&mut ended));
    CONTROLS.set(Switch::HoldCopies, false);
    assert!(ended.is_empty());
    finish(&mut copies).unwrap();
    assert_eq!(&bytes, b"abc");
}

fn a_range_stays_pinned_until_its_last_lane_is_gone() {
    let (memory, mut first, mut second) = (device_memory(8), Copies::new(), Copies::new());
    // SAFETY: `first` owns the pages, and outlives `second`.
    let staging = unsafe {
        let staging = first.staging(8).unwrap();
        second.pin(staging.address(), 8).unwrap();
        staging
    };
    copy(&mut second, staging, span(&memory)).unwrap();
    copy(&mut first, staging, span(&memory)).unwrap();
    drop(second);
    assert_eq!(query(staging.address(), 8).unwrap().kind(), HipPinned);
    drop(first);
    assert_eq!(query(staging.address(), 8), Ok(Attributes::HOST));
}

/// How many calls it takes to gather every other byte of device 1's memory on `ordinal`.
fn calls_to_gather_on(ordinal: u32) -> u64 {
    const COUNT: usize = 100;
    let (from, mut copies) = (device_memory(2 * COUNT), Copies::new());
    let to = Allocation::new(&open(ordinal), HipDevice, COUNT).unwrap();
    from.write(0, &std::array::from_fn::<u8, { 2 * COUNT }, _>(|at| at as u8)).unwrap();
    (0..COUNT)
        .for_each(|at| copies.copy(span(&to).part(at, 1), span(&from).part(2 * at, 1), Token(0)));
    copies.flush();
    finish(&mut copies).unwrap();
    let mut found = [0; COUNT];
    to.read(0, &mut found).unwrap();
    assert_eq!(found, std::array::from_fn(|at| 2 * at as u8));
    copies.counts().driver_calls
}

fn small_copies_share_a_kernel_unless_they_leave_its_device() {
    assert_eq!([1, 0].map(calls_to_gather_on), [1, 100]);
}

fn without_a_compiler_each_copy_is_a_call() {
    CONTROLS.set(Switch::RefuseCompiling, true);
    assert_eq!(calls_to_gather_on(1), 100);
}

fn the_kernels_source_copies_rectangles_of_any_alignment() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("copy_on_cpu");
    let mut compile = Command::new("c++");
    compile.args([
        "-Wall",
        "-Werror",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ]);
    compile
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/copy_on_cpu.cpp"))
        .arg("-o")
        .arg(&program);
    assert!(
        compile.status().unwrap().success() && Command::new(program).status().unwrap().success()
    );
}

fn refusals_come_back_as_errors() {
    let (to, from) = (device_memory(8), device_memory(8));
    for switch in [Switch::RefuseAllocation, Switch::RefuseCopy, Switch::RefuseIpcExport] {
        CONTROLS.set(switch, true);
    }
    assert!(Allocation::new(to.device(), HipPinned, 8).is_err());
    assert!(gpu_mem::export(from.attributes()).is_err());
    assert!(copy(&mut Copies::new(), span(&to), span(&from)).is_err());
}

fn the_applications_streams_are_adopted_unless_they_differ_by_thread() {
    let (device, mut own) = (open(0), 0);
    hip!(hipStreamCreateWithPriority(&mut own, hipStreamNonBlocking, 0));
    // SAFETY: none of these streams is destroyed.
    let adopt = |handle| unsafe { Stream::from_hip(&device, handle) };
    for handle in [own, 0, hipStreamLegacy] {
        let stream = adopt(handle).unwrap();
        let [go, done] = [(); 2].map(|()| stream.flag().unwrap());
        // SAFETY: the flags live until the stream has passed them.
        unsafe { stream.wait(&*go).and(stream.signal(&*done)) }.unwrap();
        assert_eq!(done.is_set(), Ok(false));
        go.set();
        device.synchronize().unwrap();
        assert_eq!(done.is_set(), Ok(true));
    }
    assert!(adopt(hipStreamPerThread).is_err());
}

fn rows_of_managed_memory_are_queued_without_waiting_for_the_stream() {
    let stream = Stream::new(&open(0)).unwrap();
    let [to, from] = [HipManaged, HipPinned].map(|it| Allocation::new(&open(0), it, 4).unwrap());
    from.write(0, b"abcd").unwrap();
    let ends = Rect { to: to.address(), from: from.address(), ..Rect::default() };
    let rows = Rect { to_pitch: 2, from_pitch: 1, width: 1, height: 2, ..ends };
    let (go, mut found) = (stream.flag().unwrap(), [0; 4]);
    std::thread::scope(|scope| {
        let (queued, is_queued) = std::sync::mpsc::channel();
        let (stream, go) = (&stream, &*go);
        // SAFETY: the flag and the memory live until the device is idle.
        scope.spawn(move || queued.send(unsafe { stream.wait(go).and(stream.copy(&[rows])) }));
        let outcome = is_queued.recv_timeout(Duration::from_secs(10));
        go.set();
        assert_eq!(outcome, Ok(Ok(())));
    });
    open(0).synchronize().unwrap();
    to.read(0, &mut found).unwrap();
    assert_eq!(&found, b"a\0b\0");
}

fn nothing_is_signalled_on_a_capturing_stream() {
    let stream = Stream::new(&open(0)).unwrap();
    type Begin = extern "C" fn(usize, u32) -> Status;
    // SAFETY: this is its type.
    let begin = unsafe { CONTROLS.load().get::<Begin>("hipStreamBeginCapture") }.unwrap();
    assert_eq!((begin(stream.handles().1, 0), stream.is_capturing()), (hipSuccess, Ok(true)));
    // SAFETY: nothing is queued.
    assert!(unsafe { stream.signal(&*stream.flag().unwrap()) }.is_err());
}

fn large_spare_relays_are_given_back() {
    let stream = Stream::new(&open(0)).unwrap();
    drop([100 << 20; 4].map(|len| stream.relay(len).unwrap()));
    assert!(CONTROLS.counters().live_bytes >= 400 << 20);
    gpu_mem::trim_relays();
    assert!(CONTROLS.counters().live_bytes <= 256 << 20);
}

fn the_cpu_faults_on_device_memory() {
    const SIGSEGV: i32 = 11;
    assert_eq!(child("touch").status().unwrap().signal(), Some(SIGSEGV));
}

fn touch() {
    // SAFETY: none; this process exists to fault here.
    unsafe { with_exposed_provenance::<u8>(own_memory(1)).read_volatile() };
}

fn main() {
    let tests = named![
        each_kind_is_known_from_inside_and_up_to_its_end,
        registered_memory_has_its_own_bounds,
        an_allocation_may_be_longer_than_4_gib,
        a_reused_address_has_a_new_id,
        a_range_over_several_mappings_has_no_id_and_no_handle,
        memory_of_another_client_of_rocr_has_no_id_and_no_handle,
        a_query_does_not_start_the_runtime,
        a_runtime_that_is_loaded_after_the_first_query_is_found,
        without_devices_everything_is_host,
        devices_without_serial_numbers_are_told_apart,
        the_threads_device_capture_mode_and_last_error_are_left_alone,
        a_copy_with_pageable_memory_blocks_nobody_and_is_not_reported_early,
        a_range_stays_pinned_until_its_last_lane_is_gone,
        small_copies_share_a_kernel_unless_they_leave_its_device,
        without_a_compiler_each_copy_is_a_call,
        the_kernels_source_copies_rectangles_of_any_alignment,
        refusals_come_back_as_errors,
        the_applications_streams_are_adopted_unless_they_differ_by_thread,
        rows_of_managed_memory_are_queued_without_waiting_for_the_stream,
        nothing_is_signalled_on_a_capturing_stream,
        large_spare_relays_are_given_back,
        the_cpu_faults_on_device_memory,
    ];
    isolated::main(tests, named![touch], || true);
}
