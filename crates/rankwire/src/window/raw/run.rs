//! The fast path of an operation: between host memory and one run of a mapped part.

use rankwire_core::rma::{Place, Rule};

use super::RawWindow;
use crate::buffer::{Loan, Span, host_span};
use crate::collective::{HostKernel, Operator};
use crate::window::control::{Control, TILE};

/// Bytes of a mapped part that the open epoch lets this rank touch.
///
/// It holds only addresses, so that a small operation stays in registers.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    control: &'a Control,
    offset: usize,
    address: usize,
    len: usize,
}

impl RawWindow {
    /// The `len` bytes at a rank, so many of its units into its part. `None` unless they are mapped
    /// and may be touched now; an operation then says why not, or takes another way.
    #[inline(always)]
    pub fn run(&self, rank: usize, units: usize, len: usize) -> Option<Run<'_>> {
        self.run_at(rank, units.checked_mul(self.parts.get(rank)?.unit)?, len)
    }

    #[inline(always)]
    fn run_at(&self, rank: usize, offset: usize, len: usize) -> Option<Run<'_>> {
        let part = self.parts.get(rank)?;
        let mapped = part.mapped.as_ref()?;
        (offset.checked_add(len)? <= mapped.memory.len() && self.epochs.admits(part)).then(|| Run {
            control: &mapped.control,
            offset,
            address: mapped.memory.address() + offset,
            len,
        })
    }

    /// The same for a place.
    #[inline(always)]
    pub(super) fn run_of(&self, rank: usize, place: &Place) -> Option<Run<'_>> {
        place.layout.is_none().then(|| self.run_at(rank, place.offset, place.len))?
    }
}

impl Loan {
    /// Where it lies, if it is `len` bytes of host memory that have no gaps and are free now.
    #[inline(always)]
    pub(super) fn host_run(&self, len: usize) -> Option<usize> {
        let is_plain = self.gate.is_none() && !self.buffer.has_layout() && !self.buffer.is_device();
        (is_plain && self.buffer.span().len() == len).then(|| self.buffer.span().address())
    }
}

/// Each address is that of host memory which is lent for the call, as long as the operation asks.
#[allow(clippy::missing_safety_doc, reason = "it is said once, here")]
impl Run<'_> {
    /// Copies into the window.
    #[inline(always)]
    pub unsafe fn put(self, from: usize) {
        // SAFETY: passed on, and the window keeps its part mapped.
        unsafe { host_span(self.address, self.len).copy_from(host_span(from, self.len)) }
    }

    /// Copies out of the window.
    #[inline(always)]
    pub unsafe fn get(self, to: usize) {
        // SAFETY: as in `put`.
        unsafe { host_span(to, self.len).copy_from(host_span(self.address, self.len)) }
    }

    /// Updates whole elements with an operand of their length, and gives what they held to `old`.
    /// Returns false, with nothing done, if they are many or any two of the ranges overlap.
    #[inline(always)]
    #[must_use]
    pub unsafe fn update(self, Change(change): Change, operand: usize, old: Option<usize>) -> bool {
        let Self { control, offset, address, len } = self;
        // SAFETY: as in `put`. Elements that are kept have no operand.
        let (memory, operand, old) = unsafe {
            let operand = host_span(operand, if change.is_some() { len } else { 0 });
            (host_span(address, len), operand, old.map(|old| host_span(old, len)))
        };
        if len > TILE || !are_apart(&memory, &operand, old.as_ref()) {
            return false;
        }
        let [to, from] = [address, operand.address()].map(std::ptr::with_exposed_provenance_mut);
        control.alone_in(
            offset,
            len,
            #[inline(always)]
            || {
                if let Some(old) = old {
                    old.write(memory.bytes());
                }
                if let Some(change) = change {
                    // SAFETY: both ranges are host memory of that length, and lie apart.
                    unsafe { change(to, to, from, len) }
                }
            },
        );
        true
    }
}

/// A rule that is ready to run on host memory.
#[derive(Clone, Copy)]
pub struct Change(Option<HostKernel>);

impl Change {
    /// `None` for a compare-and-swap, and for an operation that is not built in.
    #[inline]
    pub fn of(rule: Rule) -> Option<Self> {
        unsafe fn replace(to: *mut u8, _old: *const u8, new: *const u8, len: usize) {
            // SAFETY: a kernel's ranges are that long, and `update` has found these apart.
            unsafe { to.copy_from_nonoverlapping(new, len) }
        }
        Some(Self(match rule {
            Rule::Keep => None,
            Rule::Replace => Some(replace),
            Rule::Combine(number) => Some(Operator::numbered(number)?.on_host()?),
            Rule::CompareAndSwap => return None,
        }))
    }
}

/// Programs name their own window as a buffer, or one variable as both operand and result.
#[inline(always)]
pub(super) fn are_apart(memory: &Span, operand: &Span, old: Option<&Span>) -> bool {
    let apart = |one: &Span, other: &Span| {
        one.address() >= other.address() + other.len()
            || other.address() >= one.address() + one.len()
    };
    apart(memory, operand) && old.is_none_or(|old| apart(old, memory) && apart(old, operand))
}
