//! The functions of AMD's HIP runtime that rankwire uses, loaded at run time.
//!
//! This crate is internal to rankwire and may change in any release. Addresses and handles are
//! plain integers. They follow the headers of ROCm 6.2, and avoid the structures that changed in
//! ROCm 6.

mod compiler;
#[allow(missing_docs, non_upper_case_globals, reason = "the names are those of HIP's headers")]
mod constants;
mod loader;

pub use compiler::DeviceProperties;
pub use constants::*;
pub use loader::{IpcHandle, Runtime, already_loaded, load};
