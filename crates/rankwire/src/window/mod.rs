//! One-sided access to other ranks' memory.
//!
//! Each rank gives a [`Window`] a buffer of any kind. Any rank can then put into it, get from it and
//! update it atomically, while its owner computes.
//!
//! ```
//! use rankwire::collective::Op;
//! # rankwire::local(3, |world| -> rankwire::Result<()> {
//! let mut counters = world.window(vec![0_u64; 4])?;
//! let ticket = counters.fence(|epoch| epoch.fetch_and_op(1, (0, 2), Op::Sum))?;
//! assert!(ticket < 3);
//! if world.rank() == 0 {
//!     assert_eq!(counters.local()?.as_slice()?, [0, 0, 3, 0]);
//! }
//! # Ok(()) }).unwrap().into_iter().for_each(Result::unwrap);
//! ```
//!
//! # Why it is sound
//!
//! - Every access is in an [`Epoch`], which holds a lock on the ranks that it reaches. A reference
//!   into a window comes only from [`Local`], which holds its rank's exclusive lock. So no peer reads
//!   or writes while such a reference lives.
//! - Epochs that share a lock may write the same elements at once. Those are plain data, which is
//!   copied and never referred to, so they then hold some mix of what was written.
//! - A blocking operation returns once its own buffer is free, and a request owns its buffer.
//! - The buffer is given back only when every rank has freed the window. If that fails, it is leaked.

mod control;
mod epoch;
mod exposed;
#[doc(hidden)]
pub mod raw;

use std::fmt;
use std::mem::ManuallyDrop;

use gpu_attr::Attributes;

pub use self::epoch::{At, Epoch};
use self::raw::{Lock, RawWindow};
use crate::request::Held;
use crate::{BufferMut, Communicator, Error, ErrorKind, Request, Result};

type Bytes = rankwire_core::Buffer<Attributes>;

/// A buffer on each rank, which all of them can reach. See [`Communicator::window`].
///
/// Dropping it [frees](Self::free) it, and so waits for the other ranks, unless the thread is
/// panicking.
pub struct Window<B: BufferMut + Send + 'static> {
    raw: RawWindow,
    /// `None` once freeing has been tried.
    buffer: Option<ManuallyDrop<Held<B>>>,
    /// Where the elements lie, if the CPU can use them.
    on_host: Option<(usize, usize)>,
}

impl Communicator {
    /// Makes a window of each rank's buffer. It is a collective, and lengths and kinds may differ.
    ///
    /// The ranks of a node read and write a [`SharedBuffer`](crate::SharedBuffer) directly. Other
    /// memory is reached through its owner, on a thread of its own if the owner is computing.
    pub fn window<B: BufferMut + Send + 'static>(&self, buffer: B) -> Result<Window<B>> {
        let mut buffer = ManuallyDrop::new(Held::new(buffer, B::IS_INLINE));
        let loan = buffer.get().lend_mut();
        let span = loan.as_ref().ok().map(|loan| *loan.span()).filter(|span| !span.is_device());
        let on_host = span.map(|span| (span.address(), span.len() / size_of::<B::Element>()));
        // A failure here may have been a success elsewhere, so the buffer is leaked then.
        let raw = RawWindow::over(self, Some((loan, size_of::<B::Element>())), None, |_| None)?;
        Ok(Window { raw, buffer: Some(buffer), on_host })
    }
}

