//! Finds the requests of an array that have ended, and blocks until there is one.

use std::ops::Range;
use std::time::{Duration, Instant};

use rankwire::binding::{Locked, Pool, Standing};

use super::handles::{self, Claim, Found, sent};
use super::persistent::resolve;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::environment::is_concurrent;
use crate::error::{Result, fail};
use crate::status::{Outcome, Status};

const NAPS_AFTER: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Wait,
    Test,
    /// As `Test`, but the request stays as it is.
    Look,
}

/// What a look at a request, or at the best of several, has found.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    Inactive,
    Pending,
    /// Only cancelling can end it well.
    Stuck(usize),
    /// It has ended, or a death has interrupted it, which a call reports in the same way.
    Ended(usize),
    /// Its entry's work has to be asked, outside the lock.
    Ready(usize),
    /// It belongs to another worker than the one whose lock is held.
    Elsewhere,
}

/// The program's array of requests, during one call.
pub struct Search {
    requests: Ptr<Handle>,
    mode: Mode,
    /// Taken on need, and kept from one message to the next.
    locked: Option<Locked<'static>>,
    /// Whether a request may have ended behind the last scan's back.
    has_unlocked: bool,
    /// Whether the requests have turned out to belong to several workers.
    is_among_workers: bool,
    alone_since: Option<Instant>,
}

#[inline(always)]
fn needs_lock(handle: Handle) -> bool {
    handle != REQUEST_NULL && sent(handle).is_none()
}

#[inline(always)]
fn look(
    pool: &mut Pool,
    request: Ptr<Handle>,
    index: usize,
    since: &mut Option<Instant>,
) -> Result<Sight> {
    if needs_lock(request.get()?) && !handles::is_in(pool, request.get()?) {
        return Ok(Sight::Elsewhere);
    }
    let handle = resolve(pool, request)?.get()?;
    if handle == REQUEST_NULL {
        return Ok(Sight::Inactive);
    } else if sent(handle).is_some() {
        return Ok(Sight::Ended(index));
    }
    let (pool, awaited, ended) = match handles::find(pool, handle)? {
        Found::Message(message) => (message.pool, message.id, Sight::Ended(index)),
        Found::Claimed => return Ok(Sight::Ready(index)),
        Found::Entry(pool, own, entry) => {
            let awaited = entry.work.pending().and_then(|part| pool.id_of(part));
            (pool, awaited.unwrap_or(own), Sight::Ready(index))
        }
    };
    Ok(match pool.standing(awaited) {
        Standing::Ended => ended,
        Standing::Pending if pool.is_interrupted(awaited) => Sight::Ended(index),
        Standing::Pending if !pool.is_deserted(awaited, since) => Sight::Pending,
        _ => Sight::Stuck(index),
    })
}

#[cold]
fn interruption(message: &handles::Message<'_>) -> Result {
    let text = "a rank has failed that this receive from any source may wait for; it is still \
                pending, so call MPIX_Comm_ack_failed and wait again, or cancel it";
    Err(fail!(X_ERR_PROC_FAILED_PENDING, "{text}").on(message.comm.handle()))
}

/// The first that has ended or is ready. All are stuck, or none counts as such.
#[inline(always)]
fn scan(
    pool: &mut Pool,
    requests: Ptr<Handle>,
    places: Range<usize>,
    since: &mut Option<Instant>,
) -> Result<Sight> {
    let mut best = Sight::Inactive;
    for index in places {
        match (look(pool, requests.at(index), index, since)?, best) {
            (found @ (Sight::Ended(_) | Sight::Ready(_) | Sight::Elsewhere), _) => {
                return Ok(found);
            }
            (found @ Sight::Pending, _) | (found, Sight::Inactive) => best = found,
            _ => {}
        }
    }
    Ok(best)
}

impl Search {
    #[inline(always)]
    pub fn new(requests: Ptr<Handle>, mode: Mode) -> Self {
        Self {
            requests,
            mode,
            locked: None,
            has_unlocked: false,
            is_among_workers: false,
            alone_since: None,
        }
    }

