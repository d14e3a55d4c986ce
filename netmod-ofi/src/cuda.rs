//! Prepares CUDA buffers and the calling thread for a provider that calls CUDA itself.

use std::ffi::c_uint;
use std::marker::PhantomData;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use cudarc::driver::sys::{self, CUdevice, CUpointer_attribute, CUresult};
use gpu_attr::Attributes;

/// `CU_CTX_SYNC_MEMOPS`, which headers before CUDA 12.1 lack.
const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;

/// A `CUcontext`. One exists only if the driver has been loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context(usize);

/// While this lives a context is current. Dropping it restores the thread's own.
pub(crate) struct Entered(PhantomData<*const ()>);

impl Context {
    /// `None` if the driver declines, in which case the provider reports what it cannot do.
    pub fn enter(self) -> Option<Entered> {
        // SAFETY: the context is retained by us or owns a buffer that is lent to us.
        let result = unsafe { sys::cuCtxPushCurrent_v2(with_exposed_provenance_mut(self.0)) };
        (result == CUresult::CUDA_SUCCESS).then(|| Entered(PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this pops what `enter` pushed on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// The contexts of the buffers in use, each with their number. Any other may have been destroyed.
#[derive(Default)]
pub(crate) struct LiveContexts(Vec<(Context, usize)>);

impl LiveContexts {
    #[inline]
    pub fn any(&self) -> Option<Context> {
        self.0.last().map(|&(context, _)| context)
    }

    pub fn add_use(&mut self, context: Context) {
        match self.0.iter_mut().find(|(known, _)| *known == context) {
            Some((_, uses)) => *uses += 1,
            None => self.0.push((context, 1)),
        }
    }

    pub fn end_use(&mut self, context: Context) {
        self.0.retain_mut(|(known, uses)| {
            *uses -= usize::from(*known == context);
            *uses > 0
        });
    }
}

/// The primary contexts retained for buffers that belong to a device but to no context.
#[derive(Default)]
pub(crate) struct Cuda {
    retained: Vec<(CUdevice, Context)>,
}

impl Cuda {
    /// Finds the context for a buffer, and makes copies of it end before they return.
    ///
    /// Otherwise a provider's `cudaMemcpy` to the device returns while the copy still runs, and
    /// the provider reports the receive as complete.
    pub fn prepare(&mut self, attributes: &Attributes, address: usize) -> Result<Context, String> {
        // SAFETY: this only tries to load the driver; every other call panics without it.
        if !unsafe { sys::is_culib_present() } {
            return Err("no CUDA driver is installed".into());
        }
        let context = match attributes.context() {
            0 => self.primary(attributes.device().unwrap_or(0))?,
            handle => Context(handle),
        };
        let _entered = context.enter().ok_or("its CUDA context cannot be made current")?;
        let on: c_uint = 1;
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the attribute takes an unsigned int, and the address is in a live allocation.
        let result = unsafe {
            sys::cuPointerSetAttribute((&raw const on).cast(), attribute, address as u64)
        };
        // Pool and virtual memory may lack the attribute; their context has a flag instead.
        check("setting SYNC_MEMOPS", result).or_else(|cause| synchronize_context().ok_or(cause))?;
        Ok(context)
    }

    fn primary(&mut self, ordinal: u32) -> Result<Context, String> {
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the driver is initialised, since it has classified a buffer.
        check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, ordinal.cast_signed()) })?;
        if let Some(&(_, context)) = self.retained.iter().find(|(it, _)| *it == device) {
            return Ok(context);
        }
        // SAFETY: as above. `drop` releases it.
        let result = unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, device) };
        check("cuDevicePrimaryCtxRetain", result)?;
        let context = Context(handle.expose_provenance());
        self.retained.push((device, context));
        Ok(context)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        for &(device, _) in &self.retained {
            // SAFETY: `primary` retained it once.
            unsafe { sys::cuDevicePrimaryCtxRelease_v2(device) };
        }
    }
}

/// Makes all synchronous copies of the current context end before they return.
fn synchronize_context() -> Option<()> {
    type SetFlags = unsafe extern "C" fn(c_uint) -> c_uint;
    let mut flags = 0;
    // SAFETY: a context is current, and this is the prototype of `cuCtxSetFlags`.
    unsafe {
        check("cuCtxGetFlags", sys::cuCtxGetFlags(&mut flags)).ok()?;
        let set_flags = sys::culib().get::<SetFlags>(b"cuCtxSetFlags\0").ok()?;
        (flags & CONTEXT_SYNC_MEMOPS != 0 || set_flags(flags | CONTEXT_SYNC_MEMOPS) == 0)
            .then_some(())
    }
}

fn check(what: &str, result: CUresult) -> Result<(), String> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        error => Err(format!("{what} gave {error:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_is_never_chosen_after_its_last_use() {
        let mut live = LiveContexts::default();
        [1, 1, 2].into_iter().for_each(|handle| live.add_use(Context(handle)));
        let chosen = [2, 1, 1].map(|handle| {
            live.end_use(Context(handle));
            live.any()
        });
        assert_eq!(chosen, [Some(Context(1)), Some(Context(1)), None]);
    }
}
