//! What a message is matched by.

/// The address of a message. `peer` is the destination at the sender, the source at the receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// Messages of different communicators never match.
    pub communicator: u32,
    /// The rank at the other end.
    pub peer: u32,
    /// The user's tag.
    pub tag: u32,
}

/// The messages that a receive or a probe wants. `None` is a wildcard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// The communicator.
    pub communicator: u32,
    /// The sender.
    pub source: Option<u32>,
    /// The tag.
    pub tag: Option<u32>,
}

impl Pattern {
    /// Whether a message with this envelope is wanted.
    #[inline]
    pub fn matches(&self, envelope: Envelope) -> bool {
        self.communicator == envelope.communicator
            && self.source.is_none_or(|source| source == envelope.peer)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}
