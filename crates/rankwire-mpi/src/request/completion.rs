//! The wait, test and get-status families.

use smallvec::SmallVec;

use super::Work;
use super::brief::end_briefly;
use super::sleep::Waiter;
use super::table::Claim;
use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::environment::is_concurrent;
use crate::error::{Error, Result};
use crate::status::{Outcome, Status};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Wait,
    Test,
    /// As `Test`, but the request stays as it is.
    Look,
}

/// A few requests cost no allocation.
type List<T> = SmallVec<[T; 8]>;

/// An active request, and its place in the program's array.
struct Active {
    index: usize,
    claim: Claim,
}

impl Active {
    #[inline(always)]
    fn at(requests: Ptr<Handle>, index: usize) -> Result<Option<Self>> {
        let handle = requests.at(index).get()?;
        let claim = if handle == REQUEST_NULL { None } else { Some(Claim::new(handle)?) };
        Ok(claim.filter(|claim| claim.work.is_some()).map(|claim| Self { index, claim }))
    }

    #[inline]
    fn among(first: usize, count: i32, requests: Ptr<Handle>) -> Result<List<Self>> {
        let mut active = List::with_capacity((args::count(count)? - first).min(1 << 16));
        for index in first..count as usize {
            if let Some(it) = Self::at(requests, index)? {
                active.push(it);
            }
        }
        Ok(active)
    }

    #[inline(always)]
    fn work(&mut self) -> &mut Work {
        self.claim.work.as_mut().expect("it is active")
    }

    /// Gives the outcome of a request that has ended.
    #[inline(always)]
    fn end(mut self, requests: Ptr<Handle>, mode: Mode) -> Outcome {
        let mut outcome =
            if mode == Mode::Look { self.work().outcome() } else { self.work().conclude() };
        outcome.result = outcome.result.map_err(|error| self.claim.comm.blame(error));
        if mode != Mode::Look && self.claim.recipe.is_some() {
            self.claim.deactivate();
        } else if mode != Mode::Look {
            self.claim.remove();
            outcome.result = outcome.result.and(requests.at(self.index).set(REQUEST_NULL));
        }
        outcome
    }
}

#[inline(always)]
fn pending(active: &mut [Active]) -> List<&mut dyn rankwire::Pending> {
    let mut all = List::with_capacity(active.len());
    all.extend(active.iter_mut().filter_map(|it| it.work().pending()));
    all
}

/// Makes progress, and gives the place of the first request that has ended.
fn first_ended(active: &mut [Active], mode: Mode) -> Option<usize> {
    rankwire::test_any(&mut pending(active));
    loop {
        let waiter = Waiter::new();
        let found = active.iter_mut().position(|it| {
            it.claim.cancel_if_asked();
            it.work().has_ended()
        });
        if found.is_some() || mode != Mode::Wait {
            return found;
        }
        let (len, mut parts) = (active.len(), pending(active));
        let awaits_generalized = parts.len() < len;
        waiter.block(&mut parts, awaits_generalized);
    }
}

/// Waits in a way that lets another thread cancel.
#[inline(never)]
fn wait_each(active: &mut [Active]) {
    active.chunks_mut(1).for_each(|one| _ = first_ended(one, Mode::Wait));
}

#[inline(always)]
fn wait_all(active: &mut [Active]) {
    if is_concurrent() {
        return wait_each(active);
    }
    rankwire::wait_all(&mut pending(active));
    let others = active.iter_mut().map(Active::work).filter(|it| matches!(it, Work::Other(_)));
    others.for_each(Work::wait);
}

/// Writes the statuses of several requests. If any has failed, each tells its own error.
struct Statuses {
    array: Ptr<Status>,
    failures: Vec<(usize, Error)>,
}

impl Statuses {
    #[inline(always)]
    fn write(&mut self, place: usize, outcome: Outcome) {
        if let Err(error) = outcome.write(self.array.at(place)) {
            self.failures.push((place, error));
        }
    }

    fn finish(self, len: usize) -> Result {
        let Some((_, first)) = self.failures.first() else { return Ok(()) };
        if !self.array.is_null() {
            let set = |place, code| crate::status::status_set_error(self.array.at(place), code);
            (0..len).try_for_each(|place| set(place, SUCCESS))?;
            self.failures
                .iter()
                .try_for_each(|(place, error)| set(*place, error.code("a request")))?;
        }
        let mut error = first.clone();
        error.0.class = ERR_IN_STATUS;
        Err(error)
    }
}

#[inline(always)]
fn one(request: Ptr<Handle>, status: Ptr<Status>, mode: Mode) -> Result<bool> {
    if mode == Mode::Wait && end_briefly(1, request, status) == 1 {
        return Ok(true);
    }
    let Some(mut active) = Active::at(request, 0)? else {
        return Status::write_empty(status).map(|()| true);
    };
    match mode {
        Mode::Wait if is_concurrent() => wait_each(std::slice::from_mut(&mut active)),
        Mode::Wait => active.work().wait(),
        _ if !active.claim.test() => return Ok(false),
        _ => {}
    }
    active.end(request, mode).write(status).map(|()| true)
}

