//! Nameless shared memory, and typed views of it.

use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Makes an empty file that lives in memory and in no file system.
pub fn memory_file(label: &str) -> Result<OwnedFd> {
    rustix::fs::memfd_create(label, MemfdFlags::CLOEXEC)
}

/// Sets a memory file's length, with an error where the kernel would send `SIGXFSZ`.
pub fn resize(file: BorrowedFd, len: usize) -> Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| len as u64 > limit) {
        return Err(Errno::FBIG);
    }
    rustix::fs::ftruncate(file, len as u64)
}

/// Backs a range of a memory file now, so that a shortage is an error and not a later bus error.
pub fn reserve(file: BorrowedFd, offset: usize, len: usize) -> Result<()> {
    // A signal undoes the whole call, so a frequent timer would starve one large call.
    const STEP: usize = 2 << 20;
    (0..len).step_by(STEP).try_for_each(|done| {
        let (offset, len) = ((offset + done) as u64, STEP.min(len - done) as u64);
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(file, FallocateFlags::empty(), offset, len)
        })
    })
}

/// A mapping, unmapped on drop.
#[derive(Debug)]
pub struct Region {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a region is an address range that belongs to no thread.
unsafe impl Send for Region {}
// SAFETY: as above; it hands out only raw pointers and views of `Sync` types.
unsafe impl Sync for Region {}

impl Region {
    /// Maps a range of a file.
    pub fn map(file: BorrowedFd, offset: u64, len: usize) -> Result<Self> {
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { rustix::mm::mmap(anywhere, len, READ_WRITE, MapFlags::SHARED, file, offset) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    /// Maps private zeros that hold the place of a file that is yet to come.
    pub fn placeholder(len: usize) -> Result<Self> {
        let (anywhere, flags) = (std::ptr::null_mut(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: as in `map`.
        let start = unsafe { rustix::mm::mmap_anonymous(anywhere, len, READ_WRITE, flags) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    /// Puts `file` in a placeholder's place, after writing the range `keep` into it.
    pub fn replace(&self, file: BorrowedFd, keep: std::ops::Range<usize>) -> Result<()> {
        assert!(keep.start <= keep.end && keep.end <= self.len);
        let shared = Self::map(file, 0, self.len)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: both mappings hold the range, which peers leave alone until told of it. The
        // fixed mapping covers exactly our own, whose views allow any bytes to change.
        unsafe {
            shared.start.add(keep.start).copy_from(self.start.add(keep.start), keep.len());
            rustix::mm::mmap(self.start.as_ptr().cast(), self.len, READ_WRITE, flags, file, 0)?;
        }
        Ok(())
    }

    /// Fills the page tables of a range in one call, where the kernel can. False if there is no
    /// memory for it.
    pub fn prefault(&self, offset: usize, len: usize) -> bool {
        self.populate(offset, len, Advice::LinuxPopulateWrite)
    }

    /// As [`Self::prefault`], for pages that exist. The kernel maps those many at a time, and
    /// writable although the advice names reading.
    pub fn prefault_existing(&self, offset: usize, len: usize) {
        self.populate(offset, len, Advice::LinuxPopulateRead);
    }

    fn populate(&self, offset: usize, len: usize, advice: Advice) -> bool {
        let (offset, len) = from_page_start(offset, len, rustix::param::page_size());
        let start = self.at(offset, len).as_ptr().cast();
        // SAFETY: the range is ours, and neither advice to populate changes a byte.
        let advised = unsafe { rustix::mm::madvise(start, len, advice) };
        !matches!(advised, Err(Errno::NOMEM | Errno::FAULT))
    }

    /// The address of the first byte, with its provenance exposed.
    pub fn address(&self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    /// The start of a range, which must lie inside the region.
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset, "range outside its region");
        // SAFETY: just checked.
        unsafe { self.start.add(offset) }
    }

    /// Views the bytes at `offset` as a `T`.
    pub fn view<T: Shared>(self: &Arc<Self>, offset: usize) -> View<T> {
        let target = self.at(offset, size_of::<T>()).cast::<T>();
        assert!(target.is_aligned());
        View { target, _region: Arc::clone(self) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every view of it has gone.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A type that can lie in memory that other processes write.
///
/// # Safety
/// Any bytes are a valid value, and every field is an atomic or in an `UnsafeCell`.
pub unsafe trait Shared: Sync {}

/// A `T` in a region, which it keeps mapped.
pub struct View<T> {
    target: NonNull<T>,
    _region: Arc<Region>,
}

// SAFETY: a view is a shared reference to a `Sync` type.
unsafe impl<T: Shared> Send for View<T> {}

// SAFETY: as above.
unsafe impl<T: Shared> Sync for View<T> {}

impl<T> Clone for View<T> {
    fn clone(&self) -> Self {
        Self { target: self.target, _region: Arc::clone(&self._region) }
    }
}

impl<T> Deref for View<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `Region::view` checked range and alignment, and `T` is `Shared`.
        unsafe { self.target.as_ref() }
    }
}

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// Whether the CPU is AMD's, which alone has SSE4a. Its cores do not all share one cache.
#[inline]
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks for a cache line that will be read.
#[inline]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) address.addr(), options(nostack, preserves_flags, nomem));
    }
    let _ = address;
}

/// Asks for the cache lines of `len` bytes that will be read.
#[inline]
pub fn prefetch_lines(start: *const u8, len: usize) {
    (0..len).step_by(64).for_each(|line| prefetch(start.wrapping_add(line)));
}

/// Asks for a cache line that will be read later. The second cache can await more lines at once.
#[inline]
pub fn prefetch_far<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        std::arch::asm!("prefetcht1 [{}]", in(reg) address.addr(), options(nostack, preserves_flags, nomem));
    }
    let _ = address;
}

/// Moves a short run of lines that another core is about to read into the cache that both share,
/// which takes a fifth off its latency on a Xeon. Other processors ignore the instruction.
#[inline]
pub fn demote(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..if len <= DEMOTED_UP_TO { len } else { 0 }).step_by(64) {
        // SAFETY: it is a hint, which never faults and changes nothing.
        unsafe {
            std::arch::asm!("cldemote [{}]", in(reg) start.addr() + line, options(nostack, preserves_flags, readonly));
        }
    }
    let _ = (start, len);
}

/// The reader would overtake the hints for a longer run.
#[cfg(target_arch = "x86_64")]
const DEMOTED_UP_TO: usize = 2048 + 64;

/// Asks for sole ownership of a cache line, so that a later store to it need not wait.
#[inline]
pub fn prefetch_for_write<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, preserves_flags, nomem));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nostack, preserves_flags, nomem));
    }
    let _ = address;
}

/// Widens a range to start on a page, as `madvise` requires. Arm's pages may have 64 KiB.
fn from_page_start(offset: usize, len: usize, page: usize) -> (usize, usize) {
    (offset - offset % page, len + offset % page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_is_prefaulted_from_the_start_of_its_page_whatever_the_page_size() {
        assert_eq!(from_page_start(68 << 10, 100, 4 << 10), (68 << 10, 100));
        assert_eq!(from_page_start(68 << 10, 100, 64 << 10), (64 << 10, 4196));
    }
}
