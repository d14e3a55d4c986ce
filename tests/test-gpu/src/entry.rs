//! The results and out-parameters of a driver's entry points.

/// Why a call is refused. Each driver turns this into its vendor's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    NoMemory,
    Invalid,
    NullPointer,
    NullHandle,
    /// A range runs past the end of its allocation.
    OutOfBounds,
    UnsupportedSize,
    Unsupported,
    /// One of the vendor's own codes.
    Code(u32),
}

impl From<u32> for Error {
    fn from(code: u32) -> Self {
        Self::Code(code)
    }
}

pub type Outcome<T = ()> = Result<T, Error>;

pub fn require(condition: bool, otherwise: impl Into<Error>) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}

/// A result that the caller wants written, or null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Writes a result that the caller need not ask for.
    pub fn offer(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: an `Out` comes only from the C caller, who gives room for a `T`.
            unsafe { self.0.write(value) }
        }
    }

    pub fn put(self, value: T) -> Outcome {
        require(!self.0.is_null(), Error::NullPointer)?;
        self.offer(value);
        Ok(())
    }
}

/// The start of an array whose length is another argument.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T: Copy> Array<T> {
    /// # Safety
    /// `len` is the length that the caller gave.
    pub unsafe fn read(&self, len: usize) -> Vec<T> {
        // SAFETY: the array has `len` items.
        (0..len).map(|index| unsafe { self.0.add(index).read() }).collect()
    }

    /// Gives the number of items if the caller has no room, and otherwise those that fit.
    ///
    /// # Safety
    /// `room` is the length that the caller gave.
    pub unsafe fn fill(&self, room: &mut u32, items: &[T]) {
        if *room == 0 || self.0.is_null() {
            *room = items.len() as u32;
        } else {
            *room = (*room).min(items.len() as u32);
            // SAFETY: the array has room for at least so many.
            unsafe { self.0.copy_from(items.as_ptr(), *room as usize) }
        }
    }
}
