#![doc = include_str!("../README.md")]

mod attributes;
#[doc(hidden)]
pub mod cuda;
mod error;
mod kind;
pub mod level_zero;
mod query;

pub use attributes::Attributes;
pub use error::Error;
pub use kind::{Backend, MemoryKind};
pub use query::{has_no_driver, query};
