//! Messages in the order of a GPU stream.
//!
//! [`Communicator::on`](crate::Communicator::on) queues a message behind a stream's earlier work
//! and ahead of its later work, and returns at once.
//!
//! ```no_run
//! # use rankwire::{Backend, Device};
//! let world = rankwire::init()?;
//! let (device, peer) = (Device::open(Backend::Cuda, 0)?, 1 - world.rank());
//! let (stream, edge, mut ghost) =
//!     (device.new_stream()?, device.alloc::<f32>(512)?, device.alloc::<f32>(512)?);
//! let done = world.on(&stream).group(|group| {
//!     group.send(&edge, peer, 0);
//!     group.recv(&mut ghost, peer, 0);
//! })?;
//! // Kernels launched on the stream from here on see the peer's edge.
//! done.wait()?;
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! The stream itself copies between the buffers and pinned host memory, and waits on a flag while
//! the CPU moves the bytes. Once a call has returned it needs no other stream and, on CUDA, no
//! driver call, so neither a shared hardware queue nor a loading kernel can block it. A large
//! message between two such calls on one node is copied by the receiver's stream instead.
//!
//! Messages that repeat can be [connected](OnStream::connect) once. They then need no CPU within a
//! node, and a CUDA graph can replay them.

mod calls;
mod collectives;
mod connected;
#[doc(hidden)]
pub mod enqueue;
mod fence;
mod group;
pub(crate) mod keeper;
mod lists;
mod messages;
mod passage;
mod pulls;
mod queued;
mod region;

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use gpu_attr::Backend;

pub use self::calls::OnStream;
pub use self::connected::Connected;
pub(crate) use self::fence::Fence;
pub use self::group::Group;
pub use self::queued::Queued;
pub(crate) use self::region::{Borrow, BorrowMut, Region};
pub use self::region::{StreamBuffer, StreamBufferMut};
use crate::{Device, Error, ErrorKind, Result};

/// A queue of GPU work: a CUDA or HIP stream, or a Level Zero immediate command list.
///
/// `cudarc`'s `&Arc<CudaStream>` converts to it. Two values are equal if they name the same queue.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    commands: gpu_mem::Stream,
    #[cfg_attr(not(feature = "cudarc-0_19"), expect(dead_code))]
    owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl Stream {
    pub(crate) fn new(
        commands: gpu_mem::Stream,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        Self(Arc::new(Shared { commands, owner }))
    }

    /// Wraps a `CUstream`, which is null for the default stream, of a `CUcontext`.
    ///
    /// # Safety
    /// Both stay valid while this value, a clone, or an operation or buffer that was given one is
    /// alive.
    pub unsafe fn from_cuda(context: *mut c_void, stream: *mut c_void) -> Self {
        let (context, handle) = (context.expose_provenance(), stream.expose_provenance());
        // SAFETY: the caller's promise is the one asked for.
        Self::new(unsafe { gpu_mem::Stream::from_cuda(context, handle) }, None)
    }

    /// Wraps a `hipStream_t`, which is null for the default stream, of a HIP device.
    ///
    /// # Safety
    /// The stream stays valid while this value, a clone, or an operation or buffer that was given
    /// one is alive.
    pub unsafe fn from_hip(device: &Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise is the one asked for.
        let commands = unsafe { gpu_mem::Stream::from_hip(&device.0, stream.expose_provenance()) };
        Ok(Self::new(commands.map_err(Error::of_fault)?, None))
    }

    /// Wraps an asynchronous immediate command list of a Level Zero device.
    ///
    /// # Safety
    /// The list stays valid while this value, a clone, or an operation or buffer that was given one
    /// is alive. Meanwhile it is appended to only inside [`with_raw`](Self::with_raw).
    pub unsafe fn from_level_zero(device: &Device, list: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise is the one asked for.
        let commands =
            unsafe { gpu_mem::Stream::from_level_zero(&device.0, list.expose_provenance()) };
        Ok(Self::new(commands.map_err(Error::of_fault)?, None))
    }

    /// The backend that runs it.
    pub fn backend(&self) -> Backend {
        self.commands().backend()
    }

    /// Lends the `CUstream`, `hipStream_t` or `ze_command_list_handle_t` to queue work on, with its
    /// context or device current. `queue` must not use this stream, or a buffer that has it, in
    /// any other way.
    pub fn with_raw<T>(&self, queue: impl FnOnce(*mut c_void) -> T) -> Result<T> {
        let handle = std::ptr::with_exposed_provenance_mut(self.commands().handles().1);
        let (mut queue, mut outcome) = (Some(queue), None);
        let mut act = || outcome = queue.take().map(|queue| queue(handle));
        self.commands().with_access(&mut act).map_err(Error::of_fault)?;
        Ok(outcome.expect("access was given"))
    }

    /// Waits for the work queued so far, messages included, and lets other threads run meanwhile.
    pub fn synchronize(&self) -> Result<()> {
        if let Some(mut gate) = self.gate()? {
            while !gate.is_open().map_err(Error::of_fault)? {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn commands(&self) -> &gpu_mem::Stream {
        &self.0.commands
    }

    #[cfg(feature = "cudarc-0_19")]
    pub(crate) fn owner<T: Any>(&self) -> Option<&T> {
        self.0.owner.as_deref()?.downcast_ref()
    }

    /// Fails unless work that is queued now will run once, on a stream that any thread can name.
    pub(crate) fn check_usable(&self) -> Result<()> {
        const PER_THREAD: usize = 2;
        let text = if self.backend() == Backend::Cuda && self.commands().handles().1 == PER_THREAD {
            "the per-thread default stream differs from thread to thread; create a stream"
        } else if self.commands().is_capturing().map_err(Error::of_fault)? {
            "the stream is being captured into a graph, which cannot replay this call; `connect` \
             its messages first and capture that, or make it between launches of the graph"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unsupported, text))
    }
}

impl From<&Stream> for Stream {
    fn from(stream: &Stream) -> Self {
        stream.clone()
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.commands().handles() == other.commands().handles()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x})", self.commands().handles().1)
    }
}
