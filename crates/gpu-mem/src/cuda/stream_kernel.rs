//! Makes a stream call's small copies, and sets its flag, in one launch of our kernel.
//!
//! The driver would make them one after another, with a change of engine before and after.

use std::ptr::with_exposed_provenance;
use std::sync::Arc;

use super::api::Current;
use super::context::Context;
use super::kernels::{MANY_RUNS, Signal};
use crate::strided::Rect;

/// Beyond so many bytes the bus sets the time, and copy engines leave the multiprocessors free.
const MOST_BYTES: usize = 512 << 10;

/// Launches on one stream. It is kept until they have set their flags.
pub(super) struct StreamKernel {
    context: Arc<Context>,
    counter: u32,
}

impl StreamKernel {
    /// Whether a launch is better than the driver's copies.
    pub fn suits(copies: &[Rect]) -> bool {
        (2..=MANY_RUNS).contains(&copies.len())
            && copies.iter().all(|run| run.len() > 0)
            && copies.iter().map(Rect::len).sum::<usize>() <= MOST_BYTES
    }

    pub fn new(context: usize) -> Option<Self> {
        let context = Context::known(context)?;
        Some(Self { counter: context.kernels.take_counter()?, context })
    }

    /// Queues copies that it [suits](Self::suits), and then the writing of 1 at `flag`. `None`
    /// means that nothing was queued.
    ///
    /// # Safety
    /// The stream is of this context and the same in every call. The ranges and the flag, a device
    /// address, stay allocated until that is set.
    pub unsafe fn launch(
        &self,
        _current: &Current,
        stream: usize,
        copies: &[Rect],
        flag: usize,
    ) -> Option<()> {
        let kernel = self.context.kernels.copy.get()?;
        let is_reached = |run: &Rect| {
            let reaches = |start, pitch| self.reaches(start, (run.height - 1) * pitch + run.width);
            reaches(run.to, run.to_pitch) && reaches(run.from, run.from_pitch)
        };
        let mut runs = copies.iter().all(is_reached).then(|| copies.to_vec())?;
        let signal = Signal::new(flag, 1, self.counter);
        // SAFETY: the context is current and reaches the runs, which are short and fit one launch.
        unsafe {
            kernel.launch((self.context.api, stream), &mut runs, None, signal.at_end(), &mut 0)
        }
        .ok()
    }

    fn reaches(&self, address: usize, len: usize) -> bool {
        gpu_attr::query(with_exposed_provenance(address), len).is_ok_and(|memory| {
            if memory.is_device() {
                self.context.holds(&memory)
            } else {
                self.context.maps(address)
            }
        })
    }
}

impl Drop for StreamKernel {
    fn drop(&mut self) {
        self.context.kernels.return_counter(self.counter);
    }
}
