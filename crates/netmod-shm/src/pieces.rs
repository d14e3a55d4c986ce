//! Bulk pieces, cut into fragments so that the copies into and out of a ring overlap.
//! A layout is packed straight into the ring, and unpacked straight out of it.

use std::collections::VecDeque;

use rankwire_core::{Sink, Token};
use rustc_hash::FxHashMap;

use crate::Buffer;
use crate::loans::{Loans, Note};
use crate::mail::Mail;
use crate::node::Node;

const FRAGMENT: usize = 16 << 10;
/// The most fragments for one peer in one go.
const BURST: usize = 32;

/// What a record is, in the low bits of its head. The rest is its lane.
mod kind {
    pub const BITS: u32 = 3;
    pub const FRAGMENT: u64 = 0;
    pub const LAST_FRAGMENT: u64 = 1;
    pub const NOTE: u64 = 2;
    pub const RETURNED: u64 = 3;
    pub const REFUSED: u64 = 4;
}

fn head(lane: u64, kind: u64) -> [u8; 8] {
    (lane << kind::BITS | kind).to_ne_bytes()
}

/// A note that a member has sent, and what came of it once it has been tried.
struct Borrowed {
    member: usize,
    lane: u64,
    note: Note,
    is_copied: Option<bool>,
}

struct Transfer {
    lane: u64,
    buffer: Buffer,
    token: Token,
    done: usize,
    /// Goes in place of the bytes.
    note: Option<Note>,
}

#[derive(Default)]
pub struct Pieces {
    /// A queue for each member that has pieces waiting.
    sending: Vec<(usize, VecDeque<Transfer>)>,
    spare_queues: Vec<VecDeque<Transfer>>,
    sent: Vec<(Token, usize)>,
    receiving: FxHashMap<u64, Transfer>,
    loans: Loans,
    /// Pieces whose note is out, by member and lane.
    lent: FxHashMap<(usize, u64), Transfer>,
    borrowed: VecDeque<Borrowed>,
    /// Whether the last `advance` stopped with room left.
    has_more: bool,
}

impl Pieces {
    pub fn receive(&mut self, lane: u64, buffer: Buffer, token: Token) {
        self.receiving.insert(lane, Transfer { lane, buffer, token, done: 0, note: None });
    }

    /// Sends a part of the staging memory, which the receiver may copy from where it lies.
    pub fn lend(&mut self, node: &Node, to: usize, lane: u64, span: crate::Span, token: Token) {
        let note = self.loans.note_for(node, to, span);
        self.enqueue(to, Transfer { lane, buffer: span.into(), token, done: 0, note });
    }

    pub fn send(&mut self, to: usize, lane: u64, buffer: Buffer, token: Token) {
        self.enqueue(to, Transfer { lane, buffer, token, done: 0, note: None });
    }

    fn enqueue(&mut self, to: usize, piece: Transfer) {
        let index =
            self.sending.iter().position(|&(member, _)| member == to).unwrap_or_else(|| {
                self.sending.push((to, self.spare_queues.pop().unwrap_or_default()));
                self.sending.len() - 1
            });
        self.sending[index].1.push_back(piece);
        self.has_more = true;
    }

    #[inline]
    pub fn is_sending(&self) -> bool {
        !(self.sending.is_empty() && self.sent.is_empty() && self.borrowed.is_empty())
    }

    /// Whether a poll would get on without any peer's help.
    pub fn has_work(&self) -> bool {
        self.has_more
            || !self.sent.is_empty()
            || self.borrowed.iter().any(|it| it.is_copied.is_none())
    }

