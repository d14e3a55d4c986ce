//! Makes the collectives that have no request form awaitable, by running them on a thread.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;

use super::background::Queue;
use super::{Held, Operation};
use crate::{Communicator, Result};

impl Communicator {
    /// Runs blocking collectives on a thread of their own, so that a task can await them. It suits
    /// the calls that make a communicator, a grid, a graph, a window or a file.
    ///
    /// It is a [collective](crate::collective) itself, and does not block. `calls` is given a
    /// [duplicate](Self::duplicate) of this communicator, so its collectives cannot be confused with
    /// those that the task starts meanwhile. If it panics, the wait for the result does.
    ///
    /// ```
    /// # async fn halve(world: &rankwire::Communicator) -> rankwire::Result<()> {
    /// let half = world.offload(|world| world.split(world.rank() % 2, 0)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// To await a call that only some ranks make, offload it from [`alone`](Self::alone).
    ///
    /// The thread keeps the rank in the job. If you drop the operation, end the program with
    /// [`finalize`](Self::finalize), which waits for it.
    pub fn offload<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Operation<T> {
        let (duplicating, (give, take)) = (self.iduplicate(), mpsc::channel());
        let work = move || {
            _ = give.send(catch_unwind(AssertUnwindSafe(|| calls(&duplicating.wait()?))));
            Ok(0)
        };
        // If the work dropped the rank's last communicator, finalizing would wait for that work.
        let held = Held::new((self.clone(), take), false);
        Operation::new(Queue::default().start(&self.context, held, work), |request| {
            let ((_, take), _) = request.wait()?;
            take.recv().expect("the work has ended").unwrap_or_else(|panic| resume_unwind(panic))
        })
    }
}
