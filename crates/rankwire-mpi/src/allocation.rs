//! `MPI_Alloc_mem`, whose memory the other ranks of the node can map.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Mutex;

use rankwire::SharedBuffer;

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
use crate::registry::lock;

/// Shorter messages are never copied straight from their buffers. Shared memory is backed at once,
/// which a program that asks for far more than it touches would feel.
const SHARED_SIZES: RangeInclusive<usize> = 4 << 10..=256 << 20;

/// Each takes one of the mappings that the kernel allows a process.
const MOST_SHARED: usize = 4096;

/// By address.
static SHARED: Mutex<BTreeMap<usize, SharedBuffer<u8>>> = Mutex::new(BTreeMap::new());

fn shared(size: usize) -> Option<*mut libc::c_void> {
    let is_worthwhile = SHARED_SIZES.contains(&size) && lock(&SHARED).len() < MOST_SHARED;
    let mut buffer = is_worthwhile.then(|| SharedBuffer::<u8>::new(size))?.ok()?;
    let memory = buffer.as_mut_ptr().cast::<libc::c_void>();
    lock(&SHARED).insert(memory.expose_provenance(), buffer);
    Some(memory)
}

pub fn alloc_mem(size: i64, _info: Handle, base: Ptr<u8>) -> Result {
    ensure!(size >= 0, ERR_ARG, "the size {size} is negative");
    base.check()?;
    // SAFETY: any size may be asked for.
    let memory =
        shared(size as usize).unwrap_or_else(|| unsafe { libc::malloc(size.max(1) as usize) });
    ensure!(!memory.is_null(), ERR_NO_MEM, "there is no room for {size} bytes");
    base.cast().set(memory)
}

pub fn free_mem(base: Ptr<u8>) -> Result {
    let shared = lock(&SHARED).remove(&base.address());
    if shared.is_none() {
        // SAFETY: the caller promised that it came from `alloc_mem`.
        unsafe { libc::free(std::ptr::with_exposed_provenance_mut(base.address())) };
    }
    Ok(())
}
