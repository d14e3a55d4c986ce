//! The driver's own promises, and what only it can show of gpu-attr and gpu-mem.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::ptr::{null_mut, with_exposed_provenance, without_provenance};

use gpu_attr::MemoryKind::{LevelZeroDevice, LevelZeroHost, LevelZeroShared};
use gpu_attr::{Attributes, Backend, Error};
use gpu_mem::{Allocation, Copies, Device, Handle, Mapping};
use level_zero_sys::*;
use rankwire_core::{Copier, Fault, Token};
use test_gpu::isolated::{self, child};
use test_gpu::named;
use ze_test_driver::{Switch, counters, set};

macro_rules! ze {
    ($function:ident($($argument:expr),*)) => {{
        #[allow(clippy::undocumented_unsafe_blocks)]
        // SAFETY: the tests pass only live handles and memory of their own.
        let code = unsafe { (load().unwrap().$function)($($argument),*) };
        assert_eq!(code, ZE_RESULT_SUCCESS, stringify!($function));
    }};
}

fn query(address: usize, len: usize) -> Result<Attributes, Error> {
    gpu_attr::query(without_provenance(address), len)
}

fn device_memory(len: usize) -> Allocation {
    Allocation::new(&Device::open(Backend::LevelZero, 1).unwrap(), LevelZeroDevice, len).unwrap()
}

/// A context, its device and 100 bytes on that, made as an application would.
fn own_memory() -> (ze_context_handle_t, ze_device_handle_t, usize) {
    let (mut driver, mut device, mut context, mut memory) = Default::default();
    ze!(zeInit(0));
    ze!(zeDriverGet(&mut 1, &mut driver));
    ze!(zeDeviceGet(driver, &mut 1, &mut device));
    ze!(zeContextCreate(driver, &Default::default(), &mut context));
    ze!(zeMemAllocDevice(context, &Default::default(), 100, 0, device, &mut memory));
    (context, device, memory.addr())
}

fn start(copies: &mut Copies, to: &Allocation, from: &Allocation) {
    // SAFETY: each test calls `finish` before it touches or drops the memory.
    let (to, from) = unsafe { (to.span(), from.span()) };
    copies.copy(to, from, Token(0));
    copies.flush();
}

fn finish(copies: &mut Copies) -> Result<(), Fault> {
    let mut ended = Vec::new();
    while ended.is_empty() {
        copies.poll(&mut ended);
    }
    ended.remove(0).1
}

fn each_kind_is_known_from_inside_and_up_to_its_end() {
    let device = Device::open(Backend::LevelZero, 1).unwrap();
    for (kind, ordinal) in
        [(LevelZeroDevice, Some(1)), (LevelZeroHost, None), (LevelZeroShared, Some(1))]
    {
        let memory = Allocation::new(&device, kind, 1000).unwrap();
        let found = query(memory.address() + 10, 990).unwrap();
        assert_eq!((found.kind(), found.device(), found.is_device()), (kind, ordinal, true));
        assert_eq!((found.base(), found.size()), (memory.address(), 1000));
        let beyond = query(memory.address() + 10, 991);
        assert!(matches!(beyond, Err(Error::OutOfBounds { available: 990, .. })), "{beyond:?}");
    }
    assert_eq!((counters().contexts, counters().live_bytes), (1, 0));
}

fn a_reused_address_has_a_new_id() {
    let [old, new] = [100, 200].map(|len| *device_memory(len).attributes());
    assert_eq!(old.base(), new.base());
    assert!(old.id().is_some() && new.id().is_some() && old.id() != new.id());
}

fn ids_that_are_addresses_are_withheld() {
    set(Switch::AddressIds, true);
    assert_eq!(device_memory(100).attributes().id(), None);
}

fn where_small_allocations_are_pooled_only_those_lack_an_id() {
    set(Switch::PoolSmallAllocations, true);
    let (context, device, first) = own_memory();
    // SAFETY: the context is never destroyed.
    let own = unsafe { Device::from_level_zero(context.addr(), device.addr()) }.unwrap();
    let users = |len| {
        let mut memory = null_mut();
        ze!(zeMemAllocDevice(context, &Default::default(), len, 0, device, &mut memory));
        query(memory.addr(), len).unwrap().id()
    };
    assert_eq!([query(first, 1).unwrap().id(), users(100), users(2 << 20)], [None; 3]);
    let ours = |kind| Allocation::new(&own, kind, 100).unwrap().attributes().id();
    let mut ids = vec![users((2 << 20) + 1), users(8 << 20)];
    ids.extend([LevelZeroDevice, LevelZeroDevice, LevelZeroShared].map(ours));
    let distinct: std::collections::HashSet<_> = ids.iter().flatten().collect();
    assert_eq!(distinct.len(), ids.len(), "{ids:?}");
}

