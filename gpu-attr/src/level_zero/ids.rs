//! Decides whether a driver's allocation ids can be trusted.
//!
//! Level Zero promises only that an id identifies a live allocation. Some drivers return the
//! address, so ids are passed on only from a driver that has been seen to count them up. Intel's
//! cuts small allocations from a pool and gives them all the pool's id, which is withheld too.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;

use level_zero_sys::*;

use super::classify::{Properties, properties};
use super::registry::Context;
use crate::MemoryKind;

// Our id is the context's serial number, then the kind, then the driver's id.
const DRIVER_BITS: u32 = 40;
const KIND_BITS: u32 = 2;
const SERIAL_BITS: u32 = u64::BITS - DRIVER_BITS - KIND_BITS;

/// Twice the largest allocation that Intel's driver takes from a pool.
const UNPOOLED: usize = 4 << 20;

pub(super) struct Ids {
    serial: u64,
    /// Per kind, since drivers pool each on its own.
    counts_up: [OnceLock<bool>; 3],
}

impl Ids {
    pub fn new(serial: u64) -> Self {
        Self { serial, counts_up: Default::default() }
    }

    /// An id for the allocation that will not be given out again, if there can be one.
    pub fn unique(
        &self,
        context: &Context,
        found: &Properties,
        extent: Range<usize>,
    ) -> Option<u64> {
        // All ones is what Intel's driver says when it gave the allocation no number.
        let is_number = found.id >> DRIVER_BITS == 0 && found.id != u64::from(u32::MAX);
        if !is_number || self.serial >> SERIAL_BITS != 0 {
            return None;
        }
        if extent.len() < UNPOOLED && is_pooled(context, found, extent) {
            return None;
        }
        let kind = match found.kind {
            MemoryKind::LevelZeroHost => 0,
            MemoryKind::LevelZeroShared => 1,
            _ => 2,
        };
        let trusted = match self.counts_up[kind].get() {
            Some(trusted) => *trusted,
            None => {
                let trusted = counts_up(context, found)?;
                *self.counts_up[kind].get_or_init(|| trusted)
            }
        };
        trusted.then_some((self.serial << KIND_BITS | kind as u64) << DRIVER_BITS | found.id)
    }
}

/// Whether a byte next to the allocation has the same id.
fn is_pooled(context: &Context, found: &Properties, extent: Range<usize>) -> bool {
    [extent.end, extent.start.wrapping_sub(1)].into_iter().any(|neighbour| {
        properties(context, neighbour).is_ok_and(|it| it.is_some_and(|it| it.id == found.id))
    })
}

/// Allocates and frees three times over; `None` if there is no memory for that now.
fn counts_up(context: &Context, like: &Properties) -> Option<bool> {
    let sample = || {
        let memory = allocate(context, like)?;
        let found = properties(context, memory.addr());
        // SAFETY: the allocation is ours, and no device has been told of it.
        unsafe { (context.platform.ze.zeMemFree)(context.handle, memory) };
        Some((found.ok()??.id, memory.addr() as u64))
    };
    let samples = [sample()?, sample()?, sample()?];
    let rises = samples.is_sorted_by(|earlier, later| earlier.0 < later.0);
    Some(rises && samples.iter().all(|(id, address)| id != address))
}

fn allocate(context: &Context, like: &Properties) -> Option<*mut c_void> {
    let (ze, handle, mut memory) = (context.platform.ze, context.handle, null_mut());
    let host = ze_host_mem_alloc_desc_t {
        stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC,
        ..Default::default()
    };
    let device = ze_device_mem_alloc_desc_t {
        stype: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
        ..Default::default()
    };
    // SAFETY: a registered context is alive, and the device is the one that it just named.
    let code = unsafe {
        match like.kind {
            MemoryKind::LevelZeroHost => {
                (ze.zeMemAllocHost)(handle, &host, UNPOOLED, 0, &mut memory)
            }
            MemoryKind::LevelZeroShared => {
                (ze.zeMemAllocShared)(handle, &device, &host, UNPOOLED, 0, like.device, &mut memory)
            }
            _ => (ze.zeMemAllocDevice)(handle, &device, UNPOOLED, 0, like.device, &mut memory),
        }
    };
    (code == ZE_RESULT_SUCCESS).then_some(memory)
}
