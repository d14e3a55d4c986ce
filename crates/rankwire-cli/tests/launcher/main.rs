//! `rankwire run`, used as a user would. Started with the word `rank`, this program is the rank.

mod clusters;
mod failures;
mod harness;
mod hosts;
mod rank;
mod reports;
mod scripts;
mod shell;
mod soak;
mod spawning;
mod streams;
mod survival;
mod terminal;
mod users;

use std::process::Command;
use std::sync::RwLock;

use libtest_mimic::{Arguments, Trial};

/// Pairs each test function with its name.
#[macro_export]
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((stringify!($name), $name)),*];
    };
}

fn main() {
    let words: Vec<String> = std::env::args().collect();
    if words.get(1).is_some_and(|word| word == "rank") {
        return rank::main(&words[2]);
    }
    if words.get(1).is_some_and(|word| word == "parent") {
        return spawning::parent(&words[2..]);
    }
    let trial = |prefix: &str, &(name, test): &(&str, fn())| {
        let is_large = clusters::LARGE_TESTS.iter().any(|&(large, _)| large == name);
        Trial::test(format!("{prefix}{name}"), move || {
            // Beside thousands of processes, another test's login could outlast its time-out.
            static MACHINE: RwLock<()> = RwLock::new(());
            let _turn = (is_large.then(|| MACHINE.write()), (!is_large).then(|| MACHINE.read()));
            test();
            Ok(())
        })
    };
    let all = [
        shell::TESTS,
        streams::TESTS,
        failures::TESTS,
        terminal::TESTS,
        hosts::TESTS,
        reports::TESTS,
        scripts::TESTS,
        spawning::TESTS,
        survival::TESTS,
    ]
    .concat();
    let mut trials: Vec<_> = all.iter().map(|test| trial("", test)).collect();
    let has_mpich = Command::new("mpichversion").output().is_ok();
    for (prefix, tests, can_run) in [
        ("", shell::MPICH_TESTS, has_mpich),
        ("clusters::", clusters::LARGE_TESTS, true),
        ("clusters::", clusters::SSH_TESTS, clusters::is_available("machines/hosts")),
        ("clusters::", clusters::OPEN_MPI_TESTS, clusters::has_open_mpi()),
        ("clusters::", clusters::SOAK_TESTS, clusters::is_available("stress/soak")),
        ("clusters::slurm::", clusters::SLURM_TESTS, clusters::is_available("machines/slurm")),
    ] {
        trials.extend(tests.iter().map(|test| trial(prefix, test).with_ignored_flag(!can_run)));
    }
    let mut arguments = Arguments::from_args();
    // These tests mostly wait.
    arguments.test_threads.get_or_insert(6);
    libtest_mimic::run(&arguments, trials).exit();
}
