//! The names of routes, and of the reasons for taking them.

use std::fmt;

/// The way that one end of a message moved its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(u32)]
pub enum Route {
    /// In one libfabric message, small enough to need no completion.
    Inject,
    /// In one libfabric message, together with its envelope.
    Eager,
    /// libfabric moved the user's buffer itself, after a handshake.
    Direct,
    /// In chunks, through pinned host memory.
    Staged,
    /// Through a shared-memory ring.
    Ring,
    /// Straight between two host buffers, with both ranks copying.
    Cooperative,
    /// Straight between two buffers, by a GPU that has mapped the peer's.
    Ipc,
    /// Through device memory that both ranks have mapped.
    Bounce,
}

impl Route {
    /// Every route.
    pub const ALL: &[Route] = &[
        Self::Inject,
        Self::Eager,
        Self::Direct,
        Self::Staged,
        Self::Ring,
        Self::Cooperative,
        Self::Ipc,
        Self::Bounce,
    ];
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Inject => "inject",
            Self::Eager => "eager",
            Self::Direct => "direct",
            Self::Staged => "staged",
            Self::Ring => "ring",
            Self::Cooperative => "cooperative",
            Self::Ipc => "ipc",
            Self::Bounce => "bounce",
        })
    }
}

/// Why a route was taken or refused, as a lower-case clause that users read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reason(pub &'static str);

impl Reason {
    pub(crate) const NO_OFFERS: Self = Self("the transport cannot copy between processes");
}