    #[inline(always)]
    fn lock(&mut self, handle: Handle) -> Result<&mut Locked<'static>> {
        if self.locked.as_mut().is_some_and(|locked| !handles::is_in(locked.pool(), handle)) {
            (self.locked, self.has_unlocked) = (None, true);
        }
        match &mut self.locked {
            Some(locked) => Ok(locked),
            vacant => Ok(vacant.insert(handles::lock_for(handle)?)),
        }
    }

    /// Where the handle of an ordinary request lies.
    #[inline(always)]
    fn at(&mut self, index: usize) -> Result<Ptr<Handle>> {
        let request = self.requests.at(index);
        match request.get()? {
            handle if handles::is_persistent(handle) => resolve(self.lock(handle)?.pool(), request),
            _ => Ok(request),
        }
    }

    /// Takes the lock of the first request that has one, and says whether any does.
    #[inline(always)]
    fn lock_for_any(&mut self, places: Range<usize>) -> Result<bool> {
        for index in places {
            let handle = self.requests.at(index).get()?;
            if needs_lock(handle) {
                return self.lock(handle).map(|_| true);
            }
        }
        Ok(false)
    }

    /// Fails if one of the handles is not a request's.
    pub fn check(&mut self, places: Range<usize>) -> Result {
        places.into_iter().try_for_each(|index| match self.at(index)?.get()? {
            handle if !needs_lock(handle) => Ok(()),
            handle => handles::find(self.lock(handle)?.pool(), handle).map(drop),
        })
    }

    /// Makes progress once.
    pub fn poll(&mut self, places: Range<usize>) -> Result {
        if self.lock_for_any(places)? {
            self.locked.as_mut().map(Locked::poll);
        }
        Ok(())
    }

    /// The first request that has ended, without progress. It is never `Ready`.
    #[inline(always)]
    pub fn first_now(&mut self, mut places: Range<usize>) -> Result<Sight> {
        let mut is_any_pending = false;
        while self.lock_for_any(places.clone())? {
            let Some(locked) = &mut self.locked else { break };
            match scan(locked.pool(), self.requests, places.clone(), &mut self.alone_since)? {
                Sight::Ready(index) if self.has_work_ended(index)? => {
                    return Ok(Sight::Ended(index));
                }
                Sight::Ready(index) => (places.start, is_any_pending) = (index + 1, true),
                Sight::Inactive | Sight::Stuck(_) if is_any_pending => return Ok(Sight::Pending),
                Sight::Elsewhere => return self.first_among_workers(places, false),
                found => return Ok(found),
            }
        }
        // What is left is null, or has ended as it was posted.
        let is_sent =
            |&index: &usize| self.requests.at(index).get().is_ok_and(|it| it != REQUEST_NULL);
        let rest = if is_any_pending { Sight::Pending } else { Sight::Inactive };
        Ok(places.find(is_sent).map_or(rest, Sight::Ended))
    }

    /// As `first_now`, for requests of several workers. Each of those is polled first if `polls`.
    #[inline(never)]
    fn first_among_workers(&mut self, places: Range<usize>, polls: bool) -> Result<Sight> {
        let mut best = Sight::Inactive;
        self.is_among_workers = true;
        for index in places {
            let handle = self.requests.at(index).get()?;
            let is_new = |it: &mut Option<Locked<'_>>| {
                it.as_mut().is_none_or(|it| !handles::is_in(it.pool(), handle))
            };
            if polls && needs_lock(handle) && is_new(&mut self.locked) {
                self.give_way();
                self.lock(handle)?.poll();
            }
            match (self.first_now(index..index + 1)?, best) {
                (found @ Sight::Ended(_), _) => return Ok(found),
                (found @ Sight::Pending, _) | (found, Sight::Inactive) => best = found,
                _ => {}
            }
        }
        Ok(best)
    }

    /// As `first_after_progress`. No one lock covers these requests, so it polls and naps.
    #[cold]
    fn await_among_workers(&mut self, places: Range<usize>) -> Result<Sight> {
        let start = Instant::now();
        loop {
            self.give_way();
            match self.first_among_workers(places.clone(), true)? {
                found if self.mode != Mode::Wait => return Ok(found),
                Sight::Stuck(index) => return self.give_up(index).map(|()| Sight::Ended(index)),
                Sight::Pending if start.elapsed() > NAPS_AFTER => {
                    self.give_way();
                    std::thread::sleep(NAP);
                }
                Sight::Pending => {}
                found => return Ok(found),
            }
        }
    }

    #[inline(never)]
    fn has_work_ended(&mut self, index: usize) -> Result<bool> {
        let handle = self.at(index)?.get()?;
        (self.locked, self.has_unlocked) = (None, true);
        Ok(Claim::new(handle)?.work.test())
    }

    /// As `first_now`, after a poll if that is needed, or after as many as a wait needs.
    #[inline(always)]
    pub fn first(&mut self, places: Range<usize>) -> Result<Sight> {
        match self.first_now(places.clone())? {
            found @ (Sight::Ended(_) | Sight::Inactive) => Ok(found),
            found => self.first_after_progress(places, found),
        }
    }

    /// As `first`, once `first_now` has found something else.
    #[inline(never)]
    pub fn first_after_progress(&mut self, places: Range<usize>, mut last: Sight) -> Result<Sight> {
        loop {
            if self.is_among_workers {
                return self.await_among_workers(places);
            }
            let was_unlocked = self.locked.is_none();
            self.lock_for_any(places.clone())?;
            let mut must_scan = was_unlocked | std::mem::take(&mut self.has_unlocked);
            let Self { locked: Some(locked), requests, alone_since, .. } = self else {
                return Ok(Sight::Inactive);
            };
            let mut seen = 0;
            locked.pool().has_news(&mut seen);
            if self.mode != Mode::Wait {
                locked.poll();
                let has_news = must_scan || locked.pool().has_news(&mut seen);
                return if has_news { self.first_now(places) } else { Ok(last) };
            }
            must_scan |= last != Sight::Pending;
            last = locked.wait(|pool| {
                if !(pool.has_news(&mut seen) | must_scan) {
                    return None;
                }
                let found = scan(pool, *requests, places.clone(), alone_since);
                must_scan = matches!(found, Ok(Sight::Stuck(_)));
                // Another thread may yet cancel what is stuck.
                let goes_on = matches!(found, Ok(Sight::Pending))
                    || must_scan && is_concurrent() && !pool.has_one_caller(alone_since);
                (!goes_on).then_some(found)
            })?;
            match last {
                Sight::Elsewhere => self.is_among_workers = true,
                Sight::Ready(index) if !self.has_work_ended(index)? => {}
                Sight::Ready(index) => return Ok(Sight::Ended(index)),
                Sight::Stuck(index) => return self.give_up(index).map(|()| Sight::Ended(index)),
                found => return Ok(found),
            }
        }
    }

    #[cold]
    fn give_up(&mut self, index: usize) -> Result {
        let (handle, mut since) = (self.at(index)?.get()?, self.alone_since);
        if let Found::Message(message) = handles::find(self.lock(handle)?.pool(), handle)? {
            message.give_up(&mut since);
            return Ok(());
        }
        self.locked = None;
        Claim::new(handle)?.work.wait();
        Ok(())
    }

    /// Fails if a request that has been seen as ended is only interrupted.
    pub fn check_not_interrupted(&mut self, index: usize) -> Result {
        let handle = self.at(index)?.get()?;
        if needs_lock(handle)
            && let Found::Message(message) = handles::find(self.lock(handle)?.pool(), handle)?
            && message.pool.is_interrupted(message.id)
        {
            return interruption(&message);
        }
        Ok(())
    }

    /// Follows a test that has found nothing.
    #[inline]
    pub fn give_way(&mut self) {
        self.locked.take().into_iter().for_each(Locked::give_way);
    }

    /// The fast path: ends a message that has succeeded, and says whether the request was one.
    #[inline(always)]
    pub fn end_if_done(&mut self, index: usize, status: Ptr<Status>) -> Result<bool> {
        let request = self.at(index)?;
        let handle = request.get()?;
        if handle == REQUEST_NULL || self.mode == Mode::Look {
            return Ok(false);
        } else if let Some(done) = sent(handle) {
            return done.write(status).and(request.set(REQUEST_NULL)).map(|()| true);
        }
        let Found::Message(message) = handles::find(self.lock(handle)?.pool(), handle)? else {
            return Ok(false);
        };
        let Some(done) = message.take_success() else { return Ok(false) };
        done.write(status).and(request.set(REQUEST_NULL)).map(|()| true)
    }

    /// Gives the outcome of a request that has ended. Unless the call only looks, it is then freed.
    #[inline(always)]
    pub fn end(&mut self, index: usize) -> Result<Outcome> {
        let (request, mode) = (self.at(index)?, self.mode);
        let handle = request.get()?;
        if let Some(status) = sent(handle) {
            request.set(if mode == Mode::Look { handle } else { REQUEST_NULL })?;
            return Ok(Outcome { status, result: Ok(()) });
        }
        if let Found::Message(mut message) = handles::find(self.lock(handle)?.pool(), handle)? {
            if message.pool.is_interrupted(message.id) {
                return Ok(interruption(&message).into());
            }
            let outcome = message.outcome();
            if mode != Mode::Look {
                message.free();
                request.set(REQUEST_NULL)?;
            }
            return Ok(outcome);
        }
        self.end_entry(request)
    }

    #[inline(never)]
    fn end_entry(&mut self, request: Ptr<Handle>) -> Result<Outcome> {
        self.locked = None;
        let mut claim = Claim::new(request.get()?)?;
        let is_kept = self.mode == Mode::Look;
        let mut outcome = if is_kept { claim.work.outcome() } else { claim.work.conclude() };
        outcome.result = outcome.result.map_err(|error| claim.comm.blame(error));
        if !is_kept {
            claim.remove();
            request.set(REQUEST_NULL)?;
        }
        Ok(outcome)
    }
}
