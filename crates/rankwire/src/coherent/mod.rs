//! Buffers with a copy on the host and on any GPUs, which know where their newest data is.
//!
//! ```
//! use rankwire::coherent::{Access, Coherent, Place};
//! use rankwire::{Backend, Device};
//!
//! let tile = Coherent::from(vec![1.0_f32; 1024]);
//! if Device::count(Backend::Cuda) > 0 {
//!     let gpu = Device::open(Backend::Cuda, 0)?;
//!     assert_eq!(tile.cost(&gpu, Access::Read), Some(4096)); // Asking moves nothing.
//!     let for_kernels = tile.read_on(&gpu)?.address();
//! }
//! assert!(tile.is_current(Place::Host));
//! # Ok::<(), rankwire::Error>(())
//! ```

mod copies;
mod messages;
mod sub_tile;
mod versions;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use self::copies::Copies;
pub use self::sub_tile::{Acquired, SubTile};
use self::versions::{Need, Site, Versions};
use crate::{Device, Error, GpuView, GpuViewMut, Result, Stream};

/// Where a copy lies. A `&Device` converts to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Place<'a> {
    /// In host memory.
    Host,
    /// In a GPU's device memory.
    Device(&'a Device),
}

impl<'a> From<&'a Device> for Place<'a> {
    fn from(device: &'a Device) -> Self {
        Self::Device(device)
    }
}

impl Place<'_> {
    fn site(self) -> Site {
        match self {
            Self::Host => Site::Host,
            Self::Device(gpu) => Site::Gpu { context: gpu.0.context(), device: gpu.0.handle() },
        }
    }
}

/// What a copy is acquired for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// To read it. Other current copies stay so.
    Read,
    /// To read and change it. It becomes the only current copy.
    Write,
    /// To replace every element, so the old ones are not brought.
    Overwrite,
}

/// One logical buffer. Each copy is made on first use, and is current if it has the newest version.
///
/// Acquiring blocks until the data is in place. Before a GPU's copy is read or replaced, the
/// buffer waits for the stream named by [`set_stream`](Self::set_stream), or else for all of that
/// GPU's work.
pub struct Coherent<T> {
    len: usize,
    /// Locked before `versions`.
    copies: Mutex<Copies<T>>,
    /// Shared with a receive that is under way.
    versions: Arc<Mutex<Versions>>,
}

impl<T: Pod> Coherent<T> {
    /// A buffer of `len` elements, with no data until it is overwritten or received into.
    pub fn new(len: usize) -> Result<Self> {
        let limit = isize::MAX as usize / size_of::<T>().max(1);
        if len > limit {
            return Err(Error::invalid(format!("{len} elements are more than any memory holds")));
        }
        Ok(Self::with_copies(len, Copies::new(len, Vec::new())))
    }

    fn with_copies(len: usize, copies: Copies<T>) -> Self {
        const { assert!(size_of::<T>() > 0, "elements must have a size") };
        Self { len, copies: Mutex::new(copies), versions: Arc::default() }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A number that rises with each write, overwrite and receive.
    pub fn version(&self) -> u64 {
        lock(&self.versions).newest()
    }

    /// How often the data has been copied from one place to another. Messages do not count.
    pub fn transfers(&self) -> u64 {
        lock(&self.versions).transfers()
    }

    /// Whether a place has the newest version.
    pub fn is_current<'a>(&self, place: impl Into<Place<'a>>) -> bool {
        lock(&self.versions).is_current(place.into().site())
    }

