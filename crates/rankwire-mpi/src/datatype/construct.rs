//! Makes, commits and frees derived datatypes.

use std::iter::once;
use std::sync::atomic::Ordering::Relaxed;

use super::{Contents, Datatype, Part, TYPES, Type, get, too_large};
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::attributes;
use crate::error::Result;

pub(super) fn publish(mut datatype: Datatype, contents: Contents, new: Ptr<Handle>) -> Result {
    datatype.contents = contents;
    TYPES.publish(datatype, new)
}

pub fn times(a: i64, b: i64) -> Result<i64> {
    a.checked_mul(b).ok_or_else(too_large)
}

fn strided(count: i64, len: i64, stride: i64, item: &Type) -> Result<Datatype> {
    args::count(count.min(len))?;
    Datatype::of(vec![Part { count, stride, ..Part::run(0, len, item) }])
}

pub fn type_contiguous(count: i64, old: Handle, new: Ptr<Handle>, is_large: bool) -> Result {
    let old = get(old)?;
    publish(
        strided(1, count, 0, &old)?,
        Contents::new(COMBINER_CONTIGUOUS, [count], [], vec![old], is_large),
        new,
    )
}

pub fn type_vector(
    count: i64,
    len: i64,
    stride: i64,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let old = get(old)?;
    let datatype = strided(count, len, times(stride, old.extent)?, &old)?;
    publish(
        datatype,
        Contents::new(COMBINER_VECTOR, [count, len, stride], [], vec![old], is_large),
        new,
    )
}

pub fn type_create_hvector(
    count: i64,
    len: i64,
    stride: i64,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let old = get(old)?;
    let datatype = strided(count, len, stride, &old)?;
    publish(
        datatype,
        Contents::new(COMBINER_HVECTOR, [count, len], [stride], vec![old], is_large),
        new,
    )
}

/// `lens` has one length for each offset, or one for all.
fn indexed(
    combiner: i32,
    count: i64,
    lens: impl Iterator<Item = i64>,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let (old, counts, offsets) = (vec![get(old)?], once(count).chain(lens), offsets.iter(count)?);
    let contents = if matches!(combiner, COMBINER_HINDEXED | COMBINER_HINDEXED_BLOCK) {
        Contents::new(combiner, counts, offsets, old, is_large)
    } else {
        Contents::new(combiner, counts.chain(offsets), [], old, is_large)
    };
    TYPES.publish(Datatype::listed(contents)?, new)
}

pub fn type_indexed(
    count: i64,
    lens: Integers,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_INDEXED, count, lens.iter(count)?, offsets, old, new, is_large)
}

pub fn type_create_hindexed(
    count: i64,
    lens: Integers,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_HINDEXED, count, lens.iter(count)?, offsets, old, new, is_large)
}

pub fn type_create_indexed_block(
    count: i64,
    len: i64,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_INDEXED_BLOCK, count, once(len), offsets, old, new, is_large)
}

pub fn type_create_hindexed_block(
    count: i64,
    len: i64,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_HINDEXED_BLOCK, count, once(len), offsets, old, new, is_large)
}

pub fn type_create_struct(
    count: i64,
    lens: Integers,
    offsets: Integers,
    types: Ptr<Handle>,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let (counts, offsets) = (once(count).chain(lens.iter(count)?), offsets.iter(count)?);
    let types = types.to_vec(count)?.into_iter().map(get).collect::<Result<_>>()?;
    let contents = Contents::new(COMBINER_STRUCT, counts, offsets, types, is_large);
    TYPES.publish(Datatype::listed(contents)?.padded(), new)
}

pub fn type_create_resized(
    old: Handle,
    lb: i64,
    extent: i64,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let old = get(old)?;
    let datatype = strided(1, 1, 0, &old)?.resized(lb, extent);
    publish(datatype, Contents::new(COMBINER_RESIZED, [], [lb, extent], vec![old], is_large), new)
}

pub fn type_dup(handle: Handle, new: Ptr<Handle>) -> Result {
    let old = get(handle)?;
    let mut datatype = strided(1, 1, 0, &old)?;
    datatype.is_committed = old.is_committed.load(Relaxed).into();
    datatype.attributes = attributes::copy_all(&old.attributes, handle)?;
    publish(datatype, Contents::new(COMBINER_DUP, [], [], vec![old], false), new)
}

pub fn type_commit(datatype: Ptr<Handle>) -> Result {
    let datatype = get(datatype.get()?)?;
    // The first message is spared the work.
    if !datatype.is_dense {
        datatype.shape();
    }
    datatype.is_committed.store(true, Relaxed);
    Ok(())
}

/// The attributes go with the last handle that the program holds.
pub fn type_free(place: Ptr<Handle>) -> Result {
    let handle = place.get()?;
    let datatype = TYPES.held(handle)?;
    if datatype.further_handles.load(Relaxed) == 0 {
        attributes::delete_all(&datatype.attributes, handle)?;
    }
    datatype.further_handles.fetch_sub(1, Relaxed);
    drop(datatype);
    TYPES.free(place)
}
