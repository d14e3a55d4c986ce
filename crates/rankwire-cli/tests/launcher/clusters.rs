//! The library's ranks under real sshd, in network namespaces, and under real Slurm.

use crate::harness::{Ended, run};

/// These need what `ci/machines/hosts` needs.
pub const SSH_TESTS: &[(&str, fn())] = &[
    ("wildcards_match_across_shared_memory_and_tcp", wildcards_match_across_shared_memory_and_tcp),
    ("killing_the_launcher_or_ssh_leaves_nothing", killing_the_launcher_or_ssh_leaves_nothing),
    ("both_ends_of_a_cut_link_give_up", both_ends_of_a_cut_link_give_up),
    ("container_bridges_do_not_mislead", container_bridges_do_not_mislead),
    ("a_cut_between_ranks_alone_fails_their_calls", a_cut_between_ranks_alone_fails_their_calls),
];

/// These need nothing but time.
pub const LARGE_TESTS: &[(&str, fn())] = &[(
    "more_than_4096_ranks_start_on_a_tree_of_hosts",
    more_than_4096_ranks_start_on_a_tree_of_hosts,
)];

/// These need what `ci/stress/soak` needs.
pub const SOAK_TESTS: &[(&str, fn())] =
    &[("packet_loss_loses_no_message", packet_loss_loses_no_message)];

/// These need what `ci/machines/slurm` needs.
pub const SLURM_TESTS: &[(&str, fn())] = &[
    ("ranks_start_under_srun_and_in_an_allocation", ranks_start_under_srun_and_in_an_allocation),
    (
        "ranks_on_several_nodes_meet_over_pmi2_and_pmix",
        ranks_on_several_nodes_meet_over_pmi2_and_pmix,
    ),
    ("in_an_allocation_one_srun_starts_all_agents", in_an_allocation_one_srun_starts_all_agents),
];

/// These need Open MPI in `target/tools`, and what `ci/machines/hosts` needs.
pub const OPEN_MPI_TESTS: &[(&str, fn())] =
    &[("ranks_start_under_open_mpis_mpirun", ranks_start_under_open_mpis_mpirun)];

const OPEN_MPI: &str = "$CI/../target/tools/openmpi";

pub fn has_open_mpi() -> bool {
    run(&format!("test -x {OPEN_MPI}/bin/mpirun")).code == Some(0) && is_available("machines/hosts")
}

/// Whether the script in `ci/` finds what it needs here.
pub fn is_available(script: &str) -> bool {
    run(&format!("$CI/{script} --check")).code == Some(0)
}

fn wildcards_match_across_shared_memory_and_tcp() {
    let ended =
        run("$CI/machines/hosts 2 $RW run -l -H host1:2,host2:2 $RANK rank exchange").expect(0, "");
    let lines = ["[0] 0 near [1]", "[1] 1 near [0]", "[2] 0 near [3]", "[3] 1 near [2]"];
    assert_eq!(ended.sorted_lines(), lines);
}

