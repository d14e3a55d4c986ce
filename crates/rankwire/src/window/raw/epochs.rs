//! Opens and closes the epochs in which a rank may use a window, and completes its operations.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicUsize, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rankwire_core::rma::{Lock, Origin, Ticket, tag};
use rankwire_core::{Failure, Fault};

use super::{Part, RawWindow, hindrance, revocation};
use crate::p2p::error_of;
use crate::progress::{Engine, Purpose, Step, Worker};
use crate::request::Held;
use crate::topology::Group;
use crate::{Error, ErrorKind, Request, Result};

/// A rank's epoch at one part, or at all of them.
mod access {
    pub const NONE: u8 = 0;
    pub const SHARED: u8 = 1;
    pub const EXCLUSIVE: u8 = 2;
    /// The program has promised that no lock conflicts, so none was taken.
    pub const UNCHECKED: u8 = 3;
    pub const STARTED: u8 = 4;
    /// After a fence, which opens an epoch only if operations follow.
    pub const FENCED: u8 = 5;
    pub const FENCED_AND_USED: u8 = 6;
}

const POSTED: u32 = tag::FREE;
const COMPLETED: u32 = tag::FREE + 1;
/// A rank that only has mapped parts to wait for makes progress once in so many calls.
const CALLS_PER_POLL: u32 = 64;

type Notices = Vec<Request<[u8; 0]>>;

/// What a call does about a lock that another rank holds.
#[derive(Clone, Copy)]
enum IfHeld {
    Wait,
    GiveUp,
}

#[derive(Default)]
pub(super) struct Epochs {
    /// The epoch at all parts.
    everywhere: AtomicU8,
    /// How many parts are locked one by one.
    locks: AtomicUsize,
    /// The targets of an epoch that has been started.
    started: Mutex<Option<Vec<usize>>>,
    /// The messages that end an exposure epoch.
    posted: Mutex<Option<Notices>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cold]
fn wrong_epoch(text: &str) -> Error {
    Error::new(ErrorKind::WrongEpoch, text)
}

fn lock_of(access: u8) -> Option<Lock> {
    match access {
        access::SHARED => Some(Lock::Shared),
        access::EXCLUSIVE => Some(Lock::Exclusive),
        _ => None,
    }
}

impl Epochs {
    #[inline(always)]
    fn is_all_locked(&self) -> bool {
        matches!(self.everywhere.load(Relaxed), access::SHARED | access::UNCHECKED)
    }

    fn has_locks(&self) -> bool {
        self.is_all_locked() || self.locks.load(Relaxed) > 0
    }

    /// Fails unless another kind of access epoch can start.
    #[inline]
    fn leave_fence(&self) -> Result<()> {
        match self.everywhere.load(Relaxed) {
            access::NONE => {}
            access::FENCED => self.everywhere.store(access::NONE, Relaxed),
            access::FENCED_AND_USED => {
                return Err(wrong_epoch("operations wait for a fence; call that first"));
            }
            access::STARTED => {
                return Err(wrong_epoch("an epoch has been started; complete it first"));
            }
            _ => return Err(wrong_epoch("all ranks are locked; unlock them first")),
        }
        Ok(())
    }

    fn check_no_locks(&self) -> Result<()> {
        if self.has_locks() {
            Err(wrong_epoch("this rank holds a lock; unlock it first"))
        } else {
            Ok(())
        }
    }

    fn check_not_posted(&self) -> Result<()> {
        let text = "the window has been posted; wait for that epoch first";
        if lock(&self.posted).is_some() { Err(wrong_epoch(text)) } else { Ok(()) }
    }

    pub fn check_closed(&self) -> Result<()> {
        self.check_no_locks().and(self.check_not_posted()).and_then(|()| self.leave_fence())
    }

    /// Whether an operation on a part may start now.
    #[inline(always)]
    pub fn admits(&self, part: &Part) -> bool {
        match self.everywhere.load(Relaxed) {
            access::NONE | access::STARTED => part.access.load(Relaxed) != access::NONE,
            access::FENCED => {
                self.everywhere.store(access::FENCED_AND_USED, Relaxed);
                true
            }
            _ => true,
        }
    }

