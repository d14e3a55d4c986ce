//! Times `Copies` on the first GPU, from queueing to seeing the last copy end.
//!
//! Each case runs in this process alone, and then in turns with a second process, which shows
//! the copies that pay for taking the GPU's compute engine from it.

use std::error::Error;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Instant;
use std::{env, io};

use gpu_attr::{Attributes, Backend, MemoryKind};
use gpu_mem::{Allocation, Copies, Device};
use rankwire_core::{Copier, Span, Token};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Memory = Span<Attributes>;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const ROUNDS: usize = 31;
/// Keeps a window's copies from being merged.
const GAP: usize = 256;
const ARENA: usize = 64 * (MIB + GAP);

fn main() -> Result<()> {
    let is_second = env::args().nth(1).as_deref() == Some("--second");
    let found = Device::list().into_iter().next().ok_or("found no GPU")?;
    let (mut turns, child) = if is_second {
        (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), None)
    } else {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        (ours, Some(command.arg("--second").stdin(OwnedFd::from(theirs)).spawn()?))
    };

    let device = Device::open(found.backend, found.ordinal)?;
    let (plain, managed) = match found.backend {
        Backend::Cuda => (MemoryKind::CudaDevice, MemoryKind::CudaManaged),
        _ => (MemoryKind::LevelZeroDevice, MemoryKind::LevelZeroShared),
    };
    let allocate = |kind| Allocation::new(&device, kind, ARENA);
    let allocations = [allocate(plain)?, allocate(plain)?, allocate(managed)?];
    // SAFETY: the allocations outlive the copier, and only it uses them.
    let [first, second, managed] = allocations.each_ref().map(|memory| unsafe { memory.span() });
    let mut copies = Copies::new();
    let staging = copies.staging(ARENA)?;
    copies.prepare(&device)?;

    let routes = [
        ("download", staging, first),
        ("upload", first, staging),
        ("device", second, first),
        ("managed down", staging, managed),
        ("managed up", managed, staging),
        ("managed to device", second, managed),
    ];
    let lone = [1, 8, 4 * KIB + 1, 64 * KIB, MIB, 64 * MIB].map(|len| (1, len));
    let windows = [8, 4 * KIB, 64 * KIB, MIB].map(|len| (64, len));
    if !is_second {
        println!("{}: median µs alone/in turns with another process", found.name);
        // The second process may not use the GPU while this one is timed alone.
        turns.read_exact(&mut [0])?;
    } else {
        turns.write_all(&[0])?;
    }
    for (name, to, from) in routes {
        let mut line = format!("{name:18}");
        for (count, len) in lone.into_iter().chain(windows) {
            let mut case = || time(&mut copies, to, from, count, len);
            if is_second {
                for _ in 0..ROUNDS {
                    turns.read_exact(&mut [0])?;
                    case()?;
                    turns.write_all(&[0])?;
                }
                continue;
            }
            let alone = median(&mut case)?;
            let in_turns = median(|| {
                let took = case()?;
                turns.write_all(&[0])?;
                turns.read_exact(&mut [0])?;
                Ok(took)
            })?;
            line += &format!(" | {count}x{len} {alone:.1}/{in_turns:.0}");
        }
        if !is_second {
            println!("{line}");
        }
    }
    if let Some(mut child) = child {
        println!("{:?}", copies.counts());
        child.wait()?;
    }
    Ok(())
}

/// Microseconds for `count` scattered copies of `len` bytes, posted together.
fn time(copies: &mut Copies, to: Memory, from: Memory, count: usize, len: usize) -> Result<f64> {
    let mut ended = Vec::with_capacity(count);
    let start = Instant::now();
    for index in 0..count {
        let offset = index * (len + GAP);
        copies.copy(to.part(offset, len), from.part(offset, len), Token(index as u64));
    }
    copies.flush();
    while ended.len() < count {
        copies.poll(&mut ended);
    }
    let took = start.elapsed();
    ended.into_iter().try_for_each(|(_, result)| result)?;
    Ok(took.as_secs_f64() * 1e6)
}

fn median(mut round: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2])
}
