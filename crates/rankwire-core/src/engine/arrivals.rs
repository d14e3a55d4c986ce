//! Keeps the messages whose envelopes have come and whose bytes are not yet in a receive.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::credit::{INLINE_PAYLOAD, cost};
use crate::matcher::UnexpectedMessages;
use crate::spares::Spares;
use crate::wire::{Terms, flag};
use crate::{Envelope, Pattern, RequestId, Slots};

/// What has come of a message. A million may wait, so it is kept to three words.
pub(super) enum Message {
    Inline {
        len: u8,
        bytes: [u8; INLINE_PAYLOAD],
    },
    Heap {
        len: u32,
        bytes: Box<[u8]>,
    },
    /// Only its RTS, under this key.
    Announced(u32),
    /// The sender could not read its buffer.
    Lost {
        len: u32,
    },
}

const _: () = assert!(size_of::<Option<Message>>() == 24);

impl Message {
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        match self {
            Self::Inline { len, bytes } => Some(&bytes[..usize::from(*len)]),
            Self::Heap { len, bytes } => Some(&bytes[..*len as usize]),
            Self::Announced(_) | Self::Lost { .. } => None,
        }
    }
}

/// Where the message of an RTS is kept.
#[derive(Clone, Copy)]
pub(super) enum Holder {
    Unmatched(u32),
    Receive(RequestId),
}

/// An RTS whose message has not come.
#[derive(Clone, Copy)]
pub(super) struct Announcement {
    pub peer: u32,
    pub serial: u64,
    pub len: usize,
    /// The sender's request.
    pub send: u32,
    pub terms: Terms,
    pub flags: u8,
    pub holder: Holder,
}

impl Announcement {
    #[inline]
    pub fn is(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

#[derive(Default)]
pub(super) struct Arrivals {
    /// The messages that have no receive. Claimed ones have left the matcher.
    unmatched: Slots<Message>,
    matcher: UnexpectedMessages,
    pub announcements: Slots<Announcement>,
    /// The announcements that a later frame may name, by sender and serial.
    pub by_serial: FxHashMap<(u32, u64), u32>,
    /// The senders and serials of small messages that came without credit, oldest first.
    pub unpaid: VecDeque<(u32, u64)>,
    spares: Spares,
}

impl Arrivals {
    /// Copies a payload out of its packet.
    #[inline]
    pub fn keep(&mut self, payload: &[u8]) -> Message {
        let mut bytes = [0; INLINE_PAYLOAD];
        match bytes.get_mut(..payload.len()) {
            Some(front) => front.copy_from_slice(payload),
            None => {
                let bytes = self.spares.copy_of(payload);
                return Message::Heap { len: payload.len() as u32, bytes };
            }
        }
        Message::Inline { len: payload.len() as u8, bytes }
    }

    /// Frees what a message holds.
    #[inline]
    pub fn forget(&mut self, message: Message) {
        match message {
            Message::Heap { bytes, .. } => self.spares.give_back(bytes),
            Message::Announced(key) => {
                let Announcement { peer, serial, .. } = self.announcements.remove(key as usize);
                self.by_serial.remove(&(peer, serial));
            }
            Message::Inline { .. } | Message::Lost { .. } => {}
        }
    }

    /// The length of a message as it was sent.
    pub fn len_of(&self, message: &Message) -> usize {
        match *message {
            Message::Inline { len, .. } => len.into(),
            Message::Heap { len, .. } | Message::Lost { len } => len as usize,
            Message::Announced(key) => self.announcements[key as usize].len,
        }
    }

    /// The credit that an unmatched message has used.
    pub fn cost_of(&self, message: &Message) -> usize {
        match *message {
            Message::Announced(key) if !self.announcements[key as usize].is(flag::PAID) => 0,
            _ => cost(self.len_of(message)),
        }
    }

    /// How many messages have no receive.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.unmatched.count()
    }

    /// Files a message that no receive has matched.
    #[inline]
    pub fn push(&mut self, envelope: Envelope, message: Message) {
        if let Message::Announced(announcement) = message {
            let key = self.unmatched.next_key() as u32;
            self.announcements[announcement as usize].holder = Holder::Unmatched(key);
        }
        let key = self.unmatched.insert_with(|| message);
        self.matcher.push(envelope, key as u32);
    }

    /// The envelope and length of the oldest message that a pattern wants.
    pub fn find(&mut self, pattern: Pattern) -> Option<(Envelope, usize)> {
        self.matcher.find(pattern).map(|key| self.describe(key))
    }

    /// Takes the oldest message that a pattern wants out of matching, and gives its key.
    #[inline]
    pub fn claim(&mut self, pattern: Pattern) -> Option<u32> {
        self.matcher.take(pattern)
    }

    /// Keeps the sender of a claimed message from cancelling it.
    pub fn note_claimed(&mut self, key: u32) {
        if let Message::Announced(announcement) = self.unmatched[key as usize] {
            self.announcements[announcement as usize].flags |= flag::CLAIMED;
        }
    }

    /// Takes out a message that is not claimed.
    pub fn withdraw(&mut self, key: u32) -> (Envelope, Message) {
        self.matcher.remove(key);
        self.take(key)
    }

    /// Takes a claimed message out.
    #[inline]
    pub fn take(&mut self, key: u32) -> (Envelope, Message) {
        (self.matcher.envelope(key), self.unmatched.remove(key as usize))
    }

    /// Takes out every message, claimed or not.
    pub fn take_all(&mut self) -> Vec<(Envelope, Message)> {
        let keys: Vec<_> = self.unmatched.keys().collect();
        let all = keys.into_iter().map(|key| self.take(key as u32)).collect();
        self.matcher = UnexpectedMessages::default();
        all
    }

    /// Puts what has come of an unmatched message in the place of its RTS.
    pub fn replace(&mut self, key: u32, message: Message) {
        let announced = std::mem::replace(&mut self.unmatched[key as usize], message);
        self.forget(announced);
    }

    fn describe(&self, key: u32) -> (Envelope, usize) {
        (self.matcher.envelope(key), self.len_of(&self.unmatched[key as usize]))
    }

    /// The envelope and length of each message that has no receive, in no order.
    pub fn list(&self) -> impl Iterator<Item = (Envelope, usize)> {
        self.unmatched.keys().map(|key| self.describe(key as u32))
    }

    /// The memory that the payloads of those messages take outside their records.
    pub fn buffered_bytes(&self) -> usize {
        let room = |key| match &self.unmatched[key] {
            Message::Heap { bytes, .. } => bytes.len(),
            _ => 0,
        };
        self.unmatched.keys().map(room).sum()
    }
}
