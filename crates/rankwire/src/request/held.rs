//! Keeps a request's buffers in place, and alive, while the engine has their addresses.

use std::mem::{ManuallyDrop, MaybeUninit};

use crate::progress::AbortOnUnwind;

/// Buffers that have been lent out. Moving this value neither moves their bytes nor ends the loan.
///
/// Moving a `Box` or a `&mut` tells the compiler that no other pointer reaches its bytes, which the
/// engine's does. It assumes nothing of what lies in a `MaybeUninit`, and this one is always filled.
pub(crate) struct Held<B>(MaybeUninit<Owner<B>>);

enum Owner<B> {
    Movable(B),
    Boxed(Box<B>),
}

impl<B> Held<B> {
    /// `is_inline` says that the bytes lie within the value itself.
    #[inline]
    pub fn new(buffer: B, is_inline: bool) -> Self {
        let owner = if is_inline { Owner::Boxed(Box::new(buffer)) } else { Owner::Movable(buffer) };
        Self(MaybeUninit::new(owner))
    }

    /// For lending the buffers, which comes after `new` and happens once.
    #[inline]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: `new` filled it.
        match unsafe { self.0.assume_init_mut() } {
            Owner::Movable(buffer) => buffer,
            Owner::Boxed(buffer) => buffer,
        }
    }

    /// The buffers, for a look that leaves their loan alone.
    pub fn peek(&self) -> &B {
        // SAFETY: `new` filled it.
        match unsafe { self.0.assume_init_ref() } {
            Owner::Movable(buffer) => buffer,
            Owner::Boxed(buffer) => buffer,
        }
    }

    #[inline]
    pub(crate) fn into_inner(self) -> B {
        // SAFETY: `new` filled it, and it is not dropped as well.
        match unsafe { ManuallyDrop::new(self).0.assume_init_read() } {
            Owner::Movable(buffer) => buffer,
            Owner::Boxed(buffer) => *buffer,
        }
    }
}

impl<B> Drop for Held<B> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` filled it, and nothing follows.
        unsafe { self.0.assume_init_drop() }
    }
}

/// Runs a step during which nothing would keep a buffer from being freed by unwinding.
///
/// The engine calls the program's own code, such as its `tracing` subscriber, and that may panic.
#[inline(always)]
pub(crate) fn abort_on_panic<T>(step: impl FnOnce() -> T) -> T {
    let guard = AbortOnUnwind;
    let outcome = step();
    std::mem::forget(guard);
    outcome
}
