//! The library's ranks under real sshd, in network namespaces, and under real Slurm.

use crate::harness::{Ended, run};

/// These need what `ci/hosts` needs.
pub const SSH_TESTS: &[(&str, fn())] = &[
    ("wildcards_match_across_shared_memory_and_tcp", wildcards_match_across_shared_memory_and_tcp),
    ("killing_the_launcher_or_ssh_leaves_nothing", killing_the_launcher_or_ssh_leaves_nothing),
    ("both_ends_of_a_cut_link_give_up", both_ends_of_a_cut_link_give_up),
    ("container_bridges_do_not_mislead", container_bridges_do_not_mislead),
    ("a_cut_between_ranks_alone_fails_their_calls", a_cut_between_ranks_alone_fails_their_calls),
];

/// These need what `ci/soak` needs.
pub const SOAK_TESTS: &[(&str, fn())] =
    &[("packet_loss_loses_no_message", packet_loss_loses_no_message)];

/// These need what `ci/slurm` needs.
pub const SLURM_TESTS: &[(&str, fn())] =
    &[("ranks_start_under_srun_and_in_an_allocation", ranks_start_under_srun_and_in_an_allocation)];

/// Whether the script in `ci/` finds what it needs here.
pub fn is_available(script: &str) -> bool {
    run(&format!("$CI/{script} --check")).code == Some(0)
}

fn wildcards_match_across_shared_memory_and_tcp() {
    let ended = run("$CI/hosts 2 $RW run -l -H host1:2,host2:2 $RANK rank exchange").expect(0, "");
    let lines = ["[0] 0 near [1]", "[1] 1 near [0]", "[2] 0 near [3]", "[3] 1 near [2]"];
    assert_eq!(ended.sorted_lines(), lines);
}

/// Does `harm` to a job on two hosts, and waits until none of its processes is left anywhere.
fn after(harm: &str) -> Ended {
    run(&format!(
        r#"$CI/hosts 2 bash -c '
        $RW run --link-timeout 4 -H host1,host2 sh -c "sleep 99 & touch up\$PMI_RANK; wait" &
        until [ -e up0 -a -e up1 ]; do sleep 0.02; done; {harm}
        wait $!; code=$?
        while grep -qsxE "rw-keeper|rankwire|ssh|sleep" /proc/*/comm; do sleep 0.1; done; exit $code'"#
    ))
}

fn killing_the_launcher_or_ssh_leaves_nothing() {
    assert_eq!(after("kill -KILL $!").code, Some(137));
    after("kill -KILL $(pgrep -P $(pgrep -P $!) | tail -1)").expect(1, "lost rank 1 on host2");
}

fn both_ends_of_a_cut_link_give_up() {
    after("ip link set link2 down").expect(1, "lost rank 1 on host2: no answer for 4s");
}

/// Runs an exchange on two hosts, after `setup` has run for each with its number in `$n`.
fn exchange_after(setup: &str) -> Ended {
    run(&format!(
        r#"$CI/hosts 2 bash -ec 'unset FI_TCP_IFACE; for n in 1 2; do {setup}; done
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

fn packet_loss_loses_no_message() {
    let ended = run("$CI/soak 3").expect(0, "");
    assert_eq!(ended.stdout.matches("checked").count(), 8, "{}", ended.stdout);
}

fn ranks_start_under_srun_and_in_an_allocation() {
    let ended = run(r#"$CI/slurm bash -ec '
        srun -Q --mpi=pmi2 -n 3 $RANK rank secret | uniq -c | cut -c 7
        srun -Q --mpi=pmi2 -n 2 $RANK rank exchange
        salloc -Q -n 3 $RW run echo allocated
        ! srun -Q -n 2 $RANK rank join'"#);
    let ended = ended.expect(0, "use `srun --mpi=pmi2`");
    let lines = ["0 near [1]", "1 near [0]", "3", "allocated", "allocated", "allocated"];
    assert_eq!(ended.sorted_lines(), lines);
}
