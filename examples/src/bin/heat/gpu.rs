//! The time steps on a CUDA GPU.

use std::time::Duration;

use anyhow::Result;
use cudarc::driver::{LaunchConfig, PushKernelArg};
use rankwire::Communicator;
use rankwire_examples::Cuda;

use crate::strip::Strip;

/// Sends `cudarc`'s own slices. Each exchange waits for the kernel before it, and blocks the host.
pub fn blocking(
    world: &Communicator,
    Cuda { stream, module, .. }: &Cuda,
    strip: &Strip,
    steps: u32,
) -> Result<(Vec<f32>, Duration)> {
    let (width, cells, diffuse) =
        (strip.width, strip.rows * strip.width, module.load_function("diffuse")?);
    let (mut now, mut next) =
        (stream.clone_htod(&strip.start())?, stream.clone_htod(&strip.start())?);
    let shape = [width as u32, cells as u32];
    let time = crate::timed(world, || {
        for _ in 0..steps {
            let (mut top_ghost, mut rest) = now.split_at_mut(width);
            let (own, mut bottom_ghost) = rest.split_at_mut(cells);
            let edges = [&own.slice(..width), &own.slice(strip.last_row()..)];
            strip.exchange(world, edges, [&mut top_ghost, &mut bottom_ghost])?;
            let mut launch = stream.launch_builder(&diffuse);
            launch.arg(&mut next).arg(&now).arg(&shape[0]).arg(&shape[1]);
            // SAFETY: these are the kernel's parameters, and both slices have that shape.
            unsafe { launch.launch(LaunchConfig::for_num_elems(shape[1])) }?;
            std::mem::swap(&mut now, &mut next);
        }
        Ok(stream.synchronize()?)
    })?;
    let cells = stream.clone_dtoh(&now)?;
    stream.synchronize()?;
    Ok((cells, time))
}
