//! Checks the arguments of collectives, in all their forms.

mod launch;

use rankwire::collective::{InPlace, Reducer};

use self::launch::{Collective, Kind};
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::datatype::construct::times;
use crate::error::Result;
use crate::memory::{Blocks, Region, lend_if_mapped};
use crate::request::Form;
use crate::{comm, datatype, op};

/// One side of a call, as the program gave it.
#[derive(Clone, Copy)]
enum Side {
    Single(Ptr<u8>, i64, Handle),
    /// That many items for each rank.
    Even(Ptr<u8>, i64, Handle),
    /// Counts, and offsets in extents.
    Varying(Ptr<u8>, Integers, Integers, Handle),
    /// Counts, offsets in bytes, and types.
    Typed(Ptr<u8>, Integers, Integers, Ptr<Handle>),
    Ignored,
}

use Side::{Even, Ignored, Single, Typed, Varying};

impl Side {
    fn only_if(self, matters: bool) -> Self {
        if matters { self } else { Ignored }
    }

    fn blocks(self, ranks: i64, may_be_in_place: bool) -> Result<Option<Blocks>> {
        let per_rank = |buffer,
                        counts: Integers,
                        offsets: Integers,
                        type_of: &dyn Fn(usize) -> Result<(Handle, i64)>| {
            let blocks = counts.to_vec(ranks)?.into_iter().zip(offsets.to_vec(ranks)?).enumerate();
            let regions = blocks.map(|(rank, (count, offset))| {
                // Programs leave the type of an empty block null.
                let (datatype, unit) = if count == 0 { (BYTE, 0) } else { type_of(rank)? };
                Region::at(buffer, times(offset, unit)?, count, datatype)
            });
            regions.collect::<Result<_>>().map(Blocks::PerRank)
        };
        Ok(Some(match self {
            Single(buffer, ..) | Even(buffer, ..) | Varying(buffer, ..) | Typed(buffer, ..)
                if may_be_in_place && buffer.address() == IN_PLACE =>
            {
                return Ok(None);
            }
            Single(buffer, count, datatype) => Blocks::Whole(Region::new(buffer, count, datatype)?),
            Even(buffer, count, datatype) => {
                Blocks::Whole(Region::new(buffer, times(count, ranks)?, datatype)?)
            }
            Varying(buffer, counts, offsets, datatype) => {
                let extent = datatype::get(datatype)?.extent;
                per_rank(buffer, counts, offsets, &|_| Ok((datatype, extent)))?
            }
            Typed(buffer, counts, offsets, types) => {
                per_rank(buffer, counts, offsets, &|rank| Ok((types.at(rank).get()?, 1)))?
            }
            Ignored => Blocks::None,
        }))
    }
}

fn perform(handle: Handle, kind: Kind, input: Side, output: Side, form: Form) -> Result {
    let comm = comm::get(handle)?;
    let (rank, size) = (comm.ranks.rank(), comm.ranks.size() as i64);
    let (input_in_place, output_in_place) = match kind {
        Kind::Broadcast(_) => (false, false),
        Kind::Scatter(root) | Kind::Scatterv(root) => (false, rank == root),
        Kind::Gather(root) | Kind::Gatherv(root) | Kind::Reduce(_, root) => (rank == root, false),
        _ => (true, false),
    };
    let (input, output) =
        (input.blocks(size, input_in_place)?, output.blocks(size, output_in_place)?);
    let collective = Collective { comm, kind, input, output };
    match form {
        Form::Persistent(request) => {
            request.check().and_then(|()| form.perform(handle, collective.into_persistent()))
        }
        _ => form.perform(handle, collective),
    }
}

/// The root, and whether this rank is it.
fn rooted(comm: Handle, root: i32) -> Result<(usize, bool)> {
    let comm = comm::get(comm)?;
    comm.member(root, ERR_ROOT).map(|root| (root, root == comm.ranks.rank()))
}

pub fn barrier(comm: Handle, form: Form) -> Result {
    perform(comm, Kind::Barrier, Ignored, Ignored, form)
}

pub fn bcast(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let ((root, is_root), data) = (rooted(comm, root)?, Single(buffer, count, datatype));
    perform(comm, Kind::Broadcast(root), data.only_if(is_root), data.only_if(!is_root), form)
}

pub fn gather(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let (root, is_root) = rooted(comm, root)?;
    perform(
        comm,
        Kind::Gather(root),
        Single(from, sent, sent_type),
        Even(to, count, datatype).only_if(is_root),
        form,
    )
}

pub fn gatherv(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Integers,
    datatype: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let ((root, is_root), output) = (rooted(comm, root)?, Varying(to, counts, offsets, datatype));
    perform(comm, Kind::Gatherv(root), Single(from, sent, sent_type), output.only_if(is_root), form)
}

