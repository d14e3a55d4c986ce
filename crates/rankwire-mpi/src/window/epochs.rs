//! The calls that open, flush and close a window's epochs.

use rankwire::window::raw::Lock;

use super::get;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::group;
use crate::error::{Result, ensure, fail};

/// Assertions only allow short cuts, so most are checked and then ignored.
#[inline(always)]
fn check(assertions: i32, allowed: i32) -> Result {
    ensure!(
        assertions & !allowed == 0,
        ERR_ASSERT,
        "this call does not take the assertions {assertions:#x}"
    );
    Ok(())
}

/// `None` for `MPI_PROC_NULL`.
#[inline(always)]
fn target(rank: i32) -> Result<Option<usize>> {
    ensure!(rank >= 0 || rank == PROC_NULL, ERR_RANK, "there is no rank {rank}");
    Ok(usize::try_from(rank).ok())
}

pub fn win_fence(assertions: i32, window: Handle) -> Result {
    let window = get(window)?;
    check(assertions, MODE_NOSTORE | MODE_NOPUT | MODE_NOPRECEDE | MODE_NOSUCCEED | MODE_NOCHECK)?;
    Ok(window.raw.fence(assertions & MODE_NOSUCCEED != 0)?)
}

pub fn win_lock(kind: i32, rank: i32, assertions: i32, window: Handle) -> Result {
    let window = get(window)?;
    check(assertions, MODE_NOCHECK)?;
    let kind = match kind {
        LOCK_SHARED => Lock::Shared,
        LOCK_EXCLUSIVE => Lock::Exclusive,
        _ => return Err(fail!(ERR_LOCKTYPE, "{kind} is no MPI_LOCK_ value")),
    };
    let Some(rank) = target(rank)? else { return Ok(()) };
    Ok(window.raw.lock(rank, (assertions == 0).then_some(kind))?)
}

pub fn win_unlock(rank: i32, window: Handle) -> Result {
    let window = get(window)?;
    Ok(target(rank)?.map_or(Ok(()), |rank| window.raw.unlock(rank))?)
}

pub fn win_lock_all(assertions: i32, window: Handle) -> Result {
    let window = get(window)?;
    check(assertions, MODE_NOCHECK)?;
    Ok(window.raw.lock_all(assertions == 0)?)
}

pub fn win_unlock_all(window: Handle) -> Result {
    Ok(get(window)?.raw.unlock_all()?)
}

#[inline(always)]
pub fn win_flush(rank: i32, window: Handle) -> Result {
    let window = get(window)?;
    Ok(target(rank)?.map_or(Ok(()), |rank| window.raw.flush(Some(rank)))?)
}

pub fn win_flush_all(window: Handle) -> Result {
    Ok(get(window)?.raw.flush(None)?)
}

#[inline(always)]
pub fn win_flush_local(rank: i32, window: Handle) -> Result {
    let window = get(window)?;
    Ok(target(rank)?.map_or(Ok(()), |rank| window.raw.flush_local(Some(rank)))?)
}

pub fn win_flush_local_all(window: Handle) -> Result {
    Ok(get(window)?.raw.flush_local(None)?)
}

pub fn win_sync(window: Handle) -> Result {
    get(window).map(|window| window.raw.synchronize())
}

pub fn win_post(origins: Handle, assertions: i32, window: Handle) -> Result {
    let window = get(window)?;
    check(assertions, MODE_NOCHECK | MODE_NOSTORE | MODE_NOPUT)?;
    Ok(window.raw.post(&group::get(origins)?)?)
}

pub fn win_start(targets: Handle, assertions: i32, window: Handle) -> Result {
    let window = get(window)?;
    check(assertions, MODE_NOCHECK)?;
    Ok(window.raw.start(&group::get(targets)?)?)
}

pub fn win_complete(window: Handle) -> Result {
    Ok(get(window)?.raw.finish()?)
}

pub fn win_wait(window: Handle) -> Result {
    Ok(get(window)?.raw.end_post(true).map(drop)?)
}

pub fn win_test(window: Handle, flag: Ptr<i32>) -> Result {
    let window = get(window)?;
    flag.check()?;
    flag.set(window.raw.end_post(false)?.into())
}
