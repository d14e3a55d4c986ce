//! Runs many rankwire-core engines in one thread from a seed.
//!
//! Transports and GPUs are simulated, and do the worst that their contracts allow. Every report,
//! byte and route is checked against a plain model. Set `SIMULATOR_SEED` to run one seed again, or
//! `SIMULATOR_SCALE` to run that many times more of them.

mod buffers;
mod copier;
mod fabric;
mod job;
mod memory;
mod model;
mod node;
mod setup;
mod shapes;
mod transport;
mod verdicts;
mod window;
mod workload;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use buffers::{Kind, Wish};
pub use job::Job;
pub use setup::{EAGER, Setup};
pub use shapes::Shape;

/// Runs `test` with `count` seeds, and names the one that fails.
pub fn for_seeds(count: u64, mut test: impl FnMut(u64)) {
    let number = |name| {
        let text = std::env::var(name).ok()?;
        Some(text.parse::<u64>().unwrap_or_else(|_| panic!("{name} must be a number")))
    };
    let all = 0..count * number("SIMULATOR_SCALE").unwrap_or(1);
    for seed in number("SIMULATOR_SEED").map_or(all, |seed| seed..seed + 1) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| test(seed))) {
            eprintln!("run this again with SIMULATOR_SEED={seed}");
            resume_unwind(panic);
        }
    }
}
