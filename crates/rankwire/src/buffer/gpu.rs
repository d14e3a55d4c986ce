//! Typed memory from a GPU's driver.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;
use gpu_attr::MemoryKind;
use gpu_mem::Allocation;

use super::view::Extent;
use super::{Buffer, BufferMut, GpuView, GpuViewMut, Lend, LendMut, Loan};
use crate::{Device, Error, ErrorKind, Result, Stream};

/// The bytes of `len` elements.
#[inline]
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    const { assert!(size_of::<T>() > 0, "elements must have a size") };
    const { assert!(align_of::<T>() <= 64, "elements may be aligned to 64 bytes at most") };
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        let element = std::any::type_name::<T>();
        Error::invalid(format!("{len} elements of {element} are more than any memory holds"))
    })
}

/// Elements in device, managed, pinned or USM memory, from [`Device::alloc`].
///
/// Kernels reach it by its [`address`](Self::address). Name their stream with
/// [`set_stream`](Self::set_stream), or wait for them before the buffer is sent, received or read.
/// Dropping it may wait for the GPU's other work.
pub struct GpuBuffer<T> {
    allocation: Allocation,
    stream: Option<Stream>,
    element: PhantomData<T>,
}

impl<T: Pod> GpuBuffer<T> {
    pub(crate) fn new(device: &Device, kind: MemoryKind, len: usize) -> Result<Self> {
        let allocation =
            Allocation::new(&device.0, kind, bytes_of::<T>(len)?).map_err(Error::of_fault)?;
        Ok(Self { allocation, stream: None, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.allocation.len() / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.allocation.is_empty()
    }

    /// The kind of memory.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.attributes().kind()
    }

    /// The address of the first element, for kernels.
    pub fn address(&self) -> usize {
        self.allocation.address()
    }

    /// Makes every later use of the buffer wait for the work that is by then queued on `stream`.
    pub fn set_stream(&mut self, stream: impl Into<Stream>) {
        self.stream = Some(stream.into());
    }

    /// Copies `elements` in, from index `start`, and waits for the copy.
    pub fn write(&mut self, start: usize, elements: &[T]) -> Result<()> {
        self.await_stream()?;
        let bytes = bytemuck::cast_slice(elements);
        self.allocation.write(bytes_of::<T>(start)?, bytes).map_err(Error::of_fault)
    }

    /// Fills `elements`, from index `start`, and waits for the copy.
    pub fn read(&self, start: usize, elements: &mut [T]) -> Result<()> {
        self.await_stream()?;
        let bytes = bytemuck::cast_slice_mut(elements);
        self.allocation.read(bytes_of::<T>(start)?, bytes).map_err(Error::of_fault)
    }

    /// Copies all elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = bytemuck::zeroed_vec(self.len());
        self.read(0, &mut elements).map(|()| elements)
    }

    /// A part of the buffer, to send.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<GpuView<'_, T>> {
        Ok(GpuView(self.extent().part(range)?))
    }

    /// A part of the buffer, to receive into.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<GpuViewMut<'_, T>> {
        Ok(GpuViewMut(self.extent().part(range)?))
    }

    /// Waits for the device's queued work, then lends the elements to the CPU.
    ///
    /// It fails for device memory, which the CPU cannot read.
    pub fn on_host(&self) -> Result<&[T]> {
        // SAFETY: `for_cpu` vouches for the range, which our borrow keeps from being received into.
        self.for_cpu().map(|start| unsafe { std::slice::from_raw_parts(start, self.len()) })
    }

    /// As [`on_host`](Self::on_host), for writing.
    pub fn on_host_mut(&mut self) -> Result<&mut [T]> {
        // SAFETY: `for_cpu` vouches for the range, and our borrow is unique.
        self.for_cpu().map(|start| unsafe { std::slice::from_raw_parts_mut(start, self.len()) })
    }

    /// The start of the elements, which the CPU can access and no kernel is using.
    fn for_cpu(&self) -> Result<*mut T> {
        use MemoryKind::{CudaManaged, CudaPinned, LevelZeroHost, LevelZeroShared};
        let kind = self.kind();
        if !matches!(kind, CudaManaged | CudaPinned | LevelZeroHost | LevelZeroShared) {
            let text =
                format!("the CPU cannot access {kind} memory; copy it with `read` or `write`");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.await_stream()?;
        self.allocation.device().synchronize().map_err(Error::of_fault)?;
        Ok(std::ptr::with_exposed_provenance_mut(self.address()))
    }

    fn await_stream(&self) -> Result<()> {
        self.stream.as_ref().map_or(Ok(()), Stream::synchronize)
    }

    #[inline]
    fn extent(&self) -> Extent<'_, T> {
        // SAFETY: the allocation holds these elements for as long as it is borrowed.
        unsafe {
            Extent::new(
                self.address(),
                self.len(),
                self.allocation.attributes(),
                self.stream.as_ref(),
            )
        }
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        netmod_shm::take_back(self.allocation.attributes());
    }
}

impl<T: Pod> Buffer for GpuBuffer<T> {
    type Element = T;
}

impl<T: Pod> BufferMut for GpuBuffer<T> {}

impl<T: Pod> Lend for GpuBuffer<T> {
    #[inline]
    fn lend(&self) -> Result<Loan> {
        self.extent().lend()
    }
}

impl<T: Pod> LendMut for GpuBuffer<T> {
    #[inline]
    fn lend_mut(&mut self) -> Result<Loan> {
        self.lend()
    }
}

impl<T> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GpuBuffer").field(&self.allocation).finish()
    }
}
