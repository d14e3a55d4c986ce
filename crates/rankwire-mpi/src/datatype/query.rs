//! Answers questions about datatypes and addresses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Contents, TYPES, Type, get};
use crate::abi::*;
use crate::args::{Handle, Integers, Ptr};
use crate::error::{Result, ensure};
use crate::registry::Shared;

pub fn type_size(datatype: Handle, size: Integers) -> Result {
    size.set(get(datatype)?.size)
}

pub fn type_get_extent(datatype: Handle, lb: Integers, extent: Integers) -> Result {
    get(datatype).and_then(|it| lb.set(it.lb).and(extent.set(it.extent)))
}

pub fn type_get_true_extent(datatype: Handle, lb: Integers, extent: Integers) -> Result {
    get(datatype).and_then(|it| lb.set(it.true_lb).and(extent.set(it.true_extent)))
}

fn lengths(datatype: Handle) -> Result<[i64; 4]> {
    let Contents { integers, addresses, counts, types, .. } = &get(datatype)?.contents;
    Ok([integers.len(), addresses.len(), counts.len(), types.len()].map(|len| len as i64))
}

pub fn type_get_envelope(
    datatype: Handle,
    integers: Ptr<i32>,
    addresses: Ptr<i32>,
    types: Ptr<i32>,
    combiner: Ptr<i32>,
) -> Result {
    let lens = lengths(datatype)?;
    ensure!(lens[2] == 0, ERR_TYPE, "it was made with large counts; call MPI_Type_get_envelope_c");
    integers
        .set(lens[0] as i32)
        .and(addresses.set(lens[1] as i32))
        .and(types.set(lens[3] as i32))?;
    combiner.set(get(datatype)?.contents.combiner)
}

pub fn type_get_envelope_c(
    datatype: Handle,
    integers: Ptr<i64>,
    addresses: Ptr<i64>,
    counts: Ptr<i64>,
    types: Ptr<i64>,
    combiner: Ptr<i32>,
) -> Result {
    let mut pairs = [integers, addresses, counts, types].into_iter().zip(lengths(datatype)?);
    pairs.try_for_each(|(out, len)| out.set(len))?;
    combiner.set(get(datatype)?.contents.combiner)
}

pub fn type_get_contents(
    datatype: Handle,
    max_integers: i32,
    max_addresses: i32,
    max_types: i32,
    integers: Ptr<i32>,
    addresses: Ptr<i64>,
    types: Ptr<Handle>,
) -> Result {
    let [a, b, c] = [max_integers, max_addresses, max_types].map(i64::from);
    type_get_contents_c(datatype, a, b, 0, c, integers, addresses, Ptr::NULL, types)
}

pub fn type_get_contents_c(
    datatype: Handle,
    max_integers: i64,
    max_addresses: i64,
    max_counts: i64,
    max_types: i64,
    integers: Ptr<i32>,
    addresses: Ptr<i64>,
    counts: Ptr<i64>,
    types: Ptr<Handle>,
) -> Result {
    let (room, lens) = ([max_integers, max_addresses, max_counts, max_types], lengths(datatype)?);
    let fits = lens.iter().zip(room).all(|(&len, room)| len <= room);
    ensure!(fits, ERR_ARG, "the arrays have room for {room:?} entries, and {lens:?} are needed");
    let contents = &get(datatype)?.contents;
    ensure!(contents.combiner != COMBINER_NAMED, ERR_TYPE, "a predefined datatype has no contents");
    integers.fill(contents.integers.iter().copied())?;
    addresses.fill(contents.addresses.iter().copied())?;
    counts.fill(contents.counts.iter().copied())?;
    types.fill(contents.types.iter().map(handle_to))
}

/// A new handle, which the program must free unless the type is predefined.
pub fn handle_to(datatype: &Type) -> Handle {
    let Shared::Made(made) = datatype else { return datatype.handle.unwrap_or(DATATYPE_NULL) };
    made.further_handles.fetch_add(1, Relaxed);
    TYPES.insert(Arc::clone(made))
}

pub fn get_address(location: Ptr<u8>, address: Ptr<i64>) -> Result {
    address.set(location.address() as i64)
}

pub fn aint_add(base: i64, offset: i64) -> i64 {
    base.wrapping_add(offset)
}

pub fn aint_diff(address: i64, base: i64) -> i64 {
    address.wrapping_sub(base)
}
