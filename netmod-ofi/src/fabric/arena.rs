//! The memory of the packet buffers, which we and the provider use in turns.

use std::ops::Range;
use std::ptr::null_mut;

use rankwire_core::Fault;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Zeroed pages that become resident as they are used.
pub(crate) struct Arena {
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to this value and to no thread.
unsafe impl Send for Arena {}

impl Arena {
    pub fn new(len: usize) -> Result<Self, Fault> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) };
        let start = start.map_err(|error| {
            Fault::Transport(format!("cannot map {len} bytes of packet buffers: {error}"))
        })?;
        Ok(Self { start: start.cast(), len })
    }

    pub fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    /// No receive is posted for any of `range`.
    #[inline]
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is mapped, and the provider does not write it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No operation is posted for any of `range`.
    #[inline]
    pub unsafe fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is mapped, and the provider does not touch it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No operation is posted for the source or the target.
    pub unsafe fn copy(&mut self, from: Range<usize>, to: usize) {
        assert!(from.start <= from.end && from.end.max(to + from.len()) <= self.len);
        // SAFETY: both ranges are mapped, and the provider touches neither.
        unsafe { self.start.add(from.start).copy_to(self.start.add(to), from.len()) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: this is the mapping from `new`, and its owner has closed the endpoint.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
