//! `MPI_Status`, and how an operation's end is written to it.

use rankwire::ErrorKind;

use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::datatype;
use crate::error::{Error, Result};

#[repr(C, packed(4))]
#[derive(Clone, Copy)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    pub error: i32,
    is_cancelled: i32,
    pub bytes: usize,
    unused: [i32; 2],
}

const _: () = assert!(size_of::<Status>() == 32, "the ABI gives a status eight ints");

impl Status {
    pub const EMPTY: Self = Self::new(ANY_SOURCE, ANY_TAG, 0);
    pub const NO_PEER: Self = Self::new(PROC_NULL, ANY_TAG, 0);

    #[inline]
    pub const fn new(source: i32, tag: i32, bytes: usize) -> Self {
        Self { source, tag, error: SUCCESS, is_cancelled: 0, bytes, unused: [0; 2] }
    }

    #[inline(always)]
    pub fn of(status: rankwire::Status, room: usize) -> Self {
        Self::new(status.peer() as i32, status.tag() as i32, status.bytes().min(room))
    }

    /// Writes the end of a blocking receive whose buffer has `room` bytes.
    #[inline(always)]
    pub fn tell(ended: rankwire::Result<rankwire::Status>, room: usize, to: Ptr<Self>) -> Result {
        match ended {
            Ok(status) => Self::of(status, usize::MAX).write(to),
            Err(error) => Outcome::of_error(&error, room).write(to),
        }
    }

    /// Leaves `MPI_ERROR` alone, which only calls with several statuses set.
    #[inline]
    pub fn write(self, to: Ptr<Self>) -> Result {
        if to.is_null() { Ok(()) } else { to.set(Self { error: to.get()?.error, ..self }) }
    }

    /// The status of a null or inactive request, whose `MPI_ERROR` the standard fixes too.
    pub fn write_empty(to: Ptr<Self>) -> Result {
        if to.is_null() { Ok(()) } else { to.set(Self::EMPTY) }
    }
}

/// How an operation ended. A failed one has a status too.
#[derive(Clone)]
pub struct Outcome {
    pub status: Status,
    pub result: Result,
}

impl Outcome {
    pub const EMPTY: Self = Self { status: Status::EMPTY, result: Ok(()) };
    pub const CANCELLED: Self =
        Self { status: Status { is_cancelled: 1, ..Status::EMPTY }, result: Ok(()) };
    pub const NO_PEER: Self = Self { status: Status::NO_PEER, result: Ok(()) };

    /// The end of a transfer whose buffer has `room` bytes.
    #[inline(always)]
    pub fn of(ended: rankwire::Result<rankwire::Status, &rankwire::Error>, room: usize) -> Self {
        match ended {
            Ok(status) => Self { status: Status::of(status, room), result: Ok(()) },
            Err(error) => Self::of_error(error, room),
        }
    }

    #[cold]
    fn of_error(error: &rankwire::Error, room: usize) -> Self {
        if error.kind() == ErrorKind::Cancelled {
            return Self::CANCELLED;
        }
        let status = error.status().map_or(Status::EMPTY, |it| Status::of(it, room));
        Self { status, result: Err(Error::from(error.clone())) }
    }

    #[inline]
    pub fn write(self, status: Ptr<Status>) -> Result {
        self.status.write(status).and(self.result)
    }
}

impl From<Result> for Outcome {
    fn from(result: Result) -> Self {
        Self { status: Status::EMPTY, result }
    }
}

pub fn get_count(status: Ptr<Status>, datatype: Handle, count: Integers) -> Result {
    let (bytes, size) = (status.get()?.bytes as i64, datatype::get(datatype)?.size);
    count.set(match bytes.checked_rem(size) {
        None if bytes == 0 => 0,
        Some(0) => bytes / size,
        _ => UNDEFINED.into(),
    })
}

pub fn get_elements(status: Ptr<Status>, datatype: Handle, count: Integers) -> Result {
    let bytes = status.get()?.bytes as i64;
    let (elements, used) = datatype::get(datatype)?.prefix(bytes, |it| it.size);
    count.set(if used == bytes { elements } else { UNDEFINED.into() })
}

pub fn status_set_elements(status: Ptr<Status>, datatype: Handle, count: i64) -> Result {
    args::count(count)?;
    let (_, bytes) = datatype::get(datatype)?.prefix(count, |it| it.elements);
    status.set(Status { bytes: bytes as usize, ..status.get()? })
}

pub fn test_cancelled(status: Ptr<Status>, flag: Ptr<i32>) -> Result {
    flag.set(status.get()?.is_cancelled)
}

pub fn status_set_cancelled(status: Ptr<Status>, flag: i32) -> Result {
    status.set(Status { is_cancelled: (flag != 0).into(), ..status.get()? })
}

pub fn status_get_source(status: Ptr<Status>, source: Ptr<i32>) -> Result {
    source.set(status.get()?.source)
}

pub fn status_get_tag(status: Ptr<Status>, tag: Ptr<i32>) -> Result {
    tag.set(status.get()?.tag)
}

pub fn status_get_error(status: Ptr<Status>, error: Ptr<i32>) -> Result {
    error.set(status.get()?.error)
}

pub fn status_set_source(status: Ptr<Status>, source: i32) -> Result {
    status.set(Status { source, ..status.get()? })
}

pub fn status_set_tag(status: Ptr<Status>, tag: i32) -> Result {
    status.set(Status { tag, ..status.get()? })
}

pub fn status_set_error(status: Ptr<Status>, error: i32) -> Result {
    status.set(Status { error, ..status.get()? })
}

/// A status is the same eight integers in C and in both of Fortran's forms.
pub fn status_c2f<A: Copy, B: Copy>(from: Ptr<A>, to: Ptr<B>) -> Result {
    to.cast::<Status>().set(from.cast().get()?)
}

pub use {
    status_c2f as status_c2f08, status_c2f as status_f082c, status_c2f as status_f082f,
    status_c2f as status_f2c, status_c2f as status_f2f08,
};
