//! The time steps on a CUDA stream, which the host fills without waiting.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::{LaunchConfig, PushKernelArg};
use rankwire::Communicator;
use rankwire::pool::{Options, Pool};
use rankwire_examples::Cuda;

use crate::strip::{DOWNWARDS, Strip, UPWARDS};

/// How many steps are queued between looks for errors.
const CHECK_EVERY: u32 = 256;

pub fn run(
    world: &Communicator,
    Cuda { device, stream, module }: &Cuda,
    strip: &Strip,
    steps: u32,
) -> Result<(Vec<f32>, Duration)> {
    let (width, cells, start) = (strip.width, strip.rows * strip.width, strip.start());
    let pool = Pool::new(device, Options::new().initial_size(2 * size_of_val(&start[..])))?;
    let (mut now, mut next) = (pool.alloc(start.len(), stream)?, pool.alloc(start.len(), stream)?);
    now.write(0, &start)?;
    let (diffuse, shape) = (module.load_function("diffuse")?, [width as u32, cells as u32]);
    let (on_stream, mut exchanges) = (world.on(stream), VecDeque::new());
    let time = crate::timed(world, || {
        for step in 1..=steps {
            let (mut top_ghost, rest) = now.slice_mut(..)?.split_at(width)?;
            let (own, mut bottom_ghost) = rest.split_at(cells)?;
            let (first, last) = (own.slice(..width)?, own.slice(strip.last_row()..)?);
            exchanges.push_back(on_stream.group(|group| {
                group.recv(&mut top_ghost, strip.above, DOWNWARDS);
                group.recv(&mut bottom_ghost, strip.below, UPWARDS);
                group.send(&first, strip.above, UPWARDS);
                group.send(&last, strip.below, DOWNWARDS);
            })?);
            let (to, from) = (next.address(), now.address());
            let mut launch = stream.launch_builder(&diffuse);
            launch.arg(&to).arg(&from).arg(&shape[0]).arg(&shape[1]);
            // SAFETY: these are the kernel's parameters, and both buffers have that shape.
            unsafe { launch.launch(LaunchConfig::for_num_elems(shape[1])) }?;
            std::mem::swap(&mut now, &mut next);
            // Only exchanges that have ended are taken, so this never waits.
            while step % CHECK_EVERY == 0 && exchanges.front_mut().is_some_and(|it| it.test()) {
                exchanges.pop_front().map(|it| it.wait()).transpose()?;
            }
        }
        for exchange in exchanges {
            exchange.wait()?;
        }
        Ok(stream.synchronize()?)
    })?;
    Ok((now.to_vec()?, time))
}
