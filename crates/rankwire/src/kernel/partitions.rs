//! The words by which a kernel marks partitions as ready.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::Result;
use crate::buffer::{Loan, Span};

/// The `rankwire_partitions` that a kernel takes by value, for `rankwire_pready`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelPartitions {
    ready: usize,
    count: usize,
}

/// A word for each partition, in pinned memory.
pub(crate) struct Marks {
    words: Box<dyn gpu_mem::Relay>,
    count: usize,
}

impl Marks {
    /// For kernels that reach `whole`.
    pub fn new(whole: &Span, count: usize) -> Result<Self> {
        Ok(Self { words: super::pinned(whole, count * size_of::<u32>())?, count })
    }

    pub fn handle(&self) -> KernelPartitions {
        KernelPartitions { ready: self.words.address(), count: self.count }
    }

    /// A partition of `whole`, if it has been marked since the last look.
    pub fn take(&self, whole: &Span, index: usize) -> Option<Loan> {
        let start = std::ptr::with_exposed_provenance::<AtomicU32>(self.words.address());
        // SAFETY: the memory has that many words, which a GPU writes whole.
        let word = &unsafe { std::slice::from_raw_parts(start, self.count) }[index];
        (word.load(Acquire) != 0).then(|| {
            word.store(0, Relaxed);
            let len = whole.len() / self.count;
            Loan { buffer: whole.part(index * len, len).into(), gate: None }
        })
    }
}
