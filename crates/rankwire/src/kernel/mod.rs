//! Communication from inside a running CUDA kernel.
//!
//! A kernel that includes [`HEADER`] can put into a [`Window`](crate::window::Window) with a signal,
//! wait for signals, and mark the partitions of a send as ready. It is given a handle from
//! [`Window::for_kernels`](crate::window::Window::for_kernels) or
//! [`Departures::for_kernels`](crate::partitioned::Departures::for_kernels) as an argument.

mod partitions;
mod relay;
mod window;

use gpu_mem::{Device, DirectStream, Stream};

pub use self::partitions::KernelPartitions;
pub(crate) use self::partitions::Marks;
pub use self::window::KernelWindow;
pub(crate) use self::window::WindowForKernels;
use crate::buffer::Span;
use crate::{Error, ErrorKind, Result};

/// The text of `rankwire.cuh`, for NVRTC. An installed prefix has the file in its `include` folder.
pub const HEADER: &str = include_str!("../../include/rankwire.cuh");

/// Pinned memory of zeros, which the kernels that reach `beside` see at its own address.
fn pinned(beside: &Span, len: usize) -> Result<Box<dyn gpu_mem::Relay>> {
    let unsupported =
        || Error::new(ErrorKind::Unsupported, "kernels communicate only from CUDA device memory");
    let device = Device::of(beside.attributes()).ok().filter(|_| beside.is_device());
    let stream = Stream::new(&device.ok_or_else(unsupported)?).map_err(Error::of_fault)?;
    // This also loads the library's kernels, which could not be done behind one that waits for us.
    DirectStream::new(&*stream, beside.attributes(), true).ok_or_else(unsupported)?;
    let memory = stream.relay(len.max(1)).map_err(Error::of_fault)?;
    // SAFETY: it is host memory of that length, which nothing else uses yet.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(memory.address()).write_bytes(0, len) };
    Ok(memory)
}
