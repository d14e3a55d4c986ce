//! What a GPU backend provides, and the list of backends.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use gpu_attr::{Attributes, Backend, MemoryKind};
use rankwire_core::{Fault, Token};

use crate::stream::Commands;
use crate::strided::Rect;
use crate::{Device, Element, Operation, Refusal, Uuid};

/// Every backend.
pub(crate) const DRIVERS: &[(Backend, &dyn Driver)] = &[
    (Backend::Cuda, &crate::cuda::Cuda),
    (Backend::LevelZero, &crate::level_zero::LevelZero),
    (Backend::Hip, &crate::hip::Hip),
];

/// The entry points of `backend`.
pub(crate) fn driver(backend: Backend) -> Result<&'static dyn Driver, Fault> {
    let found = DRIVERS.iter().find(|(listed, _)| *listed == backend);
    found.map(|(_, driver)| *driver).ok_or_else(|| Fault::Gpu(format!("no {backend:?} backend")))
}

/// A backend's entry points.
pub(crate) trait Driver: Sync {
    /// The devices' names, by ordinal. Empty with no driver. Makes no context.
    fn names(&self) -> Vec<String>;

    /// A device in the backend's default context.
    fn open(&self, ordinal: u32) -> Result<Arc<dyn Gpu>, Fault>;

    /// The device and context that own some of this backend's memory.
    fn owner(&self, memory: &Attributes) -> Result<Arc<dyn Gpu>, Fault>;

    /// A stream on one of this backend's devices that waits for no other.
    fn new_stream(&self, device: &Device) -> Result<Box<dyn Commands>, Fault>;

    /// As [`crate::trim_relays`]. It loads no driver.
    fn trim_relays(&self) {}
}

/// A backend's part of an IPC handle.
pub(crate) type Ticket = [u8; 96];

/// One device in one context. Any thread may call.
pub(crate) trait Gpu: Send + Sync {
    fn backend(&self) -> Backend;

    /// As in [`Attributes::device`].
    fn ordinal(&self) -> u32;

    /// The raw context handle.
    fn context(&self) -> usize;

    /// The raw device handle.
    fn handle(&self) -> usize;

    fn uuid(&self) -> Uuid;

    /// Waits for all the context's work on this device that the backend can see.
    fn synchronize(&self) -> Result<(), Fault>;

    /// Bytes of device memory not in use, if the backend can say.
    fn free_memory(&self) -> Option<usize>;

    /// Allocates `len > 0` bytes of one of this backend's kinds, and waits until they are zero.
    fn allocate(self: Arc<Self>, kind: MemoryKind, len: usize) -> Result<Box<dyn Memory>, Fault>;

    /// As [`crate::Allocation::for_scratch`], for `len > 0`.
    fn allocate_scratch(self: Arc<Self>, len: usize) -> Result<Box<dyn Memory>, Fault> {
        let kind = self.backend().description().device_memory;
        self.allocate(kind, len)
    }

    /// Copies `len > 0` bytes and waits. One range is this GPU's, the other any host memory.
    ///
    /// # Safety
    /// Both ranges are allocated, and `to` may be written.
    unsafe fn copy_now(&self, to: usize, from: usize, len: usize) -> Result<(), Fault>;

    /// Loads the backend's kernels, if it has any, waiting for as long as that takes.
    fn load_kernels(&self) {}

    /// Makes a lane of its own for the caller.
    fn lane(self: Arc<Self>) -> Result<Box<dyn Lane>, Fault>;

    /// Describes the whole allocation around `memory` to another process.
    fn export(&self, memory: &Attributes) -> Result<(Ticket, Option<OwnedFd>), Refusal>;

    /// Maps the `len` bytes that another process exported. `fd` is this process's copy of the
    /// export's descriptor, which the caller closes afterwards.
    ///
    /// # Safety
    /// The allocation outlives the mapping.
    unsafe fn map(
        self: Arc<Self>,
        ticket: &Ticket,
        len: usize,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Box<dyn Memory>, Refusal>;
}

/// An allocation or mapping, given back on drop. [`gpu_attr::query`] knows its address.
pub(crate) trait Memory: Send + Sync {
    fn address(&self) -> usize;
}

/// The memory at one end of a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    pub attributes: Attributes,
    /// Where the range that [`Lane::pin`] took starts, if this is plain host memory in one.
    pub pinned: Option<usize>,
}

impl End {
    /// Where the allocation or pinned range starts.
    #[inline]
    pub fn base(&self) -> usize {
        self.pinned.unwrap_or(self.attributes.base())
    }
}

/// A copy between bytes that do not overlap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub to: End,
    pub from: End,
    pub rect: Rect,
    /// Whether it is part of a layout, which may be staged by a kernel.
    pub is_layout: bool,
    pub token: Token,
}

/// `to[i] = left[i] op right[i]` over `len > 0` bytes of whole elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    pub to: usize,
    pub left: usize,
    pub right: usize,
    pub len: usize,
    pub element: Element,
    pub operation: Operation,
}

/// Jobs that have ended.
pub(crate) type Ended = Vec<(Token, Result<(), Fault>)>;

/// Runs copies on one GPU, apart from the user's work. Only `prepare` and `unpin` may wait for it.
/// Dropping a lane waits until the GPU has let go of every job, then unpins what is still pinned.
pub(crate) trait Lane: Send {
    /// Whether jobs may have this end. Must be true of the GPU's own memory and of pinned ends.
    /// Copies with other ends are relayed through pinned host memory by the caller.
    fn reaches(&self, end: &End) -> bool;

    /// Starts jobs, in as few driver calls as it can. Each, failed or not, later comes out of
    /// `poll` once. The slice may be reordered, and tokens need not differ.
    ///
    /// # Safety
    /// The jobs' ranges stay allocated until they have come out of `poll` or the lane is dropped.
    unsafe fn start(&mut self, jobs: &mut [Job]);

    /// Whether reductions may have an operand here, now and from now on.
    fn can_reduce(&mut self, _operand: &End) -> bool {
        false
    }

    /// Starts a reduction, which comes out of `poll` like a job unless this fails.
    ///
    /// # Safety
    /// `can_reduce` holds of the operands, which stay allocated as a job's ranges do.
    unsafe fn reduce(&mut self, _reduction: &Reduction, _token: Token) -> Result<(), Fault> {
        Err(Fault::Gpu("this backend has no reduction kernel".into()))
    }

    /// Appends the jobs that the GPU has let go of.
    fn poll(&mut self, ended: &mut Ended);

    /// How many driver calls have queued copies so far.
    fn driver_calls(&self) -> u64;

    /// Does now, waiting if need be, the set-up that `start` would put off.
    fn prepare(&mut self) {}

    /// Prepares whole pages of host memory for copies. Other lanes may pin the same range.
    ///
    /// # Safety
    /// The range stays mapped until it is unpinned or the lane is dropped.
    unsafe fn pin(&mut self, _address: usize, _len: usize) -> Result<(), Fault> {
        Ok(())
    }

    /// Undoes `pin`, if this lane took a range that starts at `address`. No job is using it.
    fn unpin(&mut self, _address: usize) {}

    /// Whether the user has destroyed the lane's context, so that the lane must be replaced.
    fn is_lost(&self) -> bool {
        false
    }
}
