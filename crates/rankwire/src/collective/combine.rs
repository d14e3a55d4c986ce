//! Combines two ranges of host memory into a third.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::with_exposed_provenance_mut;

use super::arithmetic::kernel;
use super::reducer::Combiner;
use super::scratch::Line;
use crate::buffer::Span;
use crate::{Error, Result};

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
