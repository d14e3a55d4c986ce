//! The state of a message that takes several steps, at either of its ends.

use super::arrivals::Message;
use crate::wire::{Cts, Terms};
use crate::{Registration, Span};

/// Where the payload of a small GPU message is.
#[derive(Clone, Copy, Default)]
pub(super) enum Payload<A> {
    /// In the user's buffer.
    #[default]
    InPlace,
    WaitingForStaging,
    /// The GPU is copying it to or from staging.
    Copying(Span<A>),
    Staged(Span<A>),
}

/// What a send has heard from its receiver.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Answer {
    /// The receiver does not know its terms yet.
    #[default]
    Unasked,
    Awaited,
    /// A CTS for some of its fragments, and more may come.
    Fragments,
    Final,
}

pub(crate) struct Transfer<A> {
    pub(super) payload: Payload<A>,
    pub(super) registration: Option<Registration>,
    /// The latest CTS of a message in fragments.
    pub(super) cts: Cts,
    pub(super) fragments_ended: u64,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
}

#[derive(Default)]
pub(super) struct Sender {
    /// The flags of its RTS.
    pub flags: u8,
    /// Its place among the envelopes to its peer, known once the envelope has left.
    pub serial: u64,
    pub terms: Terms,
    pub answer: Answer,
    pub fragments_started: u64,
    /// Its holder wants it back, unless it has matched.
    pub is_cancelled: bool,
}

#[derive(Default)]
pub(super) struct Receiver {
    /// The message that it has matched, until its bytes are on their way into the buffer.
    pub message: Option<Message>,
    /// What the sender gets back once the message is gone.
    pub credit: usize,
    /// It is in the backlog, which will look at it again.
    pub is_queued: bool,
    /// The transport is moving its bytes, and will tell of the end.
    pub is_accepted: bool,
}

impl<A> Default for Transfer<A> {
    fn default() -> Self {
        let (registration, cts, fragments_ended, sender, receiver) = Default::default();
        Self { payload: Payload::InPlace, registration, cts, fragments_ended, sender, receiver }
    }
}

impl<A> Transfer<A> {
    /// Whether a receive needs nothing more from its sender.
    pub(super) fn has_whole_message(&self) -> bool {
        matches!(self.payload, Payload::Copying(_))
            || self.receiver.message.as_ref().is_some_and(|it| !matches!(it, Message::Announced(_)))
    }

    /// Whether a receive is in fragments, and the transport has been given the last.
    pub(super) fn has_posted_all(&self) -> bool {
        self.cts.posted > 0 && self.cts.posted == self.cts.fragments()
    }

    /// Whether a GPU has its payload in hand, or a transport its offer.
    pub(super) fn is_being_copied(&self) -> bool {
        matches!(self.payload, Payload::Copying(_))
            || self.sender.terms.offer != 0
            || self.receiver.is_accepted
    }
}
