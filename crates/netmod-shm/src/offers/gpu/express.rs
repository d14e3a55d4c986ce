//! The short way of a device-to-device message whose receiver has the turn and the mapping.
//!
//! The receiver starts the copy as it takes the offer, and answers only when the copy has ended.
//! So the offer's slot crosses between the two cores twice, where a full transfer takes it across
//! seven times.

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

/// An offer that has been taken.
#[derive(Clone, Copy)]
pub struct Taken {
    pub owner: usize,
    pub index: usize,
    pub token: Token,
}

struct Flight {
    taken: Taken,
    len: usize,
    mapped: Arc<Mapped>,
}

#[derive(Default)]
pub struct Express {
    flights: Slab<Flight>,
    /// The newest flight's mapping, while there are any.
    latest: Option<(Key, Arc<Mapped>)>,
    /// Slots whose copy has ended, to be answered together.
    unanswered: Vec<(usize, usize)>,
}

impl Express {
    /// Queues the copy of all of a peer's contiguous buffer, if that is mapped.
    #[inline]
    pub fn start(
        &mut self,
        (mappings, launches): (&Mappings, &mut Launches),
        slot: &Slot,
        taken: Taken,
        theirs: &Side,
        into: Span,
    ) -> Option<()> {
        let (key, len) = (Key::new(taken.owner, theirs, into.attributes()), into.len());
        let known = self.latest.as_ref().filter(|(latest, _)| *latest == key);
        let mapped = known.map(|(_, mapped)| Arc::clone(mapped));
        let is_new = mapped.is_none();
        let mapped = mapped.or_else(|| mappings.find(&key))?;
        slot.claim(End::Receiver, len, len)?;
        let (start, attributes) = mapped.start();
        // SAFETY: the peer lent this part of what `mapped` maps, our claim keeps it lent, and the
        // flight keeps it mapped.
        let from =
            unsafe { Span::new(start + (theirs.address - theirs.base), len, true, attributes) };
        if is_new {
            self.latest = Some((key, Arc::clone(&mapped)));
        }
        let key = self.flights.insert(Flight { taken, len, mapped });
        launches.queue(Strided::contiguous(into), Strided::contiguous(from), key | EXPRESS);
        Some(())
    }

    /// Settles a copy that has ended. [`Self::answer`] must follow.
    #[inline]
    pub fn end(
        &mut self,
        board: &Board,
        key: usize,
        outcome: Result<(), Fault>,
    ) -> (Token, Result<(), Reason>) {
        let Flight { taken, len, mapped } = self.flights.remove(key & !EXPRESS);
        let slot = board.slot(taken.owner, taken.index);
        // The peer may recall its buffer as soon as it hears that the copy has ended.
        drop(mapped);
        self.unanswered.push((taken.owner, taken.index));
        let Err(fault) = outcome else {
            slot.finish_and_vacate();
            return (taken.token, Ok(()));
        };
        tracing::info!("a GPU copy from a peer failed: {fault}");
        slot.describe(End::Receiver, &Side { len, ..Side::default() }, None);
        slot.cancel(Why::CopyFailed);
        slot.give_up(End::Receiver, len, Why::CopyFailed);
        slot.vacate();
        (taken.token, Err(Why::CopyFailed.reason()))
    }

    #[inline]
    pub fn answer(&mut self, node: &Node, board: &Board) {
        if self.unanswered.is_empty() {
            return;
        }
        self.latest = None;
        for run in self.unanswered.chunk_by(|a, b| (a.0, a.1 / 64) == (b.0, b.1 / 64)) {
            board.mark_all_answered(run[0].0, run.iter().map(|&(_, index)| index));
            node.wake(run[0].0);
        }
        self.unanswered.clear();
    }
}
