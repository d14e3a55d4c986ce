//! Groups.

use rankwire::topology::Group;

use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::error::{Error, Result, ensure, fail};
use crate::registry::Registry;

pub static GROUPS: Registry<Group> = Registry::new("group", ERR_GROUP, GROUP_NULL);

pub fn get(handle: Handle) -> Result<Group> {
    match handle {
        GROUP_EMPTY => Ok(super::get(COMM_SELF)?.ranks.group().include([])?),
        _ => GROUPS.get(handle),
    }
}

pub fn publish(group: Group, new: Ptr<Handle>) -> Result {
    if group.size() == 0 { new.set(GROUP_EMPTY) } else { GROUPS.publish(group, new) }
}

fn bad_rank(error: rankwire::Error) -> Error {
    fail!(ERR_RANK, "{error}")
}

fn listed(n: i32, ranks: Ptr<i32>) -> Result<Vec<usize>> {
    Ok(ranks.to_vec(n)?.into_iter().map(|rank| rank as usize).collect())
}

fn ranged(group: &Group, n: i32, ranges: Ptr<i32>) -> Result<Vec<usize>> {
    let mut ranks = Vec::new();
    for index in 0..args::count(n)? {
        let [first, last, stride] = ranges.cast::<[i32; 3]>().at(index).get()?.map(i64::from);
        ensure!(stride != 0, ERR_ARG, "a stride is 0");
        let steps = (0..)
            .map(|step| first + step * stride)
            .take_while(|at| (last - at) * stride.signum() >= 0);
        // One more than there are is enough to show a mistake.
        ranks.extend(steps.take(group.size() + 1).map(|rank| rank as usize));
    }
    Ok(ranks)
}

pub(super) fn compare(first: &Group, second: &Group) -> i32 {
    match first.has_same_members(second) {
        true if first == second => IDENT,
        true => SIMILAR,
        false => UNEQUAL,
    }
}

pub fn comm_group(comm: Handle, new: Ptr<Handle>) -> Result {
    publish(super::get(comm)?.ranks.group(), new)
}

pub fn group_size(group: Handle, size: Ptr<i32>) -> Result {
    size.set(get(group)?.size() as i32)
}

pub fn group_rank(group: Handle, rank: Ptr<i32>) -> Result {
    rank.set(get(group)?.rank().map_or(UNDEFINED, |rank| rank as i32))
}

pub fn group_translate_ranks(
    from: Handle,
    n: i32,
    ranks: Ptr<i32>,
    to: Handle,
    out: Ptr<i32>,
) -> Result {
    let (from, to) = (get(from)?, get(to)?);
    let translate = |rank| match rank {
        PROC_NULL => Ok(PROC_NULL),
        _ => Ok(from
            .translate(rank as usize, &to)
            .map_err(bad_rank)?
            .map_or(UNDEFINED, |it| it as i32)),
    };
    out.fill(ranks.to_vec(n)?.into_iter().map(translate).collect::<Result<Vec<_>>>()?)
}

pub fn group_compare(first: Handle, second: Handle, result: Ptr<i32>) -> Result {
    result.set(compare(&get(first)?, &get(second)?))
}

pub fn group_union(first: Handle, second: Handle, new: Ptr<Handle>) -> Result {
    publish(get(first)?.union(&get(second)?), new)
}

pub fn group_intersection(first: Handle, second: Handle, new: Ptr<Handle>) -> Result {
    publish(get(first)?.intersection(&get(second)?), new)
}

pub fn group_difference(first: Handle, second: Handle, new: Ptr<Handle>) -> Result {
    publish(get(first)?.difference(&get(second)?), new)
}

pub fn group_incl(group: Handle, n: i32, ranks: Ptr<i32>, new: Ptr<Handle>) -> Result {
    publish(get(group)?.include(listed(n, ranks)?).map_err(bad_rank)?, new)
}

pub fn group_excl(group: Handle, n: i32, ranks: Ptr<i32>, new: Ptr<Handle>) -> Result {
    publish(get(group)?.exclude(listed(n, ranks)?).map_err(bad_rank)?, new)
}

pub fn group_range_incl(group: Handle, n: i32, ranges: Ptr<i32>, new: Ptr<Handle>) -> Result {
    let group = get(group)?;
    publish(group.include(ranged(&group, n, ranges)?).map_err(bad_rank)?, new)
}

pub fn group_range_excl(group: Handle, n: i32, ranges: Ptr<i32>, new: Ptr<Handle>) -> Result {
    let group = get(group)?;
    publish(group.exclude(ranged(&group, n, ranges)?).map_err(bad_rank)?, new)
}

pub fn group_free(group: Ptr<Handle>) -> Result {
    if group.get()? == GROUP_EMPTY { group.set(GROUP_NULL) } else { GROUPS.free(group).map(drop) }
}
