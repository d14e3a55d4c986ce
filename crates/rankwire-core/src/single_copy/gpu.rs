//! Copies that have a GPU end: which rank makes each, and when.
//!
//! Two processes on one GPU pay about 140 µs whenever its compute engine passes between them. So
//! the end that made a pair's last copy makes the next, and a rank tells of its staged copies only
//! when all have ended, so that a whole window of messages passes the engine on once.

use std::time::Duration;

use slab::Slab;

use super::board::Board;
use super::transfer::GpuCopy;
use super::{End, Launch, NoStaging, Node, Side, Slot, Table, Transfer, Wait, Why, Work};
use crate::{Fault, Reason, Route, Span, Token};

/// So many open offers make a burst, and so many offers in bursts a stream.
const BURST: usize = 8;
const STREAM: u32 = 256;
/// An end that has asked for a descriptor gets so much longer to claim the copy.
const TIME_TO_TAKE_DESCRIPTOR: Duration = Duration::from_millis(2);
/// Marks the key of a copy that was started with no [`Transfer`].
const UNANSWERED: usize = 1 << 30;

/// An offer that the receiver is copying, and will answer only when the copy has ended. So its slot
/// crosses between the two cores twice, where a transfer takes it across seven times.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    pub place: (usize, usize),
    pub token: Token,
    pub len: usize,
}

#[derive(Default)]
pub(super) struct Gpu {
    pub taken: Slab<Taken>,
    /// The peer of the latest offers, and how many of them came in bursts with no other traffic.
    streak: (usize, u32),
    /// The copies that have not ended, and those of them that go through staging.
    running: usize,
    running_staged: usize,
    /// The transfers whose staged copy has ended, untold.
    staged: Vec<usize>,
    ended: Vec<(usize, Result<(), Fault>)>,
    /// The time of this round, read on first need.
    now: Option<Duration>,
}

impl Gpu {
    #[inline]
    pub fn is_copying(&self) -> bool {
        self.running > 0
    }

    /// Notes an offer of device memory, made while `open` others are. A long one-way stream hands
    /// the turn to its receiver, whose copies need no answer first.
    #[inline]
    pub fn note_offer<A>(&mut self, node: &mut impl Node<A>, peer: usize, open: usize) {
        let count = if self.streak.0 == peer { self.streak.1 } else { 0 };
        self.streak = (peer, count + u32::from(open >= BURST));
        if self.streak.1 == STREAM {
            self.streak.1 = 0;
            node.set_turn(peer, peer);
        }
    }

    /// The fast path: starts to copy an offer that was just taken, if this end has the turn and the
    /// mapping.
    #[inline]
    pub fn copy_at_once<A>(
        &mut self,
        node: &mut impl Node<A>,
        slot: &Slot,
        taken: Taken,
        [own, theirs]: [&Side; 2],
        into: &Span<A>,
    ) -> bool {
        self.streak.1 = 0;
        let is_plain = |side: &Side| side.is(Side::EXPORTED) && !side.is(Side::STRIDED);
        let is_claimed = is_plain(own)
            && is_plain(theirs)
            && (own.backend, own.len) == (theirs.backend, theirs.len)
            && (own.gpu != theirs.gpu || node.has_turn(taken.place.0))
            && slot.claim(End::Receiver, own.len, own.len).is_some();
        if !is_claimed {
            return false;
        }
        let key = self.taken.vacant_key() | UNANSWERED;
        if !node.copy_if_mapped(taken.place.0, [own, theirs], into, key) {
            slot.unclaim(End::Receiver, own.len);
            return false;
        }
        self.taken.insert(taken);
        self.running += 1;
        true
    }

    /// Deals with the copies that have ended. Returns whether there were any.
    #[inline]
    pub fn begin_round<A: Copy>(
        &mut self,
        node: &mut impl Node<A>,
        board: &Board<A, impl Table>,
        transfers: &mut Slab<Transfer<A>>,
        verdicts: &mut Vec<(Token, Result<Route, Reason>)>,
    ) -> bool {
        self.now = None;
        if !self.is_copying() {
            return false;
        }
        node.poll_copies(&mut self.ended);
        self.running -= self.ended.len();
        for &(key, ref outcome) in &self.ended {
            if key & UNANSWERED != 0 {
                let Taken { place, len, .. } = self.taken[key & !UNANSWERED];
                match outcome {
                    Ok(()) => board.slot(place).finish_and_vacate(),
                    Err(_) => board.slot(place).refuse(len, Why::CopyFailed),
                }
                continue;
            }
            let transfer = &mut transfers[key];
            let (slot, end) = (board.slot(transfer.place), transfer.end);
            let GpuCopy { len, is_staged } = transfer.copy.expect("a copy belongs to a transfer");
            self.running_staged -= usize::from(is_staged);
            match outcome {
                Ok(()) if is_staged => {
                    self.staged.push(key);
                    continue;
                }
                Ok(()) => slot.finish(end),
                Err(_) if is_staged && end == End::Sender => slot.give_up(end, 0, Why::CopyFailed),
                Err(_) => slot.give_up(end, len, Why::CopyFailed),
            }
            (transfer.copy, transfer.wait) = (None, Wait::Nothing);
            node.wake(transfer.peer);
        }
        // The owner polls the line of these flags, so they are set together.
        let any = !self.ended.is_empty();
        for (key, outcome) in self.ended.drain(..).filter(|(key, _)| key & UNANSWERED != 0) {
            let Taken { place, token, .. } = self.taken.remove(key & !UNANSWERED);
            board.answer(node, place);
            verdicts.push((token, outcome.map(|()| Route::Ipc).or(Err(Why::CopyFailed.reason()))));
        }
        any
    }

