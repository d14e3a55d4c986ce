//! C's `long double` on aarch64, which is IEEE's binary128 and for which Rust has no stable type.

use std::arch::asm;
use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct LongDouble([u8; 16]);

// SAFETY: it is an array of bytes.
unsafe impl bytemuck::Zeroable for LongDouble {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for LongDouble {}

// The compiler's own routines. They take vector registers, which a Rust signature cannot say.
unsafe extern "C" {
    fn __addtf3();
    fn __subtf3();
    fn __multf3();
    fn __unordtf2();
    fn __letf2();
}

/// Calls a routine on two numbers, and gives what it leaves as a number and as an `int`.
macro_rules! call {
    ($routine:ident, $a:expr, $b:expr) => {{
        let (mut number, int): (LongDouble, i32);
        number = $a;
        // SAFETY: this follows the C calling convention, under which x20 outlasts the call.
        unsafe {
            asm!(
                "ldr q0, [x20]", "ldr q1, [x0]", "bl {routine}", "str q0, [x20]",
                routine = sym $routine, in("x20") &raw mut number, in("x0") &raw const $b,
                lateout("w0") int, clobber_abi("C"),
            );
        }
        (number, int)
    }};
}

macro_rules! operator {
    ($trait:ident, $method:ident, $routine:ident) => {
        impl $trait for LongDouble {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                call!($routine, self, other).0
            }
        }
    };
}

operator!(Add, add, __addtf3);
operator!(Sub, sub, __subtf3);
operator!(Mul, mul, __multf3);

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (call!(__unordtf2, *self, *other).1 == 0).then(|| call!(__letf2, *self, *other).1.cmp(&0))
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}
