//! `rankwire bench`: the yardstick's workload, through the Rust API.

mod arena;
mod limits;
mod table;
mod workload;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Args, ValueEnum};
use rankwire::{Backend, Communicator, Device, SharedBuffer};

use self::arena::{ARENA, Arena, Heap};
use self::table::Table;
use self::workload::Workload;
use crate::launch;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Args)]
pub struct Flags {
    /// Where the buffers lie
    #[arg(long, value_enum, default_value_t = Memory::Host, ignore_case = true)]
    memory: Memory,
    /// What to measure, with commas between
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "latency,bandwidth,rate,strided,allreduce")]
    tests: Vec<Test>,
    /// Print test,memory,bytes,value,unit in place of a table
    #[arg(long)]
    csv: bool,
    /// Leave gaps between the buffers of a window, so that their copies cannot be merged
    #[arg(long)]
    scatter: bool,
    /// Run the two ranks as threads of one process
    #[arg(long)]
    threads: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Memory {
    /// The heap
    Host,
    /// GPU memory
    Device,
    /// Memory that the driver moves between host and GPU
    Managed,
    /// Host memory that the node's ranks map
    Shared,
    /// CUDA's default pool, as cudarc allocates
    CudaSlice,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Test {
    /// Half a ping-pong
    Latency,
    /// Windows of up to 64 messages
    Bandwidth,
    /// Windows of 64 messages of 8 bytes
    Rate,
    /// Half a ping-pong of 64-byte blocks, 128 bytes apart
    Strided,
    /// A sum of floats over all ranks
    Allreduce,
    /// A plain copy within one rank, as a limit
    Copy,
    /// The cost of a message, by the number of pending receives
    Match,
}

fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// `words` are the program's own, for the ranks that it may start.
pub fn main(flags: &Flags, words: &[OsString]) -> ExitCode {
    let outcome = if flags.threads {
        in_threads(flags)
    } else if ["PMI_FD", "PMIX_RANK"].iter().any(|name| std::env::var_os(name).is_some()) {
        rankwire::init().map_err(Into::into).and_then(|world| on_rank(&world, flags))
    } else {
        match std::env::current_exe() {
            Ok(program) => {
                let start = ["-n".into(), "2".into(), "--".into(), program.into()];
                return launch::main("rankwire bench", &[&start, &words[1..]].concat());
            }
            Err(error) => Err(format!("cannot find this program: {error}").into()),
        }
    };
    outcome.map_or_else(|error| crate::fail(&error), |()| ExitCode::SUCCESS)
}

fn in_threads(flags: &Flags) -> Result<()> {
    rankwire::local(2, |world| on_rank(&world, flags))?.into_iter().collect()
}

fn on_rank(world: &Communicator, flags: &Flags) -> Result<()> {
    if world.size() < 2 {
        return Err("the benchmark needs two ranks; start it with -n 2, or on its own".into());
    }
    let len = ARENA / size_of::<f32>();
    match flags.memory {
        Memory::Host => measure(world, flags, || Ok(Heap::new(len))),
        Memory::Shared => measure(world, flags, || Ok(SharedBuffer::new(len)?)),
        Memory::Device => {
            let device = gpu_of(world)?;
            measure(world, flags, || Ok(device.alloc(len)?))
        }
        Memory::Managed => {
            let device = gpu_of(world)?;
            let kind = device.backend().description().managed_memory;
            measure(world, flags, || Ok(device.alloc_kind(kind, len)?))
        }
        Memory::CudaSlice => {
            let stream = limits::cuda_stream(&gpu_of(world)?)?;
            measure(world, flags, || Ok(stream.alloc_zeros(len)?))
        }
    }
}

fn gpu_of(world: &Communicator) -> Result<Device> {
    for &backend in Backend::ALL {
        if let Some(device) = Device::for_rank(world, backend)? {
            return Ok(device);
        }
    }
    Err("found no GPU; `rankwire info` shows the drivers, and `--memory host` needs none".into())
}

fn measure<A: Arena>(
    world: &Communicator,
    flags: &Flags,
    allocate: impl Fn() -> Result<A>,
) -> Result<()> {
    let mut workload = Workload::new(world, allocate()?, allocate()?, flags.scatter);
    let rows = workload::rows(&flags.tests);
    let mut table = Table::new(flags, rows.len(), world.rank() == 0);
    for (test, bytes) in rows {
        table.begin(test, bytes)?;
        let (value, unit) = match test {
            Test::Latency => (workload.latency(bytes)? * 1e6, "us"),
            Test::Bandwidth => (workload.rate(bytes)? * bytes as f64 / 1e9, "GB/s"),
            Test::Rate => (workload.rate(bytes)? / 1e6, "Mmsg/s"),
            Test::Strided => (workload.strided(bytes)? * 1e6, "us"),
            Test::Allreduce => (workload.allreduce(bytes)? * 1e6, "us"),
            Test::Copy => {
                (limits::copies(world, flags.memory, bytes)? * bytes as f64 / 1e9, "GB/s")
            }
            Test::Match => (limits::matching(world, bytes)? * 1e6, "us"),
        };
        table.row(test, bytes, value, unit)?;
    }
    Ok(())
}
