//! Anonymous host pages that can be pinned without touching anyone else's memory.

use std::ptr;

use rankwire_core::Fault;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed, page-aligned host memory, unmapped on drop.
pub(crate) struct Pages {
    mapping: usize,
    mapping_len: usize,
    address: usize,
    len: usize,
}

impl Pages {
    /// Maps at least `len` bytes, and at least one page. Large ranges ask for huge pages.
    pub fn new(len: usize) -> Result<Self, Fault> {
        let refused = |why: &dyn std::fmt::Display| {
            Fault::Gpu(format!("cannot map {len} bytes of host memory for staging: {why}"))
        };
        if len > isize::MAX as usize {
            return Err(refused(&"no address space is that large"));
        }
        let page = rustix::param::page_size();
        let len = len.max(1).next_multiple_of(page);
        let align = if len >= HUGE_PAGE { HUGE_PAGE.max(page) } else { page };
        let mapping_len = len + (align - page);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), mapping_len, access, MapFlags::PRIVATE) };
        let start = start.map_err(|errno| refused(&errno))?;
        let mapping = start.expose_provenance();
        let address = mapping.next_multiple_of(align);
        if len >= HUGE_PAGE {
            // SAFETY: the range is ours and this advice keeps its contents. Refusal costs only speed.
            let _ = unsafe { madvise(start.with_addr(address), len, Advice::LinuxHugepage) };
        }
        Ok(Self { mapping, mapping_len, address, len })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// The length, a whole number of pages.
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its owner has stopped using it.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.mapping), self.mapping_len) };
    }
}
