//! A range of memory lent to the library. This module is the crate's only `unsafe` code.
#![allow(unsafe_code)]

mod blocks;
mod copy;

use self::blocks::copy_blocks;
pub use self::copy::copy_bytes;
use crate::Run;

/// A lent range of memory. `A` is what the shell knows of it; the core only passes that on.
#[derive(Clone, Copy, Debug)]
pub struct Span<A> {
    address: usize,
    len: usize,
    /// A whole word: copying padding in odd pieces stalls the CPU.
    is_device: usize,
    attributes: A,
}

impl<A: Copy> Span<A> {
    /// Lends `len` bytes at `address`, whose provenance must be exposed.
    ///
    /// # Safety
    /// Until every operation given this span or a part of it has been reported finished, the
    /// range stays allocated and nobody else writes it. A span that is written to must be
    /// writable, and nobody else reads it. Unless `is_device`, the CPU can access the range.
    /// Of a span that is used only in a laid-out [`Buffer`](crate::Buffer), others may read and
    /// write the bytes that the layout does not pick.
    #[inline]
    pub unsafe fn new(address: usize, len: usize, is_device: bool, attributes: A) -> Self {
        Self { address, len, is_device: is_device.into(), attributes }
    }

    /// A span of no bytes.
    #[inline]
    pub fn empty(attributes: A) -> Self {
        Self { address: 0, len: 0, is_device: 0, attributes }
    }

    /// Becomes a copy of a span that has just been made. One wide load of two fresh words would stall
    /// until all earlier stores, such as those of the last message, have reached the cache.
    #[inline(always)]
    pub(crate) fn set_from(&mut self, other: &Self) {
        // SAFETY: it reads through a reference.
        let word = |word: &usize| unsafe { std::ptr::read_volatile(word) };
        (self.address, self.len) = (word(&other.address), word(&other.len));
        (self.is_device, self.attributes) = (word(&other.is_device), other.attributes);
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the span has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the range must be kept from code that knows only host memory.
    #[inline]
    pub fn is_device(&self) -> bool {
        self.is_device != 0
    }

    /// What the range was classified as.
    #[inline]
    pub fn attributes(&self) -> &A {
        &self.attributes
    }

    /// The `len` bytes from `offset`. Panics if they are not inside the span.
    #[inline]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "part outside its span");
        Self { address: self.address + offset, len, ..*self }
    }

    /// The bytes of a host span. Panics on device memory.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        assert!(!self.is_device(), "CPU read of device memory");
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: `new`'s caller keeps the range alive, unchanged and readable by the CPU.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }

    /// Copies another host span into the start of this one. They may overlap, since C programs pass
    /// their own block of one buffer as the other in place of `MPI_IN_PLACE`.
    #[inline(always)]
    pub fn copy_from(&self, from: Self) {
        if from.len == 0 || from.address == self.address {
            return;
        }
        assert!(!(self.is_device() | from.is_device()), "CPU copy of device memory");
        assert!(from.len <= self.len, "write past the end of a span");
        let to: *mut u8 = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: `new`'s callers lent both ranges, and this one for writing.
        unsafe { copy_bytes(std::ptr::with_exposed_provenance(from.address), to, from.len) }
    }

    /// Writes `bytes` at the start of a host span. Panics on device memory or if they do not fit.
    #[inline(always)]
    pub fn write(&self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        assert!(!self.is_device(), "CPU write to device memory");
        assert!(bytes.len() <= self.len, "write past the end of a span");
        let start: *mut u8 = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: `new`'s caller lent the range for writing and to us alone, so `bytes` is elsewhere.
        unsafe {
            match bytes.len() {
                // One or two numbers are not worth a call.
                len @ 8..=16 => {
                    start.copy_from_nonoverlapping(bytes.as_ptr(), 8);
                    start.add(len - 8).copy_from_nonoverlapping(bytes.as_ptr().add(len - 8), 8);
                }
                len => copy_bytes(bytes.as_ptr(), start, len),
            }
        }
    }

    /// Lets `fill` write a span of staging memory.
    pub(crate) fn fill(&self, fill: impl FnOnce(&mut [u8])) {
        assert!(!self.is_device() && self.len > 0, "only host memory is filled");
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: `new`'s caller lent the range for writing and to us alone.
        fill(unsafe { std::slice::from_raw_parts_mut(start, self.len) })
    }

    /// Copies a run's blocks out of a host span. Panics if they leave it or `packed`.
    pub(crate) fn gather(&self, run: Run, packed: &mut [u8]) {
        let own = self.first_block(run, packed.len());
        let packed = packed[run.packed..].as_mut_ptr();
        // SAFETY: the blocks lie in both ranges, and those of the span are lent to us.
        unsafe { copy_blocks(packed, run.packed_stride as isize, own, run.stride, run) }
    }

    /// Copies a run's blocks into a host span. Panics if they leave it or `packed`.
    pub(crate) fn scatter(&self, run: Run, packed: &[u8]) {
        let own = self.first_block(run, packed.len());
        let packed = packed[run.packed..].as_ptr();
        // SAFETY: the blocks lie in both ranges, and those of the span are lent to us for writing.
        unsafe { copy_blocks(own, run.stride, packed, run.packed_stride as isize, run) }
    }

    /// Checks a run that a layout made, whose arithmetic therefore cannot overflow.
    fn first_block(&self, run: Run, packed_len: usize) -> *mut u8 {
        assert!(!self.is_device(), "CPU access to device memory");
        let last = run.offset + (run.count - 1) as isize * run.stride;
        let packed_end = run.packed + (run.count - 1) * run.packed_stride + run.block;
        let end = run.offset.max(last) as usize + run.block;
        assert!(run.offset.min(last) >= 0 && end <= self.len && packed_end <= packed_len);
        std::ptr::with_exposed_provenance_mut(self.address + run.offset as usize)
    }
}
