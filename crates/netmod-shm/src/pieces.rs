//! Bulk pieces, cut into fragments so that the copies into and out of a ring overlap.
//! A layout is packed straight into the ring, and unpacked straight out of it.

use std::collections::VecDeque;

use rankwire_core::{Offer, Sink, Token};
use rustc_hash::FxHashMap;

use crate::loans::{self, Loan, Note};
use crate::mail::Mail;
use crate::node::Node;
use crate::offers::Offers;
use crate::{Buffer, Span, Strided};

const FRAGMENT: usize = 16 << 10;
/// The most fragments for one peer in one go.
const BURST: usize = 32;

/// What a record is, in the low bits of its head. The rest is its lane.
mod kind {
    pub const BITS: u32 = 2;
    pub const FRAGMENT: u64 = 0;
    pub const LAST_FRAGMENT: u64 = 1;
    pub const NOTE: u64 = 2;
}

fn head(lane: u64, kind: u64) -> [u8; 8] {
    (lane << kind::BITS | kind).to_ne_bytes()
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
    /// Pieces whose note is out, by member and lane.
    lent: FxHashMap<(usize, u64), Transfer>,
    /// The members and lanes of the notes that are yet to be answered.
    noted: Vec<(usize, u64)>,
    /// Whether the last `advance` stopped with room left.
    has_more: bool,
}

impl Pieces {
    pub fn receive(&mut self, lane: u64, buffer: Buffer, token: Token) {
        self.receiving.insert(lane, Transfer { lane, buffer, token, done: 0, note: None });
    }

    /// Sends a part of the staging memory, which may be copied from where it lies.
    pub fn lend(
        &mut self,
        (node, offers): (&Node, &mut Offers),
        member: usize,
        lane: u64,
        span: Span,
        token: Token,
    ) {
        let (blocks, loan) = (Strided::contiguous(span), Loan::Lent { member, lane });
        let offer = (span.len() >= loans::SHORTEST)
            .then(|| offers.offer(node, member, blocks, loan.token()).ok());
        let note = offer.flatten().map(|offer| Note { offer: offer.0, len: span.len() as u64 });
        self.enqueue(member, Transfer { lane, buffer: span.into(), token, done: 0, note });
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
        !(self.sending.is_empty() && self.sent.is_empty() && self.noted.is_empty())
    }

    /// Whether a poll would get on without any peer's help.
    pub fn has_work(&self) -> bool {
        self.has_more || !self.sent.is_empty() || !self.noted.is_empty()
    }

    /// Writes fragments while there is room. Returns whether it wrote any.
    pub fn advance(&mut self, node: &Node, mail: &mut Mail) -> bool {
        let mut moved = false;
        self.has_more = false;
        self.sending.retain_mut(|(to, queue)| {
            let mut has_copied = false;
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
                (moved, has_copied) = (true, true);
                piece.done += len;
                if left <= FRAGMENT {
                    self.sent.push((piece.token, piece.done));
                    queue.pop_front();
                }
            }
            if queue.is_empty() {
                if has_copied {
                    // The receiver is still copying out, so this costs nobody any time.
                    mail.ready_for_fragment(*to, FRAGMENT);
                }
                self.spare_queues.push(std::mem::take(queue));
                return false;
            }
            self.has_more = true;
            true
        });
        moved
    }

    /// Answers the offers that notes have named. Returns whether there were any.
    pub fn borrow(&mut self, node: &Node, offers: &mut Offers) -> bool {
        let any = !self.noted.is_empty();
        for (member, lane) in self.noted.drain(..) {
            let Some(Transfer { buffer, note: Some(note), .. }) = self.receiving.get(&lane) else {
                continue;
            };
            let (offer, token) = (Offer(note.offer), Loan::Borrowed { lane }.token());
            // After a refusal the sender sends fragments.
            match buffer.contiguous().map(|span| span.part(0, note.len as usize)) {
                Some(into) => {
                    _ = offers.accept(node, member, offer, Strided::contiguous(into), token)
                }
                None => offers.decline(node, member, offer),
            }
        }
        any
    }

    /// Takes the verdict on the offer of a piece.
    pub fn settle(&mut self, loan: Loan, is_copied: bool, sink: &mut dyn Sink) {
        match loan {
            Loan::Lent { member, lane } => match self.lent.remove(&(member, lane)) {
                Some(piece) if is_copied => sink.piece_done(piece.token, piece.buffer.len()),
                Some(piece) => self.enqueue(member, piece),
                None => {}
            },
            Loan::Borrowed { lane } if is_copied => {
                if let Some(Transfer { token, note: Some(note), .. }) = self.receiving.remove(&lane)
                {
                    sink.piece_done(token, note.len as usize);
                }
            }
            Loan::Borrowed { .. } => {}
        }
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
                let piece = self.receiving.get_mut(&lane)?;
                piece.note = Some((note.len <= piece.buffer.len() as u64).then_some(note)?);
                self.noted.push((member, lane));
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
