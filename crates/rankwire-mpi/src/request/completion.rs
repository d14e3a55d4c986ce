//! The wait, test and get-status families.

use super::search::{Mode, Search, Sight};
use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::error::{Error, Result};
use crate::status::{Outcome, Status, status_set_error};

/// Writes the statuses of several requests. Each tells its own error, or its success.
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

    #[inline(always)]
    fn finish(self, len: usize) -> Result {
        // Programs read the field after a success too, since MPICH and Open MPI set it.
        if !self.array.is_null() {
            (0..len).try_for_each(|place| status_set_error(self.array.at(place), SUCCESS))?;
        }
        if self.failures.is_empty() { Ok(()) } else { self.tell_failures() }
    }

    #[cold]
    fn tell_failures(self) -> Result {
        let Some((_, first)) = self.failures.first() else { return Ok(()) };
        if !self.array.is_null() {
            let set = |place, code| status_set_error(self.array.at(place), code);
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
fn any(
    len: usize,
    requests: Ptr<Handle>,
    index: Option<Ptr<i32>>,
    status: Ptr<Status>,
    mode: Mode,
) -> Result<bool> {
    let tell = |place| index.map_or(Ok(()), |index| index.set(place));
    let mut search = Search::new(requests, mode);
    if index.is_none() && search.end_if_done(0, status)? {
        return Ok(true);
    }
    tell(UNDEFINED)?;
    match search.first(0..len)? {
        Sight::Ended(place) => tell(place as i32).and(search.end(place)?.write(status))?,
        Sight::Inactive => Status::write_empty(status)?,
        _ => {
            search.give_way();
            return Ok(false);
        }
    }
    Ok(true)
}

#[inline(always)]
fn all(count: i32, requests: Ptr<Handle>, statuses: Ptr<Status>, mode: Mode) -> Result<bool> {
    let (len, mut search) = (args::count(count)?, Search::new(requests, mode));
    if mode != Mode::Wait {
        for index in 0..len {
            if !matches!(search.first(index..index + 1)?, Sight::Ended(_) | Sight::Inactive) {
                search.give_way();
                return Ok(false);
            }
            search.check_not_interrupted(index)?;
        }
    }
    let (mut written, mut is_checked) = (Statuses { array: statuses, failures: Vec::new() }, false);
    for index in 0..len {
        if search.end_if_done(index, statuses.at(index))? {
            continue;
        }
        let mut found = search.first_now(index..index + 1)?;
        if !matches!(found, Sight::Ended(_) | Sight::Inactive) {
            // A bad handle must not hide behind a wait that never ends.
            if !std::mem::replace(&mut is_checked, true) {
                search.check(index + 1..len)?;
            }
            found = search.first_after_progress(index..index + 1, found)?;
        }
        match found {
            Sight::Ended(_) => written.write(index, search.end(index)?),
            _ => Status::write_empty(statuses.at(index))?,
        }
    }
    drop(search);
    written.finish(len).map(|()| true)
}

fn some(
    count: i32,
    requests: Ptr<Handle>,
    ended: Ptr<i32>,
    indices: Ptr<i32>,
    statuses: Ptr<Status>,
    mode: Mode,
) -> Result {
    let (total, mut search) = (args::count(count)?, Search::new(requests, mode));
    ended.check()?;
    search.poll(0..total)?;
    let mut found = search.first(0..total)?;
    if found == Sight::Inactive {
        return ended.set(UNDEFINED);
    }
    let (mut statuses, mut len) = (Statuses { array: statuses, failures: Vec::new() }, 0);
    while let Sight::Ended(index) = found {
        indices.at(len).set(index as i32)?;
        statuses.write(len, search.end(index)?);
        (len, found) = (len + 1, search.first_now(index + 1..total)?);
    }
    if len == 0 {
        search.give_way();
    }
    drop(search);
    ended.set(len as i32).and(statuses.finish(len))
}

/// A request that has failed has ended, unless its error says that it is pending.
#[inline]
fn flagged(flag: Ptr<i32>, test: impl FnOnce() -> Result<bool>) -> Result {
    flag.set(1)?;
    match test() {
        Err(error) if error.0.class == X_ERR_PROC_FAILED_PENDING => flag.set(0).and(Err(error)),
        has_ended => flag.set(has_ended?.into()),
    }
}

#[inline]
pub fn wait(request: Ptr<Handle>, status: Ptr<Status>) -> Result {
    any(1, request, None, status, Mode::Wait).map(drop)
}

pub fn test(request: Ptr<Handle>, flag: Ptr<i32>, status: Ptr<Status>) -> Result {
    flagged(flag, || any(1, request, None, status, Mode::Test))
}

pub fn request_get_status(request: Handle, flag: Ptr<i32>, status: Ptr<Status>) -> Result {
    flagged(flag, || Ptr::lend(request, |request| any(1, request, None, status, Mode::Look)))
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
    any(args::count(count)?, requests, Some(index), status, Mode::Wait).map(drop)
}

pub fn testany(
    count: i32,
    requests: Ptr<Handle>,
    index: Ptr<i32>,
    flag: Ptr<i32>,
    status: Ptr<Status>,
) -> Result {
    flagged(flag, || any(args::count(count)?, requests, Some(index), status, Mode::Test))
}

pub fn request_get_status_any(
    count: i32,
    requests: Ptr<Handle>,
    index: Ptr<i32>,
    flag: Ptr<i32>,
    status: Ptr<Status>,
) -> Result {
    flagged(flag, || any(args::count(count)?, requests, Some(index), status, Mode::Look))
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
