//! Puts, gets and accumulates, with and without requests.

use rankwire::RawBuffer;
use rankwire::layout::LaidOut;
use rankwire::window::raw::{Place, Rule, Run, Update, laid_out};

use super::Win;
use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::datatype::{self, predefined, too_large};
use crate::error::{Result, ensure, fail};
use crate::memory::{self, Bytes, Delivery, Region};
use crate::op;
use crate::request::{self, Work};
use crate::status::Outcome;

/// A buffer as the program names it.
type Items = (Ptr<u8>, i64, Handle);

/// The target's side of an operation, as the program names it: its rank, displacement and items.
type Remote = (i32, i64, i64, Handle);

impl Win {
    /// The rank and the bytes of a target. `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    fn resolve(
        &self,
        (rank, displacement, count, datatype): Remote,
    ) -> Result<Option<(usize, Place)>> {
        let count = args::count(count)?;
        if rank == PROC_NULL {
            return Ok(None);
        }
        ensure!(rank >= 0, ERR_RANK, "there is no rank {rank}");
        ensure!(displacement >= 0, ERR_DISP, "the displacement {displacement} is negative");
        let offset = (displacement as usize).saturating_mul(self.raw.extent(rank as usize)?.1);
        let place = match predefined::basic(datatype) {
            Some((_, size)) => {
                Place::run(offset, count.checked_mul(size as usize).ok_or_else(too_large)?)
            }
            None => place_of(offset, count, datatype)?,
        };
        Ok(Some((rank as usize, place)))
    }

    /// The bytes of a target, if they are mapped and the buffer is like items in host memory.
    #[inline(always)]
    fn run(&self, items: Items, remote: Remote) -> Option<(Run<'_>, usize)> {
        let (_, size) = predefined::basic(remote.3)?;
        let len = usize::try_from(remote.2).ok()?.checked_mul(size as usize)?;
        let run = self.raw.run(remote.0 as usize, usize::try_from(remote.1).ok()?, len)?;
        is_like(items, remote, len).then_some((run, len))
    }

    /// Gives the program a request for the operations so far at a rank.
    fn publish(&self, rank: i32, request: Ptr<Handle>) -> Result {
        let work = match usize::try_from(rank) {
            Ok(rank) => {
                Work::running(self.raw.start_awaiting_buffers(rank), None, Delivery::default())
            }
            Err(_) => Work::Ended(Outcome::EMPTY),
        };
        let window = self.handle.load(std::sync::atomic::Ordering::Relaxed);
        request::publish(self.parent.on_behalf_of(window), work, request)
    }
}

/// Whether a buffer is the target's `len` bytes of items, in host memory.
#[inline(always)]
fn is_like((buffer, count, datatype): Items, remote: Remote, len: usize) -> bool {
    (count, datatype) == (remote.2, remote.3) && memory::is_on_host(buffer, len)
}

#[inline(never)]
fn place_of(offset: usize, count: usize, datatype: Handle) -> Result<Place> {
    let datatype =
        datatype::get(if count == 0 && datatype == DATATYPE_NULL { BYTE } else { datatype })?;
    let is_committed = datatype.is_committed.load(std::sync::atomic::Ordering::Relaxed);
    ensure!(is_committed, ERR_TYPE, "the datatype is not committed; call MPI_Type_commit");
    let len = count.checked_mul(datatype.size as usize).ok_or_else(too_large)?;
    if datatype.is_dense_for(count as i64) {
        return Ok(Place::run(
            offset.checked_add_signed(datatype.true_lb as isize).unwrap_or(usize::MAX),
            len,
        ));
    }
    let too_deep = || {
        fail!(ERR_TYPE, "a target's datatype may have 32 levels with gaps; list its blocks instead")
    };
    let layout = &datatype.shape().ok_or_else(too_deep)?.layout;
    let offset = isize::try_from(offset)
        .map_err(|_| fail!(ERR_RMA_RANGE, "the displacement is beyond any memory"))?;
    Ok(if count == 1 {
        laid_out(layout, offset)
    } else {
        laid_out(&layout.repeat(count)?, offset)
    }?)
}

/// An origin's buffer with a layout. Items that span several kinds of memory are packed first.
struct Local {
    buffer: LaidOut<RawBuffer>,
    /// Its bytes, without gaps.
    len: usize,
    /// The packed copy, and the items that it stands for.
    packed: Option<(Bytes, Region)>,
}

