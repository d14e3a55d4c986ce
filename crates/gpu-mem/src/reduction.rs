//! What a reduction computes. `kernels/reduce.cu` mirrors the numbers of both enums.

/// The type of a reduction's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Element {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    /// Every type.
    pub const ALL: [Self; 12] = {
        use Element::*;
        [I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64]
    };

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether the operation is defined: bitwise and logical ones take only integers.
    pub fn supports(self, operation: Operation) -> bool {
        use Operation::{Max, Min, Product, Sum};
        !matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
            || matches!(operation, Sum | Product | Min | Max)
    }
}

/// How two elements are combined.
///
/// Integers wrap. Floats follow IEEE 754, which leaves open which NaN a sum or product gives;
/// 16-bit ones are computed as `f32` and rounded once. Logical operations give 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Operation {
    Sum,
    Product,
    /// `if right < left { right } else { left }`
    Min,
    /// `if right > left { right } else { left }`
    Max,
    BitAnd,
    BitOr,
    BitXor,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
}

impl Operation {
    /// Every operation.
    pub const ALL: [Self; 10] = {
        use Operation::*;
        [Sum, Product, Min, Max, BitAnd, BitOr, BitXor, LogicalAnd, LogicalOr, LogicalXor]
    };
}
