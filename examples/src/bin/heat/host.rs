//! The time steps in host memory.

use std::time::Duration;

use anyhow::Result;
use rankwire::Communicator;

use crate::strip::Strip;

pub fn blocking(world: &Communicator, strip: &Strip, steps: u32) -> Result<(Vec<f32>, Duration)> {
    let (width, mut now, mut next) = (strip.width, strip.start(), strip.start());
    let time = crate::timed(world, || {
        for _ in 0..steps {
            let (top_ghost, rest) = now.split_at_mut(width);
            let (own, bottom_ghost) = rest.split_at_mut(strip.rows * width);
            let edges = [&own[..width], &own[strip.last_row()..]];
            strip.exchange(world, edges, [top_ghost, bottom_ghost])?;
            diffuse(&mut next[strip.own_cells()], &now, width);
            std::mem::swap(&mut now, &mut next);
        }
        Ok(())
    })?;
    Ok((now, time))
}

/// Rounds exactly as the kernel does.
fn diffuse(next: &mut [f32], now: &[f32], width: usize) {
    for (next, rows) in next.chunks_mut(width).zip(now.windows(3 * width).step_by(width)) {
        let (above, row, below) = (&rows[..width], &rows[width..2 * width], &rows[2 * width..]);
        for (x, next) in next.iter_mut().enumerate() {
            let left = row[if x == 0 { width - 1 } else { x - 1 }];
            let right = row[if x + 1 == width { 0 } else { x + 1 }];
            *next = 0.2 * (row[x] + ((left + right) + (above[x] + below[x])));
        }
    }
}
