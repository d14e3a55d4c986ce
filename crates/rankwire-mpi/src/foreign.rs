//! Recognises the handles of other ABIs, so that the error can say what to do.

use std::ffi::{CStr, c_void};

use crate::args::Handle;
use crate::registry::FIRST_SLOT;

/// What is wrong with a handle, if it is another ABI's.
pub fn origin(handle: Handle) -> Option<&'static str> {
    let (stamp, low) = (handle >> 32, handle as u32);
    if stamp == 1 && (low as usize) < FIRST_SLOT {
        // `bindings/mpich.c` adds this stamp.
        Some(
            "is of the standard ABI, but has reached MPICH's. Run code that was built with rankwire's mpicc without --replace-mpi, and build all parts of a program for one ABI",
        )
    } else if is_open_mpis(handle) {
        Some(
            "is Open MPI's, whose ABI rankwire does not have. Rebuild that code with rankwire's mpicc, or install its build for MPICH and run it with `mpiexec --replace-mpi`",
        )
    } else if stamp == 0 && low >> 26 != 0 && low & 0x03ff_0000 == 0 {
        // MPICH has a handle's kind in the top six bits of 32, above a small index.
        Some(
            "is of MPICH's ABI, but has reached the standard one. Link that code to libmpi.so.12 and run it with `mpiexec --replace-mpi`, or rebuild it with rankwire's mpicc",
        )
    } else {
        None
    }
}

/// Its predefined handles are the addresses of its symbols.
fn is_open_mpis(handle: Handle) -> bool {
    // SAFETY: `dladdr` only compares the address, and gives null or a C string for the name.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(std::ptr::without_provenance::<c_void>(handle), &mut found) != 0
            && !found.dli_sname.is_null()
            && CStr::from_ptr(found.dli_sname).to_bytes().starts_with(b"ompi_")
    }
}
