//! Runs the code in the manual as doctests. It is apart from `rankwire`, whose package lacks the pages.
#![cfg(doctest)]

#[doc = include_str!("../../../docs/guide.md")]
mod guide {}

#[doc = include_str!("../../../docs/gpu-memory.md")]
mod gpu_memory {}

#[doc = include_str!("../../../docs/layouts.md")]
mod layouts {}

#[doc = include_str!("../../../docs/from-mpi.md")]
mod from_mpi {}

#[doc = include_str!("../../../docs/collectives.md")]
mod collectives {}
