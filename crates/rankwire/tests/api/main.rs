//! The calls that size their own output, and their use from tasks, on ranks that are threads.

mod awaiting;
mod datatypes;
mod programs;
mod window_tasks;

use rankwire::{Communicator, Result};

fn on(size: usize, body: impl Fn(Communicator) -> Result<()> + Sync) {
    rankwire::local(size, body).unwrap().into_iter().for_each(Result::unwrap);
}

/// Each rank has a runtime of one thread, so a call that blocked would stop all its tasks.
fn in_tasks(size: usize, body: impl AsyncFn(Communicator) -> Result<()> + Sync) {
    on(size, |world| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(body(world))
    });
}
