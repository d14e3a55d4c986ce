//! The contexts that are asked about pointers.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use level_zero_sys::*;

use super::ids::Ids;
use super::platform::{Platform, platform, started_by_application};
use super::unavailable;
use crate::awaited::{Awaited, has_gpu, is_installed};
use crate::{Backend, Error};

/// A context that is asked about pointers.
pub struct Context {
    pub(super) platform: &'static Platform,
    pub(super) handle: ze_context_handle_t,
    pub(super) device: ze_device_handle_t,
    pub(super) ids: Ids,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

// SAFETY: the calls that we make on a context may come from any threads at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    fn new(
        platform: &'static Platform,
        handle: ze_context_handle_t,
        device: ze_device_handle_t,
    ) -> Arc<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let ids = Ids::new(SERIAL.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { platform, handle, device, ids, attachment: OnceLock::new() })
    }

    /// The raw handle.
    pub fn handle(&self) -> ze_context_handle_t {
        self.handle
    }

    /// State that is dropped when the context is taken back, and so before it is destroyed:
    /// the place for queues and events made in it. `None` if another type was attached first.
    pub fn attachment<T: Any + Default + Send + Sync>(&self) -> Option<&T> {
        self.attachment.get_or_init(|| Box::new(T::default())).downcast_ref()
    }
}

/// Each context, with the number of its guards.
static REGISTERED: RwLock<Vec<(Arc<Context>, usize)>> = RwLock::new(Vec::new());
/// One context of our own per driver, for an application that hands nothing over.
static STAND_INS: OnceLock<Vec<Arc<Context>>> = OnceLock::new();

/// Keeps a context known to [`query`](crate::query). Drop it before destroying the context.
#[must_use = "the context is forgotten when this is dropped"]
pub struct Registration(Arc<Context>);

impl Registration {
    #[doc(hidden)]
    pub fn context(&self) -> &Arc<Context> {
        &self.0
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.0.handle).finish()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
        registered.retain_mut(|(context, guards)| {
            *guards -= usize::from(Arc::ptr_eq(context, &self.0));
            *guards > 0
        });
    }
}

/// Makes the memory of a `ze_context_handle_t` known until the guard is dropped.
///
/// `device` is any `ze_device_handle_t` of that context; it serves memory that belongs to no
/// device. Memory on the context's other devices is recognised too. A context may be registered
/// more than once.
///
/// # Errors
/// [`Error::Unavailable`] if Level Zero does not run, `context` is null or `device` is unknown.
///
/// # Safety
/// `context` is a live context that includes `device`. It is not destroyed until the guard has
/// been dropped and all transfers of its memory have ended.
pub unsafe fn register(context: *mut c_void, device: *mut c_void) -> Result<Registration, Error> {
    let platform = platform()?;
    if context.is_null() || platform.ordinal(device.cast()).is_none() {
        return Err(unavailable(format!(
            "{context:p} and {device:p} are not a context and a device; pass the handles from \
             zeContextCreate and zeDeviceGet, in that order"
        )));
    }
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    let known = registered.iter().position(|(known, _)| known.handle == context.cast());
    let index = known.unwrap_or_else(|| {
        registered.push((Context::new(platform, context.cast(), device.cast()), 0));
        registered.len() - 1
    });
    registered[index].1 += 1;
    crate::query::include(Backend::LevelZero);
    Ok(Registration(registered[index].0.clone()))
}

/// Looks for a Level Zero loader that the application has loaded, and says whether there is one.
///
/// If so, then once the application has initialised it, queries ask through a context of our own
/// as well. Intel's driver answers for all its contexts that way, although the specification does
/// not promise it: prefer [`register`]. It never loads or initialises Level Zero.
///
/// The first query looks too. Later ones go on looking if the machine has an Intel GPU and its driver, or if
/// `ZE_ENABLE_ALT_DRIVERS` names a driver. Elsewhere, call this after opening the loader.
pub fn discover() -> bool {
    loader().inspect(|_| crate::query::include(Backend::LevelZero)).is_some()
}

pub(crate) fn is_possible() -> bool {
    // Most laptops have an Intel GPU and no driver to compute with, and should not pay for the watch.
    loader().is_some()
        || std::env::var_os("ZE_ENABLE_ALT_DRIVERS").is_some()
        || has_gpu(&["/sys/bus/pci/drivers/i915", "/sys/bus/pci/drivers/xe"])
            && is_installed(c"libze_intel_gpu.so.1")
}

/// The loader, if it is in the process.
fn loader() -> Option<&'static Loader> {
    static LOADER: Awaited<&Loader> = Awaited::new();
    LOADER.get(already_loaded).copied()
}

/// The first answer that `ask` gets from a context. None is taken back while it is asked.
pub(super) fn find<T>(
    mut ask: impl FnMut(&Arc<Context>) -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
    let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
    // On a driver where stand-ins work, a registered context sees as much as a new one would.
    if registered.is_empty() {
        make_stand_ins();
    }
    let stand_ins = STAND_INS.get().into_iter().flatten();
    let contexts = registered.iter().map(|(context, _)| context).chain(stand_ins);
    contexts.map(&mut ask).find_map(Result::transpose).transpose()
}

fn make_stand_ins() {
    if STAND_INS.get().is_none()
        && let Some(platform) = loader().and_then(started_by_application)
    {
        STAND_INS.get_or_init(|| one_context_per_driver(platform));
    }
}

fn one_context_per_driver(platform: &'static Platform) -> Vec<Arc<Context>> {
    let description =
        ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, ..Default::default() };
    let drivers = platform.devices.chunk_by(|a, b| a.driver == b.driver);
    let contexts = drivers.filter_map(|devices| {
        let mut handle = null_mut();
        // SAFETY: the driver is the loader's. The context lives as long as the process.
        let code =
            unsafe { (platform.ze.zeContextCreate)(devices[0].driver, &description, &mut handle) };
        (code == ZE_RESULT_SUCCESS).then(|| Context::new(platform, handle, devices[0].handle))
    });
    contexts.collect()
}
