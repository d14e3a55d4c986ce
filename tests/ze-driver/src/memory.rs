//! Allocations and IPC.
//!
//! Device memory has two addresses: the user's, which nobody may touch, and a hidden mapping of
//! part of one memory file per process. Exporting hands out that file.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use level_zero_sys::*;
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Switch;
use crate::objects::{Context, Handle, get, ordinal};
use crate::state::{Out, Outcome, count, is_on, misuse, require, status};

pub const LARGEST: usize = 64 << 30;
const PAGE: usize = 64 << 10;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const NO_MEMORY: ze_result_t = ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
const INVALID: ze_result_t = ZE_RESULT_ERROR_INVALID_ARGUMENT;

/// Sparse, and no offset is used twice.
static FILE: LazyLock<OwnedFd> = LazyLock::new(|| {
    let file = fs::memfd_create("ze-test-driver", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, 1 << 56).unwrap();
    file
});
static LIVE: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
/// Freed address ranges by size. The last one freed is the next one used.
static SPARE: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

pub struct Allocation {
    kind: ze_memory_type_t,
    context: Handle,
    device: Handle,
    base: usize,
    len: usize,
    id: u64,
    /// Where the bytes really are.
    bytes: usize,
    /// For device memory of this process, its place in `FILE`.
    offset: Option<u64>,
    exported: Mutex<Option<OwnedFd>>,
    is_freed: AtomicBool,
}

impl Allocation {
    fn is_import(&self) -> bool {
        self.kind == ZE_MEMORY_TYPE_DEVICE && self.offset.is_none()
    }

    fn is_seen_by(&self, context: Handle) -> bool {
        self.context == context || is_on(Switch::GlobalPointers)
    }
}

/// One end of a copy.
#[derive(Clone)]
pub struct Place {
    bytes: usize,
    owner: Option<Arc<Allocation>>,
}

