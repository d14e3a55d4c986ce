//! Jobs that go on without a dead rank.

use rustix::process::Signal;

use crate::harness::{run, start};
use crate::hosts::across;

crate::tests![
    survivors_learn_of_the_dead_and_finish,
    survivors_outlive_a_lost_host,
    jobs_outlive_random_deaths,
    losses_count_unless_a_rank_has_finalized,
    an_abort_a_signal_or_a_death_in_start_up_still_ends_the_job,
];

fn survivors_learn_of_the_dead_and_finish() {
    for (flag, death, words) in [
        ("--keep-going", "kill -9 $PPID", "was killed by signal 9 (SIGKILL); the job goes on"),
        ("--with-ft ulfm", "exit 3", "exited with code 3; the job goes on"),
        ("-disable-auto-cleanup", "true", "exited without finalizing"),
    ] {
        let ended =
            run(&format!("VICTIMS=0,2 DEATH='{death}' $RW run {flag} -n 4 $RANK rank survive"));
        let ended = ended.expect(0, words).expect(0, "the job finished without ranks 0, 2\n");
        assert_eq!(ended.stdout, "[0, 2]\n".repeat(2));
    }
    let script = "VICTIMS=1 DEATH=false $RW run --keep-going -n 2 bash -c '$RANK rank survive || { exec 40>&-; \
        until [ -e done ]; do sleep 0.05; done; }; touch done'";
    let ended = run(script).expect(0, "left the job without finalizing; the job goes on");
    assert_eq!(ended.stdout, "[1]\n");
}

fn survivors_outlive_a_lost_host() {
    let job = across(
        "$ACROSS --keep-going -H a,b:2,c -x VICTIMS=1,2 \
         -x DEATH='sleep 1; kill -9 $(ps -o ppid= $PPID); sleep 99' $RANK rank survive",
    );
    let ended = job.finish().expect(0, "lost ranks 1-2 on b").expect(0, "without ranks 1-2");
    assert_eq!(ended.stdout, "[1, 2]\n".repeat(2));
}

fn jobs_outlive_random_deaths() {
    let ended = run("$CI/stress/kill-runs --rankwire $RW --keep-going --limit 15 6").expect(0, "");
    assert!(ended.stdout.starts_with("6 runs ended well"), "{ended:?}");
}

fn losses_count_unless_a_rank_has_finalized() {
    let ended = run("$RW run --keep-going sh -c 'exit 5' : sh -c 'sleep 1; echo done'");
    assert_eq!(ended.expect(5, "rank 0 failed and no rank finalized").stdout, "done\n");
    let script =
        "VICTIMS=1 DEATH=false $RW run --keep-going -n 2 sh -c '$RANK rank survive && exit 6'";
    run(script).expect(6, "rank 0 (sh) exited with code 6");
    run("$RW run --keep-going -n 2 $RANK rank join").expect(0, "");
}

fn an_abort_a_signal_or_a_death_in_start_up_still_ends_the_job() {
    run("$RW run --keep-going -n 4 $RANK rank abort").expect(42, "aborted the job");
    run("$RW run --keep-going $RANK rank gather : sh -c 'exit 7'")
        .expect(7, "start-up needs every rank");
    run("$RW run --keep-going sleep 99 : ./missing").expect(127, "no such file");
    let job = start("exec $RW run --keep-going -n 2 sh -c 'echo ready; exec sleep 99'");
    job.await_output("ready", 2);
    job.signal(Signal::TERM);
    job.finish().expect(143, "");
}