fn a_neural_processor_is_no_gpu() {
    set(Switch::NpuFirst, true);
    let names: Vec<_> = Device::list()
        .into_iter()
        .filter(|it| it.backend == Backend::LevelZero)
        .map(|it| it.name)
        .collect();
    assert_eq!(names, ["Test GPU 0", "Test GPU 1"]);
    assert_eq!(device_memory(1).attributes().device(), Some(1));
}

/// The number that the exporter's driver put first in its handle.
fn exporters_number(handle: &Handle) -> i32 {
    const DRIVERS_PART: usize = 32;
    i32::from_ne_bytes(handle.0[DRIVERS_PART..][..4].try_into().unwrap())
}

fn a_descriptor_may_arrive_under_the_number_that_it_had_in_the_exporter() {
    let memory = device_memory(3);
    memory.write(0, b"abc").unwrap();
    let export = gpu_mem::export(memory.attributes()).unwrap();
    // A driver closes its descriptor when the handle is put, and the number is soon used again.
    let other = std::fs::File::open("/dev/null").unwrap();
    // SAFETY: the driver only ever closes that number.
    assert!(unsafe { libc::dup2(other.as_raw_fd(), exporters_number(&export.handle)) } >= 0);
    let mut importer = child("import_under_the_same_number");
    importer.arg(hex::encode(export.handle.0)).stdin(export.fd.unwrap());
    assert!(importer.status().unwrap().success());
}

fn import_under_the_same_number() {
    let handle = Handle(hex::decode(isolated::argument()).unwrap().try_into().unwrap());
    // SAFETY: this process has opened nothing yet, and never closes the copy.
    let fd = unsafe { BorrowedFd::borrow_raw(libc::dup2(0, exporters_number(&handle))) };
    let (device, mut bytes) = (Device::open(Backend::LevelZero, 1).unwrap(), [0_u8; 3]);
    // SAFETY: the parent keeps its three bytes until this process has ended.
    unsafe {
        let mapping = Mapping::open(&device, &handle, Some(fd)).unwrap();
        let to = bytes.as_mut_ptr().expose_provenance();
        gpu_mem::copy_now(&device, to, mapping.address(), 3).unwrap();
    }
    assert_eq!(&bytes, b"abc");
}

fn a_context_is_known_only_while_it_is_registered() {
    let (context, device, memory) = own_memory();
    assert_eq!(query(memory, 1), Ok(Attributes::HOST));
    // SAFETY: the context is never destroyed.
    let [first, second] =
        [(); 2].map(|()| unsafe { gpu_attr::level_zero::register(context.cast(), device.cast()) });
    drop(first);
    assert_eq!(query(memory, 1).unwrap().context(), context.addr());
    drop(second);
    assert_eq!(query(memory, 1), Ok(Attributes::HOST));
}

fn an_unregistered_context_is_found_on_a_driver_that_looks_across_contexts() {
    set(Switch::GlobalPointers, true);
    load().unwrap();
    assert_eq!((gpu_attr::query(&0, 1), counters().contexts), (Ok(Attributes::HOST), 0));
    assert_eq!(query(own_memory().2, 100).unwrap().kind(), LevelZeroDevice);
}

fn without_devices_everything_is_host_and_no_context_is_made() {
    set(Switch::NoDevices, true);
    assert!(Device::open(Backend::LevelZero, 0).is_err());
    assert_eq!((gpu_attr::query(&0, 1), counters().contexts), (Ok(Attributes::HOST), 0));
}

fn after_the_applications_failed_start_everything_is_host() {
    // By the variable, since `set` would keep the driver loaded after the loader has dropped it.
    // SAFETY: this process has one thread, and `zeInit` needs no set-up.
    unsafe {
        std::env::set_var(ze_test_driver::SWITCHES_VARIABLE, Switch::RefuseInit.name());
        assert_ne!((load().unwrap().zeInit)(0), ZE_RESULT_SUCCESS);
    }
    assert_eq!(gpu_attr::query(&0, 1), Ok(Attributes::HOST));
    assert!(Device::open(Backend::LevelZero, 0).is_err());
}

fn bytes_cross_from_the_users_context_which_can_then_be_destroyed() {
    let (context, device, _) = own_memory();
    // SAFETY: the context is destroyed after all that is made from it.
    let own = unsafe { Device::from_level_zero(context.addr(), device.addr()) }.unwrap();
    let (here, there) = (Allocation::new(&own, LevelZeroDevice, 3).unwrap(), device_memory(3));
    let (mut copies, mut bytes) = (Copies::new(), [0; 3]);
    here.write(0, b"abc").unwrap();
    start(&mut copies, &there, &here);
    finish(&mut copies).unwrap();
    there.read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"abc");
    drop((here, own));
    ze!(zeContextDestroy(context));
    let third = device_memory(3);
    start(&mut copies, &third, &there);
    finish(&mut copies).unwrap();
}

