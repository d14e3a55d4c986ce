//! The working memory of collectives, kept from one call to the next within bounds.

use bytemuck::{Pod, Zeroable};
use gpu_mem::{Allocation, Copies, Device};
use rankwire_core::Copier;

use crate::buffer::{Span, host_span};
use crate::{Error, ErrorKind, Result};

/// Plain memory past this is freed after use.
const HEAP_KEPT: usize = 32 << 20;
/// Pinned and device memory stay until the rank ends, since freeing them waits for the whole GPU.
/// Past these limits, plain memory stands in.
const PINNED_LIMIT: usize = 64 << 20;
const DEVICE_LIMIT: usize = 256 << 20;

/// The least that is asked of a driver, so that it is seldom asked.
const SMALLEST_FROM_DRIVER: usize = 256 << 10;
/// The most buffers of plain memory that are kept.
const HEAP_BUFFERS: usize = 64;

/// Plain memory is made of these, so that it suits any element.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Line([u8; 64]);

impl Line {
    /// Enough lines for `len` bytes.
    pub fn zeroed(len: usize) -> Vec<Self> {
        bytemuck::zeroed_vec(len.div_ceil(size_of::<Self>()))
    }
}

enum Owner {
    Heap(#[expect(dead_code, reason = "reached through the span")] Vec<Line>),
    /// The `Copies` that pinned it.
    Pinned,
    Device(Allocation),
}

/// A buffer of working memory. It must be kept until nothing uses its span.
pub(super) struct Scratch {
    pub span: Span,
    owner: Owner,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Owner::Device(allocation) = &self.owner {
            netmod_shm::take_back(allocation.attributes());
        }
    }
}

/// The buffers that no collective is using.
#[derive(Default)]
pub(super) struct ScratchStore {
    heap: Vec<Scratch>,
    heap_bytes: usize,
    from_drivers: Vec<Scratch>,
    /// The bytes made so far, whether in use or not.
    pinned_made: usize,
    device_made: usize,
}

impl ScratchStore {
    /// Plain host memory.
    #[inline]
    pub fn heap(&mut self, len: usize) -> Result<Scratch> {
        if let Some(buffer) = take_smallest(&mut self.heap, len, |_| true) {
            self.heap_bytes -= buffer.span.len();
            return Ok(buffer);
        }
        let len = if len < HEAP_KEPT { len.next_power_of_two() } else { len };
        let mut lines =
            bytemuck::try_zeroed_vec::<Line>(len.div_ceil(size_of::<Line>())).map_err(|()| {
                Error::new(
                    ErrorKind::Limit,
                    format!("cannot allocate {len} bytes of working memory"),
                )
            })?;
        let address = lines.as_mut_ptr().expose_provenance();
        // SAFETY: the buffer owns the lines, and its user keeps it while the span is in use.
        let span = unsafe { host_span(address, len) };
        Ok(Scratch { span, owner: Owner::Heap(lines) })
    }

    /// Host memory, which `copies` has pinned if the limit allows.
    pub fn pinned(&mut self, copies: &mut Copies, len: usize) -> Result<Scratch> {
        if let Some(buffer) = take_smallest(&mut self.from_drivers, len, |span| !span.is_device()) {
            return Ok(buffer);
        }
        // SAFETY: the copier and the store lie in one workshop, which every run keeps.
        let make = |len| unsafe { copies.staging(len) }.ok();
        match within_limit(&mut self.pinned_made, PINNED_LIMIT, len, make) {
            Some(span) => Ok(Scratch { span, owner: Owner::Pinned }),
            None => self.heap(len),
        }
    }

    /// Memory of a CUDA device that peers can map, if the limit and the device allow.
    pub fn device(&mut self, device: &Device, len: usize) -> Option<Scratch> {
        let is_there = |span: &Span| span.attributes().context() == device.context();
        take_smallest(&mut self.from_drivers, len, is_there).or_else(|| {
            let allocate = |len| Allocation::for_scratch(device, len).ok();
            let allocation = within_limit(&mut self.device_made, DEVICE_LIMIT, len, allocate)?;
            // SAFETY: the buffer owns the allocation, and its user keeps it while the span is in use.
            Some(Scratch { span: unsafe { allocation.span() }, owner: Owner::Device(allocation) })
        })
    }

    #[inline]
    pub fn give_back(&mut self, buffer: Scratch) {
        if !matches!(buffer.owner, Owner::Heap(_)) {
            return self.from_drivers.push(buffer);
        }
        if buffer.span.len() <= HEAP_KEPT {
            self.heap_bytes += buffer.span.len();
            self.heap.push(buffer);
        }
        while self.heap_bytes > HEAP_KEPT || self.heap.len() > HEAP_BUFFERS {
            self.heap_bytes -= self.heap.remove(0).span.len();
        }
    }
}

#[inline]
fn take_smallest(
    buffers: &mut Vec<Scratch>,
    len: usize,
    suits: impl Fn(&Span) -> bool,
) -> Option<Scratch> {
    let spans = buffers.iter().map(|buffer| &buffer.span).enumerate();
    let fitting = spans.filter(|(_, span)| span.len() >= len && suits(span));
    let (index, _) = fitting.min_by_key(|(_, span)| span.len())?;
    Some(buffers.remove(index))
}

/// Makes a buffer of at least `len` bytes and counts it, unless that would pass the limit.
fn within_limit<T>(
    made: &mut usize,
    limit: usize,
    len: usize,
    make: impl FnOnce(usize) -> Option<T>,
) -> Option<T> {
    let len = len.max(SMALLEST_FROM_DRIVER).next_power_of_two();
    (len <= limit - *made).then(|| make(len)).flatten().inspect(|_| *made += len)
}
