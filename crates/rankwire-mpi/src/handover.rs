//! Lets a Rust program share communicators with C libraries.
//!
//! Such a program links this crate, so the `MPI_` functions are its own, and run on its engine.

use std::cell::UnsafeCell;
use std::fmt;

use rankwire::Communicator;

use crate::abi::*;
use crate::args::Ptr;
use crate::error::Error;
use crate::{comm, environment};

/// C's `MPI_Comm`, for use in `extern "C"` declarations.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MpiComm(usize);

/// Why MPI could not start, or a communicator could not be handed over.
#[derive(Clone, Debug)]
pub struct MpiError(String);

impl fmt::Display for MpiError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for MpiError {}

fn reported(error: Error) -> MpiError {
    MpiError(error.0.text)
}

/// Takes the place of [`rankwire::init`]. It does what `MPI_Init_thread` does for
/// `MPI_THREAD_MULTIPLE`, unless C has initialised MPI, and gives a duplicate of `MPI_COMM_WORLD`.
///
/// Every rank calls it. The job ends with [`Communicator::finalize`] or with `MPI_Finalize`.
pub fn init() -> Result<Communicator, MpiError> {
    if comm::any().is_none() {
        let start = |level| environment::init_thread(Ptr::NULL, Ptr::NULL, THREAD_MULTIPLE, level);
        Ptr::lend(0, start).map_err(reported)?;
    }
    from_c(MpiComm(COMM_WORLD))?.duplicate().map_err(|error| reported(error.into()))
}

/// A handle to the same communicator, which C frees with `MPI_Comm_free`.
///
/// The two sides' messages match each other. A library that wants its own calls `MPI_Comm_dup`.
pub fn to_c(ranks: &Communicator) -> Result<MpiComm, MpiError> {
    let handle = UnsafeCell::new(COMM_NULL);
    comm::adopt(ranks.clone(), Ptr::to(&handle)).map_err(reported)?;
    Ok(MpiComm(handle.into_inner()))
}

/// The communicator behind a handle. It stays usable after C has freed the handle.
pub fn from_c(handle: MpiComm) -> Result<Communicator, MpiError> {
    comm::get(handle.0).map(|comm| comm.ranks.clone()).map_err(reported)
}
