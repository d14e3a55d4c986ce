//! What a binding for another language needs beside the public API: the engine's own requests, so
//! that its handles can be indexes into their pool.
//!
//! This is internal to rankwire's crates, and may change in any release.

use std::time::Instant;

pub use rankwire_core::RequestId;
use rankwire_core::Started;
pub use rankwire_core::collective::Ranges;

pub use crate::collective::neighbours::{NeighbourBlocks, PlannedExchange};
pub use crate::collective::untyped::{CollectiveKind, CollectiveSide};
use crate::p2p::{Call, NONBLOCKING, synchronous};
pub use crate::progress::PLACE_BITS;
pub use crate::progress::Standing;
use crate::progress::{Entered, State, Step};
use crate::request::{Held, RequestState};
use crate::{Buffer, BufferMut, Communicator, Pending, Request, Result, Source, Status, Tag};

/// Lets the collectives of this communicator, and of those made from it, receive less than they
/// have room for, where no data is at risk. The standard forbids that, and other MPIs allow it.
pub fn allow_spare_room(ranks: &Communicator) {
    ranks.context.allows_spare_room.store(true, std::sync::atomic::Ordering::Relaxed);
}

/// Gives the communicators that are made from the world workers of their own, if every rank may call
/// from several threads at once. It is a collective of the world.
pub fn spread_over_workers(world: &Communicator, is_threaded: bool) -> Result<()> {
    world.spread_over_workers(is_threaded.into())
}

/// Names a request, and never a later one in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Its worker, and its place in that one's pool.
    pub index: u32,
    /// Tells it from the other requests that have had that place.
    pub generation: u32,
}

/// The lock of one of a rank's workers. No other call of that rank may be made while it is held.
pub struct Locked<'a>(Entered<'a>);

/// A worker's requests, under its lock.
#[repr(transparent)]
pub struct Pool(State);

impl Pool {
    #[inline(always)]
    fn of(state: &mut State) -> &mut Self {
        // SAFETY: it is a transparent wrapper.
        unsafe { &mut *std::ptr::from_mut(state).cast() }
    }
}

impl<'a> Locked<'a> {
    /// As [`Self::between_posts`], for the worker that a key's index names, if the rank has it.
    #[inline(always)]
    pub fn of_request(ranks: &'a Communicator, index: u32) -> Option<Self> {
        Some(Self(ranks.membership.workers.get((index >> PLACE_BITS) as usize)?.enter()))
    }

    /// Starts the sends that were held back.
    #[inline(always)]
    pub fn flushed(mut self) -> Self {
        self.0.flush();
        self
    }

    /// Takes the lock of a communicator's worker, and leaves held-back sends to share a system call with those that follow.
    #[inline(always)]
    pub fn between_posts(ranks: &'a Communicator) -> Self {
        Self(ranks.context.progress.enter())
    }

    /// Posts a send, and keeps the lock. `None` if it has left at once, and needs no request.
    ///
    /// # Safety
    /// The buffer's memory stays, unchanged, until the request has ended.
    #[inline(always)]
    pub unsafe fn send(
        ranks: &'a Communicator,
        buffer: &impl Buffer,
        to: usize,
        tag: u32,
        is_synchronous: bool,
    ) -> Result<Option<(Self, RequestId)>> {
        let mut loan = buffer.lend_spread();
        let (envelope, loan) = ranks.context.outbound(&mut loan, to, tag)?;
        let mode = if is_synchronous { synchronous(NONBLOCKING) } else { NONBLOCKING };
        let mut locked = Self::between_posts(ranks);
        let worker = &mut locked.0.worker;
        let id = match worker.send(envelope, loan, mode) {
            Started::Request(id) => id,
            // The wait for this request will start what is held back.
            Started::Sent(route) if worker.engine.has_unflushed() => {
                worker.engine.record_sent(envelope, loan.len(), route)
            }
            Started::Sent(_) => return Ok(None),
        };
        Ok(Some((locked, id)))
    }

