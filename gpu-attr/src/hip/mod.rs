//! Classifies HIP memory. What is public here is for rankwire's own crates.

mod classify;
mod runtime;

pub(crate) use classify::query;
pub(crate) use runtime::is_possible;
pub use runtime::{load, watch};

use crate::{Description, MemoryKind};

pub(crate) const DESCRIPTION: Description = Description {
    name: "HIP",
    mpi_name: "rocm",
    hmem_interface: 2,
    device_memory: MemoryKind::HipDevice,
    managed_memory: MemoryKind::HipManaged,
    host_memory: MemoryKind::HipPinned,
};

/// What stands for a device's context, since HIP has none. It is never 0.
pub const fn context_of(ordinal: u32) -> usize {
    ordinal as usize + 1
}
