//! Asks the backends that are present about a pointer.

use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::backends::ask_in_turn;
use crate::{Attributes, Backend, Error};

const UNSEARCHED: u8 = 1;

const fn bit(backend: Backend) -> u8 {
    const { assert!(Backend::ALL.len() < u8::BITS as usize) };
    2 << backend as u8
}

/// Who must be asked. It is zero on a machine without drivers, so one load answers there.
static ASK: AtomicU8 = AtomicU8::new(UNSEARCHED);

/// Classifies the `len` bytes at `start`, which may lie anywhere inside an allocation.
///
/// The memory is never touched and no driver is started. An empty range, and memory that no
/// running driver knows, is [`Attributes::HOST`]. Any thread may call.
///
/// # Errors
/// [`Error::OutOfBounds`] if the range starts in a driver's allocation and runs past its end;
/// [`Error::Driver`] if a driver fails.
#[inline]
pub fn query(start: *const u8, len: usize) -> Result<Attributes, Error> {
    if has_no_driver() || len == 0 {
        return Ok(Attributes::HOST);
    }
    ask_backends(start.addr(), len)
}

/// Whether [`query`] is known to call everything host memory.
#[doc(hidden)]
#[inline]
pub fn has_no_driver() -> bool {
    ASK.load(Ordering::Acquire) == 0
}

#[inline(never)]
fn ask_backends(start: usize, len: usize) -> Result<Attributes, Error> {
    let mut ask = ASK.load(Ordering::Acquire);
    if ask & UNSEARCHED != 0 {
        ask = search();
    }
    ask_in_turn(|backend| ask & bit(backend) != 0, start, len)
}

#[cold]
fn search() -> u8 {
    static SEARCH: Once = Once::new();
    SEARCH.call_once(|| {
        Backend::ALL.iter().copied().filter(|backend| backend.is_possible()).for_each(include);
        ASK.fetch_and(!UNSEARCHED, Ordering::Release);
    });
    ASK.load(Ordering::Acquire)
}

/// Makes later queries ask this backend too.
pub(crate) fn include(backend: Backend) {
    ASK.fetch_or(bit(backend), Ordering::Release);
}
