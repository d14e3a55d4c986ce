//! How a job ends when a rank fails or the launcher is signalled.

use std::fs;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::harness::{Ended, Running, eventually, run, start};

crate::tests![
    waiting_for_ranks_that_finalized_unseen_is_an_error,
    a_panic_ends_ranks_that_wait_in_a_barrier,
    a_rank_that_dies_before_joining_ends_those_in_start_up,
    a_rank_that_leaves_quietly_fails_the_job,
    abort_ends_ranks_that_ignore_sigterm,
    the_code_is_that_of_the_rank_that_died_first,
    a_failure_takes_grandchildren_in_other_sessions_with_it,
    success_lets_helpers_finish_and_leaves_none,
    a_child_that_the_launcher_inherited_is_left_alone,
    sigint_and_sigterm_reach_each_handler_once_and_end_the_job,
    ranks_that_handle_sigterm_choose_the_exit_code,
    killing_either_half_of_the_launcher_leaves_nothing,
    other_signals_are_passed_on_and_end_nothing,
    nonsense_on_the_pmi_socket_fails_the_job,
    ranks_that_the_launcher_ends_never_see_each_other_go,
    the_librarys_errors_after_a_failure_are_counted,
    a_programs_errors_after_a_failure_all_show_and_the_cause_is_repeated,
    lines_like_the_librarys_are_kept_if_nothing_fails,
];

fn a_panic_ends_ranks_that_wait_in_a_barrier() {
    let ended = run("$RW run -n 4 $RANK rank panic").expect(101, "the halo is torn");
    assert!(ended.stderr.lines().last().unwrap().starts_with("rankwire: rank 2 "), "{ended:?}");
}

fn a_rank_that_dies_before_joining_ends_those_in_start_up() {
    run("$RW run -n 3 $RANK rank gather : sh -c 'printf last >&2; exit 5'")
        .expect(5, "last\nrankwire: rank 3 (sh) exited with code 5\n");
    run("$RW run -n 3 $RANK rank gather : sh -c 'kill -KILL $$'")
        .expect(137, "rank 3 (sh) was killed by signal 9 (SIGKILL)");
}

fn a_rank_that_leaves_quietly_fails_the_job() {
    run("$RW run -n 3 $RANK rank skip-finalize").expect(1, "exited without finalizing");
    run("$RW run -n 3 $RANK rank hang-up").expect(1, "left the job without finalizing");
    run("$RW run true : -n 2 $RANK rank gather").expect(1, "rank 0 (true) exited without joining");
    run("$RW run $RANK rank finalize-early : $RANK rank gather")
        .expect(1, "has finalized, but other ranks");
}

fn abort_ends_ranks_that_ignore_sigterm() {
    run("$RW run -n 4 $RANK rank abort").expect(42, "aborted the job with code 42");
}

fn keeper_of(job: &Running) -> Pid {
    let name = |pid: &Pid| fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_pid())).ok();
    job.processes().into_iter().find(|pid| name(pid).as_deref() == Some("rw-keeper\n")).unwrap()
}

fn the_code_is_that_of_the_rank_that_died_first() {
    // The wrapper of the first to die is the last to exit.
    let wrapped = r#"bash -c '$RANK rank domino; code=$?; ((code == 7)) && sleep 0.3; exit $code'"#;
    for program in ["$RANK rank domino", wrapped] {
        let job = start(&format!("exec $RW run -n 5 {program}"));
        job.await_output("ready", 5);
        // With the keeper stopped, it finds all of them dead at once.
        let keeper = keeper_of(&job);
        kill_process(keeper, Signal::STOP).unwrap();
        fs::write(job.path("go"), "").unwrap();
        assert!(eventually(|| job.processes().len() == 2));
        kill_process(keeper, Signal::CONT).unwrap();
        job.finish().expect(7, "rank 2 ");
    }
}

