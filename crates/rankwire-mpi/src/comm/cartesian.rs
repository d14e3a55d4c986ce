//! Cartesian topologies. Ranks are never reordered.

use rankwire::topology::{Axis, Grid};

use super::{get, intra, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};

fn grid(comm: Handle) -> Result<Grid> {
    get(comm)?.grid.clone().ok_or_else(|| fail!(ERR_TOPOLOGY, "the communicator is not Cartesian"))
}

/// The axes, and how many ranks they hold.
fn axes(comm: Handle, count: i32, lens: Ptr<i32>, periods: Ptr<i32>) -> Result<(Vec<Axis>, usize)> {
    ensure!(count >= 0, ERR_DIMS, "the number of dimensions is negative");
    let (lens, most) = (lens.to_vec(count)?, intra(comm)?.ranks.size());
    let size = lens.iter().fold(1_usize, |size, &len| size.saturating_mul(len.max(0) as usize));
    ensure!((1..=most).contains(&size), ERR_DIMS, "a grid of {lens:?} must have 1 to {most} ranks");
    let axis = |(len, period)| {
        if period == 0 { Axis::bounded(len as usize) } else { Axis::periodic(len as usize) }
    };
    Ok((lens.into_iter().zip(periods.to_vec(count)?).map(axis).collect(), size))
}

pub fn dims_create(size: i32, count: i32, lens: Ptr<i32>) -> Result {
    let mut all = lens.to_vec(count.max(0))?;
    let divide = |rest: i32, &len: &i32| (len > 0 && rest % len == 0).then(|| rest / len);
    let rest = all.iter().filter(|&&len| len != 0).try_fold(size, divide).filter(|_| count >= 0);
    let open = all.iter().filter(|&&len| len == 0).count();
    let chosen = rest.and_then(|rest| Grid::balanced(rest as usize, open).ok());
    let chosen = chosen.ok_or_else(|| fail!(ERR_DIMS, "no grid like {all:?} has {size} ranks"))?;
    all.iter_mut().filter(|len| **len == 0).zip(chosen).for_each(|(len, new)| *len = new as i32);
    lens.fill(all)
}

pub fn cart_create(
    handle: Handle,
    count: i32,
    lens: Ptr<i32>,
    periods: Ptr<i32>,
    _may_reorder: i32,
    new: Ptr<Handle>,
) -> Result {
    new.set(COMM_NULL)?;
    let (comm, (axes, _)) = (get(handle)?, axes(handle, count, lens, periods)?);
    publish(comm.ranks.grid(&axes)?.map(|grid| comm.child_grid(grid)), new)
}

pub fn cart_map(
    comm: Handle,
    count: i32,
    lens: Ptr<i32>,
    periods: Ptr<i32>,
    new_rank: Ptr<i32>,
) -> Result {
    let (rank, (_, size)) = (get(comm)?.ranks.rank(), axes(comm, count, lens, periods)?);
    new_rank.set(if rank < size { rank as i32 } else { UNDEFINED })
}

pub fn cart_sub(comm: Handle, keep: Ptr<i32>, new: Ptr<Handle>) -> Result {
    let grid = grid(comm)?;
    let keep: Vec<_> =
        keep.to_vec(grid.axes().len() as i64)?.into_iter().map(|it| it != 0).collect();
    publish(Some(get(comm)?.child_grid(grid.subgrid(&keep)?)), new)
}

pub fn cartdim_get(comm: Handle, count: Ptr<i32>) -> Result {
    count.set(grid(comm)?.axes().len() as i32)
}

pub fn cart_coords(comm: Handle, rank: i32, room: i32, coordinates: Ptr<i32>) -> Result {
    let found = grid(comm)?.coordinates(get(comm)?.member(rank, ERR_RANK)?)?;
    ensure!(found.len() as i32 <= room, ERR_ARG, "the grid has {} dimensions", found.len());
    coordinates.fill(found.into_iter().map(|at| at as i32))
}

pub fn cart_get(
    comm: Handle,
    room: i32,
    lens: Ptr<i32>,
    periods: Ptr<i32>,
    coordinates: Ptr<i32>,
) -> Result {
    let grid = grid(comm)?;
    cart_coords(comm, grid.rank() as i32, room, coordinates)?;
    lens.fill(grid.axes().iter().map(|axis| axis.len as i32))?;
    periods.fill(grid.axes().iter().map(|axis| axis.is_periodic.into()))
}

pub fn cart_rank(comm: Handle, coordinates: Ptr<i32>, rank: Ptr<i32>) -> Result {
    let grid = grid(comm)?;
    let at: Vec<_> =
        coordinates.to_vec(grid.axes().len() as i64)?.iter().map(|&it| it as isize).collect();
    rank.set(grid.rank_at(&at)?.ok_or_else(|| fail!(ERR_ARG, "{at:?} is outside the grid"))? as i32)
}

pub fn cart_shift(comm: Handle, axis: i32, distance: i32, from: Ptr<i32>, to: Ptr<i32>) -> Result {
    let (source, destination) = grid(comm)?.shift(axis as usize, distance as isize)?;
    let number = |rank: Option<usize>| rank.map_or(PROC_NULL, |rank| rank as i32);
    from.set(number(source)).and(to.set(number(destination)))
}
