//! Tests of pools and of stream-ordered calls on launched ranks.

mod cuda;
mod exit;
mod failures;
mod order;
mod pools;
mod work;

use rankwire::{Backend, Communicator};
use rankwire_suite::{BACKENDS, Case, Gpu, Setup};

type Check = (&'static str, fn(&Communicator, &Gpu));

/// Pairs each function with its name.
#[macro_export]
macro_rules! named {
    ($($check:ident),* $(,)?) => { &[$((stringify!($check), $check)),*] };
}

/// Runs checks in one job, naming each first so that a hang can be placed.
fn job(backend: Backend, name: &str, checks: &'static [Check]) -> Case {
    let case = Case::on_gpu(backend, name, 2, move |world, gpu| {
        for (name, check) in checks {
            eprintln!("{name}");
            check(world, gpu);
            world.barrier().unwrap();
        }
    });
    // What a trial prints says how a real driver behaved.
    case.then(|outcome| print!("{}", outcome.stdout))
}

fn main() -> std::process::ExitCode {
    let mut cases = Vec::new();
    for backend in BACKENDS {
        cases.extend([
            job(backend, "calls_keep_their_streams_order", order::CHECKS),
            job(backend, "failures_release_the_stream", failures::CHECKS),
            job(backend, "pools_hand_out_buffers_in_stream_order", pools::CHECKS),
            Case::program("a_rank_that_leaves_releases_its_streams", 1, move || {
                failures::leaving_releases_streams(backend);
            })
            .with(backend),
            Case::program("an_imported_pool_is_opened_and_revoked", 1, move || {
                pools::import_in_a_child(backend);
            })
            .with(backend),
        ]);
        // What a driver does at exit depends on all that came before, so each also runs alone.
        let alone =
            |check: &'static [Check]| job(backend, &format!("pools::{}", check[0].0), check);
        cases.extend(pools::CHECKS.chunks(1).filter(|_| backend == Backend::Cuda).map(alone));
        cases.extend(exit::cases(backend));
    }
    let one_queue = job(Backend::Cuda, "calls_keep_order_on_one_hardware_queue", order::CHECKS);
    cases.extend([
        job(Backend::LevelZero, "calls_keep_their_streams_order", order::CHECKS).over(Setup::Tcp),
        one_queue.env("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
        job(Backend::Cuda, "calls_live_beside_kernels_and_graphs", cuda::CHECKS)
            .env("CUDA_MODULE_LOADING", "LAZY"),
        job(Backend::Cuda, "routes_suit_a_shared_gpu", cuda::SHARED_GPU).alone(),
        job(Backend::Cuda, "speeds_are_printed", cuda::TIMINGS).alone(),
        job(Backend::Cuda, "a_faulted_kernel_fails_the_call", cuda::FAULT).alone(),
    ]);
    rankwire_suite::main(cases)
}
