//! Checks the arguments of collectives, in all their forms.

mod launch;
pub mod neighbours;

use rankwire::binding::{CollectiveKind as Kind, CollectiveSide, Locked};
use rankwire::collective::{IS_ROOT, NOT_THE_ROOT, Reducer};

use self::launch::Collective;
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::datatype::construct::times;
use crate::datatype::predefined::basic;
use crate::error::{Result, ensure};
use crate::memory::{self, Blocks, Region};
use crate::request::{Form, handles};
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
    #[inline(always)]
    fn only_if(self, matters: bool) -> Self {
        if matters { self } else { Ignored }
    }

    /// Its bytes as they lie, unless it needs packing or is invalid.
    #[inline(always)]
    fn dense(self, ranks: i64, may_be_in_place: bool) -> Option<CollectiveSide> {
        let (bytes, ranges) = match self {
            Single(buffer, ..) | Even(buffer, ..) | Varying(buffer, ..) | Typed(buffer, ..)
                if may_be_in_place && buffer.address() == IN_PLACE =>
            {
                return Some(None);
            }
            Single(buffer, count, datatype) => {
                (memory::dense(buffer, count, datatype)?, Default::default())
            }
            Even(buffer, count, datatype) => {
                (memory::dense(buffer, count.checked_mul(ranks)?, datatype)?, Default::default())
            }
            Varying(buffer, counts, offsets, datatype) => {
                let (_, size) = basic(datatype)?;
                memory::dense_blocks(buffer, [counts, offsets], ranks as usize, |_| {
                    Some([size; 2])
                })?
            }
            Typed(buffer, counts, offsets, types) => {
                let sizes_of = |rank| Some([basic(types.at(rank).get().ok()?)?.1, 1]);
                memory::dense_blocks(buffer, [counts, offsets], ranks as usize, sizes_of)?
            }
            Ignored => Default::default(),
        };
        Some(Some((bytes.lend(), ranges)))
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

#[inline(always)]
fn perform(handle: Handle, kind: Kind, input: Side, output: Side, form: Form) -> Result {
    let comm = comm::lend(handle)?;
    let (rank, size) = (comm.ranks.rank(), comm.ranks.remote_size() as i64);
    let (input_in_place, output_in_place) = match kind {
        _ if comm.ranks.is_inter() => {
            let is_scan = matches!(kind, Kind::Scan(_) | Kind::Exscan(_));
            ensure!(!is_scan, ERR_COMM, "an inter-communicator has no scans");
            (false, false)
        }
        Kind::Broadcast { .. } => (false, false),
        Kind::Scatter(root) | Kind::Scatterv(root) => (false, rank == root),
        Kind::Gather(root) | Kind::Gatherv(root) | Kind::Reduce(_, root) => (rank == root, false),
        _ => (true, false),
    };
    if !matches!(form, Form::Persistent(_))
        && let Some(input) = input.dense(size, input_in_place)
        && let Some(output) = output.dense(size, output_in_place)
    {
        let Form::Immediate(request) = form else {
            return Ok(kind.run(&comm.ranks, [&input, &output])?);
        };
        request.check()?;
        // SAFETY: the program leaves its buffers alone until the request has ended.
        return match unsafe { Locked::collective(&comm.ranks, &kind, [&input, &output]) } {
            Some(posted) => handles::publish_message(posted, &comm, request),
            None => handles::publish_sent(0, 0, 0, request),
        };
    }
    perform_on_regions(handle, kind, [(input, input_in_place), (output, output_in_place)], form)
}

#[inline(never)]
fn perform_on_regions(handle: Handle, kind: Kind, sides: [(Side, bool); 2], form: Form) -> Result {
    let comm = comm::get(handle)?;
    let [input, output] = sides.map(|(side, may_be_in_place)| {
        side.blocks(comm.ranks.remote_size() as i64, may_be_in_place)
    });
    let collective = Collective { comm, kind, input: input?, output: output? };
    match form {
        Form::Persistent(request) => {
            request.check().and_then(|()| form.perform(handle, collective.into_persistent()))
        }
        _ => form.perform(handle, collective),
    }
}

/// The root, whether this rank is it, and whether it is one of the ranks that the root serves.
#[inline(always)]
fn rooted(comm: Handle, root: i32) -> Result<(usize, bool, bool)> {
    let comm = comm::lend(comm)?;
    let is_inter = comm.ranks.is_inter();
    match root {
        ROOT if is_inter => Ok((IS_ROOT, true, false)),
        PROC_NULL if is_inter => Ok((NOT_THE_ROOT, false, false)),
        _ => comm.member(root, ERR_ROOT).map(|it| (it, it == comm.ranks.rank() && !is_inter, true)),
    }
}

#[inline(always)]
pub fn barrier(comm: Handle, form: Form) -> Result {
    perform(comm, Kind::Barrier, Ignored, Ignored, form)
}

#[inline(always)]
pub fn bcast(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    root: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let ((root, is_root, is_served), data) = (rooted(comm, root)?, Single(buffer, count, datatype));
    let kind = Kind::Broadcast { root, is_root };
    perform(comm, kind, data.only_if(is_root), data.only_if(is_served && !is_root), form)
}

#[inline(always)]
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
    let (root, is_root, is_served) = rooted(comm, root)?;
    perform(
        comm,
        Kind::Gather(root),
        Single(from, sent, sent_type).only_if(is_served),
        Even(to, count, datatype).only_if(is_root),
        form,
    )
}

