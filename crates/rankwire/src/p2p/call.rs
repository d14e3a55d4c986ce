//! What a send or a receive asked for, kept to word its outcome.

use std::fmt;

use gpu_attr::Attributes;
use rankwire_core::{Envelope, Failure, Pattern, Report, Request, RequestId, RequestKind};

use crate::communicator::Context;
use crate::progress::Engine;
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

    /// The outcome of a send or a receive of this communicator that has ended.
    #[inline(always)]
    pub fn outcome(context: &Context, request: &Request<Attributes>) -> Result<Status> {
        let &Report { envelope, len, path, ref failure } = request.report();
        let peer = context.members.position(envelope.peer).unwrap_or(0);
        let status = Status { peer, tag: envelope.tag, len, path };
        match failure.as_deref() {
            None => Ok(status),
            Some(failure) => Err(Self::word_failure(context, request, failure)),
        }
    }

    /// As [`Self::outcome`], if the request has ended, which is then freed.
    pub fn take_outcome(
        context: &Context,
        engine: &mut Engine,
        id: RequestId,
    ) -> Option<Result<Status>> {
        let request = &engine.requests()[id];
        let outcome = request.has_ended().then(|| Self::outcome(context, request))?;
        engine.free(id);
        Some(outcome)
    }

    #[cold]
    fn word_failure(context: &Context, request: &Request<Attributes>, failure: &Failure) -> Error {
        let place_of = |in_job| context.members.position(in_job).unwrap_or(0);
        let (&Report { envelope, len, path, .. }, pattern) = (request.report(), request.pattern());
        let status = Status { peer: place_of(envelope.peer), tag: envelope.tag, len, path };
        let mut call = match request.kind() {
            RequestKind::Receive => Self::receive(
                pattern.source.map_or(Source::Any, |it| Source::Rank(place_of(it) as usize)),
                pattern.tag.map_or(Tag::Any, Tag::Exactly),
            ),
            _ => Self::send(status.peer(), status.tag),
        };
        call.len = request.capacity();
        match failure {
            Failure::PeerFinalized if call.takes_any_source() => call.deserted(context),
            _ => call.failed(context, failure.clone(), Some(status)),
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
        Failure::Revoked => Error::new(
            ErrorKind::Revoked,
            "a rank has revoked the communicator; shrink it, and go on with the result",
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