    /// Launches the round's copies, and tells of the staged copies once none is left running.
    #[inline]
    pub fn end_round<A: Copy>(
        &mut self,
        node: &mut impl Node<A>,
        board: &Board<A, impl Table>,
        transfers: &mut Slab<Transfer<A>>,
    ) {
        if self.is_copying() {
            node.launch();
        }
        if self.running_staged != 0 {
            return;
        }
        for key in self.staged.drain(..) {
            let transfer = &mut transfers[key];
            transfer.done += transfer.copy.take().map_or(0, |copy| copy.len);
            transfer.wait = Wait::Nothing;
            match transfer.end {
                End::Sender => board.slot(transfer.place).mark_filled(),
                End::Receiver => board.slot(transfer.place).finish(End::Receiver),
            }
            node.wake(transfer.peer);
        }
    }

    /// Queues this end's next copy, if one is due. It waits for its turn for `takeover` at most.
    pub fn step<A: Copy>(
        &mut self,
        node: &mut impl Node<A>,
        (slot, work): (&Slot, Work),
        (key, transfer): (usize, &mut Transfer<A>),
        (me, takeover): (usize, Duration),
    ) -> Wait {
        let (end, other, peer) = (transfer.end, transfer.end.other(), transfer.peer);
        if work.wants_descriptor(other) {
            // If none can be sent, the other end finds none and gives up.
            node.send_descriptor(peer, &transfer.staging.unwrap_or(transfer.span));
            slot.mark_descriptor_sent(other);
            node.wake(peer);
            // If this end took the copy over now, the other would ask again for every message.
            transfer.waiting_since = Some(node.now() + TIME_TO_TAKE_DESCRIPTOR);
        }
        if transfer.copy.is_some() || work.is_busy(other) {
            return Wait::Change;
        }
        let now = *self.now.get_or_insert_with(|| node.now());
        let takes_turns = transfer.shares_gpu && !work.is_unable(end) && !work.is_unable(other);
        let has_turn = if takes_turns { node.has_turn(peer) } else { end == End::Receiver };
        match (work.is_bouncing(), end) {
            (true, End::Sender) if !work.is_filled() => {
                return self.fill(node, slot, key, transfer);
            }
            (true, End::Receiver) if work.is_filled() => transfer.theirs = slot.side(End::Sender),
            _ if work.is_unable(end) => return Wait::Change,
            _ if work.is_unable(other) || has_turn => {}
            _ if now >= *transfer.waiting_since.get_or_insert(now) + takeover => {}
            _ => return Wait::Time,
        }
        if node.is_gathering() {
            return Wait::Nothing;
        }
        let waited = now.saturating_sub(*transfer.waiting_since.get_or_insert(now));
        let claim = |it: &Transfer<A>| slot.claim(end, it.len, it.theirs.len);
        match node.copy_on_gpu(slot, transfer, key, waited, claim) {
            Launch::Later => Wait::Time,
            Launch::Unclaimed => Wait::Change,
            Launch::Refused(claimed) => give_up(node, slot, transfer, claimed, Why::NotMapped),
            Launch::Queued(len) => {
                if takes_turns && !has_turn {
                    node.set_turn(peer, me);
                }
                self.note_copy(transfer, GpuCopy { len, is_staged: work.is_bouncing() })
            }
        }
    }

    /// Copies the sender's next bytes into its device staging, whose last have been taken.
    fn fill<A: Copy>(
        &mut self,
        node: &mut impl Node<A>,
        slot: &Slot,
        key: usize,
        transfer: &mut Transfer<A>,
    ) -> Wait {
        transfer.staging.take().into_iter().for_each(|room| node.give_back_staging(room));
        if node.is_gathering() {
            return Wait::Nothing;
        }
        let rest = transfer.span.part(transfer.done, transfer.len - transfer.done);
        let room = match node.take_staging(&rest) {
            Ok(Some(room)) => *transfer.staging.insert(room),
            Ok(None) => return Wait::Time,
            Err(NoStaging) => return give_up(node, slot, transfer, 0, Why::NoBounce),
        };
        let len = room.len();
        let mut side =
            Side { address: room.address(), len, traits: Side::DEVICE, ..Side::default() };
        if node.describe(transfer.peer, &room, &mut side).is_err() {
            return give_up(node, slot, transfer, 0, Why::NoBounce);
        }
        slot.describe(End::Sender, &side, node.handle());
        node.copy_into_staging(room, rest.part(0, len), key, transfer.shares_gpu);
        self.note_copy(transfer, GpuCopy { len, is_staged: true })
    }

    fn note_copy<A>(&mut self, transfer: &mut Transfer<A>, copy: GpuCopy) -> Wait {
        self.running += 1;
        self.running_staged += usize::from(copy.is_staged);
        (transfer.copy, transfer.waiting_since) = (Some(copy), None);
        Wait::Change
    }
}

fn give_up<A>(
    node: &impl Node<A>,
    slot: &Slot,
    transfer: &Transfer<A>,
    claimed: usize,
    why: Why,
) -> Wait {
    slot.give_up(transfer.end, claimed, why);
    node.wake(transfer.peer);
    Wait::Nothing
}