impl Place {
    pub fn find(context: Handle, address: usize, len: usize) -> Outcome<Self> {
        require(address != 0, ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
        let Some(owner) = holding(address) else { return Ok(Self { bytes: address, owner: None }) };
        let offset = address - owner.base;
        require(len <= owner.len - offset, ZE_RESULT_ERROR_INVALID_SIZE)?;
        require(owner.kind != ZE_MEMORY_TYPE_DEVICE || owner.is_seen_by(context), INVALID)?;
        Ok(Self { bytes: owner.bytes + offset, owner: Some(owner) })
    }

    pub fn pointer(&self) -> *mut u8 {
        if self.owner.as_ref().is_some_and(|owner| owner.is_freed.load(Ordering::SeqCst)) {
            misuse("memory was freed before a copy of it had ended");
        }
        with_exposed_provenance_mut(self.bytes)
    }
}

fn holding(address: usize) -> Option<Arc<Allocation>> {
    let live = LIVE.lock().unwrap();
    let (_, before) = live.range(..=address).next_back()?;
    (address - before.base < before.len).then(|| before.clone())
}

fn seen(context: Handle, address: usize) -> Outcome<Option<Arc<Allocation>>> {
    get::<Context>(context)?;
    Ok(holding(address).filter(|found| found.is_seen_by(context)))
}

/// Rounding up lets allocations of different sizes share an address.
fn reserved(len: usize) -> usize {
    len.max(PAGE).next_power_of_two()
}

/// Maps fresh pages at `address`, or anywhere if that is 0.
///
/// # Safety
/// Nothing else uses the range.
unsafe fn fresh_pages(address: usize, len: usize, access: ProtFlags) -> Outcome<usize> {
    let fixed = if address == 0 { MapFlags::empty() } else { MapFlags::FIXED };
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | fixed;
    // SAFETY: the range is the caller's.
    let pages =
        unsafe { mm::mmap_anonymous(with_exposed_provenance_mut(address), len, access, flags) };
    pages.map(|pages| pages.expose_provenance()).map_err(|_| NO_MEMORY)
}

fn create(
    kind: ze_memory_type_t,
    context: Handle,
    device: Handle,
    len: usize,
    import: Option<(BorrowedFd<'_>, u64)>,
) -> Outcome<Arc<Allocation>> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    static NEXT_OFFSET: AtomicU64 = AtomicU64::new(0);
    get::<Context>(context)?;
    require((1..=LARGEST).contains(&len), ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
    let spare = SPARE.lock().unwrap().get_mut(&reserved(len)).and_then(Vec::pop);
    // SAFETY: the kernel picks an unused range.
    let base =
        spare.map_or_else(|| unsafe { fresh_pages(0, reserved(len), ProtFlags::empty()) }, Ok)?;
    let mut offset = None;
    let bytes = if kind == ZE_MEMORY_TYPE_DEVICE {
        let (file, at) = import.unwrap_or_else(|| {
            let at = NEXT_OFFSET.fetch_add(reserved(len) as u64, Ordering::Relaxed);
            (FILE.as_fd(), *offset.insert(at))
        });
        // SAFETY: the kernel picks an unused range.
        let bytes = unsafe { mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, at) };
        bytes.map_err(|_| NO_MEMORY)?.expose_provenance()
    } else {
        // SAFETY: the range was reserved above.
        unsafe { fresh_pages(base, len, READ_WRITE) }?
    };
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let (exported, is_freed) = Default::default();
    let made =
        Allocation { kind, context, device, base, len, id, bytes, offset, exported, is_freed };
    let made = Arc::new(made);
    LIVE.lock().unwrap().insert(base, made.clone());
    Ok(made)
}

fn release(context: Handle, address: usize, is_import: bool) -> Outcome<usize> {
    let found = seen(context, address)?.ok_or(INVALID)?;
    require(found.base == address && found.is_import() == is_import, INVALID)?;
    LIVE.lock().unwrap().remove(&address);
    found.is_freed.store(true, Ordering::SeqCst);
    found.exported.lock().unwrap().take();
    if found.kind == ZE_MEMORY_TYPE_DEVICE {
        // SAFETY: the mapping is this allocation's, and copies check `is_freed`.
        unsafe { mm::munmap(with_exposed_provenance_mut(found.bytes), found.len) }.unwrap();
    } else {
        // SAFETY: as above.
        unsafe { fresh_pages(address, found.len, ProtFlags::empty()) }?;
    }
    if let Some(offset) = found.offset {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&*FILE, punch, offset, reserved(found.len) as u64).unwrap();
    }
    SPARE.lock().unwrap().entry(reserved(found.len)).or_default().push(address);
    Ok(found.len)
}

fn allocate(
    kind: u32,
    context: Handle,
    device: Handle,
    len: usize,
    alignment: usize,
) -> Outcome<usize> {
    require(!is_on(Switch::RefuseAllocation), NO_MEMORY)?;
    let is_aligned = alignment == 0 || alignment.is_power_of_two() && alignment <= 4096;
    require(is_aligned, ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT)?;
    if kind == ZE_MEMORY_TYPE_DEVICE || device != 0 {
        ordinal(device)?;
    }
    let made = create(kind, context, device, len, None)?;
    // Real drivers do not promise zeros.
    // SAFETY: the bytes are new and ours.
    unsafe { with_exposed_provenance_mut::<u8>(made.bytes).write_bytes(0xa5, len.min(4096)) };
    count().live_bytes += len as u64;
    Ok(made.base)
}

pub extern "C" fn allocate_device(
    context: Handle,
    _: &ze_device_mem_alloc_desc_t,
    len: usize,
    alignment: usize,
    device: Handle,
    out: Out<usize>,
) -> ze_result_t {
    status(|| out.put(allocate(ZE_MEMORY_TYPE_DEVICE, context, device, len, alignment)?))
}

