//! The operations of the safe API, in the epoch that allows them.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::raw::{Place, RawWindow, Rule, Update, laid_out, update_by};
use crate::collective::{Number, Op, Reducer};
use crate::layout::Layout;
use crate::request::Held;
use crate::{Buffer, BufferMut, Error, Operation, RawBuffer, Request, Result};

/// Where an operation starts in a window. `(rank, index)` converts to it.
#[derive(Clone, Debug)]
pub struct At {
    rank: usize,
    index: usize,
    layout: Option<Layout>,
}

impl At {
    /// The bytes that a layout picks at a rank, with its origin at the element `index`.
    pub fn laid_out(rank: usize, index: usize, layout: &Layout) -> Self {
        Self { rank, index, layout: Some(layout.clone()) }
    }

    #[inline(always)]
    fn place<T>(&self, len: usize) -> Result<Place> {
        // An index too great for any window is reported as lying outside this one.
        let offset = self.index.saturating_mul(size_of::<T>()).min(isize::MAX as usize);
        self.layout.as_ref().map_or(Ok(Place::run(offset, len)), |it| laid_out(it, offset as isize))
    }
}

impl From<(usize, usize)> for At {
    #[inline(always)]
    fn from((rank, index): (usize, usize)) -> Self {
        Self { rank, index, layout: None }
    }
}

/// The time in which a rank has access to one rank's part of a window, or to all parts.
///
/// A put or an accumulate has taken effect once the epoch has been [flushed](Self::flush) or has
/// ended. Only one rank's accumulates on the same elements keep their order before that. Buffers
/// may be of any kind of memory, and may have [layouts](crate::layout). Any thread may call.
///
/// Dropping it ends it, and logs any error. [`end`](Self::end) gives the error instead.
pub struct Epoch<'a, T> {
    window: &'a RawWindow,
    /// `None` for all.
    rank: Option<usize>,
    element: PhantomData<fn(T) -> T>,
}

#[inline(always)]
fn bytes_in(buffer: &(impl Buffer + ?Sized)) -> Result<usize> {
    buffer.lend_spread().map(|loan| loan.len())
}

fn plain<T>(rule: Rule) -> Update {
    const { assert!(size_of::<T>() <= u16::MAX as usize, "the elements are too large to be atomic") };
    Update { rule, element: size_of::<T>() as u16 }
}

#[inline(always)]
fn combining<T: Number>(op: Op) -> Result<Update> {
    update_by(Reducer::<T>::from(op))
        .ok_or_else(|| Error::invalid(format!("{op:?} takes integers")))
}

fn old_value<T: Pod + Send, const N: usize>(request: Request<[T; N]>) -> Operation<T> {
    Operation::new(request, |request| Ok(request.wait()?.0[N - 1]))
}

impl<'a, T: Pod> Epoch<'a, T> {
    pub(super) fn new(window: &'a RawWindow, rank: Option<usize>) -> Self {
        Self { window, rank, element: PhantomData }
    }

    /// Starts an operation on `len` bytes, and waits until its buffers are free.
    #[inline(always)]
    fn blocking(
        &self,
        at: At,
        len: usize,
        start: impl FnOnce(usize, &Place) -> Result<()>,
    ) -> Result<()> {
        start(at.rank, &at.place::<T>(len)?)?;
        self.window.await_buffers(at.rank)
    }

