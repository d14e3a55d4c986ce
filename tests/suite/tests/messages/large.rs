//! Messages of many megabytes, and of more than four gigabytes.

use rankwire::{Backend, Communicator, MemoryKind, RawBuffer, Route};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup, TestBuffer, expect, pattern};

use crate::cuda_user::{Pushed, cu};
use crate::machine::has_memory;
use crate::{GIB, MIB, case};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        cases.push(in_host_memory(case!(2, more_than_four_gib_arrive).over(setup), 9));
    }
    for backend in BACKENDS {
        // The test driver's device memory is the machine's.
        let sized =
            |case, gib| if backend == Backend::Cuda { case } else { in_host_memory(case, gib) };
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            cases.push(sized(
                case!(backend, 2, a_gib_goes_between_host_pinned_and_device).over(setup),
                5,
            ));
        }
        for setup in [Setup::SharedMemory, Setup::Tcp] {
            cases.push(sized(
                case!(backend, 2, more_than_four_gib_of_device_memory_arrive).over(setup),
                9,
            ));
        }
    }
    cases.extend([
        case!(Backend::Cuda, 2, memory_that_cannot_be_exported_arrives_and_says_why),
        case!(Backend::Cuda, 2, virtual_memory_arrives_and_says_why),
        case!(Backend::LevelZero, 2, memory_that_cannot_be_exported_arrives_and_says_why)
            .env("TEST_GPU", "refuse-ipc-export"),
    ]);
    cases
}

fn in_host_memory(case: Case, gib: usize) -> Case {
    // Most of the time goes to page faults, of which huge pages spare `malloc`'s share.
    let case = case.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    case.only_if(has_memory(gib * GIB)).alone().timeout(300)
}

/// Sends the first `len` bytes, which rank 0 has filled from `seed`.
fn transfer(
    world: &Communicator,
    buffer: &TestBuffer,
    len: usize,
    seed: u64,
    what: &str,
) -> rankwire::Status {
    let status = if world.rank() == 0 {
        world.send(&buffer.part(..len), 1, 0).unwrap()
    } else {
        let status = world.recv(&mut buffer.part(..len), 0, 0).unwrap();
        buffer.expect(..len, seed, what);
        status
    };
    expect!(status.bytes() == len, "{what}: {status:?}");
    status
}

fn fill_and_transfer(
    world: &Communicator,
    gpu: Option<&Gpu>,
    kind: Kind,
    len: usize,
) -> rankwire::Status {
    let buffer = TestBuffer::new(gpu, kind, len);
    if world.rank() == 0 {
        buffer.fill(.., 1);
    }
    transfer(world, &buffer, len, 1, &format!("{len} B of {kind}"))
}

fn more_than_four_gib_arrive(world: &Communicator) {
    fill_and_transfer(world, None, Kind::Host, 4 * GIB + 1);
}

fn more_than_four_gib_of_device_memory_arrive(world: &Communicator, gpu: &Gpu) {
    fill_and_transfer(world, Some(gpu), gpu.device_kind(), 4 * GIB + 1);
}

fn a_gib_goes_between_host_pinned_and_device(world: &Communicator, gpu: &Gpu) {
    let pinned = gpu.backend().description().host_memory;
    let kinds = [Kind::Host, Kind::Gpu(pinned), gpu.device_kind()];
    let filled = |(kind, seed)| {
        let buffer = gpu.buffer(kind, GIB);
        buffer.fill(.., seed);
        buffer
    };
    let sources: Vec<_> =
        kinds.into_iter().zip(0..).filter(|_| world.rank() == 0).map(filled).collect();
    for to in kinds {
        let target = (world.rank() == 1).then(|| gpu.buffer(to, GIB));
        for (index, from) in kinds.into_iter().enumerate() {
            let buffer = target.as_ref().unwrap_or_else(|| &sources[index]);
            transfer(world, buffer, GIB, index as u64, &format!("{from}>{to}"));
        }
    }
}

fn memory_that_cannot_be_exported_arrives_and_says_why(world: &Communicator, gpu: &Gpu) {
    for kind in gpu.kinds().into_iter().filter(|kind| kind.is_device()) {
        fill_and_transfer(world, Some(gpu), kind, 8);
        let status = fill_and_transfer(world, Some(gpu), kind, 64 * MIB);
        let is_opaque = gpu.backend() == Backend::LevelZero
            || matches!(kind, Kind::CudaSlice | Kind::Gpu(MemoryKind::CudaManaged));
        let is_ipc = status.route() == Route::Ipc;
        expect!(if is_ipc { !is_opaque } else { explains(&status) }, "{kind}: {status:?}");
    }
}

/// Memory of CUDA's virtual memory calls, with no handle type, which lives as long as the process.
fn virtual_memory(len: usize) -> usize {
    // `CUmemAllocationProp`: pinned, on a device, number 0. `CUmemAccessDesc`: the same, writable.
    let (properties, access) = ([1_u64, 1, 0, 0], [1_u32, 0, 3]);
    let (mut address, mut handle) = (0, 0);
    // SAFETY: the outputs are ours, and the arrays have the layouts of those structs.
    unsafe {
        cu!(cuMemAddressReserve(&mut address => *mut usize, len => usize, 0 => usize, 0 => usize, 0 => u64));
        cu!(cuMemCreate(&mut handle => *mut u64, len => usize, properties.as_ptr() => *const u64, 0 => u64));
        cu!(cuMemMap(address => usize, len => usize, 0 => usize, handle => u64, 0 => u64));
        cu!(cuMemSetAccess(address => usize, len => usize, access.as_ptr() => *const u32, 1 => usize));
    }
    address
}

fn virtual_memory_arrives_and_says_why(world: &Communicator, gpu: &Gpu) {
    let _context = Pushed::new(gpu.device().raw_context().addr());
    let address = virtual_memory(64 * MIB);
    for len in [8, 64 * MIB] {
        let (expected, mut found) = (pattern(len as u64, len), vec![0_u8; len]);
        // SAFETY: the range is mapped for good, and the copies fit it and their vectors.
        let status = unsafe {
            let mut buffer = RawBuffer::new(std::ptr::with_exposed_provenance::<u8>(address), len);
            let status = if world.rank() == 0 {
                cu!(cuMemcpyHtoD_v2(address => usize, expected.as_ptr() => *const u8, len => usize));
                cu!(cuCtxSynchronize());
                world.send(&buffer, 1, 0).unwrap()
            } else {
                world.recv(&mut buffer, 0, 0).unwrap()
            };
            cu!(cuMemcpyDtoH_v2(found.as_mut_ptr() => *mut u8, address => usize, len => usize));
            status
        };
        expect!(found == expected, "{len} B: wrong bytes by {status:?}");
        expect!(len == 8 || (status.route() != Route::Ipc && explains(&status)), "{status:?}");
    }
}

/// Whether the reason says what kept a message from the `ipc` route.
fn explains(status: &rankwire::Status) -> bool {
    ["export", "map", "bounce"].iter().any(|it| status.reason().contains(it))
}
