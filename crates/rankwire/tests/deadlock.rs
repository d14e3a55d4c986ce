//! A deadlock under `local` fails with a report, and a job that is only slow does not.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rankwire::{Communicator, ErrorKind, Result, local};

/// Longer than it takes to find a deadlock.
const LONG: Duration = Duration::from_secs(5);

/// Runs one job at a time, since a thread that is at work would hide what the others do.
fn alone(size: usize, body: impl Fn(Communicator) -> Result<()> + Sync) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    local(size, body)?.into_iter().collect()
}

fn report_of(size: usize, body: impl Fn(Communicator) -> Result<()> + Sync) -> String {
    let error = alone(size, body).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock, "{error}");
    error.to_string()
}

#[test]
fn a_deadlock_fails_with_what_each_rank_waits_for() {
    let report = report_of(3, |world| {
        match world.rank() {
            0 => _ = world.recv(&mut 0_u8, 1, 7).unwrap(),
            1 => _ = world.ssend(&0_u8, 0, 8)?,
            _ => world.barrier()?,
        }
        Ok(())
    });
    for line in [
        "rank 0 waits for tag 7 from rank 1, which sent tag 8",
        "rank 1 waits to send tag 8 to rank 0",
        "rank 2 waits in barrier, without ranks 0-1",
        "2 ranks wait in a cycle: 0 -> 1 -> 0",
    ] {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn a_deadlock_of_tasks_and_threads_is_found_after_a_longer_wait() {
    let report = report_of(4, |world| {
        if world.rank() > 1 {
            return Ok(());
        } else if world.rank() == 0 {
            return thread::scope(|it| it.spawn(|| world.probe(1, 3).map(drop)).join().unwrap());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(world.recv_bytes_async(0, 4)).map(drop)
    });
    assert!(report.contains("rank 0 waits for tag 3 from rank 1"), "{report}");
    assert!(report.contains("rank 1 waits for tag 4 from rank 0"), "{report}");
    assert!(report.contains("ranks 2-3 wait in finalize, without ranks 0-1"), "{report}");
}

#[test]
fn a_rank_that_is_only_slow_is_no_deadlock() {
    let compute = || {
        let start = Instant::now();
        while start.elapsed() < LONG {}
    };
    let pauses: [fn(); 3] = [compute, || thread::sleep(LONG), || thread::park_timeout(LONG)];
    for pause in pauses {
        let outcome = alone(2, |world| {
            if world.rank() == 0 {
                // It has a long wait in the library behind it.
                world.recv(&mut 0_u8, 1, 0)?;
                pause();
            } else {
                thread::sleep(Duration::from_millis(400));
                world.send(&0_u8, 0, 0)?;
            }
            world.barrier()
        });
        outcome.unwrap();
    }
}

#[test]
fn a_rank_whose_other_thread_is_only_slow_is_no_deadlock() {
    let outcome = alone(2, |world| {
        thread::scope(|threads| {
            if world.rank() == 0 {
                threads.spawn(|| {
                    thread::sleep(LONG);
                    (0..2).for_each(|to| _ = world.send(&0_u8, to, 0).unwrap());
                });
            }
            world.recv(&mut 0_u8, 0, 0).map(drop)
        })
    });
    outcome.unwrap();
}
