//! Errors, their classes, and the codes by which C learns their texts.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use rankwire::ErrorKind;

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::{self, Comm};
use crate::handlers::Handler;
use crate::registry::{Shared, lock};

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Error(pub Box<Details>);

#[derive(Clone)]
pub struct Details {
    /// A class, or the code that a callback returned.
    pub class: i32,
    pub text: String,
    /// Whose handler is told, if not that of the call's communicator.
    pub comm: Option<Handle>,
    /// Keeps that communicator, if it has been freed, until its handler has been told.
    kept: Option<Shared<Comm>>,
    /// The handler of an object that has gone, or could not be made.
    pub handler: Option<Handler>,
}

macro_rules! fail {
    ($class:expr, $($text:tt)+) => { $crate::error::Error::new($class, format_args!($($text)+)) };
}

macro_rules! ensure {
    ($holds:expr, $($error:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::fail!($($error)+));
        }
    };
}

pub(crate) use {ensure, fail};

/// Our codes are a class plus a multiple of this.
const CLASSES: i32 = 128;
/// Our codes start above those of the tools interface.
const FIRST_CODE: i32 = 2048;

/// The class and text of each recent code of ours, and of all that the program has added.
static CODES: Mutex<BTreeMap<i32, (i32, Vec<u8>)>> = Mutex::new(BTreeMap::new());

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(class: i32, text: std::fmt::Arguments<'_>) -> Self {
        Self(Box::new(Details {
            class,
            text: text.to_string(),
            comm: None,
            kept: None,
            handler: None,
        }))
    }

    pub fn on(mut self, comm: Handle) -> Self {
        (self.0.comm, self.0.kept) = (Some(comm), comm::get(comm).ok());
        self
    }

    pub fn for_handler(mut self, object: Handle, handler: Handler) -> Self {
        (self.0.comm, self.0.handler) = (Some(object), Some(handler));
        self
    }

    /// A code for which `MPI_Error_string` gives this text, until some hundred more are made.
    pub fn code(&self, function: &str) -> i32 {
        static NEXT: Mutex<i32> = Mutex::new(FIRST_CODE);
        let Details { class, text, .. } = &*self.0;
        if !(1..CLASSES).contains(class) {
            return *class;
        }
        let mut next = lock(&NEXT);
        let code = *next + class;
        *next = if *next + CLASSES > ERR_LASTCODE { FIRST_CODE } else { *next + CLASSES };
        let text = format!("{function}: {}: {text}", class_name(*class).unwrap_or_default());
        lock(&CODES).insert(code, (*class, text.into_bytes()));
        code
    }
}

impl From<rankwire::Error> for Error {
    #[cold]
    fn from(error: rankwire::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::InvalidRank => ERR_RANK,
            ErrorKind::InvalidArgument => ERR_ARG,
            ErrorKind::Truncated => ERR_TRUNCATE,
            ErrorKind::Mismatch => ERR_NOT_SAME,
            ErrorKind::PeerFailed if comm::any().is_some_and(|it| it.outlives_ranks()) => {
                X_ERR_PROC_FAILED
            }
            ErrorKind::PeerFailed => ERR_PROC_ABORTED,
            ErrorKind::Revoked => X_ERR_REVOKED,
            ErrorKind::OutsideWindow => ERR_RMA_RANGE,
            ErrorKind::WrongEpoch => ERR_RMA_SYNC,
            ErrorKind::Unsupported => ERR_UNSUPPORTED_OPERATION,
            ErrorKind::File => error.io_kind().map_or(ERR_IO, class_in_file),
            _ => ERR_OTHER,
        };
        fail!(class, "{error}")
    }
}

fn class_in_file(cause: io::ErrorKind) -> i32 {
    use io::ErrorKind::*;
    match cause {
        NotFound => ERR_NO_SUCH_FILE,
        AlreadyExists => ERR_FILE_EXISTS,
        PermissionDenied => ERR_ACCESS,
        ReadOnlyFilesystem => ERR_READ_ONLY,
        StorageFull => ERR_NO_SPACE,
        QuotaExceeded => ERR_QUOTA,
        InvalidFilename | NotADirectory | IsADirectory => ERR_BAD_FILE,
        ResourceBusy | ExecutableFileBusy => ERR_FILE_IN_USE,
        _ => ERR_IO,
    }
}

/// The result of a callback of the program's.
pub fn returned(code: i32) -> Result {
    ensure!(code == SUCCESS, code, "a callback of the program's failed");
    Ok(())
}

fn class_name(class: i32) -> Option<&'static str> {
    let found = NAMES.iter().find(|(value, _)| *value as i32 == class);
    found.map(|(_, name)| *name).filter(|name| class == SUCCESS || name.contains("_ERR_"))
}

pub fn describe(code: i32) -> Result<(i32, Vec<u8>)> {
    let known = lock(&CODES).get(&code).cloned();
    let known = known.or_else(|| class_name(code).map(|name| (code, name.into())));
    known.ok_or_else(|| fail!(ERR_ARG, "{code} is not an error code"))
}

pub fn last_used_class() -> i32 {
    let codes = lock(&CODES);
    codes.values().map(|(class, _)| *class).fold(ERR_LASTCODE, i32::max)
}

pub fn error_class(code: i32, class: Ptr<i32>) -> Result {
    class.set(describe(code)?.0)
}

pub fn error_string(code: i32, text: Ptr<u8>, len: Ptr<i32>) -> Result {
    len.set(text.set_text(&describe(code)?.1, MAX_ERROR_STRING)?)
}

fn add(class: Option<i32>, code: Ptr<i32>) -> Result {
    let mut codes = lock(&CODES);
    let new = codes.keys().copied().fold(ERR_LASTCODE, i32::max) + 1;
    code.set(new)?;
    codes.insert(new, (class.unwrap_or(new), Vec::new()));
    Ok(())
}

pub fn add_error_class(class: Ptr<i32>) -> Result {
    add(None, class)
}

pub fn add_error_code(class: i32, code: Ptr<i32>) -> Result {
    ensure!(describe(class)?.0 == class, ERR_ARG, "{class} is a code and not a class");
    add(Some(class), code)
}

fn set_text(code: i32, text: Vec<u8>) -> Result {
    let mut codes = lock(&CODES);
    let entry = codes.get_mut(&code).filter(|_| code > ERR_LASTCODE);
    entry.ok_or_else(|| fail!(ERR_ARG, "the program has not added the code {code}"))?.1 = text;
    Ok(())
}

pub fn add_error_string(code: i32, text: Ptr<u8>) -> Result {
    set_text(code, text.text()?)
}

pub fn remove_error_string(code: i32) -> Result {
    set_text(code, Vec::new())
}

pub fn remove_error_code(code: i32) -> Result {
    let has_codes = lock(&CODES).iter().any(|(other, (class, _))| *class == code && *other != code);
    ensure!(!has_codes, ERR_ARG, "the class {code} still has codes; remove them first");
    let has_text = code > ERR_LASTCODE && !describe(code)?.1.is_empty();
    ensure!(!has_text, ERR_ARG, "the code {code} still has a string; remove that first");
    remove_error_string(code)?;
    lock(&CODES).remove(&code);
    Ok(())
}

pub use remove_error_code as remove_error_class;
