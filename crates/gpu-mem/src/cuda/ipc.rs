//! Exporting and mapping CUDA memory: `cuMemAlloc` allocations, and pools made for sharing.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use gpu_attr::{Attributes, MemoryKind};
use rankwire_core::Fault;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use super::api::{Access, Api, Opaque, POSIX_DESCRIPTOR, PointerAttribute};
use super::context::Context;
use super::memory::{Origin, Owned, Pool};
use crate::backend::Ticket;
use crate::{Refusal, Uuid};

/// Names this process. Process ids repeat across containers.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

/// The contents of a [`Ticket`].
struct Description {
    driver_data: Opaque,
    gpu: Uuid,
    process: u64,
    /// The exporter's number for the pool, or 0 for a `cuMemAlloc` allocation.
    pool: u64,
}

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
        MemoryKind::CudaPinned => return never("CUDA cannot share pinned host memory"),
        _ => return never("CUDA IPC does not cover memory from the virtual-memory API"),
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
    fd: Option<BorrowedFd<'_>>,
) -> Result<Owned, Refusal> {
    const ENABLE_PEER_ACCESS: u32 = 1;
    let mut description = Description::from_ticket(ticket);
    if description.process == *PROCESS {
        return Err(Refusal::new("CUDA cannot map an allocation into its own process", ""));
    }
    let refused = because("the CUDA driver would not map the peer's allocation");
    let (api, _current) = (context.api, context.enter().map_err(&refused)?);
    let mut address = 0;
    let origin = if description.pool == 0 {
        // SAFETY: the output is ours, and the driver checks the handle.
        let status =
            unsafe { api.ipc_open(&mut address, description.driver_data, ENABLE_PEER_ACCESS) };
        status.check("open an IPC handle").map_err(refused)?;
        Origin::Peer
    } else {
        let fd = fd.ok_or_else(|| Refusal::new("the pool's file descriptor did not arrive", ""))?;
        let pool = import_pool(&context, &description, fd).map_err(&refused)?;
        let data = &mut description.driver_data;
        // SAFETY: the pool is live, the output is ours, and the driver checks the data.
        let status = unsafe { api.pool_import_pointer(&mut address, pool.handle, data) };
        status.check("import pool memory").map_err(refused)?;
        Origin::Pool { _kept: pool }
    };
    Ok(Owned { context, address, origin })
}

pub(super) fn import_by_descriptor(
    context: &Arc<Context>,
    fd: BorrowedFd<'_>,
) -> Result<Pool, Fault> {
    // The driver takes the descriptor as a pointer, and refuses number 0 as a null one.
    let fd = fcntl_dupfd_cloexec(fd, 3).map_err(|error| {
        Fault::Gpu(format!("cannot copy a pool's descriptor: {error}; raise `ulimit -n`"))
    })?;
    let mut handle = 0;
    // SAFETY: the output is ours, and the descriptor is open.
    unsafe { context.api.pool_import(&mut handle, fd.as_raw_fd() as usize, POSIX_DESCRIPTOR, 0) }
        .check("import a pool")?;
    Ok(Pool { context: context.clone(), handle })
}

/// Imports a peer's pool, once for all the mappings that are open in it.
fn import_pool(
    context: &Arc<Context>,
    description: &Description,
    fd: BorrowedFd<'_>,
) -> Result<Arc<Pool>, Fault> {
    type Name = (u64, u64);
    static IMPORTED: Mutex<Vec<(Name, Weak<Pool>)>> = Mutex::new(Vec::new());

    let (api, name) = (context.api, (description.process, description.pool));
    let mut imported = IMPORTED.lock().unwrap_or_else(PoisonError::into_inner);
    imported.retain(|(_, pool)| pool.strong_count() > 0);
    let known = imported.iter().find(|(known, _)| *known == name);
    let pool = match known.and_then(|(_, pool)| pool.upgrade()) {
        Some(pool) => pool,
        None => {
            let pool = Arc::new(import_by_descriptor(context, fd)?);
            imported.push((name, Arc::downgrade(&pool)));
            pool
        }
    };
    // Only the GPU that holds a pool can reach it from the start.
    if description.gpu != context.uuid {
        // SAFETY: the pool is live and the list has one entry.
        unsafe { api.pool_set_access(pool.handle, &Access::read_write(context.device), 1) }
            .check("reach a pool on another GPU")?;
    }
    Ok(pool)
}