    /// Writes fragments while there is room. Returns whether it wrote any.
    pub fn advance(&mut self, node: &Node, mail: &mut Mail) -> bool {
        let mut moved = false;
        self.has_more = false;
        self.sending.retain_mut(|(to, queue)| {
            for _ in 0..BURST {
                let Some(piece) = queue.front_mut() else { break };
                if let Some(note) = piece.note.take() {
                    let record =
                        [&head(piece.lane, kind::NOTE), bytemuck::bytes_of(&note)].concat();
                    if !mail.send(node, *to, |ring| ring.push_note(&record)) {
                        piece.note = Some(note);
                        return true;
                    }
                    moved = true;
                    self.lent.extend(queue.pop_front().map(|piece| ((*to, piece.lane), piece)));
                    continue;
                }
                let left = piece.buffer.len() - piece.done;
                let len = left.min(FRAGMENT);
                let kind = if left <= FRAGMENT { kind::LAST_FRAGMENT } else { kind::FRAGMENT };
                let head = head(piece.lane, kind);
                if !mail.send(node, *to, |ring| {
                    ring.push_fragment(&head, &piece.buffer, piece.done, len)
                }) {
                    return true;
                }
                moved = true;
                piece.done += len;
                if left <= FRAGMENT {
                    self.sent.push((piece.token, piece.done));
                    queue.pop_front();
                }
            }
            if queue.is_empty() {
                self.spare_queues.push(std::mem::take(queue));
                return false;
            }
            self.has_more = true;
            true
        });
        moved
    }

    /// Copies one piece that a member has lent, and returns the notes that there is room for.
    pub fn borrow(&mut self, node: &mut Node, mail: &mut Mail) -> bool {
        let mut moved = false;
        if let Some(next) = self.borrowed.iter_mut().find(|it| it.is_copied.is_none()) {
            let into = self.receiving.get(&next.lane).map(|piece| &piece.buffer);
            let copied = into.and_then(|it| self.loans.borrow(node, next.member, next.note, it));
            (next.is_copied, moved) = (Some(copied.is_some()), true);
        }
        self.borrowed.retain(|&Borrowed { member, lane, note, is_copied }| {
            let Some(is_copied) = is_copied else { return true };
            let record = head(lane, if is_copied { kind::RETURNED } else { kind::REFUSED });
            if !mail.send(node, member, |ring| ring.push_note(&record)) {
                return true;
            }
            if is_copied && let Some(piece) = self.receiving.remove(&lane) {
                self.sent.push((piece.token, note.len as usize));
            }
            false
        });
        moved
    }

    /// Reports the pieces that have ended. Returns whether there were any.
    pub fn report(&mut self, sink: &mut dyn Sink) -> bool {
        let any = !self.sent.is_empty();
        self.sent.drain(..).for_each(|(token, len)| sink.piece_done(token, len));
        any
    }

    /// Takes a record from a member. `None` if it fits no piece.
    pub fn land(&mut self, member: usize, record: &[u8], sink: &mut dyn Sink) -> Option<()> {
        let (head, bytes) = record.split_first_chunk()?;
        let head = u64::from_ne_bytes(*head);
        let (lane, kind) = (head >> kind::BITS, head % (1 << kind::BITS));
        match kind {
            kind::NOTE => {
                let note: Note = bytemuck::try_pod_read_unaligned(bytes).ok()?;
                self.receiving.get(&lane).filter(|it| note.len <= it.buffer.len() as u64)?;
                self.borrowed.push_back(Borrowed { member, lane, note, is_copied: None });
            }
            kind::RETURNED => {
                let piece = self.lent.remove(&(member, lane))?;
                sink.piece_done(piece.token, piece.buffer.len());
            }
            kind::REFUSED => {
                let piece = self.lent.remove(&(member, lane))?;
                self.loans.refused_by(member);
                self.enqueue(member, piece);
            }
            _ => {
                let piece = self.receiving.get_mut(&lane)?;
                (bytes.len() <= piece.buffer.len() - piece.done).then_some(())?;
                piece.buffer.unpack(piece.done, bytes);
                piece.done += bytes.len();
                if kind == kind::LAST_FRAGMENT {
                    sink.piece_done(piece.token, piece.done);
                    self.receiving.remove(&lane);
                }
            }
        }
        Some(())
    }
}
