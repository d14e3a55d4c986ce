//! A CUDA stream with a program's kernels.

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::{CudaContext, CudaModule, CudaStream};
use rankwire::{Backend, Communicator, Device};

use crate::Memory;

/// A rank's GPU. All of the program's work goes on its one stream.
pub struct Cuda {
    /// The GPU as rankwire knows it.
    pub device: Device,
    /// The stream.
    pub stream: Arc<CudaStream>,
    /// The kernels.
    pub module: Arc<CudaModule>,
}

impl Cuda {
    /// Loads `ptx` on this rank's GPU, if it is to use one.
    pub fn open(world: &Communicator, memory: Memory, ptx: &str) -> Result<Option<Self>> {
        // cudarc panics where there is no driver, so rankwire is asked first.
        let Some(device) = memory.device(world, &[Backend::Cuda])? else { return Ok(None) };
        let context = CudaContext::new(device.ordinal()).context("cannot start CUDA")?;
        // SAFETY: one stream orders every use of every slice, so no events are needed.
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(ptx.into()).context("cannot load the kernels")?;
        Ok(Some(Self { device, stream: context.new_stream()?, module }))
    }
}
