//! Offers of GPU memory, on the test drivers and on CUDA where there is a GPU.

use std::time::{Duration, Instant};

use gpu_attr::{Backend, MemoryKind};
use gpu_mem::{Allocation, Device};
use netmod_shm::{Config, IpcCounts, SharedBuffer};
use rankwire_core::{Offer, Route, Strided, Token, Transport};
use transport_conformance::pattern;

use crate::job::{Case, Rank, Span, cases, lend};

const BACKEND: &str = "SHM_TEST_BACKEND";
pub const MIB: usize = 1 << 20;

/// Only the test itself, and no rank, may `probe` for drivers.
pub fn cases(probe: bool) -> Vec<Case> {
    let anywhere = cases![2;
        every_pair_of_device_kinds_arrives_whole,
        a_window_of_small_offers_takes_one_launch,
        messages_at_any_distances_leave_what_lies_between,
        strided_offers_take_one_copy_and_leave_the_gaps,
        a_rank_can_close_with_copies_in_flight,
        random_windows_arrive_whole_under_the_tightest_settings,
    ];
    let processes = cases![2;
        the_end_that_made_the_last_copy_makes_the_next,
        the_other_end_takes_over_from_one_that_does_not_poll,
        the_cache_is_bounded_and_evicts_nothing_in_use,
        a_reused_address_gets_a_new_mapping,
        idle_mappings_expire_without_a_poll,
        an_allocation_is_taken_back_without_a_poll,
        the_switch_at_either_end_refuses_both_ways,
        small_messages_that_staging_serves_as_well_are_refused_at_once,
        messages_longer_than_the_bounce_buffer_pass_both_ways_at_once,
        a_shared_host_buffer_is_copied_once_by_the_end_with_the_gpu,
        a_host_buffer_of_the_driver_is_copied_once,
    ];
    let threads =
        cases![2; threads_copy_between_host_and_device].into_iter().chain(anywhere.clone());
    let all: Vec<_> =
        anywhere.into_iter().chain(processes).chain(threads.map(Case::threads)).collect();
    let on = |backend: &str, own: Vec<Case>, environment: Vec<_>, is_skipped| {
        let environment = [vec![(BACKEND, backend.to_owned())], environment].concat();
        let place = |case: &Case| Case {
            name: format!("{backend}::{}", case.name.trim_start_matches("gpu::")),
            environment: environment.clone(),
            is_skipped,
            ..case.clone()
        };
        all.iter().chain(&own).map(place).collect::<Vec<_>>()
    };
    let has_cuda = probe && Device::list().iter().any(|device| device.backend == Backend::Cuda);
    let driver = probe.then(test_driver).flatten();
    let environment =
        Vec::from_iter(driver.clone().map(|path| (ze_test_driver::LOADER_VARIABLE, path)));
    [
        on("level_zero", crate::refusals::cases(), environment, driver.is_none()),
        on(
            "rocm",
            crate::refusals::cases(),
            Vec::new(),
            hip_test_runtime::CONTROLS.find().is_none(),
        ),
        on("cuda", Vec::new(), Vec::new(), !has_cuda),
    ]
    .concat()
}

/// A copy of this program that travels to a real GPU may lack the test driver or the loader.
fn test_driver() -> Option<String> {
    // SAFETY: the name is a C string, and the loader starts nothing when it is opened.
    let loader = unsafe { libc::dlopen(c"libze_loader.so.1".as_ptr(), libc::RTLD_LAZY) };
    let driver = std::env::current_exe().ok()?.with_file_name("libze_test_driver.so");
    (!loader.is_null() && driver.exists()).then(|| driver.display().to_string())
}

/// The backend of this rank's case.
pub fn backend() -> Backend {
    let name = std::env::var(BACKEND).unwrap();
    let backend = *Backend::ALL.iter().find(|it| it.description().mpi_name == name).unwrap();
    if backend == Backend::Hip {
        hip_test_runtime::install();
    }
    backend
}

