//! Tests of collectives and communicators on launched ranks.

mod arithmetic;
mod communicators;
mod disagreement;
mod gaps;
mod model;
mod neighbours;
mod recovery;
mod repeats;
mod requests;
mod rig;
mod sized;
mod survivors;

use rankwire::Communicator;
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Setup};

use crate::rig::Rig;

/// Counts of 8-byte elements on either side of the sizes at which algorithms and routes change.
const COUNTS: [usize; 5] = [0, 1, 33, 1100, 8200];

/// Makes the calls after which a communicator on one node works in shared memory.
fn warmed(world: &Communicator) -> &Communicator {
    (0..20).for_each(|_| world.barrier().unwrap());
    world
}

fn on_host(world: &Communicator) {
    model::check_all(&Rig::new(world, None, &Kind::HOST), &COUNTS);
}

fn on_each_kind(world: &Communicator, gpu: &Gpu) {
    for kind in gpu.kinds().into_iter().filter(|kind| !Kind::HOST.contains(kind)) {
        model::check_all(&Rig::new(world, Some(gpu), &[kind]), &[0, 3, 8200]);
    }
}

fn on_device(world: &Communicator, gpu: &Gpu) {
    model::check_all(&Rig::new(world, Some(gpu), &[gpu.device_kind()]), &[3, 8200]);
}

fn on_mixed_kinds(world: &Communicator, gpu: &Gpu) {
    model::check_all(&Rig::new(world, Some(gpu), &gpu.kinds()), &[0, 3, 8200]);
}

fn main() -> std::process::ExitCode {
    let agree = |ranks| format!("{ranks}_ranks_agree_with_the_model");
    let mut cases: Vec<_> = (1..=9).map(|ranks| Case::new(agree(ranks), ranks, on_host)).collect();
    cases.extend([
        Case::new(agree(5), 5, on_host).over(Setup::TwoNodes),
        Case::new(agree(3), 3, on_host).over(Setup::Tcp),
        Case::new("long_data_goes_in_segments", 3, |world| {
            model::check_long(&Rig::new(world, None, &[Kind::Host]), 300_001);
        }),
        Case::new("long_data_goes_through_shared_memory", 3, |world| {
            model::check_long(&Rig::new(warmed(world), None, &[Kind::Host]), 300_001);
        }),
        Case::new("long_data_of_two_ranks_goes_through_shared_memory", 2, |world| {
            model::check_long(&Rig::new(warmed(world), None, &[Kind::Host]), 300_001);
        }),
        Case::new("repeated_calls_use_their_own_buffers_and_ranks", 3, repeats::vary),
        Case::new("overlapping_long_reductions_keep_their_operands_apart", 2, repeats::overlap),
        Case::new("every_operation_agrees_with_scalar_arithmetic", 3, |world| {
            arithmetic::check_all(&Rig::new(world, None, &[Kind::Host]));
        }),
    ]);
    for ranks in [2, 3, 6] {
        let case =
            |name, body: fn(&Communicator)| Case::new(format!("{ranks}_{name}"), ranks, body);
        cases.extend([
            case("ranks_read_shared_buffers_in_place", |world| {
                let rig = Rig::new(warmed(world), None, &[Kind::SharedHost]);
                model::check_all(&rig, &[600, 8200]);
                model::check_long(&rig, 100_001);
            }),
            case("ranks_agree_at_the_edges_of_slots_and_fragments", |world| {
                let rig = Rig::new(warmed(world), None, &[Kind::Host]);
                model::check_all(&rig, &[5, 6, 45, 46, 2048, 2049, 4096, 4097]);
            }),
            case("ranks_mix_shared_and_other_buffers_in_long_calls", |world| {
                let rig = Rig::new(warmed(world), None, &Kind::HOST);
                (0..3).for_each(|_| model::check_long(&rig, 100_001));
            }),
            case(
                "ranks_get_the_same_bits_by_messages_and_in_shared_memory",
                arithmetic::sums_ignore_the_way,
            ),
        ]);
    }
    for backend in BACKENDS {
        let case = |name: &str, ranks, body: fn(&Communicator, &Gpu)| {
            Case::on_gpu(backend, name, ranks, body)
        };
        cases.extend([
            case("each_kind_agrees_with_the_model", 2, on_each_kind),
            case(&agree(1), 1, on_device),
            case(&agree(5), 5, on_device),
            case("ranks_may_mix_kinds", 3, on_mixed_kinds),
            case("ranks_may_mix_kinds", 4, on_mixed_kinds).over(Setup::TwoNodes),
            case("long_data_goes_in_segments", 2, |world, gpu| {
                model::check_long(&Rig::new(world, Some(gpu), &[gpu.device_kind()]), 2_200_001);
            }),
            case("every_operation_agrees_with_scalar_arithmetic", 3, |world, gpu| {
                arithmetic::check_all(&Rig::new(world, Some(gpu), &[gpu.device_kind()]));
            }),
            case("sums_have_the_same_bits_in_any_memory", 5, arithmetic::sums_ignore_memory),
        ]);
    }
    cases.extend(communicators::cases());
    cases.extend(disagreement::cases());
    cases.extend(gaps::cases());
    cases.extend(neighbours::cases());
    cases.extend(recovery::cases());
    cases.extend(survivors::cases());
    cases.extend(requests::cases());
    cases.extend(sized::cases());
    rankwire_suite::main(cases)
}
