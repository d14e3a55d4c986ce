//! What a receive asks for, and what is known of a message afterwards.

use std::fmt;

use rankwire_core::{Path, Reason, Route};

/// The senders that a receive or a probe accepts. A `usize` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// Any rank of the communicator.
    Any,
    /// This rank only.
    Rank(usize),
}

impl From<usize> for Source {
    #[inline]
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// The tags that a receive or a probe accepts. A `u32` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tag {
    /// Any tag.
    Any,
    /// This tag only.
    Exactly(u32),
}

impl Tag {
    #[inline]
    pub(crate) fn exact(self) -> Option<u32> {
        match self {
            Self::Any => None,
            Self::Exactly(tag) => Some(tag),
        }
    }
}

impl From<u32> for Tag {
    #[inline]
    fn from(tag: u32) -> Self {
        Self::Exactly(tag)
    }
}

/// A message that was sent or received, and the way that it took at this end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub(crate) peer: u32,
    pub(crate) tag: u32,
    pub(crate) len: usize,
    pub(crate) path: Path,
}

impl Status {
    /// The status of work that is not one message, on the given rank.
    pub(crate) fn blank(rank: usize) -> Self {
        let reason = Reason("not a single message");
        let path = Path { route: Route::Ring, staged: false, reason };
        Self { peer: rank as u32, tag: 0, len: 0, path }
    }

    /// The status of a host message that went in one packet.
    #[inline(always)]
    pub(crate) fn small(peer: u32, tag: u32, len: usize, route: Route) -> Self {
        Self { peer, tag, len, path: Path::small(route) }
    }

    /// The rank at the other end: the source of a receive, or the destination of a send.
    #[inline]
    pub fn peer(&self) -> usize {
        self.peer as usize
    }

    /// The message's tag.
    #[inline]
    pub fn tag(&self) -> u32 {
        self.tag
    }

    /// The message's length in bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The message's length in `T`s, if it holds a whole number of them.
    pub fn count<T>(&self) -> Option<usize> {
        (self.len.checked_rem(size_of::<T>())? == 0).then(|| self.len / size_of::<T>())
    }

    /// The route that the bytes took at this end.
    pub fn route(&self) -> Route {
        self.path.route
    }

    /// Whether the bytes passed through host staging at this end.
    pub fn is_staged(&self) -> bool {
        self.path.staged
    }

    /// Why that route was taken. The wording is for people, and may change.
    pub fn reason(&self) -> &str {
        self.path.reason.0
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Status")
            .field("peer", &self.peer)
            .field("tag", &self.tag)
            .field("bytes", &self.len)
            .field("route", &self.path.route)
            .field("is_staged", &self.path.staged)
            .field("reason", &self.reason())
            .finish()
    }
}
