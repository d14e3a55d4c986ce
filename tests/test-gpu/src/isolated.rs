//! Runs each of a driver's tests in a process of its own, since switches and counters are global.

use std::process::Command;

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Resource, Rlimit, setrlimit};

/// A function and its name, as [`named!`](crate::named) pairs them.
pub type Named = (&'static str, fn());

/// Pairs each function with its name.
#[macro_export]
macro_rules! named {
    ($($test:ident),* $(,)?) => { &[$((stringify!($test), $test as fn())),*] };
}

const CHILD: &str = "--child";

/// The command that runs one test or helper. Further arguments reach it as [`argument`].
pub fn child(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([CHILD, name]);
    command
}

/// The argument that was added to this process's [`child`] command.
pub fn argument() -> String {
    std::env::args().nth(3).expect("the parent gave one")
}

/// The `main` of such a test program. `helpers` run only as a test's [`child`].
pub fn main(tests: &[Named], helpers: &[Named], can_run: fn() -> bool) {
    if let [flag, wanted, ..] = &std::env::args().skip(1).collect::<Vec<_>>()[..]
        && flag == CHILD
    {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        return tests.iter().chain(helpers).find(|test| test.0 == wanted).unwrap().1();
    }
    let trials = tests.iter().map(|&(name, _)| {
        let run = move || match child(name).status().unwrap() {
            status if status.success() => Ok(()),
            status => Err(status.into()),
        };
        Trial::test(name, run).with_ignored_flag(!can_run())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit()
}
