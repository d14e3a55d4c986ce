//! Owning wrappers over libfabric's objects. All calls into libfabric are made here.

mod arena;
mod info;
mod objects;
mod transfer;

pub(crate) use arena::Arena;
pub(crate) use info::{Info, Offering};
pub(crate) use objects::{Fabric, Region, RegionRequest};
pub(crate) use transfer::{Buffer, Completion, Descriptor, Failure};

/// Calls an entry of an `ops` table. One that the provider left out gives `-FI_ENOSYS`.
macro_rules! call {
    ($table:expr, $entry:ident($($argument:expr),* $(,)?)) => {
        match (*$table).$entry {
            Some(function) => function($($argument),*),
            None => (-ofi_sys::FI_ENOSYS) as _,
        }
    };
}
use call;
