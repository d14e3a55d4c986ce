//! A rank that fails ends the job, whatever the others are waiting for.

use std::time::Duration;

use rankwire::Communicator;
use rankwire_suite::{Case, Setup};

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
        [panicking, early].map(|case| case.over(setup).failing().timeout(30))
    });
    each.into_iter().flatten().collect()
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

fn die_early() {
    if std::env::var("RANKWIRE_RANK").unwrap() == "2" {
        std::thread::sleep(Duration::from_millis(200));
        std::process::exit(3);
    }
    rankwire::init().unwrap();
}