/// Does `harm` to a job on two hosts, and waits until none of its processes is left anywhere.
fn after(harm: &str, link_timeout: u32) -> Ended {
    run(&format!(
        r#"$CI/machines/hosts 2 bash -c '
        $RW run --link-timeout {link_timeout} -H host1,host2 sh -c "sleep 99 & touch up\$PMI_RANK; wait" &
        until [ -e up0 -a -e up1 ]; do kill -0 $! || exit 99; sleep 0.02; done; {harm}
        wait $!; code=$?
        while grep -qsxE "rw-keeper|rankwire|ssh|sleep" /proc/*/comm; do sleep 0.1; done; exit $code'"#
    ))
}

fn killing_the_launcher_or_ssh_leaves_nothing() {
    assert_eq!(after("kill -KILL $!", 60).code, Some(137));
    after("kill -KILL $(pgrep -P $(pgrep -P $!) | tail -1)", 60).expect(1, "lost rank 1 on host2");
}

fn both_ends_of_a_cut_link_give_up() {
    after("ip link set link2 down", 4).expect(1, "lost rank 1 on host2: no answer for 4s");
}

/// Runs an exchange on two hosts, after `setup` has run for each with its number in `$n`.
fn exchange_after(setup: &str) -> Ended {
    run(&format!(
        r#"$CI/machines/hosts 2 bash -ec 'unset FI_TCP_IFACE; for n in 1 2; do {setup}; done
        RANKWIRE_CONNECT_TIMEOUT=2 $RW run -H host1,host2 $RANK rank exchange'"#
    ))
}

fn container_bridges_do_not_mislead() {
    let decoy = "ip -n host$n link add name docker0 up type bridge
        ip -n host$n link add name inner up master docker0 type veth peer name outer
        ip -n host$n link set outer up; ip -n host$n address add 172.17.0.1/16 dev docker0";
    assert_eq!(exchange_after(decoy).expect(0, "").sorted_lines(), ["0 near []"; 2]);
    let misled = exchange_after(&format!("{decoy}; export FI_TCP_IFACE=docker0"));
    assert!(misled.expect(101, "interface docker0").stderr.contains("set FI_TCP_IFACE"));
}

/// The launcher still reaches both hosts, so only the ranks can tell.
fn a_cut_between_ranks_alone_fails_their_calls() {
    exchange_after("bridge link set dev link$n isolated on").expect(101, "cannot reach rank");
}

fn more_than_4096_ranks_start_on_a_tree_of_hosts() {
    let script = "$ACROSS -H $(seq -s , -f h%g 70) -ppn 60 printenv PMI_RANK | sort -n | cmp - <(seq 0 4199)";
    crate::hosts::across(script).finish().expect(0, "");
}

fn packet_loss_loses_no_message() {
    let ended = run("$CI/stress/soak 3").expect(0, "");
    assert_eq!(ended.stdout.matches("checked").count(), 8, "{}", ended.stdout);
}

fn ranks_start_under_srun_and_in_an_allocation() {
    let ended = run(r#"$CI/machines/slurm bash -ec '
        srun -Q --mpi=pmi2 -n 3 $RANK rank secret | uniq -c | cut -c 7
        srun -Q --mpi=pmi2 -n 2 $RANK rank exchange
        salloc -Q -n 3 $RW run echo allocated
        ! srun -Q --mpi=cray_shasta -n 2 $RANK rank join 2>shasta; grep -q -e --mpi=pmi2 shasta
        ! srun -Q -n 2 $RANK rank join'"#);
    let ended = ended.expect(0, "use `srun --mpi=pmi2`");
    let lines = ["0 near [1]", "1 near [0]", "3", "allocated", "allocated", "allocated"];
    assert_eq!(ended.sorted_lines(), lines);
}

fn ranks_on_several_nodes_meet_over_pmi2_and_pmix() {
    let ended = run(r#"NODES=2 $CI/machines/slurm bash -ec 'for kind in pmi2 pmix; do
        launch="srun -Q --mpi=$kind -N 2 -n 4 --ntasks-per-node 2 -m cyclic $RANK rank"
        $launch directory; $launch exchange; $launch secret | uniq | wc -l
        done'"#);
    let lines = [
        "0 [0, 2]",
        "0 [0, 2]",
        "0 [1, 3]",
        "0 [1, 3]",
        "0 near [2]",
        "0 near [3]",
        "1",
        "1 near [0]",
        "1 near [1]",
    ];
    let mut twice = lines.repeat(2);
    twice.sort_unstable();
    assert_eq!(ended.expect(0, "").sorted_lines(), twice);
}

fn in_an_allocation_one_srun_starts_all_agents() {
    let ended = run(r#"cat >job <<'END'
        set -e; export KEPT=kept
        $RW run -l sh -c 'echo $(hostname) $SLURM_STEP_ID $SLURM_LOCALID $SLURM_CPUS_PER_TASK $KEPT'
        echo input | $RW run --fan-out 1 cat
        $RW run --fan-out 1 $RANK rank exchange | wc -l
        $RW run $RANK rank panic 2>&1 | grep -o 'on node2 exited with code 101'
        $RW run sh -c 'test $PMI_RANK != 4 || kill -9 $PPID; sleep 99' 2>&1 | grep -o 'lost ranks 4-5 on node3'
        $RW run -n 1 $RANK parent 3 sh -c '$RANK rank join; echo spawned on $(hostname)'
        while pgrep -x sleep >/dev/null; do sleep 0.1; done
END
        NODES=3 $CI/machines/slurm salloc -Q -N 3 --ntasks-per-node 2 -c 3 bash job"#);
    let mut lines = Vec::from_iter(
        (0..6).map(|rank| format!("[{rank}] node{} 0 {} 3 kept", rank / 2 + 1, rank % 2)),
    );
    lines.insert(0, "6".into());
    lines.extend(
        ["input", "lost ranks 4-5 on node3", "on node2 exited with code 101"].map(String::from),
    );
    lines.extend([1, 2, 2].map(|node| format!("spawned on node{node}")));
    assert_eq!(ended.expect(0, "").sorted_lines(), lines);
}

fn ranks_start_under_open_mpis_mpirun() {
    let ended = run(&format!(
        r#"prefix=$(realpath {OPEN_MPI}); $CI/machines/hosts 2 bash -ec "
        launch='$prefix/bin/mpirun --allow-run-as-root --bind-to none -x FI_TCP_IFACE -H host1:2,host2:2'
        \$launch -n 3 $RANK rank directory : -n 1 $RANK rank directory
        \$launch $RANK rank exchange
        \$launch $RANK rank abort 2>/dev/null || echo aborted with \$?""#
    ));
    let lines = [
        "0 [0, 1]",
        "0 [0, 1]",
        "0 [2, 3]",
        "0 near [1]",
        "0 near [3]",
        "1 [2, 3]",
        "1 near [0]",
        "1 near [2]",
        "aborted with 42",
    ];
    // mpirun may warn of races of its own.
    assert_eq!((ended.code, ended.sorted_lines()), (Some(0), lines.into()), "{}", ended.stderr);
}
