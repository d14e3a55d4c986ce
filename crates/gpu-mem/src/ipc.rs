//! Mapping one process's GPU memory into another.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::{fmt, ptr};

use gpu_attr::{Attributes, Backend};
use rankwire_core::Span;

use crate::backend::{DRIVERS, Memory, Ticket};
use crate::{Device, Uuid};

/// The size of a [`Handle`].
pub const HANDLE_LEN: usize = 128;

/// Why memory cannot be shared with another process.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Refusal {
    /// A lower-case clause that users read.
    pub reason: &'static str,
    /// The driver's own words, or nothing.
    pub details: String,
}

impl Refusal {
    pub(crate) fn new(reason: &'static str, details: impl ToString) -> Self {
        Self { reason, details: details.to_string() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.details.as_str() {
            "" => f.write_str(self.reason),
            details => write!(f, "{} ({details})", self.reason),
        }
    }
}

/// Describes a whole allocation to another process on this node, in plain bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub [u8; HANDLE_LEN]);

impl Handle {
    const BACKEND: usize = 0;
    const NEEDS_FD: usize = 1;
    const SIZE: usize = 8;
    const UUID: usize = 16;
    pub(crate) const TICKET: usize = 32;

    pub(crate) fn new(device: &Device, size: usize, ticket: &Ticket, needs_fd: bool) -> Self {
        let index = DRIVERS.iter().position(|(backend, _)| *backend == device.backend());
        let mut bytes = [0; HANDLE_LEN];
        bytes[Self::BACKEND] = index.map_or(0, |index| index as u8 + 1);
        bytes[Self::NEEDS_FD] = needs_fd.into();
        bytes[Self::SIZE..Self::UUID].copy_from_slice(&(size as u64).to_le_bytes());
        bytes[Self::UUID..Self::TICKET].copy_from_slice(&device.uuid().0);
        bytes[Self::TICKET..].copy_from_slice(ticket);
        Self(bytes)
    }

    /// The backend that can open it, or `None` if these bytes are no handle.
    pub fn backend(&self) -> Option<Backend> {
        let index = usize::from(self.0[Self::BACKEND]).checked_sub(1)?;
        DRIVERS.get(index).map(|(backend, _)| *backend)
    }

    /// Whether the export came with a descriptor, which [`Mapping::open`] then needs.
    pub fn needs_fd(&self) -> bool {
        self.0[Self::NEEDS_FD] != 0
    }

    /// The size of the allocation.
    pub fn size(&self) -> usize {
        u64::from_le_bytes(self.field(Self::SIZE)) as usize
    }

    /// The GPU that the allocation lies on.
    pub fn uuid(&self) -> Uuid {
        Uuid(self.field(Self::UUID))
    }

    pub(crate) fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }
}

/// What a peer needs to map an allocation.
#[derive(Debug)]
pub struct Export {
    /// Travels as bytes.
    pub handle: Handle,
    /// Travels by the operating system's means, and may be closed once the peer has its copy.
    pub fd: Option<OwnedFd>,
}

/// Exports the whole allocation around some live memory. A buffer inside it lies as far from
/// [`Mapping::address`] as it does from [`Attributes::base`].
pub fn export(memory: &Attributes) -> Result<Export, Refusal> {
    if memory.backend().is_none() {
        return Err(Refusal::new("plain host memory has no GPU handle", ""));
    }
    let device = Device::of(memory)
        .map_err(|fault| Refusal::new("the buffer's GPU cannot be opened", fault))?;
    let (ticket, fd) = device.0.export(memory)?;
    Ok(Export { handle: Handle::new(&device, memory.size(), &ticket, fd.is_some()), fd })
}

/// Another process's allocation, unmapped on drop. Unmapping may wait for the GPU's other work.
pub struct Mapping {
    memory: Box<dyn Memory>,
    len: usize,
    attributes: Attributes,
}

impl Mapping {
    /// Maps an allocation that another process exported, for copies run by `device`.
    /// `fd` is this process's copy of [`Export::fd`], and may be closed afterwards.
    ///
    /// # Safety
    /// `handle` came from [`export`] of the driver's own attributes for a live allocation. Once the
    /// exporter has freed that, nothing is done with the mapping but to drop it.
    pub unsafe fn open(
        device: &Device,
        handle: &Handle,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Self, Refusal> {
        if handle.backend() != Some(device.backend()) {
            let details = format!("{device:?} got a handle for {:?}", handle.backend());
            return Err(Refusal::new("the two buffers belong to different GPU backends", details));
        }
        if handle.needs_fd() && fd.is_none() {
            return Err(Refusal::new("the allocation's file descriptor did not arrive", ""));
        }
        let len = handle.size();
        // SAFETY: the caller does not use the mapping beyond the allocation's life.
        let memory = unsafe { device.0.clone().map(&handle.field(Handle::TICKET), len, fd) }?;
        Self::new(device, memory, len)
    }

    pub(crate) fn new(
        device: &Device,
        memory: Box<dyn Memory>,
        len: usize,
    ) -> Result<Self, Refusal> {
        let (address, unknown) = (memory.address(), "the driver does not know its own mapping");
        let found = gpu_attr::query(ptr::with_exposed_provenance(address), 1)
            .map_err(|error| Refusal::new(unknown, error))?;
        if found.backend().is_none() {
            return Err(Refusal::new(unknown, ""));
        }
        // The driver names the exporter's GPU, on which this process may have no context.
        let (ordinal, context) = (Some(device.ordinal()), device.context());
        let attributes = Attributes::new(found.kind(), ordinal, address, len, found.id(), context);
        Ok(Self { memory, len, attributes })
    }

    /// Where the allocation's first byte lies in this process.
    pub fn address(&self) -> usize {
        self.memory.address()
    }

    /// The size of the allocation.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Describes the mapping as memory of the device that opened it.
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// Lends the whole mapping.
    ///
    /// # Safety
    /// As for [`Span::new`], in both processes.
    pub unsafe fn span(&self) -> Span<Attributes> {
        // SAFETY: the caller keeps the range alive, and the CPU is kept from it.
        unsafe { Span::new(self.address(), self.len, true, self.attributes) }
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes mapped at {:#x}", self.len, self.address())
    }
}
