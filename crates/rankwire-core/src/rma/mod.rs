//! One-sided operations on memory that the origin's CPU cannot touch.
//!
//! A put or a get is a copy by the origin's GPU if that has mapped the window. Otherwise one of a
//! single run goes to the transport, if that reaches the window. All else goes by messages, which
//! work on every transport and every kind of memory.
//!
//! An [`Origin`] gathers small operations into one message of *records*, and a [`Target`] carries
//! them out in that order. Large data travels in a message of its own, straight to or from the
//! window, on whatever route the engine picks. Answers come in the order of their records.

mod origin;
mod record;
mod scratch;
mod target;
mod update;

use std::ops::Range;

pub use self::origin::{Origin, Peer, Ticket};
pub use self::target::{Exposed, Target, Wait};
use crate::{Buffer, Layout, Span};

/// The tags that a window's communicator keeps for these messages. Greater ones are free.
pub mod tag {
    pub(super) const RECORDS: u32 = 0;
    pub(super) const DATA: u32 = 1;
    pub(super) const ANSWER: u32 = 2;
    /// From a target to itself, between its window and scratch memory.
    pub(super) const COPY: u32 = 3;
    /// From an origin to itself, to or from a window that it has mapped.
    pub(super) const MAPPED: u32 = 4;
    /// The first that is free.
    pub const FREE: u32 = 5;
}

/// Some bytes of a window.
#[derive(Clone, Debug)]
pub struct Place {
    /// Where they start: in the window, or else among the layout's packed bytes.
    pub offset: usize,
    /// How many they are.
    pub len: usize,
    /// Its origin is the window's.
    pub layout: Option<Layout>,
}

impl Place {
    /// Bytes that lie side by side.
    #[inline(always)]
    pub fn run(offset: usize, len: usize) -> Self {
        Self { offset, len, layout: None }
    }

    /// The bytes of the window from its first to its last. `None` if it starts before the window.
    #[inline(always)]
    pub fn touched(&self) -> Option<Range<usize>> {
        let end = self.offset.checked_add(self.len)?;
        let Some(layout) = &self.layout else { return Some(self.offset..end) };
        let touched = layout.touched();
        (end <= layout.len()).then_some(usize::try_from(touched.start).ok()?..touched.end as usize)
    }

    /// The bytes in `memory`, which starts `base` bytes into the window, if they all lie there.
    #[inline(always)]
    pub fn within<A: Copy>(&self, memory: Span<A>, base: usize) -> Option<Buffer<A>> {
        let touched = self.touched()?;
        let start =
            touched.start.checked_sub(base).filter(|_| touched.end - base <= memory.len())?;
        let Some(layout) = &self.layout else { return Some(memory.part(start, self.len).into()) };
        let mut buffer = Buffer::laid_out(memory, -(base as isize), layout).ok()?;
        buffer.narrow(self.offset, self.len);
        Some(buffer)
    }

    /// Whether each of its blocks passes a test.
    pub fn all_blocks(&self, mut holds: impl FnMut(Range<usize>) -> bool) -> bool {
        let Some(touched) = self.touched() else { return false };
        let Some(layout) = &self.layout else { return holds(touched) };
        let mut all = true;
        layout.runs(self.offset..self.offset + self.len, &mut |run| {
            all = all
                && run.blocks().all(|it| holds(it.offset as usize..it.offset as usize + it.block));
        });
        all
    }

    /// The `len` bytes from `offset`.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { offset: self.offset + offset, len, layout: self.layout.clone() }
    }
}

/// What an accumulate makes of each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// It is left as it is. There is no operand.
    Keep,
    /// The operand takes its place.
    Replace,
    /// The operand is two elements. The first takes its place if it equals the second.
    CompareAndSwap,
    /// It is combined with the operand by the operation that the layer above gives this number.
    Combine(u32),
}

/// A change that is atomic for each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    /// The change.
    pub rule: Rule,
    /// The packed bytes of one element, never 0.
    pub element: u16,
}

impl Update {
    /// The bytes of the operand that goes with `len` bytes of a window.
    #[inline]
    pub fn operand_len(self, len: usize) -> usize {
        match self.rule {
            Rule::Keep => 0,
            Rule::CompareAndSwap => len.saturating_mul(2),
            Rule::Replace | Rule::Combine(_) => len,
        }
    }
}

/// An operation and its buffers, which are as long as its [`Place`] asks.
#[derive(Clone, Copy)]
pub enum Operation<'a, A> {
    /// Copies into the window.
    Put(&'a Buffer<A>),
    /// Copies out of it.
    Get(&'a Buffer<A>),
    /// Updates it with an operand, and perhaps gives what was there before.
    Accumulate(Update, &'a Buffer<A>, Option<&'a Buffer<A>>),
}

/// A kind of lock on one rank's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    /// Other ranks may hold such a lock too.
    Shared,
    /// No other rank holds any.
    Exclusive,
}

/// Why an operation has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The target does not expose all of those bytes, and none was touched.
    Outside,
    /// The target could not read or write its window.
    AtTarget,
    /// One of its messages has failed here.
    Message(crate::Failure),
}
