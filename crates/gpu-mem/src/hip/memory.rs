//! HIP allocations, and mappings of other processes' allocations.

use std::sync::Arc;

use gpu_attr::{Attributes, MemoryKind};
use hip_sys::*;
use rankwire_core::Fault;

use super::gpu::HipGpu;
use crate::Refusal;
use crate::backend::{Memory, Ticket};

/// Giving it back waits for all of its device's streams.
pub(super) struct Owned {
    address: usize,
    give_back: unsafe extern "C" fn(usize) -> Status,
    gpu: Arc<HipGpu>,
}

impl Memory for Owned {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and this is the call that undoes the one that gave it.
        let result = self.gpu.call("free memory", |_| unsafe { (self.give_back)(self.address) });
        if let Err(fault) = result {
            tracing::warn!("GPU memory was not given back: {fault}");
        }
    }
}

/// Memory with any contents. The CPU and a running stream see each other's writes to pinned memory.
pub(super) fn allocate(gpu: Arc<HipGpu>, kind: MemoryKind, len: usize) -> Result<Owned, Fault> {
    let mut address = 0;
    // SAFETY: the output is ours.
    gpu.call(&format!("allocate {len} bytes of {kind} memory"), |hip| unsafe {
        match kind {
            MemoryKind::HipDevice => (hip.hipMalloc)(&mut address, len),
            MemoryKind::HipManaged => (hip.hipMallocManaged)(&mut address, len, hipMemAttachGlobal),
            MemoryKind::HipPinned => (hip.hipHostMalloc)(
                &mut address,
                len,
                hipHostMallocPortable | hipHostMallocCoherent,
            ),
            _ => hipErrorNotSupported,
        }
    })?;
    let give_back =
        if kind == MemoryKind::HipPinned { gpu.hip.hipHostFree } else { gpu.hip.hipFree };
    Ok(Owned { address, give_back, gpu })
}

pub(super) fn export(gpu: &HipGpu, memory: &Attributes) -> Result<Ticket, Refusal> {
    if memory.kind() != MemoryKind::HipDevice {
        return Err(Refusal::new("HIP cannot share managed or pinned memory", ""));
    }
    if memory.id().is_none() {
        return Err(Refusal::new("the buffer does not lie in one allocation of HIP's", ""));
    }
    let (mut handle, mut ticket) = (IpcHandle([0; 64]), [0; size_of::<Ticket>()]);
    // SAFETY: the output is ours, and the runtime checks the address.
    gpu.call("make an IPC handle", |hip| unsafe {
        (hip.hipIpcGetMemHandle)(&mut handle, memory.base())
    })
    .map_err(|fault| Refusal::new("the driver refused to export the allocation", fault))?;
    ticket[..handle.0.len()].copy_from_slice(&handle.0);
    Ok(ticket)
}

/// # Safety
/// `ticket` came from [`export`], and the allocation outlives the mapping's use.
pub(super) unsafe fn map(gpu: Arc<HipGpu>, ticket: &Ticket, len: usize) -> Result<Owned, Refusal> {
    const REFUSED: &str = "the driver refused to map the peer's memory";
    let (handle, mut address) = (IpcHandle(std::array::from_fn(|index| ticket[index])), 0);
    // SAFETY: the output is ours, and the caller vouches for the handle.
    gpu.call("open an IPC handle", |hip| unsafe {
        (hip.hipIpcOpenMemHandle)(&mut address, handle, hipIpcMemLazyEnablePeerAccess)
    })
    .map_err(|fault| Refusal::new(REFUSED, fault))?;
    let mapping = Owned { address, give_back: gpu.hip.hipIpcCloseMemHandle, gpu };
    // If an earlier allocation is still mapped at that address, the runtime keeps its size.
    match gpu_attr::query(std::ptr::without_provenance(address), len) {
        Ok(_) => Ok(mapping),
        Err(error) => Err(Refusal::new(REFUSED, error)),
    }
}