pub struct Gpu {
    pub device: Device,
    pub plain: MemoryKind,
    /// A kind that no other process can map.
    pub opaque: MemoryKind,
    host: MemoryKind,
}

impl Gpu {
    pub fn open() -> Self {
        let kinds = backend().description();
        let (plain, opaque, host) = (kinds.device_memory, kinds.managed_memory, kinds.host_memory);
        Self { device: Device::open(backend(), 0).unwrap(), plain, opaque, host }
    }

    /// Holds the pattern of `seed` if `is_source`, else zeros.
    pub fn buffer(&self, kind: MemoryKind, len: usize, seed: u64, is_source: bool) -> Buffer {
        let (memory, expected) =
            (Allocation::new(&self.device, kind, len).unwrap(), pattern(seed, len));
        if is_source {
            memory.write(0, &expected).unwrap();
        }
        Buffer { memory, expected }
    }
}

pub struct Buffer {
    memory: Allocation,
    expected: Vec<u8>,
}

impl Buffer {
    pub fn span(&self) -> Span {
        // SAFETY: tests keep a buffer until its offers have ended.
        unsafe { self.memory.span() }
    }

    fn slices(&self, len: usize) -> Vec<Span> {
        let (span, total) = (self.span(), self.expected.len());
        (0..total).step_by(len).map(|at| span.part(at, len.min(total - at))).collect()
    }

    #[track_caller]
    pub fn check(&self) {
        let mut bytes = vec![0; self.expected.len()];
        self.memory.read(0, &mut bytes).unwrap();
        if bytes != self.expected {
            let at = bytes.iter().zip(&self.expected).position(|(got, expected)| got != expected);
            panic!("{:?} first differs at {at:?}", self.memory);
        }
    }
}

/// Settings under which nothing depends on how fast the machine is.
pub fn patient() -> Config {
    let hour = Duration::from_secs(3600);
    Config { ipc_takeover: hour, ipc_idle: hour, ..steady() }
}

#[track_caller]
pub fn expect_route(rank: &mut Rank, from: usize, spans: &[Span], route: Route) {
    let (kind, len) = (spans[0].attributes().kind(), spans[0].len());
    let verdicts = rank.transfer(from, spans);
    assert_eq!(verdicts, vec![Ok(route); spans.len()], "{len} bytes of {kind} from rank {from}");
}

/// Moves a new buffer of plain device memory, and keeps it.
#[track_caller]
pub fn pass(rank: &mut Rank, gpu: &Gpu, from: usize, len: usize, seed: u64) -> Buffer {
    let buffer = gpu.buffer(gpu.plain, len, seed, rank.rank == from);
    expect_route(rank, from, &[buffer.span()], Route::Ipc);
    buffer.check();
    buffer
}

