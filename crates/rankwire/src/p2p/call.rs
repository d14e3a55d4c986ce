//! What a send or a receive asked for, kept to word its outcome.

use std::fmt;

use rankwire_core::{Envelope, Failure, Pattern, Report};

use crate::communicator::Context;
use crate::{Error, ErrorKind, Result, Source, Status, Tag};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Verb {
    Send,
    Receive,
    Probe,
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    verb: Verb,
    peer: Source,
    tag: Tag,
    /// The buffer's bytes.
    pub len: usize,
}

impl Call {
    /// Stands for work that words its own outcome.
    pub const OTHER: Self = Self::send(0, 0);

    #[inline]
    pub const fn send(to: usize, tag: u32) -> Self {
        Self { verb: Verb::Send, peer: Source::Rank(to), tag: Tag::Exactly(tag), len: 0 }
    }

    #[inline]
    pub fn receive(peer: Source, tag: Tag) -> Self {
        Self { verb: Verb::Receive, peer, tag, len: 0 }
    }

    pub fn probe(peer: Source, tag: Tag) -> Self {
        Self { verb: Verb::Probe, peer, tag, len: 0 }
    }

    #[inline]
    pub fn takes_any_source(&self) -> bool {
        self.peer == Source::Any
    }

    #[inline]
    pub fn pattern(&self, context: &Context) -> Result<Pattern> {
        let source = match self.peer {
            Source::Any => None,
            Source::Rank(rank) => Some(self.explain(context, context.members.in_job(rank))?),
        };
        Ok(Pattern { communicator: context.id, source, tag: self.tag.exact() })
    }

    /// The envelope of a send, which has no wildcards.
    #[inline]
    pub fn envelope(&self, context: &Context) -> Result<Envelope> {
        let Pattern { communicator, source, tag } = self.pattern(context)?;
        Ok(Envelope { communicator, peer: source.unwrap_or(0), tag: tag.unwrap_or(0) })
    }

    /// Puts the rank and this call in front of an error.
    #[inline]
    pub fn explain<T>(&self, context: &Context, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.blame(context, error))
    }

    #[cold]
    fn blame(self, context: &Context, error: Error) -> Error {
        error.during(format_args!("rank {}: {self}", context.rank))
    }

    #[inline]
    pub fn outcome(&self, context: &Context, report: Report) -> Result<Status> {
        let Report { envelope, len, path, failure } = report;
        let peer = context.members.position(envelope.peer).unwrap_or(0);
        let status = Status { peer, tag: envelope.tag, len, path };
        match failure {
            None => Ok(status),
            Some(failure) => Err(self.failed(context, *failure, Some(status))),
        }
    }

    #[cold]
    pub fn failed(self, context: &Context, failure: Failure, status: Option<Status>) -> Error {
        let error = match (failure, status) {
            (Failure::Truncated, Some(status)) => {
                let Status { peer, tag, len, .. } = status;
                let text = format!(
                    "the message of {len} bytes from rank {peer} with tag {tag} does not fit a \
                     buffer of {} bytes; post a larger one, or probe first",
                    self.len
                );
                Error::new(ErrorKind::Truncated, text).with_status(status)
            }
            (failure, _) => error_of(failure),
        };
        self.blame(context, error)
    }

    #[cold]
    pub fn deserted(self, context: &Context) -> Error {
        let text = "every other rank has finalized without sending it; check their tags and counts";
        self.blame(context, Error::new(ErrorKind::PeerFinalized, text))
    }
}

/// Words a failure without reference to its call.
#[cold]
pub(crate) fn error_of(failure: Failure) -> Error {
    match failure {
        Failure::Truncated => Error::new(ErrorKind::Truncated, "a message did not fit its buffer"),
        Failure::Cancelled => Error::new(ErrorKind::Cancelled, "it was cancelled"),
        Failure::PeerFinalized => Error::new(
            ErrorKind::PeerFinalized,
            "the peer has finalized without doing its part; if it failed, its own output says \
             why, and otherwise check that both ends agree on ranks, tags and counts",
        ),
        Failure::SenderFailed => Error::new(
            ErrorKind::PeerFailed,
            "the sender could not read its buffer; its own error says why",
        ),
        Failure::TooMany(limit) => Error::new(
            ErrorKind::Limit,
            format!(
                "the limit of {limit} pending requests is reached; wait for some of them first"
            ),
        ),
        Failure::Finalized => Error::new(
            ErrorKind::Finalized,
            "this rank has finalized; keep a communicator until its requests have ended",
        ),
        Failure::Fault(fault) => Error::of_fault(fault),
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.verb {
            Verb::Send if self.len > 0 => write!(f, "send of {} bytes to ", self.len),
            Verb::Send => f.write_str("send to "),
            Verb::Receive => f.write_str("receive from "),
            Verb::Probe => f.write_str("probe of "),
        }?;
        match self.peer {
            Source::Any => f.write_str("any rank"),
            Source::Rank(rank) => write!(f, "rank {rank}"),
        }?;
        match self.tag {
            Tag::Any => f.write_str(" with any tag"),
            Tag::Exactly(tag) => write!(f, " with tag {tag}"),
        }
    }
}
