//! Owned GPU memory of any kind.

use std::{fmt, ptr};

use gpu_attr::{Attributes, MemoryKind};
use rankwire_core::{Fault, Span};

use crate::Device;
use crate::backend::Memory;

/// Memory from a GPU's driver, freed on drop. Freeing may wait for the GPU's other work.
pub struct Allocation {
    memory: Box<dyn Memory>,
    address: usize,
    len: usize,
    attributes: Attributes,
    device: Device,
}

impl Allocation {
    /// Allocates `len` zeroed bytes of one of the device's kinds. `len` may be 0.
    pub fn new(device: &Device, kind: MemoryKind, len: usize) -> Result<Self, Fault> {
        if kind.backend() != Some(device.backend()) {
            return Err(Fault::Gpu(format!(
                "{device:?} cannot allocate {kind} memory; ask for one of its backend's kinds"
            )));
        }
        if isize::try_from(len).is_err() {
            return Err(Fault::Gpu(format!("{len} bytes are more than any allocation can hold")));
        }
        // Drivers refuse length 0, and an empty allocation should still have a kind.
        Self::wrap(device, device.0.clone().allocate(kind, len.max(1))?, len)
    }

    /// Allocates `len` bytes of ordinary device memory with any contents. On CUDA it queues no work,
    /// so it cannot wait behind a stream that shares a hardware queue and waits for the caller.
    pub fn for_scratch(device: &Device, len: usize) -> Result<Self, Fault> {
        Self::wrap(device, device.0.clone().allocate_scratch(len.max(1))?, len)
    }

    fn wrap(device: &Device, memory: Box<dyn Memory>, len: usize) -> Result<Self, Fault> {
        let address = memory.address();
        let attributes = gpu_attr::query(ptr::with_exposed_provenance(address), len.max(1))
            .map_err(|error| Fault::Gpu(format!("new GPU memory is unusable: {error}")))?;
        Ok(Self { memory, address, len, attributes, device: device.clone() })
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What [`gpu_attr::query`] says of this memory.
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// The device that it was allocated on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Lends the whole allocation.
    ///
    /// # Safety
    /// As for [`Span::new`].
    pub unsafe fn span(&self) -> Span<Attributes> {
        // SAFETY: the caller keeps the range alive, and the attributes say who can access it.
        unsafe { Span::new(self.address, self.len, self.attributes.is_device(), self.attributes) }
    }

    /// Copies `bytes` in at `offset`, and waits for that copy but for no other GPU work.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        let Some(to) = self.locate(offset, bytes.len())? else { return Ok(()) };
        // SAFETY: `locate` checked our range, and the slice is borrowed until the copy has ended.
        unsafe { self.device.0.copy_now(to, bytes.as_ptr().expose_provenance(), bytes.len()) }
    }

    /// Fills `bytes` from `offset`, and waits for that copy but for no other GPU work.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Fault> {
        let Some(from) = self.locate(offset, bytes.len())? else { return Ok(()) };
        // SAFETY: `locate` checked our range, and the slice is ours until the copy has ended.
        unsafe { self.device.0.copy_now(bytes.as_mut_ptr().expose_provenance(), from, bytes.len()) }
    }

    /// The address of a range inside the allocation, or `None` for an empty one.
    fn locate(&self, offset: usize, len: usize) -> Result<Option<usize>, Fault> {
        if offset > self.len || len > self.len - offset {
            return Err(Fault::Gpu(format!(
                "{len} bytes at offset {offset} do not fit an allocation of {} bytes",
                self.len
            )));
        }
        Ok((len > 0).then(|| self.memory.address() + offset))
    }
}

/// Copies `len > 0` bytes between a device's memory and any host memory, and waits for that copy
/// but for no other GPU work.
///
/// # Safety
/// Both ranges are allocated, and `to` may be written.
pub unsafe fn copy_now(device: &Device, to: usize, from: usize, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller's promise is the one asked for.
    unsafe { device.0.copy_now(to, from, len) }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of {} memory at {:#x}", self.len, self.attributes.kind(), self.address)
    }
}
