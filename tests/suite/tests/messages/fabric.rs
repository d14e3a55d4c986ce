//! What jobs make of a node's NICs, and of a provider's limits.

use ofi_test_provider::{Counters, Provider};
use rankwire::{Backend, Communicator};
use rankwire_suite::{Case, Gpu, Outcome, Setup, TestBuffer};

use crate::{KIB, MIB};

const LARGE: usize = 6 * MIB;
const HALO: usize = 256 * KIB;

pub fn cases() -> Vec<Case> {
    let over_nics = |name, nics| {
        let case = Case::new(name, 2, send_large).over(Setup::Strict);
        case.env("FI_STRICT_NICS", nics).env("RANKWIRE_LOG", "rankwire=info")
    };
    let with_tcp_behind = |name, nics| over_nics(name, nics).env("FI_PROVIDER", "strict,tcp");
    let halos = Case::on_gpu(Backend::LevelZero, "halos_of_an_array_beyond_the_bar", 2, send_halos);
    let small_bar = Provider::new().max_device_bytes(MIB).environment();
    let halos = small_bar.iter().fold(halos, |case, (name, value)| case.env(name, value));
    vec![
        counted(over_nics("a_large_message_crosses_all_of_a_ranks_nics", "a,b,c,d"), |job, of| {
            assert_eq!(lines_with(job, "rank 0 uses strict on a, c"), 1);
            assert_eq!(lines_with(job, "rank 1 uses strict on b, d"), 1);
            assert_eq!(of("d").bytes_received, LARGE as u64 / 2);
            assert!(of("b").bytes_received > LARGE as u64 / 2);
        }),
        with_tcp_behind("falling_back_to_tcp_is_said_once", "a:locked,b:locked").then(|job| {
            assert_eq!(lines_with(job, "go slowly"), 1);
            assert_eq!(lines_with(job, "because libfabric provider strict on a cannot open"), 1);
        }),
        with_tcp_behind("falling_back_to_another_nic_is_no_warning", "a:locked,b")
            .then(|job| assert_eq!(lines_with(job, "go slowly"), 0)),
        counted(halos.over(Setup::Strict).env("RANKWIRE_STATS", "1"), |job, of| {
            assert_eq!(lines_with(job, " direct: 6 messages"), 2);
            assert_eq!(of("").device_registrations, 4, "each halo once at each end");
        }),
    ]
}

type CountersOf<'a> = &'a dyn Fn(&str) -> Counters;

/// Gives `judge` the provider's counters, by NIC.
fn counted(case: Case, judge: fn(&Outcome, CountersOf)) -> Case {
    // Ranks list the cases too, and must leave no folder behind.
    let folder = std::env::temp_dir().join(format!("counters-{}", fastrand::u64(..)));
    let case = case.env("FI_STRICT_REPORT", &folder);
    let make = ["sh", "-c", r#"mkdir "$FI_STRICT_REPORT" && exec "$@""#, "sh"];
    case.inside(&make).then(move |job| {
        let outcome = std::panic::catch_unwind(|| {
            judge(job, &|nic| Counters::read_nic(&folder, nic).unwrap());
        });
        std::fs::remove_dir_all(&folder).unwrap();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    })
}

fn lines_with(job: &Outcome, text: &str) -> usize {
    job.stderr.lines().filter(|line| line.contains(text)).count()
}

fn pass(world: &Communicator, buffer: &TestBuffer, range: std::ops::Range<usize>, seed: u64) {
    if world.rank() == 0 {
        buffer.fill(range.clone(), seed);
        world.send(&buffer.part(range), 1, 0).unwrap();
    } else {
        world.recv(&mut buffer.part(range.clone()), 0, 0).unwrap();
        buffer.expect(range, seed, "the message");
    }
}

fn send_large(world: &Communicator) {
    pass(world, &TestBuffer::host(LARGE), 0..LARGE, 1);
}

/// Two halos that touch, as a boundary row and its ghost row do.
fn send_halos(world: &Communicator, gpu: &Gpu) {
    let array = gpu.buffer(gpu.device_kind(), LARGE);
    for step in 0..6 {
        let start = 1000 + step % 2 * HALO;
        pass(world, &array, start..start + HALO, step as u64);
    }
}
