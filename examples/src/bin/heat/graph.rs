//! The time steps as a CUDA graph, which is recorded once and launched again and again.

use std::time::Duration;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use rankwire::layout::Layout;
use rankwire::stream::Connected;
use rankwire::{Communicator, GpuBuffer};
use rankwire_examples::Cuda;

use crate::strip::{DOWNWARDS, Strip, UPWARDS};

/// It is even, so that each launch starts from the same one of the two buffers.
const STEPS_IN_GRAPH: u32 = 20;

/// A copy of the strip, whose edges and ghosts are connected to the neighbours'.
fn connect(world: &Communicator, cuda: &Cuda, strip: &Strip) -> Result<Connected<GpuBuffer<f32>>> {
    let row =
        |at| Layout::of::<f32>().repeat(strip.width)?.shifted((4 * at * strip.width) as isize);
    let start = strip.start();
    let mut cells = cuda.device.alloc(start.len())?;
    cells.write(0, &start)?;
    let mut halo = world.persistent(cells);
    halo.add_recv(&row(0)?, strip.above, DOWNWARDS)?;
    halo.add_recv(&row(strip.rows + 1)?, strip.below, UPWARDS)?;
    halo.add_send(&row(1)?, strip.above, UPWARDS)?;
    halo.add_send(&row(strip.rows)?, strip.below, DOWNWARDS)?;
    Ok(world.on(&cuda.stream).connect(halo)?)
}

pub fn run(
    world: &Communicator,
    cuda: &Cuda,
    strip: &Strip,
    steps: u32,
) -> Result<(Vec<f32>, Duration)> {
    let (stream, diffuse) = (&cuda.stream, cuda.module.load_function("diffuse")?);
    let mut halos = [connect(world, cuda, strip)?, connect(world, cuda, strip)?];
    let addresses = halos.each_ref().map(|halo| halo.buffer().address());
    let shape = [strip.width as u32, (strip.rows * strip.width) as u32];
    let compute = |now: usize| {
        let mut launch = stream.launch_builder(&diffuse);
        launch.arg(&addresses[1 - now]).arg(&addresses[now]).arg(&shape[0]).arg(&shape[1]);
        // SAFETY: these are the kernel's parameters, and both buffers have that shape.
        unsafe { launch.launch(LaunchConfig::for_num_elems(shape[1])) }.map(drop)
    };

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    for now in (0..STEPS_IN_GRAPH as usize).map(|step| step % 2) {
        // SAFETY: the graph is launched only on this stream, and before the halos are freed.
        unsafe { halos[now].capture() }?;
        compute(now)?;
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.context("the graph is empty")?;
    // Between threads, a first launch that has to upload its graph can deadlock.
    graph.upload()?;
    stream.synchronize()?;

    let time = crate::timed(world, || {
        (0..steps / STEPS_IN_GRAPH).try_for_each(|_| graph.launch())?;
        for now in (0..(steps % STEPS_IN_GRAPH) as usize).map(|step| step % 2) {
            halos[now].step()?;
            compute(now)?;
        }
        Ok(rankwire::Stream::from(stream).synchronize()?)
    })?;
    let [even, odd] = halos.map(Connected::free);
    Ok(([even?, odd?][steps as usize % 2].to_vec()?, time))
}
