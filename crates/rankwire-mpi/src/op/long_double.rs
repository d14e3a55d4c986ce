//! C's `long double` on x86-64, for which Rust has no type.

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

/// Runs instructions with `$a` on top of the x87 stack and `$b` under it. They must pop both.
macro_rules! x87 {
    ($a:expr, $b:expr, $code:expr, $($operands:tt)*) => {
        // SAFETY: it touches ten bytes of each number, and leaves the x87 stack empty.
        unsafe {
            asm!(
                "fld tbyte ptr [{b}]", "fld tbyte ptr [{a}]", $code,
                a = in(reg) $a, b = in(reg) $b, $($operands)*
                out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
            )
        }
    };
}

macro_rules! operator {
    ($trait:ident, $method:ident, $instruction:literal) => {
        impl $trait for LongDouble {
            type Output = Self;

            fn $method(mut self, other: Self) -> Self {
                x87!(
                    &raw mut self,
                    &raw const other,
                    concat!($instruction, " st, st(1); fstp tbyte ptr [{a}]; fstp st(0)"),
                );
                self
            }
        }
    };
}

operator!(Add, add, "fadd");
operator!(Sub, sub, "fsub");
operator!(Mul, mul, "fmul");

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let (above, below, unordered): (u8, u8, u8);
        x87!(self, other, "fucomip st, st(1); fstp st(0); seta {above}; setb {below}; setp {unordered}",
            above = out(reg_byte) above, below = out(reg_byte) below, unordered = out(reg_byte) unordered,);
        (unordered == 0).then(|| above.cmp(&below))
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}
