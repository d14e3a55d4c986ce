//! Rows that the peers do not run: what a plain copy reaches, and what matching costs.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaContext, CudaStream};
use rankwire::{Backend, Communicator, Device};

use super::workload::seconds_per_step;
use super::{Memory, Result};

pub fn cuda_stream(device: &Device) -> Result<Arc<CudaStream>> {
    if device.backend() != Backend::Cuda {
        return Err("this needs a CUDA GPU; choose other tests, or another --memory".into());
    }
    Ok(CudaContext::new(device.ordinal())?.default_stream())
}

/// Copies a second that rank 0 makes alone, waiting for each.
pub fn copies(world: &Communicator, memory: Memory, bytes: usize) -> Result<f64> {
    let seconds = if world.rank() > 0 {
        seconds_per_step(world, bytes, || Ok(()))?
    } else if matches!(memory, Memory::Host | Memory::Shared) {
        let (from, mut to) = (vec![1_u8; bytes], vec![0_u8; bytes]);
        seconds_per_step(world, bytes, || {
            std::hint::black_box(&mut to).copy_from_slice(&from);
            Ok(())
        })?
    } else {
        let stream = cuda_stream(&super::gpu_of(world)?)?;
        let (from, mut to) = (stream.alloc_zeros::<u8>(bytes)?, stream.alloc_zeros(bytes)?);
        seconds_per_step(world, bytes, || {
            stream.memcpy_dtod(&from, &mut to)?;
            Ok(stream.synchronize()?)
        })?
    };
    Ok(1.0 / seconds)
}

/// Seconds for each message that goes to the newest of `pending` receives, with distinct tags.
pub fn matching(world: &Communicator, pending: usize) -> Result<f64> {
    const ROUNDS: usize = 9;
    let mut slots = vec![0_u64; pending];
    let mut round = || -> Result<f64> {
        if world.rank() == 1 {
            let slots = slots.iter_mut().zip(0_u32..);
            world.scope(|scope| {
                let mut requests: Vec<_> = slots.map(|(it, tag)| scope.irecv(it, 0, tag)).collect();
                world.barrier()?;
                // The oldest is the last to be sent.
                requests.swap_remove(0).wait()?;
                world.send(&[0_u8; 0], 0, 0)
            })??;
            return Ok(0.0);
        }
        world.barrier()?;
        let start = Instant::now();
        if world.rank() == 0 {
            (0..pending as u32).rev().try_for_each(|tag| world.send(&1_u64, 1, tag).map(drop))?;
            world.recv(&mut [0_u8; 0], 1, 0)?;
        }
        Ok(start.elapsed().as_secs_f64() / pending as f64)
    };
    let mut rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}
