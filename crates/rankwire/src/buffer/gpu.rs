//! Typed memory from a GPU's driver.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::OnceLock;

use bytemuck::Pod;
use gpu_attr::{Attributes, Backend, MemoryKind, Placement};
use gpu_mem::Allocation;

use super::view::Extent;
use super::{Buffer, BufferMut, GpuView, GpuViewMut, Lend, LendMut, Loan};
use crate::stream::{Borrow, BorrowMut, Region, StreamBuffer, StreamBufferMut, keeper};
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

/// The bytes behind a [`GpuBuffer`], wherever they came from.
pub(crate) struct Memory {
    pub address: usize,
    pub len: usize,
    pub attributes: Attributes,
    /// `None` for plain host memory.
    pub device: Option<Device>,
    /// The id of the pool that it is from.
    pub pool: Option<u64>,
    /// Owns the bytes. It is called once, with the stream whose queued work may still use them.
    pub give_back: Option<Box<dyn FnOnce(Option<Stream>) + Send + Sync>>,
}

/// Elements in device, managed, pinned or USM memory from [`Device::alloc`], or in a
/// [`Pool`](crate::pool::Pool)'s memory.
///
/// It is an argument of `cudarc`'s kernels, and others reach it by its [`address`](Self::address).
/// Name their stream with [`set_stream`](Self::set_stream), or wait for them before the buffer is
/// sent, received, read or dropped. Unless it is a pool's, dropping it may wait for the GPU's other
/// work.
pub struct GpuBuffer<T> {
    memory: Memory,
    stream: OnceLock<Stream>,
    element: PhantomData<T>,
}

impl<T: Pod> GpuBuffer<T> {
    pub(crate) fn new(device: &Device, kind: MemoryKind, len: usize) -> Result<Self> {
        let len = bytes_of::<T>(len)?;
        let allocation = Allocation::new(&device.0, kind, len).map_err(Error::of_fault)?;
        let (address, attributes) = (allocation.address(), *allocation.attributes());
        let free = move |stream: Option<Stream>| {
            keeper::free_when_idle(move || {
                // CUDA's free waits for queued work by itself.
                if let Some(stream) = stream.filter(|it| it.backend() != Backend::Cuda) {
                    let _ = stream.synchronize();
                }
                netmod_shm::take_back(allocation.attributes());
            });
        };
        let (device, give_back) = (Some(device.clone()), Some(Box::new(free) as _));
        Ok(Self::wrap(Memory { address, len, attributes, device, pool: None, give_back }, None))
    }

    pub(crate) fn wrap(memory: Memory, stream: Option<Stream>) -> Self {
        Self {
            memory,
            stream: stream.map_or_else(OnceLock::new, OnceLock::from),
            element: PhantomData,
        }
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.memory.len / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.memory.len == 0
    }

    /// The kind of memory.
    pub fn kind(&self) -> MemoryKind {
        self.memory.attributes.kind()
    }

    /// The address of the first element, for kernels.
    pub fn address(&self) -> usize {
        self.memory.address
    }

    /// Makes every later use of the buffer, and its free, wait for the work that is by then queued
    /// on `stream`. A buffer without a stream gets that of its first stream call.
    ///
    /// If it had another stream, this waits for the work queued there, and fails if it cannot.
    pub fn set_stream(&mut self, stream: impl Into<Stream>) -> Result<()> {
        let stream = stream.into();
        if self.stream.get() != Some(&stream) {
            self.await_stream()?;
            self.stream = stream.into();
        }
        Ok(())
    }

    /// Copies `elements` in, from index `start`, and waits for the copy.
    pub fn write(&mut self, start: usize, elements: &[T]) -> Result<()> {
        self.slice_mut(..)?.write(start, elements)
    }

    /// Fills `elements`, from index `start`, and waits for the copy.
    pub fn read(&self, start: usize, elements: &mut [T]) -> Result<()> {
        self.extent().read(start, elements)
    }

    /// Copies all elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.slice(..)?.to_vec()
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
        let kind = self.kind();
        if kind.placement() == Placement::Device {
            let text =
                format!("the CPU cannot access {kind} memory; copy it with `read` or `write`");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.await_stream()?;
        self.memory.device.as_ref().map_or(Ok(()), Device::synchronize)?;
        Ok(std::ptr::with_exposed_provenance_mut(self.address()))
    }

    pub(crate) fn await_stream(&self) -> Result<()> {
        self.stream.get().map_or(Ok(()), Stream::synchronize)
    }

    #[inline]
    fn extent(&self) -> Extent<'_, T> {
        // SAFETY: the memory holds these elements for as long as it is borrowed.
        unsafe { Extent::new(self.address(), self.len(), &self.memory, &self.stream) }
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        if let Some(give_back) = self.memory.give_back.take() {
            let stream = self.stream.take();
            keeper::spare_service_thread(move || give_back(stream));
        }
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

impl<T: Pod> StreamBuffer for GpuBuffer<T> {}

impl<T: Pod> StreamBufferMut for GpuBuffer<T> {}

impl<T: Pod> Borrow for GpuBuffer<T> {
    fn borrow_on<'a>(&'a self, stream: &'a Stream) -> Result<Region<'a>> {
        self.extent().borrow_on(stream)
    }
}

impl<T: Pod> BorrowMut for GpuBuffer<T> {
    fn borrow_mut_on<'a>(&'a mut self, stream: &'a Stream) -> Result<Region<'a>> {
        Self::borrow_on(self, stream)
    }
}

impl<T> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Memory { len, attributes, address, .. } = &self.memory;
        write!(f, "GpuBuffer({len} bytes of {} memory at {address:#x})", attributes.kind())
    }
}
