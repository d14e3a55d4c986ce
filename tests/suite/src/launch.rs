//! Runs a case's ranks under the real launcher.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use rankwire::Backend;
use rustix::process::{Pid, Signal, kill_process};

use crate::{Case, Setup};

/// The first argument of a rank. The second is its trial's name.
pub(crate) const AS_RANK: &str = "--as-rank";

/// How a job ended. Each line that a rank wrote starts with `[RANK] `.
#[derive(Debug)]
pub struct Outcome {
    /// The launcher's exit code, or `None` if the job ran out of time or a signal killed the launcher.
    pub code: Option<i32>,
    /// The job's standard output.
    pub stdout: String,
    /// The job's standard error.
    pub stderr: String,
    /// How long it ran.
    pub elapsed: Duration,
}

/// The `rankwire` program. It is built if cargo has not done so yet.
pub fn launcher() -> &'static Path {
    static PROGRAM: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os("TEST_RANKWIRE").map_or_else(in_target_folder, PathBuf::from));
    &PROGRAM
}

fn in_target_folder() -> PathBuf {
    let test = env::current_exe().unwrap();
    let profile = test.ancestors().nth(2).expect("tests lie in cargo's deps folder");
    let program = profile.join("rankwire");
    if !program.exists() {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--package=rankwire-cli", "--bin=rankwire"]);
        build.args(profile.ends_with("release").then_some("--release"));
        let is_built = build.status().is_ok_and(|status| status.success()) && program.exists();
        assert!(is_built, "cannot build {}; set TEST_RANKWIRE", program.display());
    }
    program
}

pub(crate) fn launch(case: &Case) -> Outcome {
    // Files, because a rank that outlives the launcher would hold a pipe open.
    let folder = tempfile::tempdir().unwrap();
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.path().join(name));
    let mut command = command(case);
    command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
    let slowdown = env::var("TEST_SLOWDOWN").map_or(1, |it| it.parse().expect("a whole number"));
    let started = Instant::now();
    let mut job = command.stdin(Stdio::null()).spawn().expect("the launcher starts");
    let code = loop {
        if let Some(status) = job.try_wait().unwrap() {
            break status.code();
        }
        if started.elapsed() > case.timeout * slowdown {
            kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
            job.wait().unwrap();
            break None;
        }
        thread::sleep(Duration::from_millis(10));
    };
    let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    Outcome { code, stdout: text(stdout), stderr: text(stderr), elapsed: started.elapsed() }
}

fn command(case: &Case) -> Command {
    let mut words = case.enclosure.iter().map(Path::new).chain([launcher()]);
    let mut command = Command::new(words.next().expect("the launcher is among them"));
    command.args(words);
    // Jobs run side by side, and would all be bound to the same cores.
    command.args(["run", "--label", "--bind-to", "none", "-n", &case.ranks.to_string(), "--"]);
    let under = env::var("TEST_UNDER").ok().filter(|_| case.wrapper.is_empty());
    command.args(under.unwrap_or_default().split_whitespace());
    command.args(&case.wrapper).arg(env::current_exe().unwrap());
    command.args([AS_RANK, &case.trial_name()]).env("FI_TCP_IFACE", "lo");
    // The backtraces of several ranks would bury what they said.
    command.env_remove("RUST_BACKTRACE");
    if case.backend != Some(Backend::LevelZero) {
        command.env_remove(ze_test_driver::LOADER_VARIABLE);
    }
    command.envs(case.setup.and_then(Setup::variables).unwrap_or_default());
    command.envs(case.variables.iter().cloned());
    command
}
