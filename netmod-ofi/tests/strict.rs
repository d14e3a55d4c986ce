//! Runs the conformance suite, and tests of registration, on the strict test provider.

use std::process::{Command, ExitCode};

use gpu_attr::{Attributes, MemoryKind};
use libtest_mimic::{Arguments, Failed, Trial};
use netmod_ofi::{Config, Endpoint, OfiTransport};
use ofi_test_provider::{Counters, Provider};
use rankwire_core::{Reason, Span, Transport};

/// Tells a process of ours which one test to run, with a provider set up for it.
const CHILD: &str = "TEST_STRICT_CHILD";

/// A test, and the most registrations that the provider grants it. The packet buffers take one.
type Case = (&'static str, fn(), usize);

macro_rules! cases {
    ($($test:ident: $regions:expr),* $(,)?) => { &[$((stringify!($test), $test, $regions)),*] };
}

const CASES: &[Case] = cases![
    plain_host_memory_is_never_cached: 100,
    an_allocation_is_registered_once_until_its_address_is_reused: 100,
    idle_registrations_make_room_when_the_provider_is_full: 2,
    a_refused_allocation_is_not_tried_again: 1,
    without_hmem_the_provider_never_sees_device_memory: 100,
];

fn main() -> ExitCode {
    if let Ok(name) = std::env::var(CHILD) {
        CASES.iter().find(|case| case.0 == name).expect("a known test").1();
        return ExitCode::SUCCESS;
    }
    for (variable, value) in Provider::new().environment() {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::set_var(variable, value) };
    }
    let is_missing = ofi_sys::Library::load(None).is_err();
    let mut trials =
        transport_conformance::trials("strict", |size| connect(size, &Config::default()));
    trials.extend(CASES.iter().map(|&case| Trial::test(case.0, move || run_alone(case))));
    let trials = trials.into_iter().map(|trial| trial.with_ignored_flag(is_missing)).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run_alone((name, _, regions): Case) -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    let provider = Provider::new().max_regions(regions).report_to(folder.path());
    let mut child = Command::new(std::env::current_exe()?);
    child.envs(provider.environment()).env(CHILD, name).current_dir(folder.path());
    let output = child.output()?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn connect(size: usize, config: &Config) -> Vec<OfiTransport> {
    let endpoints: Vec<_> =
        (0..size).map(|rank| Endpoint::open(rank, size, config).unwrap()).collect();
    let addresses: Vec<_> = endpoints.iter().map(|endpoint| Some(endpoint.address())).collect();
    endpoints.into_iter().map(|endpoint| endpoint.connect(&addresses).unwrap()).collect()
}

fn alone() -> OfiTransport {
    connect(1, &Config::default()).remove(0)
}

/// Registrations made, still open and refused, apart from that of the packet buffers.
fn counts() -> (u64, u64, u64) {
    let counters = Counters::read(".".as_ref()).unwrap();
    (counters.registrations - 1, counters.live_registrations - 1, counters.refusals)
}

/// Host memory that lasts, described as a pinned allocation if it has an id.
fn allocation(id: Option<u64>) -> Span<Attributes> {
    let address = vec![0_u8; 4096].leak().as_mut_ptr().expose_provenance();
    described(address, id, false)
}

fn described(address: usize, id: Option<u64>, is_device: bool) -> Span<Attributes> {
    let kind = if is_device { MemoryKind::LevelZeroDevice } else { MemoryKind::CudaPinned };
    let attributes =
        id.map_or(Attributes::HOST, |_| Attributes::new(kind, None, address, 4096, id, 0));
    // SAFETY: the address is that of leaked memory, and these tests move no bytes.
    unsafe { Span::new(address, 4096, is_device, attributes) }
}

fn use_once(transport: &mut OfiTransport, span: Span<Attributes>) -> Result<(), Reason> {
    transport.register(span, true).map(|registration| transport.release(registration))
}

fn plain_host_memory_is_never_cached() {
    let (mut transport, span) = (alone(), allocation(None));
    for round in 1..=3 {
        use_once(&mut transport, span).unwrap();
        assert_eq!(counts(), (round, 0, 0));
    }
}

fn an_allocation_is_registered_once_until_its_address_is_reused() {
    let (mut transport, span) = (alone(), allocation(Some(1)));
    for offset in [100, 0, 4000] {
        use_once(&mut transport, span.part(offset, 96)).unwrap();
    }
    assert_eq!(counts(), (1, 1, 0));
    use_once(&mut transport, described(span.address(), Some(2), false)).unwrap();
    assert_eq!(counts(), (2, 1, 0));
    use_once(&mut transport, described(span.address(), None, false)).unwrap();
    assert_eq!(counts(), (3, 0, 0));
}

fn idle_registrations_make_room_when_the_provider_is_full() {
    let mut transport = alone();
    use_once(&mut transport, allocation(Some(1))).unwrap();
    use_once(&mut transport, allocation(Some(2))).unwrap();
    assert_eq!(counts(), (2, 1, 1));
}

fn a_refused_allocation_is_not_tried_again() {
    let (mut transport, span) = (alone(), allocation(Some(1)));
    use_once(&mut transport, span).unwrap_err();
    let after_first = counts();
    assert!(after_first.2 > 0);
    use_once(&mut transport, span.part(8, 8)).unwrap_err();
    assert_eq!(counts(), after_first);
}

fn without_hmem_the_provider_never_sees_device_memory() {
    let mut transport = connect(1, &Config { hmem: false, ..Config::default() }).remove(0);
    assert!(transport.provider().claims_hmem && !transport.limits().hmem);
    use_once(&mut transport, described(allocation(None).address(), Some(1), true)).unwrap_err();
    assert_eq!(counts(), (0, 0, 0));
}
