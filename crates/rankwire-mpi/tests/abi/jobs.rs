//! Jobs that spawn or connect to others.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{CRATE, PREFIX, on_test_driver, output};

pub const TESTS: [(&str, fn()); 4] = [
    (
        "jobs_spawn_on_any_transport_and_with_no_launcher",
        jobs_spawn_on_any_transport_and_with_no_launcher,
    ),
    ("gpu_buffers_pass_between_jobs", gpu_buffers_pass_between_jobs),
    ("a_server_outlives_its_clients", a_server_outlives_its_clients),
    (
        "a_process_with_no_launcher_awaits_its_offspring",
        a_process_with_no_launcher_awaits_its_offspring,
    ),
];

fn compile(name: &str, folder: &Path) -> PathBuf {
    let (source, program) = (format!("{CRATE}/tests/programs/{name}.c"), folder.join("rank"));
    output(Command::new(PREFIX.join("bin/mpicc")).args([&source, "-o"]).arg(&program));
    program
}

/// With no `ranks`, it runs with no launcher.
fn job(ranks: Option<&str>, program: &Path) -> Command {
    let mut job = Command::new("timeout");
    job.arg("300").env_remove("LD_LIBRARY_PATH").env("FI_TCP_IFACE", "lo");
    if let Some(ranks) = ranks {
        job.arg(PREFIX.join("bin/mpiexec")).args(["-n", ranks]);
    }
    job.arg(program);
    job
}

fn jobs_spawn_on_any_transport_and_with_no_launcher() {
    let folder = tempfile::tempdir().unwrap();
    let program = compile("spawned_jobs_work_with_their_parents_and_each_other", folder.path());
    let by_libfabric = "RANKWIRE_TRANSPORT=ofi\nRANKWIRE_UNEXPECTED_BYTES=64KiB";
    output(job(None, &program).env("CHILD_ENV", by_libfabric));
    let mut parents = job(Some("2"), &program);
    output(parents.env("RANKWIRE_TRANSPORT", "ofi").env("CHILD_ENV", "RANKWIRE_TRANSPORT=shm"));
}

fn gpu_buffers_pass_between_jobs() {
    let printed = on_test_driver("1", &["level-zero", "spawn"]);
    assert!(printed.contains("9 passed"), "{printed}");
}

fn a_server_outlives_its_clients() {
    let [folder, names] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let program = compile("driven/serve", folder.path());
    let start = |ranks, how: &[&str]| {
        let mut job = job(ranks, &program);
        job.args(how).env("RANKWIRE_NAMES", names.path()).stdout(Stdio::piped());
        job.stderr(if how.is_empty() { Stdio::inherit() } else { Stdio::null() }).spawn().unwrap()
    };
    let server = start(Some("3"), &[]);
    for (ranks, how) in [(Some("2"), "dies"), (None, "leaves"), (Some("2"), "finalizes")] {
        let ended = start(ranks, &[how]).wait().unwrap();
        assert_eq!(ended.success(), how == "finalizes", "{how}");
    }
    let served = server.wait_with_output().unwrap();
    assert!(served.status.success() && served.stdout == b"served\n".repeat(3), "{served:?}");
    assert_eq!(std::fs::read_dir(&names).unwrap().count(), 0);
}

fn a_process_with_no_launcher_awaits_its_offspring() {
    let folder = tempfile::tempdir().unwrap();
    let ended = job(None, &compile("driven/serve", folder.path())).arg("orphan").output().unwrap();
    assert!(!ended.status.success() && ended.stdout == b"late\n", "{ended:?}");
    assert!(String::from_utf8_lossy(&ended.stderr).contains("failed with code 3"), "{ended:?}");
}
