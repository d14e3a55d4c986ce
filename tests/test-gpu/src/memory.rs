//! Allocations, and mappings of other processes' allocations.
//!
//! Device memory has two addresses: the user's, which nobody may touch, and a hidden mapping of
//! part of one memory file per process. Another process maps the same part of that file.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Switch;
use crate::entry::{Error, Outcome, require};
use crate::objects::Handle;
use crate::state::{count, is_on, misuse};

pub const LARGEST: usize = 64 << 30;
pub const PAGE: usize = 64 << 10;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Sparse, and no offset is used twice.
pub static FILE: LazyLock<OwnedFd> = LazyLock::new(|| {
    let file = fs::memfd_create("test-gpu", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&file, 1 << 56).unwrap();
    file
});
static LIVE: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
/// Freed address ranges by size. The last one freed is the next one used.
static SPARE: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Device,
    Host,
    Managed,
}

/// Whose an allocation is. The driver gives the numbers their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub context: Handle,
    pub device: Handle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Allocated,
    Imported,
    /// The user's own pages.
    Registered,
}

pub struct Allocation {
    pub kind: Kind,
    pub owner: Owner,
    pub origin: Origin,
    pub base: usize,
    pub len: usize,
    pub id: u64,
    /// Where the bytes really are.
    bytes: usize,
    /// For device memory of this process, its place in `FILE`.
    offset: Option<u64>,
    is_freed: AtomicBool,
}

/// A part of some process's [`FILE`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Extent {
    inode: u64,
    offset: u64,
    len: u64,
}

impl Allocation {
    /// What another process needs to map `len` bytes from `start`, which is on a page.
    pub fn export(&self, start: usize, len: usize) -> Outcome<Extent> {
        require(!is_on(Switch::RefuseIpcExport), Error::Unsupported)?;
        let offset = self.offset.ok_or(Error::Invalid)? + (start - self.base) as u64;
        Ok(Extent { inode: fs::fstat(&*FILE).unwrap().st_ino, offset, len: len as u64 })
    }

    /// Frees, unmaps or unregisters it, if that is how it came about.
    pub fn release(&self, origin: Origin) -> Outcome {
        require(self.origin == origin, Error::Invalid)?;
        LIVE.lock().unwrap().remove(&self.base);
        self.is_freed.store(true, Ordering::SeqCst);
        match origin {
            Origin::Allocated => count().live_bytes -= self.len as u64,
            Origin::Imported => count().ipc_mappings -= 1,
            Origin::Registered => return Ok(()),
        }
        if self.kind == Kind::Device {
            // SAFETY: the mapping is this allocation's, and copies check `is_freed`.
            unsafe { mm::munmap(with_exposed_provenance_mut(self.bytes), self.len) }.unwrap();
        } else {
            // SAFETY: as above.
            unsafe { fresh_pages(self.base, self.len, ProtFlags::empty()) }?;
        }
        if let Some(offset) = self.offset {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fs::fallocate(&*FILE, punch, offset, reserved(self.len) as u64).unwrap();
        }
        SPARE.lock().unwrap().entry(reserved(self.len)).or_default().push(self.base);
        Ok(())
    }
}

/// One end of a copy.
#[derive(Clone)]
pub struct Place {
    bytes: usize,
    /// `None` for pageable host memory.
    pub allocation: Option<Arc<Allocation>>,
}

impl Place {
    pub fn find(address: usize, len: usize) -> Outcome<Self> {
        require(address != 0, Error::NullPointer)?;
        let Some(found) = holding(address) else {
            return Ok(Self { bytes: address, allocation: None });
        };
        let offset = address - found.base;
        require(len <= found.len - offset, Error::OutOfBounds)?;
        Ok(Self { bytes: found.bytes + offset, allocation: Some(found) })
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        if self.allocation.as_ref().is_some_and(|it| it.is_freed.load(Ordering::SeqCst)) {
            misuse("memory was freed before a copy of it had ended");
        }
        with_exposed_provenance_mut(self.bytes)
    }
}

