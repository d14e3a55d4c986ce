//! Test data, and host memory that can be lent to a transport.

use gpu_attr::Attributes;
use rankwire_core::Span;

/// `len` bytes that differ from seed to seed.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // Repeating a block is fast in a debug build, and a prime length hides no misplaced chunk.
    let mut block = vec![0; len.min(4099)];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut bytes = block.repeat(len.div_ceil(4099));
    bytes.truncate(len);
    bytes
}

/// Buffers that last until this is dropped.
#[derive(Default)]
pub(crate) struct Memory(Vec<*mut [u8]>);

impl Memory {
    /// # Safety
    /// The span is not used after this value is dropped.
    pub unsafe fn lend(&mut self, bytes: Vec<u8>) -> Span<Attributes> {
        let buffer = Box::into_raw(bytes.into_boxed_slice());
        self.0.push(buffer);
        // SAFETY: the buffer is writable host memory that only the span reaches.
        unsafe { Span::new(buffer.expose_provenance(), buffer.len(), false, Attributes::HOST) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for &buffer in &self.0 {
            // SAFETY: it came from `Box::into_raw`, and its span is no longer used.
            drop(unsafe { Box::from_raw(buffer) });
        }
    }
}
