//! A `bool` as a buffer. A peer may send any byte, while a `bool` must hold 0 or 1.
//!
//! So it lends itself for writing only to callers that know what it is. A blocking call receives
//! into a byte of its own, and a request [mends](crate::request::Held::mend_at_end) the byte before
//! it gives the buffer back.

use super::{Buffer, BufferMut, Lend, LendMut, Loan};
use crate::{Error, ErrorKind, Result};

/// It travels as one `u8`, and any byte but 0 arrives as `true`.
impl Buffer for bool {
    type Element = u8;
}

/// Receives and collectives can fill it, blocking or as requests. A scope, a window, a file and a
/// neighbour collective refuse to, with [`ErrorKind::Unsupported`].
impl BufferMut for bool {}

impl Lend for bool {
    const IS_INLINE: bool = true;

    #[inline]
    fn lend(&self) -> Result<Loan> {
        bytemuck::bytes_of(self).lend()
    }
}

impl LendMut for bool {
    fn lend_mut(&mut self) -> Result<Loan> {
        let text = "this call cannot write to a `bool`, since any byte may arrive; give it a `u8`";
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    #[inline(always)]
    fn as_bool(&mut self) -> Option<&mut bool> {
        Some(self)
    }
}

/// Runs a blocking call on a byte that stands in for a `bool`.
pub(crate) fn through_byte<R>(flag: &mut bool, call: impl FnOnce(&mut u8) -> R) -> R {
    let mut byte = u8::from(*flag);
    let outcome = call(&mut byte);
    *flag = byte != 0;
    outcome
}
