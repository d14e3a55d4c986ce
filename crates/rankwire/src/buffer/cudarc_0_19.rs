//! The slices, views and streams of `cudarc` 0.19.
//!
//! Only these concrete types are taken, since anyone may implement its pointer traits.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop, sys,
};

use super::{Buffer, BufferMut, Lend, LendMut, Loan};
use crate::stream::{Borrow, BorrowMut, Region, StreamBuffer, StreamBufferMut};
use crate::{Error, ErrorKind, GpuBuffer, GpuView, GpuViewMut, Result, Stream};

impl From<&Arc<CudaStream>> for Stream {
    fn from(stream: &Arc<CudaStream>) -> Self {
        let context = stream.context().cu_ctx().expose_provenance();
        // SAFETY: the handles belong together, and the owner keeps both alive.
        let commands =
            unsafe { gpu_mem::Stream::from_cuda(context, stream.cu_stream().expose_provenance()) };
        Self::new(commands, Some(stream.clone()))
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
    if bytes > 0 && loan.span().attributes().backend().is_none() {
        let text = "the CUDA driver does not know this slice's memory; check that its context is \
                    alive and that earlier GPU work did not fail";
        return Err(Error::new(ErrorKind::Gpu, text));
    }
    loan.after(Some(&Stream::from(stream)))
}

/// Borrows what `pointer` gives for a call on `stream`. `own` is the stream that frees the slice.
///
/// Asking for the pointer makes the stream wait for the slice's users on other streams, and its
/// guard makes them wait for the call.
fn borrow<'a>(
    own: &Arc<CudaStream>,
    stream: &'a Stream,
    bytes: usize,
    pointer: impl FnOnce(&'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>),
) -> Result<Region<'a>> {
    let is_ordered = |target: &&CudaStream| {
        *target == &**own || own.context().is_managing_stream_synchronization()
    };
    let Some(target) = stream.owner::<CudaStream>().filter(is_ordered) else {
        return Err(Error::invalid(
            "cudarc would not order the slice's later use after this stream; pass its own \
             `Arc<CudaStream>`, or another with event tracking on",
        ));
    };
    let (address, guard) = stream.with_raw(|_| pointer(target))?;
    let attributes = gpu_attr::query(std::ptr::with_exposed_provenance(address as usize), bytes)?;
    // SAFETY: these are the slice's attributes, and its free waits for the stream or the guard.
    let region = unsafe { Region::new(stream, address as usize, bytes, &attributes) }?;
    Ok(Region { guard: Some(Box::new(guard)), ..region })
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

        impl<T: Pod> StreamBuffer for $slice {}

        impl<T: Pod> Borrow for $slice {
            fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>> {
                let (own, bytes) = (DeviceSlice::stream(self), DeviceSlice::num_bytes(self));
                borrow(own, stream, bytes, |target| self.device_ptr(target))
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

        impl<T: Pod> StreamBufferMut for $slice {}

        impl<T: Pod> BorrowMut for $slice {
            fn borrow_mut_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Region<'a>> {
                let own = Arc::clone(DeviceSlice::stream(self));
                borrow(&own, stream, DeviceSlice::num_bytes(self), |target| self.device_ptr_mut(target))
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

/// Passes a buffer of ours to a kernel as a pointer to its first element.
macro_rules! kernel_argument {
    ($($reference:ty: |$buffer:ident| $address:expr;)*) => {$(
        // SAFETY: the argument is an address, which lies in the buffer for as long as it is needed.
        unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<$reference> for LaunchArgs<'a> {
            #[inline]
            fn arg(&mut self, $buffer: $reference) -> &mut Self {
                self.arg(&$address)
            }
        }
    )*};
}

kernel_argument! {
    &'b GpuBuffer<T>: |buffer| buffer.memory().address;
    &'b mut GpuBuffer<T>: |buffer| GpuBuffer::memory(buffer).address;
    &'b GpuView<'_, T>: |view| view.0.address;
    &'b mut GpuViewMut<'_, T>: |view| view.0.address;
}

// SAFETY: each has the layout of its struct in `rankwire.cuh`.
unsafe impl cudarc::driver::DeviceRepr for crate::kernel::KernelWindow {}
// SAFETY: as above.
unsafe impl cudarc::driver::DeviceRepr for crate::kernel::KernelPartitions {}
