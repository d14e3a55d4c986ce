//! Exporting and mapping CUDA memory: `cuMemAlloc` allocations, and pools and virtual memory made
//! for sharing.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use gpu_attr::{Attributes, MemoryKind};
use rankwire_core::Fault;
use rustix::io::{FdFlags, fcntl_setfd};

use super::api::{Access, Api, Opaque, POSIX_DESCRIPTOR, PointerAttribute};
use super::context::Context;
use super::imported::Imported;
use super::memory::{Origin, Owned, Pool};
use super::virtual_memory;
use crate::backend::{Memory, Ticket};
use crate::{Refusal, Uuid};

/// Names this process. Process ids repeat across containers.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// The contents of a [`Ticket`].
struct Description {
    driver_data: Opaque,
    gpu: Uuid,
    process: u64,
    /// The exporter's number for the pool, or 0 for a `cuMemAlloc` allocation, or of [`VIRTUAL`].
    pool: u64,
}

/// Virtual memory in one mapping, and in several.
const VIRTUAL: [u64; 2] = [u64::MAX, u64::MAX - 1];

impl Description {
    fn to_ticket(&self) -> Ticket {
        let mut ticket = [0; 96];
        ticket[..64].copy_from_slice(&self.driver_data.0);
        ticket[64..80].copy_from_slice(&self.gpu.0);
        ticket[80..88].copy_from_slice(&self.process.to_le_bytes());
        ticket[88..].copy_from_slice(&self.pool.to_le_bytes());
        ticket
    }

    fn from_ticket(ticket: &Ticket) -> Self {
        fn field<const N: usize>(ticket: &Ticket, at: usize) -> [u8; N] {
            std::array::from_fn(|index| ticket[at + index])
        }
        Self {
            driver_data: Opaque(field(ticket, 0)),
            gpu: Uuid(field(ticket, 64)),
            process: u64::from_le_bytes(field(ticket, 80)),
            pool: u64::from_le_bytes(field(ticket, 88)),
        }
    }
}

fn because(reason: &'static str) -> impl Fn(Fault) -> Refusal {
    move |fault| Refusal::new(reason, fault)
}

pub(super) fn export(
    context: &Context,
    memory: &Attributes,
) -> Result<(Ticket, Option<OwnedFd>), Refusal> {
    let refused = because("the CUDA driver would not export the allocation");
    let never = |reason| Err(Refusal::new(reason, ""));
    let (api, _current) = (context.api, context.enter().map_err(&refused)?);
    let mut driver_data = Opaque([0; 64]);
    let (pool, fd) = match memory.kind() {
        MemoryKind::CudaDevice => {
            // SAFETY: the output is ours, and the driver checks the address.
            let status = unsafe { api.ipc_export(&mut driver_data, memory.base()) };
            status.check("make an IPC handle").map_err(refused)?;
            (0, None)
        }
        MemoryKind::CudaPool => {
            let pool = api.pointer(PointerAttribute::Pool, memory.base()).unwrap_or(0) as usize;
            if pool == 0 {
                return never("the pool memory has been freed");
            }
            let fd = export_pool(api, pool)
                .map_err(because("the buffer's CUDA pool was not created for sharing"))?;
            // SAFETY: the output is ours, and the driver checks the address.
            let status = unsafe { api.pool_export_pointer(&mut driver_data, memory.base()) };
            status.check("export pool memory").map_err(refused)?;
            super::pool::note_export(memory);
            (number_pool(api, pool, memory), Some(fd))
        }
        MemoryKind::CudaManaged => return never("CUDA cannot share managed memory"),
        MemoryKind::CudaVirtual if memory.id().is_none() => {
            return never("the driver does not say which mappings the buffer lies in");
        }
        MemoryKind::CudaVirtual => {
            let (fd, is_socket) = virtual_memory::export(api, memory)
                .map_err(because("the virtual memory was not created for sharing"))?;
            (VIRTUAL[usize::from(is_socket)], Some(fd))
        }
        _ => return never("CUDA cannot share pinned host memory"),
    };
    Ok((Description { driver_data, gpu: context.uuid, process: *PROCESS, pool }.to_ticket(), fd))
}

