//! Blocks of pinned memory for streams and kernels, recycled because a free waits for the GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpu_attr::MemoryKind;
use rankwire_core::Fault;

use super::gpu::HipGpu;
use super::memory::{Owned, allocate};
use crate::Relay;
use crate::backend::{Gpu, Memory};

/// Smaller blocks are cut from allocations of this size, which are kept for good.
const SHEET: usize = 1 << 20;
/// The bytes of larger spare blocks that [`trim`] leaves.
const KEPT: usize = 256 << 20;

/// A block's size and device.
type Class = (usize, u32);
/// A block's address, and the allocation that it lies in.
type Part = (usize, Arc<Owned>);

/// It is never locked during a call of the runtime.
fn spares() -> MutexGuard<'static, BTreeMap<Class, Vec<Part>>> {
    static SPARES: Mutex<BTreeMap<Class, Vec<Part>>> = Mutex::new(BTreeMap::new());
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Block {
    class: Class,
    part: Part,
}

impl Block {
    pub fn take(gpu: &Arc<HipGpu>, len: usize) -> Result<Self, Fault> {
        let size = match len.max(64).next_power_of_two() {
            small @ ..=SHEET => small,
            large => len.next_multiple_of(large / 8),
        };
        let class = (size, gpu.ordinal());
        if let Some(part) = spares().get_mut(&class).and_then(Vec::pop) {
            return Ok(Self { class, part });
        }
        let whole = Arc::new(allocate(gpu.clone(), MemoryKind::HipPinned, size.max(SHEET))?);
        let part = |offset| (whole.address() + offset, whole.clone());
        spares().entry(class).or_default().extend((size..SHEET).step_by(size).map(part));
        Ok(Self { class, part: part(0) })
    }
}

impl Relay for Block {
    fn address(&self) -> usize {
        self.part.0
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        spares().entry(self.class).or_default().push(self.part.clone());
    }
}

pub(super) fn trim() {
    let (mut bytes, mut freed_after_the_lock) = (0, Vec::new());
    for (&(size, _), parts) in spares().range_mut((SHEET, 0)..) {
        let kept = parts.len().min((KEPT - bytes) / size);
        bytes += kept * size;
        freed_after_the_lock.extend(parts.drain(kept..));
    }
}
