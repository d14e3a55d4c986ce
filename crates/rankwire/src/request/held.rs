//! Keeps a request's buffers in place, and alive, while the engine has their addresses.

use std::mem::{ManuallyDrop, MaybeUninit};

use crate::Result;
use crate::buffer::Loan;

/// Buffers that have been lent out. Moving this value neither moves their bytes nor ends the loan.
///
/// Moving a `Box` or a `&mut` tells the compiler that no other pointer reaches its bytes, which the
/// engine's does. It assumes nothing of what lies in a `MaybeUninit`, and this one is always filled.
pub(crate) struct Held<B>(MaybeUninit<Owner<B>>);

enum Owner<B> {
    Movable(B),
    Boxed(Box<B>),
    WithBool(Box<WithBool<B>>),
}

/// Buffers among which is a `bool`, into which a peer may have put any byte.
struct WithBool<B> {
    /// Dropped first, while the buffers are still there.
    byte: Mender,
    buffers: B,
}

/// Makes the byte at this address 0 or 1 when it is dropped.
struct Mender(usize);

impl Drop for Mender {
    fn drop(&mut self) {
        // SAFETY: the address is null or that of a `bool` which its holder owns or has borrowed
        // for good, and whose loan has ended.
        if let Some(byte) = unsafe { std::ptr::with_exposed_provenance_mut::<u8>(self.0).as_mut() }
        {
            *byte = (*byte != 0).into();
        }
    }
}

impl<B> Held<B> {
    /// `is_inline` says that the bytes lie within the value itself.
    #[inline]
    pub fn new(buffer: B, is_inline: bool) -> Self {
        let owner = if is_inline { Owner::Boxed(Box::new(buffer)) } else { Owner::Movable(buffer) };
        Self(MaybeUninit::new(owner))
    }

    /// Holds buffers, and lends the `bool` that `find` gives for writing. Nothing may look at that
    /// until the buffers are given back, and so have a valid one again.
    pub fn with_bool(
        buffers: B,
        find: impl FnOnce(&mut B) -> Option<&mut bool>,
    ) -> (Self, Result<Loan>) {
        let mut owner = Box::new(WithBool { byte: Mender(0), buffers });
        let flag = find(&mut owner.buffers).expect("the caller has found it before");
        owner.byte.0 = std::ptr::from_mut(flag).expose_provenance();
        // SAFETY: the byte is one of the buffers, and is mended before it is a `bool` again.
        let loan = unsafe { Loan::classify(owner.byte.0, 1) };
        (Self(MaybeUninit::new(Owner::WithBool(owner))), loan)
    }

    /// For lending the buffers, which comes after `new` and happens once.
    #[inline]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: `new` filled it.
        match unsafe { self.0.assume_init_mut() } {
            Owner::Movable(buffer) => buffer,
            Owner::Boxed(buffer) => buffer,
            Owner::WithBool(owner) => &mut owner.buffers,
        }
    }

    /// The buffers, for a look that leaves their loan alone.
    pub fn peek(&self) -> &B {
        // SAFETY: `new` filled it.
        match unsafe { self.0.assume_init_ref() } {
            Owner::Movable(buffer) => buffer,
            Owner::Boxed(buffer) => buffer,
            Owner::WithBool(owner) => &owner.buffers,
        }
    }

    #[inline]
    pub(crate) fn into_inner(self) -> B {
        // SAFETY: `new` filled it, and it is not dropped as well.
        match unsafe { ManuallyDrop::new(self).0.assume_init_read() } {
            Owner::Movable(buffer) => buffer,
            Owner::Boxed(buffer) => *buffer,
            Owner::WithBool(owner) => {
                drop(owner.byte);
                owner.buffers
            }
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