impl<B: BufferMut + Send + 'static> Window<B> {
    /// The number of elements that a rank has in the window.
    pub fn len_at(&self, rank: usize) -> Result<usize> {
        self.raw.extent(rank).map(|(bytes, _)| bytes / size_of::<B::Element>())
    }

    /// Opens an epoch at one rank, in which no other has access there.
    pub fn lock(&mut self, rank: usize) -> Result<Epoch<'_, B::Element>> {
        self.raw.lock(rank, Some(Lock::Exclusive)).map(|()| Epoch::new(&self.raw, Some(rank)))
    }

    /// Opens an epoch at one rank, in which other ranks may have such epochs too.
    pub fn lock_shared(&mut self, rank: usize) -> Result<Epoch<'_, B::Element>> {
        self.raw.lock(rank, Some(Lock::Shared)).map(|()| Epoch::new(&self.raw, Some(rank)))
    }

    /// As [`lock_shared`](Self::lock_shared), at every rank.
    pub fn lock_all(&mut self) -> Result<Epoch<'_, B::Element>> {
        self.raw.lock_all(true).map(|()| Epoch::new(&self.raw, None))
    }

    /// Runs `body` in an epoch at every rank. It is a collective: no rank's operations start before
    /// all have called it, and it returns once all of theirs have taken effect.
    pub fn fence<R>(
        &mut self,
        body: impl FnOnce(&Epoch<'_, B::Element>) -> Result<R>,
    ) -> Result<R> {
        self.raw.ranks().barrier()?;
        let outcome = self.lock_all().and_then(|epoch| {
            let value = body(&epoch);
            epoch.end().and(value)
        });
        let met = self.raw.ranks().barrier();
        outcome.and_then(|value| met.map(|()| value))
    }

    /// Waits until no rank has an epoch here, and lends this rank's own buffer.
    pub fn local(&mut self) -> Result<Local<'_, B>> {
        self.raw.lock(self.raw.ranks().rank(), Some(Lock::Exclusive))?;
        Ok(Local { window: self })
    }

    /// [`lock`](Self::lock) for a task. End the epoch with [`end_async`](Epoch::end_async).
    pub async fn lock_async(&mut self, rank: usize) -> Result<Epoch<'_, B::Element>> {
        self.raw.retry(|raw| raw.try_lock(rank, Lock::Exclusive)).await?;
        Ok(Epoch::new(&self.raw, Some(rank)))
    }

    /// [`lock_shared`](Self::lock_shared) for a task.
    pub async fn lock_shared_async(&mut self, rank: usize) -> Result<Epoch<'_, B::Element>> {
        self.raw.retry(|raw| raw.try_lock(rank, Lock::Shared)).await?;
        Ok(Epoch::new(&self.raw, Some(rank)))
    }

    /// [`lock_all`](Self::lock_all) for a task.
    pub async fn lock_all_async(&mut self) -> Result<Epoch<'_, B::Element>> {
        self.raw.retry(RawWindow::try_lock_all).await?;
        Ok(Epoch::new(&self.raw, None))
    }

    /// [`local`](Self::local) for a task.
    pub async fn local_async(&mut self) -> Result<Local<'_, B>> {
        self.raw.retry(|raw| raw.try_lock(raw.ranks().rank(), Lock::Exclusive)).await?;
        Ok(Local { window: self })
    }

    /// A request that ends once this rank has had `count` [signals](Epoch::put_with_signal) in all.
    pub fn signalled(&self, count: u64) -> Request<()> {
        self.raw.await_signals(count)
    }

    /// The handle by which [kernels](crate::kernel) put into the window and wait for signals. The
    /// first call is a collective, and every rank's buffer must be CUDA device memory.
    ///
    /// Kernels take no locks, and their signals are counted apart from [`signalled`](Self::signalled).
    /// They must have ended before their rank frees the window.
    pub fn for_kernels(&mut self) -> Result<crate::kernel::KernelWindow> {
        self.raw.for_kernels()
    }

    /// Waits until every rank has called it, and gives the buffer back.
    pub fn free(mut self) -> Result<B> {
        let buffer = self.buffer.take().expect("only this and a drop take it");
        self.raw.free().map(|()| ManuallyDrop::into_inner(buffer).into_inner())
    }
}

impl<B: BufferMut + Send + 'static> Drop for Window<B> {
    fn drop(&mut self) {
        let freed = self.buffer.take().filter(|_| !std::thread::panicking());
        match freed.map(|buffer| self.raw.free().map(|()| buffer)) {
            Some(Ok(buffer)) => drop(ManuallyDrop::into_inner(buffer)),
            Some(Err(error)) => tracing::warn!("a window's memory is leaked: {error}"),
            None => {}
        }
    }
}

impl<B: BufferMut + Send + 'static> fmt::Debug for Window<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(self.raw.ranks()).finish()
    }
}

/// A rank's own buffer, while no other rank has access to it.
pub struct Local<'a, B: BufferMut + Send + 'static> {
    window: &'a mut Window<B>,
}

impl<B: BufferMut + Send + 'static> Local<'_, B> {
    /// The buffer, such as for a kernel, which must end before this value is dropped.
    pub fn buffer(&self) -> &B {
        self.window.buffer.as_ref().expect("the window has not been freed").peek()
    }

    /// The elements. It fails for device memory, which the CPU cannot read.
    pub fn as_slice(&self) -> Result<&[B::Element]> {
        // SAFETY: they are the buffer's, on the host, and the exclusive lock keeps all ranks away.
        self.elements().map(|elements| unsafe { &*elements })
    }

    /// As [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [B::Element]> {
        // SAFETY: as above, and the buffer was lent for writing.
        self.elements().map(|elements| unsafe { &mut *elements })
    }

    fn elements(&self) -> Result<*mut [B::Element]> {
        let refuse = |text: &str| Error::new(ErrorKind::Unsupported, text);
        let on_gpu = || {
            refuse("the CPU cannot access device memory; use `buffer`, or an epoch at this rank")
        };
        let (address, len) = self.window.on_host.ok_or_else(on_gpu)?;
        let start = std::ptr::with_exposed_provenance_mut::<B::Element>(address);
        let start = if len == 0 { std::ptr::dangling_mut() } else { start };
        if !start.is_aligned() {
            return Err(refuse(
                "the buffer is not aligned for its elements; use an epoch at this rank",
            ));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(start, len))
    }
}

impl<B: BufferMut + Send + 'static> Drop for Local<'_, B> {
    fn drop(&mut self) {
        // Nothing was started, so only a failure of the whole job can show here.
        let _ = self.window.raw.unlock(self.window.raw.ranks().rank());
    }
}

impl<B: BufferMut + Send + 'static> fmt::Debug for Local<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Local").field(&self.window).finish()
    }
}
