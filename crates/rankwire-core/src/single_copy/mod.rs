//! The single-copy rendezvous between two ranks of a node.
//!
//! The sender *offers* its buffer in a slot of shared memory, and its RTS names the slot. The
//! receiver answers there, and either end or both then copy straight between the two buffers. This
//! module decides who copies what and when. A [`Node`] maps memory and makes the copies.

mod board;
mod gpu;
mod host;
mod node;
mod on_stream;
mod side;
mod slot;
mod transfer;
mod why;

use std::time::Duration;

use slab::Slab;

use self::board::{Board, split};
use self::gpu::{Gpu, Taken};
use self::host::Load;
pub use self::node::{CpuCopy, Launch, NoStaging, Node, Table};
pub use self::on_stream::{Standing, StreamOffer, StreamSlot};
pub use self::side::{Shape, Side};
pub use self::slot::{End, HANDLE_LEN, Handle, MOST_SLOTS, Slot, Work};
pub use self::transfer::{Transfer, Wait};
pub use self::why::Why;
use crate::{Offer, Reason, Route, Strided, Token};

const WITHDRAWN: Reason = Reason("the sender withdrew its offer");
const NO_SLOT: Reason = Reason("too many offers are open at once");
const BAD_LENGTH: Reason = Reason("the buffer is empty or too long to offer");
const LATELY_REFUSED: Reason = Reason("the peer lately took small GPU messages by staging");
/// How many small GPU messages go unoffered after one was refused.
const BACK_OFF: u16 = 256;
const FULL_LOOK_EVERY: Duration = Duration::from_micros(20);

/// The sizes and times at which the protocol changes its ways.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The longest message that a packet holds.
    pub eager: usize,
    /// The most bytes in one claim of a CPU's, and about the most that it copies in one poll.
    pub claim: usize,
    /// The longest host message that a receiver always copies alone.
    pub always_at_once: usize,
    /// The same for one that it has mapped.
    pub mapped_at_once: usize,
    /// The same for one that crosses a message of its own.
    pub exchanged_at_once: usize,
    /// How long an end waits for the peer whose turn it is to make a GPU copy, before making it.
    pub takeover: Duration,
}

/// One rank's offers, and those that it has accepted.
pub struct SingleCopy<A, T> {
    tuning: Tuning,
    me: usize,
    board: Board<A, T>,
    transfers: Slab<Transfer<A>>,
    /// The keys of `transfers`, oldest first.
    order: Vec<usize>,
    gpu: Gpu,
    /// Whether this rank has ever offered, or accepted into, memory of a GPU backend.
    has_used_gpu: bool,
    /// Of the offers that have ended without a transfer, for the next poll to report.
    verdicts: Vec<(Token, Result<Route, Reason>)>,
    /// By member: the small GPU messages still to go unoffered.
    back_off: Vec<u16>,
    next_full_look: Duration,
}

impl<A: Copy, T: Table> SingleCopy<A, T> {
    /// Takes every member's table. This rank is member `me`.
    pub fn new(me: usize, tables: Vec<T>, tuning: Tuning) -> Self {
        Self {
            tuning,
            me,
            back_off: vec![0; tables.len()],
            board: Board::new(me, tables),
            transfers: Slab::new(),
            order: Vec::new(),
            gpu: Gpu::default(),
            has_used_gpu: false,
            verdicts: Vec::new(),
            next_full_look: Duration::ZERO,
        }
    }

