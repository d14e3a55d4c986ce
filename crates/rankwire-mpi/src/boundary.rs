//! Turns the result of a call, or a panic, into what C sees.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use crate::abi::*;
use crate::args::Handle;
use crate::error::{Error, Result, fail};
use crate::handlers;
use crate::registry::lock;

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
    let code = error.code(function);
    handlers::invoke(error.0.comm.unwrap_or(comm), code);
    code
}

#[inline(never)]
pub fn unsupported(function: &'static str, comm: Handle) -> i32 {
    static LOGGED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let error = match comm {
        COMM_NULL => fail!(ERR_COMM, "the communicator is the null handle"),
        _ => fail!(ERR_UNSUPPORTED_OPERATION, "rankwire does not provide this function"),
    };
    if comm != COMM_NULL
        && tracing::enabled!(tracing::Level::WARN)
        && lock(&LOGGED).insert(function)
    {
        tracing::warn!("{function}: {}", error.0.text);
    }
    // The standard keeps the tools interface away from error handlers.
    if function.starts_with("MPI_T_") { error.code(function) } else { raise(function, comm, error) }
}
