//! Level Zero's types and functions, loaded at run time.
//!
//! This crate is internal to rankwire and may change in any release. `generate.sh` makes the
//! bindings, which cover only what rankwire and its test driver use.

#[allow(missing_docs, non_camel_case_types, non_snake_case, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod export;
mod loader;
mod memory_sync;

pub use bindings::*;
pub use export::ExportDescription;
pub use loader::{Loader, Nullable, PutIpcHandle, already_loaded, load};
pub use memory_sync::{HOST_SCOPE, MemorySync, WaitDescription};
