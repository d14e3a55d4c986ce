//! The built-in operations on host memory, written so that the compiler vectorises them.

use bytemuck::Pod;
use gpu_mem::{Element, Operation};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Elements are combined this many at a time. A batch is read before it is written, so the result
/// may replace an operand.
const BATCH: usize = 32;

/// How many bytes ahead operands are asked for. A CPU's own guesses stop at each page, and an operand
/// often lies in another core's cache.
const FETCH_AHEAD: usize = 1024;

/// Sets the `len` bytes at `to` to those at `left` combined with those at `right`.
///
/// # Safety
/// All three ranges are host memory, of any alignment. `to` is writable, and is either the same
/// range as an operand or apart from it.
pub type Kernel = unsafe fn(to: *mut u8, left: *const u8, right: *const u8, len: usize);

/// A way to combine elements of type `T`.
trait Rule<T: Pod> {
    fn one(left: T, right: T) -> T;

    #[inline(always)]
    fn batch(left: [T; BATCH], mut right: [T; BATCH]) -> [T; BATCH] {
        for index in 0..BATCH {
            right[index] = Self::one(left[index], right[index]);
        }
        right
    }
}

/// # Safety
/// As for [`Kernel`].
#[inline(always)]
unsafe fn apply<T: Pod, R: Rule<T>>(to: *mut u8, left: *const u8, right: *const u8, len: usize) {
    let (to, left, right) = (to.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    let count = len / size_of::<T>();
    let batched = count - count % BATCH;
    // SAFETY: every access is below `count` elements and unaligned, and any bytes are a `T`.
    unsafe {
        for at in (0..batched).step_by(BATCH) {
            let ahead = at + FETCH_AHEAD / size_of::<T>();
            if ahead < batched {
                for start in [left, right, to.cast_const()] {
                    prefetch(start.add(ahead).cast::<[T; BATCH]>());
                }
            }
            let read = |operand: *const T| operand.add(at).cast::<[T; BATCH]>().read_unaligned();
            to.add(at).cast::<[T; BATCH]>().write_unaligned(R::batch(read(left), read(right)));
        }
        for at in batched..count {
            let read = |operand: *const T| operand.add(at).read_unaligned();
            to.add(at).write_unaligned(R::one(read(left), read(right)));
        }
    }
}

#[inline(always)]
fn prefetch<T>(value: *const T) {
    #[cfg(target_arch = "x86_64")]
    for line in (0..size_of::<T>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults and changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(value.cast::<i8>().wrapping_add(line)) };
    }
    let _ = value;
}

/// The fastest form of a rule on this CPU. All forms give the same bits.
fn fastest<T: Pod, R: Rule<T>>() -> Kernel {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide<T: Pod, R: Rule<T>>(to: *mut u8, a: *const u8, b: *const u8, len: usize) {
            // SAFETY: the caller's promise is the one that `apply` asks for.
            unsafe { apply::<T, R>(to, a, b, len) }
        }
        return wide::<T, R>;
    }
    apply::<T, R>
}

/// The kernel for an expression in two elements of a type.
macro_rules! rule {
    ($type:ty, |$left:ident, $right:ident| $result:expr) => {{
        struct This;
        impl Rule<$type> for This {
            #[inline(always)]
            fn one($left: $type, $right: $type) -> $type {
                $result
            }
        }
        fastest::<$type, This>()
    }};
}

/// Only `Min` and `Max` look at the sign, so the other kernels serve both types.
macro_rules! integer {
    ($type:ty, $signed:ty, $is_signed:expr, $operation:expr) => {
        match $operation {
            Operation::Sum => rule!($type, |a, b| a.wrapping_add(b)),
            Operation::Product => rule!($type, |a, b| a.wrapping_mul(b)),
            Operation::Min if $is_signed => rule!($signed, |a, b| a.min(b)),
            Operation::Max if $is_signed => rule!($signed, |a, b| a.max(b)),
            Operation::Min => rule!($type, |a, b| a.min(b)),
            Operation::Max => rule!($type, |a, b| a.max(b)),
            Operation::BitAnd => rule!($type, |a, b| a & b),
            Operation::BitOr => rule!($type, |a, b| a | b),
            Operation::BitXor => rule!($type, |a, b| a ^ b),
            Operation::LogicalAnd => rule!($type, |a, b| ((a != 0) & (b != 0)).into()),
            Operation::LogicalOr => rule!($type, |a, b| ((a != 0) | (b != 0)).into()),
            Operation::LogicalXor => rule!($type, |a, b| ((a != 0) ^ (b != 0)).into()),
        }
    };
}

struct Sum;
struct Product;
struct Min;
struct Max;

/// Which NaN a sum gives depends on the order of its operands, which a compiler may swap. Always
/// giving the same one keeps ranks bit-equal.
macro_rules! float_rules {
    ($($type:ty),*) => {$(
        float_rules!($type: Sum, |a, b| Some(a + b).filter(|sum| !sum.is_nan()).unwrap_or(<$type>::NAN));
        float_rules!($type: Product, |a, b| Some(a * b).filter(|it| !it.is_nan()).unwrap_or(<$type>::NAN));
        float_rules!($type: Min, |a, b| if b < a { b } else { a });
        float_rules!($type: Max, |a, b| if b > a { b } else { a });
    )*};
    ($type:ty: $rule:ty, |$left:ident, $right:ident| $result:expr) => {
        impl Rule<$type> for $rule {
            #[inline(always)]
            fn one($left: $type, $right: $type) -> $type {
                $result
            }
        }
    };
}
float_rules!(f32, f64);

/// Computes as `f32` and rounds once, as the GPU does.
macro_rules! half_rules {
    ($($type:ty),*) => {$(
        impl<R: Rule<f32>> Rule<$type> for R {
            #[inline(always)]
            fn one(left: $type, right: $type) -> $type {
                <$type>::from_f32(R::one(left.to_f32(), right.to_f32()))
            }

            #[inline(always)]
            fn batch(left: [$type; BATCH], mut right: [$type; BATCH]) -> [$type; BATCH] {
                let (mut wide_left, mut wide_right) = ([0.0; BATCH], [0.0; BATCH]);
                left.convert_to_f32_slice(&mut wide_left);
                right.convert_to_f32_slice(&mut wide_right);
                right.convert_from_f32_slice(&R::batch(wide_left, wide_right));
                right
            }
        }
    )*};
}
half_rules!(f16, bf16);

fn float<T: Pod>(operation: Operation) -> Option<Kernel>
where
    Sum: Rule<T>,
    Product: Rule<T>,
    Min: Rule<T>,
    Max: Rule<T>,
{
    match operation {
        Operation::Sum => Some(fastest::<T, Sum>()),
        Operation::Product => Some(fastest::<T, Product>()),
        Operation::Min => Some(fastest::<T, Min>()),
        Operation::Max => Some(fastest::<T, Max>()),
        _ => None,
    }
}

/// The kernel of an operation, if it is defined for the element.
#[inline]
pub(super) fn kernel(element: Element, operation: Operation) -> Option<Kernel> {
    use Element::*;
    match element {
        I8 | U8 => Some(integer!(u8, i8, element == I8, operation)),
        I16 | U16 => Some(integer!(u16, i16, element == I16, operation)),
        I32 | U32 => Some(integer!(u32, i32, element == I32, operation)),
        I64 | U64 => Some(integer!(u64, i64, element == I64, operation)),
        F16 => float::<f16>(operation),
        Bf16 => float::<bf16>(operation),
        F32 => float::<f32>(operation),
        F64 => float::<f64>(operation),
    }
}