    /// The bytes that acquiring would copy, or `None` if it would fail because no copy is current.
    pub fn cost<'a>(&self, place: impl Into<Place<'a>>, access: Access) -> Option<usize> {
        match lock(&self.versions).need(place.into().site(), access)? {
            Need::Nothing => Some(0),
            Need::CopyFrom(_) => Some(self.bytes()),
        }
    }

    /// Names the stream of all kernels that use a GPU's copy, so that only it is waited for.
    ///
    /// It first waits for the work that may still use that copy.
    pub fn set_stream(&mut self, device: &Device, stream: impl Into<Stream>) -> Result<()> {
        unique(&mut self.copies).set_stream(device, stream.into())
    }

    /// Acquires the newest version on the host, to read.
    pub fn read(&self) -> Result<&[T]> {
        let elements = std::ptr::from_ref(self.bring(Place::Host)?.host());
        // SAFETY: a current copy is not moved, changed or freed without `&mut self`.
        Ok(unsafe { &*elements })
    }

    /// Acquires the newest version on a GPU, to read.
    pub fn read_on(&self, device: &Device) -> Result<GpuView<'_, T>> {
        let place = Place::Device(device);
        let buffer = std::ptr::from_ref(self.bring(place)?.gpu(place.site()));
        // SAFETY: as in `read`.
        unsafe { &*buffer }.slice(..)
    }

    /// Acquires the newest version on the host, to change.
    pub fn write(&mut self) -> Result<&mut [T]> {
        drop(self.bring(Place::Host)?);
        lock(&self.versions).written(Site::Host);
        Ok(unique(&mut self.copies).host_mut())
    }

    /// Acquires the newest version on a GPU, to change.
    pub fn write_on(&mut self, device: &Device) -> Result<GpuViewMut<'_, T>> {
        let place = Place::Device(device);
        drop(self.bring(place)?);
        lock(&self.versions).written(place.site());
        unique(&mut self.copies).gpu_mut(place.site()).slice_mut(..)
    }

    /// Acquires the host's copy to replace every element. It copies nothing.
    pub fn overwrite(&mut self) -> Result<Overwrite<'_, &mut [T]>> {
        let copies = unique(&mut self.copies);
        copies.allocate(Place::Host)?;
        Ok(Overwrite::begin(copies.host_mut(), &self.versions, Site::Host))
    }

    /// Acquires a GPU's copy to replace every element. It copies nothing.
    pub fn overwrite_on(&mut self, device: &Device) -> Result<Overwrite<'_, GpuViewMut<'_, T>>> {
        let (copies, place) = (unique(&mut self.copies), Place::Device(device));
        copies.allocate(place)?;
        let view = copies.gpu_mut(place.site()).slice_mut(..)?;
        Ok(Overwrite::begin(view, &self.versions, place.site()))
    }

    /// Makes a place current. It is marked so only after the bytes have arrived.
    fn bring(&self, place: Place<'_>) -> Result<MutexGuard<'_, Copies<T>>> {
        let mut copies = lock(&self.copies);
        let need = lock(&self.versions).need(place.site(), Access::Read);
        if let Need::CopyFrom(source) = need.ok_or_else(no_data)? {
            copies.allocate(place)?;
            copies.transfer(place.site(), source)?;
            lock(&self.versions).copied_to(place.site());
        }
        Ok(copies)
    }

    fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

/// The elements become the host's copy.
impl<T: Pod> From<Vec<T>> for Coherent<T> {
    fn from(elements: Vec<T>) -> Self {
        let buffer = Self::with_copies(elements.len(), Copies::new(elements.len(), elements));
        lock(&buffer.versions).written(Site::Host);
        buffer
    }
}

impl<T> fmt::Debug for Coherent<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Coherent({} elements, {:?})", self.len, lock(&self.versions))
    }
}

/// A copy that is being replaced. It dereferences to the elements, whose old values mean nothing.
///
/// If it is dropped without [`commit`](Self::commit), that copy is not current and the others are
/// as they were.
#[must_use = "the new elements count only once they are committed"]
#[derive(Debug)]
pub struct Overwrite<'a, V> {
    elements: V,
    versions: &'a Mutex<Versions>,
    site: Site,
}

impl<'a, V> Overwrite<'a, V> {
    fn begin(elements: V, versions: &'a Mutex<Versions>, site: Site) -> Self {
        lock(versions).spoiled(site);
        Self { elements, versions, site }
    }

    /// Says that every element is written, or will be by queued kernels. The copy becomes the only
    /// current one.
    pub fn commit(self) {
        lock(self.versions).written(self.site);
    }
}

impl<V> Deref for Overwrite<'_, V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.elements
    }
}

impl<V> DerefMut for Overwrite<'_, V> {
    fn deref_mut(&mut self) -> &mut V {
        &mut self.elements
    }
}

fn no_data() -> Error {
    Error::invalid(
        "no copy of the coherent buffer is current: it is new, or its only copy was spoiled by a \
         failed receive or an overwrite that was not committed; overwrite it or receive into it",
    )
}

/// The books change only after the bytes have, so a panic leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unique<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}
