//! The rank of `ci/stress/soak`: mixed sizes, kinds, threads and wildcards, with every byte checked.

use std::time::{Duration, Instant};

use fastrand::Rng;
use rankwire::{Backend, Communicator, Device, MemoryKind, Result, Source};

const THREADS: u32 = 2;
/// Messages from each thread to each other rank in a round.
const BURST: u64 = 3;
const LONGEST: usize = 1 << 21;
/// How much a rank may grow in the second half of its run.
const MOST_GROWTH_KIB: u64 = 16 << 10;

pub fn main(seconds: u64) -> Result<()> {
    // SAFETY: no other thread has started.
    unsafe { ze_test_driver::install() };
    let world = rankwire::init()?;
    let device = Device::open(Backend::LevelZero, 0)?;
    let (start, span) = (Instant::now(), Duration::from_secs(seconds));
    let (mut resident, mut bytes) = (Vec::new(), 0);
    while agree(&world, start.elapsed() < span)? {
        let round = resident.len() as u64;
        bytes += std::thread::scope(|scope| {
            let (world, device) = (&world, &device);
            let threads: Vec<_> = (0..THREADS)
                .map(|tag| scope.spawn(move || exchange(world, device, round, tag).unwrap()))
                .collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>()
        });
        resident.push(resident_kib());
    }
    assert_eq!(world.try_probe(Source::Any, 0)?.or(world.try_probe(Source::Any, 1)?), None);
    let messages = resident.len() as u64 * u64::from(THREADS) * BURST * (world.size() as u64 - 1);
    let half = *resident[..=resident.len() / 2].iter().max().unwrap();
    let end = *resident.last().unwrap();
    println!("checked {messages} messages, {bytes} bytes; KiB resident: {half} halfway, {end} now");
    assert!(end <= half + MOST_GROWTH_KIB, "memory grows");
    world.finalize()
}

/// Ends a round on all ranks, and gives rank 0's word on whether another follows.
fn agree(world: &Communicator, goes_on: bool) -> Result<bool> {
    let mut word = u8::from(goes_on);
    world.barrier()?;
    match world.rank() {
        0 => (1..world.size()).try_for_each(|to| world.send(&word, to, THREADS).map(drop))?,
        _ => _ = world.recv(&mut word, 0, THREADS)?,
    }
    Ok(word == 1)
}

/// A message depends on its place in its stream, so one lost, repeated or overtaken is wrong.
fn message(from: usize, to: usize, tag: u32, place: u64) -> Vec<u8> {
    let stream = (from as u64) << 56 | (to as u64) << 48 | u64::from(tag) << 40;
    let mut rng = Rng::with_seed(stream | place);
    let scale = rng.u32(..=LONGEST.ilog2());
    let mut bytes = vec![0; rng.usize(..=1 << scale)];
    rng.fill(&mut bytes);
    bytes
}

/// One thread's round. Returns the bytes that it received.
fn exchange(world: &Communicator, device: &Device, round: u64, tag: u32) -> Result<usize> {
    let (own, size) = (world.rank(), world.size());
    let mut rng = Rng::with_seed(round << 16 | (own as u64) << 8 | u64::from(tag));
    let is_level_zero = |kind: &MemoryKind| kind.backend() == Some(Backend::LevelZero);
    let kinds: Vec<_> = MemoryKind::ALL.iter().copied().filter(is_level_zero).collect();
    let places = round * BURST..(round + 1) * BURST;
    let (mut from_host, mut from_gpu) = (Vec::new(), Vec::new());
    for place in places.clone() {
        for to in (0..size).filter(|&to| to != own) {
            let bytes = message(own, to, tag, place);
            if let Some(&kind) = kinds.get(rng.usize(..2 * kinds.len())) {
                let mut buffer = device.alloc_kind::<u8>(kind, bytes.len())?;
                buffer.write(0, &bytes)?;
                from_gpu.push(world.isend(buffer, to, tag));
            } else {
                from_host.push(world.isend(bytes, to, tag));
            }
        }
    }
    let mut due = vec![places; size];
    due[own] = 0..0;
    let mut on_gpu = device.alloc_kind::<u8>(kinds[rng.usize(..kinds.len())], LONGEST)?;
    let (mut bytes, mut total) = (vec![0_u8; LONGEST], 0);
    loop {
        let open: Vec<_> = (0..size).filter(|&rank| !due[rank].is_empty()).collect();
        let Some(named) = rng.choice(open) else { break };
        let source = if rng.bool() { Source::Any } else { Source::Rank(named) };
        let status = if rng.bool() {
            world.recv(&mut bytes, source, tag)?
        } else {
            let status = world.recv(&mut on_gpu, source, tag)?;
            on_gpu.read(0, &mut bytes[..status.bytes()])?;
            status
        };
        let place = due[status.peer()].next().expect("a message came that was not due");
        let is_right = bytes[..status.bytes()] == message(status.peer(), own, tag, place);
        assert!(is_right, "message {place} is wrong: {status:?}");
        total += status.bytes();
    }
    from_host.into_iter().try_for_each(|send| send.wait().map(drop))?;
    for send in from_gpu {
        send.wait()?;
    }
    Ok(total)
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}