    /// Posts a receive, and keeps the lock. In a job that outlives ranks, a death does not end one
    /// from any source, but [interrupts](Pool::is_interrupted) it.
    ///
    /// # Safety
    /// The buffer's memory stays, and nothing else uses it, until the request has ended.
    #[inline(always)]
    pub unsafe fn receive(
        ranks: &'a Communicator,
        buffer: &mut impl BufferMut,
        from: Source,
        tag: Tag,
    ) -> Result<(Self, RequestId)> {
        let mut loan = buffer.lend_spread_mut();
        let (pattern, loan) = ranks.context.inbound(&mut loan, from, tag)?;
        let mut locked = Self::between_posts(ranks);
        let worker = &mut locked.0.worker;
        let id = if pattern.source.is_none() && worker.failures.is_some() {
            worker.receive_despite_failures(pattern, loan)
        } else {
            worker.receive(pattern, loan)
        };
        Ok((locked, id))
    }

    /// Starts a collective, and keeps the lock. `None` if it has succeeded at once, and needs no request.
    ///
    /// # Safety
    /// The buffers' memory stays, and is left to the call, until the request has ended.
    #[inline(always)]
    pub unsafe fn collective(
        ranks: &'a Communicator,
        kind: &CollectiveKind,
        sides: [&CollectiveSide; 2],
    ) -> Option<(Self, RequestId)> {
        kind.post(ranks, sides).map(|(entered, id)| (Self(entered), id))
    }

    /// The requests.
    #[inline(always)]
    pub fn pool(&mut self) -> &mut Pool {
        Pool::of(&mut self.0)
    }

    /// Makes progress once, and says whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.0.poll()
    }

    /// Makes progress until `look` finds something. Other threads may take the lock meanwhile.
    #[inline(always)]
    pub fn wait<T>(&mut self, mut look: impl FnMut(&mut Pool) -> Option<T>) -> T {
        self.0.wait(
            #[inline(always)]
            |state| Step::from(look(Pool::of(state))),
        )
    }

    /// Releases the lock after a test that found nothing, and lets others run if they need to.
    #[inline]
    pub fn give_way(self) {
        self.0.give_way(None);
    }
}

