//! Carries the words of revocations and agreements, of any length, in order and with no credit.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::Engine;
use super::agreement::Vote;
use super::outbox::Outgoing;
use crate::wire::{Header, flag, kind};

/// The words of one frame, which fit any transport's packet.
const WORDS_PER_FRAME: usize = 256;

/// What one rank tells another about a communicator.
pub(super) enum Notice {
    Revoke,
    /// The answer to that of a rank that has no such communicator, and so cannot pass it on.
    CannotPassOn,
    /// With the number of its agreement among the communicator's.
    Vote(u32, Vote),
    Decision(u32, Vote),
}

impl Notice {
    fn to_words(&self, communicator: u32) -> Vec<u32> {
        let (kind, round, vote) = match self {
            Self::Revoke => return vec![communicator, 0],
            Self::CannotPassOn => return vec![communicator, 1],
            Self::Vote(round, vote) => (2, *round, vote),
            Self::Decision(round, vote) => (3, *round, vote),
        };
        let numbers: [u32; 4] = bytemuck::cast([vote.flags, vote.most]);
        [&[communicator, kind, round, vote.acknowledged], &numbers, &vote.failed[..]].concat()
    }

    fn parse(words: &[u32]) -> Option<(u32, Self)> {
        Some(match *words {
            [communicator, 0] => (communicator, Self::Revoke),
            [communicator, 1] => (communicator, Self::CannotPassOn),
            [communicator, kind @ (2 | 3), round, acknowledged, a, b, c, d, ref failed @ ..] => {
                let [flags, most]: [u64; 2] = bytemuck::cast([a, b, c, d]);
                let vote = Vote { flags, most, acknowledged, failed: failed.to_vec() };
                (communicator, if kind == 2 { Self::Vote } else { Self::Decision }(round, vote))
            }
            _ => return None,
        })
    }
}

#[derive(Default)]
pub(super) struct Notices {
    /// By peer, the words and flags of the frames that its outbox stands for.
    outgoing: FxHashMap<u32, VecDeque<(Vec<u32>, u8)>>,
    /// By peer, the start of a notice whose end has not come.
    incoming: FxHashMap<u32, Vec<u32>>,
}

impl Notices {
    pub fn forget(&mut self, peer: u32) {
        self.outgoing.remove(&peer);
        self.incoming.remove(&peer);
    }
}

impl<A: Copy> Engine<A> {
    /// Queues a notice, unless its peer is lost.
    pub(super) fn notify(&mut self, peer: u32, communicator: u32, notice: &Notice) {
        if self.endpoints.is_lost(peer) {
            return;
        }
        let words = notice.to_words(communicator);
        let mut parts = words.chunks(WORDS_PER_FRAME).peekable();
        while let Some(part) = parts.next() {
            let frame = (part.to_vec(), if parts.peek().is_some() { flag::MORE } else { 0 });
            self.recovery.notices.outgoing.entry(peer).or_default().push_back(frame);
            self.enqueue(peer, Outgoing::Notice);
        }
    }

    /// Returns whether the transport took the peer's next such frame.
    pub(super) fn try_notice(&mut self, peer: u32) -> bool {
        let mut frames = self.recovery.notices.outgoing.remove(&peer).unwrap_or_default();
        let is_taken = frames.front().is_none_or(|&(ref words, flags)| {
            let header = Header { kind: kind::NOTICE, flags, ..Header::default() };
            self.send_frame(peer, header, (), bytemuck::cast_slice(words))
        });
        if is_taken {
            frames.pop_front();
        }
        self.recovery.notices.outgoing.extend((!frames.is_empty()).then_some((peer, frames)));
        is_taken
    }

    /// `None` if the frame makes no sense.
    pub(super) fn notice_arrived(&mut self, peer: u32, flags: u8, bytes: &[u8]) -> Option<()> {
        // An agreement relies on hearing nothing from a peer once that counts as lost.
        (!self.endpoints.is_lost(peer) && bytes.len().is_multiple_of(4)).then_some(())?;
        let mut words = self.recovery.notices.incoming.remove(&peer).unwrap_or_default();
        words.extend(bytes.chunks(4).map(bytemuck::pod_read_unaligned::<u32>));
        if flags == flag::MORE {
            let fits = words.len() < self.endpoints.ranks() + WORDS_PER_FRAME;
            return fits.then(|| _ = self.recovery.notices.incoming.insert(peer, words));
        }
        match Notice::parse(&words)? {
            (communicator, Notice::Revoke) => self.revocation_arrived(peer, communicator),
            (communicator, Notice::CannotPassOn) => self.pass_over(peer, communicator),
            (communicator, Notice::Vote(round, vote)) => {
                self.vote_arrived(peer, communicator, round, vote)
            }
            (communicator, Notice::Decision(round, vote)) => {
                self.decision_arrived(peer, communicator, round, vote);
            }
        }
        Some(())
    }
}
