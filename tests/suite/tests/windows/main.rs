//! Tests of windows on launched ranks.

mod epochs;
mod operations;
mod recovery;

use rankwire_suite::{BACKENDS, Case, Setup};

fn main() -> std::process::ExitCode {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        for setup in [Setup::SharedMemory, Setup::Tcp, Setup::with_hmem(backend)] {
            let name = "every_operation_works_between_any_kinds_of_memory";
            cases.push(Case::on_gpu(backend, name, 2, operations::matrix).over(setup));
        }
        let name = "accumulates_from_all_ranks_lose_nothing";
        cases.push(Case::on_gpu(backend, name, 4, operations::contention).over(Setup::TwoNodes));
    }
    for setup in [Setup::SharedMemory, Setup::Tcp, Setup::Tcp2, Setup::TwoNodes] {
        cases.extend([
            Case::new("an_exclusive_lock_excludes", 4, epochs::exclusion).over(setup),
            Case::new("a_target_that_computes_is_served", 2, epochs::passive).over(setup),
            Case::new("a_signal_follows_its_data", 2, epochs::signals).over(setup),
            Case::new("bad_accesses_fail_and_touch_nothing", 2, epochs::refusals).over(setup),
        ]);
    }
    cases.push(Case::new("forgotten_guards_free_nothing_in_use", 2, epochs::forgetting));
    cases.extend(recovery::cases());
    rankwire_suite::main(cases)
}
