//! The one pool of requests: sends, receives, and the work that the layers above build from them.

use std::ops::{Index, IndexMut};

use crate::engine::Transfer;
use crate::{Buffer, Envelope, Failure, Path, Pattern, Report, Route, Span};

/// Names a request until it is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u32);

impl RequestId {
    /// Its place in the pool, which a later request may get.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// It sends a message.
    Send,
    /// It receives a message.
    Receive,
    /// Work of a layer above, which ends it with [`Engine::complete`](crate::Engine::complete).
    Other,
}

/// Who hears that a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Listener {
    /// Its holder asks.
    Holder,
    /// It is listed by [`Engine::next_watched`](crate::Engine::next_watched).
    Watcher,
    /// This request is listed by [`Engine::next_resumed`](crate::Engine::next_resumed).
    Parent(RequestId),
    /// It is freed.
    Nobody,
}

/// One request.
pub struct Request<A> {
    /// `None` while its place is vacant.
    pub(crate) kind: Option<RequestKind>,
    /// A GPU is still using the buffer.
    pub(crate) gated: bool,
    /// It is a receive that has not matched.
    pub(crate) is_posted: bool,
    /// It is a receive from any source that stays posted when a possible sender dies.
    pub(crate) outlasts_failures: bool,
    /// Its transfer holds a registration.
    pub(crate) is_registered: bool,
    /// Reasons why it cannot end yet: its own protocol, and each token that is out.
    pub(crate) holds: u32,
    /// Counts the requests that have had this place.
    generation: u32,
    next_vacant: u32,
    pub(crate) listener: Listener,
    pub(crate) pattern: Pattern,
    pub(crate) capacity: usize,
    /// For the layer above. It starts as 0.
    pub owner: usize,
    pub(crate) report: Report,
    /// Once a receive has matched, only the bytes that it is to get.
    pub(crate) buffer: Buffer<A>,
    /// Set up only for a message that cannot move at once. The allocation stays with the place.
    transfer: Option<Box<Transfer<A>>>,
}

impl<A: Copy> Request<A> {
    /// What it does.
    #[inline]
    pub fn kind(&self) -> RequestKind {
        self.kind.unwrap_or(RequestKind::Other)
    }

    /// Whether it has ended, so that its buffer is free.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.holds == 0
    }

    /// How a send or a receive has ended. It is complete only once that has happened.
    #[inline]
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The bytes of the buffer that a send or a receive was posted with.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// What a receive asked for.
    #[inline]
    pub fn pattern(&self) -> Pattern {
        self.pattern
    }

    /// What it waits for, if it is a receive that has not matched.
    #[inline]
    pub fn unmatched(&self) -> Option<Pattern> {
        self.is_posted.then_some(self.pattern)
    }

    /// Differs from that of the last 2^32 requests in its place.
    #[inline]
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// Sets up the state of a message that takes several steps.
    pub(crate) fn begin_transfer(&mut self) -> &mut Transfer<A> {
        let transfer = self.transfer.get_or_insert_default();
        **transfer = Transfer::default();
        transfer
    }

    /// Only after [`Self::begin_transfer`].
    #[inline]
    pub(crate) fn transfer(&self) -> &Transfer<A> {
        self.transfer.as_deref().expect("the transfer has begun")
    }

    #[inline]
    pub(crate) fn transfer_mut(&mut self) -> &mut Transfer<A> {
        self.transfer.as_deref_mut().expect("the transfer has begun")
    }

    #[inline]
    pub(crate) fn peer(&self) -> u32 {
        self.report.envelope.peer
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<&Failure> {
        self.report.failure.as_deref()
    }
}

const NO_PLACE: u32 = u32::MAX;

/// All of an engine's requests.
///
/// A request is written field by field where it lies. A vacant place owns nothing that the next
/// request would have to drop.
pub struct Requests<A> {
    places: Vec<Request<A>>,
    first_vacant: u32,
    /// By [`RequestKind`].
    counts: [usize; 3],
    nowhere: Span<A>,
}

impl<A: Copy> Requests<A> {
    pub(crate) fn new(nowhere: Span<A>) -> Self {
        Self { places: Vec::new(), first_vacant: NO_PLACE, counts: [0; 3], nowhere }
    }

    /// Makes a request with one hold.
    #[inline(always)]
    pub(crate) fn insert(&mut self, kind: RequestKind) -> (RequestId, &mut Request<A>) {
        if self.first_vacant as usize >= self.places.len() {
            self.grow();
        }
        let id = RequestId(self.first_vacant);
        let request = &mut self.places[id.index()];
        self.first_vacant = request.next_vacant;
        self.counts[kind as usize] += 1;
        (request.kind, request.gated, request.is_posted) = (Some(kind), false, false);
        request.outlasts_failures = false;
        (request.holds, request.listener, request.owner) = (1, Listener::Holder, 0);
        (id, request)
    }

    #[cold]
    fn grow(&mut self) {
        self.first_vacant = self.places.len() as u32;
        self.places.push(Request {
            kind: None,
            gated: false,
            is_posted: false,
            outlasts_failures: false,
            is_registered: false,
            holds: 0,
            generation: 0,
            next_vacant: NO_PLACE,
            listener: Listener::Holder,
            pattern: Pattern::default(),
            capacity: 0,
            owner: 0,
            report: Report::new(Envelope::default(), 0, Path::small(Route::Ring)),
            buffer: self.nowhere.into(),
            transfer: None,
        });
    }

    /// Frees a request that has ended.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: RequestId) {
        #[cold]
        fn clear<A: Copy>(request: &mut Request<A>) {
            (request.report.failure, request.buffer) = (None, request.buffer.memory().into());
        }
        let request = &mut self.places[id.index()];
        let (Some(kind), 0) = (request.kind.take(), request.holds) else {
            panic!("only a request that has ended is freed");
        };
        self.counts[kind as usize] -= 1;
        request.generation = request.generation.wrapping_add(1);
        request.next_vacant = std::mem::replace(&mut self.first_vacant, id.0);
        if request.report.failure.is_some() || request.buffer.has_layout() {
            clear(request);
        }
    }

    /// How many requests of a kind there are, ended or not.
    #[inline]
    pub fn count(&self, kind: RequestKind) -> usize {
        self.counts[kind as usize]
    }

    /// The request in a place, if there is one.
    #[inline]
    pub fn at(&self, index: usize) -> Option<(RequestId, &Request<A>)> {
        let request = self.places.get(index).filter(|request| request.kind.is_some())?;
        Some((RequestId(index as u32), request))
    }

    /// Every request, in the order of their places.
    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &Request<A>)> {
        (0..self.places.len()).filter_map(|index| self.at(index))
    }
}

impl<A> Index<RequestId> for Requests<A> {
    type Output = Request<A>;

    #[inline(always)]
    fn index(&self, id: RequestId) -> &Request<A> {
        &self.places[id.index()]
    }
}

impl<A> IndexMut<RequestId> for Requests<A> {
    #[inline(always)]
    fn index_mut(&mut self, id: RequestId) -> &mut Request<A> {
        &mut self.places[id.index()]
    }
}
