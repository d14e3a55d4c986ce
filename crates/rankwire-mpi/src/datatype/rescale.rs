//! A datatype as it lies in a file whose numbers have other sizes than those in memory.

use rustc_hash::FxHashMap;

use super::construct::times;
use super::{Datatype, Part, Type, predefined};
use crate::abi::*;
use crate::error::Result;
use crate::registry::Shared;

/// `size_of` gives the size of a basic type. As the standard asks, displacements that were given in
/// items follow the items' new extents, those in bytes stay, and nothing is padded.
pub fn rescaled(datatype: &Datatype, size_of: &dyn Fn(&Datatype) -> Result<i64>) -> Result<Type> {
    let mut made = FxHashMap::<*const Datatype, Type>::default();
    let mut levels = vec![(datatype, datatype.all_parts())];
    while let Some((old, parts)) = levels.last_mut() {
        if let Some(part) = parts.find(|part| !made.contains_key(&std::ptr::from_ref(part.item))) {
            levels.push((part.item, part.item.all_parts()));
        } else {
            let new = rescale_one(old, &made, size_of)?;
            made.insert(*old, Shared::new(new));
            levels.pop();
        }
    }
    Ok(made[&std::ptr::from_ref(datatype)].clone())
}

fn rescale_one(
    old: &Datatype,
    made: &FxHashMap<*const Datatype, Type>,
    size_of: &dyn Fn(&Datatype) -> Result<i64>,
) -> Result<Datatype> {
    if old.handle.and_then(predefined::basic).is_some() {
        let (mut new, size) = (Datatype::default(), size_of(old)?);
        (new.size, new.extent, new.true_extent) = (size, size, size);
        (new.alignment, new.elements, new.is_dense) = (1, 1, true);
        return Ok(new);
    }
    let is_in_bytes = matches!(
        old.contents.combiner,
        COMBINER_HVECTOR
            | COMBINER_HINDEXED
            | COMBINER_HINDEXED_BLOCK
            | COMBINER_STRUCT
            | COMBINER_RESIZED
    );
    let new_item = |item: &Datatype| &made[&std::ptr::from_ref(item)];
    let scale = |bytes: i64, item: &Datatype| match bytes.checked_div(item.extent) {
        Some(items) if !is_in_bytes => times(items, new_item(item).extent),
        _ => Ok(bytes),
    };
    let mut parts = Vec::<Part>::new();
    for Part { offset, count, stride, len, item } in old.all_parts() {
        let offset = match old.handle {
            // The index of a predefined pair follows its value.
            Some(_) => parts.first().map_or(0, |value| value.item.size),
            None => scale(offset, item)?,
        };
        parts.push(Part {
            offset,
            count,
            stride: scale(stride, item)?,
            len,
            item: new_item(item).clone(),
        });
    }
    let new = Datatype::of(parts)?;
    // The axes of an array have no combiner of their own.
    let sets_bounds =
        matches!(old.contents.combiner, COMBINER_RESIZED | COMBINER_SUBARRAY | COMBINER_DARRAY | 0);
    Ok(match old.part(0).filter(|_| sets_bounds) {
        Some(Part { item, .. }) => new.resized(scale(old.lb, item)?, scale(old.extent, item)?),
        None => new,
    })
}
