//! Allocating and freeing each kind of CUDA memory.

use std::ptr;
use std::sync::{Arc, PoisonError};

use gpu_attr::MemoryKind;
use rankwire_core::Fault;

use super::api::{PORTABLE_AND_MAPPED, POSIX_DESCRIPTOR, Properties};
use super::context::{Context, Stream};
use crate::backend::{Gpu, Memory};

/// A memory pool that we made or imported.
pub(super) struct Pool {
    pub context: Arc<Context>,
    pub handle: usize,
}

impl Pool {
    /// The pool behind this context's allocations. Peers can map it where the device allows.
    /// Such a pool never shrinks, so it is kept only as long as it has allocations.
    fn shared(context: &Arc<Context>) -> Result<Arc<Self>, Fault> {
        const POOL_HANDLE_TYPES: u32 = 119;
        let mut slot = context.pool.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pool) = slot.upgrade() {
            return Ok(pool);
        }
        let exportable = context.supports(POOL_HANDLE_TYPES, POSIX_DESCRIPTOR);
        let handle_types = if exportable { POSIX_DESCRIPTOR } else { 0 };
        let (properties, mut handle) = (Properties::resident(context.device, handle_types), 0);
        // SAFETY: both arguments are ours.
        unsafe { context.api.pool_create(&mut handle, &properties) }.check("create a pool")?;
        let pool = Arc::new(Self { context: context.clone(), handle });
        *slot = Arc::downgrade(&pool);
        Ok(pool)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: the pool is ours, and each of its allocations held it until freed.
            let _ = unsafe { self.context.api.pool_destroy(self.handle) };
        }
    }
}

/// Where memory came from, which says how it is given back.
pub(super) enum Origin {
    Device,
    Pinned,
    Pool {
        _kept: Arc<Pool>,
    },
    /// With the lengths of the mappings that lie in it, one after another.
    Reservation {
        len: usize,
        mapped: Vec<usize>,
    },
    Peer,
}

/// CUDA memory that is given back on drop.
pub(super) struct Owned {
    pub context: Arc<Context>,
    /// 0 once a stream has been told to free it.
    pub address: usize,
    pub origin: Origin,
}

impl Memory for Owned {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        // The address of a lost context's memory may be someone else's by now.
        let Ok(_current) = self.context.enter() else { return };
        let (api, address) = (self.context.api, self.address);
        // SAFETY: the memory is ours, its context is current, and each call matches its origin.
        let status = unsafe {
            match self.origin {
                Origin::Device | Origin::Pool { .. } => api.free(address),
                Origin::Pinned => api.free_host(address),
                Origin::Peer => api.ipc_close(address),
                Origin::Reservation { len, ref mapped } => {
                    let mut start = address;
                    for &len in mapped {
                        let _ = api.virtual_unmap(start, len);
                        start += len;
                    }
                    api.virtual_free(address, len)
                }
            }
        };
        if let Err(fault) = status.check("give memory back") {
            tracing::debug!("{fault}");
        }
    }
}

/// Allocates `len > 0` bytes and waits until they are zero.
pub(super) fn allocate(
    context: Arc<Context>,
    kind: MemoryKind,
    len: usize,
) -> Result<Owned, Fault> {
    const ATTACH_GLOBAL: u32 = 1;
    let (api, current) = (context.api, context.enter()?);
    let stream = Stream::new(api, &current)?;
    let doing = format!("allocate {len} bytes of {kind} memory");
    let owned = |address, origin| Owned { context: context.clone(), address, origin };
    let mut address = 0;
    // SAFETY: the context is current, the output is ours, and only the new memory is written.
    unsafe {
        let memory = match kind {
            MemoryKind::CudaDevice => {
                api.alloc(&mut address, len).check(&doing)?;
                owned(address, Origin::Device)
            }
            MemoryKind::CudaManaged => {
                // The driver would promise any amount, and zeroing it would then thrash.
                if let Some(free) = context.free_memory().filter(|&free| free < len) {
                    return Err(Fault::Gpu(format!("cannot {doing}: the GPU has {free} free")));
                }
                api.alloc_managed(&mut address, len, ATTACH_GLOBAL).check(&doing)?;
                owned(address, Origin::Device)
            }
            MemoryKind::CudaPinned => {
                api.alloc_host(&mut address, len, PORTABLE_AND_MAPPED).check(&doing)?;
                ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, len);
                return Ok(owned(address, Origin::Pinned));
            }
            MemoryKind::CudaPool => {
                let pool = Pool::shared(&context)?;
                api.pool_alloc(&mut address, len, pool.handle, stream.handle).check(&doing)?;
                owned(address, Origin::Pool { _kept: pool })
            }
            MemoryKind::CudaVirtual => super::virtual_memory::allocate(&context, len, &doing)?,
            _ => return Err(Fault::Gpu(format!("CUDA cannot {doing}"))),
        };
        api.set_bytes(memory.address, 0, len, stream.handle).check("zero new memory")?;
        stream.synchronize()?;
        Ok(memory)
    }
}

/// Allocates `len > 0` bytes of device memory, and leaves them as they are.
pub(super) fn allocate_scratch(context: Arc<Context>, len: usize) -> Result<Owned, Fault> {
    let (_current, mut address) = (context.enter()?, 0);
    // SAFETY: the context is current and the output is ours.
    unsafe { context.api.alloc(&mut address, len) }.check("allocate working memory")?;
    Ok(Owned { context, address, origin: Origin::Device })
}
