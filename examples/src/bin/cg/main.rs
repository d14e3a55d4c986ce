//! Conjugate gradients on a Matrix Market file, with the rows shared among the ranks.

mod gpu;
mod host;
mod market;
mod rows;
mod solver;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rankwire::Communicator;
use rankwire_examples::{Cuda, Memory, Output};

use crate::gpu::Gpu;
use crate::host::Host;
use crate::rows::Rows;
use crate::solver::{Solution, solve};

/// Solves A·x = b for a symmetric positive definite A, where b is all ones.
///
/// Start it with `rankwire run -n 4 cg MATRIX`.
#[derive(Parser)]
#[command(name = "cg")]
struct Options {
    /// A Matrix Market file in coordinate format
    matrix: PathBuf,
    /// The relative residual at which to stop
    #[arg(long, default_value = "1e-8")]
    tolerance: f64,
    /// The iterations after which to give up
    #[arg(long, default_value_t = 100_000)]
    max_iterations: u32,
    /// Where the matrix and the vectors are kept
    #[arg(long, value_enum, ignore_case = true, default_value_t = Memory::Auto)]
    memory: Memory,
    /// A Matrix Market file to write x to
    #[arg(long, short)]
    output: Option<PathBuf>,
}

fn main() {
    let options = Options::parse();
    rankwire_examples::run("cg", |world| read_and_solve(world, &options));
}

fn read_and_solve(world: &Communicator, options: &Options) -> Result<()> {
    let Options { matrix: path, tolerance, max_iterations, .. } = options;
    ensure!(*tolerance > 0.0 && *tolerance < 1.0, "--tolerance must lie between 0 and 1");
    let (mut whole, mut output) = (None, None);
    let cannot_write = |path| format!("cannot write {path:?}");
    if world.rank() == 0 {
        if let Some(path) = &options.output {
            output = Some((Output::create(path).with_context(|| cannot_write(path))?, path));
        }
        whole = Some(market::read(path).with_context(|| format!("cannot use {path:?}"))?);
    }
    let rows = Rows::scatter(world, whole.as_ref())?;
    let cuda = Cuda::open(world, options.memory, include_str!("../../../kernels/cg.ptx"))?;
    let (place, Solution { x, iterations, residual }) = match cuda {
        Some(cuda) => {
            ("device", solve(world, &Gpu::new(cuda)?, &rows, *tolerance, *max_iterations)?)
        }
        None => ("host", solve(world, &Host, &rows, *tolerance, *max_iterations)?),
    };
    let Some(whole) = whole else { return Ok(()) };

    eprintln!(
        "{} rows and {} entries in {place} memory, {} ranks",
        x.len(),
        whole.nnz(),
        world.size()
    );
    eprintln!("iterations: {iterations}\nresidual: {residual:.2e}");
    ensure!(
        residual <= *tolerance,
        "the residual is above {tolerance:e}; raise --max-iterations or --tolerance"
    );
    if let Some((output, path)) = output {
        let written = output.file().write_all(market::column(&x).as_bytes());
        written.and_then(|()| output.commit()).with_context(|| cannot_write(path))?;
    }
    Ok(())
}