    /// Starts an operation as a request that owns its buffer.
    fn owning<B: Buffer + Send>(
        &self,
        buffer: B,
        at: At,
        start: impl FnOnce(&mut B, usize, &Place) -> Result<()>,
    ) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let buffer = held.get();
        let started = bytes_in(buffer).and_then(|len| start(buffer, at.rank, &at.place::<T>(len)?));
        self.window.request_for(held, at.rank, started)
    }

    /// Copies a buffer into the window, and returns once the buffer may be changed.
    #[inline]
    pub fn put(&self, from: &(impl Buffer<Element = T> + ?Sized), at: impl Into<At>) -> Result<()> {
        // SAFETY: the buffer is borrowed until it is free, here and in the blocking calls below.
        self.blocking(at.into(), bytes_in(from)?, |rank, place| unsafe {
            self.window.put(from, rank, place)
        })
    }

    /// As [`put`](Self::put), and then signals the target, which sees the data once it has
    /// [had the signal](Self::signalled). It needs no flush.
    pub fn put_with_signal(
        &self,
        from: &(impl Buffer<Element = T> + ?Sized),
        at: impl Into<At>,
    ) -> Result<()> {
        let at = at.into();
        let rank = at.rank;
        self.put(from, at).and_then(|()| self.window.signal(rank))
    }

    /// Fills a buffer from the window.
    #[inline]
    pub fn get(
        &self,
        to: &mut (impl BufferMut<Element = T> + ?Sized),
        at: impl Into<At>,
    ) -> Result<()> {
        // SAFETY: as in `put`.
        self.blocking(at.into(), bytes_in(to)?, |rank, place| unsafe {
            self.window.get(to, rank, place)
        })
    }

    /// Combines a buffer into the window, atomically for each element.
    #[inline]
    pub fn accumulate(
        &self,
        from: &(impl Buffer<Element = T> + ?Sized),
        at: impl Into<At>,
        op: Op,
    ) -> Result<()>
    where
        T: Number,
    {
        let (update, old) = (combining::<T>(op)?, None::<&mut RawBuffer>);
        // SAFETY: as in `put`.
        let start =
            |rank, place: &_| unsafe { self.window.accumulate(update, from, old, rank, place) };
        self.blocking(at.into(), bytes_in(from)?, start)
    }

    /// Combines a value into one element atomically, and gives what that held before.
    #[inline]
    pub fn fetch_and_op(&self, value: T, at: impl Into<At>, op: Op) -> Result<T>
    where
        T: Number,
    {
        self.fetch(combining::<T>(op)?, &[value], at.into())
    }

    /// Reads one element atomically.
    pub fn load(&self, at: impl Into<At>) -> Result<T> {
        self.fetch(plain::<T>(Rule::Keep), &[], at.into())
    }

    /// Replaces one element atomically, and gives what it held before.
    pub fn swap(&self, value: T, at: impl Into<At>) -> Result<T> {
        self.fetch(plain::<T>(Rule::Replace), &[value], at.into())
    }

    /// As [`swap`](Self::swap), if the element has the bytes of `expected`.
    pub fn compare_and_swap(&self, expected: T, value: T, at: impl Into<At>) -> Result<T> {
        self.fetch(plain::<T>(Rule::CompareAndSwap), &[value, expected], at.into())
    }

    #[inline(always)]
    fn fetch(&self, update: Update, operand: &[T], at: At) -> Result<T> {
        let mut old = [T::zeroed()];
        // SAFETY: as in `put`.
        let start = |rank, place: &_| unsafe {
            self.window.accumulate(update, operand, Some(&mut old), rank, place)
        };
        self.blocking(at, size_of::<T>(), start).map(|()| old[0])
    }

    /// Starts [`put`](Self::put) as a request, which owns the buffer until it is free.
    pub fn iput<B: Buffer<Element = T> + Send + 'static>(
        &self,
        from: B,
        at: impl Into<At>,
    ) -> Request<B> {
        // SAFETY: the request keeps the buffer until it is free, here and below.
        self.owning(from, at.into(), |from, rank, place| unsafe {
            self.window.put(from, rank, place)
        })
    }

    /// Starts [`get`](Self::get) as a request, which owns the buffer until it is filled.
    pub fn iget<B: BufferMut<Element = T> + Send + 'static>(
        &self,
        to: B,
        at: impl Into<At>,
    ) -> Request<B> {
        // SAFETY: as in `iput`.
        self.owning(to, at.into(), |to, rank, place| unsafe { self.window.get(to, rank, place) })
    }

    /// Starts [`accumulate`](Self::accumulate) as a request, which owns the buffer until it is free.
    pub fn iaccumulate<B: Buffer<Element = T> + Send + 'static>(
        &self,
        from: B,
        at: impl Into<At>,
        op: Op,
    ) -> Request<B>
    where
        T: Number,
    {
        self.owning(from, at.into(), |from, rank, place| {
            // SAFETY: as in `iput`.
            unsafe {
                self.window.accumulate(
                    combining::<T>(op)?,
                    from,
                    None::<&mut RawBuffer>,
                    rank,
                    place,
                )
            }
        })
    }

    /// Starts [`fetch_and_op`](Self::fetch_and_op) as a request, which gives the value and then
    /// what the element held before.
    pub fn ifetch_and_op(&self, value: T, at: impl Into<At>, op: Op) -> Request<[T; 2]>
    where
        T: Number + Send,
    {
        self.start_fetch(combining::<T>(op), [value; 2], at.into())
    }

    /// Starts [`load`](Self::load).
    pub fn iload(&self, at: impl Into<At>) -> Operation<T>
    where
        T: Send,
    {
        old_value(self.start_fetch(Ok(plain::<T>(Rule::Keep)), [T::zeroed()], at.into()))
    }

    /// Starts [`swap`](Self::swap).
    pub fn iswap(&self, value: T, at: impl Into<At>) -> Operation<T>
    where
        T: Send,
    {
        old_value(self.start_fetch(Ok(plain::<T>(Rule::Replace)), [value; 2], at.into()))
    }

    /// Starts [`compare_and_swap`](Self::compare_and_swap).
    pub fn icompare_and_swap(&self, expected: T, value: T, at: impl Into<At>) -> Operation<T>
    where
        T: Send,
    {
        let update = Ok(plain::<T>(Rule::CompareAndSwap));
        old_value(self.start_fetch(update, [value, expected, value], at.into()))
    }

    /// The last of the `elements` gets the old value, and those before it are the operand.
    fn start_fetch<const N: usize>(
        &self,
        update: Result<Update>,
        elements: [T; N],
        at: At,
    ) -> Request<[T; N]>
    where
        T: Send,
    {
        let mut held = Held::new(elements, true);
        let (operand, mut old) = held.get().split_at_mut(N - 1);
        let started = update.and_then(|update| {
            let place = at.place::<T>(size_of::<T>())?;
            // SAFETY: as in `iput`.
            unsafe { self.window.accumulate(update, operand, Some(&mut old), at.rank, &place) }
        });
        self.window.request_for(held, at.rank, started)
    }

    /// [`put_with_signal`](Self::put_with_signal) for a task. It gives the buffer back. If it is
    /// dropped before its end, the put may be made without the signal.
    pub async fn put_with_signal_async<B: Buffer<Element = T> + Send + 'static>(
        &self,
        from: B,
        at: impl Into<At>,
    ) -> Result<B> {
        let at = at.into();
        let rank = at.rank;
        let (from, _) = self.iput(from, at).await?;
        self.window.signal(rank).map(|()| from)
    }

    /// Returns once every operation so far has taken effect.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        self.window.flush(self.rank)
    }

    /// Starts [`flush`](Self::flush) as a request.
    pub fn iflush(&self) -> Request<()> {
        self.window.start_flush(self.rank)
    }

    /// As [`Window::signalled`](super::Window::signalled).
    pub fn signalled(&self, count: u64) -> Request<()> {
        self.window.await_signals(count)
    }

    /// Flushes, and ends the epoch.
    pub fn end(self) -> Result<()> {
        std::mem::ManuallyDrop::new(self).unlock()
    }

    /// [`end`](Self::end) for a task. If it is dropped before the epoch's operations have taken
    /// effect, it blocks as dropping the epoch does.
    pub async fn end_async(self) -> Result<()> {
        let flushed = self.iflush().await;
        let Self { window, rank, .. } = *std::mem::ManuallyDrop::new(self);
        let unlocked = window.start_unlock(rank).await;
        Ok(flushed.and(unlocked).map(drop)?)
    }
}

impl<T> Epoch<'_, T> {
    fn unlock(&self) -> Result<()> {
        self.rank.map_or_else(|| self.window.unlock_all(), |rank| self.window.unlock(rank))
    }
}

impl<T> Drop for Epoch<'_, T> {
    fn drop(&mut self) {
        if let Err(error) = self.unlock() {
            tracing::warn!("{error}");
        }
    }
}

impl<T> fmt::Debug for Epoch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("rank", &self.rank).finish_non_exhaustive()
    }
}
