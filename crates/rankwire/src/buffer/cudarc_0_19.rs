//! The slices, views and streams of `cudarc` 0.19.
//!
//! Only these concrete types are taken, since anyone may implement its pointer traits.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
    sys,
};

use super::{Buffer, BufferMut, Lend, LendMut, Loan};
use crate::{Error, ErrorKind, Result, Stream};

impl From<&Arc<CudaStream>> for Stream {
    fn from(stream: &Arc<CudaStream>) -> Self {
        let context = stream.context().cu_ctx().cast();
        // SAFETY: the handles belong together, and the owner keeps both alive.
        unsafe { Self::from_cuda(context, stream.cu_stream().cast()) }.owned_by(stream.clone())
    }
}

/// Lends what `pointer` gives, after the work that `cudarc` knows to use it.
///
/// Asking for the pointer makes the slice's own stream wait for its users on other streams.
fn lend<'a>(
    stream: &Arc<CudaStream>,
    bytes: usize,
    pointer: impl FnOnce() -> (sys::CUdeviceptr, SyncOnDrop<'a>),
) -> Result<Loan> {
    let context = stream.context();
    // `cudarc` would leave its context current, in place of the caller's.
    let is_pushed = context.is_managing_stream_synchronization()
        // SAFETY: the stream keeps the context alive, and it is popped below.
        && unsafe { sys::cuCtxPushCurrent_v2(context.cu_ctx()) }.result().is_ok();
    let (address, record) = pointer();
    // Our use ends before the borrow does, so later work needs no event to wait for.
    std::mem::forget(record);
    if is_pushed {
        // SAFETY: this pops what was pushed above.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
    // SAFETY: the range is the slice that is being lent.
    let loan = unsafe { Loan::classify(address as usize, bytes) }?;
    if bytes > 0 && loan.span.attributes().backend().is_none() {
        let text = "the CUDA driver does not know this slice's memory; check that its context is \
                    alive and that earlier GPU work did not fail";
        return Err(Error::new(ErrorKind::Gpu, text));
    }
    loan.after(Some(&Stream::from(stream)))
}

macro_rules! readable {
    ($($slice:ty),*) => {$(
        impl<T: Pod> Buffer for $slice {
            type Element = T;
        }

        impl<T: Pod> Lend for $slice {
            fn lend(&self) -> Result<Loan> {
                let stream = DeviceSlice::stream(self);
                lend(stream, DeviceSlice::num_bytes(self), || self.device_ptr(stream))
            }
        }
    )*};
}

macro_rules! writable {
    ($($slice:ty),*) => {$(
        impl<T: Pod> BufferMut for $slice {}

        impl<T: Pod> LendMut for $slice {
            fn lend_mut(&mut self) -> Result<Loan> {
                let stream = Arc::clone(DeviceSlice::stream(self));
                lend(&stream, DeviceSlice::num_bytes(self), || self.device_ptr_mut(&stream))
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
