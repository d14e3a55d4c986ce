//! Touches the user's memory: buffers and contexts, named by their addresses.

use crate::gpu::{self, Allocation};

/// The kinds of memory that the provider tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Memory that no GPU driver owns.
    Host,
    /// A GPU's device memory.
    Device,
    /// Level Zero host memory.
    UsmHost,
    /// Level Zero shared or HIP managed memory.
    UsmShared,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Host, Self::Device, Self::UsmHost, Self::UsmShared];

    /// The kind's name in `FI_STRICT_REFUSE` and in reports of broken rules.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Device => "device",
            Self::UsmHost => "usm-host",
            Self::UsmShared => "usm-shared",
        }
    }
}

/// Memory that the user has lent to the provider.
#[derive(Clone, Copy)]
pub(crate) struct Lent {
    address: usize,
    len: usize,
}

impl Lent {
    /// # Safety
    /// The memory stays valid for as long as it is used through this value, and writable if it
    /// is written. libfabric asks that of the caller of each operation.
    pub unsafe fn new<T>(start: *const T, len: usize) -> Self {
        Self { address: start.expose_provenance(), len }
    }

    pub fn address(self) -> usize {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { address: self.address + offset, len }
    }

    /// Appends the bytes to `into`. `allocation` is the one that they lie in, if any.
    pub fn read(self, allocation: Option<&Allocation>, into: &mut Vec<u8>) {
        let start = into.len();
        into.resize(start + self.len, 0);
        // SAFETY: the source is lent, and the target is the `len` bytes just added.
        unsafe { copy(allocation, into[start..].as_mut_ptr(), self.pointer(), self.len) }
    }

    pub fn write(self, allocation: Option<&Allocation>, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: the target is lent, and the source is as long.
        unsafe { copy(allocation, self.pointer(), bytes.as_ptr(), self.len) }
    }

    fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

/// # Safety
/// Both ranges are valid and apart.
unsafe fn copy(allocation: Option<&Allocation>, to: *mut u8, from: *const u8, len: usize) {
    match allocation {
        _ if len == 0 => {}
        // SAFETY: passed on from the caller.
        Some(allocation) => unsafe { gpu::copy(allocation, to, from, len) },
        // SAFETY: passed on from the caller.
        None => unsafe { to.copy_from_nonoverlapping(from, len) },
    }
}

/// Whether every page of a range is mapped.
pub(crate) fn is_mapped(address: usize, len: usize) -> bool {
    let slack = address % rustix::param::page_size();
    let page = std::ptr::without_provenance_mut(address - slack);
    // SAFETY: an asynchronous `msync` changes nothing, and fails on a hole in the range.
    unsafe { libc::msync(page, len.saturating_add(slack), libc::MS_ASYNC) == 0 }
}
