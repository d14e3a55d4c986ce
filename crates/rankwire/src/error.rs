//! What can go wrong, in words that name the cause and the cure.

use std::path::Path;
use std::{fmt, io};

use rankwire_core::Fault;

use crate::Status;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A rank is not in the communicator.
    InvalidRank,
    /// A buffer, length or other argument makes no sense.
    InvalidArgument,
    /// The message is longer than the receive, which holds its first bytes.
    Truncated,
    /// The ranks disagree on a size, a root or an operation.
    Mismatch,
    /// The receive was cancelled before it matched.
    Cancelled,
    /// The peer finalized without sending, or without receiving, this message.
    PeerFinalized,
    /// A peer died, or could not do its part.
    PeerFailed,
    /// This rank has finalized.
    Finalized,
    /// A stated limit was passed.
    Limit,
    /// This machine, or this kind of memory, cannot do that.
    Unsupported,
    /// A GPU or its driver failed.
    Gpu,
    /// libfabric or shared memory is missing or failed.
    Transport,
    /// The launcher cannot be reached or understood.
    Launcher,
    /// A `RANKWIRE_` variable has a bad value.
    Setting,
    /// A one-sided operation names bytes that its target does not expose.
    OutsideWindow,
    /// A call on a window does not fit the epoch that this rank is in.
    WrongEpoch,
    /// The file system refused a call. [`Error::io_kind`] says why.
    File,
    /// Some rank has revoked the communicator.
    Revoked,
    /// Every rank of a [`local`](crate::local) job waits for another. The text is the hang report.
    Deadlock,
}

/// A failed call. Its text names the cause and the cure.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    /// The length of the end of the text that is the cause, after all that says what was being done.
    cause_len: usize,
    status: Option<Status>,
    /// The system's code, for an error of a file. 0 if the file ended too soon.
    errno: Option<i32>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        let text = text.into();
        Self(Box::new(Details { kind, cause_len: text.len(), text, status: None, errno: None }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    /// Not a `From`, which would make an internal type public.
    #[cold]
    pub(crate) fn of_fault(fault: Fault) -> Self {
        let kind = match fault {
            Fault::Transport(_) => ErrorKind::Transport,
            Fault::Gpu(_) => ErrorKind::Gpu,
            Fault::PeerLost(_) => ErrorKind::PeerFailed,
        };
        Self::new(kind, fault.to_string())
    }

    #[cold]
    pub(crate) fn of_file(action: &str, path: &Path, cause: &io::Error) -> Self {
        let cure = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "; free some space, or write elsewhere"
            }
            io::ErrorKind::NotFound => "; check that every node has that path",
            io::ErrorKind::FileTooLarge => "; check `ulimit -f` and the file system's limit",
            _ => "",
        };
        let text = format!("cannot {action} {}: {cause}{cure}", path.display());
        let mut error = Self::new(ErrorKind::File, text);
        let ends_early = cause.kind() == io::ErrorKind::UnexpectedEof;
        error.0.errno = cause.raw_os_error().or(Some(if ends_early { 0 } else { libc::EIO }));
        error
    }

    /// The message that tells other ranks of it.
    pub(crate) fn to_report(&self) -> Vec<u8> {
        [&self.0.errno.unwrap_or(-1).to_ne_bytes(), self.0.text.as_bytes()].concat()
    }

    /// A file's error keeps its class. Any other, such as a bad argument, is a mismatch.
    pub(crate) fn from_report(rank: usize, report: &[u8]) -> Self {
        let (errno, text) = report.split_first_chunk().unwrap_or((&[0xff; 4], &[]));
        let errno = Some(i32::from_ne_bytes(*errno)).filter(|&it| it >= 0);
        let kind = if errno.is_some() { ErrorKind::File } else { ErrorKind::Mismatch };
        let mut error = Self::new(kind, format!("rank {rank}: {}", String::from_utf8_lossy(text)));
        error.0.errno = errno;
        error
    }

    /// Says, in front, what was being done. The rank that was doing it stays first, and is named once.
    pub(crate) fn during(mut self, action: impl fmt::Display) -> Self {
        let (action, text) = (action.to_string(), &self.0.text);
        let actions = &text[..text.len() - self.0.cause_len];
        let rank_len = actions.find(": ").filter(|_| actions.starts_with("rank ")).map(|it| it + 2);
        let (rank, rest) = text.split_at(rank_len.unwrap_or(0));
        let rank = if action.starts_with("rank ") { "" } else { rank };
        self.0.text = format!("{rank}{action}: {rest}");
        self
    }

    /// Forgets what was being done, where that was a message of the library's own.
    pub(crate) fn into_cause(mut self) -> Self {
        self.0.text.drain(..self.0.text.len() - self.0.cause_len);
        self
    }

    pub(crate) fn with_status(mut self, status: Status) -> Self {
        self.0.status = Some(status);
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why the file system refused, for an error of the kind [`ErrorKind::File`].
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        self.0.errno.map(|errno| match errno {
            0 => io::ErrorKind::UnexpectedEof,
            _ => io::Error::from_raw_os_error(errno).kind(),
        })
    }

    /// The sender, tag and full length of a message that did not fit its receive.
    pub fn status(&self) -> Option<Status> {
        self.0.status
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

/// The text too, since this is what `main` and `unwrap` show.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<gpu_attr::Error> for Error {
    #[cold]
    fn from(error: gpu_attr::Error) -> Self {
        let kind = match error {
            gpu_attr::Error::OutOfBounds { .. } => ErrorKind::InvalidArgument,
            _ => ErrorKind::Gpu,
        };
        Self::new(kind, error.to_string())
    }
}

/// The error of a request, with the buffer that it owned. `?` turns it into an [`Error`].
///
/// `?` into `anyhow::Error` or another boxed error keeps the buffer too, and so needs
/// `B: Send + Sync + 'static`. `.map_err(rankwire::Error::from)?` drops it, and works for any `B`.
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, which nothing touches any more.
    pub buffer: B,
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
