//! How an operation ended.

use crate::{Envelope, Fault, Path};

/// Why an operation did not move its whole message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The message is longer than the receive, which holds its first bytes.
    Truncated,
    /// It was cancelled before it matched.
    Cancelled,
    /// The peer finalized without sending, or without receiving, this message.
    PeerFinalized,
    /// The sender could not read its buffer.
    SenderFailed,
    /// This many operations are pending already.
    TooMany(usize),
    /// Some rank has revoked the communicator.
    Revoked,
    /// This rank has finalized.
    Finalized,
    /// A transport, a GPU or a peer has failed.
    Fault(Fault),
}

/// The end of a send or a receive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// The message's envelope. Meaningless for a receive that never matched.
    pub envelope: Envelope,
    /// The length of the message as it was sent.
    pub len: usize,
    /// The route at this end.
    pub path: Path,
    /// Boxed to keep the report of a success small.
    pub failure: Option<Box<Failure>>,
}

impl Report {
    #[inline]
    pub(crate) fn new(envelope: Envelope, len: usize, path: Path) -> Self {
        Self { envelope, len, path, failure: None }
    }

    #[inline(always)]
    pub(crate) fn describe(&mut self, envelope: Envelope, len: usize, path: Path) {
        (self.envelope, self.len, self.path) = (envelope, len, path);
    }

    /// Records a failure, unless there is an earlier one. Truncation gives way to any other, since
    /// it promises the first bytes.
    #[cold]
    pub(crate) fn fail(&mut self, failure: Failure) {
        if self.failure.as_deref().is_none_or(|earlier| *earlier == Failure::Truncated) {
            self.failure = Some(Box::new(failure));
        }
    }
}
