#![doc = include_str!("../README.md")]

mod attributes;
mod awaited;
mod backends;
#[doc(hidden)]
pub mod cuda;
mod error;
#[doc(hidden)]
pub mod hip;
mod kind;
pub mod level_zero;
mod query;

pub use attributes::Attributes;
pub use backends::{Backend, MemoryKind};
pub use error::Error;
#[doc(hidden)]
pub use kind::{Description, Placement};
pub use query::{has_no_driver, query};
