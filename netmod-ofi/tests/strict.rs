//! Runs the conformance suite, and tests of registration, on the strict test provider.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use gpu_attr::{Attributes, MemoryKind};
use libtest_mimic::{Arguments, Failed, Trial};
use netmod_ofi::{Config, Endpoint, OfiTransport, Rails};
use ofi_test_provider::{Counters, Provider};
use rankwire_core::{Fault, Fragment, Reason, Span, Token, Transport};
use transport_conformance::{Job, pattern};

/// Tells a process of ours which one test to run, with a provider set up for it.
const CHILD: &str = "TEST_STRICT_CHILD";

/// A test, and its provider. The packet buffers take one of its registrations.
type Case = (&'static str, fn(), fn(Provider) -> Provider);

macro_rules! cases {
    ($($test:ident: $provider:expr),* $(,)?) => { &[$((stringify!($test), $test, $provider)),*] };
}

const CASES: &[Case] = cases![
    plain_host_memory_is_never_cached: |it| it,
    an_allocation_is_registered_once_until_its_address_is_reused: |it| it,
    idle_registrations_make_room_when_the_provider_is_full: |it| it.max_regions(2),
    a_refused_allocation_is_not_tried_again: |it| it.max_regions(1),
    without_hmem_the_provider_never_sees_device_memory: |it| it,
    libfabric2_is_asked_for_the_version_that_gives_efa_hmem: Provider::like_efa,
    a_provider_that_caches_host_memory_itself_is_left_to: Provider::like_efa,
    the_provider_is_told_the_size_of_a_large_job: |it| it,
    nics_that_are_down_or_slow_are_passed_over: |it| it.nics("a:down,b:slow,c"),
    ranks_take_the_nics_in_turn: |it| it.nics("a,b,c"),
    a_nic_that_does_not_open_gives_way_to_the_next: |it| it.nics("a:locked,b,c"),
    named_nics_are_used_in_that_order_however_slow: |it| it.nics("a,b:slow,c"),
    a_misspelt_nic_is_an_error_that_lists_the_others: |it| it.nics("a,b"),
    first_messages_outlive_a_replaced_connection: |it| it.loses(3),
    a_fragment_waits_for_its_connection_to_be_tried: |it| it.loses(3),
    a_rank_that_cannot_look_up_a_peer_does_not_take_it_for_dead: |it| it,
];

fn main() -> ExitCode {
    if let Ok(name) = std::env::var(CHILD) {
        CASES.iter().find(|case| case.0 == name).expect("a known test").1();
        return ExitCode::SUCCESS;
    }
    for (variable, value) in Provider::new().nics("a,b,c").environment() {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::set_var(variable, value) };
    }
    let is_missing = ofi_sys::Library::load(None).is_err();
    let mut trials =
        transport_conformance::trials("strict", |size| connect(size, &Config::default()));
    // Ranks with three NICs, and between them ranks with two and with one.
    trials.extend(transport_conformance::boxed_trials("several_nics", |size| {
        let config =
            |rank| Config { nics_per_rank: Some([3, 2, 3, 1][rank % 4]), ..Config::default() };
        let all: Vec<_> =
            (0..size).map(|rank| Rails::open(rank, size, &config(rank)).unwrap()).collect();
        let addresses: Vec<_> = all.iter().map(|rails| Some(rails.address())).collect();
        all.into_iter().map(|rails| rails.connect(&addresses).unwrap()).collect()
    }));
    trials.extend(CASES.iter().map(|&case| Trial::test(case.0, move || run_alone(case))));
    let skip = |trial: Trial| {
        let lacks_2x = trial.name().starts_with("libfabric2") && libfabric2().is_none();
        trial.with_ignored_flag(is_missing || lacks_2x)
    };
    let trials = trials.into_iter().map(skip).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run_alone((name, _, set_up): Case) -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    let provider = set_up(Provider::new()).report_to(folder.path());
    let mut child = Command::new(std::env::current_exe()?);
    child.envs(provider.environment()).env(CHILD, name).current_dir(folder.path());
    let output = child.output()?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn libfabric2() -> Option<PathBuf> {
    std::env::var_os("TEST_LIBFABRIC2").filter(|folder| !folder.is_empty()).map(Into::into)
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

fn libfabric2_is_asked_for_the_version_that_gives_efa_hmem() {
    let config = Config { library: libfabric2(), ..Config::default() };
    assert!(connect(1, &config)[0].limits().hmem);
}

fn a_provider_that_caches_host_memory_itself_is_left_to() {
    use_once(&mut alone(), allocation(None)).unwrap();
    assert_eq!(Counters::read(".".as_ref()).unwrap().registrations, 1, "the packet buffers");
}

fn the_provider_is_told_the_size_of_a_large_job() {
    Endpoint::open(0, 5000, &Config::default()).unwrap();
    assert_eq!(std::env::var_os("FI_UNIVERSE_SIZE"), None, "a child would inherit it");
}

fn nics_that_are_down_or_slow_are_passed_over() {
    assert_eq!(alone().provider().domain, "c");
}

fn ranks_take_the_nics_in_turn() {
    let nic_of = |rank| Endpoint::open(rank, 6, &among(6, rank)).unwrap().provider().domain.clone();
    assert_eq!((0..6).map(nic_of).collect::<String>(), "abcabc");
}

/// The settings of one of a node's `ranks`, none of which is bound.
fn among(ranks: usize, local_rank: usize) -> Config {
    Config { neighbours: vec![[0, 0]; ranks], local_rank, ..Config::default() }
}

fn nics_of(config: &Config) -> String {
    Rails::open(0, 1, config).unwrap().providers().iter().map(|it| &*it.domain).collect()
}

fn a_nic_that_does_not_open_gives_way_to_the_next() {
    assert_eq!(nics_of(&among(3, 0)), "b");
    assert_eq!(nics_of(&among(1, 0)), "bc");
}

fn named_nics_are_used_in_that_order_however_slow() {
    assert_eq!(nics_of(&Config { nics: vec!["c".into(), "b".into()], ..among(1, 0) }), "cb");
}

fn a_misspelt_nic_is_an_error_that_lists_the_others() {
    let config = Config { nics: vec!["a".into(), "z".into()], ..Config::default() };
    let text = Rails::open(0, 1, &config).err().unwrap().to_string();
    assert!(text.starts_with("RANKWIRE_NICS names z,") && text.ends_with("a, b"), "{text}");
}

fn keeping_going() -> Job {
    Job::new(connect(2, &Config { keeps_going: true, ..Config::default() }))
}

fn first_messages_outlive_a_replaced_connection() {
    let (mut job, packets) =
        (keeping_going(), [8, 60_000, 0, 60_000, 8].map(|len| pattern(1, len)));
    for packet in &packets {
        job.send(0, 1, packet);
    }
    job.expect_packets(0, 1, &packets);
}

fn a_fragment_waits_for_its_connection_to_be_tried() {
    let (mut room, mut bytes) = (vec![0; 100], pattern(1, 100));
    let mut job = keeping_going();
    let mut fragment = |rank: usize, bytes: &mut [u8]| {
        let address = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the buffers outlive the job, and are read only after their fragments.
        let span = unsafe { Span::new(address, bytes.len(), false, Attributes::HOST) };
        let registration = job.rank(rank).register(span, true).unwrap();
        Fragment { peer: 1 - rank, lane: 5, span, registration, token: Token(1) }
    };
    let (send, receive) = (fragment(0, &mut bytes), fragment(1, &mut room));
    job.receive_fragment(1, receive);
    job.send_fragment(0, send);
    assert_eq!(job.wait_fragment(1, Token(1)), 100);
    assert_eq!(room, pattern(1, 100));
}

fn a_rank_that_cannot_look_up_a_peer_does_not_take_it_for_dead() {
    let fault = || Fault::Transport("the launcher has gone".into());
    let endpoint = Endpoint::open(0, 2, &Config { keeps_going: true, ..Config::default() });
    let mut rank = endpoint.unwrap().connect_lazily(Arc::new(move |_| Err(fault())), &[]).unwrap();
    let sent = rank.send_packet(1, &[], &[7]).and_then(|_| rank.flush());
    assert_eq!(sent, Err(fault()));
}
