//! Converts between handles and integers without a lock, since every call through MPICH's ABI or
//! from Fortran does so.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::abi::{HANDLE_KINDS, SUCCESS};
use crate::args::{Handle, Ptr};
use crate::conversion;
use crate::error::Result;
use crate::request::handles::sent;

const PLACES: usize = 2048;

/// For each kind, handles that are their integers with a stamp. A program has an integer only from
/// [`rankwire_to_int`], so what is here for it is the newest handle that had it.
/// `bindings/wrapper.h` uses it directly, to save a call for each handle.
#[unsafe(export_name = "rankwire_recent_handles")]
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

#[inline(always)]
pub fn request_kind() -> usize {
    HANDLE_KINDS.iter().position(|it| *it == "Request").expect("it is listed")
}

/// Runs a send or a receive of MPICH's ABI, and gives the program its request as an integer.
#[inline(always)]
pub fn with_mpich_request(request: Ptr<i32>, call: impl FnOnce(Ptr<Handle>) -> Result) -> Result {
    request.check()?;
    let handle = Ptr::lend(0, |made| call(made).and_then(|()| made.get()))?;
    if sent(handle).is_some() {
        // Its status is undefined, so only its mark is kept, as `Request_in` of mpich.c expects.
        return request.set(1 << 29);
    }
    place(request_kind(), handle as i32).store(handle, Relaxed);
    request.set(handle as i32)
}

static TO_MPICH_CODE: OnceLock<extern "C" fn(i32) -> i32> = OnceLock::new();

/// `libmpi.so.12` calls this as it is loaded.
#[unsafe(no_mangle)]
extern "C" fn rankwire_set_mpich_codes(translate: extern "C" fn(i32) -> i32) {
    TO_MPICH_CODE.get_or_init(|| translate);
}

#[inline(always)]
pub fn mpich_code(code: i32) -> i32 {
    if code == SUCCESS { code } else { TO_MPICH_CODE.get().map_or(code, |it| it(code)) }
}
