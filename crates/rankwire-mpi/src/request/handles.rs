//! What a request's handle stands for.
//!
//! A handle names a request in the engine's pool, and that request's owner word says the rest. A
//! message or a collective on dense data needs only its communicator there. Anything else has an [`Entry`], or is
//! [`Persistent`].

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use rankwire::binding::{Key, Locked, PLACE_BITS, Pool, RequestId};

use super::persistent::Persistent;
use super::{Origin, Work};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::{self, Comm};
use crate::environment::is_concurrent;
use crate::error::{Error, Result, ensure, fail};
use crate::handlers::NO_COMM;
use crate::registry::{FIRST_SLOT, slot_of};
use crate::status::{Outcome, Status};

/// Marks the handle of a send or a collective that has ended as it was posted. It names no request, and
/// holds the status: 31 bits of tag in its high half, and 13 of rank and 16 of length in its low half.
const SENT: Handle = 1 << 63 | 1 << 29;

/// Marks the handle of a persistent request.
const PERSISTENT: Handle = 1 << 30;

/// Leaves room in a handle for as many sends and receives as the engine allows.
const MOST_REQUESTS: usize = (1 << (PLACE_BITS - 1)) - FIRST_SLOT;
/// Marks the owner word of a [`Slot`].
const HAS_ENTRY: usize = 1;
/// Marks that of a [`Persistent`].
const IS_PERSISTENT: usize = 2;

pub struct Entry {
    pub comm: Origin,
    pub work: Work,
}

struct Slot {
    /// Set only under the lock.
    is_claimed: AtomicBool,
    entry: UnsafeCell<Entry>,
}

/// A request of the program's, while the lock is held.
pub enum Found<'a> {
    Message(Message<'a>),
    /// With the request that stands for it, which is pending while a generalized one is.
    Entry(&'a mut Pool, RequestId, &'a mut Entry),
    /// A call is working on its entry.
    Claimed,
}

/// A send, a receive or a collective that is the engine's request and nothing more.
pub struct Message<'a> {
    pub pool: &'a mut Pool,
    pub id: RequestId,
    pub comm: &'a Comm,
}

/// Generations count down from the top, to stay clear of the stamps of other kinds of handle.
#[inline(always)]
fn handle_of(key: Key) -> Handle {
    (!key.generation as usize) << 32 | (key.index as usize + FIRST_SLOT)
}

#[inline(always)]
fn key_of(handle: Handle) -> Key {
    Key { index: slot_of(handle) as u32, generation: !(handle >> 32) as u32 }
}

/// Gives the program a handle to a send that has ended as it was posted.
#[inline(always)]
pub fn publish_sent(to: usize, tag: u32, len: usize, request: Ptr<Handle>) -> Result {
    if to < 1 << 13 && len < 1 << 16 {
        return request.set(SENT | (tag as Handle) << 32 | to << 16 | len);
    }
    let status = Status::new(to as i32, tag as i32, len);
    super::publish(NO_COMM, Work::Ended(Outcome { status, result: Ok(()) }), request)
}

/// The status of such a send, if the handle is one's.
#[inline(always)]
pub fn sent(handle: Handle) -> Option<Status> {
    let (to, tag) = ((handle >> 16) as i32 & 0x1fff, (handle >> 32) as i32 & i32::MAX);
    (handle & (SENT | 3 << 30) == SENT).then(|| Status::new(to, tag, handle & 0xffff))
}

/// Such handles that have been converted to integers, by a hash. A collision only mixes up the
/// statuses of two sends, which the standard leaves undefined.
static CONVERTED: [AtomicUsize; 1 << 16] = [const { AtomicUsize::new(0) }; 1 << 16];

/// The integer for the handle of such a send, if it is one.
pub fn sent_to_int(handle: Handle) -> Option<i32> {
    sent(handle)?;
    let place = handle % 65_521;
    CONVERTED[place].store(handle, Relaxed);
    Some((SENT | place) as i32)
}

pub fn handle_in(slot: usize) -> Option<Handle> {
    if let Some(converted) = CONVERTED.get(slot.wrapping_add(FIRST_SLOT) ^ SENT as u32 as usize) {
        return Some(converted.load(Relaxed));
    }
    let index = u32::try_from(slot & !PERSISTENT).ok()?;
    let (key, owner) = Locked::of_request(comm::any()?, index)?.pool().at(index as usize)?;
    (owner != 0).then(|| handle_of(key) | slot & PERSISTENT)
}

#[cold]
pub fn invalid(handle: Handle) -> Error {
    fail!(ERR_REQUEST, "the request {handle:#x} is null, has been freed, or was never made")
}

/// Takes the lock in order to find a request.
#[inline(always)]
pub fn lock_for(handle: Handle) -> Result<Locked<'static>> {
    lock_between_posts(handle).map(Locked::flushed)
}

/// As [`lock_for`], for a call that more posts may follow.
#[inline(always)]
pub fn lock_between_posts(handle: Handle) -> Result<Locked<'static>> {
    let index = key_of(handle & !PERSISTENT).index;
    comm::any().and_then(|ranks| Locked::of_request(ranks, index)).ok_or_else(|| invalid(handle))
}

