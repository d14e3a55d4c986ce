//! Notices a driver's library that the application loads after the first query.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// A library that may enter the process at any time.
pub(crate) struct Awaited<T> {
    found: OnceLock<T>,
    /// What [`libraries_loaded`] said before the last search that failed.
    searched_at: AtomicU64,
}

impl<T> Awaited<T> {
    pub const fn new() -> Self {
        Self { found: OnceLock::new(), searched_at: AtomicU64::new(0) }
    }

    /// What `search` has found. It searches again only after the process has loaded a library.
    #[inline]
    pub fn get(&self, search: impl FnOnce() -> Option<T>) -> Option<&T> {
        self.found.get().or_else(|| self.search_new_libraries(search))
    }

    #[inline(never)]
    fn search_new_libraries(&self, search: impl FnOnce() -> Option<T>) -> Option<&T> {
        let loads = libraries_loaded();
        if self.searched_at.load(Ordering::Relaxed) == loads {
            return None;
        }
        let Some(found) = search() else {
            self.searched_at.store(loads, Ordering::Relaxed);
            return None;
        };
        Some(self.found.get_or_init(|| found))
    }
}

/// How many libraries the process has ever loaded.
fn libraries_loaded() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the C library describes one object, and `out` is the count below.
        unsafe { out.cast::<u64>().write((*info).dlpi_adds) };
        1
    }
    let mut count = 0_u64;
    // SAFETY: `first` writes only the count.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// Whether the kernel drives a GPU, which one of these files shows. Under WSL, every vendor's GPU
/// is behind `/dev/dxg`.
pub(crate) fn has_gpu(signs: &[&str]) -> bool {
    signs.iter().chain(&["/dev/dxg"]).any(|sign| Path::new(sign).exists())
}

/// Whether `dlopen` would find a library. This does not load it.
pub(crate) fn is_installed(name: &CStr) -> bool {
    // SAFETY: with `RTLD_NOLOAD` no initialiser runs. A file that is found but not loaded is no error.
    unsafe {
        libc::dlerror();
        let loaded = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if loaded.is_null() { libc::dlerror().is_null() } else { libc::dlclose(loaded) == 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::is_installed;

    #[test]
    fn a_library_is_found_without_being_loaded() {
        assert!(is_installed(c"libc.so.6") && is_installed(c"libresolv.so.2"));
        assert!(!is_installed(c"libgpu-attr-absent.so.1"));
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libresolv"));
    }
}
