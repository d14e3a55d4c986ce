//! What can go wrong between a rank and its launcher.

use crate::line;

/// A failure to reach or understand the launcher.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process is one of several, started by a launcher that offers neither PMI-1 nor PMIx.
    #[error(
        "started by {launcher} ({variable} is set), which offers neither a PMI-1 socket nor PMIx; {cure}"
    )]
    ForeignLauncher {
        /// The launcher's name.
        launcher: &'static str,
        /// The variable that gave it away.
        variable: &'static str,
        /// How to start the job instead.
        cure: &'static str,
    },
    /// The launcher's variables were inherited, but its socket was not.
    #[error(
        "PMI_FD={0} is not a launcher's socket: this process is probably the child of a rank, or \
         its wrapper closed the descriptor; keep it open, start the process with `rankwire run`, \
         or unset PMI_FD, PMI_RANK and PMI_SIZE to run it alone"
    )]
    SocketNotInherited(i32),
    /// The process has already taken the launcher's socket.
    #[error("this process has already joined its job; initialise once and share the handle")]
    AlreadyJoined,
    /// One of the launcher's variables is missing or malformed.
    #[error(
        "{name} is {found}, but must be {expected}; leave it to the launcher, or unset PMI_FD, \
         PMI_RANK and PMI_SIZE to run alone"
    )]
    BadVariable {
        /// The variable.
        name: &'static str,
        /// Its quoted value, or "not set".
        found: String,
        /// What it should hold.
        expected: &'static str,
    },
    /// The socket failed or was closed.
    #[error("lost the launcher ({0}); the job is ending, and the launcher's output says why")]
    LauncherLost(#[from] std::io::Error),
    /// The launcher speaks PMIx, and the library for that cannot be loaded.
    #[error(
        "the launcher speaks PMIx, but its library cannot be loaded ({0}); add the folder of the \
         launcher's libpmix.so.2 to LD_LIBRARY_PATH, or use `srun --mpi=pmi2` or `rankwire run`"
    )]
    NoPmixLibrary(String),
    /// A call of the PMIx library failed.
    #[error(
        "{call} failed ({status}); unless the launcher's output shows that the job is ending, put \
         the folder of the launcher's own libpmix.so.2 first in LD_LIBRARY_PATH"
    )]
    Pmix {
        /// The function.
        call: &'static str,
        /// The library's words for its status.
        status: String,
    },
    /// The launcher is not ours, or is of a release that cannot do this.
    #[error("this launcher does not offer {0}; start the job with rankwire's own mpiexec")]
    NotOffered(&'static str),
    /// A further job could not be started.
    #[error("cannot spawn the job: {0}")]
    SpawnFailed(String),
    /// A name or a port is too long for the name service.
    #[error("a name or a port has {0} bytes, but may have {limit}", limit = crate::names::LENGTH_LIMIT)]
    NameTooLong(usize),
    /// The rank has finalized, or has dropped its client.
    #[error("this rank has left its job, and can ask the launcher nothing more")]
    Left,
    /// The kernel gave no random bytes.
    #[error("cannot draw the job's secret ({0}); allow the getrandom system call")]
    NoRandomness(std::io::Error),
    /// The launcher refused a request, or gave an answer that does not fit it.
    #[error(
        "the launcher answered `{request}` with `{reply}`; check that all ranks run the same \
         version of rankwire, under a launcher that speaks PMI-1"
    )]
    BadReply {
        /// What was asked.
        request: String,
        /// What came back.
        reply: String,
    },
}

impl Error {
    pub(crate) fn bad_reply(request: &str, reply: &str) -> Error {
        Error::BadReply { request: line::excerpt(request), reply: line::excerpt(reply) }
    }
}
