//! The `main` of a test program: as the runner of trials, and as one rank of a trial.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use rankwire::{Backend, Device};

use crate::launch::{AS_RANK, launch};
use crate::turns::Turns;
use crate::{BACKENDS, Case, Setup, crash, failures};

/// Runs the cases as libtest would. Call it before starting any thread.
pub fn main(cases: impl IntoIterator<Item = Case>) -> ExitCode {
    let mut cases: Vec<_> = cases.into_iter().collect();
    if let [flag, name] = &env::args().skip(1).collect::<Vec<_>>()[..]
        && flag == AS_RANK
    {
        let case = cases.into_iter().find(|case| case.trial_name() == *name);
        return be_rank(case.expect("every process lists the same cases"));
    }
    let mut names = HashSet::new();
    for name in cases.iter().map(Case::trial_name) {
        assert!(names.insert(name.clone()), "two cases are named {name}");
    }
    if env::var_os("TEST_ALL_HIP").is_none() {
        cases.retain(|case| !case.is_variant_on_hip());
    }
    // SAFETY: no other thread has started.
    unsafe { ze_test_driver::install() };
    // A test program that travels to a real GPU may leave it behind.
    if hip_test_runtime::CONTROLS.find().is_some() {
        hip_test_runtime::install();
    }
    let present: Vec<_> = BACKENDS.into_iter().filter(|&it| Device::count(it) > 0).collect();
    let mut arguments = Arguments::from_args();
    // Most jobs have two ranks that spin, and some have more.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let busy = arguments.test_threads.unwrap_or(cores / 3).max(1);
    arguments.test_threads = Some(busy + cases.iter().filter(|case| case.is_asleep).count());
    let turns = Arc::new(Turns::new(busy));
    cases.sort_by_key(|case| (case.is_alone, !case.is_asleep));
    let trials = cases.into_iter().map(|case| {
        let can_run = case.can_run
            && case.backend.is_none_or(|backend| present.contains(&backend))
            && case.setup.is_none_or(|setup| setup.variables().is_some());
        let turns = Arc::clone(&turns);
        Trial::test(case.trial_name(), move || run(case, &turns)).with_ignored_flag(!can_run)
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn run(case: Case, turns: &Turns) -> Result<(), Failed> {
    let outcome = turns.take(&case, launch);
    let verdict = match outcome.code {
        None => format!("stopped after {:.0?}", outcome.elapsed),
        Some(code) if (code != 0) != case.must_fail => format!("exit code {code}"),
        Some(_) => {
            let judge = AssertUnwindSafe(|| case.judge.map(|judge| judge(&outcome)));
            let Err(panic) = catch_unwind(judge) else { return Ok(()) };
            let text = panic.downcast_ref::<String>().map(String::as_str);
            text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("panicked").to_owned()
        }
    };
    Err(format!("{verdict}\n{}{}", outcome.stdout, outcome.stderr).into())
}

fn be_rank(case: Case) -> ExitCode {
    let rank: usize = env::var("RANKWIRE_RANK").unwrap().parse().unwrap();
    let node = (rank, "RANKWIRE_NODE".to_owned(), (2 * rank / case.ranks).to_string().into());
    let node = (case.setup == Some(Setup::TwoNodes)).then_some(node);
    for (_, name, value) in node.iter().chain(&case.rank_variables).filter(|it| it.0 == rank) {
        // SAFETY: no other thread has started.
        unsafe { env::set_var(name, value) };
    }
    if case.backend == Some(Backend::Hip) && hip_test_runtime::CONTROLS.find().is_some() {
        hip_test_runtime::install();
    }
    crash::report_faults();
    (case.body)();
    if failures::count() > 0 {
        eprintln!("{} checks failed", failures::count());
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