    /// Whether a poll would have nothing to look at.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.order.is_empty()
            && self.board.waiting() == 0
            && !self.gpu.is_copying()
            && self.verdicts.is_empty()
    }

    /// The buffer's description, and the reason if it has no handle.
    #[inline(always)]
    fn describe(
        &mut self,
        node: &mut impl Node<A>,
        peer: usize,
        blocks: &Strided<A>,
        shape: Shape,
    ) -> (Side, Result<(), Reason>) {
        let (span, len) = (&blocks.span, blocks.packed_len());
        let traits = (u8::from(shape.is_strided()) * Side::STRIDED)
            | (u8::from(span.is_device()) * Side::DEVICE);
        let mut side = Side { address: span.address(), len, shape, traits, ..Side::default() };
        let exported = node.describe(peer, span, &mut side);
        self.has_used_gpu |= side.backend != 0;
        (side, exported)
    }

    /// As [`Transport::offer`](crate::Transport::offer).
    #[inline(always)]
    pub fn offer(
        &mut self,
        node: &mut impl Node<A>,
        peer: usize,
        blocks: Strided<A>,
        token: Token,
    ) -> Result<Offer, Reason> {
        let (span, shape) = (blocks.span, Shape::of(&blocks).ok_or(Why::Layout.reason())?);
        if !(1..=slot::MAX_LEN).contains(&span.len()) {
            return Err(BAD_LENGTH);
        }
        let is_small_on_gpu = span.is_device() && blocks.packed_len() <= self.tuning.eager;
        if is_small_on_gpu && self.back_off[peer] > 0 {
            self.back_off[peer] -= 1;
            return Err(LATELY_REFUSED);
        }
        let (side, exported) = self.describe(node, peer, &blocks, shape);
        if span.is_device() && side.is(Side::IPC_OFF) {
            return Err(Why::IpcOff.reason());
        }
        if side.is(Side::COPIES_OFF) && !side.is(Side::SHARED) && side.backend == 0 {
            return Err(Why::CopiesOff.reason());
        }
        if is_small_on_gpu && !node.shares_process(peer) {
            exported?;
        }
        let index = self.board.vacant().ok_or(NO_SLOT)?;
        if side.is(Side::EXPORTED) {
            self.gpu.note_offer(node, peer, self.board.waiting() + self.order.len());
        }
        self.board.slot((self.me, index)).describe(End::Sender, &side, node.handle());
        Ok(self.board.post(index, peer, span, token))
    }

    /// As [`Transport::withdraw`](crate::Transport::withdraw).
    pub fn withdraw(&mut self, offer: Offer) -> bool {
        self.board.withdraw(offer)
    }

    /// As [`Transport::accept`](crate::Transport::accept).
    #[inline(always)]
    pub fn accept(
        &mut self,
        node: &mut impl Node<A>,
        peer: usize,
        offer: Offer,
        blocks: Strided<A>,
        token: Token,
    ) -> Result<(), Reason> {
        let (span, Some(shape)) = (blocks.span, Shape::of(&blocks)) else {
            self.decline(node, peer, offer);
            return Err(Why::Layout.reason());
        };
        let (index, generation) = split(offer);
        let place = (peer, index);
        self.board.ready(place, !self.gpu.taken.is_empty());
        let (side, _) = self.describe(node, peer, &blocks, shape);
        let slot = self.board.take(place, generation).ok_or(WITHDRAWN)?;
        let (theirs, taken) = (slot.side(End::Sender), Taken { place, token, len: side.len });
        if span.is_device() && self.gpu.copy_at_once(node, slot, taken, [&side, &theirs], &span) {
            self.back_off[peer] = 0;
            return Ok(());
        }
        let terms = side::terms(&theirs, &side, node.shares_process(peer), self.tuning.eager);
        let is_burst = !self.verdicts.is_empty() || !self.order.is_empty();
        let load = Load { is_exchange: self.board.waiting() > 0, is_burst };
        if terms.is_ok_and(|it| it.receiver_can)
            && !(span.is_device() | theirs.is(Side::DEVICE) | token.is_transports())
            && self.tuning.copy_at_once(node, slot, span, (peer, &theirs), load)
        {
            self.board.answer(node, place);
            self.verdicts.push((token, Ok(Route::Cooperative)));
            return Ok(());
        }
        self.board.ready_answer(place);
        match terms {
            Ok(terms) => {
                slot.describe(End::Receiver, &side, node.handle());
                slot.agree(terms);
            }
            Err(why) => slot.refuse(0, why),
        }
        self.board.answer(node, place);
        terms.map_err(Why::reason)?;
        if theirs.is(Side::DEVICE) && span.is_device() {
            self.back_off[peer] = 0;
        }
        let transfer = Transfer::new(End::Receiver, peer, place, (span, token), [&side, &theirs]);
        self.order.push(self.transfers.insert(transfer));
        Ok(())
    }

    /// As [`Transport::decline`](crate::Transport::decline).
    pub fn decline(&mut self, node: &impl Node<A>, peer: usize, offer: Offer) {
        let (index, generation) = split(offer);
        if let Some(slot) = self.board.take((peer, index), generation) {
            slot.refuse(0, Why::Declined);
            self.board.answer(node, (peer, index));
        }
    }

    fn take_answers(&mut self) {
        self.board.take_answers(|index, slot, offer| {
            let (work, span, token) = (slot.work(), offer.span, offer.token);
            if work.was_copied_at_once() {
                self.verdicts.push((token, Ok(Route::Cooperative)));
                return true;
            }
            if span.is_device() && work.verdict(span.len()) == Some(Ok(())) && !work.is_bouncing() {
                self.back_off[offer.peer] = 0;
                self.verdicts.push((token, Ok(Route::Ipc)));
                return true;
            }
            let sides = [&slot.side(End::Sender), &slot.side(End::Receiver)];
            let place = (self.me, index);
            let transfer = Transfer::new(End::Sender, offer.peer, place, (span, token), sides);
            self.order.push(self.transfers.insert(transfer));
            false
        });
    }

    /// Starts the GPU copies that are ready. While others run, a poll must come anyway.
    pub fn flush(&mut self, node: &mut impl Node<A>) {
        if self.gpu.is_copying() {
            node.launch();
        } else if self.has_used_gpu {
            self.advance(node, 0);
        }
    }

    /// Gives each transfer a turn, copying about `budget` bytes by CPU. Returns whether any moved.
    fn advance(&mut self, node: &mut impl Node<A>, mut budget: usize) -> bool {
        if self.board.waiting() > 0 {
            self.take_answers();
        }
        let Self { board, transfers, gpu, tuning, me, .. } = self;
        let mut moved = gpu.begin_round(node, board, transfers, &mut self.verdicts);
        // Each look at a slot costs the copying end a cache miss, and a peer's copies mostly end in
        // order. So behind one that has not moved, the others are looked at only now and then.
        let (mut stalled_peer, mut looks_at_all) = (None, None);
        for &key in &self.order {
            let transfer = &mut transfers[key];
            if stalled_peer == Some(transfer.peer)
                && transfer.is_watching()
                && !*looks_at_all
                    .get_or_insert_with(|| is_due(&mut self.next_full_look, node.now()))
            {
                continue;
            }
            let slot = board.slot(transfer.place);
            let work = slot.work();
            let is_news = transfer.seen.replace(work) != Some(work);
            moved |= is_news;
            if !is_news && transfer.is_watching() {
                stalled_peer = Some(transfer.peer);
            }
            if (!is_news && transfer.wait == Wait::Change) || work.verdict(transfer.len).is_some() {
                continue;
            }
            transfer.wait = if transfer.uses_gpu() {
                gpu.step(node, (slot, work), (key, transfer), (*me, tuning.takeover))
            } else {
                let load = (*me, self.order.len());
                tuning.step_on_cpu(node, (slot, work), transfer, &mut budget, load)
            };
            if transfer.wait == Wait::Nothing {
                let now = slot.work();
                moved |= now != work;
                transfer.seen = Some(now);
            }
        }
        gpu.end_round(node, board, transfers);
        moved
    }

    /// Does a bounded amount of copying, and tells `report` the verdict on each offer that has ended.
    /// Returns whether anything moved.
    pub fn poll(
        &mut self,
        node: &mut impl Node<A>,
        mut report: impl FnMut(Token, Result<Route, Reason>),
    ) -> bool {
        let moved = self.advance(node, self.tuning.claim) | !self.verdicts.is_empty();
        self.verdicts.drain(..).for_each(|(token, verdict)| report(token, verdict));
        let before = self.order.len();
        self.order.retain(|&key| {
            let Some((work, verdict)) = self.transfers[key].ending() else { return true };
            let mut transfer = self.transfers.remove(key);
            let route = match (transfer.uses_gpu(), work.is_bouncing()) {
                (false, _) => Route::Cooperative,
                (true, false) => Route::Ipc,
                (true, true) => Route::Bounce,
            };
            node.forget(&mut transfer);
            transfer.staging.into_iter().for_each(|room| node.give_back_staging(room));
            let Transfer { span, peer, .. } = transfer;
            if transfer.end == End::Receiver {
                self.board.slot(transfer.place).vacate();
            } else {
                self.board.retire(transfer.place.1);
                if span.is_device() && verdict.is_ok() && transfer.theirs.is(Side::DEVICE) {
                    self.back_off[peer] = 0;
                } else if span.is_device() && span.len() <= self.tuning.eager {
                    let is_lasting = verdict != Err(Why::Declined.reason());
                    self.back_off[peer] = if is_lasting { BACK_OFF } else { 0 };
                }
            }
            report(transfer.token, verdict.map(|()| route));
            false
        });
        moved || self.order.len() != before
    }

    /// What the most urgent transfer waits for.
    pub fn wait(&self) -> Wait {
        if self.gpu.is_copying() || !self.verdicts.is_empty() || self.board.has_answers() {
            return Wait::Nothing;
        }
        let waits = self.transfers.iter().map(|(_, transfer)| {
            let work = self.board.slot(transfer.place).work();
            let is_settled = transfer.seen == Some(work) && transfer.ending().is_none();
            if is_settled { transfer.wait } else { Wait::Nothing }
        });
        waits.max().unwrap_or(Wait::Change)
    }

    /// Fails the offers to and from a peer that will never touch a buffer again. Polls report them.
    pub fn lose(&mut self, peer: usize) {
        self.take_answers();
        let unanswered = self.board.write_off(peer).into_iter();
        self.verdicts.extend(unanswered.map(|token| (token, Err(Why::Closed.reason()))));
        for (_, transfer) in self.transfers.iter().filter(|(_, transfer)| transfer.peer == peer) {
            self.board.slot(transfer.place).write_off(transfer.end.other());
        }
    }

    /// Ends every offer, and reports none. It returns once no GPU of this rank's touches a buffer,
    /// and `await_peer` has been given each peer that may still, with a test of whether it does.
    pub fn close<N: Node<A>>(
        &mut self,
        node: &mut N,
        mut await_peer: impl FnMut(&mut N, usize, &dyn Fn() -> bool),
    ) {
        let answered = self.board.withdraw_all().into_iter();
        let mut open: Vec<_> = answered.map(|(at, to)| ((self.me, at), to, End::Sender)).collect();
        open.extend(self.transfers.iter().map(|(_, it)| (it.place, it.peer, it.end)));
        for &(place, peer, _) in &open {
            self.board.slot(place).cancel(Why::Closed);
            node.wake(peer);
        }
        while self.gpu.is_copying() {
            self.gpu.begin_round(node, &self.board, &mut self.transfers, &mut self.verdicts);
            self.gpu.end_round(node, &self.board, &mut self.transfers);
        }
        for (place, peer, end) in open {
            let slot = self.board.slot(place);
            await_peer(node, peer, &|| slot.work().is_busy(end.other()));
            if end == End::Receiver {
                slot.vacate();
            }
        }
        self.transfers.clear();
        self.order.clear();
    }
}

fn is_due(next: &mut Duration, now: Duration) -> bool {
    let is_due = now >= *next;
    if is_due {
        *next = now + FULL_LOOK_EVERY;
    }
    is_due
}
