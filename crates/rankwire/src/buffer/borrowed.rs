//! The buffers that a scope can take by value, because their memory outlives them.

use bytemuck::Pod;

use crate::layout::{LaidOut, Part, PartMut};
use crate::{Buffer, GpuView, GpuViewMut};

/// A buffer that only borrows its memory, as a [`Scope`](crate::Scope) needs.
///
/// These are references to buffers; the views of this crate, `cudarc` and `ndarray`; the parts from
/// [`split`](crate::layout::split); and a [`LaidOut`] of any of those.
///
/// ```
/// use rankwire::layout::{LaidOut, Layout};
/// # let world = rankwire::init()?;
/// let (from, mut into) = (vec![1, 2, 3, 4], vec![0; 4]);
/// let even = Layout::of::<i32>().strided(2, 1, 2)?;
/// world.scope(|scope| {
///     scope.isend(&from[2..], 0, 7);
///     scope.irecv(LaidOut::new(&mut into, &even), 0, 7);
/// })?;
/// assert_eq!(into, [3, 0, 4, 0]);
/// # Ok::<(), rankwire::Error>(())
/// ```
///
/// A buffer that owns its memory would free it too early:
///
/// ```compile_fail,E0277
/// # use rankwire::layout::{LaidOut, Layout};
/// # let (world, even) = (rankwire::init().unwrap(), Layout::of::<i32>());
/// world.scope(|scope| {
///     scope.irecv(LaidOut::new(vec![0; 4], &even), 0, 7);
/// });
/// ```
///
/// The memory must outlive the scope:
///
/// ```compile_fail,E0597
/// # let world = rankwire::init().unwrap();
/// world.scope(|scope| {
///     let mut into = vec![0; 4];
///     scope.irecv(&mut into, 0, 7);
/// });
/// ```
///
/// And nothing else may use it until then:
///
/// ```compile_fail,E0499
/// # let world = rankwire::init().unwrap();
/// # let device = rankwire::Device::open(rankwire::Backend::Cuda, 0).unwrap();
/// let mut into = device.alloc::<i32>(4).unwrap();
/// world.scope(|scope| {
///     scope.irecv(into.slice_mut(..).unwrap(), 0, 7);
///     scope.irecv(into.slice_mut(..).unwrap(), 0, 7);
/// });
/// ```
#[diagnostic::on_unimplemented(
    message = "a scope cannot take `{Self}` by value",
    note = "pass a reference to it, or give it to the communicator's own `isend` or `irecv`"
)]
pub trait BorrowedBuffer: Buffer + Sealed {}

/// Moving or dropping the value leaves its memory in place and borrowed, for the type's lifetime.
pub(crate) trait Sealed {}

macro_rules! borrowed {
    ([$($generics:tt)*] $type:ty $(, $more:ty)*) => {
        impl<$($generics)*> BorrowedBuffer for $type {}
        impl<$($generics)*> Sealed for $type {}
        borrowed!([$($generics)*] $($more),*);
    };
    ([$($generics:tt)*]) => {};
}

borrowed!([B: Buffer + ?Sized] &B, &mut B);
borrowed!([B: BorrowedBuffer] LaidOut<B>);
borrowed!([T: Pod] GpuView<'_, T>, GpuViewMut<'_, T>, Part<'_, T>, PartMut<'_, T>);
#[cfg(feature = "cudarc-0_19")]
borrowed!([T: Pod] cudarc::driver::CudaView<'_, T>, cudarc::driver::CudaViewMut<'_, T>);
#[cfg(feature = "ndarray-0_17")]
borrowed!(
    [T: Pod, D: ndarray::Dimension] ndarray::ArrayView<'_, T, D>, ndarray::ArrayViewMut<'_, T, D>
);
