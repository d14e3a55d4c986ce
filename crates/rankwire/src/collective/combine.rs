//! Combines two ranges of host memory into a third.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::with_exposed_provenance_mut;

use gpu_attr::Attributes;

use super::arithmetic::kernel;
use super::reducer::Combiner;
use super::scratch::Line;
use crate::buffer::Span;
use crate::{Error, Result};

/// A peer's operand that is still to be combined with this rank's.
#[derive(Clone, Copy)]
pub(super) struct Absorption {
    /// Lent for writing. It is `own` or apart from it.
    pub to: Span,
    pub own: Span,
    /// Where the operand is stored, if it has to be.
    pub via: Span,
    /// Whether it stands for the lower ranks.
    pub is_left: bool,
}

impl Absorption {
    /// Combines the operand that has been stored.
    pub fn finish(self, combiner: &Combiner) -> Result<()> {
        let Self { to, own, via, is_left } = self;
        if is_left { combine(combiner, to, via, own) } else { combine(combiner, to, own, via) }
    }

    /// Combines the operand where it arrives. Not for a user's function, which may panic and is
    /// promised aligned operands.
    pub fn on_arrival(self, combiner: &Combiner) -> Option<Box<impl FnOnce(&[u8]) + Send + use<>>> {
        let &Combiner::BuiltIn(element, operation) = combiner else { return None };
        Some(Box::new(move |operand: &[u8]| {
            let address = operand.as_ptr().expose_provenance();
            // SAFETY: the slice outlives the span, which is only read.
            let via = unsafe { Span::new(address, operand.len(), false, Attributes::HOST) };
            let outcome = Self { via, ..self }.finish(&Combiner::BuiltIn(element, operation));
            debug_assert!(outcome.is_ok(), "built-in operations do not fail");
        }))
    }
}

/// Sets `to` to `left` combined with `right`. It is one of them or apart from both, and was lent
/// for writing.
#[inline]
pub(super) fn combine(combiner: &Combiner, to: Span, left: Span, right: Span) -> Result<()> {
    assert!([to, left, right].iter().all(|span| !span.is_device() && span.len() == to.len()));
    let start = |span: Span| with_exposed_provenance_mut::<u8>(span.address());
    let function = match combiner {
        &Combiner::BuiltIn(element, operation) => {
            let kernel = kernel(element, operation).expect("checked when the call was made");
            // SAFETY: the spans are lent host memory of one length, placed as the kernel asks.
            unsafe { kernel(start(to), start(left), start(right), to.len()) };
            return Ok(());
        }
        Combiner::Function { function, .. } => function,
    };
    let apply = || {
        if to.address() == left.address() {
            let mut lines = Line::zeroed(to.len());
            let result = &mut bytemuck::cast_slice_mut(&mut lines)[..to.len()];
            result.copy_from_slice(right.bytes());
            function(left.bytes(), result);
            return to.write(result);
        }
        if to.address() != right.address() {
            to.write(right.bytes());
        }
        // SAFETY: `to` is host memory that was lent for writing, and `left` lies apart from it.
        function(left.bytes(), unsafe { std::slice::from_raw_parts_mut(start(to), to.len()) });
    };
    catch_unwind(AssertUnwindSafe(apply))
        .map_err(|_| Error::invalid("the reducer's function panicked"))
}
