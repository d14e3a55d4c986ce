//! Caches and contexts, while GPU memory comes and goes.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gpu_mem::Allocation;
use rankwire::{Backend, Communicator, Device, RawBuffer, Route};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup, expect, pattern, test_driver};

use crate::cuda_user::cu;
use crate::{GIB, KIB, MIB, case};

/// How far free device memory may stay below its start: kernels, streams and a bounce buffer.
const KEPT_DEVICE_MEMORY: usize = 256 * MIB;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        cases.push(case!(backend, 2, freed_memory_comes_back_before_finalize).alone());
        for setup in [Setup::SharedMemory, Setup::with_hmem(backend)] {
            cases.push(case!(backend, 2, a_reused_address_gives_the_new_bytes).over(setup));
        }
        for (allocations, entries) in [(56, 16), (2, 1)] {
            let name = format!("{allocations}_allocations_pass_a_cache_of_{entries}");
            let body =
                move |world: &_, gpu: &_| slices_outnumber_the_cache(world, gpu, allocations);
            let case = Case::on_gpu(backend, name, 2, body);
            cases.push(case.env("RANKWIRE_IPC_CACHE_ENTRIES", entries.to_string()));
        }
        let name = "start_up_leaves_the_choice_of_gpu_open";
        cases.push(Case::new(name, 2, move |world| pick_gpu_late(world, backend)).with(backend));
    }
    let counted =
        Case::program("registrations_of_freed_memory_are_dropped", 2, count_registrations);
    cases.push(counted.with(Backend::LevelZero).over(Setup::Strict));
    cases
}

/// Device memory whose free the library is not told of, as with an application's own.
struct Foreign(Allocation);

impl Foreign {
    fn new(gpu: &Gpu, len: usize) -> Self {
        let Kind::Gpu(kind) = gpu.device_kind() else { unreachable!() };
        Self(Allocation::new(&gpu_mem::Device::open(gpu.backend(), 0).unwrap(), kind, len).unwrap())
    }

    /// Sends the bytes from `start` on to rank 1, which checks the last `checked` of them.
    fn transfer(&self, world: &Communicator, start: usize, checked: usize, seed: u64) -> Route {
        let (len, expected) = (self.0.len(), pattern(seed, checked));
        let first = std::ptr::with_exposed_provenance::<u8>(self.0.address() + start);
        // SAFETY: the range is ours, and outlives the blocking call.
        let mut buffer = unsafe { RawBuffer::new(first, len - start) };
        if world.rank() == 0 {
            self.0.write(len - checked, &expected).unwrap();
            return world.send(&buffer, 1, 0).unwrap().route();
        }
        let (status, mut found) = (world.recv(&mut buffer, 0, 0).unwrap(), vec![0; checked]);
        self.0.read(len - checked, &mut found).unwrap();
        expect!(found == expected, "round {seed}: wrong bytes by {}", status.route());
        status.route()
    }
}

fn freed_memory_comes_back_before_finalize(world: &Communicator, gpu: &Gpu) {
    let (device, driver) =
        (gpu_mem::Device::open(gpu.backend(), 0).unwrap(), test_driver(gpu.backend()));
    // The test driver's allocations cost the CPU time in proportion to their size.
    let largest = if driver.is_none() { GIB } else { 16 * MIB };
    world.barrier().unwrap();
    let in_use = || match driver {
        None => usize::MAX - device.free_memory().unwrap(),
        Some(driver) => driver.counters().live_bytes as usize,
    };
    let (before, mut sizes) = (in_use(), fastrand::Rng::with_seed(9));
    world.barrier().unwrap();
    for round in 0..200 {
        let route =
            Foreign::new(gpu, sizes.usize(10 * MIB..=largest)).transfer(world, 0, 4 * KIB, round);
        expect!(route == Route::Ipc, "round {round} took {route}");
    }
    world.barrier().unwrap();
    let kept = || in_use().saturating_sub(before);
    let mappings = || driver.map_or(0, |driver| driver.counters().ipc_mappings);
    let is_back = || kept() <= KEPT_DEVICE_MEMORY && mappings() == 0;
    let deadline = Instant::now() + Duration::from_secs(10);
    while !is_back() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    expect!(is_back(), "{} MiB and {} mappings are kept", kept() / MIB, mappings());
    world.barrier().unwrap();
}

