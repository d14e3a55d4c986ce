//! Job scripts that were written for Hydra or Open MPI, and programs that were built for MPICH.

use crate::harness::run;
use crate::hosts::across;

crate::tests![
    open_mpis_usual_line_runs_with_one_note,
    as_mpiexec_it_finds_the_program_here_and_passes_the_environment_on,
    wrappers_find_the_rank_variables_of_other_launchers,
    bindings_are_reported_from_every_host,
    a_host_files_port_goes_to_ssh,
    output_goes_to_the_files_and_gets_the_labels_that_patterns_name,
    replace_mpi_beats_an_rpath_and_dlopen_on_every_host,
];

fn open_mpis_usual_line_runs_with_one_note() {
    let ended = run(
        "ln -s $RW mpirun; NCCL_A=1 ./mpirun --allow-run-as-root -np 2 -H localhost:2 -bind-to none \
        -map-by slot -x 'NCCL_*' -x PATH -mca pml ob1 -mca btl ^openib printenv NCCL_A",
    );
    let note = "rankwire: ignored what only tunes another MPI: -mca pml ob1, -mca btl ^openib\n";
    assert_eq!((&*ended.stdout, &*ended.stderr, ended.code), ("1\n1\n", note, Some(0)));
    run("MPIEXEC_TIMEOUT=1 $RW run sleep 99").expect(124, "--timeout");
}

fn as_mpiexec_it_finds_the_program_here_and_passes_the_environment_on() {
    let job = across(
        r#"ln -s $RW mpiexec; mkdir sub; echo 'echo $HOST $A$B' | tee show >sub/other; chmod +x show sub/other
        export A=a B=b; launch="./mpiexec -launcher-exec ./rsh -hosts x"
        $launch show; $launch -genvlist B show; $launch -genvnone -path sub other"#,
    );
    assert_eq!(job.finish().expect(0, "").stdout, "x ab\nx b\nx\n");
}

fn wrappers_find_the_rank_variables_of_other_launchers() {
    let job = across(
        "$ACROSS -H a,b:2 -x SLURM_LOCALID=0 sh -c 'echo $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE \
         $OMPI_COMM_WORLD_LOCAL_RANK/$OMPI_COMM_WORLD_LOCAL_SIZE \
         $MV2_COMM_WORLD_LOCAL_RANK$PMI_LOCAL_RANK$PALS_LOCAL_RANKID$SLURM_LOCALID$SLURM_PROCID'",
    );
    let lines = ["0/3 0/1 0000", "1/3 0/2 0000", "2/3 1/2 1111"];
    assert_eq!(job.finish().expect(0, "").sorted_lines(), lines);
    let ended = run("$RW run -n 2 env -u PMI_FD -u PMI_RANK -u PMI_SIZE $RANK rank join");
    assert_eq!(ended.expect(0, "").stdout, "alone\nalone\n");
}

fn bindings_are_reported_from_every_host() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..1024).rfind(|&cpu| allowed.is_set(cpu)).unwrap();
    let job = across(&format!(
        "$ACROSS -H a --report-bindings --bind-to user:{cpu} --gpu-per-rank -x CUDA_VISIBLE_DEVICES=3 \
         -x ZE_AFFINITY_MASK= grep Cpus_allowed_list /proc/self/status"
    ));
    let ended =
        job.finish().expect(0, &format!("rank 0 on a has CPUs {cpu}, CUDA_VISIBLE_DEVICES=3\n"));
    assert_eq!(ended.stdout, format!("Cpus_allowed_list:\t{cpu}\n"));
    across("$ACROSS -H a --bind-to user:60000 true").finish().expect(1, "cannot bind to CPU 60000");
}

fn a_host_files_port_goes_to_ssh() {
    let job = across(
        r#"printf '#!/bin/sh\necho $1 $2 $3 $4 >>log; shift 3; exec ./rsh "$@"' >ssh; chmod +x ssh
        printf 'a port=2222\nlocalhost port=2223\n' >hosts
        $RW run --mca plm_rsh_agent ./ssh --mca plm_rsh_args -4 -hostfile hosts true; sort log"#,
    );
    assert_eq!(job.finish().expect(0, "").stdout, "-4 -p 2222 a\n-4 -p 2223 localhost\n");
}

fn output_goes_to_the_files_and_gets_the_labels_that_patterns_name() {
    let job = across(
        r#"launch() { $ACROSS -H a:2,b "$@" sh -c 'echo out$PMI_RANK; echo err >&2'; }
        echo old | tee out.0 err.a >all
        launch -outfile-pattern out.%r -errfile-pattern err.%h; cat out.0 out.2 err.a | xargs
        launch -outfile-pattern all --merge-stderr-to-stdout -prepend-pattern '%h.%r%%:'; sort all | xargs
        launch --output-filename 1%; cat 1%/1/rank.2/std* | xargs
        echo input | $RW run --stdin none cat"#,
    );
    let lines =
        "out0 out2 err err\na.0%:err a.0%:out0 a.1%:err a.1%:out1 b.2%:err b.2%:out2\nerr out2\n";
    assert_eq!(job.finish().expect(0, "").stdout, lines);
    run("$RW run -outfile-pattern /dev/null/%r true").expect(1, "cannot write to /dev/null/0");
}

fn replace_mpi_beats_an_rpath_and_dlopen_on_every_host() {
    let job = across(
        r#"set -e; mkdir -p theirs "our prefix/"{bin,lib/mpich-abi}; ln $RW "our prefix/bin" || cp $RW "our prefix/bin"
        library() { echo "char *$3(void) { return \"$4\"; }" | cc -x c - -shared -fPIC -Wl,-soname,$2 -o "$1/$2"; }
        for who in theirs:theirs "our prefix/lib/mpich-abi:ours"; do
            library "${who%:*}" libmpi.so.12 c ${who#*:}; library "${who%:*}" libmpifort.so.12 fortran ${who#*:}
        done
        rpath=-Wl,--disable-new-dtags,-rpath,$PWD/theirs
        echo 'char *c(void), *fortran(void); int puts(const char *); int main() { puts(c()); puts(fortran()); }' |
            cc -x c - -x none theirs/* $rpath -o linked
        printf '#include <dlfcn.h>\n#include <stdio.h>\nint main() {
            puts(((char *(*)(void))dlsym(dlopen("libmpi.so.12", RTLD_NOW), "c"))()); }' | cc -x c - -ldl $rpath -o late
        cp -al "our prefix" plain
        for prefix in "our prefix" plain; do for flag in '' --replace-mpi; do
            "$prefix/bin/rankwire" run --launcher-exec ./rsh $flag -H localhost,a sh -c './linked; ./late' | uniq -c | xargs
        done; done"#,
    );
    assert_eq!(job.finish().expect(0, "").stdout, "6 theirs\n6 ours\n".repeat(2));
    run("$RW run --replace-mpi true")
        .expect(1, "lib/mpich-abi/libmpi.so.12; use the mpiexec of a prefix");
}
