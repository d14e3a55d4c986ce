//! Puts programs that were built for MPICH on our libraries of the same ABI.
//!
//! A preloaded library answers every later request for its SONAME, whatever the RPATH, from the
//! loader and from `dlopen` alike. Its symbols also come before those of any other copy.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use super::environment::value_in;

/// Where the libraries are, from the folder above the launcher's.
const FOLDER: &str = "lib/mpich-abi";

const C_LIBRARY: &str = "libmpi.so.12";
const FORTRAN_LIBRARY: &str = "libmpifort.so.12";

/// This host's copy of the libraries.
pub struct Replacement {
    folder: PathBuf,
}

impl Replacement {
    pub fn find() -> io::Result<Replacement> {
        let program = std::env::current_exe()?;
        let mut folder = program.ancestors().nth(2).unwrap_or(&program).join(FOLDER);
        if !folder.join(C_LIBRARY).is_file() {
            return Err(io::Error::other(format!(
                "--replace-mpi needs {}; use the mpiexec of a prefix that ci/dist or pip has laid out",
                folder.join(C_LIBRARY).display()
            )));
        }
        // The loader's lists have no quoting, so such a folder goes by a descriptor that we keep.
        if folder.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
            let kept = Box::leak(Box::new(File::open(&folder)?));
            folder = format!("/proc/{}/fd/{}", std::process::id(), kept.as_raw_fd()).into();
        }
        Ok(Replacement { folder })
    }

    pub fn apply(&self, command: &mut Command) {
        let libraries = [C_LIBRARY, FORTRAN_LIBRARY].map(|name| self.folder.join(name));
        let libraries = libraries.into_iter().filter(|path| path.is_file()).map(OsString::from);
        let join = |items: Vec<OsString>| {
            items.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(":".as_ref())
        };
        // A profiler that the user preloads must come before the library that it wraps.
        let preloaded = value_in(command, "LD_PRELOAD").into_iter().chain(libraries);
        let searched =
            [self.folder.clone().into()].into_iter().chain(value_in(command, "LD_LIBRARY_PATH"));
        command.env("LD_PRELOAD", join(preloaded.collect()));
        command.env("LD_LIBRARY_PATH", join(searched.collect()));
        // mpi4py would open the library beside Python by its path, only to look at it.
        command.env("MPI4PY_LIBMPI", self.folder.join(C_LIBRARY));
    }
}