fn a_held_copy_is_not_reported() {
    let (to, from, mut copies) = (device_memory(8), device_memory(8), Copies::new());
    set(Switch::HoldCopies, true);
    start(&mut copies, &to, &from);
    let mut ended = Vec::new();
    (0..20).for_each(|_| copies.poll(&mut ended));
    set(Switch::HoldCopies, false);
    assert!(ended.is_empty());
    finish(&mut copies).unwrap();
}

fn refusals_come_back_as_errors() {
    let (to, from, mut copies) = (device_memory(8), device_memory(8), Copies::new());
    let export = gpu_mem::export(from.attributes()).unwrap();
    // SAFETY: `from` outlives the mappings.
    let open = || unsafe {
        Mapping::open(to.device(), &export.handle, export.fd.as_ref().map(AsFd::as_fd))
    };
    assert_eq!(open().map(|_mapping| counters().ipc_mappings), Ok(1));
    use Switch::*;
    for switch in [RefuseAllocation, RefuseCopy, RefuseIpcExport, RefuseIpcOpen] {
        set(switch, true);
    }
    assert!(Allocation::new(to.device(), LevelZeroHost, 8).is_err());
    assert!(gpu_mem::export(from.attributes()).is_err() && open().is_err());
    start(&mut copies, &to, &from);
    assert!(finish(&mut copies).is_err());
    assert_eq!(counters().ipc_mappings, 0);
}

fn memory_above_4_gib_works_and_a_list_waits_for_its_event() {
    const LEN: usize = (4 << 30) + 8;
    let (context, device, _) = own_memory();
    let (mut memory, mut list, mut pool, mut go, mut done) = Default::default();
    ze!(zeMemAllocDevice(context, &Default::default(), LEN, 0, device, &mut memory));
    ze!(zeCommandListCreateImmediate(context, device, &Default::default(), &mut list));
    let two = ze_event_pool_desc_t { count: 2, ..Default::default() };
    ze!(zeEventPoolCreate(context, &two, 0, null_mut(), &mut pool));
    ze!(zeEventCreate(pool, &Default::default(), &mut go));
    ze!(zeEventCreate(pool, &ze_event_desc_t { index: 1, ..Default::default() }, &mut done));
    let (last, sent, mut got) = (memory.wrapping_byte_add(LEN - 8), 7u64, 0u64);
    let (from, to, none) = ((&raw const sent).cast(), (&raw mut got).cast(), null_mut());
    ze!(zeCommandListAppendMemoryCopy(list, last, from, 8, none, 0, null_mut()));
    ze!(zeCommandListAppendWaitOnEvents(list, 1, &mut go));
    ze!(zeCommandListAppendMemoryCopy(list, to, last, 8, none, 0, null_mut()));
    ze!(zeCommandListAppendSignalEvent(list, done));
    // SAFETY: the event is alive.
    let early = unsafe { (load().unwrap().zeEventHostSynchronize)(done, 5_000_000) };
    assert_eq!(early, ZE_RESULT_NOT_READY);
    ze!(zeEventHostSignal(go));
    ze!(zeEventHostSynchronize(done, u64::MAX));
    assert_eq!(got, 7);
}

fn the_cpu_faults_on_device_memory() {
    const SIGSEGV: i32 = 11;
    assert_eq!(child("touch").status().unwrap().signal(), Some(SIGSEGV));
}

fn touch() {
    let memory = device_memory(1);
    // SAFETY: none; this process exists to fault here.
    unsafe { with_exposed_provenance::<u8>(memory.address()).read_volatile() };
}

fn main() {
    // SAFETY: no thread has started.
    unsafe { ze_test_driver::install() };
    let tests = named![
        each_kind_is_known_from_inside_and_up_to_its_end,
        a_reused_address_has_a_new_id,
        ids_that_are_addresses_are_withheld,
        where_small_allocations_are_pooled_only_those_lack_an_id,
        a_neural_processor_is_no_gpu,
        a_descriptor_may_arrive_under_the_number_that_it_had_in_the_exporter,
        a_context_is_known_only_while_it_is_registered,
        an_unregistered_context_is_found_on_a_driver_that_looks_across_contexts,
        without_devices_everything_is_host_and_no_context_is_made,
        bytes_cross_from_the_users_context_which_can_then_be_destroyed,
        after_the_applications_failed_start_everything_is_host,
        a_held_copy_is_not_reported,
        refusals_come_back_as_errors,
        memory_above_4_gib_works_and_a_list_waits_for_its_event,
        the_cpu_faults_on_device_memory
    ];
    isolated::main(tests, named![touch, import_under_the_same_number], || load().is_ok());
}
