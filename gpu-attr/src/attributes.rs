//! What is known of an allocation.

use std::num::NonZeroU64;

use crate::{Backend, Error, MemoryKind};

const NO_DEVICE: u32 = u32::MAX;

/// What a driver says of the allocation that holds a range. It is true until that is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    base: usize,
    size: usize,
    context: usize,
    id: Option<NonZeroU64>,
    device: u32,
    kind: MemoryKind,
}

impl Attributes {
    /// Plain host memory, of which nothing more is known.
    pub const HOST: Self = Self::new(MemoryKind::Host, None, 0, 0, None, 0);

    /// For allocators that know the answer without asking. An id of 0 counts as none.
    #[doc(hidden)]
    pub const fn new(
        kind: MemoryKind,
        device: Option<u32>,
        base: usize,
        size: usize,
        id: Option<u64>,
        context: usize,
    ) -> Self {
        let id = if let Some(id) = id { NonZeroU64::new(id) } else { None };
        let device = if let Some(device) = device { device } else { NO_DEVICE };
        Self { base, size, context, id, device, kind }
    }

    /// How the memory was allocated.
    #[inline]
    pub const fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The backend that owns the memory; `None` for plain host memory.
    #[inline]
    pub const fn backend(&self) -> Option<Backend> {
        self.kind.backend()
    }

    /// Whether the memory must be kept from a transport that knows only host memory.
    #[inline]
    pub const fn is_device(&self) -> bool {
        self.kind.is_device()
    }

    /// The device's ordinal within its backend, if the memory belongs to one.
    #[inline]
    pub const fn device(&self) -> Option<u32> {
        if self.device == NO_DEVICE { None } else { Some(self.device) }
    }

    /// The address of the allocation's first byte; 0 for plain host memory.
    #[inline]
    pub const fn base(&self) -> usize {
        self.base
    }

    /// The allocation's size in bytes; 0 for plain host memory.
    #[inline]
    pub const fn size(&self) -> usize {
        self.size
    }

    /// A number that no other allocation of this backend has had or will have in this process.
    ///
    /// Addresses are reused after a free, so caches must be keyed by this. Where it is `None`,
    /// nothing about the memory may be cached.
    #[inline]
    pub fn id(&self) -> Option<u64> {
        self.id.map(NonZeroU64::get)
    }

    /// The raw handle (`CUcontext`, `ze_context_handle_t`) of the owning context; 0 if none.
    /// HIP has no contexts, so there it is only a number that differs from device to device.
    #[inline]
    pub const fn context(&self) -> usize {
        self.context
    }

    /// Whether the allocation holds all `len > 0` bytes at `start`.
    #[inline]
    pub(crate) fn holds(&self, start: usize, len: usize) -> bool {
        len <= self.size.saturating_sub(start.wrapping_sub(self.base))
    }

    /// Passes these attributes on if the allocation holds all `len` bytes at `start`.
    pub(crate) fn holding(self, start: usize, len: usize) -> Result<Self, Error> {
        let offset = start.wrapping_sub(self.base);
        let available = self.size.saturating_sub(offset);
        if len <= available {
            Ok(self)
        } else {
            Err(Error::OutOfBounds { kind: self.kind, start, len, available })
        }
    }
}
