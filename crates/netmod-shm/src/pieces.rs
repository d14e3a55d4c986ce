//! Bulk pieces, cut into fragments so that the copies into and out of a ring overlap.
//! A layout is packed straight into the ring, and unpacked straight out of it.

use std::collections::VecDeque;

use rankwire_core::{Fault, Sink, Token};
use rustc_hash::FxHashMap;

use crate::Buffer;
use crate::mail::Mail;
use crate::node::Node;

const FRAGMENT: usize = 16 << 10;
/// The most fragments for one peer in one go.
const BURST: usize = 32;

struct Transfer {
    lane: u64,
    buffer: Buffer,
    token: Token,
    done: usize,
}

#[derive(Default)]
pub struct Pieces {
    /// A queue for each member that has pieces waiting.
    sending: Vec<(usize, VecDeque<Transfer>)>,
    spare_queues: Vec<VecDeque<Transfer>>,
    sent: Vec<(Token, usize)>,
    receiving: FxHashMap<u64, Transfer>,
    /// Whether the last `advance` stopped with room left.
    has_more: bool,
}

impl Pieces {
    pub fn receive(&mut self, lane: u64, buffer: Buffer, token: Token) {
        self.receiving.insert(lane, Transfer { lane, buffer, token, done: 0 });
    }

    pub fn send(&mut self, to: usize, lane: u64, buffer: Buffer, token: Token) {
        let index =
            self.sending.iter().position(|&(member, _)| member == to).unwrap_or_else(|| {
                self.sending.push((to, self.spare_queues.pop().unwrap_or_default()));
                self.sending.len() - 1
            });
        self.sending[index].1.push_back(Transfer { lane, buffer, token, done: 0 });
        self.has_more = true;
    }

    #[inline]
    pub fn is_sending(&self) -> bool {
        !(self.sending.is_empty() && self.sent.is_empty())
    }

    /// Whether a poll would get on without any peer's help.
    pub fn has_work(&self) -> bool {
        self.has_more || !self.sent.is_empty()
    }

    /// Writes fragments while there is room. Returns whether it wrote any.
    pub fn advance(&mut self, node: &Node, mail: &mut Mail) -> bool {
        let mut moved = false;
        self.has_more = false;
        self.sending.retain_mut(|(to, queue)| {
            for _ in 0..BURST {
                let Some(piece) = queue.front_mut() else { break };
                let left = piece.buffer.len() - piece.done;
                let len = left.min(FRAGMENT);
                let head = (piece.lane << 1 | u64::from(left <= FRAGMENT)).to_ne_bytes();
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

    /// Reports the pieces that have left. Returns whether there were any.
    pub fn report(&mut self, sink: &mut dyn Sink) -> bool {
        let any = !self.sent.is_empty();
        self.sent.drain(..).for_each(|(token, len)| sink.piece_done(token, len));
        any
    }

    /// Copies a fragment from rank `peer` into its posted piece.
    pub fn land(&mut self, peer: usize, record: &[u8], sink: &mut dyn Sink) -> Result<(), Fault> {
        let (head, bytes) = record.split_first_chunk().expect("a fragment has a head");
        let head = u64::from_ne_bytes(*head);
        let (lane, is_last) = (head >> 1, head & 1 == 1);
        let piece = self.receiving.get_mut(&lane);
        let Some(piece) = piece.filter(|piece| bytes.len() <= piece.buffer.len() - piece.done)
        else {
            return Err(Fault::Transport(format!(
                "shared memory: rank {peer} sent more on lane {lane} than was posted for; \
                 run the same rankwire on every rank"
            )));
        };
        piece.buffer.unpack(piece.done, bytes);
        piece.done += bytes.len();
        if is_last {
            sink.piece_done(piece.token, piece.done);
            self.receiving.remove(&lane);
        }
        Ok(())
    }
}
