//! Runs the example programs under the launcher, as their users do.

mod cg;
mod cholesky;
mod heat;
mod relay;
mod rig;
mod table;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use rankwire::{Backend, Device};

use crate::rig::Folder;

type Trials = &'static [(&'static str, fn(&Folder))];

/// Pairs each function with its name.
#[macro_export]
macro_rules! named {
    ($($trial:ident),* $(,)?) => { &[$((stringify!($trial), $trial)),*] };
}

fn main() -> ExitCode {
    let ring: Trials = named![each_rank_hears_the_one_before];
    let programs = [
        ("ring", ring),
        ("primes", named![the_count_is_right_though_ranks_die]),
        ("heat", heat::TRIALS),
        ("relay", relay::TRIALS),
        ("cholesky", cholesky::TRIALS),
        ("cg", cg::TRIALS),
        ("table", table::TRIALS),
    ];
    let has_cuda = Device::count(Backend::Cuda) > 0;
    let mut trials = Vec::new();
    for (program, its_trials) in programs {
        for &(name, run) in its_trials {
            let trial = Trial::test(format!("{program}::{name}"), move || {
                run(&Folder::new());
                Ok(())
            });
            trials.push(trial.with_ignored_flag(name.contains("cuda") && !has_cuda));
        }
    }
    let mut arguments = Arguments::from_args();
    // Each trial starts several ranks, which may all share one GPU.
    arguments.test_threads.get_or_insert(2);
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn each_rank_hears_the_one_before(folder: &Folder) {
    let printed = folder.launch(3, "ring").succeeds();
    for (rank, before) in [(0, 2), (1, 0), (2, 1)] {
        assert!(printed.contains(&format!("rank {rank} got {before} from")), "{printed}");
    }
}

fn the_count_is_right_though_ranks_die(folder: &Folder) {
    let printed = folder.launch(4, "--keep-going primes --lose 0 --lose 2").succeeds();
    assert!(printed.contains("2 ranks found 78498 primes below 1000000"), "{printed}");
}
