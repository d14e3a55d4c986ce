//! A buffer of any kind of memory, which can be filled with a pattern and checked.

use std::fmt::{self, Display};
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, DevicePtr};
use rankwire::{GpuBuffer, MemoryKind, RawBuffer, SharedBuffer};

use crate::{Gpu, fail, pattern};

/// Where a buffer's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The heap.
    Host,
    /// A [`SharedBuffer`].
    SharedHost,
    /// A [`GpuBuffer`].
    Gpu(MemoryKind),
    /// A `CudaSlice`, which lies in the device's default pool.
    CudaSlice,
}

impl Kind {
    /// The kinds that need no GPU.
    pub const HOST: [Self; 2] = [Self::Host, Self::SharedHost];

    /// Whether it must be kept from a transport that knows only host memory.
    pub fn is_device(self) -> bool {
        !matches!(
            self,
            Self::Host
                | Self::SharedHost
                | Self::Gpu(MemoryKind::CudaPinned | MemoryKind::HipPinned)
        )
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("host"),
            Self::SharedHost => f.pad("shared-host"),
            Self::Gpu(kind) => kind.fmt(f),
            Self::CudaSlice => f.pad("cuda-slice"),
        }
    }
}

enum Memory {
    /// Words, so that any element is aligned.
    Host(Vec<u128>),
    Shared(SharedBuffer<u8>),
    Gpu(GpuBuffer<u8>),
    Slice(CudaSlice<u8>),
}

/// Bytes of any [`Kind`]. Ranges count bytes, and a pattern begins at the start of its range.
///
/// The test must not touch a range, through this value or another part, while it is in flight.
pub struct TestBuffer {
    memory: Arc<Mutex<Memory>>,
    address: usize,
    len: usize,
}

impl TestBuffer {
    /// Allocates `len` zeroed bytes. The kinds in [`Kind::HOST`] need no GPU.
    pub fn new(gpu: Option<&Gpu>, kind: Kind, len: usize) -> Self {
        let gpu = || gpu.expect("this kind needs a GPU");
        let mut memory = match kind {
            Kind::Host => Memory::Host(bytemuck::zeroed_vec(len.div_ceil(16))),
            Kind::SharedHost => Memory::Shared(SharedBuffer::new(len).unwrap()),
            Kind::Gpu(kind) => Memory::Gpu(gpu().device().alloc_kind(kind, len).unwrap()),
            Kind::CudaSlice => Memory::Slice(gpu().cuda_stream().alloc_zeros(len.max(1)).unwrap()),
        };
        let address = match &mut memory {
            Memory::Host(words) => words.as_mut_ptr().expose_provenance(),
            Memory::Shared(bytes) => bytes.as_mut_ptr().expose_provenance(),
            Memory::Gpu(buffer) => buffer.address(),
            Memory::Slice(slice) => {
                slice.stream().synchronize().unwrap();
                slice.device_ptr(slice.stream()).0 as usize
            }
        };
        Self { memory: Arc::new(Mutex::new(memory)), address, len }
    }

    /// Allocates `len` zeroed bytes on the heap.
    pub fn host(len: usize) -> Self {
        Self::new(None, Kind::Host, len)
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.address
    }

    /// A range to send or receive into. It keeps the memory alive.
    pub fn part(&self, range: impl RangeBounds<usize>) -> RawBuffer {
        self.part_of(range)
    }

    /// As [`Self::part`], seen as elements of `T`.
    pub fn part_of<T: Pod>(&self, range: impl RangeBounds<usize>) -> RawBuffer<T> {
        let range = self.locate(range);
        let start = std::ptr::with_exposed_provenance(self.address + range.start);
        // SAFETY: the range is inside memory that the owner keeps, and tests leave it alone.
        unsafe { RawBuffer::new(start, range.len() / size_of::<T>()) }
            .with_owner(Arc::clone(&self.memory))
    }

    /// Copies elements in from byte `at` on, and waits for the copy.
    pub fn write<T: Pod>(&self, at: usize, elements: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        let range = self.locate(at..at + bytes.len());
        match &mut *self.memory.lock().unwrap() {
            Memory::Host(words) => bytemuck::cast_slice_mut(words)[range].copy_from_slice(bytes),
            Memory::Shared(shared) => shared[range].copy_from_slice(bytes),
            Memory::Gpu(buffer) => buffer.write(at, bytes).unwrap(),
            Memory::Slice(_) if bytes.is_empty() => {}
            Memory::Slice(slice) => {
                let stream = Arc::clone(slice.stream());
                stream.memcpy_htod(bytes, &mut slice.slice_mut(range)).unwrap();
                stream.synchronize().unwrap();
            }
        }
    }

    /// Copies a range out, as elements of `T`.
    pub fn read<T: Pod>(&self, range: impl RangeBounds<usize>) -> Vec<T> {
        let range = self.locate(range);
        let mut elements = bytemuck::zeroed_vec(range.len() / size_of::<T>());
        self.read_into(range.start, bytemuck::cast_slice_mut(&mut elements));
        elements
    }

    fn read_into(&self, at: usize, bytes: &mut [u8]) {
        let range = at..at + bytes.len();
        match &*self.memory.lock().unwrap() {
            Memory::Host(words) => bytes.copy_from_slice(&bytemuck::cast_slice(words)[range]),
            Memory::Shared(shared) => bytes.copy_from_slice(&shared[range]),
            Memory::Gpu(buffer) => buffer.read(at, bytes).unwrap(),
            Memory::Slice(_) if bytes.is_empty() => {}
            Memory::Slice(slice) => {
                slice.stream().memcpy_dtoh(&slice.slice(range), bytes).unwrap();
                slice.stream().synchronize().unwrap();
            }
        }
    }

    /// Writes the seed's pattern over a range.
    pub fn fill(&self, range: impl RangeBounds<usize>, seed: u64) {
        let range = self.locate(range);
        for (at, piece) in pattern::pieces(seed, range.len()) {
            self.write(range.start + at, piece);
        }
    }

    /// Says where a range first differs from the seed's pattern.
    pub fn check(&self, range: impl RangeBounds<usize>, seed: u64) -> Result<(), String> {
        let (range, mut found) = (self.locate(range), Vec::new());
        for (at, piece) in pattern::pieces(seed, range.len()) {
            found.resize(piece.len(), 0);
            self.read_into(range.start + at, &mut found);
            if found != piece {
                let wrong = found.iter().zip(piece).take_while(|(is, want)| is == want).count();
                let (is, want, len) = (found[wrong], piece[wrong], range.len());
                return Err(format!("byte {} of {len} is {is}, not {want}", at + wrong));
            }
        }
        Ok(())
    }

    /// As [`Self::check`], but reports through [`fail`].
    pub fn expect(&self, range: impl RangeBounds<usize>, seed: u64, what: impl Display) {
        if let Err(difference) = self.check(range, seed) {
            fail(format_args!("{what}: {difference}"));
        }
    }

    fn locate(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last + 1,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        assert!(start <= end && end <= self.len, "{start}..{end} of {} bytes", self.len);
        start..end
    }
}