pub fn scatter(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let ((root, is_root), input) = (rooted(comm, root)?, Even(from, sent, sent_type));
    perform(comm, Kind::Scatter(root), input.only_if(is_root), Single(to, count, datatype), form)
}

pub fn scatterv(
    from: Ptr<u8>,
    sent: Integers,
    offsets: Integers,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let ((root, is_root), input) = (rooted(comm, root)?, Varying(from, sent, offsets, sent_type));
    perform(comm, Kind::Scatterv(root), input.only_if(is_root), Single(to, count, datatype), form)
}

pub fn allgather(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    perform(comm, Kind::Allgather, Single(from, sent, sent_type), Even(to, count, datatype), form)
}

pub fn allgatherv(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Integers,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    perform(
        comm,
        Kind::Allgatherv,
        Single(from, sent, sent_type),
        Varying(to, counts, offsets, datatype),
        form,
    )
}

pub fn alltoall(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    perform(comm, Kind::Alltoall, Even(from, sent, sent_type), Even(to, count, datatype), form)
}

pub fn alltoallv(
    from: Ptr<u8>,
    sent: Integers,
    sent_offsets: Integers,
    sent_type: Handle,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Integers,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let input = Varying(from, sent, sent_offsets, sent_type);
    perform(comm, Kind::Alltoallv, input, Varying(to, counts, offsets, datatype), form)
}

pub fn alltoallw(
    from: Ptr<u8>,
    sent: Integers,
    sent_offsets: Integers,
    sent_types: Ptr<Handle>,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Integers,
    types: Ptr<Handle>,
    comm: Handle,
    form: Form,
) -> Result {
    let input = Typed(from, sent, sent_offsets, sent_types);
    perform(comm, Kind::Alltoallv, input, Typed(to, counts, offsets, types), form)
}

pub fn reduce(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let ((root, is_root), output) = (rooted(comm, root)?, Single(to, count, datatype));
    let kind = Kind::Reduce(op::reducer(op, datatype)?, root);
    perform(comm, kind, Single(from, count, datatype), output.only_if(is_root), form)
}

#[inline(never)]
fn reduce_all(
    kind: fn(Reducer<u8>) -> Kind,
    [from, to]: [Ptr<u8>; 2],
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let kind = kind(op::reducer(op, datatype)?);
    let is_unused = to.is_null() && matches!(kind, Kind::Exscan(_)) && rooted(comm, 0)?.1;
    perform(
        comm,
        kind,
        Single(from, count, datatype),
        Single(to, count, datatype).only_if(!is_unused),
        form,
    )
}

#[inline]
pub fn allreduce(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    // The call that programs make most often needs none of the general form's lists.
    if let Form::Blocking(_) = form
        && let Some((reducer, size)) = op::native(op, datatype)
        && let Some(len) = count.checked_mul(size).and_then(|len| usize::try_from(len).ok())
        && let Some(mut output) = lend_if_mapped(to, len)
    {
        if let Some(input) = lend_if_mapped(from, len) {
            return Ok(comm::get(comm)?.ranks.allreduce(input, &mut output, reducer)?);
        } else if from.address() == IN_PLACE {
            return Ok(comm::get(comm)?.ranks.allreduce(InPlace, &mut output, reducer)?);
        }
    }
    reduce_all(Kind::Allreduce, [from, to], count, datatype, op, comm, form)
}

pub fn scan(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    reduce_all(Kind::Scan, [from, to], count, datatype, op, comm, form)
}

pub fn exscan(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    reduce_all(Kind::Exscan, [from, to], count, datatype, op, comm, form)
}

fn reduce_and_scatter(
    from: Ptr<u8>,
    to: Ptr<u8>,
    counts: &[i64],
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let size = datatype::get(datatype)?.size;
    let lens = counts.iter().map(|&count| args::count(count).and(args::count(times(count, size)?)));
    let kind = Kind::ReduceScatter(op::reducer(op, datatype)?, lens.collect::<Result<_>>()?);
    let total = counts.iter().fold(0_i64, |total, &count| total.saturating_add(count));
    let own =
        if from.address() == IN_PLACE { total } else { counts[comm::get(comm)?.ranks.rank()] };
    perform(comm, kind, Single(from, total, datatype), Single(to, own, datatype), form)
}

pub fn reduce_scatter(
    from: Ptr<u8>,
    to: Ptr<u8>,
    counts: Integers,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let counts = counts.to_vec(comm::get(comm)?.ranks.size() as i64)?;
    reduce_and_scatter(from, to, &counts, datatype, op, comm, form)
}

pub fn reduce_scatter_block(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let counts = vec![count; comm::get(comm)?.ranks.size()];
    reduce_and_scatter(from, to, &counts, datatype, op, comm, form)
}
