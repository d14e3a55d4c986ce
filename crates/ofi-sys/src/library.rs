//! Loads libfabric and finds its exported functions.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::transmute_copy;
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::os::unix;

use crate::environment::with_defaults;
use crate::{
    API_VERSION, FI_PROV_ATTR_ONLY, LATEST_API_VERSION, fi_fabric_attr, fi_info, fid_fabric,
    keeping_signal_handlers,
};

/// The file name of libfabric 1.x and 2.x alike.
pub const SONAME: &str = "libfabric.so.1";

/// Why libfabric cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LoadError {
    /// The file is missing or cannot be loaded.
    #[error(
        "cannot load libfabric ({0}); install version 1.17 or later (Debian and Ubuntu: \
         libfabric1, Fedora and conda-forge: libfabric), or add its folder to LD_LIBRARY_PATH"
    )]
    Missing(String),
    /// The file lacks a function.
    #[error("{path} is not libfabric, since it lacks {symbol}; name the file {SONAME} instead")]
    NotLibfabric {
        /// The file.
        path: String,
        /// The function.
        symbol: String,
    },
    /// The library is older than the bindings.
    #[error("libfabric {0}.{1} is too old; install version 1.17 or later")]
    TooOld(u32, u32),
}

/// The functions that libfabric exports. It is never unloaded, since providers leave threads and
/// exit handlers behind.
#[derive(Clone, Copy)]
pub struct Library {
    /// `fi_getinfo`.
    pub getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    /// `fi_freeinfo`.
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// `fi_dupinfo`. Given null, it allocates an empty tree.
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// `fi_fabric`.
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    version: u32,
}

impl Library {
    /// Loads the file at `path`, or [`SONAME`] from the folder at `path` or the loader's own path.
    pub fn load(path: Option<&Path>) -> Result<Self, LoadError> {
        let path = match path {
            Some(folder) if folder.is_dir() => folder.join(SONAME),
            Some(file) => file.to_owned(),
            None => SONAME.into(),
        };
        let handle = open(path.as_os_str())?;
        // SAFETY: each field's type is the prototype that fabric.h gives the function.
        let library = unsafe {
            let version: unsafe extern "C" fn() -> u32 = find(handle, &path, c"fi_version")?;
            // The newest version of each symbol: the three that share `fi_info` then agree on it.
            Self {
                getinfo: find(handle, &path, c"fi_getinfo")?,
                freeinfo: find(handle, &path, c"fi_freeinfo")?,
                dupinfo: find(handle, &path, c"fi_dupinfo")?,
                fabric: find(handle, &path, c"fi_fabric")?,
                strerror: find(handle, &path, c"fi_strerror")?,
                version: version(),
            }
        };
        if library.version < API_VERSION {
            let (major, minor) = library.version();
            return Err(LoadError::TooOld(major, minor));
        }
        Ok(library)
    }

    /// The library's major and minor version.
    pub fn version(&self) -> (u32, u32) {
        (self.version >> 16, self.version & 0xffff)
    }

    /// The API version to ask this library for.
    pub fn api_version(&self) -> u32 {
        self.version.min(LATEST_API_VERSION)
    }

    /// Starts the providers, telling them to expect so many peers unless `FI_UNIVERSE_SIZE` is set.
    /// libfabric reads that only once, so this does nothing after any other call.
    pub fn start(&self, peers: usize) {
        // SAFETY: with this flag, all but the version and the output may be null.
        let list_providers = || unsafe {
            let mut found = null_mut();
            (self.getinfo)(API_VERSION, null(), null(), FI_PROV_ATTR_ONLY, null(), &mut found);
            (self.freeinfo)(found);
        };
        with_defaults(&[("FI_UNIVERSE_SIZE", &peers.to_string())], list_providers);
    }

    /// The text for an error code of either sign.
    pub fn error_text(&self, code: c_int) -> String {
        // SAFETY: `fi_strerror` takes any number and returns a terminated string.
        let text = unsafe { CStr::from_ptr((self.strerror)(code.saturating_abs())) };
        text.to_string_lossy().into_owned()
    }
}

fn open(path: &OsStr) -> Result<*mut c_void, LoadError> {
    let flags = unix::RTLD_NOW | unix::RTLD_LOCAL;
    // SAFETY: libfabric's initialisers are sound to run; what they do to signals is undone.
    keeping_signal_handlers(|| unsafe { unix::Library::open(Some(path), flags) })
        .map(unix::Library::into_raw)
        .map_err(|error| {
            let cause = std::error::Error::source(&error);
            LoadError::Missing(cause.map_or_else(|| error.to_string(), ToString::to_string))
        })
}

/// # Safety
/// `handle` is an open library, and `F` is the type of a pointer to its function `name`.
unsafe fn find<F>(handle: *mut c_void, path: &Path, name: &CStr) -> Result<F, LoadError> {
    // SAFETY: the handle is open and the name is terminated.
    let address = unsafe { libc::dlsym(handle, name.as_ptr()) };
    if address.is_null() {
        return Err(LoadError::NotLibfabric {
            path: path.display().to_string(),
            symbol: name.to_string_lossy().into_owned(),
        });
    }
    // SAFETY: the caller vouches for `F`.
    Ok(unsafe { transmute_copy(&address) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_for(path: &str) -> String {
        Library::load(Some(Path::new(path))).err().expect("must not load").to_string()
    }

    #[test]
    fn a_missing_library_is_named_with_what_to_install() {
        let text = error_for("/nowhere/libfabric.so.1");
        assert!(text.contains("/nowhere/libfabric.so.1") && text.contains("libfabric1"), "{text}");
    }

    #[test]
    fn another_library_is_told_from_libfabric() {
        let text = error_for("libc.so.6");
        assert!(text.contains("libc.so.6 is not libfabric"), "{text}");
    }
}
