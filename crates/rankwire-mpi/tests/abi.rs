//! Tests a prefix made by `ci/dist`, with C programs that its own `mpicc` compiles.
//!
//! Each `programs/NAME.c` is a test as it stands, which passes if its job exits with 0. It runs on
//! three ranks, or on each size in a line such as `/* Ranks: 1 4 */`. A program that needs flags,
//! variables or a look at its output lies in `programs/driven`, and a function here runs it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::LazyLock;

use libtest_mimic::{Arguments, Trial};

#[path = "abi/bindings.rs"]
mod bindings;
#[path = "abi/jobs.rs"]
mod jobs;
#[path = "abi/launched.rs"]
mod launched;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const HEADER: &str = include_str!(concat!(env!("OUT_DIR"), "/mpi.h"));

/// It is moved after it is made, to a path with a space.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let [made, moved] =
        ["mpi", "moved mpi"].map(|it| Path::new(env!("CARGO_TARGET_TMPDIR")).join(it));
    output(Command::new(format!("{CRATE}/../../ci/dist")).arg("--debug").arg(&made));
    let _ = fs::remove_dir_all(&moved);
    fs::rename(made, &moved).unwrap();
    moved
});

fn output(command: &mut Command) -> String {
    let done = command.env_remove("LD_LIBRARY_PATH").env("FI_TCP_IFACE", "lo").output().unwrap();
    let errors = String::from_utf8_lossy(&done.stderr);
    assert!(done.status.success(), "{command:?}: {}\n{errors}", done.status);
    String::from_utf8(done.stdout).unwrap()
}

/// Compiles a program with these flags, runs it on some ranks, and gives what it prints.
fn run(name: &str, flags: &[String], ranks: &str) -> String {
    run_with(name, flags, ranks, |_| {})
}

fn run_with(name: &str, flags: &[String], ranks: &str, adjust: impl Fn(&mut Command)) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) =
        (format!("{CRATE}/tests/programs/{name}.c"), folder.path().join("rank"));
    let mut mpicc = Command::new(PREFIX.join("bin/mpicc"));
    output(mpicc.args(["-Wall", "-Werror", "-pthread", &source, "-o"]).arg(&program).args(flags));
    let mut job = Command::new("timeout");
    adjust(job.arg("300").arg(PREFIX.join("bin/mpiexec")).args(["-n", ranks]).arg(program));
    output(&mut job)
}

/// The names of the programs that are tests as they stand.
fn programs() -> Vec<String> {
    let entries = fs::read_dir(format!("{CRATE}/tests/programs")).unwrap();
    let files = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = files.filter_map(|it| it.strip_suffix(".c").map(Into::into)).collect();
    names.sort();
    names
}

fn run_on_each_size(name: &str) {
    let source = fs::read_to_string(format!("{CRATE}/tests/programs/{name}.c")).unwrap();
    let sizes = source.lines().find_map(|line| line.strip_prefix("/* Ranks: "));
    for ranks in sizes.map_or("3", |rest| rest.trim_end_matches(" */")).split(' ') {
        run(name, &[], ranks);
    }
}

fn on_test_driver(ranks: &str, arguments: &[&str]) -> String {
    run_with("driven/any_memory", &["-O2".into(), "-ldl".into()], ranks, |job| {
        job.args(arguments).env(ze_test_driver::LOADER_VARIABLE, ze_test_driver::path());
        // As with Intel's driver, any context then knows the program's memory.
        job.env(ze_test_driver::SWITCHES_VARIABLE, ze_test_driver::Switch::GlobalPointers.name());
    })
}

fn a_driver_may_be_loaded_after_the_first_message() {
    run_with("driven/late_driver", &["-ldl".into()], "2", |job| {
        job.env(ze_test_driver::LOADER_VARIABLE, ze_test_driver::path());
        job.env(ze_test_driver::SWITCHES_VARIABLE, ze_test_driver::Switch::GlobalPointers.name());
    });
}

fn buffers_may_be_host_device_or_shared_memory() {
    let printed = on_test_driver("3", &["level-zero"]);
    assert!(printed.contains("9 passed"), "{printed}");
}

