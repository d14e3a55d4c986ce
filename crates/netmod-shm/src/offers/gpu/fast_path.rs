//! The fast path of a device-to-device message whose receiver has the turn and the mapping.
//!
//! The receiver starts the copy as it takes the offer, and answers only when the copy has ended.
//! So the offer's slot crosses between the two cores twice, where a full transfer takes it across
//! seven times. Messages that lie at equal distances at both ends share one copy.

use std::sync::Arc;

use rankwire_core::{Fault, Reason, Token};
use slab::Slab;

use super::launches::Launches;
use super::mappings::{Key, Mapped, Mappings};
use crate::node::Node;
use crate::offers::board::Board;
use crate::offers::side::Side;
use crate::offers::slot::{End, Slot};
use crate::offers::why::Why;
use crate::{Span, Strided};

/// Marks the keys of these copies among those of full transfers.
pub const EXPRESS: usize = 1 << 31;
/// Longer messages keep a copy of their own, so that each ends as early as it can.
const LONGEST_SHARING: usize = 1 << 20;
/// The widest distance between the messages of a flight, which every backend's copies take.
const WIDEST_PITCH: usize = 1 << 30;

/// An offer that has been taken.
#[derive(Clone, Copy)]
pub struct Taken {
    pub owner: usize,
    pub index: usize,
    pub token: Token,
}

/// Where a flight's messages lie at one end: the first, and the distance to each next.
#[derive(Clone, Copy)]
struct Rows {
    first: Span,
    pitch: usize,
}

impl Rows {
    /// The pitch that makes `address` follow `count` rows, if one does.
    #[inline]
    fn pitch_to(&self, address: usize, count: usize) -> Option<usize> {
        let distance = address.wrapping_sub(self.first.address());
        match count {
            1 => (self.first.len()..=WIDEST_PITCH).contains(&distance).then_some(distance),
            _ => (distance == count * self.pitch).then_some(self.pitch),
        }
    }

    /// # Safety
    /// The `count` rows lie in one allocation, and each is lent as the first is.
    unsafe fn blocks(&self, count: usize) -> Strided {
        let (first, block) = (&self.first, self.first.len());
        let extent = (count - 1) * self.pitch + block;
        // SAFETY: the caller's promise, and a strided copy leaves the gaps alone.
        let span = unsafe { Span::new(first.address(), extent, true, *first.attributes()) };
        Strided { span, block, stride: self.pitch, count }
    }
}

/// Messages of one length from one allocation of a peer into one of ours.
struct Flight {
    owner: usize,
    /// The keys of the peer's allocation and of ours.
    keys: [u64; 2],
    mapped: Arc<Mapped>,
    /// What turns the peer's addresses into ours.
    shift: usize,
    to: Rows,
    from: Rows,
    /// The slot and token of each.
    messages: Vec<(usize, Token)>,
}

impl Flight {
    /// The two pitches with which a message continues this flight, if it does.
    #[inline]
    fn pitches_with(&self, owner: usize, own: &Side, theirs: &Side) -> Option<[usize; 2]> {
        let is_alike = (owner, [theirs.key, own.key]) == (self.owner, self.keys)
            && own.len == self.to.first.len()
            && own.len <= LONGEST_SHARING;
        let (count, from) = (self.messages.len(), theirs.address.wrapping_add(self.shift));
        is_alike
            .then_some([self.to.pitch_to(own.address, count)?, self.from.pitch_to(from, count)?])
    }
}

#[derive(Default)]
pub struct FastPath {
    /// The newest flight, while more messages may join it.
    gathering: Option<Flight>,
    flights: Slab<Flight>,
    spare_lists: Vec<Vec<(usize, Token)>>,
}

