//! The transport's tests.

use netmod_shm::{Config, Endpoint, ShmTransport};

fn connect(size: usize) -> Vec<ShmTransport> {
    let open = |rank| Endpoint::open(rank, size, &Config::default()).unwrap();
    let endpoints: Vec<_> = (0..size).map(open).collect();
    let addresses: Vec<_> = endpoints.iter().map(|it| Some(it.address())).collect();
    endpoints.into_iter().map(|it| it.connect(&addresses).unwrap()).collect()
}

fn main() {
    let trials = transport_conformance::trials("conformance", connect);
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit();
}
