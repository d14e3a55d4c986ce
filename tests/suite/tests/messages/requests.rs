//! Requests that are dropped, forgotten or unwound past.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rankwire::{BufferMut, Communicator, Request};
use rankwire_suite::{BACKENDS, Case, Gpu, Setup, pattern};

use crate::machine::can_run;
use crate::{MIB, case};

pub fn cases() -> Vec<Case> {
    let (mut cases, has_valgrind) = (Vec::new(), can_run(&["valgrind", "--version"]));
    for setup in [Setup::SharedMemory, Setup::Tcp] {
        cases.push(case!(2, abandoned_buffers_outlive_their_transfers).over(setup));
        // Valgrind sees no write that another process makes, nor which bytes the kernel has set.
        let checked = Case::new(
            "valgrind_finds_no_use_of_a_freed_buffer",
            2,
            abandoned_buffers_outlive_their_transfers,
        )
        .under(&["valgrind", "--quiet", "--error-exitcode=9", "--undef-value-errors=no"])
        .env("RANKWIRE_CROSS_PROCESS_COPY", "0");
        cases.push(checked.over(setup).only_if(has_valgrind).timeout(300));
        for backend in BACKENDS {
            cases
                .push(case!(backend, 2, abandoned_gpu_buffers_outlive_their_transfers).over(setup));
        }
    }
    cases
}

fn unwind_past<T>(value: T) {
    let unwinding = AssertUnwindSafe(move || {
        let _held = value;
        resume_unwind(Box::new(()))
    });
    assert!(catch_unwind::<_, ()>(unwinding).is_err());
}

fn abandon_each_way<B: BufferMut + Send + 'static>(
    world: &Communicator,
    filled: impl Fn(u64) -> B,
) {
    let ways: [fn(Request<B>); 3] = [drop, std::mem::forget, unwind_past];
    for (abandon, seed) in ways.into_iter().zip(1..) {
        if world.rank() == 0 {
            abandon(world.isend(filled(seed), 1, 0));
            // This would reuse the memory, had it been freed.
            let other = filled(0);
            world.barrier().unwrap();
            world.send(&other, 1, 1).unwrap();
        } else {
            world.barrier().unwrap();
            assert!(world.recv_bytes(0, 0).unwrap() == pattern(seed, MIB), "way {seed}");
            world.probe(0, 1).unwrap();
            abandon(world.irecv(filled(0), 0, 1));
            abandon(world.irecv(filled(0), 0, 2));
        }
        world.barrier().unwrap();
    }
    // Only finalize is left to deliver this one.
    if world.rank() == 0 {
        drop(world.isend(filled(9), 1, 3));
    } else {
        assert!(world.recv_bytes(0, 3).unwrap() == pattern(9, MIB));
    }
}

fn abandoned_buffers_outlive_their_transfers(world: &Communicator) {
    let (peer, ours, mut theirs) = (1 - world.rank(), pattern(5, MIB), vec![0_u8; MIB]);
    let mut never = vec![0_u8; MIB];
    if world.rank() == 0 {
        world.sendrecv(&ours, peer, 4, &mut theirs, peer, 4).unwrap();
    } else {
        world.probe(peer, 4).unwrap();
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            world.scope(|scope| {
                scope.irecv(&mut theirs, peer, 4).wait().unwrap();
                scope.isend(&ours, peer, 4).wait().unwrap();
                scope.irecv(&mut never, peer, 5);
                resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
    }
    assert!(theirs == ours);
    drop(never);
    // The scope's last receive is gone, so this message is left for the next.
    world.barrier().unwrap();
    world.sendrecv(&ours, peer, 5, &mut theirs, peer, 5).unwrap();
    abandon_each_way(world, |seed| pattern(seed, MIB));
}

fn abandoned_gpu_buffers_outlive_their_transfers(world: &Communicator, gpu: &Gpu) {
    abandon_each_way(world, |seed| {
        let mut buffer = gpu.device().alloc::<u8>(MIB).unwrap();
        buffer.write(0, &pattern(seed, MIB)).unwrap();
        buffer
    });
}
