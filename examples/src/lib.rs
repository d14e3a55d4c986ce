//! What the example programs share: start-up, the choice of a GPU, kernels and output files.

mod cuda;
mod output;

use anyhow::{Result, bail};
use rankwire::{Backend, Communicator, Device};

pub use crate::cuda::Cuda;
pub use crate::output::Output;

/// Runs one rank of a program. An error is printed, and ends the whole job.
pub fn run(program: &str, rank: impl FnOnce(&Communicator) -> Result<()>) {
    exit_on_error(program, rankwire::init().and_then(|world| run_rank(program, world, rank)));
}

/// As [`run`], with the ranks as threads of this process.
pub fn run_on_threads(
    program: &str,
    ranks: usize,
    rank: impl Fn(&Communicator) -> Result<()> + Sync,
) {
    let outcomes = rankwire::local(ranks, |world| run_rank(program, world, &rank));
    exit_on_error(program, outcomes.and_then(|all| all.into_iter().collect()));
}

fn run_rank(
    program: &str,
    world: Communicator,
    rank: impl FnOnce(&Communicator) -> Result<()>,
) -> rankwire::Result<()> {
    if let Err(error) = rank(&world) {
        eprintln!("{program}: {error:#}");
        world.abort(1);
    }
    world.finalize()
}

fn exit_on_error(program: &str, outcome: rankwire::Result<()>) {
    if let Err(error) = outcome {
        eprintln!("{program}: {:#}", anyhow::Error::from(error));
        std::process::exit(1);
    }
}

/// Where a program keeps its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Memory {
    /// On a GPU if there is one
    Auto,
    /// In host memory
    Host,
    /// On a GPU, or fail
    Device,
}

impl Memory {
    /// This rank's GPU, of the first backend that has one. A node's ranks take its GPUs in turn.
    pub fn device(self, world: &Communicator, backends: &[Backend]) -> Result<Option<Device>> {
        if self == Self::Host {
            return Ok(None);
        }
        for &backend in backends {
            if let Some(device) = Device::for_rank(world, backend)? {
                return Ok(Some(device));
            }
        }
        if self == Self::Device {
            bail!("found no GPU of {backends:?}; install its driver, or pass `--memory host`");
        }
        Ok(None)
    }
}