impl Local {
    fn new((buffer, count, datatype): Items) -> Result<Self> {
        let region = Region::new(buffer, count, datatype)?;
        let len = region.len();
        if let Some(spread) = region.spread().filter(|_| len > 0) {
            return Ok(Self { buffer: spread.buffer, len, packed: None });
        }
        let bytes = region.snapshot()?;
        let layout = rankwire::layout::Layout::of::<u8>().repeat(bytes.len())?;
        Ok(Self {
            buffer: LaidOut::new(bytes.clone().lend(), &layout),
            len,
            packed: Some((bytes, region)),
        })
    }

    /// Waits for the operation if it uses a packed copy, which it then unpacks if that `is_written`.
    fn finish(self, window: &Win, rank: usize, is_written: bool) -> Result {
        let Some((bytes, region)) = self.packed else { return Ok(()) };
        window.raw.await_buffers(rank)?;
        if is_written { region.write(&bytes) } else { Ok(()) }
    }
}

/// A target may have room to spare, as a receive may.
#[inline(always)]
fn fitted(mut place: Place, len: usize) -> Place {
    place.len = place.len.min(len);
    place
}

#[inline(never)]
fn transfer_with_gaps(
    window: &Win,
    items: Items,
    rank: usize,
    place: Place,
    is_get: bool,
) -> Result {
    let mut local = Local::new(items)?;
    // SAFETY: the program keeps its memory until the operation has ended, and `finish` keeps a copy.
    unsafe {
        match is_get {
            true => window.raw.get(&mut local.buffer, rank, &place)?,
            false => window.raw.put(&local.buffer, rank, &fitted(place, local.len))?,
        }
    }
    local.finish(window, rank, is_get)
}

#[inline(always)]
pub fn put(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    window: Handle,
) -> Result {
    let window = super::get(window)?;
    let (items, remote) =
        ((buffer, count, datatype), (rank, displacement, target_count, target_type));
    let Some((run, _)) = window.run(items, remote) else { return put_any(window, items, remote) };
    // SAFETY: the program lends that much host memory.
    unsafe { run.put(buffer.address()) };
    Ok(())
}

#[inline(never)]
fn put_any(window: &Win, (buffer, count, datatype): Items, remote: Remote) -> Result {
    let Some((rank, place)) = window.resolve(remote)? else {
        return Ok(());
    };
    let Some(bytes) = memory::dense(buffer, count, datatype) else {
        return transfer_with_gaps(window, (buffer, count, datatype), rank, place, false);
    };
    let place = fitted(place, bytes.len());
    // SAFETY: the program keeps its memory until the operation has ended.
    Ok(unsafe { window.raw.put(&bytes.lend(), rank, &place) }?)
}

#[inline(always)]
pub fn get(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    window: Handle,
) -> Result {
    let window = super::get(window)?;
    let (items, remote) =
        ((buffer, count, datatype), (rank, displacement, target_count, target_type));
    let Some((run, _)) = window.run(items, remote) else { return get_any(window, items, remote) };
    // SAFETY: the program lends that much host memory.
    unsafe { run.get(buffer.address()) };
    Ok(())
}

#[inline(never)]
fn get_any(window: &Win, (buffer, count, datatype): Items, remote: Remote) -> Result {
    let Some((rank, place)) = window.resolve(remote)? else {
        return Ok(());
    };
    let Some(bytes) = memory::dense(buffer, count, datatype) else {
        return transfer_with_gaps(window, (buffer, count, datatype), rank, place, true);
    };
    // SAFETY: the program keeps its memory until the operation has ended.
    Ok(unsafe { window.raw.get(&mut bytes.part(0, place.len).lend(), rank, &place) }?)
}

#[inline(always)]
fn update(
    window: Handle,
    operand: Items,
    old: Option<Items>,
    remote: Remote,
    op: Handle,
) -> Result {
    let window = super::get(window)?;
    ensure!(op != NO_OP || old.is_some(), ERR_OP, "MPI_NO_OP is only for calls that fetch");
    if let Some((run, len)) = window.run(old.unwrap_or(operand), remote)
        && (op == NO_OP || old.is_none() || is_like(operand, remote, len))
        && let Some(change) = op::change(op, remote.3)
        // SAFETY: the program lends that much host memory.
        && unsafe { run.update(change, operand.0.address(), old.map(|it| it.0.address())) }
    {
        return Ok(());
    }
    update_any(window, operand, old, remote, op)
}

