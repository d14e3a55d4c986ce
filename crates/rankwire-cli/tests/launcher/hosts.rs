//! Jobs on several hosts. `./rsh` stands in for ssh: it gives the agent a shell, another directory
//! and an environment of its own, in which `$HOST` is the host's name.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Running, run, start};

crate::tests![
    ranks_go_to_the_slots_of_a_host_file_or_allocation,
    arguments_and_variables_arrive_as_typed,
    each_local_rank_gets_one_gpu_on_request,
    ranks_on_all_hosts_gather_and_share_one_secret,
    streams_cross_the_link_unchanged,
    a_host_that_cannot_run_its_ranks_is_named,
    a_failed_rank_is_named_with_its_host,
    signals_reach_ranks_on_other_hosts,
    a_silent_link_is_reported_and_a_quiet_one_is_not,
    agents_start_agents_and_pass_everything_through,
    a_lost_agent_takes_its_branch_along_and_is_named,
    killing_random_processes_leaves_nothing,
];

/// Makes `./rsh`, and `$ACROSS` to launch through it.
pub const RSH: &str = r#"cat >rsh <<'END'
#!/bin/sh
host=$1; shift; cd /; echo Welcome to $host
test $host = down && { echo "no route to $host" >&2; exit 255; }
exec env -i HOST=$host PATH="$PATH" SCRATCH="$SCRATCH" sh -c "exec $*"
END
chmod +x rsh; ACROSS="$RW run --launcher-exec ./rsh"
"#;

pub fn across(script: &str) -> Running {
    start(&format!("{RSH}{script}"))
}

fn ranks_go_to_the_slots_of_a_host_file_or_allocation() {
    let show = "sh -c 'echo ${HOST:-here} $RANKWIRE_LOCAL_RANK/$MPI_LOCALNRANKS'";
    for launch in [
        r"printf 'a:2\r\nlocalhost\r\nb\r\n' >hosts; $ACROSS -f hosts",
        r"printf 'a slots=2\nlocalhost\nb slots=9' >hosts; $ACROSS --hostfile hosts -n 4",
        "$ACROSS -H a,a,localhost,b",
        "SLURM_JOB_NODELIST=a,n1,b SLURM_TASKS_PER_NODE='2,1(x2)' SLURMD_NODENAME=n1 $ACROSS",
        r"printf 'a\na\nlocalhost\nb\n' >nodes; PBS_NODEFILE=nodes $ACROSS -genvnone",
        "LSB_MCPU_HOSTS='a 2 localhost 1 b 1' $ACROSS -genvnone",
        r"printf 'a 2 q@a UNDEFINED\nlocalhost 1 q\nb 1 q\n' >pe; PE_HOSTFILE=pe $ACROSS -genvnone",
        "$ACROSS --fan-out 1 -H a:2,localhost,b",
        &format!("$ACROSS -ppn 2 -host a {show} : -n 1 -host localhost {show} : -n 1 -host b"),
    ] {
        let ended = across(&format!("{launch} --tag-output {show}")).finish().expect(0, "");
        let lines = ["[0] a 0/2", "[1] a 1/2", "[2] here 0/1", "[3] b 0/1"];
        assert_eq!(ended.sorted_lines(), lines, "{launch}");
    }
    run(r"printf 'a\nb slots=two\n' >hosts; $RW run -f hosts true").expect(2, "hosts, line 2");
}

fn arguments_and_variables_arrive_as_typed() {
    let job = across(
        r#"odd=$'it\'s "$HOME" `id` \\ *;\n\xff'; mkdir "$odd" "it's"; ln $RW "it's/rw" || cp $RW "it's/rw"
        export RANKWIRE_LOG=$odd FI_X=$odd NAMED=$odd PRIVATE=1; top=$PWD; cd "$odd"
        show='printf "<%s>" "$@" "$RANKWIRE_LOG" "$FI_X" "$NAMED" "$G" "$E" "$PRIVATE" "${PWD##*/}"'
        launch=("$top/it's/rw" run --launcher-exec $top/rsh -H a -x NAMED -genv G "$odd" -env E="$odd")
        "${launch[@]}" sh -c "$show" sh "$odd" '' >found
        printf '<%s>' "$odd" '' "$odd" "$odd" "$odd" "$odd" "$odd" '' "$odd" | cmp - found >&2
        "${launch[@]}" -genvall -wdir /usr sh -c 'echo $PRIVATE $PWD'"#,
    );
    assert_eq!(job.finish().expect(0, "").stdout, "1 /usr\n");
}

fn each_local_rank_gets_one_gpu_on_request() {
    let job = across(
        "$ACROSS -l -H a:3,b --gpu-per-rank -x CUDA_VISIBLE_DEVICES=4,GPU-9 -x ZE_AFFINITY_MASK=0.1 \
         sh -c 'echo $CUDA_VISIBLE_DEVICES $ZE_AFFINITY_MASK'",
    );
    let lines = ["[0] 4 0.1", "[1] GPU-9 0.1", "[2] 4 0.1", "[3] 4 0.1"];
    assert_eq!(job.finish().expect(0, "").sorted_lines(), lines);
    run("CUDA_VISIBLE_DEVICES=-1 ZE_AFFINITY_MASK= $RW run --gpu-per-rank true")
        .expect(1, "no GPU");
}

