//! Decides which cases run side by side.

use std::sync::RwLock;

use tokio::runtime;
use tokio::sync::Semaphore;

use crate::Case;

/// Lets any number of sleeping cases run beside a few busy ones, or else one case alone.
pub(crate) struct Turns {
    machine: RwLock<()>,
    busy: Semaphore,
}

impl Turns {
    pub(crate) fn new(most_busy: usize) -> Self {
        Self { machine: RwLock::new(()), busy: Semaphore::new(most_busy) }
    }

    /// Calls `launch` once it is the case's turn.
    pub(crate) fn take<T>(&self, case: &Case, launch: impl FnOnce(&Case) -> T) -> T {
        let runtime = runtime::Builder::new_current_thread().build().unwrap();
        let _cores = (!case.is_asleep).then(|| runtime.block_on(self.busy.acquire()).unwrap());
        let _turn = if case.is_alone { Ok(self.machine.write()) } else { Err(self.machine.read()) };
        launch(case)
    }
}
