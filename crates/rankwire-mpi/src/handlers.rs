//! Error handlers.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{self, Result, ensure, fail};
use crate::registry::{Registry, lock};
use crate::{comm, environment, window};

type Callback = unsafe extern "C" fn(*mut Handle, *mut i32, ...);

pub struct Counted {
    callback: Callback,
    is_for_windows: bool,
    /// Handles that the program holds, and objects that use it.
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

/// Tells a communicator's or a window's handler of an error.
///
/// An error that has no communicator is `MPI_COMM_SELF`'s since MPI 4, and was `MPI_COMM_WORLD`'s
/// before. A program that sets no handler on the former expects the old rule.
pub fn invoke(mut handle: Handle, mut code: i32) {
    let of_window = window::WINDOWS.get(handle).map(|it| lock(&it.handler).clone()).ok();
    if of_window.is_none() && comm::get(handle).is_err() {
        handle = if HAS_SET_ON_SELF.load(Relaxed) { COMM_SELF } else { COMM_WORLD };
    }
    let of_comm = || comm::get(handle).map_or(Handler::FATAL, |it| lock(&it.handler).clone());
    let handler = of_window.unwrap_or_else(of_comm);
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

fn create(function: Ptr<u8>, is_for_windows: bool, handle: Ptr<Handle>) -> Result {
    // SAFETY: the handlers of communicators and of windows have this shape.
    let callback =
        unsafe { function.callback() }.ok_or_else(|| fail!(ERR_ARG, "the function is null"))?;
    HANDLERS.publish(Counted { callback, is_for_windows, users: 1 }, handle)
}

fn set(place: &Mutex<Handler>, is_window: bool, handler: Handle) -> Result {
    let suits =
        is_predefined(handler) || HANDLERS.with(handler, |it| it.is_for_windows == is_window)?;
    ensure!(suits, ERR_ARG, "the error handler was made for another kind of object");
    let new = Handler::new(handler)?;
    *lock(place) = new;
    Ok(())
}

fn get(place: &Mutex<Handler>, handle: Ptr<Handle>) -> Result {
    let handler = lock(place).clone();
    handle.set(handler.0)?;
    // The use passes to the program.
    std::mem::forget(handler);
    Ok(())
}

fn call(object: Handle, code: i32) -> Result {
    ensure!(code >= 0, ERR_ARG, "{code} is not an error code");
    invoke(object, code);
    Ok(())
}

pub fn comm_create_errhandler(function: Ptr<u8>, handle: Ptr<Handle>) -> Result {
    create(function, false, handle)
}

pub fn comm_set_errhandler(comm: Handle, handler: Handle) -> Result {
    set(&comm::get(comm)?.handler, false, handler)?;
    HAS_SET_ON_SELF.fetch_or(comm == COMM_SELF, Relaxed);
    Ok(())
}

pub fn comm_get_errhandler(comm: Handle, handle: Ptr<Handle>) -> Result {
    get(&comm::get(comm)?.handler, handle)
}

pub fn comm_call_errhandler(comm: Handle, code: i32) -> Result {
    comm::get(comm).and_then(|_| call(comm, code))
}

pub fn win_create_errhandler(function: Ptr<u8>, handle: Ptr<Handle>) -> Result {
    create(function, true, handle)
}

pub fn win_set_errhandler(window: Handle, handler: Handle) -> Result {
    set(&window::get(window)?.handler, true, handler)
}

pub fn win_get_errhandler(window: Handle, handle: Ptr<Handle>) -> Result {
    get(&window::get(window)?.handler, handle)
}

pub fn win_call_errhandler(window: Handle, code: i32) -> Result {
    window::get(window).and_then(|_| call(window, code))
}

pub fn errhandler_free(handle: Ptr<Handle>) -> Result {
    release(handle.get()?)?;
    handle.set(ERRHANDLER_NULL)
}
