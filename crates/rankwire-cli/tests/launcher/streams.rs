//! The ranks' standard streams, through files and pipes.

use std::fs;

use rustix::process::Signal;

use crate::harness::{eventually, run, start};

crate::tests![
    long_lines_are_never_mixed_even_for_a_slow_reader,
    block_buffered_lines_are_never_mixed,
    binary_data_passes_through_rank_0_unchanged,
    unfinished_last_lines_are_kept_apart,
    stdout_and_stderr_stay_apart_or_in_order,
    a_prompt_shows_before_its_line_ends,
    an_unfinished_line_does_not_block_other_ranks_for_ever,
    a_closed_stdout_ends_the_job_quietly,
    a_full_disk_fails_the_job,
    a_stuck_reader_holds_ranks_back_but_not_signals,
];

fn long_lines_are_never_mixed_even_for_a_slow_reader() {
    let ended = run(r#"$RW run -n 4 sh -c 'for size in 10 1000000 70000 5000; do
            head -c $size /dev/zero | tr "\0" $RANKWIRE_RANK; echo; done' | (sleep 0.5; cat)"#)
    .expect(0, "");
    let lines =
        |rank: usize| [10, 5000, 70_000, 1_000_000].map(|size| rank.to_string().repeat(size));
    let lengths: Vec<_> = ended.stdout.lines().map(str::len).collect();
    assert!(ended.sorted_lines() == (0..4).flat_map(lines).collect::<Vec<_>>(), "{lengths:?}");
}

fn block_buffered_lines_are_never_mixed() {
    let ended = run("$RW run -l -n 4 seq 50000").expect(0, "");
    for rank in 0..4 {
        let label = format!("[{rank}] ");
        let numbers =
            ended.stdout.lines().filter_map(|line| line.strip_prefix(&label)?.parse::<u32>().ok());
        assert!(numbers.eq(1..=50_000), "rank {rank}");
    }
}

fn binary_data_passes_through_rank_0_unchanged() {
    run("head -c 3000000 $RANK >data
         $RW run -n 3 cat <data | cmp - data && cat data | $RW run -n 3 cat | cmp - data")
    .expect(0, "");
}

fn unfinished_last_lines_are_kept_apart() {
    assert_eq!(run("$RW run -n 3 printf x").expect(0, "").stdout, "x\nx\nx");
}

fn stdout_and_stderr_stay_apart_or_in_order() {
    let job = "$RW run true : sh -c 'echo a; echo b >&2; echo c'";
    assert_eq!(run(job).expect(0, "b\n").stdout, "a\nc\n");
    assert_eq!(run(&format!("{job} 2>&1")).expect(0, "").stdout, "a\nb\nc\n");
}

fn a_prompt_shows_before_its_line_ends() {
    let job = start(r#"mkfifo in; $RW run sh -c 'printf "name? "; read x; echo $x' : true <>in"#);
    job.await_output("name? ", 1);
    fs::write(job.path("in"), "me\n").unwrap();
    assert_eq!(job.finish().expect(0, "").stdout, "name? me\n");
}

fn an_unfinished_line_does_not_block_other_ranks_for_ever() {
    let ended = run("mkfifo done; $RW run sh -c 'printf wait; cat done' : \
                     sh -c 'until grep -q wait stdout; do sleep 0.02; done; seq 99999; : >done'");
    assert!(ended.expect(0, "").stdout.starts_with("wait\n1\n2\n"));
}

fn a_closed_stdout_ends_the_job_quietly() {
    for size in [1, 3] {
        let ended = run(&format!("set -o pipefail; $RW run -n {size} yes | head -1"));
        assert_eq!(ended.expect(141, "").stdout, "y\n");
    }
}

fn a_full_disk_fails_the_job() {
    run("$RW run -n 2 echo x >/dev/full").expect(1, "No space left");
}

fn a_stuck_reader_holds_ranks_back_but_not_signals() {
    let job = start(
        "mkfifo out; exec $RW run --grace 0.2 -n 2 \
         sh -c 'touch began; head -c 20000000 /dev/zero; touch ended' 1<>out",
    );
    assert!(eventually(|| job.path("began").exists()));
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(!job.path("ended").exists(), "the launcher buffered 20 MB");
    job.signal(Signal::TERM);
    job.finish().expect(143, "");
}
