//! The user's streams, and the flags and host memory by which the CPU takes part in their order.

use std::any::Any;
use std::ops::Deref;

use gpu_attr::{Attributes, Backend};
use rankwire_core::Fault;

use crate::backend::{DRIVERS, driver};
use crate::{Device, Direct, Rect, cuda, level_zero};

/// A flag that is set once, by a stream or by the CPU. It must outlive the commands that name it.
///
/// On CUDA and HIP neither method calls the driver, so both work while another thread is stuck in it.
pub trait Flag: Any + Send + Sync {
    /// Never blocks.
    fn is_set(&self) -> Result<bool, Fault>;

    /// Lets the streams that wait for it go on.
    fn set(&self);
}

/// Host memory that a stream copies to and from in its own order. Dropping it never waits.
pub trait Relay: Send + Sync {
    /// The first byte, aligned to 64.
    fn address(&self) -> usize;
}

/// What a backend's stream does. Each command follows all that were queued before it.
pub trait Commands: Send + Sync {
    /// The backend that runs it.
    fn backend(&self) -> Backend;

    /// The raw context and stream handles.
    fn handles(&self) -> (usize, usize);

    /// Runs `act` with the stream's context current, and none of our threads appending to it.
    fn with_access(&self, act: &mut dyn FnMut()) -> Result<(), Fault>;

    /// Whether commands are recorded into a graph rather than run. It spoils no capture.
    fn is_capturing(&self) -> Result<bool, Fault>;

    /// Fails if the GPU will never run what is queued. It may block, and does not use the stream.
    fn check_health(&self) -> Result<(), Fault>;

    /// Its direct commands, if it has any and they reach `memory`. It may wait for the GPU's work.
    fn direct(&self, _memory: &Attributes) -> Option<Box<dyn Direct>> {
        None
    }

    /// A flag that is not set.
    fn flag(&self) -> Result<Box<dyn Flag>, Fault>;

    /// At least `len > 0` bytes, with any contents.
    fn relay(&self, len: usize) -> Result<Box<dyn Relay>, Fault>;

    /// Queues the setting of a flag.
    ///
    /// # Safety
    /// The flag is this stream's, and lives until the command has run.
    unsafe fn signal(&self, flag: &dyn Flag) -> Result<(), Fault>;

    /// Queues a wait for a flag.
    ///
    /// # Safety
    /// As for [`Self::signal`].
    unsafe fn wait(&self, flag: &dyn Flag) -> Result<(), Fault>;

    /// Queues copies, which may run in any order among themselves.
    ///
    /// # Safety
    /// The stream can reach the ranges, which stay allocated until it has run the copies.
    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault>;

    /// Queues any number of copies, and then the setting of a flag.
    ///
    /// # Safety
    /// As for [`Self::copy`] and [`Self::signal`], and this value lives as long as the flag must.
    unsafe fn copy_and_signal(&self, copies: &[Rect], flag: &dyn Flag) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { one_by_one(self, copies, flag) }
    }

    /// Queues the zeroing of `len > 0` bytes.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn zero(&self, address: usize, len: usize) -> Result<(), Fault>;
}

/// # Safety
/// As for [`Commands::copy_and_signal`].
pub(crate) unsafe fn one_by_one(
    stream: &(impl Commands + ?Sized),
    copies: &[Rect],
    flag: &dyn Flag,
) -> Result<(), Fault> {
    // SAFETY: the caller's promise.
    unsafe {
        if !copies.is_empty() {
            stream.copy(copies)?;
        }
        stream.signal(flag)
    }
}

/// A CUDA or HIP stream, or a Level Zero immediate command list.
pub struct Stream(Box<dyn Commands>);

impl Stream {
    /// Makes a stream that waits for no other.
    pub fn new(device: &Device) -> Result<Self, Fault> {
        driver(device.backend())?.new_stream(device).map(Self)
    }

    /// # Safety
    /// `stream` is a `CUstream` of the `CUcontext` `context`, and both outlive this value.
    pub unsafe fn from_cuda(context: usize, stream: usize) -> Self {
        Self(Box::new(cuda::stream::CudaStream::adopt(context, stream)))
    }

    /// # Safety
    /// `stream` is a `hipStream_t` of the device, and outlives this value.
    pub unsafe fn from_hip(device: &Device, stream: usize) -> Result<Self, Fault> {
        Ok(Self(Box::new(crate::hip::stream::HipStream::adopt(device, stream)?)))
    }

    /// # Safety
    /// `list` is an asynchronous immediate command list of the device, and outlives this value.
    /// Others append to it only inside `Commands::with_access`.
    pub unsafe fn from_level_zero(device: &Device, list: usize) -> Result<Self, Fault> {
        Ok(Self(Box::new(level_zero::stream::ZeStream::adopt(device, list)?)))
    }
}

impl Deref for Stream {
    type Target = dyn Commands;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// Gives back the spare relays beyond what is worth keeping. It may wait for the GPU's work.
pub fn trim_relays() {
    DRIVERS.iter().for_each(|(_, driver)| driver.trim_relays());
}

/// A flag as the type that its backend made.
pub(crate) fn own<F: Flag>(flag: &dyn Flag) -> &F {
    (flag as &dyn Any).downcast_ref().expect("a flag is used with the backend that made it")
}
