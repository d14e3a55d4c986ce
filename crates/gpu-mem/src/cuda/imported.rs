//! Other processes' pools, and the allocations that are mapped from them.
//!
//! The driver does not say what becomes of a pool or an allocation that is imported twice, or while
//! another thread gives it back. So each is imported once, and all of that happens under one lock.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rankwire_core::Fault;
use rustix::io::fcntl_dupfd_cloexec;

use super::api::{Opaque, POSIX_DESCRIPTOR};
use super::context::Context;
use super::memory::{Origin, Owned, Pool};
use crate::backend::Memory;

/// The exporting process, and its number for the pool.
type PoolName = (u64, u64);
/// The pool's handle here, and what the exporter's driver said of the allocation.
type AllocationName = (usize, [u8; 64]);

struct Imports {
    /// Peers' pools, for as long as an allocation holds them too.
    pools: BTreeMap<PoolName, Arc<Pool>>,
    /// Each with the number of its users.
    allocations: BTreeMap<AllocationName, (Owned, usize)>,
}

impl Imports {
    fn lock() -> MutexGuard<'static, Self> {
        static IMPORTS: Mutex<Imports> =
            Mutex::new(Imports { pools: BTreeMap::new(), allocations: BTreeMap::new() });
        IMPORTS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn map(&mut self, pool: &Arc<Pool>, mut data: Opaque) -> Result<Imported, Fault> {
        let (name, context, mut address) = ((pool.handle, data.0), &pool.context, 0);
        if let Some((owned, users)) = self.allocations.get_mut(&name) {
            *users += 1;
            return Ok(Imported { name, address: owned.address });
        }
        // SAFETY: the pool is live, the output is ours, and the driver checks the data.
        unsafe { context.api.pool_import_pointer(&mut address, pool.handle, &mut data) }
            .check("import pool memory")?;
        let origin = Origin::Pool { _kept: pool.clone() };
        self.allocations.insert(name, (Owned { context: context.clone(), address, origin }, 1));
        Ok(Imported { name, address })
    }

    fn destroy_unused_pools(&mut self) {
        self.pools.retain(|_, pool| Arc::strong_count(pool) > 1);
    }
}

/// One use of an allocation in another process's pool.
pub(super) struct Imported {
    name: AllocationName,
    address: usize,
}

impl Imported {
    /// Maps an allocation of a pool that the user has opened. A context is current.
    pub fn of_pool(pool: &Arc<Pool>, data: Opaque) -> Result<Self, Fault> {
        Imports::lock().map(pool, data)
    }

    /// Maps an allocation of a peer's pool, which `prepare` sees first. The context is current.
    pub fn of_peer(
        context: &Arc<Context>,
        (name, fd): (PoolName, BorrowedFd<'_>),
        data: Opaque,
        prepare: impl FnOnce(&Pool) -> Result<(), Fault>,
    ) -> Result<Self, Fault> {
        let mut imports = Imports::lock();
        let pool = match imports.pools.get(&name) {
            Some(pool) => pool.clone(),
            None => Arc::new(import_by_descriptor(context, fd)?),
        };
        let imported = prepare(&pool).and_then(|()| imports.map(&pool, data))?;
        imports.pools.insert(name, pool);
        Ok(imported)
    }
}

impl Memory for Imported {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let mut imports = Imports::lock();
        let (_, users) = imports.allocations.get_mut(&self.name).expect("its users keep it");
        *users -= 1;
        if *users == 0 {
            imports.allocations.remove(&self.name);
            imports.destroy_unused_pools();
        }
    }
}

pub(super) fn import_by_descriptor(
    context: &Arc<Context>,
    fd: BorrowedFd<'_>,
) -> Result<Pool, Fault> {
    let (fd, mut handle) = (nonzero(fd)?, 0);
    // SAFETY: the output is ours, and the descriptor is open.
    unsafe { context.api.pool_import(&mut handle, fd.as_raw_fd() as usize, POSIX_DESCRIPTOR, 0) }
        .check("import a pool")?;
    Ok(Pool { context: context.clone(), handle })
}

/// The driver takes a descriptor as a pointer, and refuses number 0 as a null one.
pub(super) fn nonzero(fd: BorrowedFd<'_>) -> Result<OwnedFd, Fault> {
    fcntl_dupfd_cloexec(fd, 3).map_err(|error| {
        Fault::Gpu(format!("cannot copy a file descriptor: {error}; raise `ulimit -n`"))
    })
}