/// Whether a handle names a request of this pool's worker.
#[inline(always)]
pub fn is_in(pool: &Pool, handle: Handle) -> bool {
    pool.serves(key_of(handle & !PERSISTENT).index)
}

#[inline(always)]
fn owned(pool: &Pool, handle: Handle) -> Result<(RequestId, usize)> {
    let is_ordinary = |&(_, owner): &(_, usize)| owner != 0 && owner & IS_PERSISTENT == 0;
    pool.find(key_of(handle)).filter(is_ordinary).ok_or_else(|| invalid(handle))
}

#[inline(always)]
pub fn is_persistent(handle: Handle) -> bool {
    handle & PERSISTENT != 0
}

#[inline(always)]
fn owned_persistent(pool: &Pool, handle: Handle) -> Result<(RequestId, *mut Persistent)> {
    let found = pool.find(key_of(handle - PERSISTENT)).filter(|it| it.1 & IS_PERSISTENT != 0);
    let (id, owner) = found.ok_or_else(|| invalid(handle))?;
    Ok((id, std::ptr::with_exposed_provenance_mut(owner - IS_PERSISTENT)))
}

/// The request of a handle that [is persistent](is_persistent), for the length of one call.
#[inline(always)]
pub fn persistent<'call>(pool: &Pool, handle: Handle) -> Result<&'call Persistent> {
    // SAFETY: it lives until the program frees it, which it may not do during another call on it.
    owned_persistent(pool, handle).map(|(_, persistent)| unsafe { &*persistent })
}

pub fn insert_persistent(persistent: Box<Persistent>) -> Result<Handle> {
    let origin = persistent.comm.clone();
    let owner = || Box::into_raw(persistent).expose_provenance() + IS_PERSISTENT;
    Ok(open(&origin, owner, false)? | PERSISTENT)
}

pub fn remove_persistent(handle: Handle) -> Result<Box<Persistent>> {
    let mut locked = lock_for(handle)?;
    let (id, persistent) = owned_persistent(locked.pool(), handle)?;
    // SAFETY: the request is ours, and with it goes the last way to the box.
    unsafe {
        locked.pool().free(id);
        Ok(Box::from_raw(persistent))
    }
}

#[inline(always)]
fn slot_at(owner: usize) -> Option<*mut Slot> {
    (owner & HAS_ENTRY != 0).then(|| std::ptr::with_exposed_provenance_mut(owner - HAS_ENTRY))
}

#[inline(always)]
pub fn find(pool: &mut Pool, handle: Handle) -> Result<Found<'_>> {
    let (id, owner) = owned(pool, handle)?;
    // SAFETY: a slot lives as long as its request, and nobody can claim it while the lock is held.
    // A communicator is kept while it has messages.
    Ok(unsafe {
        match slot_at(owner).map(|slot| &*slot) {
            None => {
                let comm = &*std::ptr::with_exposed_provenance(owner);
                Found::Message(Message { pool, id, comm })
            }
            Some(slot) if slot.is_claimed.load(Acquire) => Found::Claimed,
            Some(slot) => Found::Entry(pool, id, &mut *slot.entry.get()),
        }
    })
}

/// Gives the program a handle to a message that has just been posted on a communicator.
#[inline(always)]
pub fn publish_message(
    (mut locked, id): (Locked<'_>, RequestId),
    comm: &Comm,
    request: Ptr<Handle>,
) -> Result {
    let pool = locked.pool();
    pool.set_owner(id, std::ptr::from_ref(comm).expose_provenance());
    comm.count_messages(1);
    request.set(handle_of(pool.key(id)))
}

impl Message<'_> {
    /// The outcome, once it is not pending.
    #[inline(always)]
    pub fn outcome(&mut self) -> Outcome {
        let (ended, room) = self.pool.outcome(&self.comm.ranks, self.id);
        let mut outcome = Outcome::of(ended.as_ref().copied(), room);
        outcome.result = outcome.result.map_err(|error| error.on(self.comm.handle()));
        outcome
    }

    /// Frees it and gives its status, if it has succeeded.
    #[inline(always)]
    pub fn take_success(self) -> Option<Status> {
        // SAFETY: it is ours.
        let status = unsafe { self.pool.take_success(&self.comm.ranks, self.id) }?;
        self.comm.count_messages(-1);
        Some(Status::of(status, usize::MAX))
    }

    /// Frees it, once it is not pending.
    #[inline(always)]
    pub fn free(self) {
        // SAFETY: it is ours.
        unsafe { self.pool.free(self.id) };
        self.comm.count_messages(-1);
    }

    pub fn free_at_end(self) {
        // SAFETY: it is ours.
        unsafe { self.pool.free_at_end(&self.comm.ranks, self.id) };
        self.comm.count_messages(-1);
    }

    pub fn cancel(self) {
        // SAFETY: it is ours.
        unsafe { self.pool.cancel(self.id) };
    }

    /// Lets it fail, since nothing can end it any more.
    pub fn give_up(self, alone_since: &mut Option<std::time::Instant>) {
        // SAFETY: it is ours.
        unsafe { self.pool.give_up(self.id, alone_since) };
    }
}