/// Waits, with no poll, for what the unmapping thread does.
#[track_caller]
fn await_counts(rank: &mut Rank, holds: impl Fn(IpcCounts) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds(rank.shm().ipc_counts()) {
        assert!(Instant::now() < deadline, "still {:?}", rank.shm().ipc_counts());
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn every_pair_of_device_kinds_arrives_whole(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&Config { bounce_bytes: 4 * MIB, ..steady() });
    let is_ours = |kind: &&MemoryKind| kind.is_device() && kind.backend() == gpu.plain.backend();
    let kinds = MemoryKind::ALL.iter().filter(is_ours).filter(|&&kind| kind != gpu.host);
    let pairs = kinds.clone().flat_map(|&first| kinds.clone().map(move |&second| [first, second]));
    for (pair, seed) in pairs.zip(0..) {
        for from in 0..2 {
            let buffer = gpu.buffer(pair[rank.rank], MIB + 3, seed, rank.rank == from);
            let is_exported = u64::from(gpu_mem::export(buffer.memory.attributes()).is_ok());
            let is_direct = is_exported + rank.swap(&[is_exported])[0] > 0 || rank.is_thread;
            let route = if is_direct { Route::Ipc } else { Route::Bounce };
            expect_route(rank, from, &buffer.slices(MIB / 2 + 2), route);
            buffer.check();
            netmod_shm::take_back(buffer.memory.attributes());
        }
    }
}

fn a_window_of_small_offers_takes_one_launch(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    for (from, len) in [(0, 1), (1, 8), (0, 4097)] {
        let buffer = gpu.buffer(gpu.plain, 64 * len, 1, rank.rank == from);
        // The first message maps the buffer.
        expect_route(rank, from, &buffer.slices(len)[..1], Route::Ipc);
        let before = rank.shm().ipc_counts();
        expect_route(rank, from, &buffer.slices(len), Route::Ipc);
        buffer.check();
        let after = rank.shm().ipc_counts();
        let own = [after.copies - before.copies, after.launches - before.launches];
        let mut both = [own.to_vec(), rank.swap(&own)];
        both.sort();
        assert_eq!(both, [[0, 0], [64, 1]]);
        assert_eq!(after.mapped, before.mapped);
    }
}

/// Evenly spaced messages share a copy, so lengths and distances change now and then.
fn messages_at_any_distances_leave_what_lies_between(rank: &mut Rank) {
    const LEN: usize = 16 << 10;
    let gpu = Gpu::open();
    rank.connect(&patient());
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut buffer = gpu.buffer(gpu.plain, LEN, seed, rank.rank == 1);
        let (mut starts, mut gaps, mut len, mut messages) = ([0, 0], [0, 0], 8, Vec::new());
        for _ in 0..100 {
            match random.u8(..12) {
                0 => len = random.usize(1..64),
                1 | 2 => gaps[random.usize(..2)] = random.usize(..2) * random.usize(..64),
                3 => starts[1] = random.usize(..=starts[1]),
                _ => {}
            }
            messages.push((starts, len));
            starts = [0, 1].map(|end| starts[end] + len + gaps[end]);
        }
        let part = |&(starts, len): &([usize; 2], _)| buffer.span().part(starts[rank.rank], len);
        let spans: Vec<_> = messages.iter().map(part).collect();
        // The first message maps the buffer.
        expect_route(rank, 1, &spans[..1], Route::Ipc);
        expect_route(rank, 1, &spans, Route::Ipc);
        if rank.rank == 0 {
            let sent = std::mem::replace(&mut buffer.expected, vec![0; LEN]);
            for ([to, from], len) in messages {
                buffer.expected[to..to + len].copy_from_slice(&sent[from..from + len]);
            }
        }
        buffer.check();
        netmod_shm::take_back(buffer.memory.attributes());
    }
}

fn a_rank_can_close_with_copies_in_flight(rank: &mut Rank) {
    let gpu = Gpu::open();
    for kind in [gpu.plain, gpu.opaque] {
        rank.connect(&Config { bounce_bytes: MIB, ..steady() });
        let buffer = gpu.buffer(kind, 4 * MIB, 1, rank.rank == 0);
        expect_route(rank, 0, &buffer.slices(MIB)[..1], route_of(rank, &gpu, kind));
        rank.start(0, &buffer.slices(MIB)[1..]);
        rank.poll().unwrap();
        rank.transport = None;
        let mut reads = [vec![0; 4 * MIB], vec![0; 4 * MIB]];
        buffer.memory.read(0, &mut reads[0]).unwrap();
        rank.barrier();
        buffer.memory.read(0, &mut reads[1]).unwrap();
        assert!(reads[0] == reads[1], "{kind} memory changed after the drop");
        rank.events.verdicts.clear();
    }
}

