//! Offers: takes each from its making to its verdict, and leaves the copying to `host` or `gpu`.

mod board;
mod gpu;
mod host;
mod side;
mod slot;
mod transfer;
mod why;

use std::time::{Duration, Instant};

use rankwire_core::{Offer, Reason, Route, Sink, Token};
use slab::Slab;

use self::board::Board;
use self::gpu::{Gpu, Taken};
pub use self::gpu::{IpcCounts, has_shared_turn, take_back};
use self::host::Host;
use self::side::{Shape, Side};
use self::slot::End;
pub use self::slot::Table;
use self::transfer::Transfer;
pub use self::transfer::Wait;
use self::why::Why;
use crate::loans::Loan;
use crate::node::Node;
use crate::region::prefetch_for_write;
use crate::{Config, EAGER, Strided};

const WITHDRAWN: Reason = Reason("the sender withdrew its offer");
const NO_SLOT: Reason = Reason("too many offers are open at once");
const BAD_LENGTH: Reason = Reason("the buffer is empty or too long to offer");
const LATELY_REFUSED: Reason = Reason("the peer lately took small GPU messages by staging");
/// How many small GPU messages go unoffered after one was refused.
const BACK_OFF: u16 = 256;
const FULL_LOOK_EVERY: Duration = Duration::from_micros(20);
/// How long a closing rank waits for a live peer to end a copy.
const LETTING_GO: Duration = Duration::from_secs(30);

pub struct Offers {
    board: Board,
    transfers: Slab<Transfer>,
    /// The keys of `transfers`, oldest first.
    order: Vec<usize>,
    pub host: Host,
    gpu: Gpu,
    /// The host offers that were copied at once, for the next poll to report.
    copied: Vec<Token>,
    /// By member: the small GPU messages still to go unoffered.
    back_off: Vec<u16>,
    next_full_look: Instant,
    /// The offers of fragments that a poll has ended, each with whether it was copied.
    pub ended_loans: Vec<(Loan, bool)>,
}