#[inline(always)]
fn all(count: i32, requests: Ptr<Handle>, statuses: Ptr<Status>, mode: Mode) -> Result<bool> {
    let len = args::count(count)?;
    let first = if mode == Mode::Wait { end_briefly(len, requests, statuses) } else { 0 };
    if first == len {
        return Ok(true);
    }
    let mut active = Active::among(first, count, requests)?;
    match mode {
        Mode::Wait => wait_all(&mut active),
        _ if !active.iter_mut().all(|it| it.claim.test()) => return Ok(false),
        _ => {}
    }
    if first + active.len() < len {
        (first..len).try_for_each(|index| Status::write_empty(statuses.at(index)))?;
    }
    let mut statuses = Statuses { array: statuses, failures: Vec::new() };
    active.into_iter().for_each(|it| statuses.write(it.index, it.end(requests, mode)));
    statuses.finish(len).map(|()| true)
}

fn any(
    count: i32,
    requests: Ptr<Handle>,
    index: Ptr<i32>,
    status: Ptr<Status>,
    mode: Mode,
) -> Result<bool> {
    let mut active = Active::among(0, count, requests)?;
    index.set(UNDEFINED)?;
    if active.is_empty() {
        return Status::write_empty(status).map(|()| true);
    }
    let Some(place) = first_ended(&mut active, mode) else { return Ok(false) };
    index.set(active[place].index as i32)?;
    active.swap_remove(place).end(requests, mode).write(status).map(|()| true)
}

fn some(
    count: i32,
    requests: Ptr<Handle>,
    ended: Ptr<i32>,
    indices: Ptr<i32>,
    statuses: Ptr<Status>,
    mode: Mode,
) -> Result {
    let mut active = Active::among(0, count, requests)?;
    if active.is_empty() {
        return ended.set(UNDEFINED);
    }
    ended.check().and(indices.check())?;
    let first = first_ended(&mut active, mode).unwrap_or(active.len());
    if mode == Mode::Wait {
        // The wait took in only the first that had ended.
        rankwire::test_any(&mut pending(&mut active[first..]));
    }
    let (mut statuses, mut len) = (Statuses { array: statuses, failures: Vec::new() }, 0);
    for mut it in active.into_iter().skip(first) {
        if !it.work().has_ended() {
            continue;
        }
        indices.at(len).set(it.index as i32)?;
        statuses.write(len, it.end(requests, mode));
        len += 1;
    }
    ended.set(len as i32).and(statuses.finish(len))
}

/// A request that has failed has ended.
#[inline]
fn flagged(flag: Ptr<i32>, test: impl FnOnce() -> Result<bool>) -> Result {
    flag.set(1)?;
    flag.set(test()?.into())
}

#[inline]
pub fn wait(request: Ptr<Handle>, status: Ptr<Status>) -> Result {
    one(request, status, Mode::Wait).map(drop)
}

pub fn test(request: Ptr<Handle>, flag: Ptr<i32>, status: Ptr<Status>) -> Result {
    flagged(flag, || one(request, status, Mode::Test))
}

pub fn request_get_status(request: Handle, flag: Ptr<i32>, status: Ptr<Status>) -> Result {
    flagged(flag, || Ptr::lend(request, |request| one(request, status, Mode::Look)))
}

pub fn waitall(count: i32, requests: Ptr<Handle>, statuses: Ptr<Status>) -> Result {
    all(count, requests, statuses, Mode::Wait).map(drop)
}

pub fn testall(count: i32, requests: Ptr<Handle>, flag: Ptr<i32>, statuses: Ptr<Status>) -> Result {
    flagged(flag, || all(count, requests, statuses, Mode::Test))
}

pub fn request_get_status_all(
    count: i32,
    requests: Ptr<Handle>,
    flag: Ptr<i32>,
    statuses: Ptr<Status>,
) -> Result {
    flagged(flag, || all(count, requests, statuses, Mode::Look))
}

pub fn waitany(count: i32, requests: Ptr<Handle>, index: Ptr<i32>, status: Ptr<Status>) -> Result {
    any(count, requests, index, status, Mode::Wait).map(drop)
}

pub fn testany(
    count: i32,
    requests: Ptr<Handle>,
    index: Ptr<i32>,
    flag: Ptr<i32>,
    status: Ptr<Status>,
) -> Result {
    flagged(flag, || any(count, requests, index, status, Mode::Test))
}

pub fn request_get_status_any(
    count: i32,
    requests: Ptr<Handle>,
    index: Ptr<i32>,
    flag: Ptr<i32>,
    status: Ptr<Status>,
) -> Result {
    flagged(flag, || any(count, requests, index, status, Mode::Look))
}

pub fn waitsome(
    count: i32,
    requests: Ptr<Handle>,
    ended: Ptr<i32>,
    indices: Ptr<i32>,
    statuses: Ptr<Status>,
) -> Result {
    some(count, requests, ended, indices, statuses, Mode::Wait)
}

pub fn testsome(
    count: i32,
    requests: Ptr<Handle>,
    ended: Ptr<i32>,
    indices: Ptr<i32>,
    statuses: Ptr<Status>,
) -> Result {
    some(count, requests, ended, indices, statuses, Mode::Test)
}

pub fn request_get_status_some(
    count: i32,
    requests: Ptr<Handle>,
    ended: Ptr<i32>,
    indices: Ptr<i32>,
    statuses: Ptr<Status>,
) -> Result {
    some(count, requests, ended, indices, statuses, Mode::Look)
}
