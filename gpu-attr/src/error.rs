//! Why a range could not be classified.

use crate::{Backend, MemoryKind};

/// Why a range could not be classified.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The range starts in a driver's memory and runs past its end.
    #[error(
        "{len} bytes at {start:#x} run past the end of their {kind} allocation, which has \
         {available} bytes from there; check the length and the offset"
    )]
    #[non_exhaustive]
    OutOfBounds {
        /// The kind of the allocation.
        kind: MemoryKind,
        /// The address of the range.
        start: usize,
        /// The length of the range.
        len: usize,
        /// How many bytes the allocation has from `start`.
        available: usize,
    },
    /// A driver failed.
    #[error(
        "{backend} call {call} failed with code {code} ({code:#x}); check that the context is \
         alive and that earlier GPU work did not fail"
    )]
    #[non_exhaustive]
    Driver {
        /// Whose driver it was.
        backend: Backend,
        /// The name of the function.
        call: &'static str,
        /// The driver's own code.
        code: u32,
    },
    /// A backend's library is not installed, or has no device.
    #[error("{backend} is not available: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The backend that was asked for.
        backend: Backend,
        /// What is missing.
        reason: String,
    },
}