/// Both ends race for each copy, mappings are evicted at once, and the bounce buffer is short.
fn random_windows_arrive_whole_under_the_tightest_settings(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&Config {
        ipc_cache_entries: 1,
        ipc_idle: Duration::ZERO,
        ipc_takeover: Duration::ZERO,
        bounce_from: 1,
        bounce_bytes: 100_000,
        ..steady()
    });
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let from = random.usize(..2);
        let make = |_| {
            let kinds = [(); 2].map(|()| if random.bool() { gpu.plain } else { gpu.opaque });
            let len = random.usize(40_000..200_000);
            gpu.buffer(kinds[rank.rank], len, random.u64(..), rank.rank == from)
        };
        let buffers: Vec<_> = (0..8).map(make).collect();
        let verdicts = rank.transfer(from, &buffers.iter().map(Buffer::span).collect::<Vec<_>>());
        assert!(verdicts.iter().all(Result::is_ok), "seed {seed}: {verdicts:?}");
        for buffer in buffers {
            buffer.check();
            netmod_shm::take_back(buffer.memory.attributes());
        }
    }
}

fn route_of(rank: &Rank, gpu: &Gpu, kind: MemoryKind) -> Route {
    if kind == gpu.opaque && !rank.is_thread { Route::Bounce } else { Route::Ipc }
}

fn the_end_that_made_the_last_copy_makes_the_next(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    let _kept = [0, 1, 1, 0, 1, 0].map(|from| pass(rank, &gpu, from, 4096, from as u64));
    assert_eq!(rank.shm().ipc_counts().copies, [6, 0][rank.rank]);
}

fn the_other_end_takes_over_from_one_that_does_not_poll(rank: &mut Rank) {
    let gpu = Gpu::open();
    let eager = Config { ipc_takeover: Duration::from_millis(1), ..patient() };
    rank.connect(&if rank.rank == 1 { eager } else { patient() });
    let buffer = gpu.buffer(gpu.plain, MIB, 1, rank.rank == 0);
    // Rank 1 maps rank 0's buffer here, since rank 0 cannot map managed or shared memory.
    let opaque = gpu.buffer(gpu.opaque, MIB, 1, false);
    expect_route(rank, 0, &[[&buffer, &opaque][rank.rank].span()], Route::Ipc);
    rank.start(0, &[buffer.span()]);
    let early = (rank.rank == 1).then(|| rank.verdict(0));
    rank.barrier();
    assert_eq!(early.unwrap_or_else(|| rank.verdict(0)), Ok(Route::Ipc));
    buffer.check();
    let _kept = [0, 1].map(|from| pass(rank, &gpu, from, 4096, 2));
    assert_eq!(rank.shm().ipc_counts().copies, [0, 4][rank.rank], "the turn stays with rank 1");
}

fn the_cache_is_bounded_and_evicts_nothing_in_use(rank: &mut Rank) {
    let gpu = Gpu::open();
    for (count, entries, bytes) in [(56, 16, usize::MAX), (2, 1, usize::MAX), (8, 100, 1)] {
        rank.connect(&Config { ipc_cache_entries: entries, ipc_cache_bytes: bytes, ..patient() });
        for from in 0..2 {
            let make = |seed| gpu.buffer(gpu.plain, 12 << 10, seed, rank.rank == from);
            let buffers: Vec<_> = (0..count).map(make).collect();
            let spans: Vec<_> = buffers.iter().flat_map(|buffer| buffer.slices(3 << 10)).collect();
            expect_route(rank, from, &spans, Route::Ipc);
            buffers.iter().for_each(Buffer::check);
            await_counts(rank, |counts| counts.held <= entries.min(bytes));
            rank.barrier();
        }
        assert!(rank.rank == 1 || rank.shm().ipc_counts().mapped >= 2 * count);
    }
}

fn a_reused_address_gets_a_new_mapping(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    let mut addresses = std::collections::HashSet::new();
    for round in 0..20 {
        let buffer = pass(rank, &gpu, round % 2, 2 * MIB - round % 3 * 4096, round as u64);
        addresses.extend(rank.swap(&[buffer.memory.address() as u64]));
    }
    if rank.rank == 0 {
        assert!(addresses.len() < 20, "the driver reused no address, so nothing was tested");
        await_counts(rank, |counts| counts.held <= addresses.len() && counts.mapped == 20);
    }
}