fn a_reused_address_gives_the_new_bytes(world: &Communicator, gpu: &Gpu) {
    let (mut sizes, mut addresses) = (fastrand::Rng::with_seed(10), HashSet::new());
    for round in 0..100 {
        let (len, start) = (sizes.usize(1..=4) * 512 * KIB, sizes.usize(..200_000));
        let memory = Foreign::new(gpu, len);
        addresses.insert(memory.0.address());
        let route = memory.transfer(world, start, len - start, round);
        expect!(matches!(route, Route::Ipc | Route::Direct), "round {round} took {route}");
    }
    expect!(addresses.len() <= 50, "{} addresses in 100 rounds test little", addresses.len());
}

fn count_registrations() {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("FI_STRICT_REPORT", folder.path()) };
    let world = rankwire::init().unwrap();
    a_reused_address_gives_the_new_bytes(&world, &Gpu::open(Backend::LevelZero, 0));
    let counters = ofi_test_provider::Counters::read(folder.path()).unwrap();
    // Only an address that has come back shows that its allocation is gone, and there are four sizes.
    assert!(counters.device_registrations >= 100, "{counters:?}");
    assert!(counters.peak_device_registrations <= 8, "{counters:?}");
}

fn slices_outnumber_the_cache(world: &Communicator, gpu: &Gpu, allocations: usize) {
    // CUDA puts smaller allocations together, behind one handle.
    let buffers: Vec<_> =
        (0..allocations).map(|_| gpu.buffer(gpu.device_kind(), 2 * MIB)).collect();
    // A small message is buffered if its receiver is slow to answer, but a large one must be mapped.
    const LARGE: usize = 65 * KIB;
    for round in 0..4 {
        let slices = [LARGE, KIB, LARGE + KIB, 4 * KIB].into_iter().zip((0..).step_by(72 * KIB));
        let slices =
            slices.flat_map(|(len, start)| buffers.iter().map(move |it| (it, start..start + len)));
        let slices: Vec<_> = slices.zip(round * 1000..).collect();
        if world.rank() == 0 {
            slices.iter().for_each(|((buffer, range), seed)| buffer.fill(range.clone(), *seed));
        }
        let post = |part| {
            if world.rank() == 0 { world.isend(part, 1, 0) } else { world.irecv(part, 0, 0) }
        };
        let parts = slices.iter().map(|((buffer, range), _)| buffer.part(range.clone()));
        let mut requests: Vec<_> = Vec::new();
        // Receives come first, since only a posted one is copied into straight away.
        if world.rank() == 0 {
            world.barrier().unwrap();
        }
        requests.extend(parts.map(post));
        if world.rank() == 1 {
            world.barrier().unwrap();
        }
        for (request, ((buffer, range), seed)) in requests.into_iter().zip(slices) {
            let status = request.wait().unwrap().1;
            expect!(
                range.len() < LARGE || status.route() == Route::Ipc,
                "slice {seed}: {status:?}"
            );
            buffer.expect(range, seed, format_args!("slice {seed}"));
        }
    }
}

fn contexts(backend: Backend) -> usize {
    if let Some(driver) = test_driver(backend) {
        return driver.counters().contexts as usize;
    }
    let is_active = |&ordinal: &usize| {
        let mut active = 0;
        // SAFETY: counting the devices has started the driver, and the outputs are ours.
        unsafe {
            cu!(cuDevicePrimaryCtxGetState(ordinal as i32 => i32, &mut 0 => *mut u32, &mut active => *mut i32));
        }
        active != 0
    };
    (0..Device::count(backend)).filter(is_active).count()
}

fn pick_gpu_late(world: &Communicator, backend: Backend) {
    let (peer, host) = (1 - world.rank(), vec![1_u8; MIB]);
    world.sendrecv(&host, peer, 0, &mut host.clone(), peer, 0).unwrap();
    assert_eq!(contexts(backend), 0, "contexts after start-up and a host message");
    let gpu = Gpu::open(backend, world.local_rank() % Device::count(backend));
    for len in [8, 3 * MIB] {
        let [ours, theirs] = [(); 2].map(|()| gpu.buffer(gpu.device_kind(), len));
        ours.fill(.., world.rank() as u64);
        world.sendrecv(&ours.part(..), peer, 0, &mut theirs.part(..), peer, 0).unwrap();
        theirs.expect(.., peer as u64, "between the chosen GPUs");
    }
    assert_eq!(contexts(backend), 1, "contexts after GPU messages");
}
