//! Says what a pointer is: host, CUDA or Level Zero memory.

mod attributes;
mod error;
mod kind;

pub use attributes::Attributes;
pub use error::Error;
pub use kind::{Backend, MemoryKind};

/// Classifies the `len` bytes at `start`. No backend is asked yet.
pub fn query(_start: *const u8, _len: usize) -> Result<Attributes, Error> {
    Ok(Attributes::HOST)
}