fn available_kib() -> u64 {
    let memory = fs::read_to_string("/proc/meminfo").unwrap();
    let mut rest = memory.split_whitespace().skip_while(|&word| word != "MemAvailable:");
    rest.nth(1).unwrap().parse().unwrap()
}

fn large_count_calls_move_more_than_four_gib() {
    let printed = on_test_driver("2", &["level-zero", "large"]);
    for kind in ["host", "device"] {
        assert!(printed.contains(&format!("4294967297 bytes of {kind} memory")), "{printed}");
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_')
}

fn functions(header: &str) -> impl Iterator<Item = &str> {
    let declarations =
        header.lines().filter(|line| line.contains(");") && !line.starts_with("typedef"));
    declarations.filter_map(|line| words(line).nth(1)).filter(|name| name.contains("MPI_"))
}

fn assert_exported(header: &str) {
    let symbols = output(
        Command::new("nm").args(["-D", "--defined-only"]).arg(PREFIX.join("lib/libmpi_abi.so.1")),
    );
    let symbols: Vec<_> = words(&symbols).collect();
    assert!(functions(header).count() > 1300);
    assert_eq!(functions(header).find(|name| !symbols.contains(name)), None);
}

fn mpich_header() -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    let folders = std::env::split_paths(&path).filter(|folder| folder.join("mpiexec").exists());
    folders.map(|folder| folder.join("../include/mpi_abi.h")).find(|header| header.exists())
}

fn the_abi_is_that_of_mpichs_header() {
    let path = mpich_header().expect("MPICH 5's mpiexec is on the PATH");
    let theirs = fs::read_to_string(&path).unwrap();
    let definitions = theirs
        .lines()
        .filter_map(|line| line.strip_prefix("#define ").or(line.contains(" = ").then_some(line)));
    let names = definitions.filter_map(|line| words(line.trim()).next());
    let is_constant = |name: &&str| {
        name.starts_with("MPI_") && *name != "MPI_H_ABI" && *name == name.to_uppercase()
    };
    let shown: String = names.filter(is_constant).map(|name| format!("SHOW({name})\n")).collect();
    assert!(shown.lines().count() > 300);
    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, shown).unwrap();
    let [ours, expected] = [PREFIX.join("include/mpi.h"), path].map(|header| {
        run(
            "driven/layouts",
            &[format!("-DHEADER={header:?}"), format!("-DCONSTANTS={:?}", list.path())],
            "1",
        )
    });
    assert_eq!(ours, expected);
    assert_exported(&theirs);
}

fn the_docs_say_which_functions_work() {
    let docs = fs::read_to_string(format!("{CRATE}/../../docs/mpi.md")).unwrap();
    let table = include_str!(concat!(env!("OUT_DIR"), "/functions.md"));
    assert!(docs.contains(table), "docs/mpi.md should have this table:\n{table}");
}

fn main() -> ExitCode {
    fn trial(name: &str, test: impl FnOnce() + Send + 'static) -> Trial {
        Trial::test(name, || {
            test();
            Ok(())
        })
    }
    let standing = |name: String| trial(&name.clone(), move || run_on_each_size(&name));
    let mut trials: Vec<_> = programs().into_iter().map(standing).collect();
    trials.extend([
        trial("every_declared_function_is_exported", || assert_exported(HEADER)),
        trial(
            "a_driver_may_be_loaded_after_the_first_message",
            a_driver_may_be_loaded_after_the_first_message,
        ),
        trial(
            "buffers_may_be_host_device_or_shared_memory",
            buffers_may_be_host_device_or_shared_memory,
        ),
        trial(
            "large_count_calls_move_more_than_four_gib",
            large_count_calls_move_more_than_four_gib,
        )
        .with_ignored_flag(available_kib() < 9 << 20),
        trial("the_docs_say_which_functions_work", the_docs_say_which_functions_work),
        trial("the_abi_is_that_of_mpichs_header", the_abi_is_that_of_mpichs_header)
            .with_ignored_flag(mpich_header().is_none()),
    ]);
    trials.extend(launched::TESTS.map(|(name, test)| trial(name, test)));
    trials.extend(jobs::TESTS.map(|(name, test)| trial(name, test)));
    let bindings = bindings::tests().into_iter();
    trials.extend(
        bindings.map(|(name, test, can_run)| trial(name, test).with_ignored_flag(!can_run)),
    );
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}
