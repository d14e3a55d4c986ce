//! The transport's tests: the suite that all transports pass, then those with real processes.

mod filter;
mod gpu;
mod host;
mod job;
mod node;
mod pool;
mod refusals;

use libtest_mimic::{Arguments, Trial};
use netmod_shm::{Config, Endpoint, ShmTransport};

fn connect(size: usize) -> Vec<ShmTransport> {
    let open = |rank| Endpoint::open(rank, size, &Config::default()).unwrap();
    let endpoints: Vec<_> = (0..size).map(open).collect();
    let addresses: Vec<_> = endpoints.iter().map(|it| Some(it.address())).collect();
    endpoints.into_iter().map(|it| it.connect(&addresses).unwrap()).collect()
}

/// Ranks of a node so large that senders start in the common ring.
fn connect_in_crowd(size: usize) -> Vec<ShmTransport> {
    let mut transports = connect(size + 12);
    transports.truncate(size);
    transports
}

fn main() {
    let role = std::env::var(job::ROLE).ok();
    let cases = [node::cases(), pool::cases(), host::cases(), gpu::cases(role.is_none())].concat();
    if let Some((name, role)) = role.as_ref().and_then(|role| role.split_once(' ')) {
        return cases.iter().find(|case| case.name == name).expect("a known test").play(role);
    }
    let mut trials = transport_conformance::trials("conformance", connect);
    trials.extend(transport_conformance::trials("conformance_in_crowd", connect_in_crowd));
    trials.extend(cases.into_iter().map(|case| {
        let (name, is_skipped) = (case.name.clone(), case.is_skipped);
        Trial::test(name, move || case.run()).with_ignored_flag(is_skipped)
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
