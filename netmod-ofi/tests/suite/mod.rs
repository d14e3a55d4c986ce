//! The tests that run on each libfabric. A process holds one version, so each has its own binary.

/// Lists test functions under their own names.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn(&Config))] = &[$((stringify!($test), $test)),*];
    };
}

mod startup;
mod strangers;

use std::path::PathBuf;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use netmod_ofi::{Config, Endpoint, OfiTransport, Rails};

/// In libfabric 1.x, shm completes long sends in the order of posting, across all peers.
const BEYOND_OLD_SHM: &str = "shm::a_peer_that_does_not_poll_holds_up_no_other";

/// Runs all tests on the given library, or reports them as skipped.
pub fn run(library: Option<PathBuf>, is_present: bool) -> ExitCode {
    // SAFETY: the process has no other thread yet.
    unsafe {
        std::env::set_var("FI_TCP_IFACE", "lo");
        std::env::remove_var("FI_PROVIDER");
    }
    let base = Config { library, one_node: true, ..Config::default() };
    let description = is_present.then(|| netmod_ofi::describe(&base).unwrap());
    let is_1x = description.as_ref().is_some_and(|it| it.version.starts_with("1."));
    let found = description.map(|it| it.providers.unwrap());
    let mut trials = Vec::new();
    for name in ["tcp", "net", "tcp;ofi_rxm", "shm"] {
        let is_offered = found.iter().flatten().any(|provider| provider.name == name);
        let config = Config { provider: Some(name.into()), ..base.clone() };
        let all =
            transport_conformance::trials(name, move |size| connect(&vec![config.clone(); size]));
        // `net` is the name that native `tcp` had in 1.17, so a library has just one of them.
        if is_offered || !is_present || !matches!(name, "tcp" | "net") {
            trials.extend(all.into_iter().map(|trial| {
                let is_beyond_provider = is_1x && trial.name() == BEYOND_OLD_SHM;
                trial.with_ignored_flag(!is_offered || is_beyond_provider)
            }));
        }
    }
    if let Ok(name) = std::env::var("TEST_PROVIDER") {
        trials.extend(on_a_fabric(Config { provider: Some(name), ..base.clone() }));
    }
    for &(name, test) in startup::TESTS.iter().chain(strangers::TESTS) {
        let config = base.clone();
        let trial = Trial::test(name, move || {
            test(&config);
            Ok(())
        });
        trials.push(trial.with_ignored_flag(!is_present));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// The conformance suite on a provider that needs a NIC: on one, and on all of a lone rank's.
fn on_a_fabric(config: Config) -> Vec<Trial> {
    let (name, single) = (config.provider.clone().unwrap_or_default(), config.clone());
    let mut trials =
        transport_conformance::trials(&name, move |size| connect(&vec![single.clone(); size]));
    trials.extend(transport_conformance::boxed_trials(&format!("{name}::all_nics"), move |size| {
        let all: Vec<_> = (0..size).map(|rank| Rails::open(rank, size, &config).unwrap()).collect();
        let addresses: Vec<_> = all.iter().map(|rails| Some(rails.address())).collect();
        all.into_iter().map(|rails| rails.connect(&addresses).unwrap()).collect()
    }));
    trials
}

/// One endpoint for each configuration, and their addresses.
fn open(configs: &[Config]) -> (Vec<Endpoint>, Vec<Option<Vec<u8>>>) {
    let open = |(rank, config)| Endpoint::open(rank, configs.len(), config).unwrap();
    let endpoints: Vec<_> = configs.iter().enumerate().map(open).collect();
    let addresses = endpoints.iter().map(|endpoint| Some(endpoint.address())).collect();
    (endpoints, addresses)
}

/// A job with one rank for each configuration.
fn connect(configs: &[Config]) -> Vec<OfiTransport> {
    let (endpoints, addresses) = open(configs);
    endpoints.into_iter().map(|endpoint| endpoint.connect(&addresses).unwrap()).collect()
}