fn idle_mappings_expire_without_a_poll(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&Config { ipc_idle: Duration::from_millis(20), ..patient() });
    let buffer = pass(rank, &gpu, 0, MIB, 1);
    await_counts(rank, |counts| counts.held == 0);
    expect_route(rank, 1, &[buffer.span()], Route::Ipc);
    assert_eq!(rank.shm().ipc_counts().mapped, [2, 0][rank.rank]);
}

fn an_allocation_is_taken_back_without_a_poll(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    let buffers = [1, 2].map(|seed| pass(rank, &gpu, 0, MIB, seed));
    assert_eq!(rank.shm().ipc_counts().held, [2, 0][rank.rank]);
    rank.barrier();
    // A busy machine can outlast the wait, but the request stands.
    let is_back = u64::from(netmod_shm::take_back(buffers[0].memory.attributes()));
    let is_confirmed = rank.swap(&[is_back]) == [1];
    if rank.rank == 0 {
        assert!(!is_confirmed || rank.shm().ipc_counts().held == 1);
        await_counts(rank, |counts| counts.held == 1);
    }
    rank.barrier();
}

fn the_switch_at_either_end_refuses_both_ways(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&Config { ipc: rank.rank == 0, ..patient() });
    let buffer = gpu.buffer(gpu.plain, MIB, 1, true);
    for from in 0..2 {
        rank.expect_refusal(from, buffer.span(), "switched off");
    }
    assert_eq!(rank.shm().ipc_counts(), IpcCounts::default());
}

fn small_messages_that_staging_serves_as_well_are_refused_at_once(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    let (plain, opaque) = (gpu.buffer(gpu.plain, 8, 1, true), gpu.buffer(gpu.opaque, 8, 1, true));
    assert!(rank.start(0, &[opaque.span()])[0].is_some());
    let host = lend(vec![0; 8].leak());
    rank.expect_refusal(0, [plain.span(), host][rank.rank], "into host memory");
    rank.expect_refusal(0, plain.span(), "lately");
    assert!(
        rank.transfer(0, &[plain.span(); 300]).contains(&Ok(Route::Ipc)),
        "it never tries again"
    );
}

fn messages_longer_than_the_bounce_buffer_pass_both_ways_at_once(rank: &mut Rank) {
    use rankwire_core::{Offer, Token, Transport};
    let gpu = Gpu::open();
    rank.connect(&Config { bounce_bytes: MIB, bounce_from: 1, ..patient() });
    let (me, peer) = (rank.rank, 1 - rank.rank);
    for len in [300_001, 3 * MIB + 1] {
        let outgoing = gpu.buffer(gpu.opaque, 3 * len, me as u64, true);
        let incoming = gpu.buffer(gpu.opaque, 3 * len, peer as u64, false);
        let offer =
            |(span, token): (Span, _)| rank.shm().offer(peer, span.into(), Token(token)).unwrap().0;
        let offers: Vec<_> = outgoing.slices(len).into_iter().zip(0..).map(offer).collect();
        for ((offer, span), token) in
            rank.swap(&offers).into_iter().zip(incoming.slices(len)).zip(3..)
        {
            rank.shm().accept(peer, Offer(offer), span.into(), Token(token)).unwrap();
        }
        (0..6).for_each(|token| assert_eq!(rank.verdict(token), Ok(Route::Bounce)));
        incoming.check();
    }
    assert_eq!(rank.shm().ipc_counts().mapped, 1, "the bounce buffer is mapped once");
}

fn a_shared_host_buffer_is_copied_once_by_the_end_with_the_gpu(rank: &mut Rank) {
    rank.connect(&Config { ipc_idle: Duration::from_millis(20), ..patient() });
    let gpu = (rank.rank == 0).then(Gpu::open);
    for from in 0..2 {
        let expected = pattern(from as u64, MIB + 1);
        if let Some(gpu) = &gpu {
            let buffer = gpu.buffer(gpu.plain, MIB + 1, from as u64, from == 0);
            rank.expect_refusal(from, buffer.span(), "ordinary host memory");
            expect_route(rank, from, &[buffer.span()], Route::Ipc);
            buffer.check();
            await_counts(rank, |counts| counts.held == 0);
        } else {
            let shared = &mut Box::leak(Box::new(SharedBuffer::new(2 * MIB).unwrap()))[5..MIB + 6];
            if from == 1 {
                shared.copy_from_slice(&expected);
            }
            let shared = lend(shared);
            rank.expect_refusal(from, lend(vec![0; MIB + 1].leak()), "ordinary host memory");
            expect_route(rank, from, &[shared], Route::Ipc);
            assert!(shared.bytes() == expected);
            assert_eq!(rank.shm().ipc_counts(), IpcCounts::default());
        }
    }
}

