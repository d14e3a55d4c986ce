//! Choosing a provider, reaching peers, and what goes wrong on the way.

use std::time::{Duration, Instant};

use gpu_attr::{Attributes, MemoryKind};
use netmod_ofi::{Config, Endpoint};
use rankwire_core::{Fragment, Posted, Registration, Span, Token, Transport};
use transport_conformance::{Events, Job, pattern};

use super::{connect, open};

tests![
    native_tcp_on_loopback_is_chosen_over_rxm,
    a_missing_provider_is_an_error_that_says_what_to_install,
    ranks_with_different_providers_are_told_so,
    a_rank_without_an_address_is_an_error,
    ranks_with_different_hmem_settings_talk,
    device_memory_that_no_driver_backs_is_refused,
    signal_handlers_stay_as_they_were,
    a_peer_that_is_gone_becomes_a_fault,
    a_peer_that_is_computing_is_no_fault,
];

fn on(provider: &str, config: &Config) -> Config {
    Config { provider: Some(provider.into()), ..config.clone() }
}

fn impatient(config: &Config) -> Config {
    Config { connect_timeout: Duration::from_millis(200), ..config.clone() }
}

fn native_tcp_on_loopback_is_chosen_over_rxm(config: &Config) {
    let providers = netmod_ofi::describe(config).unwrap().providers.unwrap();
    let first =
        providers.iter().find(|it| it.name.starts_with("tcp") || it.name.starts_with("net"));
    let first = first.unwrap();
    assert!(matches!(&*first.name, "tcp" | "net") && first.domain == "lo", "{providers:?}");
    assert_eq!(Endpoint::open(0, 1, config).unwrap().provider(), &providers[0]);
}

fn a_missing_provider_is_an_error_that_says_what_to_install(config: &Config) {
    let text = Endpoint::open(0, 1, &on("pigeon", config)).err().unwrap().to_string();
    assert!(text.contains("pigeon") && text.contains("libfabric1"), "{text}");
}

fn ranks_with_different_providers_are_told_so(config: &Config) {
    let (mut endpoints, addresses) = open(&[on("tcp", config), on("shm", config)]);
    let text = endpoints.remove(0).connect(&addresses).err().unwrap().to_string();
    for part in ["rank 1 uses libfabric provider shm", "this rank uses tcp", "FI_PROVIDER"] {
        assert!(text.contains(part), "{text}");
    }
}

fn a_rank_without_an_address_is_an_error(config: &Config) {
    let endpoint = Endpoint::open(0, 2, config).unwrap();
    let addresses = [Some(endpoint.address()), None];
    let mut transport = endpoint.connect(&addresses).unwrap();
    for rank in [1, 2] {
        let text = transport.send_packet(rank, b"head", b"").unwrap_err().to_string();
        assert!(text.contains(&format!("no address for rank {rank}")), "{text}");
    }
}

fn ranks_with_different_hmem_settings_talk(config: &Config) {
    let transports = connect(&[true, false].map(|hmem| Config { hmem, ..on("shm", config) }));
    assert_eq!(transports[0].limits().hmem, transports[0].provider().claims_hmem);
    assert!(!transports[1].limits().hmem);
    let mut job = Job::new(transports);
    for (from, to, len) in [(0, 1, 8), (1, 0, 8), (0, 1, 60_000), (1, 0, 60_000)] {
        job.send(from, to, &pattern(1, len));
        job.expect_packets(from, to, &[pattern(1, len)]);
    }
}

fn a_peer_that_is_gone_becomes_a_fault(config: &Config) {
    let mut transports = connect(&[impatient(config), impatient(config)]);
    transports.truncate(1);
    assert_eq!(transports[0].send_packet(1, b"head", b""), Ok(Posted::Taken));
    let start = Instant::now();
    let text = loop {
        match transports[0].poll(&mut Events::default()) {
            Ok(_) => assert!(start.elapsed() < Duration::from_secs(10), "no fault came"),
            Err(fault) => break fault.to_string(),
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    assert!(text.contains("rank 1 at 127.0.0.1") && text.contains("FI_TCP_IFACE"), "{text}");
}

fn a_peer_that_is_computing_is_no_fault(config: &Config) {
    let config = impatient(config);
    let mut job = Job::new(connect(&[config.clone(), config.clone()]));
    job.send(0, 1, b"patience");
    let start = Instant::now();
    while start.elapsed() < config.connect_timeout * 3 {
        job.poll(0);
        std::thread::sleep(Duration::from_millis(5));
    }
    job.expect_packets(0, 1, &[b"patience".to_vec()]);
}

fn signal_handlers_stay_as_they_were(config: &Config) {
    let _open = ["tcp", "shm"].map(|provider| connect(&[on(provider, config)]));
    // Another test may be in the middle of opening an endpoint.
    let status = ofi_sys::keeping_signal_handlers(|| std::fs::read_to_string("/proc/self/status"));
    let status = status.unwrap();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    let caught = u64::from_str_radix(caught.trim(), 16).unwrap();
    for (name, number) in [("SIGINT", 2), ("SIGILL", 4), ("SIGABRT", 6), ("SIGTERM", 15)] {
        assert_eq!(caught >> (number - 1) & 1, 0, "{name} has a handler");
    }
}

/// shm claims HMEM whether or not it can reach any GPU.
fn device_memory_that_no_driver_backs_is_refused(config: &Config) {
    let bytes = [0_u8; 64];
    let address = bytes.as_ptr().expose_provenance();
    let attributes = Attributes::new(MemoryKind::LevelZeroDevice, Some(0), address, 64, Some(1), 0);
    // SAFETY: the bytes outlive the transports, and none are moved.
    let span = unsafe { Span::new(address, bytes.len(), true, attributes) };
    for provider in ["tcp", "shm"] {
        let mut job = Job::new(connect(&[on(provider, config)]));
        assert!(job.rank(0).register(span, false).is_err(), "{provider} took it");
        job.greet(0, 0);

        let fragment =
            Fragment { peer: 0, lane: 1, span, registration: Registration(0), token: Token(0) };
        for outcome in [job.rank(0).receive_fragment(fragment), job.rank(0).send_fragment(fragment)]
        {
            assert!(outcome.is_err(), "{provider} was given it as host memory");
        }
    }
}
