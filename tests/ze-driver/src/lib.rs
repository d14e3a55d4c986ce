//! A Level Zero driver without hardware, loaded by the real loader. It is internal to the tests.
//!
//! It has two devices. The CPU faults on touching their memory, while USM host and shared memory
//! can be touched. Copies end late, and between barriers in any order. Addresses are reused with
//! new ids, and a context knows only its own memory. An IPC handle starts with a descriptor that
//! the importer must replace with its own copy. Freeing memory under a copy aborts the process.
//!
//! A test crate lists this one as a dev-dependency and calls [`install`] first thing, or sets
//! [`LOADER_VARIABLE`] to [`path`] for a child. [`Switch`]es change the driver's behaviour, and
//! [`counters`] says what it was asked.

mod commands;
mod controls;
mod engine;
mod memory;
mod objects;
mod state;
mod tables;

pub use controls::{
    Counters, LOADER_VARIABLE, SWITCHES_VARIABLE, Switch, counters, install, path, set,
};
