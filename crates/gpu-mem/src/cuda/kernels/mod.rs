//! Our kernels, and what all their launches share.

mod copy;
mod module;
mod reduce;
mod tables;

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use slab::Slab;

pub(super) use self::copy::{CopyKernel, MANY_RUNS};
use self::module::Module;
pub(super) use self::reduce::ReduceKernel;
pub(super) use self::tables::{TABLE_LEN, Tables};
use super::api::{Api, Status};

const THREADS: u32 = 256;
const COUNTERS: usize = 1024;

/// One context's kernels. They are never unloaded, since that too waits for the user's work.
#[derive(Default)]
pub(super) struct Kernels {
    pub copy: Module<CopyKernel>,
    pub reduce: Module<ReduceKernel>,
    counters: Mutex<Slab<()>>,
}

impl Kernels {
    /// Reserves a counter for one stream's [`Signal`]s, if one is left.
    pub fn take_counter(&self) -> Option<u32> {
        let mut counters = self.counters();
        (counters.len() < COUNTERS).then(|| counters.insert(()) as u32)
    }

    /// Frees a counter whose stream is idle.
    pub fn return_counter(&self, counter: u32) {
        self.counters().remove(counter as usize);
    }

    fn counters(&self) -> MutexGuard<'_, Slab<()>> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Has a kernel write `value` at `flag` as it ends, as in `kernels/signal.cuh`. The default
/// writes nothing.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Signal {
    pub flag: usize,
    pub value: u32,
    pub counter: u16,
    /// 1 if the CPU may stop the launch before it starts.
    pub is_cancellable: u16,
}

impl Signal {
    pub fn new(flag: usize, value: u32, counter: u32) -> Self {
        Self { flag, value, counter: counter as u16, is_cancellable: 0 }
    }

    /// Gives this signal to the last of several launches, and none to the others.
    pub fn at_end(self) -> impl FnMut(bool) -> Self {
        move |is_last| if is_last { self } else { Self::default() }
    }
}

/// # Safety
/// The function's context is current, `parameter` has the layout of its only one, and all that
/// this points to stays within the kernel's reach until it has ended.
unsafe fn launch<P>(
    api: &Api,
    function: usize,
    blocks: u32,
    parameter: &P,
    stream: usize,
) -> Status {
    let parameter = ptr::from_ref(parameter).cast();
    // SAFETY: as the caller promises. The driver copies the parameter before returning.
    unsafe { api.launch(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, &parameter, ptr::null()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constants_are_those_of_the_source() {
        let source = include_str!("../../../kernels/signal.cuh");
        assert!(source.contains(&format!("THREADS = {THREADS};")));
        assert!(source.contains(&format!("COUNTERS = {COUNTERS};")));
    }

    #[test]
    fn counters_run_out_and_come_back() {
        let kernels = Kernels::default();
        assert!((0..COUNTERS as u32).all(|counter| kernels.take_counter() == Some(counter)));
        assert_eq!(kernels.take_counter(), None);
        kernels.return_counter(7);
        assert_eq!(kernels.take_counter(), Some(7));
    }
}