impl Offers {
    pub fn new(node: &Node, config: &Config) -> Self {
        Self {
            board: Board::new(node),
            transfers: Slab::new(),
            order: Vec::new(),
            host: Host::new(node, config),
            gpu: Gpu::new(config),
            copied: Vec::new(),
            back_off: vec![0; node.members.len()],
            next_full_look: Instant::now(),
            ended_loans: Vec::new(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.order.is_empty()
            && !self.board.is_waiting()
            && !self.gpu.is_copying()
            && self.gpu.verdicts.is_empty()
            && self.copied.is_empty()
    }

    pub fn counts(&self) -> IpcCounts {
        self.gpu.counts()
    }

    /// The buffer's description, and the reason if it has no handle.
    #[inline(always)]
    fn describe(
        &mut self,
        node: &Node,
        peer: usize,
        blocks: &Strided,
        shape: Shape,
    ) -> (Side, Result<(), Reason>) {
        let (span, len) = (&blocks.span, blocks.packed_len());
        let traits = if shape.is_strided() { Side::STRIDED } else { 0 };
        let mut side = Side { address: span.address(), len, shape, traits, ..Side::default() };
        let exported = self.gpu.describe(node, peer, span, &mut side);
        if !span.is_device() {
            self.host.describe(node, peer, span, &mut side);
        }
        (side, exported)
    }

    #[inline(always)]
    pub fn offer(
        &mut self,
        node: &Node,
        peer: usize,
        blocks: Strided,
        token: Token,
    ) -> Result<Offer, Reason> {
        let (span, shape) = (blocks.span, Shape::of(&blocks).ok_or(Why::Layout.reason())?);
        if !(1..=slot::MAX_LEN).contains(&span.len()) {
            return Err(BAD_LENGTH);
        }
        let is_small_on_gpu = span.is_device() && blocks.packed_len() <= EAGER;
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
        self.board.slot(node.me, index).describe(End::Sender, &side, self.gpu.handle_of(&side));
        Ok(self.board.post(index, peer, span, token))
    }

    pub fn withdraw(&mut self, offer: Offer) -> bool {
        self.board.withdraw(offer)
    }

    #[inline(always)]
    pub fn accept(
        &mut self,
        node: &mut Node,
        peer: usize,
        offer: Offer,
        blocks: Strided,
        token: Token,
    ) -> Result<(), Reason> {
        let (span, Some(shape)) = (blocks.span, Shape::of(&blocks)) else {
            self.decline(node, peer, offer);
            return Err(Why::Layout.reason());
        };
        let (index, generation) = board::split(offer);
        prefetch_for_write(self.board.slot(peer, index));
        if self.gpu.is_in_burst() {
            self.board.ready_following(peer, index);
        }
        let (side, _) = self.describe(node, peer, &blocks, shape);
        let slot = self.board.slot(peer, index);
        if !slot.take(generation) {
            return Err(WITHDRAWN);
        }
        let (theirs, taken) = (slot.side(End::Sender), Taken { owner: peer, index, token });
        if span.is_device()
            && self.gpu.take_on_fast_path(node, slot, taken, [&side, &theirs], &span)
        {
            self.back_off[peer] = 0;
            return Ok(());
        }
        let terms = side::terms(&theirs, &side, node.shares_process(peer));
        let load = (self.board.is_waiting(), !self.copied.is_empty() || !self.order.is_empty());
        if terms.is_ok_and(|it| it.receiver_can)
            && !(span.is_device() | theirs.is(Side::DEVICE))
            && Loan::of(token).is_none()
            && self.host.copy_at_once(node, slot, span, (peer, &theirs), load)
        {
            self.board.mark_answered(peer, index);
            node.wake(peer);
            self.copied.push(token);
            return Ok(());
        }
        self.board.ready_answer(peer, index);
        let terms =
            match terms.and_then(|it| if side.len == 0 { Err(Why::Declined) } else { Ok(it) }) {
                Ok(terms) => terms,
                Err(why) => {
                    self.refuse(node, peer, index, why);
                    return Err(why.reason());
                }
            };
        let slot = self.board.slot(peer, index);
        slot.describe(End::Receiver, &side, self.gpu.handle_of(&side));
        slot.agree(terms);
        self.board.mark_answered(peer, index);
        node.wake(peer);
        if theirs.is(Side::DEVICE) && span.is_device() {
            self.back_off[peer] = 0;
        }
        self.order.push(self.transfers.insert(Transfer {
            end: End::Receiver,
            peer,
            owner: peer,
            index,
            span,
            shape,
            token,
            theirs,
            len: side.len,
            done: 0,
            seen: None,
            wait: Wait::Nothing,
            gpu: gpu::Progress::new(&side, &theirs),
        }));
        Ok(())
    }

    pub fn decline(&mut self, node: &Node, peer: usize, offer: Offer) {
        let (index, generation) = board::split(offer);
        if self.board.slot(peer, index).take(generation) {
            self.refuse(node, peer, index, Why::Declined);
        }
    }

    fn refuse(&self, node: &Node, peer: usize, index: usize, why: Why) {
        let slot = self.board.slot(peer, index);
        // Any length but 0 keeps the sender from reading "all bytes copied".
        slot.describe(End::Receiver, &Side { len: 1, ..Side::default() }, None);
        slot.cancel(why);
        slot.vacate();
        self.board.mark_answered(peer, index);
        node.wake(peer);
    }

    fn take_answers(&mut self, me: usize) {
        self.board.take_answers(|index, slot, offer| {
            let work = slot.work();
            if work.was_copied_at_once() && Loan::of(offer.token).is_none() {
                self.copied.push(offer.token);
                return true;
            }
            let is_whole = work.verdict(offer.span.len()) == Some(Ok(())) && !work.is_bouncing();
            if is_whole && offer.span.is_device() {
                self.back_off[offer.peer] = 0;
                self.gpu.verdicts.push((offer.token, Ok(())));
                return true;
            }
            let (own, theirs) = (slot.side(End::Sender), slot.side(End::Receiver));
            self.order.push(self.transfers.insert(Transfer {
                end: End::Sender,
                peer: offer.peer,
                owner: me,
                index,
                span: offer.span,
                shape: own.shape,
                token: offer.token,
                theirs,
                len: theirs.len,
                done: 0,
                seen: None,
                wait: Wait::Nothing,
                gpu: gpu::Progress::new(&own, &theirs),
            }));
            false
        });
    }

    /// Starts the GPU copies that are ready. While others run, a poll must come anyway.
    pub fn flush(&mut self, node: &mut Node) {
        if self.gpu.is_copying() {
            self.gpu.launch();
        } else if self.gpu.is_in_use() {
            self.advance(node, 0);
        }
    }

    /// Gives each transfer a turn, copying about `budget` bytes by CPU. Returns whether any moved.
    fn advance(&mut self, node: &mut Node, mut budget: usize) -> bool {
        if self.board.is_waiting() {
            self.take_answers(node.me);
        }
        let mut moved = self.gpu.begin_round(node, &self.board, &mut self.transfers);

        // Each look at a slot costs the copying end a cache miss, and a peer's copies mostly end in
        // order. So behind one that has not moved, the others are looked at only now and then.
        let (mut stalled_peer, mut looks_at_all) = (None, None);
        for &key in &self.order {
            let transfer = &mut self.transfers[key];
            if stalled_peer == Some(transfer.peer)
                && transfer.is_watching()
                && !*looks_at_all.get_or_insert_with(|| is_due(&mut self.next_full_look))
            {
                continue;
            }

            let slot = self.board.slot(transfer.owner, transfer.index);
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
                self.gpu.step(node, slot, work, key, transfer)
            } else {
                self.host.step(node, slot, work, transfer, &mut budget, self.order.len())
            };
            if transfer.wait == Wait::Nothing {
                let now = slot.work();
                moved |= now != work;
                transfer.seen = Some(now);
            }
        }
        self.gpu.end_round(node, &self.board, &mut self.transfers);
        moved
    }

    pub fn poll(&mut self, node: &mut Node, sink: &mut dyn Sink) -> bool {
        let mut moved = self.advance(node, host::CHUNK);
        moved |= !self.gpu.verdicts.is_empty() | !self.copied.is_empty();
        self.copied.drain(..).for_each(|token| sink.offer_done(token, Ok(Route::Cooperative)));
        for (token, verdict) in self.gpu.verdicts.drain(..) {
            sink.offer_done(token, verdict.map(|()| Route::Ipc));
        }
        let before = self.order.len();
        self.order.retain(|&key| {
            let transfer = &self.transfers[key];
            let Some((work, verdict)) = ending(transfer) else { return true };
            let mut transfer = self.transfers.remove(key);
            let route = match (transfer.uses_gpu(), work.is_bouncing()) {
                (false, _) => Route::Cooperative,
                (true, false) => Route::Ipc,
                (true, true) => Route::Bounce,
            };
            self.gpu.forget(node, &mut transfer);
            if transfer.end == End::Receiver {
                self.board.slot(transfer.owner, transfer.index).vacate();
            } else {
                self.board.retire(transfer.index);
                if transfer.span.is_device() && verdict.is_ok() && transfer.theirs.is(Side::DEVICE)
                {
                    self.back_off[transfer.peer] = 0;
                } else if transfer.span.is_device() && transfer.span.len() <= EAGER {
                    let is_lasting = verdict != Err(Why::Declined.reason());
                    self.back_off[transfer.peer] = if is_lasting { BACK_OFF } else { 0 };
                }
            }
            match Loan::of(transfer.token) {
                Some(loan) => self.ended_loans.push((loan, verdict.is_ok())),
                None => sink.offer_done(transfer.token, verdict.map(|()| route)),
            }
            false
        });
        moved || self.order.len() != before
    }

    /// What the most urgent transfer waits for.
    pub fn wait(&self) -> Wait {
        let has_verdicts = !self.gpu.verdicts.is_empty() || !self.copied.is_empty();
        if self.gpu.is_copying() || has_verdicts || self.board.has_answers() {
            return Wait::Nothing;
        }
        let waits = self.transfers.iter().map(|(_, transfer)| {
            let work = self.board.slot(transfer.owner, transfer.index).work();
            let is_settled = transfer.seen == Some(work) && ending(transfer).is_none();
            if is_settled { transfer.wait } else { Wait::Nothing }
        });
        waits.max().unwrap_or(Wait::Change)
    }

    /// Ends every offer, and returns once no GPU or peer touches a span of ours.
    pub fn close(&mut self, node: &mut Node) {
        let answered = self.board.withdraw_all().into_iter();
        let mut open: Vec<_> =
            answered.map(|(index, to)| (node.me, index, to, End::Sender)).collect();
        open.extend(self.transfers.iter().map(|(_, it)| (it.owner, it.index, it.peer, it.end)));
        for &(owner, index, peer, _) in &open {
            self.board.slot(owner, index).cancel(Why::Closed);
            node.wake(peer);
        }
        while self.gpu.is_copying() {
            self.gpu.begin_round(node, &self.board, &mut self.transfers);
            self.gpu.end_round(node, &self.board, &mut self.transfers);
            std::thread::yield_now();
        }
        let deadline = Instant::now() + LETTING_GO;
        for (owner, index, peer, end) in open {
            let slot = self.board.slot(owner, index);
            while slot.work().is_busy(end.other()) && !node.has_ended(peer) {
                if Instant::now() > deadline {
                    let (rank, peer) = (node.members[node.me].rank, node.members[peer].rank);
                    eprintln!(
                        "rankwire: rank {rank} aborts: rank {peer} will not let go of a buffer"
                    );
                    std::process::abort();
                }
                std::thread::sleep(Duration::from_micros(100));
                node.look_thoroughly();
            }
            if end == End::Receiver {
                slot.vacate();
            }
        }
        self.transfers.clear();
        self.gpu.close();
    }
}

fn is_due(next_full_look: &mut Instant) -> bool {
    let now = Instant::now();
    let is_due = now >= *next_full_look;
    if is_due {
        *next_full_look = now + FULL_LOOK_EVERY;
    }
    is_due
}

/// The verdict, once it has been seen and no copy of this end's runs.
#[inline]
fn ending(transfer: &Transfer) -> Option<(slot::Work, Result<(), Reason>)> {
    let work = transfer.seen.filter(|_| !transfer.gpu.is_copying())?;
    Some((work, work.verdict(transfer.len)?))
}
