//! Tests of MPICH's ABI, of Fortran, and of what build systems ask.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{CRATE, PREFIX, mpich_header, output, words};

/// Each test, and whether this machine has what it needs.
pub fn tests() -> Vec<(&'static str, fn(), bool)> {
    let has = |program| Command::new(program).arg("--version").output().is_ok();
    let (mpich, fortran) = (mpich_header().is_some(), has("gfortran"));
    macro_rules! named {
        ($($test:ident: $can_run:expr,)*) => { vec![$((stringify!($test), $test as fn(), $can_run)),*] };
    }
    named! {
        mpichs_abi_has_the_constants_and_functions_of_its_header: mpich,
        programs_built_for_mpich_run_in_its_place: mpich,
        fortran_built_for_mpich_runs_in_its_place: mpich && fortran,
        a_handle_of_another_abi_is_named: true,
        fortran_has_its_three_bindings: fortran,
        fortran_passes_sections_of_device_arrays: fortran,
        cmake_finds_c_and_fortran: fortran && has("cmake"),
        pkg_config_and_the_wrappers_give_flags_that_build: has("pkg-config"),
    }
}

fn mpich() -> PathBuf {
    mpich_header().unwrap().parent().unwrap().join("..").canonicalize().unwrap()
}

fn source(name: &str) -> String {
    format!("{CRATE}/tests/{name}")
}

fn mpiexec(flags: &[&str], program: &Path) -> Command {
    let mut job = Command::new("timeout");
    job.arg("300").arg(PREFIX.join("bin/mpiexec")).args(flags).args(["-n", "3"]).arg(program);
    job
}

/// Builds as conda does, with MPICH's library in the old kind of run path, which nothing overrides.
fn run_built_for_mpich(compiler: &str, name: &str, library: &str) -> String {
    let (folder, mpich) = (tempfile::tempdir().unwrap(), mpich().display().to_string());
    let (program, mut compile) = (folder.path().join("rank"), Command::new(compiler));
    compile
        .arg(source(name))
        .arg("-o")
        .arg(&program)
        .args([format!("-I{mpich}/include"), format!("-L{mpich}/lib")]);
    output(compile.args([
        &format!("-Wl,--disable-new-dtags,-rpath,{mpich}/lib"),
        "-pthread",
        library,
        "-lmpi",
    ]));
    output(&mut mpiexec(&["--replace-mpi"], &program))
}

fn mpichs_abi_has_the_constants_and_functions_of_its_header() {
    let table = fs::read_to_string(format!("{CRATE}/abi/constants.txt")).unwrap();
    let theirs = fs::read_to_string(mpich().join("include/mpi.h")).unwrap();
    let theirs: Vec<_> = words(&theirs).collect();
    // MPICH's header makes symbols of these, whose values are the library's to choose.
    let symbols = ["DUP_FN", "WEIGHT", "F_STATUS_IG", "F_STATUSES_IG", "F08_", "ALL_HANDLES"];
    let names = table.split_whitespace().filter_map(|it| Some(it.split_once('=')?.0));
    let names = names.filter(|name| !symbols.iter().any(|it| name.contains(it)));
    let names =
        names.map(|name| format!("MPI{}{name}", if name.starts_with("X_") { "" } else { "_" }));
    let shown: String =
        names.filter(|it| theirs.contains(&&**it)).map(|it| format!("SHOW({it})\n")).collect();
    assert!(shown.lines().count() > 300);
    let folder = tempfile::tempdir().unwrap();
    let (list, program) = (folder.path().join("list"), folder.path().join("show"));
    fs::write(&list, shown + "SHOW(sizeof(MPI_File)) SHOW(sizeof(MPI_F08_status))").unwrap();
    let headers = [Path::new(env!("OUT_DIR")).join("bindings/mpich"), mpich().join("include")];
    let [ours, expected] = headers.map(|folder| {
        let mut compile = Command::new("cc");
        compile.args(["-DHEADER=<mpi.h>", &format!("-DCONSTANTS={list:?}"), "-I"]).arg(folder);
        output(compile.arg(source("programs/driven/layouts.c")).arg("-o").arg(&program));
        output(&mut Command::new(&program))
    });
    assert_eq!(ours, expected);

    let exported =
        |library: PathBuf| output(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    let (ours, theirs) = (
        exported(PREFIX.join("lib/mpich-abi/libmpi.so.12")),
        exported(mpich().join("lib/libmpi.so.12")),
    );
    let ours: Vec<_> = words(&ours).collect();
    let missing: Vec<_> =
        words(&theirs).filter(|it| it.starts_with("MPI_") && !ours.contains(it)).collect();
    assert_eq!(missing, [""; 0]);
}

fn programs_built_for_mpich_run_in_its_place() {
    let printed = run_built_for_mpich("cc", "programs/constants_keep_their_meaning.c", "-lm");
    assert!(printed.starts_with("rankwire"), "{printed}");
    run_built_for_mpich("cc", "programs/driven/mpich_handles.c", "-lm");
    for name in [
        "a_wait_ends_any_mix_of_requests",
        "collectives_give_the_standard_results",
        "graphs_answer_queries_and_carry_neighbour_collectives",
        "messages_arrive_in_every_mode",
        "spawned_jobs_work_with_their_parents_and_each_other",
        "windows_of_every_flavor_work",
    ] {
        run_built_for_mpich("cc", &format!("programs/{name}.c"), "-lm");
    }
}

fn fortran_built_for_mpich_runs_in_its_place() {
    let printed = run_built_for_mpich("gfortran", "fortran/header.f", "-lmpifort");
    assert!(printed.contains("rankwire"), "{printed}");
}

fn a_handle_of_another_abi_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("rank");
    let mpichs = PREFIX.join("lib/mpich-abi/libmpi.so.12");
    for (library, handle, words) in [
        (None, "0x44000000", "is of MPICH's ABI"),
        (None, "&ompi_mpi_comm_world", "is Open MPI's"),
        (Some(&mpichs), "MPI_COMM_WORLD", "is of the standard ABI"),
    ] {
        let mut mpicc = Command::new(PREFIX.join("bin/mpicc"));
        mpicc.arg(source("programs/driven/foreign_handle.c")).args(library).arg("-rdynamic");
        output(mpicc.arg(format!("-DHANDLE={handle}")).arg("-o").arg(&program));
        let done = Command::new(&program)
            .env("LD_LIBRARY_PATH", mpichs.parent().unwrap())
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&done.stderr);
        assert!(!done.status.success() && errors.contains(words), "{handle}: {errors}");
    }
}

