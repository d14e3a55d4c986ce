//! What happens when a driver refuses or is slow, which only a test driver can be made to be.

use std::time::Duration;

use gpu_attr::Backend;
use gpu_mem::{Allocation, Device};
use netmod_shm::Config;
use rankwire_core::Route;
use ze_test_driver::{Controls, Counters, Switch};

use crate::gpu::{Gpu, MIB, backend, expect_route, pass, patient};
use crate::job::{Case, Rank, cases, lend};

fn driver() -> &'static Controls {
    if backend() == Backend::Hip { &hip_test_runtime::CONTROLS } else { &ze_test_driver::CONTROLS }
}

fn set(switch: Switch, on: bool) {
    driver().set(switch, on);
}

fn counters() -> Counters {
    driver().counters()
}

pub fn cases() -> Vec<Case> {
    Vec::from(cases![2;
        the_other_end_copies_when_one_cannot_map,
        an_offer_that_nobody_can_map_ends_with_a_reason,
        memory_that_cannot_be_exported_is_mapped_from_the_other_end,
        a_failed_copy_ends_with_a_reason,
        a_refused_bounce_buffer_ends_with_a_reason,
        no_verdict_comes_before_the_copy_has_ended,
        the_receiver_copies_between_two_gpus,
        a_rank_with_host_memory_gets_no_context,
        closing_gives_back_every_mapping_and_buffer,
    ])
}

fn the_other_end_copies_when_one_cannot_map(rank: &mut Rank) {
    let gpu = Gpu::open();
    set(Switch::RefuseIpcOpen, rank.rank == 0);
    rank.connect(&patient());
    let _kept = [0, 1].map(|from| pass(rank, &gpu, from, MIB, 1));
    assert_eq!(rank.shm().ipc_counts().copies, [0, 2][rank.rank]);
}

fn an_offer_that_nobody_can_map_ends_with_a_reason(rank: &mut Rank) {
    let gpu = Gpu::open();
    set(Switch::RefuseIpcOpen, true);
    rank.connect(&Config { bounce_bytes: MIB, ..patient() });
    // The longer one tries the bounce buffer too.
    let buffers = [100_000, MIB].map(|len| gpu.buffer(gpu.plain, len, 1, true));
    buffers.iter().for_each(|buffer| rank.expect_refusal(0, buffer.span(), "refused to map"));
    set(Switch::RefuseIpcOpen, false);
    rank.expect_refusal(1, buffers[0].span(), "refused to map");
    pass(rank, &gpu, 0, MIB, 2);
}

fn memory_that_cannot_be_exported_is_mapped_from_the_other_end(rank: &mut Rank) {
    let gpu = Gpu::open();
    set(Switch::RefuseIpcExport, rank.rank == 1);
    rank.connect(&patient());
    let _kept = [0, 1].map(|from| pass(rank, &gpu, from, MIB, 1));
    assert_eq!(rank.shm().ipc_counts().copies, [0, 2][rank.rank]);
}

fn a_failed_copy_ends_with_a_reason(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&Config { bounce_bytes: MIB, ..patient() });
    let buffers = [gpu.plain, gpu.opaque].map(|kind| gpu.buffer(kind, 2 * MIB, 1, rank.rank == 0));
    set(Switch::RefuseCopy, true);
    rank.expect_refusal(0, buffers[0].span(), "failed to copy");
    for refuser in 0..2 {
        set(Switch::RefuseCopy, rank.rank == refuser);
        rank.expect_refusal(0, buffers[1].span(), "failed to copy");
    }
    set(Switch::RefuseCopy, false);
    expect_route(rank, 0, &[buffers[1].span()], Route::Bounce);
    buffers[1].check();
}

fn a_refused_bounce_buffer_ends_with_a_reason(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    let buffer = gpu.buffer(gpu.opaque, MIB, 1, true);
    set(Switch::RefuseAllocation, true);
    rank.expect_refusal(0, buffer.span(), "bounce buffer");
    rank.expect_refusal(0, buffer.span().part(0, 100_000), "neither buffer");
}

fn no_verdict_comes_before_the_copy_has_ended(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&Config::default());
    let buffer = gpu.buffer(gpu.plain, MIB, 1, rank.rank == 0);
    set(Switch::HoldCopies, true);
    rank.start(0, &[buffer.span()]);
    for _ in 0..100 {
        rank.poll().unwrap();
        std::thread::sleep(Duration::from_micros(500));
    }
    assert!(rank.events.verdicts.is_empty());
    rank.barrier();
    set(Switch::HoldCopies, false);
    assert_eq!(rank.verdict(0), Ok(Route::Ipc));
    buffer.check();
}

fn the_receiver_copies_between_two_gpus(rank: &mut Rank) {
    let mut gpu = Gpu::open();
    gpu.device = Device::open(gpu.device.backend(), rank.rank as u32).unwrap();
    rank.connect(&patient());
    let _kept = [0, 0, 1].map(|from| pass(rank, &gpu, from, MIB, 1));
    assert_eq!(rank.shm().ipc_counts().copies, [1, 2][rank.rank]);
}

fn a_rank_with_host_memory_gets_no_context(rank: &mut Rank) {
    rank.connect(&Config::default());
    let buffer = (rank.rank == 0).then(Gpu::open).map(|gpu| gpu.buffer(gpu.plain, MIB, 1, true));
    let span = buffer.as_ref().map_or_else(|| lend(vec![0; MIB].leak()), |buffer| buffer.span());
    (0..2).for_each(|from| rank.expect_refusal(from, span, "ordinary host memory"));
    assert!(rank.rank == 0 || counters().contexts == 0);
}

fn closing_gives_back_every_mapping_and_buffer(rank: &mut Rank) {
    let gpu = Gpu::open();
    let _keeps_the_context = Allocation::new(&gpu.device, gpu.plain, 1).unwrap();
    let before = counters().live_bytes;
    rank.connect(&Config { bounce_bytes: MIB, ..patient() });
    for from in 0..2 {
        pass(rank, &gpu, from, MIB, 1);
        let buffer = gpu.buffer(gpu.opaque, MIB, 1, true);
        expect_route(rank, from, &[buffer.span()], Route::Bounce);
    }
    assert!(counters().ipc_mappings > 0);
    rank.barrier();
    rank.transport = None;
    assert_eq!((counters().ipc_mappings, counters().live_bytes), (0, before));
}
