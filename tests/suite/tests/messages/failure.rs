//! A rank that fails ends the job, whatever the others are waiting for.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::time::Duration;

use rankwire::Communicator;
use rankwire::collective::Reducer;
use rankwire_suite::{Case, Outcome, Setup};

use crate::{MIB, case};

pub fn cases() -> Vec<Case> {
    let each = [Setup::SharedMemory, Setup::Tcp].map(|setup| {
        let panicking = case!(4, a_panic_ends_the_job_and_is_shown).then(|job| {
            assert_eq!(job.code, Some(101));
            assert!(job.stderr.contains("[2] the solver diverged"));
            assert!(job.stderr.lines().any(|it| !it.starts_with('[') && it.contains("rank 2")));
        });
        let early = Case::program("a_death_before_start_up_ends_the_job", 4, die_early)
            .then(|job| assert_eq!(job.code, Some(3)));
        let names_the_killed = |job: &Outcome| {
            assert_eq!(job.code, Some(128 + libc::SIGKILL), "{}", job.stderr);
            assert!(job.stderr.lines().any(|it| !it.starts_with('[') && it.contains("rank 1")));
        };
        let before = case!(2, a_receiver_killed_before_any_message_ends_the_job);
        let midway = case!(2, a_receiver_killed_amid_256_mib_ends_the_job);
        let [before, midway] = [before, midway].map(|case| case.then(names_the_killed));
        [panicking, early, before, midway].map(|case| case.over(setup).failing().timeout(30))
    });
    let unwinding = case!(2, a_panic_while_buffers_are_being_lent_aborts).failing().then(|job| {
        assert_eq!(job.code, Some(128 + libc::SIGABRT), "{}", job.stderr);
        assert!(job.stderr.contains("while buffers were in use"), "{}", job.stderr);
    });
    each.into_iter().flatten().chain([unwinding]).collect()
}

/// A reducer's panic is caught, but what it carries may panic again when it is dropped.
fn a_panic_while_buffers_are_being_lent_aborts(world: &Communicator) {
    struct Payload;
    impl Drop for Payload {
        fn drop(&mut self) {
            panic!("this panic is part of the test");
        }
    }
    let start = |reducer| world.iallreduce(vec![1_u8], vec![0_u8], reducer);
    if world.rank() == 1 {
        let request = start(Reducer::new(u8::max));
        world.send(&0_u8, 0, 0).unwrap();
        return drop(request.wait());
    }
    // The other's operand is here, so the call combines it before it returns.
    world.recv(&mut 0_u8, 1, 0).unwrap();
    let reducer = Reducer::new(|_, _| panic_any(Payload));
    let _outcome = catch_unwind(AssertUnwindSafe(|| start(reducer)));
    world.abort(3);
}

fn a_panic_ends_the_job_and_is_shown(world: &Communicator) {
    world.barrier().unwrap();
    match world.rank() {
        0 => _ = world.recv(&mut 0_u8, 2, 0).unwrap(),
        2 => {
            let _unwanted = world.isend(vec![0_u8; MIB], 1, 0);
            panic!("the solver diverged");
        }
        _ => world.barrier().unwrap(),
    }
}

fn be_killed() {
    // SAFETY: it takes only a number.
    unsafe { libc::raise(libc::SIGKILL) };
}

fn a_receiver_killed_before_any_message_ends_the_job(world: &Communicator) {
    if world.rank() == 1 {
        be_killed();
    }
    std::thread::sleep(Duration::from_millis(100));
    world.send(&vec![1_u8; MIB], 1, 0).unwrap();
}

fn a_receiver_killed_amid_256_mib_ends_the_job(world: &Communicator) {
    let mut bytes = vec![world.rank() as u8; 256 * MIB];
    if world.rank() == 0 {
        world.send(&bytes, 1, 0).unwrap();
        world.barrier().unwrap();
        return;
    }
    let first = bytes.as_ptr().expose_provenance();
    std::thread::spawn(move || {
        // SAFETY: the buffer outlives the process. The read races with the transfer on purpose.
        while unsafe { std::ptr::with_exposed_provenance::<u8>(first).read_volatile() } == 1 {
            std::thread::yield_now();
        }
        be_killed();
    });
    world.recv(&mut bytes, 0, 0).unwrap();
    std::thread::sleep(Duration::from_secs(30));
}

fn die_early() {
    if std::env::var("RANKWIRE_RANK").unwrap() == "2" {
        std::thread::sleep(Duration::from_millis(200));
        std::process::exit(3);
    }
    rankwire::init().unwrap();
}
