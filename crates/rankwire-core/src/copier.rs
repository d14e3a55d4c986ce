//! What the engine asks of GPUs.

use crate::{Fault, Span, Strided, Token};

/// Copies between any two kinds of memory, without waiting.
///
/// Dropping a copier returns only once the GPUs have let go of every span it was given.
pub trait Copier<A>: Send {
    /// Allocates page-aligned host memory that GPUs copy to and from at full speed.
    ///
    /// # Safety
    /// The span, and every part of it, is used only while the copier lives.
    #[allow(unsafe_code)]
    unsafe fn staging(&mut self, len: usize) -> Result<Span<A>, Fault>;

    /// Queues a copy between non-empty spans of one length. It need not start before `flush`,
    /// and never waits behind the user's own GPU work.
    fn copy(&mut self, to: Span<A>, from: Span<A>, token: Token);

    /// Like [`Self::copy`], between two shapes of one packed length. A copier that returns false
    /// has queued nothing, and is given the blocks one by one.
    fn copy_strided(&mut self, _to: Strided<A>, _from: Strided<A>, _token: Token) -> bool {
        false
    }

    /// Starts the queued copies, in as few driver calls as it can.
    fn flush(&mut self);

    /// Appends the copies that have ended, in any order. Their bytes are visible to all.
    fn poll(&mut self, ended: &mut Vec<(Token, Result<(), Fault>)>);
}