pub fn holding(address: usize) -> Option<Arc<Allocation>> {
    let live = LIVE.lock().unwrap();
    let (_, before) = live.range(..=address).next_back()?;
    (address - before.base < before.len).then(|| before.clone())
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
    pages.map(|pages| pages.expose_provenance()).map_err(|_| Error::NoMemory)
}

fn reserve(len: usize) -> Outcome<usize> {
    require((1..=LARGEST).contains(&len), Error::UnsupportedSize)?;
    let spare = SPARE.lock().unwrap().get_mut(&reserved(len)).and_then(Vec::pop);
    // SAFETY: the kernel picks an unused range.
    spare.map_or_else(|| unsafe { fresh_pages(0, reserved(len), ProtFlags::empty()) }, Ok)
}

fn map_hidden(file: BorrowedFd<'_>, offset: u64, len: usize) -> Outcome<usize> {
    // SAFETY: the kernel picks an unused range.
    let bytes = unsafe { mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset) };
    bytes.map(|bytes| bytes.expose_provenance()).map_err(|_| Error::NoMemory)
}

/// An allocation whose bytes lie at its address.
fn described(kind: Kind, owner: Owner, origin: Origin, base: usize, len: usize) -> Allocation {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let (id, is_freed) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), AtomicBool::new(false));
    Allocation { kind, owner, origin, base, len, id, bytes: base, offset: None, is_freed }
}

fn publish(allocation: Allocation) -> usize {
    let base = allocation.base;
    LIVE.lock().unwrap().insert(base, Arc::new(allocation));
    base
}

pub fn allocate(kind: Kind, owner: Owner, len: usize) -> Outcome<usize> {
    static NEXT_OFFSET: AtomicU64 = AtomicU64::new(0);
    require(!is_on(Switch::RefuseAllocation), Error::NoMemory)?;
    let mut made = described(kind, owner, Origin::Allocated, reserve(len)?, len);
    if kind == Kind::Device {
        let offset = NEXT_OFFSET.fetch_add(reserved(len) as u64, Ordering::Relaxed);
        (made.offset, made.bytes) = (Some(offset), map_hidden(FILE.as_fd(), offset, len)?);
    } else {
        // SAFETY: the range was reserved above.
        unsafe { fresh_pages(made.base, len, READ_WRITE) }?;
    }
    // Real drivers do not promise zeros.
    // SAFETY: the bytes are new and ours.
    unsafe { with_exposed_provenance_mut::<u8>(made.bytes).write_bytes(0xa5, len.min(4096)) };
    count().live_bytes += len as u64;
    Ok(publish(made))
}

/// Maps what another process exported. `file` must be that process's [`FILE`].
pub fn import(owner: Owner, file: BorrowedFd<'_>, extent: Extent) -> Outcome<usize> {
    require(!is_on(Switch::RefuseIpcOpen), Error::Unsupported)?;
    require(fs::fstat(file).map(|file| file.st_ino) == Ok(extent.inode), Error::Invalid)?;
    let len = extent.len as usize;
    let mut made = described(Kind::Device, owner, Origin::Imported, reserve(len)?, len);
    made.bytes = map_hidden(file, extent.offset, len)?;
    count().ipc_mappings += 1;
    Ok(publish(made))
}

/// Whatever another process now has open under this number.
pub fn fetch_descriptor(process: u32, number: i32) -> Outcome<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC;
    fs::open(format!("/proc/{process}/fd/{number}"), flags, Mode::empty())
        .map_err(|_| Error::Invalid)
}

/// Makes the user's own pages known.
pub fn register(owner: Owner, address: usize, len: usize) {
    let last_below_end =
        LIVE.lock().unwrap().range(..address + len).next_back().map(|it| it.1.clone());
    if last_below_end.is_some_and(|known| known.base + known.len > address) {
        misuse("host memory was registered twice");
    }
    publish(described(Kind::Host, owner, Origin::Registered, address, len));
}
