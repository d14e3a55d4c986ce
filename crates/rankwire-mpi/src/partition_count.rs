//! Reads the count of `MPI_Psend_init` and `MPI_Precv_init`, which has two widths under one name.
//!
//! The standard ABI's header passes an `int`. MPICH's, and that of rankwire 0.1, pass an `MPI_Count`.
//! Both travel in one register, whose upper half an `int` may leave with any value. So that half
//! counts only if the buffer really is that long.

use crate::args::{Handle, Ptr};
use crate::error::Result;
use crate::memory::Region;
use crate::p2p::partitioned;

fn meant(buffer: Ptr<u8>, partitions: i32, count: i64, datatype: Handle) -> i64 {
    let exists = |all| Region::new(buffer, all, datatype).is_ok_and(|it| it.is_mapped());
    let narrow = i64::from(count as i32);
    let is_wide = narrow != count && count.checked_mul(partitions.into()).is_some_and(exists);
    if is_wide { count } else { narrow }
}

macro_rules! with_either_width {
    ($($name:ident)*) => {$(
        pub fn $name(
            buffer: Ptr<u8>,
            partitions: i32,
            count: i64,
            datatype: Handle,
            peer: i32,
            tag: i32,
            comm: Handle,
            info: Handle,
            request: Ptr<Handle>,
            is_large: bool,
        ) -> Result {
            let count = if is_large { count } else { meant(buffer, partitions, count, datatype) };
            partitioned::$name(buffer, partitions, count, datatype, peer, tag, comm, info, request)
        }
    )*};
}

with_either_width!(psend_init precv_init);
