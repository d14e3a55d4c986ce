//! A tiled Cholesky factorisation across ranks, on coherent tiles.

mod cpu;
mod gpu;
mod matrix;
mod schedule;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use rankwire::Communicator;
use rankwire_examples::Memory;

use crate::gpu::Gpu;
use crate::matrix::Tiling;
use crate::schedule::{Factorisation, Split};

const MOST_TILES_ACROSS: usize = 128;
const WORST_RESIDUAL: f64 = 1e-5;
const TOTALS: u32 = 1;

/// Factors a covariance matrix as L·Lᵀ in single precision, and checks the result.
///
/// Start it with `rankwire run -n 4 cholesky`. Updates run on the GPU, if there is one.
#[derive(Parser)]
#[command(name = "cholesky")]
struct Options {
    /// Rows of the matrix
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u16).range(1..=16384))]
    size: u16,
    /// Rows of a tile; the last tile may have fewer
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..=2048))]
    tile: u16,
    /// When a diagonal tile is split recursively on the CPU
    #[arg(long, value_enum, ignore_case = true, default_value_t = Split::Sometimes)]
    split: Split,
    /// Where the updates run
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Auto)]
    memory: Memory,
}

fn main() {
    let options = Options::parse();
    rankwire_examples::run("cholesky", |world| factor_and_check(world, &options));
}

fn factor_and_check(world: &Communicator, options: &Options) -> Result<()> {
    let tiling = Tiling { size: options.size.into(), tile: options.tile.into() };
    let smallest = tiling.size.div_ceil(MOST_TILES_ACROSS);
    ensure!(
        tiling.tile >= smallest,
        "a row holds at most {MOST_TILES_ACROSS} tiles; pass --tile {smallest} or more"
    );
    let gpu = Gpu::open(world, options.memory)?;
    let mut factorisation = Factorisation::new(world, tiling, gpu.as_ref())?;
    world.barrier()?;
    let start = Instant::now();
    factorisation.run(options.split)?;
    world.barrier()?;
    let time = start.elapsed();

    let Factorisation { splits, factor, .. } = &factorisation;
    let squares = matrix::squares(tiling, factor, factorisation.own_rows())?;
    let counts = [splits.taken, splits.declined].map(|it| [it.tiles, it.transfers, it.bytes]);
    let mine: Vec<f64> =
        squares.into_iter().chain(counts.concat().iter().map(|&n| n as f64)).collect();
    let Some(totals) = sum_on_first(world, mine)? else { return Ok(()) };

    let (place, residual) =
        (if gpu.is_some() { "device" } else { "host" }, (totals[0] / totals[1]).sqrt());
    println!("{tiling} in {place} memory, {} ranks", world.size());
    println!("time: {:.3} s", time.as_secs_f64());
    for (verdict, counts) in [("taken", &totals[2..5]), ("declined", &totals[5..])] {
        println!("splits {verdict}: {} (weighed at {} bytes)", counts[0], counts[2]);
        println!("transfers for splits {verdict}: {}", counts[1]);
    }
    println!("residual: {residual:.2e}");
    ensure!(residual < WORST_RESIDUAL, "the residual should be under {WORST_RESIDUAL:e}");
    Ok(())
}

fn sum_on_first(world: &Communicator, mut numbers: Vec<f64>) -> Result<Option<Vec<f64>>> {
    if world.rank() > 0 {
        world.send(&numbers, 0, TOTALS)?;
        return Ok(None);
    }
    for rank in 1..world.size() {
        let (theirs, _) = world.recv_vec::<f64>(rank, TOTALS)?;
        numbers.iter_mut().zip(theirs).for_each(|(sum, term)| *sum += term);
    }
    Ok(Some(numbers))
}
