//! The user's GPU streams.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use gpu_mem::Fence;

use crate::progress::Gate;
use crate::{Error, Result};

/// A queue of GPU work. `cudarc`'s `&Arc<CudaStream>` converts to it.
#[derive(Clone)]
pub struct Stream {
    context: usize,
    handle: usize,
    _owner: Option<Arc<dyn Send + Sync>>,
}

impl Stream {
    /// Wraps a `CUstream`, which is null for the default stream, of a `CUcontext`.
    ///
    /// # Safety
    /// Both stay valid while this value, a clone, or an operation that was given one is alive.
    pub unsafe fn from_cuda(context: *mut c_void, stream: *mut c_void) -> Self {
        let (context, handle) = (context.expose_provenance(), stream.expose_provenance());
        Self { context, handle, _owner: None }
    }

    #[cfg(feature = "cudarc-0_19")]
    pub(crate) fn owned_by(self, owner: Arc<dyn Send + Sync>) -> Self {
        Self { _owner: Some(owner), ..self }
    }

    /// The work queued so far, unless it has ended.
    pub(crate) fn gate(&self) -> Result<Option<Box<dyn Gate>>> {
        // SAFETY: the caller of `from_cuda` vouched for the handles.
        let fence = unsafe { Fence::after_stream(self.context, self.handle) };
        Ok(fence.map_err(Error::of_fault)?.map(|fence| Box::new(fence) as Box<dyn Gate>))
    }

    /// Waits for the work queued so far.
    pub(crate) fn synchronize(&self) -> Result<()> {
        if let Some(mut gate) = self.gate()? {
            while !gate.is_open().map_err(Error::of_fault)? {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl From<&Stream> for Stream {
    fn from(stream: &Stream) -> Self {
        stream.clone()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x})", self.handle)
    }
}
