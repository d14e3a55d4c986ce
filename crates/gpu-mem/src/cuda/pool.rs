//! The CUDA driver's stream-ordered pools.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use gpu_attr::{Attributes, Backend};
use rankwire_core::Fault;

use super::api::{Access, Opaque, POSIX_DESCRIPTOR, Properties, Status};
use super::context::{Context, Stream as OwnStream};
use super::imported::{Imported, import_by_descriptor};
use super::ipc::export_pool;
use super::memory::{Origin, Owned, Pool};
use super::stream::find;
use crate::{Device, Handle, Mapping, Refusal, Stream};

type FreeAsync = unsafe extern "C" fn(usize, usize) -> Status;
type PoolAttribute = unsafe extern "C" fn(usize, u32, *mut u64) -> Status;

static FREE_ASYNC: LazyLock<Result<FreeAsync, Fault>> =
    // SAFETY: this is its type.
    LazyLock::new(|| unsafe { find("cuMemFreeAsync") });

/// A `CUmemAllocationHandleType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandleKind {
    /// The pool stays in its process.
    None = 0,
    /// A POSIX file descriptor.
    Descriptor = POSIX_DESCRIPTOR as isize,
    /// A handle for GPUs joined by NVLink.
    Fabric = 8,
}

/// For each address that our pools have handed out, whether it has been exported.
fn exported() -> MutexGuard<'static, BTreeMap<usize, bool>> {
    static EXPORTED: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
    EXPORTED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn note_export(memory: &Attributes) {
    exported().entry(memory.base()).and_modify(|is_exported| *is_exported = true);
}

/// Pools belong to a device, so any of its contexts will do.
fn context_of(device: &Device) -> Result<Arc<Context>, Fault> {
    Context::primary(super::api::api()?, device.handle() as i32)
}

/// Whether the system has given this user one of the channels that fabric handles go through.
fn has_fabric_channel() -> bool {
    let channels = std::fs::read_dir("/dev/nvidia-caps-imex-channels").into_iter().flatten();
    channels.flatten().any(|it| rustix::fs::access(it.path(), rustix::fs::Access::READ_OK).is_ok())
}

/// Makes a pool that peers can map the current one of a CUDA device, for the rest of the process.
/// It makes no context.
pub fn share_current_pool(ordinal: u32) -> Result<(), Fault> {
    static SHARED: Mutex<Vec<u32>> = Mutex::new(Vec::new());
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if shared.contains(&ordinal) {
        return Ok(());
    }
    let (api, mut device, mut pool) = (super::api::api()?, 0, 0);
    // SAFETY: the outputs are ours, and the pool is never destroyed.
    unsafe {
        api.device_get(&mut device, ordinal as i32).check("find a device")?;
        api.pool_create(&mut pool, &Properties::resident(device, POSIX_DESCRIPTOR))
            .check("create a pool that can be exported")?;
        api.pool_make_current(device, pool).check("make a pool the current one")?;
    }
    shared.push(ordinal);
    Ok(())
}

/// A pool of a CUDA device. The driver keeps it until its last allocation has been freed.
pub struct DriverPool(Arc<Pool>);

impl DriverPool {
    /// Whether the device can make pools with this kind of handle.
    pub fn supports(device: &Device, kind: HandleKind) -> bool {
        const POOLS: u32 = 115;
        const POOL_HANDLE_TYPES: u32 = 119;
        context_of(device).is_ok_and(|context| match kind {
            HandleKind::None => context.supports(POOLS, 1),
            HandleKind::Descriptor => context.supports(POOL_HANDLE_TYPES, POSIX_DESCRIPTOR),
            // Without a channel the driver makes such a pool, and only then refuses to export it.
            HandleKind::Fabric => {
                has_fabric_channel()
                    && Self::new(device, kind, 0, 0).is_ok_and(|pool| pool.export(kind).is_ok())
            }
        })
    }