fn a_host_buffer_of_the_driver_is_copied_once(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    for from in 0..2 {
        let buffer = gpu.buffer([gpu.plain, gpu.host][rank.rank], MIB + 1, 3, rank.rank == from);
        expect_route(rank, from, &[buffer.span()], Route::Ipc);
        buffer.check();
        netmod_shm::take_back(buffer.memory.attributes());
    }
}

fn threads_copy_between_host_and_device(rank: &mut Rank) {
    let gpu = Gpu::open();
    rank.connect(&patient());
    let buffer = gpu.buffer(gpu.plain, MIB + 1, 4, false);
    let hosts = [pattern(4, MIB + 1), vec![0; MIB + 1]].map(|bytes| lend(bytes.leak()));
    for (from, host) in hosts.into_iter().enumerate() {
        expect_route(rank, from, &[[host, buffer.span()][rank.rank]], Route::Ipc);
    }
    assert!(rank.rank == 1 || hosts[1].bytes() == buffer.expected);
}

fn strided_offers_take_one_copy_and_leave_the_gaps(rank: &mut Rank) {
    rank.connect(&patient());
    let gpu = Gpu::open();
    // Block, stride and count at the sender and at the receiver, and whether they can be copied.
    let cases = [
        ([(64, 128, 16384), (64, 128, 16384)], true),
        ([(64, 128, 1024), (65536, 65536, 1)], true),
        ([(65536, 65536, 1), (8, 24, 8192)], true),
        ([(48, 50, 1000), (32, 100, 300)], true),
        ([(48, 50, 1000), (32, 100, 301)], false),
    ];
    for (seed, (shapes, is_copied)) in cases.into_iter().enumerate() {
        let (from, seed) = (seed % 2, seed as u64);
        let extent = |(_, stride, count): (usize, usize, usize)| 8 + stride * count;
        let offsets = |(block, stride, count): (usize, usize, usize)| {
            (0..count).flat_map(move |n| 8 + n * stride..8 + n * stride + block)
        };
        let own @ (block, stride, count) = shapes[usize::from(rank.rank != from)];
        let mut buffer = gpu.buffer(gpu.plain, extent(own), seed, rank.rank == from);
        let blocks = Strided::within(buffer.span(), 8, block, stride, count);
        let before = rank.shm().ipc_counts().copies;
        let verdict = if rank.rank == from {
            let offer = rank.shm().offer(1 - from, blocks, Token(0)).unwrap();
            rank.swap(&[offer.0]);
            rank.verdict(0)
        } else {
            let sent = pattern(seed, extent(shapes[0]));
            buffer.expected.fill(0);
            for (to, from) in offsets(own).zip(offsets(shapes[0])).filter(|_| is_copied) {
                buffer.expected[to] = sent[from];
            }
            let offer = Offer(rank.swap(&[])[0]);
            rank.shm().accept(from, offer, blocks, Token(0)).and_then(|()| rank.verdict(0))
        };
        assert_eq!(verdict.ok(), is_copied.then_some(Route::Ipc), "{shapes:?}: {verdict:?}");
        let copies = rank.shm().ipc_counts().copies - before;
        assert_eq!(copies + rank.swap(&[copies])[0], u64::from(is_copied), "{shapes:?}");
        buffer.check();
    }
}

/// With routes that do not depend on how long copies take.
fn steady() -> Config {
    Config { adapts_to_contention: false, ..Config::default() }
}
