//! Tests in which the way that a program is built or launched matters.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{CRATE, PREFIX, output};

pub const TESTS: [(&str, fn()); 5] = [
    ("survivors_recover_by_the_calls_of_ulfm", survivors_recover_by_the_calls_of_ulfm),
    ("a_failure_loses_nothing_that_was_printed", a_failure_loses_nothing_that_was_printed),
    ("a_rank_knows_which_program_it_runs", a_rank_knows_which_program_it_runs),
    ("the_kinds_of_memory_follow_the_gpus", the_kinds_of_memory_follow_the_gpus),
    ("mpicc_prefers_its_own_library", mpicc_prefers_its_own_library),
];

fn compile(wrapper: &str, name: &str, flags: &[&str], folder: &Path) -> PathBuf {
    let (source, program) = (format!("{CRATE}/tests/programs/driven/{name}.c"), folder.join(name));
    let mut wrapper = Command::new(PREFIX.join("bin").join(wrapper));
    output(wrapper.arg(source).args(flags).arg("-o").arg(&program));
    program
}

fn mpiexec(ranks: &str) -> Command {
    let mut job = Command::new("timeout");
    job.arg("300").arg(PREFIX.join("bin/mpiexec")).args(["-n", ranks]);
    job
}

fn printed_before_failing(job: &mut Command) -> String {
    let done = job.env_remove("LD_LIBRARY_PATH").env_remove("PYTHONUNBUFFERED").output().unwrap();
    assert!(!done.status.success(), "{job:?} should have failed");
    String::from_utf8(done.stdout).unwrap()
}

fn a_failure_loses_nothing_that_was_printed() {
    let folder = tempfile::tempdir().unwrap();
    for wrapper in ["mpicc", "mpicxx"] {
        let program = compile(wrapper, "print_and_fail", &[], folder.path());
        for failure in ["signal", "abort", "error"] {
            let printed = printed_before_failing(mpiexec("2").arg(&program).arg(failure));
            let counts = ["before", "whole", "unfinished"].map(|it| printed.matches(it).count());
            assert_eq!(counts, [2; 3], "{wrapper}, {failure}: {printed}");
        }
    }
    let script = "import os; print('whole'); os.kill(os.getpid(), 9)";
    assert_eq!(printed_before_failing(mpiexec("1").args(["python3", "-c", script])), "whole\n");
}

fn a_rank_knows_which_program_it_runs() {
    let folder = tempfile::tempdir().unwrap();
    let program = compile("mpicc", "describe_rank", &[], folder.path());
    let printed = output(mpiexec("1").arg(&program).args([":", "-n", "2"]).arg(&program));
    let mut numbers: Vec<_> = printed.lines().map(|it| it.rsplit_once(' ').unwrap().0).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, ["0 0", "1 1", "2 1"]);
    assert!(output(&mut Command::new(program)).starts_with("0 -1 "));
}

fn the_kinds_of_memory_follow_the_gpus() {
    let folder = tempfile::tempdir().unwrap();
    let mut rank = Command::new(compile("mpicc", "describe_rank", &[], folder.path()));
    rank.env("CUDA_VISIBLE_DEVICES", "");
    let mut kinds = |loader: &Path| output(rank.env(ze_test_driver::LOADER_VARIABLE, loader));
    assert_eq!(kinds(&folder.path().join("no loader")), "0 -1 mpi,system\n");
    assert_eq!(kinds(ze_test_driver::path().as_ref()), "0 -1 mpi,system,level_zero\n");
}

fn mpicc_prefers_its_own_library() {
    let folder = tempfile::tempdir().unwrap();
    let (other, rival) = (folder.path().display(), folder.path().join("libmpi_abi.so.1"));
    output(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(&rival));
    fs::copy(&rival, folder.path().join("libmpi_abi.so")).unwrap();
    let flags = [&*format!("-L{other}"), &format!("-Wl,-rpath,{other}")];
    // The rival has no functions, so neither linking nor running works with it.
    output(&mut Command::new(compile("mpicc", "describe_rank", &flags, folder.path())));
}

fn survivors_recover_by_the_calls_of_ulfm() {
    let folder = tempfile::tempdir().unwrap();
    let program = compile("mpicc", "recover", &["-Wall", "-Werror"], folder.path());
    for transport in ["auto", "ofi"] {
        let mut job = mpiexec("4");
        job.args(["--with-ft", "ulfm"]).arg(&program).env("RANKWIRE_TRANSPORT", transport);
        assert_eq!(output(&mut job), "recovered\n".repeat(3), "{transport}");
    }
}
