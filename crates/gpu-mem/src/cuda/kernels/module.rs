//! Loading a module without ever waiting for a kernel that waits for us.
//!
//! Loading code waits for all the context's work, and holds up other threads' driver calls
//! meanwhile. So unless the caller can afford to wait, it is done only in an idle context.

use std::ffi::CStr;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, slice};

use rankwire_core::Fault;

use crate::cuda::api::{Api, Current, EVENT_WITHOUT_TIMING, Status};
use crate::cuda::context::Context;

/// Lets our own copies, and another process's turn at the GPU, come to an end.
const PATIENCE: Duration = Duration::from_millis(3);
/// A busy context is left alone for twice as long each time.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The functions of one PTX file.
pub(in crate::cuda) trait Program: Sized {
    /// Ends in a 0.
    const PTX: &str;

    fn new(function: impl Fn(&CStr) -> Result<usize, Fault>) -> Result<Self, Fault>;
}

pub(in crate::cuda) struct Module<P> {
    /// Holds `None` if loading failed.
    loaded: OnceLock<Option<P>>,
    attempts: Mutex<Attempts>,
}

#[derive(Default)]
struct Attempts {
    image: Option<Vec<u8>>,
    /// When the context was last found busy, and for how long to leave it.
    pause: Option<(Instant, Duration)>,
}

impl<P> Default for Module<P> {
    fn default() -> Self {
        Self { loaded: OnceLock::new(), attempts: Mutex::default() }
    }
}

impl<P: Program> Module<P> {
    /// The functions, if they are loaded.
    #[inline]
    pub fn get(&self) -> Option<&P> {
        self.loaded.get()?.as_ref()
    }

    /// Loads the module, waiting for as long as that takes.
    pub fn load(&self, context: &Context) {
        if self.loaded.get().is_none()
            && let Ok(current) = context.enter()
        {
            let mut attempts = self.attempts.lock().unwrap_or_else(PoisonError::into_inner);
            let image =
                attempts.image.get_or_insert_with(|| compile(context.api, P::PTX, &current));
            self.loaded.get_or_init(|| link(context, image, &current));
        }
    }

    /// The functions, which are loaded first if that can be done without waiting.
    #[inline]
    pub fn load_if_idle(&self, context: &Context, current: &Current) -> Option<&P> {
        // Asking whether a context is idle spoils any capture of a non-blocking stream, and no
        // call tells of one. So it is not done behind the back of the context's own threads.
        if self.loaded.get().is_none() && current.was_current() {
            self.attempt(context, current);
        }
        self.get()
    }

    #[cold]
    fn attempt(&self, context: &Context, current: &Current) {
        let Ok(mut attempts) = self.attempts.try_lock() else { return };
        let Attempts { image, pause } = &mut *attempts;
        if pause.is_some_and(|(since, pause)| since.elapsed() < pause) {
            return;
        }
        let is_idle = || is_idle(context, current);
        // Compiling takes long enough for another thread to start a kernel, so we ask again.
        if image.is_none() && is_idle() {
            *image = Some(compile(context.api, P::PTX, current));
        }
        match image {
            Some(image) if is_idle() => {
                self.loaded.get_or_init(|| link(context, image, current));
            }
            _ => {
                let longer = pause.map_or(FIRST_PAUSE, |(_, last)| LONGEST_PAUSE.min(2 * last));
                *pause = Some((Instant::now(), longer));
            }
        }
    }
}

/// Whether all the context's work ends at once. False on drivers before CUDA 12.5.
fn is_idle(context: &Context, _current: &Current) -> bool {
    const LEGACY_STREAM: usize = 1;
    const PER_THREAD_STREAM: usize = 2;
    let (api, mut event) = (context.api, 0);
    // SAFETY: the context is current and the outputs are ours. Asking about the legacy stream's
    // capture fails, harmlessly, while any blocking stream is being captured.
    unsafe {
        let is_free = |stream| {
            let mut capture = 0;
            api.stream_is_capturing(stream, &mut capture).is_ok() && capture == 0
        };
        let may_ask = is_free(LEGACY_STREAM)
            && is_free(PER_THREAD_STREAM)
            && api.stream_query(LEGACY_STREAM).is_ok();
        if !may_ask || !api.event_create(&mut event, EVENT_WITHOUT_TIMING).is_ok() {
            return false;
        }
        let mut status = api.context_record(context.handle, event);
        if status == Status::CAPTURE_UNSUPPORTED {
            eprintln!(
                "rankwire: a stream capture was spoilt while the library's kernels were being \
                 loaded; set the CUDA device before MPI_Init, or call Device::open first"
            );
        } else if status.is_ok() {
            let start = Instant::now();
            status = api.event_query(event);
            while status == Status::NOT_READY && start.elapsed() < PATIENCE {
                status = api.event_query(event);
            }
        }
        let _ = api.event_destroy(event);
        status.is_ok()
    }
}

/// Machine code for the current context's GPU, made without touching it. If the driver's linker
/// fails, the PTX itself: loading that either works or names the cause.
fn compile(api: &Api, ptx: &str, _current: &Current) -> Vec<u8> {
    const INPUT_PTX: u32 = 1;
    let (mut state, mut code, mut len, mut image) = (0, ptr::null(), 0, ptx.as_bytes().to_vec());
    // SAFETY: a context is current, the text ends in 0, and the code lives as long as the state.
    unsafe {
        if api.link_create(0, 0, 0, &mut state).is_ok() {
            let (text, name) = (image.as_mut_ptr(), c"rankwire".as_ptr());
            if api.link_add(state, INPUT_PTX, text, image.len(), name, 0, 0, 0).is_ok()
                && api.link_complete(state, &mut code, &mut len).is_ok()
            {
                image = slice::from_raw_parts(code, len).to_vec();
            }
            let _ = api.link_destroy(state);
        }
    }
    image
}

/// Puts an image's functions on the GPU, which waits for all the context's work.
fn link<P: Program>(context: &Context, image: &[u8], _current: &Current) -> Option<P> {
    const CONCURRENT_MANAGED_ACCESS: u32 = 89;
    let (api, mut module) = (context.api, 0);
    let mut load = || {
        if !context.supports(CONCURRENT_MANAGED_ACCESS, 1) {
            return Err(Fault::Gpu("a launch would take all managed memory from the CPU".into()));
        }
        // SAFETY: the context is current, the image is the driver's own or ends in 0, and the
        // outputs are ours.
        unsafe {
            api.module_load(&mut module, image.as_ptr().cast()).check("load a module")?;
            P::new(|name| {
                let mut function = 0;
                api.module_function(&mut function, module, name.as_ptr()).check("find a kernel")?;
                // Older drivers lack this call, and have loaded the function in finding it.
                let _ = api.function_load(function);
                Ok(function)
            })
        }
    };
    load().inspect_err(|fault| tracing::info!("working without a GPU kernel: {fault}")).ok()
}