    /// Fails unless it may.
    #[inline(always)]
    pub fn admit(&self, part: &Part) -> Result<()> {
        let text = "no epoch is open at that rank; call a fence, lock it, or start one";
        if self.admits(part) { Ok(()) } else { Err(wrong_epoch(text)) }
    }

    /// Asks for the shared lock of a part at its first use since all were locked.
    #[inline(always)]
    pub fn lock_late(&self, origin: &mut Origin, peer: u32, part: &Part) {
        if self.everywhere.load(Relaxed) == access::SHARED
            && part.access.load(Relaxed) == access::NONE
        {
            part.access.store(access::SHARED, Relaxed);
            origin.lock(peer, Lock::Shared);
        }
    }
}

impl RawWindow {
    /// Completes this rank's operations, and returns once every rank has. Unless it `is_last`,
    /// operations may follow.
    pub fn fence(&self, is_last: bool) -> Result<()> {
        self.epochs.check_no_locks().and(self.epochs.check_not_posted())?;
        if self.epochs.everywhere.load(Relaxed) == access::STARTED {
            return self.epochs.leave_fence();
        }
        let flushed = self.complete(None, |origin, engine, peer| origin.flush(engine, peer, None));
        self.epochs.everywhere.store(if is_last { access::NONE } else { access::FENCED }, Relaxed);
        self.ranks.barrier().map_err(|error| error.during("fence")).and(flushed)
    }

    /// Opens an epoch at one rank. Without a kind of lock, the program promises that none conflicts.
    #[inline]
    pub fn lock(&self, rank: usize, kind: Option<Lock>) -> Result<()> {
        self.open(rank, kind, IfHeld::Wait).map(drop)
    }

    /// As [`Self::lock`], unless that would wait for another rank's epoch. Says whether it did.
    pub(in crate::window) fn try_lock(&self, rank: usize, kind: Lock) -> Result<bool> {
        self.open(rank, Some(kind), IfHeld::GiveUp)
    }

    #[inline(always)]
    fn open(&self, rank: usize, kind: Option<Lock>, if_held: IfHeld) -> Result<bool> {
        let part = self.part(rank)?;
        self.epochs.leave_fence()?;
        if part.access.load(Relaxed) != access::NONE {
            return Err(wrong_epoch("that rank is locked already; unlock it first"));
        }
        // A lock is asked for along with the first operation, but two must be taken in order.
        if self.sends_messages && kind.is_some() && self.epochs.locks.load(Relaxed) > 0 {
            self.flush(None)?;
        }
        if !kind.map_or(Ok(true), |kind| self.take_lock(rank, part, kind, if_held))? {
            return Ok(false);
        }
        let access = kind.map_or(access::UNCHECKED, |it| {
            if it == Lock::Shared { access::SHARED } else { access::EXCLUSIVE }
        });
        part.access.store(access, Relaxed);
        self.epochs.locks.fetch_add(1, Relaxed);
        Ok(true)
    }

    /// Takes the lock of a rank's part, or asks for it by message. Says whether it did.
    #[inline]
    fn take_lock(&self, rank: usize, part: &Part, kind: Lock, if_held: IfHeld) -> Result<bool> {
        let context = &self.ranks.context;
        let is_own = rank == context.rank;
        match (&part.mapped, if_held) {
            (Some(mapped), _) if mapped.control.try_lock(kind) => Ok(true),
            (Some(_), IfHeld::GiveUp) => Ok(false),
            (Some(mapped), IfHeld::Wait) => self.enter().wait_for(
                || Some(Purpose::Collective("the lock of a window", context.id)),
                |state| match hindrance(&state.worker, context.id) {
                    _ if mapped.control.try_lock(kind) => Step::Done(Ok(true)),
                    Some(error) => Step::Done(Err(error)),
                    None => Step::Polling,
                },
            ),
            (None, IfHeld::GiveUp) if is_own => Ok(self.own.control.try_lock(kind)),
            (None, _) => {
                let peer = context.members.in_job(rank)?;
                self.enter().worker.cells.rw(&self.origin).lock(peer, kind);
                // A rank may touch its own memory as soon as it has the lock.
                if is_own {
                    self.complete(Some(rank), |origin, engine, peer| {
                        origin.flush(engine, peer, None)
                    })?;
                }
                Ok(true)
            }
        }
    }

