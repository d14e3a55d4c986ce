//! Tests of pools and of stream-ordered calls on launched ranks.

mod bandwidth;
mod connected;
mod cuda;
mod exit;
mod failures;
mod in_kernels;
mod order;
mod pools;
mod pulls;
mod work;

use rankwire::{Backend, Communicator};
use rankwire_suite::{BACKENDS, Case, Gpu, Setup};

type Check = (&'static str, fn(&Communicator, &Gpu));

/// Pairs each function with its name.
#[macro_export]
macro_rules! named {
    ($($check:ident),* $(,)?) => { &[$((stringify!($check), $check)),*] };
}

/// Names each check first, so that a hang can be placed.
fn run(world: &Communicator, gpu: &Gpu, checks: &[Check]) {
    for (name, check) in checks {
        eprintln!("{name}");
        check(world, gpu);
        world.barrier().unwrap();
    }
}

/// Runs checks in one job of two ranks.
fn job(backend: Backend, name: &str, checks: &'static [Check]) -> Case {
    job_of(2, backend, name, checks)
}

fn job_of(ranks: usize, backend: Backend, name: &str, checks: &'static [Check]) -> Case {
    let case = Case::on_gpu(backend, name, ranks, move |world, gpu| run(world, gpu, checks));
    // What a trial prints says how a real driver behaved.
    case.then(|outcome| print!("{}", outcome.stdout))
}

/// Runs checks on ranks that are threads of one process, whose kernels run at the same time.
fn on_threads(name: &str, checks: &'static [Check]) -> Case {
    let rank = move |world: Communicator| run(&world, &Gpu::open(Backend::Cuda, 0), checks);
    let case = Case::program(format!("{name}_on_threads"), 1, move || {
        _ = rankwire::local(2, rank).unwrap()
    });
    case.with(Backend::Cuda).then(|outcome| print!("{}", outcome.stdout))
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
    let (steps, kernels, pulled) =
        ("connected_steps_repeat", "kernels_communicate", "large_messages_are_pulled");
    let graphs = "graphs_replay_steps";
    for backend in [Backend::Cuda, Backend::LevelZero] {
        cases.extend([
            job(backend, steps, connected::CHECKS),
            job(backend, steps, connected::CHECKS).over(Setup::Tcp),
            job_of(3, backend, "connected_steps_repeat_on_three_ranks", connected::CHECKS),
            job(backend, "a_connected_partner_may_leave", connected::IN_NODE),
        ]);
    }
    cases.extend([
        job(Backend::Cuda, pulled, pulls::CHECKS).alone(),
        on_threads(pulled, pulls::CHECKS).alone(),
        job(Backend::Cuda, graphs, connected::IN_GRAPHS),
        job(Backend::Cuda, graphs, connected::IN_GRAPHS).over(Setup::Tcp),
        job_of(3, Backend::Cuda, "graphs_replay_steps_on_three_ranks", connected::IN_GRAPHS),
        on_threads(graphs, connected::IN_GRAPHS),
        on_threads(steps, connected::CHECKS),
        Case::on_gpu(
            Backend::Hip,
            "connecting_is_refused",
            2,
            connected::other_backends_are_refused,
        ),
        job(Backend::Cuda, kernels, in_kernels::CHECKS).alone(),
        job(Backend::Cuda, kernels, in_kernels::CHECKS).over(Setup::Tcp).alone(),
        on_threads(kernels, in_kernels::CHECKS).alone(),
        job(Backend::Cuda, "a_full_gpu_holds_no_staged_layout_up", in_kernels::FULL_GPU).alone(),
        job(Backend::Cuda, "virtual_memory_may_span_mappings", bandwidth::CHECKS),
        job(Backend::Cuda, "speeds_of_large_messages_are_printed", bandwidth::TIMINGS).alone(),
        on_threads("speeds_of_kernels_are_printed", in_kernels::TIMINGS).alone(),
    ]);
    rankwire_suite::main(cases)
}
