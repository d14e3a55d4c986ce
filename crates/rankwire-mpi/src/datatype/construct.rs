//! Makes, commits and frees derived datatypes.

use std::sync::atomic::Ordering::Relaxed;

use super::{Contents, Datatype, Part, TYPES, Type, get, too_large};
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::attributes;
use crate::error::Result;
use crate::registry::Shared;

impl Contents {
    /// The large-count form of a constructor keeps all its counts and addresses as large counts.
    pub fn new(
        combiner: i32,
        counts: &[&[i64]],
        addresses: &[i64],
        types: Vec<Type>,
        is_large: bool,
    ) -> Self {
        let (counts, new) = (counts.concat(), Self { combiner, types, ..Self::default() });
        if is_large {
            Self { counts: [&counts, addresses].concat(), ..new }
        } else {
            Self {
                integers: counts.iter().map(|&it| it as i32).collect(),
                addresses: addresses.to_vec(),
                ..new
            }
        }
    }
}

pub(super) fn publish(datatype: Datatype, contents: Contents, new: Ptr<Handle>) -> Result {
    TYPES.publish(Shared::new(Datatype { contents, ..datatype }), new)
}

pub fn times(a: i64, b: i64) -> Result<i64> {
    a.checked_mul(b).ok_or_else(too_large)
}

fn strided(count: i64, len: i64, stride: i64, item: &Type) -> Result<Datatype> {
    args::count(count.min(len))?;
    Datatype::of(vec![Part { count, stride, ..Part::run(0, len, item) }])
}

fn listed<'a>(
    lens: &[i64],
    offsets: &[i64],
    unit: i64,
    items: impl IntoIterator<Item = &'a Type>,
) -> Result<Datatype> {
    let blocks = offsets.iter().zip(lens.iter().cycle()).zip(items);
    let parts = blocks.map(|((&offset, &len), item)| {
        args::count(len).and(Ok(Part::run(times(offset, unit)?, len, item)))
    });
    Datatype::of(parts.collect::<Result<_>>()?)
}

fn duplicate(old: &Type) -> Result<Datatype> {
    Ok(Datatype { is_committed: old.is_committed.load(Relaxed).into(), ..strided(1, 1, 0, old)? })
}

pub fn type_contiguous(count: i64, old: Handle, new: Ptr<Handle>, is_large: bool) -> Result {
    let old = get(old)?;
    publish(
        strided(1, count, 0, &old)?,
        Contents::new(COMBINER_CONTIGUOUS, &[&[count]], &[], vec![old], is_large),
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
        Contents::new(COMBINER_VECTOR, &[&[count, len, stride]], &[], vec![old], is_large),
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
        Contents::new(COMBINER_HVECTOR, &[&[count, len]], &[stride], vec![old], is_large),
        new,
    )
}

/// `lens` has one length for each offset, or one for all.
fn indexed(
    combiner: i32,
    count: i64,
    lens: &[i64],
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let (old, offsets) = (get(old)?, offsets.to_vec(count)?);
    let in_bytes = matches!(combiner, COMBINER_HINDEXED | COMBINER_HINDEXED_BLOCK);
    let datatype =
        listed(lens, &offsets, if in_bytes { 1 } else { old.extent }, std::iter::repeat(&old))?;
    let (indices, addresses) = offsets.split_at(if in_bytes { 0 } else { offsets.len() });
    publish(
        datatype,
        Contents::new(combiner, &[&[count], lens, indices], addresses, vec![old], is_large),
        new,
    )
}

pub fn type_indexed(
    count: i64,
    lens: Integers,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_INDEXED, count, &lens.to_vec(count)?, offsets, old, new, is_large)
}

pub fn type_create_hindexed(
    count: i64,
    lens: Integers,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_HINDEXED, count, &lens.to_vec(count)?, offsets, old, new, is_large)
}

pub fn type_create_indexed_block(
    count: i64,
    len: i64,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_INDEXED_BLOCK, count, &[len], offsets, old, new, is_large)
}

pub fn type_create_hindexed_block(
    count: i64,
    len: i64,
    offsets: Integers,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    indexed(COMBINER_HINDEXED_BLOCK, count, &[len], offsets, old, new, is_large)
}

pub fn type_create_struct(
    count: i64,
    lens: Integers,
    offsets: Integers,
    types: Ptr<Handle>,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let (lens, offsets) = (lens.to_vec(count)?, offsets.to_vec(count)?);
    let types = types.to_vec(count)?.into_iter().map(get).collect::<Result<Vec<_>>>()?;
    let datatype = listed(&lens, &offsets, 1, &types)?.padded();
    publish(
        datatype,
        Contents::new(COMBINER_STRUCT, &[&[count], &lens], &offsets, types, is_large),
        new,
    )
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
    publish(datatype, Contents::new(COMBINER_RESIZED, &[], &[lb, extent], vec![old], is_large), new)
}

pub fn type_dup(handle: Handle, new: Ptr<Handle>) -> Result {
    let old = get(handle)?;
    let datatype =
        Datatype { attributes: attributes::copy_all(&old.attributes, handle)?, ..duplicate(&old)? };
    publish(datatype, Contents::new(COMBINER_DUP, &[], &[], vec![old], false), new)
}

pub fn type_commit(datatype: Ptr<Handle>) -> Result {
    get(datatype.get()?).map(|datatype| datatype.is_committed.store(true, Relaxed))
}

pub fn type_free(datatype: Ptr<Handle>) -> Result {
    let handle = datatype.get()?;
    attributes::delete_all(&TYPES.get(handle)?.attributes, handle)?;
    TYPES.free(datatype).map(drop)
}
