//! Converts between handles and integers without a lock, since every call through MPICH's ABI or
//! from Fortran does so.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::abi::HANDLE_KINDS;
use crate::args::Handle;
use crate::conversion;

const PLACES: usize = 2048;

/// For each kind, handles that are their integers with a stamp. A program has an integer only from
/// [`rankwire_to_int`], so what is here for it is the newest handle that had it.
static RECENT: [[AtomicUsize; PLACES]; HANDLE_KINDS.len()] =
    [const { [const { AtomicUsize::new(0) }; PLACES] }; HANDLE_KINDS.len()];

/// The high bits of a request's integer name its worker.
#[inline(always)]
fn place(kind: usize, integer: i32) -> &'static AtomicUsize {
    &RECENT[kind][(integer ^ integer >> 17) as usize % PLACES]
}

/// `kind` is an index into [`HANDLE_KINDS`].
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_to_int(kind: usize, handle: Handle) -> i32 {
    let integer = conversion::to_int(handle);
    if integer == handle as i32 {
        place(kind, integer).store(handle, Relaxed);
    }
    integer
}

#[unsafe(no_mangle)]
pub extern "C" fn rankwire_from_int(kind: usize, integer: i32) -> Handle {
    match place(kind, integer).load(Relaxed) {
        handle if handle as i32 == integer => handle,
        // A send that has ended as it was posted comes this way, so it is spared the search for its kind.
        _ if HANDLE_KINDS[kind] == "Request" => conversion::from_int("Request", integer),
        _ => conversion::from_int(HANDLE_KINDS[kind], integer),
    }
}
