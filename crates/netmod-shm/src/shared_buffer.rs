//! Host buffers that the other ranks of a node can map.
//!
//! A process's buffers all lie in one sparse memory file, its arena, so that any number of them
//! cost one descriptor. No offset is used twice: a peer's mapping of a freed buffer is a mapping
//! of a hole, which holds no memory and is never mistaken for a later buffer.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use rankwire_core::{Attached, Fault, Mappable};
use rustix::fs::FallocateFlags;

use crate::region::{self, Region};

static ARENA: RwLock<Option<Arena>> = RwLock::new(None);

/// Counts the buffers that have been made and freed.
static CHANGES: AtomicU64 = AtomicU64::new(0);

struct Arena {
    /// A forked child must not allocate from, or free in, its parent's file.
    pid: u32,
    file: Arc<OwnedFd>,
    end: usize,
    /// Offset and size, by address.
    buffers: BTreeMap<usize, (usize, usize)>,
}

/// Where a shared buffer lies, in this process and in its arena.
#[derive(Clone, Copy, Default)]
pub(crate) struct Placement {
    pub offset: usize,
    pub base: usize,
    pub size: usize,
}

impl Placement {
    #[inline]
    fn holds(&self, address: usize, len: usize) -> bool {
        address.checked_sub(self.base).is_some_and(|offset| offset + len <= self.size)
    }
}

/// Finds shared buffers, and takes no lock for those that it has found lately.
#[derive(Default)]
pub(crate) struct Locator {
    changes: u64,
    recent: [Placement; 4],
}

impl Locator {
    /// The shared buffer that holds all of a range, which is not empty.
    #[inline]
    pub fn locate(&mut self, address: usize, len: usize) -> Option<Placement> {
        let changes = Some(CHANGES.load(Relaxed)).filter(|&changes| changes > 0)?;
        if std::mem::replace(&mut self.changes, changes) != changes {
            self.recent = Default::default();
        }
        self.recent.iter().copied().find(|it| it.holds(address, len)).or_else(|| {
            let found = locate(address, len)?;
            self.recent.rotate_right(1);
            self.recent[0] = found;
            Some(found)
        })
    }
}

/// The file of this process's shared buffers.
pub(crate) fn arena_file() -> Option<Arc<OwnedFd>> {
    ARENA.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(|it| Arc::clone(&it.file))
}

fn locate(address: usize, len: usize) -> Option<Placement> {
    let arena = ARENA.read().unwrap_or_else(PoisonError::into_inner);
    let arena = arena.as_ref()?;
    let (&base, &(offset, size)) = arena.buffers.range(..=address).next_back()?;
    Some(Placement { offset, base, size }).filter(|it| it.holds(address, len))
}

/// Zeroed, page-aligned host memory that ranks of the node copy to and from with no system call.
///
/// Transports recognise any part of it by its address. Dropping it gives the memory back to the
/// system at once. A forked child shares the bytes with its parent, and does not get a copy.
#[derive(Debug)]
pub struct SharedBuffer {
    region: Region,
    file: Arc<OwnedFd>,
    pid: u32,
    offset: usize,
    size: usize,
    len: usize,
}

impl SharedBuffer {
    /// Whether a range lies in one of this process's shared buffers.
    pub fn holds(address: usize, len: usize) -> bool {
        locate(address, len).is_some()
    }

    /// The number of the descriptor of this process's shared buffers, once it has had any.
    pub fn file() -> Option<i32> {
        arena_file().map(|file| file.as_raw_fd())
    }

    /// Maps a part of another process's shared buffers through that descriptor, for a rank that no
    /// transport connects to it.
    pub fn open(process: u32, file: i32, memory: &Mappable) -> Option<Attached> {
        let path = format!("/proc/{process}/fd/{file}");
        let file = std::fs::File::options().read(true).write(true).open(path).ok()?;
        let region = Region::map(file.as_fd(), memory.key, memory.size).ok()?;
        let address =
            region.at(memory.address - memory.base, memory.len).as_ptr().expose_provenance();
        Some(Attached { address, mapping: Some(Arc::new(region)) })
    }

    /// Allocates `len` bytes, which may be 0, and backs them all now.
    pub fn new(len: usize) -> Result<Self, Fault> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Fault::Transport(format!(
                "cannot allocate a shared host buffer of {len} bytes: {cause}; ask for less"
            ))
        };
        // A memory file has no limit of its own, so the kernel would sooner kill than refuse.
        let system = rustix::system::sysinfo();
        let memory = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
        if len > memory {
            return Err(refuse(&format_args!("this node has {memory} bytes of memory")));
        }
        let size = len.max(1).next_multiple_of(rustix::param::page_size());
        let pid = std::process::id();
        let (file, offset) = take_range(pid, size).map_err(|error| refuse(&error))?;
        let region = Region::map(file.as_fd(), offset as u64, size).map_err(|it| refuse(&it))?;
        let buffer = Self { region, file, pid, offset, size, len };
        region::reserve(buffer.file.as_fd(), offset, size).map_err(|error| refuse(&error))?;
        buffer.region.prefault(0, size);
        if let Some(arena) = ARENA.write().unwrap_or_else(PoisonError::into_inner).as_mut() {
            arena.buffers.insert(buffer.address(), (offset, size));
        }
        CHANGES.fetch_add(1, Relaxed);
        Ok(buffer)
    }

    /// The address of the first byte, with its provenance exposed.
    pub fn address(&self) -> usize {
        self.region.address()
    }
}

fn take_range(pid: u32, size: usize) -> rustix::io::Result<(Arc<OwnedFd>, usize)> {
    let mut arena = ARENA.write().unwrap_or_else(PoisonError::into_inner);
    let arena = match &mut *arena {
        Some(arena) if arena.pid == pid => arena,
        other => {
            let file = Arc::new(region::memory_file("rankwire-buffers")?);
            other.insert(Arena { pid, file, end: 0, buffers: BTreeMap::new() })
        }
    };
    region::resize(arena.file.as_fd(), arena.end + size)?;
    arena.end += size;
    Ok((Arc::clone(&arena.file), arena.end - size))
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the region is mapped and initialised, and peers write only what is lent to them.
        unsafe { std::slice::from_raw_parts(self.region.at(0, self.len).as_ptr(), self.len) }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.region.at(0, self.len).as_ptr(), self.len) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        if let Some(arena) = ARENA.write().unwrap_or_else(PoisonError::into_inner).as_mut() {
            arena.buffers.remove(&self.address());
        }
        CHANGES.fetch_add(1, Relaxed);
        if self.pid == std::process::id() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&*self.file, hole, self.offset as u64, self.size as u64);
        }
    }
}
