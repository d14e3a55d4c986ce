//! Runs each case in a process of its own, through the system's libfabric and through the 2.x in
//! the folder that `TEST_LIBFABRIC2` names.

mod gpu;
mod service;
mod user;
mod violations;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use ofi_test_provider::{Provider, VIOLATION};

const CASE: &str = "STRICT_TEST_CASE";

struct Case {
    name: String,
    run: Box<dyn Fn()>,
    provider: Provider,
    needs_gpu: bool,
    /// Words of the report that must end the process.
    report: Option<String>,
}

impl Case {
    fn new(name: impl Into<String>, run: impl Fn() + 'static) -> Self {
        let (name, run) = (name.into(), Box::new(run));
        Self { name, run, provider: Provider::new(), needs_gpu: false, report: None }
    }

    fn with(self, provider: Provider) -> Self {
        Self { provider, ..self }
    }

    fn on_gpu(self) -> Self {
        Self { needs_gpu: true, ..self }
    }

    fn expecting(self, report: &str) -> Self {
        Self { report: Some(report.into()), ..self }
    }
}

macro_rules! case {
    ($function:ident) => {
        Case::new(stringify!($function), $function)
    };
}
use case;

fn cases() -> impl Iterator<Item = Case> {
    service::cases().into_iter().chain(violations::cases())
}

fn judge(name: &str, libfabric: Option<OsString>) -> Result<(), Failed> {
    let case = cases().find(|case| case.name == name).expect("the case exists");
    let folder = tempfile::tempdir()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.env(CASE, name).current_dir(&folder);
    command.envs(case.provider.report_to(folder.path()).environment());
    command.envs(libfabric.map(|folder| ("LD_LIBRARY_PATH", folder)));
    if case.needs_gpu {
        command.env(ze_test_driver::LOADER_VARIABLE, ze_test_driver::path());
    }
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let passed = case.report.as_ref().map_or(output.status.success(), |report| {
        output.status.signal() == Some(libc::SIGABRT)
            && errors.lines().any(|line| line.starts_with(VIOLATION) && line.contains(report))
    });
    let expected = case.report.as_deref().unwrap_or("success");
    passed.then_some(()).ok_or(format!("expected {expected}; {}\n{errors}", output.status).into())
}

fn main() -> ExitCode {
    if let Ok(name) = std::env::var(CASE) {
        // SAFETY: neither call takes memory of ours. They bound a hang and spare a core dump.
        unsafe {
            libc::alarm(60);
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
        }
        (cases().find(|case| case.name == name).expect("the case exists").run)();
        return ExitCode::SUCCESS;
    }
    let second = std::env::var_os("TEST_LIBFABRIC2").filter(|folder| !folder.is_empty());
    let has_system = ofi_sys::Library::load(None).is_ok();
    let has_loader = level_zero_sys::load().is_ok();
    let libraries = [("system", has_system, None), ("libfabric2", second.is_some(), second)];
    let trials = libraries.iter().flat_map(|(library, present, folder)| {
        cases().map(move |Case { name, needs_gpu, .. }| {
            let folder = folder.clone();
            Trial::test(format!("{library}::{name}"), move || judge(&name, folder))
                .with_ignored_flag(!present || (needs_gpu && !has_loader))
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