#[inline(always)]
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
    let ((root, is_root, is_served), output) =
        (rooted(comm, root)?, Varying(to, counts, offsets, datatype));
    perform(
        comm,
        Kind::Gatherv(root),
        Single(from, sent, sent_type).only_if(is_served),
        output.only_if(is_root),
        form,
    )
}

#[inline(always)]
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
    let ((root, is_root, is_served), input) = (rooted(comm, root)?, Even(from, sent, sent_type));
    perform(
        comm,
        Kind::Scatter(root),
        input.only_if(is_root),
        Single(to, count, datatype).only_if(is_served),
        form,
    )
}

#[inline(always)]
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
    let ((root, is_root, is_served), input) =
        (rooted(comm, root)?, Varying(from, sent, offsets, sent_type));
    perform(
        comm,
        Kind::Scatterv(root),
        input.only_if(is_root),
        Single(to, count, datatype).only_if(is_served),
        form,
    )
}

#[inline(always)]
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

#[inline(always)]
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

#[inline(always)]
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

#[inline(always)]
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

#[inline(always)]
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

/// Makes a reduction's [`Kind`] where it is to lie. Moving a fresh one would stall the CPU.
macro_rules! reducing {
    ($op:expr, $datatype:expr, |$by:ident| $kind:expr) => {
        match op::native($op, $datatype) {
            Some($by) => $kind,
            None => {
                let $by = op::any_reducer($op, $datatype)?;
                $kind
            }
        }
    };
}

#[inline(always)]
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
    let ((root, is_root, is_served), output) = (rooted(comm, root)?, Single(to, count, datatype));
    // The arguments of a rank that takes no part need not be valid.
    let (op, datatype) = if is_root || is_served { (op, datatype) } else { (SUM, INT) };
    let kind = reducing!(op, datatype, |by| Kind::Reduce(by, root));
    perform(
        comm,
        kind,
        Single(from, count, datatype).only_if(is_served),
        output.only_if(is_root),
        form,
    )
}

#[inline(always)]
fn reduce_all(
    kind: fn(Reducer<u8>) -> Kind,
    [from, to]: [Ptr<u8>; 2],
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let kind = reducing!(op, datatype, |by| kind(by));
    let is_unused = to.is_null() && matches!(kind, Kind::Exscan(_)) && rooted(comm, 0)?.1;
    perform(
        comm,
        kind,
        Single(from, count, datatype),
        Single(to, count, datatype).only_if(!is_unused),
        form,
    )
}

#[inline(always)]
pub fn allreduce(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    reduce_all(Kind::Allreduce, [from, to], count, datatype, op, comm, form)
}

#[inline(always)]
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

#[inline(always)]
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

#[inline(always)]
pub fn reduce_scatter(
    from: Ptr<u8>,
    to: Ptr<u8>,
    counts: Integers,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let (ranks, size) = (&comm::lend(comm)?.ranks, datatype::get(datatype)?.size);
    let (mut lens, mut total, mut own) = (smallvec::SmallVec::new(), 0_i64, 0);
    for (rank, count) in counts.iter(ranks.size() as i64)?.enumerate() {
        lens.push(args::count(count).and(args::count(times(count, size)?))?);
        total = total.saturating_add(count);
        own = if rank == ranks.rank() { count } else { own };
    }
    let own = if from.address() == IN_PLACE { total } else { own };
    let kind = reducing!(op, datatype, |by| Kind::ReduceScatter(by, lens));
    perform(comm, kind, Single(from, total, datatype), Single(to, own, datatype), form)
}

#[inline(always)]
pub fn reduce_scatter_block(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let total = times(count, comm::lend(comm)?.ranks.size() as i64)?;
    let output = Single(to, if from.address() == IN_PLACE { total } else { count }, datatype);
    let kind = reducing!(op, datatype, |by| Kind::ReduceScatterBlock(by));
    perform(comm, kind, Single(from, total, datatype), output, form)
}