impl Pool {
    /// The request with this key and its owner's word, unless it has been freed.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<(RequestId, usize)> {
        let (id, request) =
            self.0.worker.engine.requests().at((key.index ^ self.0.first_key) as usize)?;
        (request.generation() == key.generation).then_some((id, request.owner))
    }

    /// Whether a key's index is one of this worker's.
    #[inline(always)]
    pub fn serves(&self, index: u32) -> bool {
        (index ^ self.0.first_key) >> PLACE_BITS == 0
    }

    /// The key of the request in a place, and its owner's word.
    pub fn at(&self, index: usize) -> Option<(Key, usize)> {
        self.0
            .worker
            .engine
            .requests()
            .at(index ^ self.0.first_key as usize)
            .map(|(id, request)| (self.key(id), request.owner))
    }

    /// The key of a request.
    #[inline(always)]
    pub fn key(&self, id: RequestId) -> Key {
        Key {
            index: id.index() as u32 | self.0.first_key,
            generation: self.0.worker.engine.requests()[id].generation(),
        }
    }

    /// The request that a value of the public API waits for, unless it has ended.
    pub fn id_of(&self, request: &mut dyn Pending) -> Option<RequestId> {
        let mut id = None;
        request.with_request(&mut |place, request_state| {
            id = request_state
                .id()
                .filter(|_| self.serves((place.0.progress.index as u32) << PLACE_BITS));
            true
        });
        id
    }

    /// Whether a request that [`Self::open`] made has yet to be completed.
    pub fn is_open(&self, id: RequestId) -> bool {
        !self.0.worker.engine.requests()[id].has_ended()
    }

    /// Whether any request's standing may have changed since `seen`, which this brings up to date.
    #[inline(always)]
    pub fn has_news(&self, seen: &mut u32) -> bool {
        let endings = self.0.worker.engine.endings();
        (std::mem::replace(seen, endings) != endings) | self.0.worker.is_alone()
    }

    /// How far a request has got.
    #[inline(always)]
    pub fn standing(&mut self, id: RequestId) -> Standing {
        self.0.standing(id)
    }

    /// Whether a request is a receive from any source that no rank is left to send to. `since` is
    /// the wait's to keep.
    #[inline(always)]
    pub fn is_deserted(&self, id: RequestId, since: &mut Option<Instant>) -> bool {
        self.0.is_deserted(id, since)
    }

    /// Whether a request is a receive from any source that is still posted, though a rank that it
    /// may wait for has died and that is not acknowledged.
    #[inline(always)]
    pub fn is_interrupted(&self, id: RequestId) -> bool {
        self.0.worker.engine.is_interrupted(id)
    }

    /// Whether only one thread has ever called, though another has been given some time to.
    pub fn has_one_caller(&self, since: &mut Option<Instant>) -> bool {
        self.0.worker.has_one_caller(since)
    }

    /// The outcome of a request of this communicator that is not pending, and its buffer's bytes.
    #[inline(always)]
    pub fn outcome(&mut self, ranks: &Communicator, id: RequestId) -> (Result<Status>, usize) {
        (self.0.outcome(&ranks.context, id), self.0.worker.engine.requests()[id].capacity())
    }

    /// Makes a request that [`Self::complete`] ends.
    pub fn open(&mut self) -> RequestId {
        self.0.worker.engine.open_request()
    }

    /// Keeps a word with a request. It is 0 in those that the binding has not made.
    #[inline(always)]
    pub fn set_owner(&mut self, id: RequestId, owner: usize) {
        self.0.worker.engine.set_owner(id, owner);
    }

    /// Ends a deserted request with its error, and says whether there is now an outcome to take.
    ///
    /// # Safety
    /// The request is the binding's, here and below. One of the public API relies on its place
    /// until it has seen it end.
    pub unsafe fn give_up(&mut self, id: RequestId, since: &mut Option<Instant>) -> bool {
        self.0.is_over(id, since)
    }

    /// Ends a request that [`Self::open`] made.
    ///
    /// # Safety
    /// As for [`Self::give_up`].
    pub unsafe fn complete(&mut self, id: RequestId) {
        self.0.worker.engine.complete(id);
    }

    /// Cancels a request if it has not matched, and says whether it did. A send learns that later.
    ///
    /// # Safety
    /// As for [`Self::give_up`].
    pub unsafe fn cancel(&mut self, id: RequestId) -> bool {
        self.0.worker.engine.cancel_send(id);
        self.0.cancel(id)
    }

    /// Frees a request of this communicator and gives its status, if it has succeeded.
    ///
    /// # Safety
    /// As for [`Self::give_up`].
    #[inline(always)]
    pub unsafe fn take_success(&mut self, ranks: &Communicator, id: RequestId) -> Option<Status> {
        let request = &self.0.worker.engine.requests()[id];
        (request.has_ended() && request.report().failure.is_none()).then_some(())?;
        if self.0.is_activity(id) {
            return self.0.outcome(&ranks.context, id).ok().inspect(|_| self.0.free(id));
        }
        let status = Call::outcome(&ranks.context, request).ok();
        self.0.worker.engine.free(id);
        status
    }

    /// Frees a request that is not pending.
    ///
    /// # Safety
    /// As for [`Self::give_up`].
    #[inline(always)]
    pub unsafe fn free(&mut self, id: RequestId) {
        self.0.free(id);
    }

    /// Makes a request of this communicator one of the public API, which must not be dropped under the lock.
    ///
    /// # Safety
    /// As for [`Self::give_up`], and the binding uses its id no more.
    pub unsafe fn give_away(&mut self, ranks: &Communicator, id: RequestId) -> Request<()> {
        self.set_owner(id, 0);
        Request::new(Held::new((), false), Some(&ranks.context), RequestState::Posted(id))
    }

    /// Frees a request of this communicator once it has ended.
    ///
    /// # Safety
    /// As for [`Self::give_up`].
    pub unsafe fn free_at_end(&mut self, ranks: &Communicator, id: RequestId) {
        self.set_owner(id, 0);
        // No other communicator may get its id while a receive is posted.
        self.0.adopt(id, Box::new(ranks.clone()));
    }
}
