//! Level Zero allocations, and mappings of other processes' allocations.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use gpu_attr::level_zero::Context;
use gpu_attr::{Attributes, MemoryKind};
use level_zero_sys::*;
use rankwire_core::Fault;

use super::batch::Batch;
use super::gpu::ZeGpu;
use super::{check, fault};
use crate::Refusal;
use crate::backend::{Memory, Ticket};

/// The driver's handle starts with a descriptor, which means nothing to another process.
const FD_LEN: usize = size_of::<RawFd>();

fn exporters_number(ticket: &Ticket) -> RawFd {
    RawFd::from_ne_bytes(std::array::from_fn(|index| ticket[index]))
}

struct Usm {
    address: usize,
    is_mapping: bool,
    _context: Arc<Context>,
    gpu: Arc<ZeGpu>,
}

impl Memory for Usm {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Usm {
    fn drop(&mut self) {
        let ZeGpu { ze, context, .. } = *self.gpu;
        let pointer = with_exposed_provenance_mut(self.address);
        // SAFETY: the memory is ours, and whoever lent it out has waited for its copies.
        let result = unsafe {
            if self.is_mapping {
                check("zeMemCloseIpcHandle", (ze.zeMemCloseIpcHandle)(context, pointer))
            } else {
                check("zeMemFree", (ze.zeMemFree)(context, pointer))
            }
        };
        if let Err(fault) = result {
            tracing::warn!("GPU memory was not given back: {fault}");
        }
    }
}

pub(super) fn allocate(
    gpu: Arc<ZeGpu>,
    kind: MemoryKind,
    len: usize,
) -> Result<Box<dyn Memory>, Fault> {
    const ALIGNMENT: usize = 256;
    let held = gpu.hold()?;
    let ZeGpu { ze, context, device, .. } = *gpu;
    let on_host = &ze_host_mem_alloc_desc_t {
        stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC,
        ..Default::default()
    };
    let on_device = &ze_device_mem_alloc_desc_t {
        stype: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
        ..Default::default()
    };
    let export = ExportDescription::DMA_BUF;
    let for_export =
        &ze_device_mem_alloc_desc_t { pNext: (&raw const export).cast(), ..*on_device };
    let mut pointer = null_mut();
    let out = &raw mut pointer;
    // SAFETY: we hold the context, and the device is one of its own.
    let (call, code) = unsafe {
        match kind {
            MemoryKind::LevelZeroDevice => {
                let allocate =
                    |wanted| (ze.zeMemAllocDevice)(context, wanted, len, ALIGNMENT, device, out);
                // Memory for export is never cut from a pool, and so has an id of its own.
                let code = allocate(for_export);
                (
                    "zeMemAllocDevice",
                    if code == ZE_RESULT_SUCCESS { code } else { allocate(on_device) },
                )
            }
            MemoryKind::LevelZeroHost => {
                ("zeMemAllocHost", (ze.zeMemAllocHost)(context, on_host, len, ALIGNMENT, out))
            }
            MemoryKind::LevelZeroShared => (
                "zeMemAllocShared",
                (ze.zeMemAllocShared)(context, on_device, on_host, len, ALIGNMENT, device, out),
            ),
            _ => return Err(fault(format!("Level Zero cannot allocate {kind} memory"))),
        }
    };
    check(call, code)
        .map_err(|cause| fault(format!("cannot allocate {len} bytes of {kind} memory: {cause}")))?;
    let memory =
        Usm { address: pointer.expose_provenance(), is_mapping: false, _context: held, gpu };
    let mut batch = Batch::take(&memory.gpu)?;
    // SAFETY: the memory is new, and outlives the batch.
    unsafe { batch.zero(memory.address, len) }?;
    batch.run()?;
    Ok(Box::new(memory))
}

pub(super) fn export(gpu: &ZeGpu, memory: &Attributes) -> Result<(Ticket, OwnedFd), Refusal> {
    if memory.kind() != MemoryKind::LevelZeroDevice {
        return Err(Refusal::new("USM host and shared memory have no IPC handle", ""));
    }
    let refused = |cause: Fault| Refusal::new("the driver refused to export the allocation", cause);
    let _held = gpu.hold().map_err(refused)?;
    let (base, mut handle) = (with_exposed_provenance_mut(memory.base()), Default::default());
    // SAFETY: we hold the context, and the driver checks the address.
    let code = unsafe { (gpu.ze.zeMemGetIpcHandle)(gpu.context, base, &mut handle) };
    check("zeMemGetIpcHandle", code).map_err(refused)?;
    let mut ticket: Ticket = [0; size_of::<Ticket>()];
    ticket.iter_mut().zip(handle.data).for_each(|(slot, byte)| *slot = byte as u8);
    let number = exporters_number(&ticket);
    if number < 0 {
        return Err(refused(fault("its handle holds no file descriptor")));
    }
    // SAFETY: the driver keeps its descriptor open until the handle is put or the memory freed.
    let fd = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned();
    if let Some(put) = gpu.ze.zeMemPutIpcHandle {
        // SAFETY: we got the handle above. An older driver refuses, and closes it at the free.
        unsafe { put(gpu.context, handle) };
    }
    Ok((ticket, fd.map_err(|error| refused(fault(error)))?))
}

/// # Safety
/// `ticket` and `fd` came from [`export`], and the allocation outlives the mapping's use.
pub(super) unsafe fn map(
    gpu: Arc<ZeGpu>,
    ticket: &Ticket,
    fd: BorrowedFd<'_>,
) -> Result<Box<dyn Memory>, Refusal> {
    let refused = |cause: Fault| Refusal::new("the driver refused to map the peer's memory", cause);
    let held = gpu.hold().map_err(refused)?;
    // Intel's driver takes an unchanged number for the exporter's, and fetches whatever that process
    // has open under it by now.
    let is_same = fd.as_raw_fd() == exporters_number(ticket);
    let renumbered = is_same.then(|| fd.try_clone_to_owned()).transpose();
    let renumbered = renumbered.map_err(|error| refused(fault(error)))?;
    let fd = renumbered.as_ref().map_or(fd, AsFd::as_fd);
    let mut bytes = *ticket;
    bytes[..FD_LEN].copy_from_slice(&fd.as_raw_fd().to_ne_bytes());
    let handle = ze_ipc_mem_handle_t { data: std::array::from_fn(|index| bytes[index] as _) };
    let mut pointer = null_mut();
    // SAFETY: we hold the context, and the caller vouches for the handle.
    let code =
        unsafe { (gpu.ze.zeMemOpenIpcHandle)(gpu.context, gpu.device, handle, 0, &mut pointer) };
    check("zeMemOpenIpcHandle", code).map_err(refused)?;
    Ok(Box::new(Usm {
        address: pointer.expose_provenance(),
        is_mapping: true,
        _context: held,
        gpu,
    }))
}