pub extern "C" fn allocate_host(
    context: Handle,
    _: &ze_host_mem_alloc_desc_t,
    len: usize,
    alignment: usize,
    out: Out<usize>,
) -> ze_result_t {
    status(|| out.put(allocate(ZE_MEMORY_TYPE_HOST, context, 0, len, alignment)?))
}

pub extern "C" fn allocate_shared(
    context: Handle,
    _: &ze_device_mem_alloc_desc_t,
    _: &ze_host_mem_alloc_desc_t,
    len: usize,
    alignment: usize,
    device: Handle,
    out: Out<usize>,
) -> ze_result_t {
    status(|| out.put(allocate(ZE_MEMORY_TYPE_SHARED, context, device, len, alignment)?))
}

pub extern "C" fn free(context: Handle, address: usize) -> ze_result_t {
    status(|| release(context, address, false).map(|len| count().live_bytes -= len as u64))
}

pub extern "C" fn properties(
    context: Handle,
    address: usize,
    out: &mut ze_memory_allocation_properties_t,
    device: Out<Handle>,
) -> ze_result_t {
    status(|| {
        require(out.stype == ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES, INVALID)?;
        out.type_ = ZE_MEMORY_TYPE_UNKNOWN;
        if let Some(found) = seen(context, address)? {
            out.type_ = found.kind;
            out.id = if is_on(Switch::AddressIds) { found.base as u64 } else { found.id };
            out.pageSize = PAGE as u64;
            device.offer(found.device);
        }
        Ok(())
    })
}

pub extern "C" fn range(
    context: Handle,
    address: usize,
    base: Out<usize>,
    len: Out<usize>,
) -> ze_result_t {
    status(|| {
        let found = seen(context, address)?.ok_or(INVALID)?;
        base.offer(found.base);
        len.offer(found.len);
        Ok(())
    })
}

/// Laid over `ze_ipc_mem_handle_t`.
#[repr(C, packed)]
pub struct IpcHandle {
    fd: i32,
    inode: u64,
    offset: u64,
    len: u64,
    unused: [u8; 36],
}

const _: () = assert!(size_of::<IpcHandle>() == size_of::<ze_ipc_mem_handle_t>());

pub extern "C" fn export(context: Handle, address: usize, out: Out<IpcHandle>) -> ze_result_t {
    status(|| {
        require(!is_on(Switch::RefuseIpcExport), ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        let found = seen(context, address)?.filter(|found| found.base == address).ok_or(INVALID)?;
        let (offset, len) = (found.offset.ok_or(INVALID)?, found.len as u64);
        let mut exported = found.exported.lock().unwrap();
        if exported.is_none() {
            *exported = FILE.try_clone().ok();
        }
        let fd = exported.as_ref().ok_or(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY)?.as_raw_fd();
        let inode = fs::fstat(&*FILE).unwrap().st_ino;
        out.put(IpcHandle { fd, inode, offset, len, unused: [0; 36] })
    })
}

pub extern "C" fn open(
    context: Handle,
    device: Handle,
    handle: IpcHandle,
    _flags: u32,
    out: Out<usize>,
) -> ze_result_t {
    status(|| {
        require(!is_on(Switch::RefuseIpcOpen), ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        ordinal(device)?;
        require(handle.fd >= 0, INVALID)?;
        // SAFETY: the number is only given to `fstat` until it is known to be the exported file.
        let file = unsafe { BorrowedFd::borrow_raw(handle.fd) };
        require(fs::fstat(file).map(|file| file.st_ino) == Ok(handle.inode), INVALID)?;
        let import = Some((file, handle.offset));
        let made = create(ZE_MEMORY_TYPE_DEVICE, context, device, handle.len as usize, import)?;
        count().ipc_mappings += 1;
        out.put(made.base)
    })
}

pub extern "C" fn close(context: Handle, address: usize) -> ze_result_t {
    status(|| release(context, address, true).map(|_| count().ipc_mappings -= 1))
}