fn fortran_has_its_three_bindings() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("rank");
    for (wrapper, name) in
        [("mpif77", "header.f"), ("mpif90", "module.f90"), ("mpifort", "sections.f90")]
    {
        let mut compile = Command::new(PREFIX.join("bin").join(wrapper));
        output(
            compile
                .current_dir(&folder)
                .arg(source(&format!("fortran/{name}")))
                .arg("-o")
                .arg(&program),
        );
        output(&mut mpiexec(&[], &program));
    }
}

fn fortran_passes_sections_of_device_arrays() {
    let folder = tempfile::tempdir().unwrap();
    let (program, mut compile) =
        (folder.path().join("rank"), Command::new(PREFIX.join("bin/mpifort")));
    compile.args(["fortran/device.f90", "fortran/device.c"].map(source));
    output(compile.args(["-ldl", "-o"]).arg(&program));
    let mut job = mpiexec(&[], &program);
    job.env(ze_test_driver::LOADER_VARIABLE, ze_test_driver::path());
    output(
        job.env(ze_test_driver::SWITCHES_VARIABLE, ze_test_driver::Switch::GlobalPointers.name()),
    );
}

fn cmake_finds_c_and_fortran() {
    let folder = tempfile::tempdir().unwrap();
    let mut cmake = Command::new("cmake");
    cmake.args(["-S", &source("fortran"), "-B"]).arg(folder.path());
    output(cmake.arg(format!("-DMPI_HOME={}", PREFIX.display())));
    output(Command::new("cmake").arg("--build").arg(folder.path()));
    output(&mut mpiexec(&[], &folder.path().join("sections")));
}

fn pkg_config_and_the_wrappers_give_flags_that_build() {
    let folder = tempfile::tempdir().unwrap();
    let (bin, rank) = (r#""$0/bin""#, source("programs/driven/describe_rank.c"));
    for command in [
        r#"cc $(PKG_CONFIG_PATH="$0/lib/pkgconfig" pkg-config --cflags mpi) '$1' $(PKG_CONFIG_PATH="$0/lib/pkgconfig" pkg-config --libs mpi)"#.to_owned(),
        format!("cc $({bin}/mpicc --showme:compile) '$1' $({bin}/mpicc --showme:link)"),
        format!(r#"$({bin}/mpicc -compile-info) -c '$1' -o rank.o && $({bin}/mpic++ -link-info rank.o)"#),
    ] {
        let script = format!("eval \"{command}\" && ./a.out && rm a.out");
        let printed = output(Command::new("bash").current_dir(&folder).args(["-c", &script]).arg(&*PREFIX).arg(&rank));
        assert!(printed.starts_with("0 -1 "), "{command}: {printed}");
    }
}
