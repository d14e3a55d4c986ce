//! The arguments that made a datatype, as `MPI_Type_get_contents` gives them back.
//!
//! An indexed or struct type may have millions of blocks, so they are kept nowhere else.

use super::construct::times;
use super::{Datatype, Part, Type};
use crate::abi::*;
use crate::args;
use crate::error::Result;

#[derive(Default)]
pub struct Contents {
    pub combiner: i32,
    pub integers: Vec<i32>,
    pub addresses: Vec<i64>,
    pub counts: Vec<i64>,
    pub types: Vec<Type>,
}

impl Contents {
    /// The large-count form of a constructor keeps all its counts and addresses as large counts.
    pub fn new(
        combiner: i32,
        counts: impl IntoIterator<Item = i64>,
        addresses: impl IntoIterator<Item = i64>,
        types: Vec<Type>,
        is_large: bool,
    ) -> Self {
        let (counts, addresses) = (counts.into_iter(), addresses.into_iter());
        let new = Self { combiner, types, ..Self::default() };
        if is_large {
            Self { counts: counts.chain(addresses).collect(), ..new }
        } else {
            let integers = counts.map(|it| it as i32).collect();
            Self { integers, addresses: addresses.collect(), ..new }
        }
    }

    /// One of the numbers that a list was made from, whichever form made it.
    #[inline]
    fn number(&self, index: usize) -> i64 {
        match (self.counts.get(index), self.integers.get(index)) {
            (Some(&count), _) => count,
            (_, Some(&integer)) => integer.into(),
            _ => self.addresses[index - self.integers.len()],
        }
    }

    /// A block's displacement, the bytes in a unit of that, its length and its type.
    #[inline]
    fn block_as_given(&self, index: usize) -> Option<(i64, i64, i64, &Datatype)> {
        let (has_one_len, is_in_bytes) = match self.combiner {
            COMBINER_INDEXED => (false, false),
            COMBINER_INDEXED_BLOCK => (true, false),
            COMBINER_HINDEXED | COMBINER_STRUCT => (false, true),
            COMBINER_HINDEXED_BLOCK => (true, true),
            _ => return None,
        };
        let count = Some(self.number(0) as usize).filter(|&count| index < count)?;
        let item = self.types.get(index).or(self.types.first())?;
        let (len, displacements) = if has_one_len { (1, 2) } else { (1 + index, 1 + count) };
        let unit = if is_in_bytes { 1 } else { item.extent };
        Some((self.number(displacements + index), unit, self.number(len), item))
    }

    pub(super) fn check_blocks(&self) -> Result {
        let mut blocks = (0..).map_while(|index| self.block_as_given(index));
        blocks.try_for_each(|(at, unit, len, _)| args::count(len).and(times(at, unit)).map(drop))
    }

    /// `None` past the last block, and for a type that is no list.
    #[inline]
    pub(super) fn block(&self, index: usize) -> Option<Part<&Datatype>> {
        let (at, unit, len, item) = self.block_as_given(index)?;
        Some(Part { offset: at * unit, count: 1, stride: 0, len, item })
    }
}