    /// Makes a pool that holds `initial` bytes, and keeps up to `threshold` when they are unused.
    pub fn new(
        device: &Device,
        kind: HandleKind,
        initial: usize,
        threshold: usize,
    ) -> Result<Self, Fault> {
        const RELEASE_THRESHOLD: u32 = 4;
        let context = context_of(device)?;
        let (api, current) = (context.api, context.enter()?);
        let (properties, mut handle) = (Properties::resident(context.device, kind as u32), 0);
        // SAFETY: both arguments are ours.
        unsafe { api.pool_create(&mut handle, &properties) }.check("create a pool")?;
        let pool = Self(Arc::new(Pool { context, handle }));
        // SAFETY: this is the function's type, and the attribute has 64 bits.
        unsafe {
            let set = find::<PoolAttribute>("cuMemPoolSetAttribute")?;
            set(handle, RELEASE_THRESHOLD, &mut (threshold as u64)).check("set up a pool")?;
        }
        if initial > 0 {
            let (stream, mut address) = (OwnStream::new(api, &current)?, 0);
            // SAFETY: the pool, the stream and the output are ours.
            unsafe {
                api.pool_alloc(&mut address, initial, handle, stream.handle)
                    .check(&format!("reserve {initial} bytes for a pool"))?;
                FREE_ASYNC.clone()?(address, stream.handle).check("fill a pool")?;
            }
            stream.synchronize()?;
        }
        Ok(pool)
    }

    /// The bytes that it holds, used or not.
    pub fn reserved(&self) -> Result<usize, Fault> {
        const RESERVED_NOW: u32 = 5;
        let (_current, mut bytes) = (self.0.context.enter()?, 0);
        // SAFETY: this is the function's type, and the attribute has 64 bits.
        unsafe {
            let get = find::<PoolAttribute>("cuMemPoolGetAttribute")?;
            get(self.0.handle, RESERVED_NOW, &mut bytes).check("inspect a pool")?;
        }
        Ok(bytes as usize)
    }

    /// Allocates `len > 0` bytes for a CUDA stream's later work. They are not zeroed.
    pub fn allocate(&self, len: usize, stream: &Stream) -> Result<PoolMemory, Fault> {
        if stream.backend() != Backend::Cuda {
            return Err(Fault::Gpu("a CUDA pool allocates only on a CUDA stream".into()));
        }
        let (Pool { context, handle }, mut address) = (&*self.0, 0);
        let mut status = Status::SUCCESS;
        stream.with_access(&mut || {
            // SAFETY: the pool and the stream are live, and the output is ours.
            status =
                unsafe { context.api.pool_alloc(&mut address, len, *handle, stream.handles().1) };
        })?;
        if !status.is_ok() {
            return Err(status.fault(&format!("allocate {len} bytes from a pool")));
        }
        exported().insert(address, false);
        let origin = Origin::Pool { _kept: self.0.clone() };
        Ok(PoolMemory(Owned { context: context.clone(), address, origin }))
    }
}

/// What another process needs to import a pool: one or the other, by the kind of handle.
pub struct PoolExport {
    /// A `CUmemFabricHandle`.
    pub fabric: [u8; 64],
    /// A POSIX descriptor.
    pub fd: Option<OwnedFd>,
}

impl DriverPool {
    /// Exports a pool that was made with this kind of handle.
    pub fn export(&self, kind: HandleKind) -> Result<PoolExport, Fault> {
        let (Pool { context, handle }, mut fabric) = (&*self.0, [0; 64]);
        let _current = context.enter()?;
        if kind == HandleKind::Descriptor {
            return Ok(PoolExport { fabric, fd: Some(export_pool(context.api, *handle)?) });
        }
        // SAFETY: the pool is live, and the output has room for a fabric handle.
        unsafe { context.api.pool_export(fabric.as_mut_ptr().cast(), *handle, kind as u32, 0) }
            .check("export a pool")?;
        Ok(PoolExport { fabric, fd: None })
    }

