//! Error handlers.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{self, Result, ensure, fail};
use crate::registry::{Registry, lock};
use crate::session::SESSIONS;
use crate::{comm, environment, file, window};

type Callback = unsafe extern "C" fn(*mut Handle, *mut i32, ...);

/// What a handler can be set on.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Comm,
    Win,
    File,
    Session,
}

pub struct Counted {
    callback: Callback,
    kind: Kind,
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
    pub const RETURN: Self = Self(ERRORS_RETURN);

    /// A use of the program's handler, for an object of that kind.
    pub fn of(handle: Handle, kind: Kind) -> Result<Self> {
        let suits = is_predefined(handle) || HANDLERS.with(handle, |it| it.kind == kind)?;
        ensure!(suits, ERR_ARG, "the error handler was made for another kind of object");
        Self::new(handle)
    }

    /// Tells it of an error, and gives the code as it has left it.
    pub fn invoke(&self, mut object: Handle, mut code: i32) -> i32 {
        if let Ok(callback) = HANDLERS.with(self.0, |it| it.callback) {
            // SAFETY: the program gave this function for such calls.
            unsafe { callback(&mut object, &mut code) }
        } else if self.0 != ERRORS_RETURN {
            let (class, text) = error::describe(code).unwrap_or((ERR_UNKNOWN, Vec::new()));
            let line = [b"rankwire: ", &text[..], b"\n"].concat();
            environment::flush_files();
            let _ = std::io::Write::write_all(&mut std::io::stderr(), &line);
            environment::end_job(class.clamp(1, 255));
        }
        code
    }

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

/// The object whose handler hears of an error, and that handler.
///
/// An error that has no communicator is `MPI_COMM_SELF`'s since MPI 4, and was `MPI_COMM_WORLD`'s
/// before. A program that sets no handler on the former expects the old rule.
pub fn responsible(object: Handle, is_on_file: bool) -> (Handle, Handler) {
    let of_comm = |comm| comm::get(comm).map(|it| lock(&it.handler).clone());
    let of_file = file::FILES.get(object).map(|it| lock(&it.handler).clone());
    if is_on_file && of_file.is_err() {
        return (FILE_NULL, lock(&file::DEFAULT_HANDLER).clone());
    }
    let own = of_file
        .or_else(|_| window::WINDOWS.get(object).map(|it| lock(&it.handler).clone()))
        .or_else(|_| SESSIONS.get(object).map(|it| lock(&it.handler).clone()))
        .or_else(|_| of_comm(object));
    own.map(|handler| (object, handler)).unwrap_or_else(|_| {
        let comm = if HAS_SET_ON_SELF.load(Relaxed) { COMM_SELF } else { COMM_WORLD };
        (comm, of_comm(comm).unwrap_or(Handler::FATAL))
    })
}

fn create(function: Ptr<u8>, kind: Kind, handle: Ptr<Handle>) -> Result {
    // SAFETY: the handlers of all kinds of object have this shape.
    let callback =
        unsafe { function.callback() }.ok_or_else(|| fail!(ERR_ARG, "the function is null"))?;
    HANDLERS.publish(Counted { callback, kind, users: 1 }, handle)
}

fn set(place: &Mutex<Handler>, kind: Kind, handler: Handle) -> Result {
    let new = Handler::of(handler, kind)?;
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
    let (object, handler) = responsible(object, object == FILE_NULL);
    handler.invoke(object, code);
    Ok(())
}

pub fn comm_create_errhandler(function: Ptr<u8>, handle: Ptr<Handle>) -> Result {
    create(function, Kind::Comm, handle)
}

pub fn comm_set_errhandler(comm: Handle, handler: Handle) -> Result {
    set(&comm::get(comm)?.handler, Kind::Comm, handler)?;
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
    create(function, Kind::Win, handle)
}

pub fn win_set_errhandler(window: Handle, handler: Handle) -> Result {
    set(&window::get(window)?.handler, Kind::Win, handler)
}

pub fn win_get_errhandler(window: Handle, handle: Ptr<Handle>) -> Result {
    get(&window::get(window)?.handler, handle)
}

pub fn win_call_errhandler(window: Handle, code: i32) -> Result {
    window::get(window).and_then(|_| call(window, code))
}

fn with_handler_of(file: Handle, visit: impl FnOnce(&Mutex<Handler>) -> Result) -> Result {
    if file == FILE_NULL {
        visit(&file::DEFAULT_HANDLER)
    } else {
        visit(&file::FILES.get(file)?.handler)
    }
}

pub fn file_create_errhandler(function: Ptr<u8>, handle: Ptr<Handle>) -> Result {
    create(function, Kind::File, handle)
}

pub fn file_set_errhandler(file: Handle, handler: Handle) -> Result {
    with_handler_of(file, |place| set(place, Kind::File, handler))
}

pub fn file_get_errhandler(file: Handle, handle: Ptr<Handle>) -> Result {
    with_handler_of(file, |place| get(place, handle))
}

pub fn file_call_errhandler(file: Handle, code: i32) -> Result {
    with_handler_of(file, |_| call(file, code))
}

pub fn session_create_errhandler(function: Ptr<u8>, handle: Ptr<Handle>) -> Result {
    create(function, Kind::Session, handle)
}

pub fn session_set_errhandler(session: Handle, handler: Handle) -> Result {
    set(&SESSIONS.get(session)?.handler, Kind::Session, handler)
}

pub fn session_get_errhandler(session: Handle, handle: Ptr<Handle>) -> Result {
    get(&SESSIONS.get(session)?.handler, handle)
}

pub fn session_call_errhandler(session: Handle, code: i32) -> Result {
    SESSIONS.get(session).and_then(|_| call(session, code))
}

pub fn errhandler_free(handle: Ptr<Handle>) -> Result {
    release(handle.get()?)?;
    handle.set(ERRHANDLER_NULL)
}
