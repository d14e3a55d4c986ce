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

use gpu_attr::Attributes;
use gpu_mem::{Allocation, Copies, Device, Element, Operation, Strided};
use rankwire_core::{Copier, Span, Token};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Memory = Span<Attributes>;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const ROUNDS: usize = 21;
/// Lies between a window's copies.
const GAP: usize = 256;
const ARENA: usize = 64 * (MIB + GAP);

/// What is posted together.
#[derive(Clone, Copy)]
enum Case {
    /// Count and length, evenly spaced.
    Window(usize, usize),
    /// The same, with lengths and places that no 2-D copy covers.
    Irregular(usize, usize),
    /// Count and length of blocks, with gaps as long at the source.
    Pack(usize, usize),
    /// The same, with the gaps at the target.
    Unpack(usize, usize),
    /// This many irregular blocks of a layout.
    Indexed(usize),
    /// Adds this many bytes of the source to the target.
    Sum(Element, usize),
}

impl Case {
    fn all() -> [Vec<Self>; 4] {
        use Case::*;
        let lone = [1, 8, 4 * KIB, 4 * KIB + 1, 64 * KIB, MIB, 64 * MIB].map(|len| Window(1, len));
        let windows = [8, 4 * KIB, 64 * KIB, MIB].map(|len| [Window(64, len), Irregular(64, len)]);
        let shapes = [(1000, 8), (4000, 8), (16 * KIB, 64), (128 * KIB, 8), (256, 4 * KIB)];
        let mut layouts =
            shapes.map(|(count, len)| [Pack(count, len), Unpack(count, len)]).concat();
        layouts.push(Indexed(10_000));
        let mut sums = [8, 64 * KIB, MIB].map(|len| Sum(Element::F32, len)).to_vec();
        sums.extend([Element::F32, Element::F16, Element::U8].map(|type_| Sum(type_, 16 * MIB)));
        [lone.to_vec(), windows.concat(), layouts, sums]
    }

    fn name(self) -> String {
        match self {
            Self::Window(count, len) => format!("{count}x{len}"),
            Self::Irregular(count, len) => format!("{count}x~{len}"),
            Self::Pack(count, len) => format!("pack {count}x{len}"),
            Self::Unpack(count, len) => format!("unpack {count}x{len}"),
            Self::Indexed(count) => format!("indexed {count}"),
            Self::Sum(element, len) => format!("sum {element:?} {len}"),
        }
    }

    /// Returns how many operations it posted.
    fn post(self, copies: &mut Copies, to: Memory, from: Memory) -> usize {
        let token = Token(0);
        let parts = |at, len| (to.part(at, len), from.part(at, len));
        let spread = |span, count, block| Strided { span, block, stride: 2 * block, count };
        let packed = |span: Memory, len| Strided::contiguous(span.part(0, len));
        match self {
            Self::Window(count, len) | Self::Irregular(count, len) => {
                let step = if matches!(self, Self::Window(..)) { 0 } else { 16 };
                for index in 0..count {
                    let (to, from) = parts(index * (len + GAP), len + index % 2 * step);
                    copies.copy(to, from, token);
                }
                return count;
            }
            Self::Indexed(count) => {
                for index in 0..count {
                    let (to, from) = parts(index * 64, 8 + index % 5 * 8);
                    copies.copy_strided(Strided::contiguous(to), Strided::contiguous(from), token);
                }
                return count;
            }
            Self::Pack(count, len) => {
                copies.copy_strided(packed(to, count * len), spread(from, count, len), token);
            }
            Self::Unpack(count, len) => {
                copies.copy_strided(spread(to, count, len), packed(from, count * len), token);
            }
            Self::Sum(element, len) => {
                let (to, from) = parts(0, len);
                copies.reduce(to, to, from, element, Operation::Sum, token);
            }
        }
        1
    }
}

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
    let kinds = found.backend.description();
    let (plain, managed) = (kinds.device_memory, kinds.managed_memory);
    let allocate = |kind| Allocation::new(&device, kind, ARENA);
    let allocations = [allocate(plain)?, allocate(plain)?, allocate(managed)?];
    // SAFETY: the allocations outlive the copier, and only it uses them.
    let [first, second, managed] = allocations.each_ref().map(|memory| unsafe { memory.span() });
    let mut copies = Copies::new();
    // SAFETY: the copier outlives the span's use.
    let staging = unsafe { copies.staging(ARENA) }?;
    let start = Instant::now();
    device.load_kernels();
    let loading = start.elapsed();
    copies.prepare(&device)?;
    let can_reduce = [first, managed, staging].iter().all(|span| copies.can_reduce(span));

    let routes = [
        ("download", staging, first),
        ("upload", first, staging),
        ("device", second, first),
        ("managed down", staging, managed),
        ("managed up", managed, staging),
        ("managed to device", second, managed),
    ];
    let mut tables = Case::all().to_vec();
    tables.truncate(if can_reduce { 4 } else { 3 });
    if !is_second {
        println!("{}: median µs alone/in turns with another process", found.name);
        println!("kernels loaded in {loading:.0?}; reductions on the GPU: {can_reduce}");
        // The second process may not use the GPU while this one is timed alone.
        turns.read_exact(&mut [0])?;
    } else {
        turns.write_all(&[0])?;
    }
    let rows = tables.iter().flat_map(|cases| routes.map(|route| (route, cases)));
    for ((name, to, from), cases) in rows {
        let mut line = format!("{name:18}");
        for &posted in cases {
            let mut case = || time(&mut copies, to, from, posted);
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
            line += &format!(" | {} {alone:.1}/{in_turns:.0}", posted.name());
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

/// Microseconds for a case.
fn time(copies: &mut Copies, to: Memory, from: Memory, case: Case) -> Result<f64> {
    let mut ended = Vec::with_capacity(64);
    let start = Instant::now();
    let count = case.post(copies, to, from);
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
