//! Error handlers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{self, Result, ensure, fail};
use crate::registry::{Registry, lock};
use crate::{comm, environment};

type Callback = unsafe extern "C" fn(*mut Handle, *mut i32, ...);

pub struct Counted {
    callback: Callback,
    /// Handles that the program holds, and communicators that use it.
    users: usize,
}

pub static HANDLERS: Registry<Counted> =
    Registry::new("error handler", ERR_ERRHANDLER, ERRHANDLER_NULL);

/// Stands for the communicator of a call that has none.
pub const NO_COMM: Handle = 0;

static HAS_SET_ON_SELF: AtomicBool = AtomicBool::new(false);

/// One use of a handler.
pub struct Handler(Handle);

impl Handler {
    pub const FATAL: Self = Self(ERRORS_ARE_FATAL);

    fn new(handle: Handle) -> Result<Self> {
        if !is_predefined(handle) {
            HANDLERS.with(handle, |it| it.users += 1)?;
        }
        Ok(Self(handle))
    }
}

impl Clone for Handler {
    fn clone(&self) -> Self {
        Self::new(self.0).unwrap_or(Self::FATAL)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        let _ = release(self.0);
    }
}

fn is_predefined(handle: Handle) -> bool {
    matches!(handle, ERRORS_ARE_FATAL | ERRORS_ABORT | ERRORS_RETURN)
}

fn release(handle: Handle) -> Result {
    let is_last = |it: &mut Counted| {
        it.users -= 1;
        it.users == 0
    };
    if !is_predefined(handle) && HANDLERS.with(handle, is_last)? {
        HANDLERS.remove(handle)?;
    }
    Ok(())
}

/// Tells a communicator's handler of an error.
///
/// An error that has no communicator is `MPI_COMM_SELF`'s since MPI 4, and was `MPI_COMM_WORLD`'s
/// before. A program that sets no handler on the former expects the old rule.
pub fn invoke(mut handle: Handle, mut code: i32) {
    if comm::get(handle).is_err() {
        handle = if HAS_SET_ON_SELF.load(Relaxed) { COMM_SELF } else { COMM_WORLD };
    }
    let handler = comm::get(handle).map_or(Handler::FATAL, |it| lock(&it.handler).clone());
    if let Ok(callback) = HANDLERS.with(handler.0, |it| it.callback) {
        // SAFETY: the program gave this function for such calls.
        unsafe { callback(&mut handle, &mut code) }
    } else if handler.0 != ERRORS_RETURN {
        let (class, text) = error::describe(code).unwrap_or((ERR_UNKNOWN, Vec::new()));
        let line = [b"rankwire: ", &text[..], b"\n"].concat();
        environment::flush_files();
        let _ = std::io::Write::write_all(&mut std::io::stderr(), &line);
        environment::end_job(class.clamp(1, 255));
    }
}

pub fn comm_create_errhandler(function: Ptr<u8>, handle: Ptr<Handle>) -> Result {
    // SAFETY: this is an `MPI_Comm_errhandler_function`.
    let callback =
        unsafe { function.callback() }.ok_or_else(|| fail!(ERR_ARG, "the function is null"))?;
    HANDLERS.publish(Counted { callback, users: 1 }, handle)
}

pub fn comm_set_errhandler(comm: Handle, handler: Handle) -> Result {
    *lock(&comm::get(comm)?.handler) = Handler::new(handler)?;
    HAS_SET_ON_SELF.fetch_or(comm == COMM_SELF, Relaxed);
    Ok(())
}

pub fn comm_get_errhandler(comm: Handle, handle: Ptr<Handle>) -> Result {
    let handler = lock(&comm::get(comm)?.handler).clone();
    handle.set(handler.0)?;
    // The use passes to the program.
    std::mem::forget(handler);
    Ok(())
}

pub fn comm_call_errhandler(comm: Handle, code: i32) -> Result {
    comm::get(comm)?;
    ensure!(code >= 0, ERR_ARG, "{code} is not an error code");
    invoke(comm, code);
    Ok(())
}

pub fn errhandler_free(handle: Ptr<Handle>) -> Result {
    release(handle.get()?)?;
    handle.set(ERRHANDLER_NULL)
}
