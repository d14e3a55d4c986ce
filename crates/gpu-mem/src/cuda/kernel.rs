//! Loading and launching the multi-copy kernel of `kernels/copy.cu`.

use std::ffi::c_void;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{mem, ptr};

use rankwire_core::Fault;

use super::api::{Api, Status};
use super::context::Context;
use super::method::{MAX_RUNS, Run};

const PTX: &str = concat!(include_str!("../../kernels/copy.ptx"), "\0");
const THREADS: u32 = 256;
const TILE: usize = 16384;
const FEW_RUNS: usize = 8;

/// The kernel's parameter.
#[repr(C)]
struct Batch<const CAPACITY: usize> {
    flag: usize,
    flag_value: u32,
    count: u32,
    first_block: [u32; CAPACITY],
    runs: [Run; CAPACITY],
}

impl<const CAPACITY: usize> Batch<CAPACITY> {
    /// Also returns the number of blocks.
    fn new(runs: &[Run], flag: usize, flag_value: u32) -> (Self, u32) {
        let (first_block, count) = ([0; CAPACITY], runs.len() as u32);
        let mut batch =
            Self { flag, flag_value, count, first_block, runs: [Run::default(); CAPACITY] };
        batch.runs[..runs.len()].copy_from_slice(runs);
        let mut blocks = 0;
        for (first, run) in batch.first_block.iter_mut().zip(runs) {
            *first = blocks;
            blocks += run.len.div_ceil(TILE) as u32;
        }
        (batch, blocks)
    }
}

/// The kernel, loaded for use on one stream.
pub(super) struct Kernel {
    context: Arc<Context>,
    module: usize,
    few: usize,
    many: usize,
}

impl Kernel {
    /// Compiles and loads the kernel, which may wait for all the context's work.
    fn load(context: Arc<Context>) -> Result<Self, Fault> {
        const CONCURRENT_MANAGED_ACCESS: u32 = 89;
        if !context.supports(CONCURRENT_MANAGED_ACCESS, 1) {
            return Err(Fault::Gpu("a launch would take all managed memory from the CPU".into()));
        }
        let (api, _current) = (context.api, context.enter()?);
        let mut module = 0;
        // SAFETY: the context is current, the strings end in 0 and the outputs are ours.
        unsafe {
            api.module_load(&mut module, PTX.as_ptr().cast()).check("load the copy kernel")?;
            let mut kernel = Self { context, module, few: 0, many: 0 };
            // Under lazy loading it is these calls that put the code on the GPU.
            for (function, name) in
                [(&mut kernel.few, c"copy_few"), (&mut kernel.many, c"copy_many")]
            {
                api.module_function(function, module, name.as_ptr())
                    .check("find the copy kernel")?;
            }
            Ok(kernel)
        }
    }

    /// Queues up to [`MAX_RUNS`] copies, after which the GPU writes `value` at `flag`.
    ///
    /// # Safety
    /// The context is current, and kernels in it can reach the runs and the flag until that is
    /// set. `stream` is the same in every call.
    pub unsafe fn launch(&self, runs: &[Run], flag: usize, value: u32, stream: usize) -> Status {
        let api: &Api = self.context.api;
        let launch = |function, blocks, batch: *const c_void| {
            // SAFETY: the batch has the function's layout, and the driver copies it before returning.
            unsafe {
                api.launch(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, &batch, ptr::null())
            }
        };
        if runs.len() <= FEW_RUNS {
            let (batch, blocks) = Batch::<FEW_RUNS>::new(runs, flag, value);
            launch(self.few, blocks, (&raw const batch).cast())
        } else {
            let (batch, blocks) = Batch::<MAX_RUNS>::new(runs, flag, value);
            launch(self.many, blocks, (&raw const batch).cast())
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: the module is ours, and its lane has waited for its launches.
            let _ = unsafe { self.context.api.module_unload(self.module) };
        }
    }
}

/// Gets a lane its kernel without making it wait.
///
/// Loading code waits for running kernels, and one of those may be waiting for our copies. So a
/// thread loads it, started when the default stream is idle, and the driver copies meanwhile.
#[derive(Default)]
pub(super) enum Loader {
    #[default]
    NotStarted,
    Loading(JoinHandle<Result<Kernel, Fault>>),
    Loaded(Kernel),
    Failed,
}

impl Loader {
    /// The kernel, if it is ready.
    #[inline]
    pub fn kernel(&mut self) -> Option<&Kernel> {
        if matches!(self, Self::Loading(thread) if thread.is_finished()) {
            self.join();
        }
        if let Self::Loaded(kernel) = self { Some(kernel) } else { None }
    }

    /// Starts loading if now is a good time. The context is current.
    pub fn start_if_quiet(&mut self, context: &Arc<Context>) {
        // The user could destroy a context of their own under the thread.
        if matches!(self, Self::NotStarted) && context.is_primary && is_quiet(context.api) {
            let context = context.clone();
            let thread = thread::Builder::new().name("rankwire-kernel".into());
            *self = thread.spawn(|| Kernel::load(context)).map_or(Self::Failed, Self::Loading);
        }
    }

    /// Loads the kernel, waiting for as long as that takes.
    pub fn load_now(&mut self, context: &Arc<Context>) {
        match self {
            Self::NotStarted => *self = Self::from_outcome(Kernel::load(context.clone())),
            _ => self.join(),
        }
    }

    /// Waits for the loading thread, if there is one.
    pub fn join(&mut self) {
        *self = match mem::take(self) {
            Self::Loading(thread) => thread.join().map_or(Self::Failed, Self::from_outcome),
            other => other,
        };
    }

    fn from_outcome(outcome: Result<Kernel, Fault>) -> Self {
        let log = |fault: &Fault| tracing::info!("the driver will make all GPU copies: {fault}");
        outcome.inspect_err(log).map_or(Self::Failed, Self::Loaded)
    }
}

/// Whether the current context's default stream is idle.
fn is_quiet(api: &Api) -> bool {
    const DEFAULT_STREAM: usize = 0;
    let mut capture = 0;
    // SAFETY: the output is ours. The first call fails, harmlessly, where the second would spoil
    // the capture of a stream that the default one waits for.
    unsafe {
        api.stream_is_capturing(DEFAULT_STREAM, &mut capture).is_ok()
            && capture == 0
            && api.stream_query(DEFAULT_STREAM).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_have_the_sizes_that_the_ptx_declares() {
        assert!(PTX.contains(&format!("copy_few_param_0[{}]", size_of::<Batch<FEW_RUNS>>())));
        assert!(PTX.contains(&format!("copy_many_param_0[{}]", size_of::<Batch<MAX_RUNS>>())));
        assert!(PTX.contains(&format!(".maxntid {THREADS},")));
        assert!(include_str!("../../kernels/copy.cu").contains(&format!("TILE = {TILE};")));
    }

    #[test]
    fn each_run_gets_a_block_for_each_tile() {
        let runs = [1, TILE, TILE + 1, 7].map(|len| Run { len, ..Run::default() });
        let (batch, blocks) = Batch::<FEW_RUNS>::new(&runs, 0, 0);
        assert_eq!((&batch.first_block[..4], blocks), (&[0, 1, 2, 4][..], 5));
    }
}