fn ranks_on_all_hosts_gather_and_share_one_secret() {
    let ended = across("$ACROSS -H a:2,localhost,b:2 $RANK rank secret").finish().expect(0, "");
    let lines = ended.sorted_lines();
    assert!(lines.len() == 5 && lines[0].len() > 64 && lines[0] == lines[4], "{lines:?}");
}

fn streams_cross_the_link_unchanged() {
    let script = "head -c 3000000 $RANK >data; $ACROSS -H a,b cat <data | (sleep 0.5; cmp - data)";
    across(script).finish().expect(0, "");
    let job = across("$ACROSS -H a sh -c 'echo out; echo err >&2'");
    assert_eq!(job.finish().expect(0, "err\n").stdout, "out\n");
    let job = across("set -o pipefail; $ACROSS -H a,b yes | head -1");
    assert_eq!(job.finish().expect(141, "").stdout, "y\n");
}

fn a_host_that_cannot_run_its_ranks_is_named() {
    let ended = across("$ACROSS -H a,down:2 sleep 99").finish();
    ended.expect(1, "lost ranks 1-2 on down: no agent started").expect(1, "\n  no route to down\n");
    across("$ACROSS -H a ./missing").finish().expect(127, "./missing on a: no such file");
    across("$ACROSS -H a -wdir /no/dir true").finish().expect(1, "on a: cannot enter /no/dir");
    run("$RW run -H a --launcher-exec ./none true").expect(1, "cannot start ./none");
    run(r#"echo "printf '\000rankwire agent 0.0/0\n'" >old; $RW run -H a --launcher-exec 'sh old' true"#)
        .expect(1, "it has rankwire 0.0/0");
}

fn a_failed_rank_is_named_with_its_host() {
    across("$ACROSS -H localhost,a,b,c $RANK rank panic").finish().expect(101, "on b exited with");
    across("$ACROSS -H a:2,b:2 $RANK rank abort").finish().expect(42, "on b aborted");
    across("$ACROSS -H a,b $RANK rank skip-finalize").finish().expect(1, "on b exited without");
}

fn signals_reach_ranks_on_other_hosts() {
    let job = across("exec $ACROSS --grace 1 -H a:2,b:2 $RANK rank block");
    job.await_output("ready", 4);
    job.signal(Signal::TERM);
    let ended = job.finish().expect(143, "rank 0 on a was still running");
    assert_eq!(ended.stdout.matches("caught").count(), 4);
    crate::failures::assert_regions_are_gone(&ended);
}

fn a_silent_link_is_reported_and_a_quiet_one_is_not() {
    let quiet = across("$ACROSS --link-timeout 3 -H a sleep 4");
    let job = across("$ACROSS --link-timeout 3 -H a sh -c 'echo $PPID >agent; echo up; sleep 99'");
    job.await_output("up", 1);
    let agent = fs::read_to_string(job.path("agent")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(agent).unwrap(), Signal::STOP).unwrap();
    job.finish().expect(1, "lost rank 0 on a: no answer for 3s");
    quiet.finish().expect(0, "");
}

/// Seven hosts, of which the launcher starts `a` and `d`.
const TREE: &str = "$ACROSS --fan-out 2 -H a,b,c,d,e,f,g";

fn agents_start_agents_and_pass_everything_through() {
    let script = format!(
        "sed -i '2i echo $1 by ${{HOST:-launcher}} >>$SCRATCH/tree' rsh
        {TREE} -n 9 $RANK rank directory | sort -u; sort tree | xargs"
    );
    let lines = "0 [0, 7]\n0 [1, 8]\n0 [2]\n0 [3]\n0 [4]\n0 [5]\n0 [6]\n\
        a by launcher b by a c by a d by launcher e by d f by d g by f\n";
    assert_eq!(across(&script).finish().expect(0, "").stdout, lines);
    let script = format!("{TREE} sh -c 'test $HOST != g || head -c 3000000 /dev/zero' | wc -c");
    assert_eq!(across(&script).finish().expect(0, "").stdout, "3000000\n");
    across(&format!("{TREE} $RANK rank panic")).finish().expect(101, "on c exited with");
    let job = across(&format!("exec {TREE} --grace 1 $RANK rank block"));
    job.await_output("ready", 7);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().expect(143, "still running").stdout.matches("caught").count(), 7);
}

fn a_lost_agent_takes_its_branch_along_and_is_named() {
    let script =
        format!("{TREE} sh -c 'test $HOST != d || {{ sleep 1; kill -9 $PPID; }}; sleep 99'");
    across(&script).finish().expect(1, "lost ranks 3-6 on d and the 3 hosts behind it");
    let ended = across("$ACROSS --fan-out 1 -H a,b,down sleep 99").finish();
    let ended = ended.expect(1, "lost rank 2 on down: no agent started");
    ended.expect(1, "add --fan-out 3\n  no route to down\n");
}

fn killing_random_processes_leaves_nothing() {
    let ended = run("$CI/stress/kill-runs --rankwire $RW --limit 15 10").expect(0, "");
    assert!(ended.stdout.starts_with("10 runs ended well"), "{ended:?}");
}
