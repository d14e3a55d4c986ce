//! Turns the result of a call, or a panic, into what C sees.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::*;
use crate::args::Handle;
use crate::error::{Error, Result, fail};
use crate::handlers;

#[inline(always)]
pub fn enter(function: &'static str, comm: Handle, call: impl FnOnce() -> Result) -> i32 {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => SUCCESS,
        Ok(Err(error)) => raise(function, comm, error),
        Err(_) => raise(function, comm, fail!(ERR_INTERN, "a bug in rankwire; please report it")),
    }
}

#[cold]
#[inline(never)]
fn raise(function: &str, comm: Handle, error: Error) -> i32 {
    // The standard keeps the tools interface away from error handlers and from other classes.
    if function.starts_with("MPI_T_") {
        tracing::info!("{function}: {}", error.0.text);
        return if error.0.class < T_ERR_CANNOT_INIT { T_ERR_INVALID } else { error.0.class };
    }
    let is_on_file = function.starts_with("MPI_File_") || function.contains("_datarep");
    let (code, object) = (error.code(function), error.0.comm.unwrap_or(comm));
    let (object, handler) = match error.0.handler {
        Some(handler) => (object, handler),
        None => handlers::responsible(object, is_on_file),
    };
    let left = handler.invoke(object, code);
    // As in MPICH, a file's handler may change what the call returns.
    if is_on_file { left } else { code }
}