impl FastPath {
    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.gathering.is_some()
    }

    /// Takes on the copy of all of a peer's contiguous buffer, if that is mapped.
    /// [`Self::queue_gathered`] must follow.
    #[inline]
    pub fn start(
        &mut self,
        parts: (&Mappings, &mut Launches),
        slot: &Slot,
        taken: Taken,
        [own, theirs]: [&Side; 2],
        into: &Span,
    ) -> Option<()> {
        if let Some(flight) = &mut self.gathering
            && let Some(pitches) = flight.pitches_with(taken.owner, own, theirs)
        {
            slot.claim(End::Receiver, own.len, own.len)?;
            [flight.to.pitch, flight.from.pitch] = pitches;
            flight.messages.push((taken.index, taken.token));
            return Some(());
        }
        self.start_flight(parts, slot, taken, [own, theirs], into)
    }

    #[inline(never)]
    fn start_flight(
        &mut self,
        (mappings, launches): (&Mappings, &mut Launches),
        slot: &Slot,
        Taken { owner, index, token }: Taken,
        [own, theirs]: [&Side; 2],
        into: &Span,
    ) -> Option<()> {
        let (keys, len) = ([theirs.key, own.key], own.len);
        let mapped = match &self.gathering {
            Some(last) if (last.owner, last.keys) == (owner, keys) => Arc::clone(&last.mapped),
            _ => mappings.find(&Key::new(owner, theirs, into.attributes()))?,
        };
        slot.claim(End::Receiver, len, len)?;
        self.queue_gathered(launches);
        let (start, attributes) = mapped.start();
        let shift = start.wrapping_sub(theirs.base);
        // SAFETY: the peer lent this part of what `mapped` maps, our claim keeps it lent, and the
        // flight keeps it mapped.
        let from = unsafe { Span::new(theirs.address.wrapping_add(shift), len, true, attributes) };
        let [to, from] = [*into, from].map(|first| Rows { first, pitch: len });
        let mut messages = self.spare_lists.pop().unwrap_or_default();
        messages.push((index, token));
        self.gathering = Some(Flight { owner, keys, mapped, shift, to, from, messages });
        Some(())
    }

    /// Queues the copy of the newest flight.
    #[inline]
    pub fn queue_gathered(&mut self, launches: &mut Launches) {
        if let Some(flight) = self.gathering.take() {
            let count = flight.messages.len();
            // SAFETY: each row is a message's buffer, and all at one end have the same key.
            let (to, from) = unsafe { (flight.to.blocks(count), flight.from.blocks(count)) };
            launches.queue(to, from, self.flights.insert(flight) | EXPRESS);
        }
    }

    /// Answers the offers of a copy that has ended, and adds their verdicts.
    pub fn end(
        &mut self,
        node: &Node,
        board: &Board,
        key: usize,
        outcome: Result<(), Fault>,
        verdicts: &mut Vec<(Token, Result<(), Reason>)>,
    ) {
        let Flight { owner, mapped, to, mut messages, .. } = self.flights.remove(key & !EXPRESS);
        // The peer may recall its buffer as soon as it hears that the copy has ended.
        drop(mapped);
        let slots = messages.iter().map(|&(index, _)| board.slot(owner, index));
        match &outcome {
            Ok(()) => slots.for_each(Slot::finish_and_vacate),
            Err(fault) => {
                tracing::info!("a GPU copy from a peer failed: {fault}");
                slots.for_each(|slot| fail(slot, to.first.len()));
            }
        }
        messages.iter().for_each(|&(index, _)| board.mark_answered(owner, index));
        node.wake(owner);
        let verdict = outcome.map_err(|_| Why::CopyFailed.reason());
        verdicts.extend(messages.drain(..).map(|(_, token)| (token, verdict)));
        self.spare_lists.push(messages);
    }
}

fn fail(slot: &Slot, len: usize) {
    slot.describe(End::Receiver, &Side { len, ..Side::default() }, None);
    slot.cancel(Why::CopyFailed);
    slot.give_up(End::Receiver, len, Why::CopyFailed);
    slot.vacate();
}
