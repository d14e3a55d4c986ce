//! Starting programs: flags, environment, start-up, and likeness to a shell.

use rustix::process::Signal;

use crate::harness::{run, start};

crate::tests![
    each_rank_gets_its_place_directory_and_variables,
    under_the_name_mpiexec_it_is_the_launcher,
    a_program_that_cannot_run_gets_a_shells_exit_code,
    arguments_pass_through_unchanged,
    ranks_inherit_signals_limits_and_descriptors_as_from_a_shell,
    under_nohup_a_hangup_ends_nothing,
    sigtstp_and_sigcont_sent_to_the_launcher_reach_the_ranks,
    ranks_stay_within_the_launchers_cpus,
    many_ranks_start_under_a_low_descriptor_limit,
    many_ranks_of_the_library_start_meet_and_stop,
    impossible_sizes_are_refused,
    a_script_can_run_several_programs_in_a_row,
    a_process_that_cannot_join_is_told_why,
];

/// These need MPICH's programs on the PATH.
pub const MPICH_TESTS: &[(&str, fn())] = &[
    ("an_mpich_program_runs_under_the_launcher", an_mpich_program_runs_under_the_launcher),
    ("the_client_works_under_hydra", the_client_works_under_hydra),
];

fn each_rank_gets_its_place_directory_and_variables() {
    let ended = run(r#"mkdir one two
        show='echo $RANKWIRE_RANK $RANKWIRE_LOCAL_RANK $RANKWIRE_SIZE $A$B$C $(basename $(pwd -P))'
        $RW run -l -genv A a -n 2 -wdir one -env B b sh -c "$show" : -x C=c -wdir two sh -c "$show""#);
    let lines = ["[0] 0 0 3 abc one", "[1] 1 1 3 abc one", "[2] 2 2 3 ac two"];
    assert_eq!(ended.expect(0, "").sorted_lines(), lines);
}

fn under_the_name_mpiexec_it_is_the_launcher() {
    let ended = run("for name in mpiexec mpirun; do ln -s $RW $name; ./$name -np 2 echo x; done");
    assert_eq!(ended.expect(0, "").stdout, "x\n".repeat(4));
}

fn a_program_that_cannot_run_gets_a_shells_exit_code() {
    run("$RW run -n 4 no-such-program").expect(127, "no-such-program: command not found");
    run("$RW run sleep 99 : ./missing").expect(127, "./missing: no such file");
    run("touch plain; $RW run plain").expect(127, "write ./plain");
    run("touch plain; $RW run -n 2 ./plain").expect(126, "permission denied");
    run("$RW run /").expect(126, "is a directory");
    run("echo '#!/no/shell' >s; chmod +x s; $RW run ./s").expect(127, "interpreter");
    run("echo 'exit 4' >s; chmod +x s; PATH=$PWD:$PATH $RW run s").expect(4, "code 4");
}

fn arguments_pass_through_unchanged() {
    run(r#"words=($'\xff\xfe' '' -n --help -- 'a b')
        cmp <($RW run printf '<%s>' "${words[@]}") <(printf '<%s>' "${words[@]}") && wait"#)
    .expect(0, "");
}

fn ranks_inherit_signals_limits_and_descriptors_as_from_a_shell() {
    run(r#"ulimit -Sn 200; trap '' USR2; exec 3>three
        show=(grep -hE '^Sig(Blk|Ign)|open files' /proc/self/status /proc/self/limits)
        "${show[@]}" >direct; $RW run -n 2 "${show[@]}" | sort -u >launched
        sort direct | diff - launched >&2
        ls /proc/self/fd >direct; $RW run ls /proc/self/fd : true | grep -vx 40 | diff direct - >&2"#)
    .expect(0, "");
}

fn under_nohup_a_hangup_ends_nothing() {
    let job = start("exec nohup $RW run --grace 0 -n 2 sh -c 'echo ready; sleep 1; echo done'");
    job.await_output("ready", 2);
    job.signal(Signal::HUP);
    assert_eq!(job.finish().expect(0, "").sorted_lines(), ["done", "done", "ready", "ready"]);
}

fn sigtstp_and_sigcont_sent_to_the_launcher_reach_the_ranks() {
    run(r#"set -m; mkfifo end; $RW run sh -c 'echo $$ >pid; read x <end' : true & set +m
        stopped() { grep -q 'T (stopped)' /proc/$1/status; }
        until [ -s pid ]; do sleep 0.01; done; kill -TSTP $!
        until stopped $! && stopped $(<pid); do sleep 0.01; done; kill -CONT $!
        echo >end; wait -f $!"#)
    .expect(0, "");
}

fn ranks_stay_within_the_launchers_cpus() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..1024).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    let names: Vec<_> = cpus.iter().map(usize::to_string).collect();
    let sets = |flags: &str| {
        let show = "awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status";
        let ended = run(&format!("taskset -c {} $RW run {flags} {show}", names.join(",")));
        let mut sets: Vec<_> =
            ended.expect(0, "").stdout.lines().map(|set| set.replace('-', ",")).collect();
        sets.sort_by_key(|set| set.parse::<usize>().ok());
        sets
    };
    assert_eq!(sets(&format!("-n {}", cpus.len())), names);
    assert_eq!(sets("-n 1"), [names.join(",")]);
    assert_eq!(sets("-n 3"), vec![names.join(","); 3]);
    assert_eq!(sets("-n 2 -bind-to none"), vec![names.join(","); 2]);
}

fn many_ranks_start_under_a_low_descriptor_limit() {
    let ended = run("ulimit -Sn 1024; $RW run -n 256 $RANK rank gather").expect(0, "");
    assert_eq!(ended.stdout, "gathered\n".repeat(256));
    let ended = run("ulimit -n 1024; $RW run -n 256 echo x").expect(0, "");
    assert_eq!(ended.stdout, "x\n".repeat(256));
}

fn many_ranks_of_the_library_start_meet_and_stop() {
    run("$RW run -n 64 $RANK rank meet").expect(0, "");
}

fn impossible_sizes_are_refused() {
    run("$RW run -n 0 true").expect(2, "from 1 to 4194304");
    run("$RW run -n 100000000 true").expect(2, "from 1 to 4194304");
    run("ulimit -n 4096; $RW run -n 1000000 true").expect(1, "start fewer ranks");
    assert_eq!(run("ulimit -n 64; $RW run -n 100 echo x").expect(1, "ulimit -Hn").stdout, "");
}

fn a_script_can_run_several_programs_in_a_row() {
    let ended = run("$RW run -n 3 sh -c '$RANK rank gather && $RANK rank gather'").expect(0, "");
    assert_eq!(ended.stdout, "gathered\n".repeat(6));
}

fn a_process_that_cannot_join_is_told_why() {
    assert_eq!(run("$RANK rank join").expect(0, "").stdout, "alone\n");
    run("$RW run $RANK rank join-again").expect(0, "already joined").expect(0, "child of a rank");
    run("PMI_FD=1 PMI_RANK=0 PMI_SIZE=2 $RANK rank join").expect(9, "not a launcher's socket");
    run("OMPI_COMM_WORLD_SIZE=2 $RANK rank join").expect(9, "Open MPI");
}

fn an_mpich_program_runs_under_the_launcher() {
    let ended = run(r#"lib=$(dirname $(command -v mpichversion))/../lib
        MPICH_CC=cc mpicc -Wl,-rpath,$lib -x c -o sum - <<'END'
        #include <mpi.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
            int rank, sum;
            MPI_Init(&argc, &argv);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%d %d\n", rank, sum);
            return MPI_Finalize();
        }
END
        FI_PROVIDER=tcp FI_TCP_IFACE=lo UCX_TLS=self,sm $RW run -n 3 ./sum"#);
    assert_eq!(ended.expect(0, "").sorted_lines(), ["0 3", "1 3", "2 3"]);
}

fn the_client_works_under_hydra() {
    let hydra = "mpiexec.hydra -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1";
    let ended = run(&format!("{hydra} -n 3 $RANK rank gather")).expect(0, "");
    assert_eq!(ended.stdout, "gathered\n".repeat(3));
    let hydra = hydra.replace("-hosts 127.0.0.1", "-hosts 127.0.0.1,127.0.0.2");
    let ended = run(&format!("{hydra} -n 3 $RANK rank directory")).expect(0, "");
    assert_eq!(ended.sorted_lines(), ["0 [0, 2]", "0 [0, 2]", "0 [1]"]);
}
