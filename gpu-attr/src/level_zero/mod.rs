//! Tells [`query`](crate::query) which Level Zero contexts to ask.
//!
//! Level Zero describes a pointer only to the context that allocated it; to any other it looks
//! like memory from `malloc`. So an application hands its context over with [`register`].

mod classify;
mod ids;
mod platform;
mod registry;

use level_zero_sys::{ZE_RESULT_SUCCESS, ze_result_t};

pub(crate) use classify::query;
#[doc(hidden)]
pub use classify::{Owner, owner};
#[doc(hidden)]
pub use platform::{Device, Platform, platform};
#[doc(hidden)]
pub use registry::Context;
pub(crate) use registry::is_possible;
pub use registry::{Registration, discover, register};

use crate::{Backend, Description, Error, MemoryKind};

pub(crate) const DESCRIPTION: Description = Description {
    name: "Level Zero",
    mpi_name: "level_zero",
    hmem_interface: 3,
    device_memory: MemoryKind::LevelZeroDevice,
    managed_memory: MemoryKind::LevelZeroShared,
    host_memory: MemoryKind::LevelZeroHost,
};

fn check(call: &'static str, code: ze_result_t) -> Result<(), Error> {
    match code {
        ZE_RESULT_SUCCESS => Ok(()),
        code => Err(Error::Driver { backend: Backend::LevelZero, call, code }),
    }
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: Backend::LevelZero, reason: reason.into() }
}