    /// Completes the operations at a rank, and closes the epoch that [`Self::lock`] opened.
    #[inline]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let (part, access) = self.part(rank).map(|part| (part, part.access.load(Relaxed)))?;
        if matches!(access, access::NONE | access::STARTED) || self.epochs.is_all_locked() {
            return Err(wrong_epoch("that rank is not locked"));
        }
        let outcome =
            match (&part.mapped, lock_of(access)) {
                (Some(mapped), kind) => {
                    kind.map_or_else(|| fence(SeqCst), |kind| mapped.control.unlock(kind));
                    self.give_way(Some(rank))
                }
                (None, kind) => {
                    let arrived = self.await_provider(rank, part);
                    arrived.and(self.complete(Some(rank), |origin, engine, peer| {
                        origin.flush(engine, peer, kind)
                    }))
                }
            };
        part.access.store(access::NONE, Relaxed);
        self.epochs.locks.fetch_sub(1, Relaxed);
        outcome
    }

    /// Opens an epoch at every rank, with shared locks unless the program promises to need none.
    pub fn lock_all(&self, takes_locks: bool) -> Result<()> {
        self.open_all(takes_locks, IfHeld::Wait).map(drop)
    }

    /// As [`Self::try_lock`], for [`Self::lock_all`].
    pub(in crate::window) fn try_lock_all(&self) -> Result<bool> {
        self.open_all(true, IfHeld::GiveUp)
    }

    fn open_all(&self, takes_locks: bool, if_held: IfHeld) -> Result<bool> {
        self.epochs.check_no_locks().and_then(|()| self.epochs.leave_fence())?;
        self.epochs
            .everywhere
            .store(if takes_locks { access::SHARED } else { access::UNCHECKED }, Relaxed);
        for (rank, part) in self.parts.iter().enumerate().filter(|_| takes_locks) {
            if part.mapped.is_some() || rank == self.ranks.rank() {
                let taken = self.take_lock(rank, part, Lock::Shared, if_held);
                if !matches!(taken, Ok(true)) {
                    // A call that fails leaves no epoch open.
                    let _ = self.unlock_all();
                    return taken;
                }
                part.access.store(access::SHARED, Relaxed);
            }
        }
        Ok(true)
    }

    /// Completes all operations, and closes the epoch that [`Self::lock_all`] opened.
    pub fn unlock_all(&self) -> Result<()> {
        if !self.epochs.is_all_locked() {
            return Err(wrong_epoch("the ranks are not all locked"));
        }
        let flushed = self.release(0..self.parts.len()).and(self.flush(None));
        self.epochs.everywhere.store(access::NONE, Relaxed);
        flushed
    }

    /// Closes the locked epoch at a rank, or at all, and gives a request for the targets' answers.
    /// It blocks only for operations whose buffers are still in use.
    pub(in crate::window) fn start_unlock(&self, rank: Option<usize>) -> Request<()> {
        let released = self.release(rank.map_or(0..self.parts.len(), |rank| rank..rank + 1));
        let answers = self.start_flush(None);
        match rank {
            Some(_) => _ = self.epochs.locks.fetch_sub(1, Relaxed),
            None => self.epochs.everywhere.store(access::NONE, Relaxed),
        }
        released.map_or_else(|error| Request::failed(Held::new((), false), error), |()| answers)
    }

    /// Gives up the locks that this rank holds among some ranks. A flush must follow.
    fn release(&self, ranks: Range<usize>) -> Result<()> {
        let (members, mut arrived) = (&self.ranks.context.members, Ok(()));
        for (rank, part) in ranks.clone().zip(&self.parts[ranks]) {
            match (&part.mapped, lock_of(part.access.load(Relaxed))) {
                (_, None) => continue,
                (Some(mapped), Some(kind)) => mapped.control.unlock(kind),
                (None, kind) => {
                    arrived = arrived.and(self.await_provider(rank, part));
                    let Worker { engine, cells, .. } = &mut self.enter().worker;
                    cells.rw(&self.origin).flush(engine, members.in_job(rank)?, kind);
                }
            }
            part.access.store(access::NONE, Relaxed);
        }
        arrived
    }

    #[inline(always)]
    fn check_locked(&self, rank: Option<usize>) -> Result<bool> {
        let part = rank.map(|rank| self.part(rank)).transpose()?;
        let is_locked = self.epochs.is_all_locked()
            || part.map_or_else(
                || self.epochs.has_locks(),
                |it| !matches!(it.access.load(Relaxed), access::NONE | access::STARTED),
            );
        if !is_locked {
            return Err(wrong_epoch("a flush belongs between a lock and its unlock"));
        }
        Ok(part.map_or(self.sends_messages, |part| part.mapped.is_none()))
    }

    /// Returns once the operations at a rank, or at all, have taken effect.
    #[inline(always)]
    pub fn flush(&self, rank: Option<usize>) -> Result<()> {
        if self.check_locked(rank)? {
            return self.complete(rank, |origin, engine, peer| origin.flush(engine, peer, None));
        }
        fence(SeqCst);
        self.give_way(rank)
    }

    /// [`Self::flush`] as a request.
    pub fn start_flush(&self, rank: Option<usize>) -> Request<()> {
        fence(SeqCst);
        let tickets = self.check_locked(rank).and_then(|_| {
            self.tickets(&mut self.enter().worker, rank, |origin, engine, peer| {
                origin.flush(engine, peer, None)
            })
        });
        self.request(Held::new((), false), tickets)
    }

    /// Returns once their buffers are free.
    #[inline(always)]
    pub fn flush_local(&self, rank: Option<usize>) -> Result<()> {
        if self.check_locked(rank)? {
            return self.complete(rank, Origin::flush_local);
        }
        self.give_way(rank)
    }

    /// Orders this rank's own reads and writes of the window with those of the others.
    #[inline(always)]
    pub fn synchronize(&self) {
        fence(SeqCst);
        let _ = self.give_way(None);
    }

    /// Programs spin on these calls until another rank writes, and that rank may need this one.
    /// So that such a loop ends, the calls that poll fail if the window is revoked or `rank` is dead.
    #[inline(always)]
    fn give_way(&self, rank: Option<usize>) -> Result<()> {
        #[inline(never)]
        fn poll(window: &RawWindow, rank: Option<usize>) -> Result<()> {
            let mut entered = window.enter();
            let has_moved = entered.poll();
            if entered.worker.engine.has_trouble() {
                window.check_reachable(&entered.worker.engine, rank)?;
            }
            if !has_moved {
                entered.give_way(None);
            }
            Ok(())
        }
        let calls = self.idle_calls.load(Relaxed).wrapping_add(1);
        self.idle_calls.store(calls, Relaxed);
        if self.server.is_some() || calls.is_multiple_of(CALLS_PER_POLL) {
            return poll(self, rank);
        }
        Ok(())
    }

    /// Fails if the window is revoked, or if a rank, or any of them, is known to be dead.
    #[cold]
    fn check_reachable(&self, engine: &Engine, rank: Option<usize>) -> Result<()> {
        let context = &self.ranks.context;
        if engine.is_revoked(context.id) {
            return Err(revocation());
        }
        let is_meant = |&peer: &u32| rank.is_none_or(|it| context.members.find(it) == Some(peer));
        let dead = engine.failed_members(context.id).into_iter().find(is_meant);
        dead.map_or(Ok(()), |peer| Err(error_of(Failure::Fault(Fault::PeerLost(peer as usize)))))
    }

    pub(super) fn tickets(
        &self,
        Worker { engine, cells, .. }: &mut Worker,
        rank: Option<usize>,
        mut ticket_for: impl FnMut(&mut Origin, &mut Engine, u32) -> Ticket,
    ) -> Result<Vec<Ticket>> {
        let origin = cells.rw(&self.origin);
        let peers = match rank {
            Some(rank) if self.part(rank)?.mapped.is_some() => Vec::new(),
            Some(rank) => vec![self.ranks.context.members.in_job(rank)?],
            None => origin.busy(),
        };
        Ok(peers.into_iter().map(|peer| ticket_for(origin, engine, peer)).collect())
    }

    /// Takes a ticket at a rank, or at each that has operations, and waits for them.
    #[inline(never)]
    pub(super) fn complete(
        &self,
        rank: Option<usize>,
        mut ticket_for: impl FnMut(&mut Origin, &mut Engine, u32) -> Ticket,
    ) -> Result<()> {
        fence(SeqCst);
        if !self.sends_messages {
            return Ok(());
        }
        let mut entered = self.enter();
        let outcome = if let Some(rank) = rank {
            let Worker { engine, cells, .. } = &mut entered.worker;
            let ticket = ticket_for(
                cells.rw(&self.origin),
                engine,
                self.ranks.context.members.in_job(rank)?,
            );
            self.await_tickets(&mut entered, &[ticket])
        } else {
            let tickets = self.tickets(&mut entered.worker, None, ticket_for)?;
            self.await_tickets(&mut entered, &tickets)
        };
        // Nothing may have needed a wait, and others may depend on this rank's polls.
        if self.server.is_some() {
            entered.poll();
        }
        outcome
    }

    fn ranks_in(&self, group: &Group) -> Result<Vec<usize>> {
        let members = &self.ranks.context.members;
        let ranks = group.in_job().map(|rank| members.position(rank).map(|it| it as usize));
        ranks
            .collect::<Option<_>>()
            .ok_or_else(|| Error::invalid("the group has ranks that the window lacks"))
    }

    /// Lets a group of origins start their epochs at this rank.
    pub fn post(&self, origins: &Group) -> Result<()> {
        let origins = self.epochs.check_not_posted().and_then(|()| self.ranks_in(origins))?;
        fence(SeqCst);
        let ends = origins.iter().map(|&rank| self.ranks.irecv([], rank, COMPLETED)).collect();
        *lock(&self.epochs.posted) = Some(ends);
        origins.iter().try_for_each(|&rank| self.ranks.send(&[0_u8; 0], rank, POSTED).map(drop))
    }

    /// Opens an epoch at a group of targets, once each has posted.
    pub fn start(&self, targets: &Group) -> Result<()> {
        self.epochs.check_no_locks().and_then(|()| self.epochs.leave_fence())?;
        let targets = self.ranks_in(targets)?;
        for &rank in &targets {
            self.ranks.recv(&mut [0_u8; 0], rank, POSTED)?;
        }
        targets.iter().for_each(|&rank| self.parts[rank].access.store(access::STARTED, Relaxed));
        *lock(&self.epochs.started) = Some(targets);
        self.epochs.everywhere.store(access::STARTED, Relaxed);
        Ok(())
    }

    /// Completes the operations of that epoch, and tells its targets.
    pub fn finish(&self) -> Result<()> {
        let targets = lock(&self.epochs.started)
            .take()
            .ok_or_else(|| wrong_epoch("no epoch has been started"))?;
        let flushed = self.complete(None, |origin, engine, peer| origin.flush(engine, peer, None));
        self.epochs.everywhere.store(access::NONE, Relaxed);
        targets.iter().for_each(|&rank| self.parts[rank].access.store(access::NONE, Relaxed));
        let tell = |&rank: &usize| self.ranks.send(&[0_u8; 0], rank, COMPLETED).map(drop);
        targets.iter().try_for_each(tell).and(flushed)
    }

    /// Ends the epoch that [`Self::post`] opened, if its origins have finished or the caller
    /// `blocks` until they have. Says whether it has ended.
    pub fn end_post(&self, blocks: bool) -> Result<bool> {
        let mut posted = lock(&self.epochs.posted);
        let ends = posted.as_mut().ok_or_else(|| wrong_epoch("the window has not been posted"))?;
        if !blocks && !crate::test_all(ends) {
            return Ok(false);
        }
        let ends = posted.take().unwrap_or_default();
        drop(posted);
        ends.into_iter().try_for_each(|end| end.wait().map(drop).map_err(|failed| failed.error))?;
        fence(SeqCst);
        Ok(true)
    }
}
