//! What users are told of the route that `RANKWIRE_HMEM` and refusals give their GPU buffers.

use rankwire::{Backend, Communicator, MemoryKind};
use rankwire_suite::{BACKENDS, Case, Gpu, Kind, Outcome, Setup};

const LEN: usize = 200_000;
const MESSAGES: u64 = 3;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        for (mode, route) in [("0", "staged"), ("1", "direct")] {
            let name = format!("stats_show_{route}_with_hmem_{mode}");
            let case = sending(backend, &name, None).over(Setup::with_hmem(backend));
            cases.push(case.env("RANKWIRE_HMEM", mode).then(move |job| {
                assert_route(job, route);
                assert_eq!(lines_with(job, "RANKWIRE_HMEM is 1"), 0);
            }));
        }
    }
    let level_zero = |name, kind| sending(Backend::LevelZero, name, kind);
    let shared = Some(Kind::Gpu(MemoryKind::LevelZeroShared));
    cases.extend([
        level_zero("demanding_hmem_in_vain_warns_once", None)
            .over(Setup::Tcp)
            .env("RANKWIRE_HMEM", "1")
            .then(|job| {
                assert_route(job, "staged");
                assert_eq!(lines_with(job, "RANKWIRE_HMEM is 1"), 1);
            }),
        level_zero("a_refused_buffer_is_staged_and_logged_once", shared)
            .over(Setup::StrictRefusing)
            .env("RANKWIRE_LOG", "info")
            .then(|job| {
                assert_route(job, "staged");
                let logged = "refused to register 200000 bytes of level-zero-shared memory";
                assert_eq!(lines_with(job, logged), 2, "one line from each rank");
                assert_eq!(lines_with(job, "took a slower route 3 times"), 2);
            }),
        level_zero("a_provider_that_is_out_of_registrations_stages", None)
            .over(Setup::Strict)
            .env("FI_STRICT_MAX_DEVICE_REGIONS", "0")
            .then(|job| assert_route(job, "staged")),
    ]);
    cases
}

/// Sends a few messages of one kind, by default device memory, and prints the statistics.
fn sending(backend: Backend, name: &str, kind: Option<Kind>) -> Case {
    let body = move |world: &Communicator, gpu: &Gpu| {
        let buffer = gpu.buffer(kind.unwrap_or(gpu.device_kind()), LEN);
        for seed in 0..MESSAGES {
            if world.rank() == 0 {
                buffer.fill(.., seed);
                world.send(&buffer.part(..), 1, 0).unwrap();
            } else {
                world.recv(&mut buffer.part(..), 0, 0).unwrap();
                buffer.expect(.., seed, "the message");
            }
        }
    };
    Case::on_gpu(backend, name, 2, body).env("RANKWIRE_STATS", "1")
}

fn assert_route(job: &Outcome, route: &str) {
    for end in ["rank 0 sent", "rank 1 received"] {
        let line = format!("{end} {route}: 3 messages, 600000 bytes");
        assert_eq!(lines_with(job, &line), 1, "{line}");
    }
}

fn lines_with(job: &Outcome, text: &str) -> usize {
    job.stderr.lines().filter(|line| line.contains(text)).count()
}