fn a_failure_takes_grandchildren_in_other_sessions_with_it() {
    run(r#"$RW run --grace 0.2 -n 2 sh -c 'trap "" TERM; (setsid sleep 99 &); sleep 99 & exit 3'"#)
        .expect(3, "exited with code 3");
}

fn success_lets_helpers_finish_and_leaves_none() {
    let ended = run("$RW run -n 2 sh -c 'sleep 99 & (sleep 0.1; echo late) &'").expect(0, "");
    assert_eq!(ended.stdout, "late\nlate\n");
}

fn a_child_that_the_launcher_inherited_is_left_alone() {
    run("(sleep 99 & echo $! >pid; exec $RW run -n 2 false 2>/dev/null)
         grep -q 'State:.[SR]' /proc/$(<pid)/status && kill $(<pid) || exit 1
         while grep -qs 'State:.[SR]' /proc/$(<pid)/status; do sleep 0.01; done")
    .expect(0, "");
}

fn blocked_job() -> Running {
    let job =
        start("exec $RW run --grace 1 -n 4 sh -c '(setsid sleep 99 &); exec $RANK rank block'");
    job.await_output("ready", 4);
    job
}

#[track_caller]
pub fn assert_regions_are_gone(ended: &Ended) {
    let regions: Vec<_> =
        ended.stdout.lines().filter_map(|line| line.strip_prefix("ready ")).collect();
    assert_eq!(regions.len(), 4);
    assert!(regions.iter().all(|region| !fs::exists(region).unwrap()), "{regions:?}");
}

fn sigint_and_sigterm_reach_each_handler_once_and_end_the_job() {
    for signal in [Signal::INT, Signal::TERM] {
        let job = blocked_job();
        kill_process_group(job.pid(), signal).unwrap();
        let ended = job.finish().expect(128 + signal.as_raw(), "--grace");
        assert_eq!(ended.stdout.matches("caught").count(), 4);
        assert_regions_are_gone(&ended);
    }
}

fn ranks_that_handle_sigterm_choose_the_exit_code() {
    for (trap, code) in [("exit 0", 0), ("-", 143)] {
        let job = start(&format!(
            r#"exec $RW run -n 2 sh -c 'sleep 99 & trap "{trap}" TERM; echo ready; wait'"#
        ));
        job.await_output("ready", 2);
        job.signal(Signal::TERM);
        job.finish().expect(code, "");
    }
}

fn killing_either_half_of_the_launcher_leaves_nothing() {
    let bystander = tempfile::Builder::new()
        .prefix(&format!("{}:0:7", std::process::id()))
        .rand_bytes(0)
        .tempfile_in("/dev/shm")
        .unwrap();
    let job = blocked_job();
    kill_process_group(job.pid(), Signal::KILL).unwrap();
    assert_regions_are_gone(&job.finish());

    let job = blocked_job();
    kill_process(keeper_of(&job), Signal::KILL).unwrap();
    assert_regions_are_gone(&job.finish().expect(137, "keeper process was killed"));
    assert!(bystander.path().exists());
}

fn other_signals_are_passed_on_and_end_nothing() {
    let job = blocked_job();
    for round in 1..=2 {
        job.signal(Signal::USR1);
        job.await_output("caught", 4 * round);
    }
    assert!(eventually(|| job.read("stderr").contains("the job goes on")));
    job.signal(Signal::HUP);
    assert_regions_are_gone(&job.finish().expect(129, "ranks 0-3 are outside the library"));
}

fn nonsense_on_the_pmi_socket_fails_the_job() {
    run("$RW run bash -c 'echo hello >&$PMI_FD; sleep 99'").expect(1, "does not serve: `hello`");
}

fn waiting_for_ranks_that_finalized_unseen_is_an_error() {
    run("$RW run -n 7 $RANK rank deserted").expect(0, "");
    run("RANKWIRE_TRANSPORT=ofi FI_TCP_IFACE=lo $RW run -n 5 $RANK rank deserted").expect(0, "");
}

fn ranks_that_the_launcher_ends_never_see_each_other_go() {
    // The launcher comes to the wrapped ranks long after the others.
    let wrapper = "($RANK rank wrong-tag; :) & for _ in $(seq 20); do sleep 99 & done; wait";
    let ranks = format!("-n 8 $RANK rank wrong-tag : -n 8 sh -c '{wrapper}'");
    let job = start(&format!("exec $RW run {ranks}"));
    job.await_output("ready", 16);
    job.signal(Signal::TERM);
    job.finish().expect(143, "");

    // Ranks that ignore SIGTERM are ended by SIGKILL.
    for trap in ["", "trap '' TERM;"] {
        let ended = run(&format!("{trap} $RW run --timeout 1 {ranks}")).expect(124, "--timeout");
        assert!(ended.stderr.starts_with("rankwire: the job was ended by"), "{}", ended.stderr);
    }
}

fn the_librarys_errors_after_a_failure_are_counted() {
    for flags in ["", "-l"] {
        let job = format!("$RW run {flags} --grace 20 -n 16 $RANK rank crash-amid-library-errors");
        let stderr = run(&job).expect(7, "rankwire: 12 more of the ranks reported only").stderr;
        assert_eq!(stderr.matches("says why").count(), 3, "{stderr}");
        assert_eq!(stderr.lines().count(), 6, "{stderr}");
    }
}

fn a_programs_errors_after_a_failure_all_show_and_the_cause_is_repeated() {
    let again = "the last lines of rank 0, again:\n  the matrix is singular\nrankwire: rank 0 ";
    let ended = run("$RW run --grace 20 -n 16 $RANK rank crash-amid-own-errors").expect(7, again);
    assert_eq!(ended.stderr.matches("solver: ").count(), 15, "{}", ended.stderr);
}

fn lines_like_the_librarys_are_kept_if_nothing_fails() {
    let line = "rankwire: its own output says why";
    let ended = run(&format!("$RW run -n 8 sh -c 'echo {line} >&2'")).expect(0, line);
    assert_eq!(ended.stderr, format!("{line}\n").repeat(8));
}
