//! Classifies each kind of CUDA memory on a real GPU. Without one, the tests are ignored.

use std::ptr::{null_mut, without_provenance};

use cudarc::driver::sys;
use gpu_attr::{Attributes, Error, MemoryKind};
use libtest_mimic::{Arguments, Trial};

const LEN: usize = 100_003;

macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {{
        #[allow(clippy::undocumented_unsafe_blocks)]
        // SAFETY: the tests follow cuda.h, and pass only handles and memory of their own.
        let code = unsafe { sys::$function($($argument),*) };
        assert_eq!(code as u32, 0, "{} gave {code:?}", stringify!($function));
    }};
}

fn query(address: u64, len: usize) -> Result<Attributes, Error> {
    gpu_attr::query(without_provenance(address as usize), len)
}

fn enter() -> sys::CUcontext {
    let mut context = null_mut();
    cuda!(cuDevicePrimaryCtxRetain(&mut context, 0));
    cuda!(cuCtxSetCurrent(context));
    context
}

/// Asks from a thread that has no context.
fn expect(kind: MemoryKind, base: u64, len: usize) -> Attributes {
    let ask =
        move || [query(base, len), query(base + 77, len - 77), query(base + 77, len + (4 << 20))];
    let [whole, inner, beyond] = std::thread::spawn(ask).join().unwrap();
    let seen =
        format!("{len} bytes at {base:#x}: {whole:x?}, inside {inner:x?}, beyond {beyond:x?}");
    let found = whole.expect(&seen);
    assert_eq!((found.kind(), found.device()), (kind, Some(0)), "{seen}");
    assert_eq!((found.base(), found.size()), (base as usize, len), "{seen}");
    assert!(found.id().is_some() && inner == Ok(found), "{seen}");
    assert!(matches!(beyond, Err(Error::OutOfBounds { .. })), "{seen}");
    found
}

fn device_memory_gets_a_new_id_each_time() {
    let context = enter();
    let ids = [LEN, LEN, (4 << 30) + 512].map(|len| {
        let mut address = 0;
        cuda!(cuMemAlloc_v2(&mut address, len));
        let found = expect(MemoryKind::CudaDevice, address, len);
        assert_eq!(found.context(), context.addr());
        cuda!(cuMemFree_v2(address));
        found.id()
    });
    assert_ne!(ids[0], ids[1]);
}

fn managed_memory_is_device() {
    enter();
    let mut address = 0;
    cuda!(cuMemAllocManaged(&mut address, LEN, 1));
    assert!(expect(MemoryKind::CudaManaged, address, LEN).is_device());
}

fn pinned_memory_is_not_device() {
    enter();
    let mut pointer = null_mut();
    cuda!(cuMemHostAlloc(&mut pointer, LEN, 0));
    assert!(!expect(MemoryKind::CudaPinned, pointer as u64, LEN).is_device());
}

fn heap_memory_is_host_until_it_is_registered() {
    enter();
    let mut heap = vec![0u8; 2 << 20];
    let pages = heap.as_mut_ptr().map_addr(|address| address.next_multiple_of(1 << 16));
    assert_eq!(query(pages as u64, 1 << 20), Ok(Attributes::HOST));
    cuda!(cuMemHostRegister_v2(pages.cast(), 1 << 20, 0));
    expect(MemoryKind::CudaPinned, pages as u64, 1 << 20);
    cuda!(cuMemHostUnregister(pages.cast()));
    assert_eq!(query(pages as u64, 1 << 20), Ok(Attributes::HOST));
}

fn pool_memory_gets_a_new_id_each_time() {
    enter();
    let ids = [LEN; 2].map(|len| {
        let mut address = 0;
        cuda!(cuMemAllocAsync(&mut address, len, null_mut()));
        let found = expect(MemoryKind::CudaPool, address, len);
        cuda!(cuMemFreeAsync(address, null_mut()));
        found.id()
    });
    assert_ne!(ids[0], ids[1]);
}

fn virtual_memory_ends_at_its_first_hole() {
    const STEP: usize = 2 << 20;
    enter();
    let map = |address| {
        // `CUmemAllocationProp`, whose Rust form differs between cudarc's version features:
        // pinned, no handle type, on a device, number 0.
        let properties = [1u64, 1, 0, 0];
        let mut handle = 0;
        cuda!(cuMemCreate(&mut handle, STEP, properties.as_ptr().cast(), 0));
        cuda!(cuMemMap(address, STEP, 0, handle, 0));
        cuda!(cuMemRelease(handle));
    };
    let mut base = 0;
    cuda!(cuMemAddressReserve(&mut base, 4 * STEP, 0, 0, 0));
    let [first, second, fourth] = [0, 1, 3].map(|step| base + step * STEP as u64);
    [first, second, fourth].into_iter().for_each(map);

    let both = query(first + 1, 2 * STEP - 1).unwrap();
    let expected = (MemoryKind::CudaVirtual, base as usize, 2 * STEP);
    assert_eq!((both.kind(), both.base(), both.size()), expected);
    assert!(both.id().is_some() && both.id() != query(first, 1).unwrap().id());
    let across = query(first, 4 * STEP);
    let stops =
        matches!(across, Err(Error::OutOfBounds { available, .. }) if available == 2 * STEP);
    assert!(stops, "{across:?}");

    let old = expect(MemoryKind::CudaVirtual, second, STEP);
    cuda!(cuMemUnmap(second, STEP));
    map(second);
    assert_ne!(expect(MemoryKind::CudaVirtual, second, STEP).id(), old.id());
}

macro_rules! named {
    ($($test:ident),*) => { [$((stringify!($test), $test as fn())),*] };
}

fn main() {
    // Asking before CUDA starts must neither start it nor hide what is allocated later.
    assert_eq!(gpu_attr::query(&0, 1), Ok(Attributes::HOST));
    let has_gpu = gpu_attr::cuda::library().is_some() && {
        let mut count = 0;
        // SAFETY: the library is there, and these calls need no set-up.
        unsafe {
            assert_ne!(sys::cuDeviceGetCount(&mut count) as u32, 0, "a query started CUDA");
            sys::cuInit(0) as u32 == 0 && sys::cuDeviceGetCount(&mut count) as u32 == 0 && count > 0
        }
    };
    let tests = named![
        device_memory_gets_a_new_id_each_time,
        managed_memory_is_device,
        pinned_memory_is_not_device,
        heap_memory_is_host_until_it_is_registered,
        pool_memory_gets_a_new_id_each_time,
        virtual_memory_ends_at_its_first_hole
    ];
    let trials = tests.map(|(name, test)| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(!has_gpu)
    });
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.into()).exit()
}
