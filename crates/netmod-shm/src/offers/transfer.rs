//! One end's private state of an answered offer.

use rankwire_core::Token;

use super::gpu::Progress;
use super::side::{Shape, Side};
use super::slot::{End, Work};
use crate::Span;

/// What a transfer waits for, from the least urgent to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// A change in its slot, for which the peer rings.
    Change,
    /// Something that nobody announces.
    Time,
    /// Only its next turn.
    Nothing,
}

pub struct Transfer {
    pub end: End,
    pub peer: usize,
    /// The member that made the offer, and the slot in its table.
    pub owner: usize,
    pub index: usize,
    pub span: Span,
    pub shape: Shape,
    pub token: Token,
    pub theirs: Side,
    /// The bytes accepted.
    pub len: usize,
    /// The bytes that this end has copied.
    pub done: usize,
    pub seen: Option<Work>,
    pub wait: Wait,
    pub gpu: Progress,
}

impl Transfer {
    /// Whether this end only waits to see what the other's GPU does.
    pub fn is_watching(&self) -> bool {
        self.wait != Wait::Nothing && self.uses_gpu() && !self.gpu.is_copying()
    }

    pub fn uses_gpu(&self) -> bool {
        self.span.is_device() || self.theirs.is(Side::DEVICE)
    }
}
