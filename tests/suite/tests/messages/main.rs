//! Tests of point-to-point messages on launched ranks.

mod calls;
mod completion;
#[path = "../../../../crates/gpu-mem/tests/conformance/cuda/user.rs"]
#[allow(dead_code, unused_imports, reason = "gpu-mem's tests use the rest")]
mod cuda_user;
mod environment;
mod fabric;
mod failure;
mod footprint;
mod gpu_lifetime;
mod hmem;
mod kinds;
mod large;
mod load;
mod machine;
mod requests;
mod staging;
mod threads;
mod thresholds;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Makes a case that is named after its function, and has a GPU if a backend comes first.
#[macro_export]
macro_rules! case {
    ($ranks:literal, $body:ident) => {
        rankwire_suite::Case::new(stringify!($body), $ranks, $body)
    };
    ($backend:expr, $ranks:literal, $body:ident) => {
        rankwire_suite::Case::on_gpu($backend, stringify!($body), $ranks, $body)
    };
}

fn main() -> std::process::ExitCode {
    let lists = [
        large::cases,
        kinds::cases,
        hmem::cases,
        fabric::cases,
        calls::cases,
        staging::cases,
        gpu_lifetime::cases,
        completion::cases,
        load::cases,
        requests::cases,
        threads::cases,
        failure::cases,
        environment::cases,
        footprint::cases,
    ];
    rankwire_suite::main(lists.into_iter().flat_map(|list| list()))
}
