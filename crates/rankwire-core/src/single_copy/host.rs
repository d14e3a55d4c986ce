//! Shares the copying between two host buffers among both ends.

use super::{CpuCopy, End, Node, Side, Slot, Transfer, Tuning, Wait, Work};
use crate::Span;

const PAGE: usize = 4096;

/// What else this end has to do.
#[derive(Clone, Copy)]
pub(super) struct Load {
    /// It has an offer of its own open.
    pub is_exchange: bool,
    /// It has just taken others.
    pub is_burst: bool,
}

impl Tuning {
    /// Copies one claim, if there is one and `budget` is not spent. With few transfers in hand, it
    /// leaves half of each to the peer.
    pub(super) fn step_on_cpu<A: Copy>(
        &self,
        node: &mut impl Node<A>,
        (slot, work): (&Slot, Work),
        transfer: &mut Transfer<A>,
        budget: &mut usize,
        (me, in_hand): (usize, usize),
    ) -> Wait {
        let Transfer { end, len, peer, .. } = *transfer;
        if work.is_unable(end) || work.claimed() == len {
            return Wait::Change;
        }
        if *budget == 0 {
            return Wait::Nothing;
        }
        let is_whole = in_hand > 2 || work.is_unable(end.other()) || peer == me;
        let most = if is_whole { len } else { len.div_ceil(2).next_multiple_of(PAGE) };
        let Some(share) = slot.claim(end, len, most.min(self.claim)) else { return Wait::Change };
        // A staging sender must keep its GPU busy, so it copies only once in a poll.
        let is_staging = end == End::Sender && transfer.is_fragment();
        *budget = if is_staging { 0 } else { budget.saturating_sub(share) };
        let offset = if end == End::Receiver { transfer.done } else { len - transfer.done - share };
        let (own, theirs) = (transfer.span.part(offset, share), &transfer.theirs);
        // Fragments that are in hand together are a part of something longer.
        let in_hand = len.saturating_mul(in_hand << u8::from(transfer.is_fragment()));
        match node.copy_on_cpu(CpuCopy { end, own, peer, theirs, offset, in_hand }) {
            Ok(()) => {
                transfer.done += share;
                slot.finish(end);
            }
            Err(why) => slot.give_up(end, share, why),
        }
        node.wake(peer);
        Wait::Nothing
    }

    /// Has the receiver copy a whole message as it answers, and says whether it did. That is faster
    /// than sharing the work if the message is short, or if the sender has copies of its own to make.
    /// In a burst, the senders had better help.
    #[inline]
    pub(super) fn copy_at_once<A: Copy>(
        &self,
        node: &mut impl Node<A>,
        slot: &Slot,
        own: Span<A>,
        (peer, theirs): (usize, &Side),
        load: Load,
    ) -> bool {
        let most = match load {
            Load { is_exchange: true, .. } => self.exchanged_at_once,
            Load { is_burst: false, .. } if theirs.is(Side::SHARED) => self.mapped_at_once,
            _ => self.always_at_once,
        };
        let (end, len) = (End::Receiver, own.len());
        if len > most || len != theirs.len || slot.claim(end, len, len).is_none() {
            return false;
        }
        let copied = node.copy_on_cpu(CpuCopy { end, own, peer, theirs, offset: 0, in_hand: 0 });
        copied.map(|()| slot.finish_on_host()).map_err(|why| slot.give_up(end, len, why)).is_ok()
    }
}
