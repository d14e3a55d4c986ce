//! Bulk fragments, cut into cells so that the copies into and out of a ring overlap.
//! A layout is packed straight into the ring, and unpacked straight out of it.

use std::collections::VecDeque;

use rankwire_core::{Offer, Sink, Token};
use rustc_hash::FxHashMap;

use crate::copying::{Access, Offers};
use crate::loans::{self, Loan, Note};
use crate::mail::Mail;
use crate::node::Node;
use crate::ring::Kind;
use crate::{Buffer, Span, Strided};

const CELL: usize = 16 << 10;
/// The most cells for one peer in one go.
const BURST: usize = 32;

/// What a record is, in the low bits of its head. The rest is its lane.
mod kind {
    pub const BITS: u32 = 2;
    pub const CELL: u64 = 0;
    pub const LAST_CELL: u64 = 1;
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
    /// The device memory that a received fragment is meant for, and the token for having filled it.
    onward: Option<(Span, Token)>,
}

impl Transfer {
    fn new(lane: u64, buffer: Buffer, token: Token) -> Self {
        Self { lane, buffer, token, done: 0, note: None, onward: None }
    }
}

#[derive(Default)]
pub struct Fragments {
    /// A queue for each member that has fragments waiting.
    sending: Vec<(usize, VecDeque<Transfer>)>,
    spare_queues: Vec<VecDeque<Transfer>>,
    sent: Vec<(Token, usize)>,
    /// By lane, each with its sender.
    receiving: FxHashMap<u64, (usize, Transfer)>,
    /// Fragments whose note is out, by member and lane.
    lent: FxHashMap<(usize, u64), Transfer>,
    /// The members and lanes of the notes that are yet to be answered.
    noted: Vec<(usize, u64)>,
    /// Whether the last `advance` stopped with room left.
    has_more: bool,
}

impl Fragments {
    pub fn receive(
        &mut self,
        from: usize,
        (lane, buffer, token): (u64, Buffer, Token),
        onward: Option<(Span, Token)>,
    ) {
        self.receiving
            .insert(lane, (from, Transfer { onward, ..Transfer::new(lane, buffer, token) }));
    }

    /// Has the next poll report a fragment that was copied at once.
    pub fn note_ended(&mut self, token: Token, len: usize) {
        self.sent.push((token, len));
    }

    /// Ends the receives from a lost member, except those whose offer has yet to get its verdict.
    pub fn write_off(&mut self, lost: usize) {
        let waits = |_: &_, (from, it): &mut (usize, Transfer)| *from == lost && it.note.is_none();
        self.sent.extend(self.receiving.extract_if(waits).map(|(_, (_, it))| (it.token, 0)));
    }

