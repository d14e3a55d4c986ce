//! What a rank costs its process: allocations, memory, ports and libraries.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use rankwire::{Communicator, Route};
use rankwire_suite::{BACKENDS, Case, Gpu, Setup};

use crate::machine::{peak_resident, resident};
use crate::{KIB, MIB, case};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![case!(4, one_node_needs_no_port_and_no_libfabric)];
    for setup in [Setup::SharedMemory, Setup::Tcp, Setup::Tcp2] {
        let name = "small_host_messages_allocate_nothing";
        cases.push(Case::new(name, 2, |world| count_allocations(world, 8)).over(setup));
    }
    let name = "small_host_messages_of_mixed_sizes_allocate_nothing";
    cases.push(Case::new(name, 2, |world| count_allocations(world, KIB)));
    // Not the system's `tcp`: before 2.0 it lies under `ofi_rxm`, whose own pools are far larger.
    for setup in [Setup::SharedMemory, Setup::Tcp2, Setup::Strict] {
        cases.push(Case::program("a_rank_adds_under_32_mib", 2, measure_host_rank).over(setup));
    }
    for backend in BACKENDS {
        cases.push(case!(backend, 2, staging_256_mib_takes_under_128_mib).over(Setup::Tcp));
    }
    cases
}

/// Exchanges messages of 8 and of `other_len` bytes, in each form of call.
fn count_allocations(world: &Communicator, other_len: usize) {
    const ROUNDS: usize = 1000;
    const STRETCHES: usize = 8;
    let (peer, ours, mut theirs) = (1 - world.rank(), [1_u8; KIB], [0_u8; KIB]);
    let mut owned = Some([vec![1_u8; 8], vec![0_u8; 8]]);
    let mut round = || {
        for len in [8, other_len] {
            world.send(&ours[..len], peer, 0).unwrap();
            world.recv(&mut theirs, peer, 0).unwrap();
        }
        let exchanged = world.scope(|scope| {
            scope.irecv(&mut theirs, peer, 1);
            scope.isend(&ours[..other_len], peer, 1);
        });
        exchanged.unwrap();
        let [outgoing, incoming] = owned.take().unwrap();
        let requests = [world.isend(outgoing, peer, 2), world.irecv(incoming, peer, 2)];
        owned = Some(requests.map(|request| request.wait().unwrap().0));
    };
    // Queues grow, and the service thread starts, the first time that a rank falls behind. That can
    // come at any time but only so often, whereas a steady cost would be in every stretch.
    let mut counts = Vec::new();
    for _ in 0..STRETCHES {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        (0..ROUNDS).for_each(|_| round());
        let count = ALLOCATIONS.load(Ordering::Relaxed) - before;
        counts.push(count);
        let mut peers_count = 0_usize;
        world.sendrecv(&count, peer, 3, &mut peers_count, peer, 3).unwrap();
        if count + peers_count == 0 {
            return;
        }
    }
    panic!("every stretch of {ROUNDS} rounds allocated, on this rank {counts:?} times");
}

/// What libfabric and its provider take is counted too.
fn measure_host_rank() {
    let (ours, mut theirs) = (vec![1_u8; 4 * MIB], vec![2_u8; 4 * MIB]);
    let before = resident();
    let world = rankwire::init().unwrap();
    let peer = 1 - world.rank();
    for len in [8, 4 * KIB, 30 * KIB, 60 * KIB, 4 * MIB] {
        for _ in 0..(16 * MIB / len).min(500) {
            world.sendrecv(&ours[..len], peer, 0, &mut theirs, peer, 0).unwrap();
        }
    }
    let added = resident() - before;
    assert!(added < 32 * MIB, "the rank added {} MiB", added / MIB);
}

fn staging_256_mib_takes_under_128_mib(world: &Communicator, gpu: &Gpu) {
    let peer = 1 - world.rank();
    let [ours, theirs] = [(); 2].map(|()| gpu.buffer(gpu.device_kind(), 256 * MIB));
    ours.fill(.., world.rank() as u64);
    theirs.fill(.., 9);
    let before = peak_resident();
    let status = world.sendrecv(&ours.part(..), peer, 0, &mut theirs.part(..), peer, 0).unwrap();
    let added = peak_resident() - before;
    theirs.expect(.., peer as u64, "the message");
    assert_eq!(status.route(), Route::Staged);
    assert!(added < 128 * MIB, "staging took {} MiB", added / MIB);
}

fn one_node_needs_no_port_and_no_libfabric(world: &Communicator) {
    let (peer, bytes) = (world.rank() ^ 1, vec![1_u8; MIB]);
    world.sendrecv(&bytes, peer, 0, &mut bytes.clone(), peer, 0).unwrap();
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric"));
    let tables = ["tcp", "tcp6", "udp", "udp6"]
        .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default())
        .concat();
    let ports: Vec<_> = (tables.lines())
        .map(|line| format!("socket:[{}]", line.split_whitespace().nth(9).unwrap()))
        .collect();
    // The launcher is asked too.
    for process in [std::process::id(), std::os::unix::process::parent_id()] {
        for entry in fs::read_dir(format!("/proc/{process}/fd")).unwrap() {
            let target = fs::read_link(entry.unwrap().path()).unwrap_or_default();
            assert!(!ports.contains(&target.display().to_string()), "{target:?} is a port");
        }
    }
}
