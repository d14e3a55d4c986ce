//! An imitation of a GPU, which each test driver offers through its vendor's interface.
//!
//! The CPU faults on touching its device memory. Its copies end late, and between barriers in any
//! order. Addresses are reused with new ids, and handles are never reused. What would be undefined
//! behaviour on a real GPU, such as freeing memory under a copy, aborts the process.
//!
//! Each driver is a shared library with its own copy of this state. A test reaches that copy
//! through [`Controls`]: [`Switch`]es change its behaviour, and [`Counters`] say what it was asked.

mod controls;
#[allow(missing_docs, reason = "only the drivers use it")]
pub mod engine;
#[allow(missing_docs, reason = "only the drivers use it")]
pub mod entry;
pub mod isolated;
#[allow(missing_docs, reason = "only the drivers use it")]
pub mod memory;
pub mod objects;
pub mod state;

pub use controls::{Controls, Counters, SWITCHES_VARIABLE, Switch};
