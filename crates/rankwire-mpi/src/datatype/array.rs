//! Datatypes for a part of an array of several dimensions.

use super::construct::{publish, times};
use super::{Contents, Datatype, Part, Type, get};
use crate::abi::*;
use crate::args::{Handle, Integers, Ptr};
use crate::error::{Result, ensure, fail};
use crate::registry::Shared;

/// Nests the axes from the fastest outwards. `select` picks the items along one of them.
fn nest(
    sizes: &[i64],
    order: i32,
    old: &Type,
    select: impl Fn(usize, &Type) -> Result<Vec<Part>>,
) -> Result<Datatype> {
    ensure!(matches!(order, ORDER_C | ORDER_FORTRAN), ERR_ARG, "{order} is no MPI_ORDER_ value");
    let mut nested = None;
    for step in 0..sizes.len() {
        let axis = if order == ORDER_C { sizes.len() - 1 - step } else { step };
        let item = nested.map_or_else(|| old.clone(), Shared::new);
        let extent = times(sizes[axis], item.extent)?;
        nested = Some(Datatype::of(select(axis, &item)?)?.resized(0, extent));
    }
    nested.ok_or_else(|| fail!(ERR_DIMS, "an array has at least one dimension"))
}

pub fn type_create_subarray(
    axes: i32,
    sizes: Integers,
    lens: Integers,
    starts: Integers,
    order: i32,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let (old, sizes, lens, starts) =
        (get(old)?, sizes.to_vec(axes)?, lens.to_vec(axes)?, starts.to_vec(axes)?);
    let datatype = nest(&sizes, order, &old, |axis, item| {
        let (size, len, start) = (sizes[axis], lens[axis], starts[axis]);
        let fits = (0..=size).contains(&len) && (0..=size - len).contains(&start);
        ensure!(fits, ERR_ARG, "{len} items from {start} do not fit the {size} of axis {axis}");
        Ok(vec![Part::run(start * item.extent, len, item)])
    })?;
    let mut contents =
        Contents::new(COMBINER_SUBARRAY, [sizes, lens, starts].concat(), [], vec![old], is_large);
    contents.integers = [&[axes], &contents.integers[..], &[order]].concat();
    publish(datatype, contents, new)
}

pub fn type_create_darray(
    ranks: i32,
    rank: i32,
    axes: i32,
    sizes: Integers,
    kinds: Ptr<i32>,
    blocks: Ptr<i32>,
    grid: Ptr<i32>,
    order: i32,
    old: Handle,
    new: Ptr<Handle>,
    is_large: bool,
) -> Result {
    let (old, sizes) = (get(old)?, sizes.to_vec(axes)?);
    let (kinds, blocks, grid) = (kinds.to_vec(axes)?, blocks.to_vec(axes)?, grid.to_vec(axes)?);
    ensure!((0..ranks).contains(&rank), ERR_RANK, "there is no rank {rank} among {ranks}");
    let cells = grid.iter().try_fold(1_i32, |all, &len| all.checked_mul(len).filter(|_| len > 0));
    ensure!(cells == Some(ranks), ERR_ARG, "a grid of {grid:?} does not have {ranks} ranks");
    let datatype = nest(&sizes, order, &old, |axis, item| {
        let (size, sharers) = (sizes[axis], i64::from(grid[axis]));
        let place = i64::from(rank / grid[axis + 1..].iter().product::<i32>()) % sharers;
        // The default's constant is a valid size in MPICH's ABI, which passes `i32::MIN` for that size.
        let given = if blocks[axis] == i32::MIN { DISTRIBUTE_DFLT_DARG } else { blocks[axis] };
        let block = match (kinds[axis], blocks[axis]) {
            (DISTRIBUTE_NONE, _) => size,
            (DISTRIBUTE_BLOCK, DISTRIBUTE_DFLT_DARG) => size.saturating_add(sharers - 1) / sharers,
            (DISTRIBUTE_CYCLIC, DISTRIBUTE_DFLT_DARG) => 1,
            (DISTRIBUTE_BLOCK, _) if i64::from(given) * sharers >= size => given.into(),
            (DISTRIBUTE_CYCLIC, _) => given.into(),
            _ => 0,
        };
        ensure!(size > 0 && block > 0, ERR_ARG, "axis {axis} cannot be distributed in that way");
        let (cycle, first) = (times(block, sharers)?, place * block);
        let (count, stride) = (size / cycle, times(cycle, item.extent)?);
        let whole = Part { count, stride, ..Part::run(first * item.extent, block, item) };
        let rest = (size % cycle - first).clamp(0, block);
        Ok(vec![whole, Part::run(times(count * cycle + first, item.extent)?, rest, item)])
    })?;
    let mut contents = Contents::new(COMBINER_DARRAY, sizes, [], vec![old], is_large);
    contents.integers =
        [&[ranks, rank, axes], &contents.integers[..], &kinds, &blocks, &grid, &[order]].concat();
    publish(datatype, contents, new)
}