#[inline(never)]
fn update_any(
    window: &Win,
    operand: Items,
    old: Option<Items>,
    remote: Remote,
    op: Handle,
) -> Result {
    let Some((rank, place)) = window.resolve(remote)? else { return op::check_for_windows(op) };
    let update = match place.len {
        0 => Update { rule: Rule::Replace, element: 1 },
        _ => op::update(op, remote.3)?,
    };
    let operand = if op == NO_OP { (operand.0, 0, BYTE) } else { operand };
    let dense = |(buffer, count, datatype): Items| memory::dense(buffer, count, datatype);
    let (Some(from), to @ (None | Some(Some(_)))) = (dense(operand), old.map(dense)) else {
        return update_with_gaps(window, update, operand, old, (rank, place));
    };
    let place = if op == NO_OP { place } else { fitted(place, from.len()) };
    let mut to = to.flatten().map(|bytes| bytes.part(0, place.len).lend());
    // SAFETY: the program keeps its memory until the operation has ended.
    Ok(unsafe { window.raw.accumulate(update, &from.lend(), to.as_mut(), rank, &place) }?)
}

#[inline(never)]
fn update_with_gaps(
    window: &Win,
    update: Update,
    operand: Items,
    old: Option<Items>,
    (rank, place): (usize, Place),
) -> Result {
    let (from, mut to) = (Local::new(operand)?, old.map(Local::new).transpose()?);
    // SAFETY: the program keeps its memory until the operation has ended, and `finish` keeps a copy.
    unsafe {
        window.raw.accumulate(
            update,
            &from.buffer,
            to.as_mut().map(|it| &mut it.buffer),
            rank,
            &place,
        )
    }?;
    from.finish(window, rank, false).and(to.map_or(Ok(()), |to| to.finish(window, rank, true)))
}

#[inline(always)]
pub fn accumulate(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    op: Handle,
    window: Handle,
) -> Result {
    update(
        window,
        (buffer, count, datatype),
        None,
        (rank, displacement, target_count, target_type),
        op,
    )
}

pub fn get_accumulate(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    old: Ptr<u8>,
    old_count: i64,
    old_type: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    op: Handle,
    window: Handle,
) -> Result {
    let remote = (rank, displacement, target_count, target_type);
    update(window, (buffer, count, datatype), Some((old, old_count, old_type)), remote, op)
}

#[inline(always)]
pub fn fetch_and_op(
    operand: Ptr<u8>,
    old: Ptr<u8>,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    op: Handle,
    window: Handle,
) -> Result {
    update(
        window,
        (operand, 1, datatype),
        Some((old, 1, datatype)),
        (rank, displacement, 1, datatype),
        op,
    )
}

pub fn compare_and_swap(
    new: Ptr<u8>,
    expected: Ptr<u8>,
    old: Ptr<u8>,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    window: Handle,
) -> Result {
    let window = super::get(window)?;
    use predefined::Class::{Bytes as Untyped, Logical, Signed, Unsigned};
    let Some((Signed | Unsigned | Logical | Untyped, size @ ..=16)) = predefined::basic(datatype)
    else {
        return Err(fail!(ERR_TYPE, "a compare-and-swap takes an integer, a logical or a byte"));
    };
    let size = size as usize;
    let Some((rank, place)) = window.resolve((rank, displacement, 1, datatype))? else {
        return Ok(());
    };
    let (mut both, update) =
        ([0_u8; 32], Update { rule: Rule::CompareAndSwap, element: size as u16 });
    for (value, half) in [new, expected].into_iter().zip(both.chunks_mut(size)) {
        memory::read_basic(value, half)?;
    }
    let mut old = Region::new(old, 1, datatype)?.dense().map(Bytes::lend);
    // SAFETY: so short an operand is copied at once, and the program keeps `old`.
    Ok(unsafe { window.raw.accumulate(update, &both[..2 * size], old.as_mut(), rank, &place) }?)
}

pub fn rput(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    window: Handle,
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    put(buffer, count, datatype, rank, displacement, target_count, target_type, window)?;
    super::get(window)?.publish(rank, request)
}

pub fn rget(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    window: Handle,
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    get(buffer, count, datatype, rank, displacement, target_count, target_type, window)?;
    super::get(window)?.publish(rank, request)
}

pub fn raccumulate(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    op: Handle,
    window: Handle,
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    accumulate(buffer, count, datatype, rank, displacement, target_count, target_type, op, window)?;
    super::get(window)?.publish(rank, request)
}

pub fn rget_accumulate(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    old: Ptr<u8>,
    old_count: i64,
    old_type: Handle,
    rank: i32,
    displacement: i64,
    target_count: i64,
    target_type: Handle,
    op: Handle,
    window: Handle,
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    get_accumulate(
        buffer,
        count,
        datatype,
        old,
        old_count,
        old_type,
        rank,
        displacement,
        target_count,
        target_type,
        op,
        window,
    )?;
    super::get(window)?.publish(rank, request)
}
