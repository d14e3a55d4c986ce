//! `MPI_Alloc_mem`, whose memory the other ranks of the node can map.

use std::collections::BTreeMap;
use std::sync::Mutex;

use rankwire::SharedBuffer;

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
use crate::registry::lock;

/// Shared memory is backed at once, which a program that asks for far more than it touches would feel.
const LARGEST_SHARED: usize = 256 << 20;

/// Each takes one of the mappings that the kernel allows a process.
const MOST_SHARED: usize = 4096;

/// Smaller allocations get this many bytes. They gain only as windows, so a program that makes many
/// gets the rest from the heap.
const SMALLEST: usize = 4 << 10;
const MOST_FOR_SMALL: usize = 256;

/// So many freed ones are kept, since making one takes several system calls.
const MOST_SPARE: usize = 16;

struct Shared {
    by_address: BTreeMap<usize, SharedBuffer<u8>>,
    /// Each has [`SMALLEST`] bytes.
    spare: Vec<SharedBuffer<u8>>,
}

static SHARED: Mutex<Shared> =
    Mutex::new(Shared { by_address: BTreeMap::new(), spare: Vec::new() });

fn shared(size: usize) -> Option<*mut libc::c_void> {
    let most = if size < SMALLEST { MOST_FOR_SMALL } else { MOST_SHARED };
    ((1..=LARGEST_SHARED).contains(&size) && lock(&SHARED).by_address.len() < most).then_some(())?;
    let spare = lock(&SHARED).spare.pop_if(|_| size <= SMALLEST);
    let mut buffer = spare.or_else(|| SharedBuffer::new(size.max(SMALLEST)).ok())?;
    let memory = buffer.as_mut_ptr().cast::<libc::c_void>();
    lock(&SHARED).by_address.insert(memory.expose_provenance(), buffer);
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
    let mut shared = lock(&SHARED);
    match shared.by_address.remove(&base.address()) {
        Some(it) if it.len() == SMALLEST && shared.spare.len() < MOST_SPARE => {
            shared.spare.push(it)
        }
        Some(_) => drop(shared),
        // SAFETY: the caller promised that it came from `alloc_mem`.
        None => unsafe { libc::free(std::ptr::with_exposed_provenance_mut(base.address())) },
    }
    Ok(())
}