/// Frees the handle of a collective that has just been started, and gives what it stood for.
pub fn take_collective(handle: Handle) -> Result<Entry> {
    if sent(handle).is_some() {
        return Ok(Entry { comm: NO_COMM.into(), work: Work::Ended(Outcome::EMPTY) });
    }
    let mut locked = lock_for(handle)?;
    let Found::Message(Message { pool, id, comm }) = find(locked.pool(), handle)? else {
        drop(locked);
        return Claim::new(handle).map(Claim::remove);
    };
    // SAFETY: it is ours, and its handle is void from now on.
    let (request, origin) = (unsafe { pool.give_away(&comm.ranks, id) }, comm.handle());
    comm.count_messages(-1);
    drop(locked);
    Ok(Entry { comm: origin.into(), work: Work::running(request, None, Default::default()) })
}

/// Makes a request. One that `is_open` is pending until [`complete`].
pub fn insert(entry: Entry, is_open: bool) -> Result<Handle> {
    let origin = entry.comm.clone();
    let slot = Box::new(Slot { is_claimed: false.into(), entry: entry.into() });
    open(&origin, || Box::into_raw(slot).expose_provenance() + HAS_ENTRY, is_open)
}

/// Makes a request at the worker of a communicator.
fn open(comm: &Origin, owner: impl FnOnce() -> usize, is_open: bool) -> Result<Handle> {
    let mut locked = Locked::between_posts(comm.ranks().ok_or_else(comm::not_running)?);
    let (id, pool) = (locked.pool().open(), locked.pool());
    if id.index() >= MOST_REQUESTS {
        // SAFETY: it is ours.
        unsafe {
            pool.complete(id);
            pool.free(id);
        }
        drop(locked);
        return Err(fail!(ERR_OTHER, "{MOST_REQUESTS} requests are the limit; free some first"));
    }
    pool.set_owner(id, owner());
    if !is_open {
        // SAFETY: it is ours.
        unsafe { pool.complete(id) };
    }
    Ok(handle_of(pool.key(id)))
}

pub fn is_open(handle: Handle) -> bool {
    lock_for(handle).is_ok_and(|mut locked| {
        let pool = locked.pool();
        owned(pool, handle).is_ok_and(|(id, owner)| slot_at(owner).is_some() && pool.is_open(id))
    })
}

/// Ends a request that was made open.
pub fn complete(handle: Handle) -> Result {
    let mut locked = lock_for(handle)?;
    let (id, owner) = owned(locked.pool(), handle)?;
    let is_open = slot_at(owner).is_some() && locked.pool().is_open(id);
    ensure!(is_open, ERR_REQUEST, "{handle:#x} is not an incomplete generalized request");
    // SAFETY: it is ours.
    unsafe { locked.pool().complete(id) };
    Ok(())
}

/// The sole use of an entry, outside the lock. No thread blocks while it has one.
pub struct Claim {
    slot: *mut Slot,
    id: RequestId,
    handle: Handle,
}

impl Claim {
    /// For a handle that is known to have had an entry.
    pub fn new(handle: Handle) -> Result<Self> {
        loop {
            let mut locked = lock_between_posts(handle)?;
            let (id, owner) = owned(locked.pool(), handle)?;
            let slot = slot_at(owner).ok_or_else(|| invalid(handle))?;
            // SAFETY: a slot lives as long as its request.
            let is_claimed = unsafe { &(*slot).is_claimed };
            if !is_claimed.load(Acquire) {
                is_claimed.store(true, Relaxed);
                return Ok(Self { slot, id, handle });
            }
            drop(locked);
            ensure!(is_concurrent(), ERR_REQUEST, "a request's callback may not use that request");
            std::thread::yield_now();
        }
    }

    /// Frees the request, which is not open.
    pub fn remove(self) -> Entry {
        let this = std::mem::ManuallyDrop::new(self);
        let Ok(mut locked) = lock_between_posts(this.handle) else { unreachable!("it was found") };
        // SAFETY: the request is ours, and with it goes the last way to the slot.
        unsafe {
            locked.pool().free(this.id);
            drop(locked);
            Box::from_raw(this.slot).entry.into_inner()
        }
    }
}

impl Deref for Claim {
    type Target = Entry;

    #[inline]
    fn deref(&self) -> &Entry {
        // SAFETY: this is the slot's one claim.
        unsafe { &*(*self.slot).entry.get() }
    }
}

impl DerefMut for Claim {
    #[inline]
    fn deref_mut(&mut self) -> &mut Entry {
        // SAFETY: this is the slot's one claim.
        unsafe { &mut *(*self.slot).entry.get() }
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: only `remove` frees a claimed slot.
        unsafe { (*self.slot).is_claimed.store(false, Release) };
    }
}
