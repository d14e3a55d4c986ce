//! A range of memory lent to the library. This is the crate's only `unsafe` code.
#![allow(unsafe_code)]

/// A lent range of memory. `A` is what the shell knows of it; the core only passes that on.
#[derive(Clone, Copy, Debug)]
pub struct Span<A> {
    address: usize,
    len: usize,
    is_device: bool,
    attributes: A,
}

impl<A: Copy> Span<A> {
    /// Lends `len` bytes at `address`, whose provenance must be exposed.
    ///
    /// # Safety
    /// Until every operation given this span or a part of it has been reported finished, the
    /// range stays allocated and nobody else writes it. A span that is written to must be
    /// writable, and nobody else reads it. Unless `is_device`, the CPU can access the range.
    #[inline]
    pub unsafe fn new(address: usize, len: usize, is_device: bool, attributes: A) -> Self {
        Self { address, len, is_device, attributes }
    }

    /// A span of no bytes.
    #[inline]
    pub fn empty(attributes: A) -> Self {
        Self { address: 0, len: 0, is_device: false, attributes }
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
        self.is_device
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
        assert!(!self.is_device, "CPU read of device memory");
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: `new`'s caller keeps the range alive, unchanged and readable by the CPU.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }

    /// Writes `bytes` at the start of a host span. Panics on device memory or if they do not fit.
    #[inline]
    pub fn write(&self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        assert!(!self.is_device, "CPU write to device memory");
        assert!(bytes.len() <= self.len, "write past the end of a span");
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: `new`'s caller lent the range for writing and to us alone, so `bytes` is elsewhere.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) }
    }
}