    /// Sends host memory that may be copied from where it lies.
    pub fn lend(
        &mut self,
        (node, offers): (&mut Access<'_>, &mut Offers),
        member: usize,
        (lane, span, token): (u64, Span, Token),
        is_staged: bool,
    ) {
        let (blocks, loan) = (Strided::contiguous(span), Loan::Lent { member, lane });
        let shortest = if is_staged { loans::SHORTEST } else { loans::SHORTEST_FROM_USER };
        let (len, is_staged) = (span.len() as u64, is_staged.into());
        let offer =
            (span.len() >= shortest).then(|| offers.offer(node, member, blocks, loan.token()).ok());
        let note = offer.flatten().map(|offer| Note { offer: offer.0, len, is_staged });
        self.enqueue(member, Transfer { note, ..Transfer::new(lane, span.into(), token) });
    }

    pub fn send(&mut self, to: usize, lane: u64, buffer: Buffer, token: Token) {
        self.enqueue(to, Transfer::new(lane, buffer, token));
    }

    fn enqueue(&mut self, to: usize, fragment: Transfer) {
        let index =
            self.sending.iter().position(|&(member, _)| member == to).unwrap_or_else(|| {
                self.sending.push((to, self.spare_queues.pop().unwrap_or_default()));
                self.sending.len() - 1
            });
        self.sending[index].1.push_back(fragment);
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

    /// Writes cells while there is room. Returns whether it wrote any.
    pub fn advance(&mut self, node: &Node, mail: &mut Mail) -> bool {
        let mut moved = false;
        self.has_more = false;
        self.sending.retain_mut(|(to, queue)| {
            let mut has_copied = false;
            for _ in 0..BURST {
                let Some(fragment) = queue.front_mut() else { break };
                if let Some(note) = fragment.note.take() {
                    let record =
                        [&head(fragment.lane, kind::NOTE), bytemuck::bytes_of(&note)].concat();
                    if !mail.send(node, *to, |ring| ring.push_note(Kind::Cell, &record)) {
                        fragment.note = Some(note);
                        return true;
                    }
                    moved = true;
                    self.lent
                        .extend(queue.pop_front().map(|fragment| ((*to, fragment.lane), fragment)));
                    continue;
                }
                let left = fragment.buffer.len() - fragment.done;
                let len = left.min(CELL);
                let kind = if left <= CELL { kind::LAST_CELL } else { kind::CELL };
                let head = head(fragment.lane, kind);
                if !mail.send(node, *to, |ring| {
                    ring.push_cell(&head, &fragment.buffer, fragment.done, len)
                }) {
                    return true;
                }
                (moved, has_copied) = (true, true);
                fragment.done += len;
                if left <= CELL {
                    self.sent.push((fragment.token, fragment.done));
                    queue.pop_front();
                }
            }
            if queue.is_empty() {
                if has_copied {
                    // The receiver is still copying out, so this costs nobody any time.
                    mail.ready_for_cell(*to, CELL);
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
    pub fn borrow(&mut self, node: &mut Access<'_>, offers: &mut Offers) -> bool {
        let any = !self.noted.is_empty();
        for (member, lane) in self.noted.drain(..) {
            let Some((_, fragment)) = self.receiving.get_mut(&lane) else { continue };
            let Some(note) = fragment.note else { continue };
            let (offer, token) = (Offer(note.offer), Loan::Borrowed { lane }.token());
            // After a refusal the sender sends cells.
            fragment.onward.take_if(|(to, _)| note.is_staged == 0 || to.len() as u64 != note.len);
            let into = fragment.onward.map(|(target, _)| target).or(fragment.buffer.contiguous());
            let into = into.map(|span| span.part(0, note.len as usize));
            if into
                .is_none_or(|into| offers.accept(node, member, offer, into.into(), token).is_err())
            {
                offers.decline(node, member, offer);
                fragment.note = None;
            }
        }
        any
    }

    /// Takes the verdict on the offer of a fragment.
    pub fn settle(&mut self, loan: Loan, is_copied: bool, sink: &mut dyn Sink) {
        match loan {
            Loan::Lent { member, lane } => match self.lent.remove(&(member, lane)) {
                Some(fragment) if is_copied => {
                    sink.fragment_done(fragment.token, fragment.buffer.len())
                }
                Some(fragment) => self.enqueue(member, fragment),
                None => {}
            },
            Loan::Borrowed { lane } if is_copied => {
                if let Some((_, Transfer { token, note: Some(note), onward, .. })) =
                    self.receiving.remove(&lane)
                {
                    sink.fragment_done(onward.map_or(token, |it| it.1), note.len as usize);
                }
            }
            Loan::Borrowed { lane } => {
                self.receiving.entry(lane).and_modify(|(_, it)| it.note = None);
            }
        }
    }

    /// Reports the fragments that have ended. Returns whether there were any.
    pub fn report(&mut self, sink: &mut dyn Sink) -> bool {
        let any = !self.sent.is_empty();
        self.sent.drain(..).for_each(|(token, len)| sink.fragment_done(token, len));
        any
    }

    /// Takes a record from a member. `None` if it fits no fragment.
    pub fn land(&mut self, member: usize, record: &[u8], sink: &mut dyn Sink) -> Option<()> {
        let (head, bytes) = record.split_first_chunk()?;
        let head = u64::from_ne_bytes(*head);
        let (lane, kind) = (head >> kind::BITS, head % (1 << kind::BITS));
        match kind {
            kind::NOTE => {
                let note: Note = bytemuck::try_pod_read_unaligned(bytes).ok()?;
                let (_, fragment) = self.receiving.get_mut(&lane).filter(|it| it.0 == member)?;
                fragment.note = Some((note.len <= fragment.buffer.len() as u64).then_some(note)?);
                self.noted.push((member, lane));
            }
            _ => {
                let (_, fragment) = self.receiving.get_mut(&lane).filter(|it| it.0 == member)?;
                (bytes.len() <= fragment.buffer.len() - fragment.done).then_some(())?;
                fragment.buffer.unpack(fragment.done, bytes);
                fragment.done += bytes.len();
                if kind == kind::LAST_CELL {
                    sink.fragment_done(fragment.token, fragment.done);
                    self.receiving.remove(&lane);
                }
            }
        }
        Some(())
    }
}