pub(super) fn export_pool(api: &Api, pool: usize) -> Result<OwnedFd, Fault> {
    let mut fd = -1;
    // SAFETY: the pool has a live allocation. On success the descriptor is new and ours.
    let fd = unsafe {
        api.pool_export(&mut fd, pool, POSIX_DESCRIPTOR, 0).check("export a pool")?;
        OwnedFd::from_raw_fd(fd)
    };
    let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
    Ok(fd)
}

/// Gives a pool a number that no other pool of this process has had.
///
/// A new pool can get a destroyed one's handle, so a handle keeps its number only while an
/// allocation seen in it is still alive to witness that the pool is the same.
fn number_pool(api: &Api, handle: usize, memory: &Attributes) -> u64 {
    const MAX_WITNESSES: usize = 16;
    struct Numbered {
        handle: usize,
        number: u64,
        /// Addresses and buffer ids, oldest first.
        witnesses: Vec<(usize, u64)>,
    }
    static POOLS: Mutex<(u64, Vec<Numbered>)> = Mutex::new((0, Vec::new()));

    let (last_number, pools) = &mut *POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    let is_alive = |&(at, id): &(usize, u64)| api.pointer(PointerAttribute::Id, at) == Ok(id);
    pools.retain_mut(|pool| {
        pool.witnesses.retain(is_alive);
        !pool.witnesses.is_empty()
    });
    let index = pools.iter().position(|pool| pool.handle == handle).unwrap_or_else(|| {
        *last_number += 1;
        pools.push(Numbered { handle, number: *last_number, witnesses: Vec::new() });
        pools.len() - 1
    });
    let pool = &mut pools[index];
    if let Some(witness) = memory.id().map(|id| (memory.base(), id))
        && pool.witnesses.len() < MAX_WITNESSES
        && !pool.witnesses.contains(&witness)
    {
        pool.witnesses.push(witness);
    }
    pool.number
}

pub(super) fn map(
    context: Arc<Context>,
    ticket: &Ticket,
    len: usize,
    fd: Option<BorrowedFd<'_>>,
) -> Result<Box<dyn Memory>, Refusal> {
    const ENABLE_PEER_ACCESS: u32 = 1;
    let description = Description::from_ticket(ticket);
    if description.process == *PROCESS {
        return Err(Refusal::new("CUDA cannot map an allocation into its own process", ""));
    }
    let refused = because("the CUDA driver would not map the peer's allocation");
    let (api, _current) = (context.api, context.enter().map_err(&refused)?);
    if description.pool == 0 {
        let mut address = 0;
        // SAFETY: the output is ours, and the driver checks the handle.
        let status =
            unsafe { api.ipc_open(&mut address, description.driver_data, ENABLE_PEER_ACCESS) };
        status.check("open an IPC handle").map_err(refused)?;
        return Ok(Box::new(Owned { context, address, origin: Origin::Peer }));
    }
    let fd = fd.ok_or_else(|| Refusal::new("the memory's file descriptor did not arrive", ""))?;
    if VIRTUAL.contains(&description.pool) {
        let fd = (fd, description.pool == VIRTUAL[1]);
        return Ok(Box::new(virtual_memory::import(&context, fd, len).map_err(refused)?));
    }
    let reach = |pool: &Pool| {
        // Only the GPU that holds a pool can reach it from the start.
        if description.gpu == context.uuid {
            return Ok(());
        }
        // SAFETY: the pool is live and the list has one entry.
        unsafe { api.pool_set_access(pool.handle, &Access::read_write(context.device), 1) }
            .check("reach a pool on another GPU")
    };
    let pool = ((description.process, description.pool), fd);
    let imported = Imported::of_peer(&context, pool, description.driver_data, reach);
    Ok(Box::new(imported.map_err(refused)?))
}
