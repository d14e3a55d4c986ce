//! Packs into, and unpacks from, the program's own buffers. The format is the message's bytes.

use super::construct::times;
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::comm;
use crate::error::{Result, ensure};
use crate::memory::Region;

/// Gives `copy` the next `len` bytes of a packed buffer, and moves its position past them.
pub(super) fn advance(
    packed: Ptr<u8>,
    size: i64,
    position: Integers,
    len: usize,
    copy: impl FnOnce(Region) -> Result,
) -> Result {
    let (start, len) = (position.get()?, len as i64);
    ensure!((0..=size).contains(&start), ERR_ARG, "position {start} is outside the {size} bytes");
    ensure!(len <= size - start, ERR_TRUNCATE, "{len} bytes from {start} do not fit in {size}");
    copy(Region::new(packed.at(start as usize), len, PACKED)?)?;
    position.set(start + len)
}

pub fn pack(
    data: Ptr<u8>,
    count: i64,
    datatype: Handle,
    packed: Ptr<u8>,
    size: i64,
    position: Integers,
    comm: Handle,
) -> Result {
    let data = comm::get(comm).and(Region::new(data, count, datatype))?;
    advance(packed, size, position, data.len(), |packed| data.copy_to(&packed))
}

pub fn unpack(
    packed: Ptr<u8>,
    size: i64,
    position: Integers,
    data: Ptr<u8>,
    count: i64,
    datatype: Handle,
    comm: Handle,
) -> Result {
    let data = comm::get(comm).and(Region::new(data, count, datatype))?;
    advance(packed, size, position, data.len(), |packed| packed.copy_to(&data))
}

pub fn pack_size(count: i64, datatype: Handle, comm: Handle, size: Integers) -> Result {
    comm::get(comm).and(args::count(count))?;
    size.set(times(count, super::get(datatype)?.size)?)
}
