//! Combines ranges of host memory: two into a third, or the operands of all ranks.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{with_exposed_provenance_mut, without_provenance};

use netmod_shm::prefetch_far;
use rankwire_core::collective::Order;

use super::arithmetic::{Kernel, kernel};
use super::reducer::{Combiner, Function};
use super::scratch::Line;
use crate::buffer::{Span, host_span};
use crate::{Error, Result};

/// Many operands are combined this many bytes at a time, while the next such tile of each is fetched.
/// They lie in as many caches, which then all deliver at once.
const TILE: usize = 512;

/// A combiner that is ready to run.
#[derive(Clone, Copy)]
enum Rule<'a> {
    Kernel(Kernel),
    Function(&'a Function),
}

impl<'a> Rule<'a> {
    #[inline(always)]
    fn of(combiner: &'a Combiner) -> Self {
        match combiner {
            &Combiner::BuiltIn(element, operation) => {
                Self::Kernel(kernel(element, operation).expect("checked when the call was made"))
            }
            Combiner::Function { function, .. } => Self::Function(&**function),
        }
    }

    /// # Safety
    /// As for a [`Kernel`].
    #[inline(always)]
    unsafe fn apply(self, [to, left, right]: [usize; 3], len: usize) -> Result<()> {
        let [to, left, right] = [to, left, right].map(with_exposed_provenance_mut::<u8>);
        // SAFETY: passed on.
        unsafe {
            match self {
                Self::Kernel(kernel) => kernel(to, left, right, len),
                Self::Function(function) => return call(function, to, left, right, len),
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for a [`Kernel`].
unsafe fn call(
    function: &Function,
    to: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
) -> Result<()> {
    // The function leaves its result in place of the right operand.
    let mut spare = if to.cast_const() == left { Line::zeroed(len) } else { Vec::new() };
    let result = if spare.is_empty() { to } else { spare.as_mut_ptr().cast() };
    // SAFETY: `result` is writable, and lies apart from `left`.
    unsafe {
        if result.cast_const() != right {
            result.copy_from_nonoverlapping(right, len);
        }
        let slices =
            (std::slice::from_raw_parts(left, len), std::slice::from_raw_parts_mut(result, len));
        catch_unwind(AssertUnwindSafe(|| function(slices.0, slices.1)))
            .map_err(|_| Error::invalid("the reducer's function panicked"))?;
        if result != to {
            to.copy_from_nonoverlapping(result, len);
        }
    }
    Ok(())
}

/// Sets `to` to `left` combined with `right`. It is one of them or apart from both, and was lent
/// for writing.
#[inline]
pub(super) fn combine(combiner: &Combiner, to: Span, left: Span, right: Span) -> Result<()> {
    assert!([to, left, right].iter().all(|span| !span.is_device() && span.len() == to.len()));
    // SAFETY: the spans are lent host memory of one length, placed as a kernel asks.
    unsafe { Rule::of(combiner).apply([to, left, right].map(|span| span.address()), to.len()) }
}

/// Where each rank's operand lies, and room for partial results.
pub(super) struct Operands {
    addresses: Vec<usize>,
    partials: Vec<Line>,
}

impl Operands {
    pub fn new(ranks: usize) -> Self {
        Self { addresses: vec![0; ranks], partials: Vec::new() }
    }

    /// As [`Self::combine`], as work that can run later and gives the result in memory of its own.
    ///
    /// # Safety
    /// As for that, until the work has run.
    pub unsafe fn combination(
        &self,
        combiner: &Combiner,
        count: usize,
        order: Order,
        from: Range<usize>,
    ) -> impl FnOnce() -> Result<Vec<Line>> + use<> {
        let mut operands = Self { addresses: self.addresses.clone(), partials: Vec::new() };
        let combiner = combiner.clone();
        move || {
            let mut result = Line::zeroed(from.len());
            let address = result.as_mut_ptr().expose_provenance();
            // SAFETY: passed on, and the result is fresh host memory.
            unsafe {
                let to = host_span(address, from.len());
                operands.combine(&combiner, count, order, from, to).map(|()| result)
            }
        }
    }

    #[inline(always)]
    pub fn set(&mut self, rank: usize, operand: Span) {
        self.addresses[rank] = operand.address();
    }

    /// Sets `to` to the bytes `from` of the first `count` operands, combined in rank order.
    ///
    /// # Safety
    /// Those operands are lent host memory that has these bytes. `to` was lent for writing, is as
    /// long, and is either those bytes of one operand or apart from all.
    #[inline(always)]
    pub unsafe fn combine(
        &mut self,
        combiner: &Combiner,
        count: usize,
        order: Order,
        from: Range<usize>,
        to: Span,
    ) -> Result<()> {
        assert!(!to.is_device() && to.len() == from.len());
        if from.is_empty() {
            return Ok(());
        }
        let (rule, to) = (Rule::of(combiner), to.address());
        // SAFETY: passed on.
        unsafe {
            match self.addresses[..count] {
                [left, right] => {
                    rule.apply([to, left + from.start, right + from.start], from.len())
                }
                _ => self.combine_many(rule, combiner.element(), count, order, from, to),
            }
        }
    }

    /// # Safety
    /// As for [`Self::combine`].
    unsafe fn combine_many(
        &mut self,
        rule: Rule<'_>,
        element: usize,
        count: usize,
        order: Order,
        from: Range<usize>,
        to: usize,
    ) -> Result<()> {
        if count == 1 {
            let [to, only] =
                [to, self.addresses[0] + from.start].map(with_exposed_provenance_mut::<u8>);
            // SAFETY: both have these bytes.
            unsafe { rankwire_core::copy_bytes(only, to, from.len()) };
            return Ok(());
        }
        let tile = if from.len() <= TILE { from.len() } else { (TILE / element).max(1) * element };
        let (pitch, depth) = (tile.next_multiple_of(size_of::<Line>()), count.ilog2() as usize + 2);
        if size_of_val(&self.partials[..]) < pitch * depth {
            self.partials = Line::zeroed(pitch * depth);
        }
        let partials = self.partials.as_mut_ptr().expose_provenance();
        for offset in from.clone().step_by(tile) {
            let (operands, len) = (&self.addresses[..count], tile.min(from.end - offset));
            for line in (offset + len..from.end.min(offset + len + tile)).step_by(size_of::<Line>())
            {
                operands.iter().for_each(|it| prefetch_far(without_provenance::<u8>(it + line)));
            }
            let tile = Tile { rule, order, operands, offset, len, pitch };
            // SAFETY: passed on, and each level of the bracket has a partial result of its own.
            unsafe { tile.combine(0..count, to + (offset - from.start), partials) }?;
        }
        Ok(())
    }
}

/// The `len` bytes at `offset` of each operand.
struct Tile<'a> {
    rule: Rule<'a>,
    order: Order,
    operands: &'a [usize],
    offset: usize,
    len: usize,
    /// The distance between partial results.
    pitch: usize,
}

impl Tile<'_> {
    /// Combines two operands or more into `to`, which is written last.
    ///
    /// # Safety
    /// As for [`Operands::combine`], and there is room for partial results from `free` on.
    unsafe fn combine(&self, ranks: Range<usize>, to: usize, free: usize) -> Result<()> {
        let middle = self.order.middle(self.operands.len(), &ranks);
        let side = |ranks: Range<usize>, partial| match ranks.len() {
            1 => Ok(self.operands[ranks.start] + self.offset),
            // SAFETY: the right side's result lies before the room that the left side gets.
            _ => unsafe { self.combine(ranks, partial, partial) }.map(|()| partial),
        };
        let right = side(middle..ranks.end, free)?;
        let left = side(ranks.start..middle, free + self.pitch)?;
        // SAFETY: `to` is an operand, or the right side's result, or apart from both sides.
        unsafe { self.rule.apply([to, left, right], self.len) }
    }
}
