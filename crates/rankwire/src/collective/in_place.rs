//! Combines an operand into memory where that lies, for the accumulates of windows.

use gpu_mem::{Element, Operation};
use rankwire_core::collective::SMALL_REDUCTION;

use super::combine::combine;
use super::reducer::Combiner;
use super::scratch::Scratch;
use super::workshop::Batch;
use super::{HostKernel, Reducer, Workshop};
use crate::Result;
use crate::buffer::Span;

/// How an accumulate combines elements.
#[derive(Clone)]
pub(crate) struct Operator(Combiner);

impl Operator {
    /// The numbers of the built-in ones lie below this.
    pub const BUILT_IN: u32 = 256;

    #[inline(always)]
    pub fn new<T>(reducer: Reducer<T>) -> Self {
        Self(reducer.combiner)
    }

    /// The bytes of an element.
    #[inline(always)]
    pub fn element(&self) -> usize {
        self.0.element()
    }

    /// Its number, if it is built in and defined for its elements.
    #[inline(always)]
    pub fn number(&self) -> Option<u32> {
        let Combiner::BuiltIn(element, operation) = self.0 else { return None };
        element.supports(operation).then_some(element as u32 * 16 + operation as u32)
    }

    /// Undoes [`Self::number`].
    #[inline(always)]
    pub fn numbered(number: u32) -> Option<Self> {
        use {Element::*, Operation::*};
        const ELEMENTS: [Element; 12] = [I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64];
        const OPERATIONS: [Operation; 10] =
            [Sum, Product, Min, Max, BitAnd, BitOr, BitXor, LogicalAnd, LogicalOr, LogicalXor];
        let (element, operation) =
            (*ELEMENTS.get(number as usize / 16)?, *OPERATIONS.get(number as usize % 16)?);
        element.supports(operation).then_some(Self(Combiner::BuiltIn(element, operation)))
    }

    /// Its loop over host memory, if it is built in.
    #[inline]
    pub fn on_host(&self) -> Option<HostKernel> {
        let Combiner::BuiltIn(element, operation) = self.0 else { return None };
        super::arithmetic::kernel(element, operation)
    }

    /// Combines host memory that was lent for writing with an operand of its length, apart from it.
    #[inline(always)]
    pub fn apply(&self, memory: Span, operand: Span) -> Result<()> {
        combine(&self.0, memory, operand, memory)
    }
}

/// An accumulate on a GPU, and the room for its operand there.
pub(crate) struct Kernel {
    room: Scratch,
    batch: Option<Batch>,
}

impl Kernel {
    /// `None` if the CPU had better do it, or must.
    pub fn prepare(workshop: &mut Workshop, operator: &Operator, memory: Span) -> Option<Self> {
        (memory.len() > SMALL_REDUCTION).then_some(())?;
        let gpu = workshop.gpu_for(&operator.0, [memory; 2])?;
        Some(Self { room: workshop.store.device(&gpu, memory.len())?, batch: None })
    }

    pub fn room(&self, len: usize) -> Span {
        self.room.span.part(0, len)
    }

    /// Starts it at the first call, and says whether it has succeeded once it has ended.
    pub fn run(
        &mut self,
        workshop: &mut Workshop,
        operator: &Operator,
        memory: Span,
    ) -> Option<bool> {
        if self.batch.is_none() {
            let operand = self.room(memory.len());
            workshop.reduce(&mut self.batch, &operator.0, [memory, operand, memory]);
        }
        let verdict = workshop.poll(self.batch?)?;
        Some(
            verdict
                .inspect_err(|fault| tracing::warn!("an accumulate has failed: {fault}"))
                .is_ok(),
        )
    }

    pub fn release(self, workshop: &mut Workshop) {
        workshop.store.give_back(self.room);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_names_one_operator() {
        let known: Vec<_> =
            (0..Operator::BUILT_IN).filter_map(|it| Some((it, Operator::numbered(it)?))).collect();
        assert_eq!(known.len(), 8 * 10 + 4 * 4);
        assert!(known.iter().all(|(number, operator)| operator.number() == Some(*number)));
    }
}
