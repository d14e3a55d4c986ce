//! The library's ranks under real sshd, in network namespaces, and under real Slurm.

use crate::harness::run;

/// These need what `ci/hosts` needs.
pub const SSH_TESTS: &[(&str, fn())] = &[
    ("wildcards_match_across_shared_memory_and_tcp", wildcards_match_across_shared_memory_and_tcp),
    ("both_ends_of_a_cut_link_give_up", both_ends_of_a_cut_link_give_up),
];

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

fn both_ends_of_a_cut_link_give_up() {
    run(r#"$CI/hosts 2 bash -c '
        $RW run --link-timeout 4 -H host1,host2 sh -c "touch up\$PMI_RANK; exec sleep 99" &
        until [ -e up0 -a -e up1 ]; do sleep 0.02; done; ip link set link2 down
        wait $!; code=$?
        while grep -qsxE "rw-keeper|rankwire|sleep" /proc/*/comm; do sleep 0.1; done; exit $code'"#)
    .expect(1, "lost rank 1 on host2: no answer for 4s");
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