    /// Describes one of its allocations, for [`Self::map`].
    pub fn export_memory(&self, memory: &Attributes) -> Result<Handle, Fault> {
        let (context, mut data, mut ticket) = (&self.0.context, Opaque([0; 64]), [0; 96]);
        let _current = context.enter()?;
        // SAFETY: the output is ours, and the driver checks the address.
        unsafe { context.api.pool_export_pointer(&mut data, memory.base()) }
            .check("export pool memory")?;
        ticket[..64].copy_from_slice(&data.0);
        Ok(Handle::new(&Device(context.clone()), memory.size(), &ticket, false))
    }

    /// Opens another process's pool. Only the GPU that it lies on can reach it at first.
    pub fn import(
        device: &Device,
        kind: HandleKind,
        mut fabric: [u8; 64],
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Self, Fault> {
        let (context, mut handle) = (context_of(device)?, 0);
        let _current = context.enter()?;
        if kind == HandleKind::Descriptor {
            let lost =
                || Fault::Gpu("the pool's descriptor is missing; pass it with the bytes".into());
            return Ok(Self(Arc::new(import_by_descriptor(&context, fd.ok_or_else(lost)?)?)));
        }
        let data = fabric.as_mut_ptr().expose_provenance();
        // SAFETY: the output is ours, and the driver checks the fabric handle that it is pointed to.
        unsafe { context.api.pool_import(&mut handle, data, HandleKind::Fabric as u32, 0) }
            .check("import a pool")?;
        Ok(Self(Arc::new(Pool { context, handle })))
    }

    /// Lets the importing device read and write a pool on another GPU, or do neither.
    pub fn set_access(&self, is_allowed: bool) -> Result<(), Fault> {
        let Pool { context, handle } = &*self.0;
        let _current = context.enter()?;
        // A `CUmemAccessDesc`: a device, its number and the flags.
        let access = [1, context.device, if is_allowed { 3 } else { 0 }];
        // SAFETY: the pool is live and the list has one entry.
        unsafe { context.api.pool_set_access(*handle, access.as_ptr().cast::<Access>(), 1) }
            .check("set access to a pool on another GPU")
    }

    /// Maps an allocation of an imported pool.
    ///
    /// # Safety
    /// `handle` came from [`Self::export_memory`], and the allocation outlives the mapping.
    pub unsafe fn map(&self, device: &Device, handle: &Handle) -> Result<Mapping, Refusal> {
        let refused = |fault| Refusal::new("the CUDA driver would not map the buffer", fault);
        let _current = self.0.context.enter().map_err(refused)?;
        let imported = Imported::of_pool(&self.0, Opaque(handle.field(Handle::TICKET)));
        Mapping::new(device, Box::new(imported.map_err(refused)?), handle.size())
    }
}

/// Memory of a [`DriverPool`]. Dropping it frees it at once, so its work must have ended.
pub struct PoolMemory(Owned);

impl PoolMemory {
    /// The first byte.
    pub fn address(&self) -> usize {
        self.0.address
    }

    /// Whether another process may have mapped it.
    pub fn was_exported(&self) -> bool {
        exported().get(&self.address()) == Some(&true)
    }

    /// Frees it after the work queued on a CUDA stream, or gives it back if that cannot be done.
    pub fn free_after(mut self, stream: &Stream) -> Result<(), Self> {
        let (Backend::Cuda, Ok(free), Ok(false)) =
            (stream.backend(), FREE_ASYNC.clone(), stream.is_capturing())
        else {
            return Err(self);
        };
        let (address, mut is_freed) = (self.address(), false);
        // First, since another thread may be given the address at once.
        exported().remove(&address);
        let _ = stream.with_access(&mut || {
            // SAFETY: the memory is ours, and the stream is live.
            is_freed = unsafe { free(address, stream.handles().1) }.is_ok();
        });
        if !is_freed {
            return Err(self);
        }
        self.0.address = 0;
        Ok(())
    }
}

impl Drop for PoolMemory {
    fn drop(&mut self) {
        exported().remove(&self.address());
    }
}
