//! Heat spreads over a plate whose rows are shared among the ranks.

mod gpu;
mod graph;
mod host;
mod picture;
mod streamed;
mod strip;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use rankwire::Communicator;
use rankwire_examples::{Cuda, Memory, Output};

use crate::strip::Strip;

const RESULT: u32 = 2;

/// Spreads heat over a plate whose opposite edges are joined, and draws it.
///
/// Start it with `rankwire run -n 4 heat`. The result is the same, bit for bit, on any number of
/// ranks and in any memory.
#[derive(Parser)]
#[command(name = "heat")]
struct Options {
    /// Columns of the plate
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u16).range(1..=16384))]
    width: u16,
    /// Rows of the plate; at least one for each rank
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u16).range(1..=16384))]
    height: u16,
    /// Time steps
    #[arg(long, default_value_t = 1000)]
    steps: u32,
    /// Where the plate is kept
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Auto)]
    memory: Memory,
    /// Queue the exchanges on the GPU's stream, so that the host never waits in the loop
    #[arg(long)]
    stream: bool,
    /// Record the steps and their exchanges as a CUDA graph, and replay that
    #[arg(long, conflicts_with = "stream")]
    graph: bool,
    /// Run so many ranks as threads of this process, whose kernels share a GPU without taking turns
    #[arg(long, value_parser = value_parser!(u8).range(1..=64))]
    threads: Option<u8>,
    /// The PNG to write
    #[arg(long, short, default_value = "heat.png")]
    output: PathBuf,
}

fn main() {
    let options = Options::parse();
    let rank = |world: &Communicator| simulate(world, &options);
    match options.threads {
        Some(threads) => rankwire_examples::run_on_threads("heat", threads.into(), rank),
        None => rankwire_examples::run("heat", rank),
    }
}

fn simulate(world: &Communicator, options: &Options) -> Result<()> {
    let Options { steps, output: path, .. } = options;
    let (width, height, ranks) = (options.width.into(), options.height.into(), world.size());
    ensure!(ranks <= height, "{ranks} ranks cannot share {height} rows; raise --height");
    let cannot_write = || format!("cannot write {path:?}");
    let output = (world.rank() == 0).then(|| Output::create(path));
    let output = output.transpose().with_context(cannot_write)?;

    let strip = Strip::new(width, height, world.rank(), ranks);
    let cuda = Cuda::open(world, options.memory, include_str!("../../../kernels/heat.ptx"))?;
    let (place, (cells, time)) = match &cuda {
        Some(cuda) if options.stream => ("pool", streamed::run(world, cuda, &strip, *steps)?),
        Some(cuda) if options.graph => ("device", graph::run(world, cuda, &strip, *steps)?),
        None if options.stream => bail!("--stream needs device memory on a CUDA GPU; leave it out"),
        None if options.graph => bail!("--graph needs device memory on a CUDA GPU; leave it out"),
        Some(cuda) => ("device", gpu::blocking(world, cuda, &strip, *steps)?),
        None => ("host", host::blocking(world, &strip, *steps)?),
    };

    let own = &cells[strip.own_cells()];
    let Some(output) = output else { return Ok(world.send(own, 0, RESULT).map(drop)?) };
    let mut plate = own.to_vec();
    for rank in 1..ranks {
        plate.extend(world.recv_vec::<f32>(rank, RESULT)?.0);
    }
    picture::write(output, &plate, options.width, options.height).with_context(cannot_write)?;
    let per_step = time.as_secs_f64() * 1e6 / f64::from((*steps).max(1));
    eprintln!("{width} x {height} cells in {place} memory, {ranks} ranks, {steps} steps");
    eprintln!("time per step: {per_step:.1} us");
    eprintln!("checksum: {:08x}", crc32fast::hash(bytemuck::cast_slice(&plate)));
    Ok(())
}

/// The time of `work` on the slowest rank.
fn timed(world: &Communicator, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    world.barrier()?;
    let start = Instant::now();
    work()?;
    world.barrier()?;
    Ok(start.elapsed())
}
