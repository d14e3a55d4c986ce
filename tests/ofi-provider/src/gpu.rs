//! Finds and copies the memory of whichever GPU driver owns it.

use ofi_sys::{FI_HMEM_ROCR, fi_hmem_iface};

use crate::memory::Kind;
use crate::{hip, level_zero};

/// Two are equal only if they are the same allocation, even at the same address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Allocation {
    /// The one that it must be registered under.
    pub interface: fi_hmem_iface,
    pub kind: Kind,
    /// The device's place in the driver's list; host memory has none.
    pub ordinal: Option<i32>,
    pub end: usize,
    pub id: u64,
}

/// The allocation that has `address` in it.
pub fn find(address: usize) -> Option<Allocation> {
    level_zero::find(address).or_else(|| hip::find(address))
}

/// Copies between host memory and `allocation`, and waits.
///
/// # Safety
/// Both ranges are valid and apart.
pub unsafe fn copy(allocation: &Allocation, to: *mut u8, from: *const u8, len: usize) {
    let copy = if allocation.interface == FI_HMEM_ROCR { hip::copy } else { level_zero::copy };
    // SAFETY: passed on from the caller.
    unsafe { copy(allocation, to, from, len) }
}
