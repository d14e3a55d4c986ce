//! What a reduction computes: a built-in operation, or a function of the user's.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_mem::{Element, Operation};
use rankwire_core::collective::{Reduction, Share};

/// A built-in operation on [`Number`]s. It converts to a [`Reducer`].
///
/// Integers wrap on overflow. 16-bit floats are combined as `f32` and rounded at each step. Bitwise
/// and logical operations take only integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// `a + b`
    Sum,
    /// `a * b`
    Product,
    /// `if b < a { b } else { a }`
    Min,
    /// `if b > a { b } else { a }`
    Max,
    /// `a & b`
    BitAnd,
    /// `a | b`
    BitOr,
    /// `a ^ b`
    BitXor,
    /// 1 if neither is 0, else 0.
    LogicalAnd,
    /// 1 if either is not 0, else 0.
    LogicalOr,
    /// 1 if exactly one is not 0, else 0.
    LogicalXor,
}

/// An element type that [`Op`] works on: integers of up to 64 bits, `f32`, `f64`, and the `f16` and
/// `bf16` of the `half` crate.
pub trait Number: Pod + sealed::Sealed {}

mod sealed {
    pub struct Kind(pub(super) gpu_mem::Element);

    pub(crate) trait Sealed {
        const KIND: Kind;
    }
}

macro_rules! numbers {
    ($($type:ty => $element:expr),*) => {$(
        impl Number for $type {}

        impl sealed::Sealed for $type {
            const KIND: sealed::Kind = sealed::Kind({
                use Element::*;
                $element
            });
        }
    )*};
}

numbers!(
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => if isize::BITS == 64 { I64 } else { I32 },
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => if usize::BITS == 64 { U64 } else { U32 },
    half::f16 => F16, half::bf16 => Bf16, f32 => F32, f64 => F64
);

/// Replaces each element of its second argument by that of the first combined with it.
pub(super) type Function = dyn Fn(&[u8], &mut [u8]) + Send + Sync;

/// A [`Reducer`] without its type.
#[derive(Clone)]
pub(crate) enum Combiner {
    BuiltIn(Element, Operation),
    Function { function: Arc<Function>, element: usize, commutes: bool },
}

impl Combiner {
    /// The bytes of one element.
    #[inline]
    pub(super) fn element(&self) -> usize {
        match self {
            Self::BuiltIn(element, _) => element.size(),
            Self::Function { element, .. } => *element,
        }
    }

    /// The reduction of `len` bytes with this.
    #[inline(always)]
    pub(super) fn reduction(&self, share: Share, len: usize) -> Reduction {
        let commutes = !matches!(self, Self::Function { commutes: false, .. });
        Reduction { share, len, element: self.element(), commutes, operation: self.number() }
    }

    /// Differs between combiners as far as another rank could tell them apart.
    #[inline]
    fn number(&self) -> u32 {
        match *self {
            Self::BuiltIn(element, operation) => element as u32 * 16 + operation as u32,
            Self::Function { element, commutes, .. } => {
                256 + (element % 1024) as u32 * 2 + u32::from(commutes)
            }
        }
    }
}

/// How a reduction combines two elements of type `T`: an [`Op`], or a function.
///
/// A function must be associative. It runs on the host, on whichever thread makes progress, and
/// must not call this library or block. If it panics, the reduction fails.
///
/// ```
/// use rankwire::collective::Reducer;
///
/// // The least value, and the rank that has it.
/// let least = Reducer::new(|a: [u32; 2], b| a.min(b)).commutative();
/// let found = rankwire::local(3, |world| {
///     let (own, mut best) = ([[[7, 4, 9][world.rank()], world.rank() as u32]], [[0; 2]]);
///     world.allreduce(&own, &mut best, &least).map(|()| best[0])
/// })?;
/// assert!(found.into_iter().all(|best| best.unwrap() == [4, 1]));
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Reducer<T> {
    pub(crate) combiner: Combiner,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> Reducer<T> {
    /// Combines with a function, whose first argument always stands for the lower ranks.
    pub fn new(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        const { assert!(size_of::<T>() > 0, "elements must have a size") };
        let on_slices = move |left: &[u8], right: &mut [u8]| {
            let rights = right.chunks_exact_mut(size_of::<T>());
            for (left, right) in left.chunks_exact(size_of::<T>()).zip(rights) {
                let read = bytemuck::pod_read_unaligned::<T>;
                let result = function(read(left), read(right));
                right.copy_from_slice(bytemuck::bytes_of(&result));
            }
        };
        Self::of(Reducer::from_slices(size_of::<T>(), on_slices).combiner)
    }

    /// Lets operands be taken out of rank order, which saves messages between nodes.
    pub fn commutative(mut self) -> Self {
        if let Combiner::Function { commutes, .. } = &mut self.combiner {
            *commutes = true;
        }
        self
    }

    /// The same, for buffers of bytes whose element type is known only at run time.
    #[inline]
    pub fn on_bytes(self) -> Reducer<u8> {
        Reducer::of(self.combiner)
    }

    #[inline]
    fn of(combiner: Combiner) -> Self {
        Self { combiner, element: PhantomData }
    }
}

impl Reducer<u8> {
    /// Combines elements of `size` bytes with a function that takes many at once.
    ///
    /// It is given two slices of one length, the first for the lower ranks, and leaves its results
    /// in the second. They are aligned as the caller's buffers are, up to 64 bytes.
    pub fn from_slices(
        size: usize,
        function: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Combiner::Function {
            function: Arc::new(function),
            element: size,
            commutes: false,
        })
    }
}

impl<T: Number> From<Op> for Reducer<T> {
    #[inline]
    fn from(op: Op) -> Self {
        let operation = match op {
            Op::Sum => Operation::Sum,
            Op::Product => Operation::Product,
            Op::Min => Operation::Min,
            Op::Max => Operation::Max,
            Op::BitAnd => Operation::BitAnd,
            Op::BitOr => Operation::BitOr,
            Op::BitXor => Operation::BitXor,
            Op::LogicalAnd => Operation::LogicalAnd,
            Op::LogicalOr => Operation::LogicalOr,
            Op::LogicalXor => Operation::LogicalXor,
        };
        Self::of(Combiner::BuiltIn(T::KIND.0, operation))
    }
}

impl<T: Pod> From<&Reducer<T>> for Reducer<T> {
    #[inline]
    fn from(reducer: &Self) -> Self {
        reducer.clone()
    }
}

impl<T> fmt::Debug for Reducer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.combiner {
            Combiner::BuiltIn(element, operation) => write!(f, "{operation:?} of {element:?}"),
            Combiner::Function { element, .. } => {
                write!(f, "a function of {element}-byte elements")
            }
        }
    }
}
