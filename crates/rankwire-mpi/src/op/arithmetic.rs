//! The predefined operations as functions on the host.
//!
//! They serve `MPI_Reduce_local`, and the types that rankwire has no reduction for.

use std::num::Wrapping;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

use bytemuck::{Pod, bytes_of, pod_read_unaligned as read};
use half::f16;
use rankwire::collective::Op;

use super::Function;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use super::long_double::LongDouble;
use crate::abi::*;
use crate::args::Handle;
use crate::datatype::predefined::Class;

fn each<T: Pod>(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Function {
    Box::new(move |left, right| {
        for (left, right) in
            left.chunks_exact(size_of::<T>()).zip(right.chunks_exact_mut(size_of::<T>()))
        {
            let result = combine(read(left), read(right));
            right.copy_from_slice(bytes_of(&result));
        }
    })
}

fn real<T: Pod + PartialOrd + Add<Output = T> + Mul<Output = T>>(op: Op) -> Option<Function> {
    Some(match op {
        Op::Sum => each(T::add),
        Op::Product => each(T::mul),
        Op::Min => each(|a: T, b| if b < a { b } else { a }),
        Op::Max => each(|a: T, b| if b > a { b } else { a }),
        _ => return None,
    })
}

fn integer<T>(op: Op) -> Option<Function>
where
    T: Pod + Ord + From<bool> + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>,
    Wrapping<T>: Add<Output = Wrapping<T>> + Mul<Output = Wrapping<T>>,
{
    let logical = |combine: fn(bool, bool) -> bool| {
        each(move |a: T, b| combine(a != T::zeroed(), b != T::zeroed()).into())
    };
    Some(match op {
        Op::BitAnd => each(T::bitand),
        Op::BitOr => each(T::bitor),
        Op::BitXor => each(T::bitxor),
        Op::LogicalAnd => logical(bool::bitand),
        Op::LogicalOr => logical(bool::bitor),
        Op::LogicalXor => logical(bool::bitxor),
        _ => return real::<Wrapping<T>>(op),
    })
}

fn complex<T: Pod + Add<Output = T> + Sub<Output = T> + Mul<Output = T>>(
    op: Op,
) -> Option<Function> {
    match op {
        Op::Sum => Some(each(T::add)),
        Op::Product => Some(each(|[a, b]: [T; 2], [c, d]| [a * c - b * d, a * d + b * c])),
        _ => None,
    }
}

pub(super) fn combine(op: Op, element: (Class, i64)) -> Option<Function> {
    match element {
        (Class::Signed, 1) => integer::<i8>(op),
        (Class::Signed, 2) => integer::<i16>(op),
        (Class::Signed, 4) => integer::<i32>(op),
        (Class::Signed, 8) => integer::<i64>(op),
        (Class::Signed | Class::Logical, 16) => integer::<i128>(op),
        (Class::Unsigned | Class::Logical | Class::Bytes, 1) => integer::<u8>(op),
        (Class::Unsigned | Class::Logical, 2) => integer::<u16>(op),
        (Class::Unsigned | Class::Logical, 4) => integer::<u32>(op),
        (Class::Unsigned | Class::Logical, 8) => integer::<u64>(op),
        (Class::Real, 2) => real::<f16>(op),
        (Class::Real, 4) => real::<f32>(op),
        (Class::Real, 8) => real::<f64>(op),
        (Class::Complex, 4) => complex::<f16>(op),
        (Class::Complex, 8) => complex::<f32>(op),
        (Class::Complex, 16) => complex::<f64>(op),
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        (Class::LongDouble, _) => real::<LongDouble>(op),
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        (Class::LongDoubleComplex, _) => complex::<LongDouble>(op),
        _ => None,
    }
}

/// On packed pairs of a value and an index. Of equal values, the lower index wins.
fn locator<V: Pod + PartialOrd, I: Pod + PartialOrd>(wants_least: bool) -> Function {
    let size = size_of::<V>() + size_of::<I>();
    let unpack =
        |pair: &[u8]| (read::<V>(&pair[..size_of::<V>()]), read::<I>(&pair[size_of::<V>()..]));
    Box::new(move |left, right| {
        for (left, right) in left.chunks_exact(size).zip(right.chunks_exact_mut(size)) {
            let ((a, i), (b, j)) = (unpack(left), unpack(right));
            if (if wants_least { a < b } else { a > b }) || (a == b && i < j) {
                right.copy_from_slice(left);
            }
        }
    })
}

pub(super) fn locate(wants_least: bool, pair: Handle) -> Option<Function> {
    Some(match pair {
        FLOAT_INT => locator::<f32, i32>,
        DOUBLE_INT => locator::<f64, i32>,
        LONG_INT => locator::<i64, i32>,
        SHORT_INT => locator::<i16, i32>,
        TWO_INT | TWO_INTEGER => locator::<i32, i32>,
        TWO_REAL => locator::<f32, f32>,
        TWO_DOUBLE_PRECISION => locator::<f64, f64>,
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        LONG_DOUBLE_INT => locator::<LongDouble, i32>,
        _ => return None,
    }(wants_least))
}
