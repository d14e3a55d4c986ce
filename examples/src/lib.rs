//! What the example programs share: start-up, the choice of a GPU, kernels and output files.

mod cuda;
mod output;

use anyhow::{Result, bail};
use rankwire::{Backend, Communicator, Device};

pub use crate::cuda::Cuda;
pub use crate::output::Output;

/// Runs one rank of a program. An error is printed, and ends the whole job.
pub fn run(program: &str, rank: impl FnOnce(&Communicator) -> Result<()>) {
    let report = |error: anyhow::Error| eprintln!("{program}: {error:#}");
    let outcome = rankwire::init().and_then(|world| {
        if let Err(error) = rank(&world) {
            report(error);
            world.abort(1);
        }
        world.finalize()
    });
    if let Err(error) = outcome {
        report(error.into());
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
