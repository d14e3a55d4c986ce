//! Several layouts of one buffer, in flight at once.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use rankwire_core::Fault;

use super::Layout;
use crate::buffer::{Lend, LendMut, Loan, Picked};
use crate::progress::Gate;
use crate::{Buffer, BufferMut, Error, Result};

/// One loan of a whole buffer, from which many messages take their parts.
#[derive(Clone)]
pub(crate) struct SharedLoan {
    buffer: Picked,
    gate: Option<SharedGate>,
}

#[derive(Clone)]
struct SharedGate(Arc<Mutex<Box<dyn Gate>>>);

impl Gate for SharedGate {
    fn is_open(&mut self) -> Result<bool, Fault> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_open()
    }
}

impl SharedLoan {
    pub fn new(whole: Loan) -> Self {
        Self {
            buffer: whole.buffer,
            gate: whole.gate.map(|gate| SharedGate(Arc::new(Mutex::new(gate)))),
        }
    }

    /// The caller sees to it that a part that is written overlaps no other in flight.
    pub fn part(&self, layout: &Layout) -> Result<Loan> {
        self.lend(self.buffer.clone()).without_gaps()?.part(layout)
    }

    /// As [`Self::part`], for a range of its packed bytes. Panics if it has fewer.
    pub fn range(&self, range: Range<usize>) -> Loan {
        if range.is_empty() {
            return Loan::nothing();
        }
        self.lend(self.buffer.part(range.start, range.len()))
    }

    fn lend(&self, buffer: Picked) -> Loan {
        let mut gate = self.gate.clone();
        // A closed gate costs the message a further frame. An error comes again when it is polled.
        gate.take_if(|gate| gate.is_open() == Ok(true));
        let gate = gate.map(|gate| Box::new(gate) as Box<dyn Gate>);
        Loan { buffer, gate }
    }
}

/// Refuses a layout to be written that shares a byte with itself or with one of the `others`.
pub(crate) fn check_apart<'a>(
    written: &Layout,
    mut others: impl Iterator<Item = &'a Layout>,
) -> Result<()> {
    written.check_writable()?;
    match others.find(|other| written.0.bytes.overlaps(&other.0.bytes)) {
        Some(other) => Err(Error::invalid(format!(
            "{written:?} is received into, and shares bytes with {other:?}; leave the shared \
             bytes, such as a halo's corners, to one of them, or exchange them in two steps"
        ))),
        None => Ok(()),
    }
}

/// A layout of a borrowed buffer, to send. It comes from [`split`].
pub struct Part<'a, T> {
    whole: SharedLoan,
    layout: Layout,
    borrow: PhantomData<&'a mut [T]>,
}

/// A layout of a borrowed buffer that no other part touches, to receive into.
pub struct PartMut<'a, T>(Part<'a, T>);

/// Splits a buffer into parts to send and parts to receive into, as a halo exchange needs.
///
/// The parts to send may overlap each other, but a part to receive into may overlap none. The
/// parts wait for the GPU work that is queued on the buffer now.
///
/// ```
/// use rankwire::layout::{Layout, split};
/// # let world = rankwire::init()?;
/// let mut grid = [0, 1, 2, 0, 0, 3, 4, 0]; // 2 rows of 4, with a ghost column at each side
/// let column = |at| Layout::of::<i32>().subarray(&[2, 4], &[0..2, at..at + 1]);
/// let (edges, mut ghosts) = split(&mut grid, &[column(1)?, column(2)?], &[column(3)?, column(0)?])?;
/// world.scope(|scope| {
///     for ((edge, ghost), tag) in edges.iter().zip(&mut ghosts).zip(0..) {
///         scope.isend(edge, 0, tag);
///         scope.irecv(ghost, 0, tag);
///     }
/// })?;
/// # drop((edges, ghosts));
/// assert_eq!(grid, [2, 1, 2, 1, 4, 3, 4, 3]);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[expect(clippy::type_complexity, reason = "a name would hide the two lists")]
pub fn split<'a, T: Pod>(
    buffer: &'a mut (impl BufferMut<Element = T> + ?Sized),
    to_send: &[Layout],
    to_receive: &[Layout],
) -> Result<(Vec<Part<'a, T>>, Vec<PartMut<'a, T>>)> {
    for (index, layout) in to_receive.iter().enumerate() {
        check_apart(layout, to_receive[..index].iter().chain(to_send))?;
    }
    let whole = SharedLoan::new(buffer.lend_mut()?);
    let part = |layout: &Layout| {
        whole.part(layout)?;
        Ok(Part { whole: whole.clone(), layout: layout.clone(), borrow: PhantomData })
    };
    let sent = to_send.iter().map(part).collect::<Result<_>>()?;
    Ok((sent, to_receive.iter().map(|it| part(it).map(PartMut)).collect::<Result<_>>()?))
}

impl<T: Pod> Buffer for Part<'_, T> {
    type Element = T;
}

impl<T: Pod> Lend for Part<'_, T> {
    fn lend(&self) -> Result<Loan> {
        self.lend_spread()?.without_gaps()
    }

    fn lend_spread(&self) -> Result<Loan> {
        self.whole.part(&self.layout)
    }
}

impl<T: Pod> Buffer for PartMut<'_, T> {
    type Element = T;
}

impl<T: Pod> BufferMut for PartMut<'_, T> {}

impl<T: Pod> Lend for PartMut<'_, T> {
    fn lend(&self) -> Result<Loan> {
        self.0.lend()
    }

    fn lend_spread(&self) -> Result<Loan> {
        self.0.lend_spread()
    }
}

impl<T: Pod> LendMut for PartMut<'_, T> {
    fn lend_mut(&mut self) -> Result<Loan> {
        self.0.lend()
    }

    fn lend_spread_mut(&mut self) -> Result<Loan> {
        self.0.lend_spread()
    }
}

impl<T> fmt::Debug for Part<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Part").field(&self.layout).finish()
    }
}

impl<T> fmt::Debug for PartMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PartMut").field(&self.0.layout).finish()
    }
}
