//! One rank's protocol state. The layer above posts requests and calls [`Engine::progress`].
//!
//! Frames to a peer leave through one queue in the order they were posted, so a small host message
//! cannot overtake a GPU message that is still being packed.

mod access;
mod agreement;
mod arrivals;
mod backlog;
mod cancelling;
mod closing;
mod completion;
mod config;
mod copying;
mod delivery;
mod endpoint;
mod fragments;
mod frames;
mod gated;
mod inventory;
mod lending;
mod loss;
mod notices;
mod observer;
mod other_jobs;
mod outbox;
mod progress;
mod receiving;
mod revocation;
mod sending;
mod serving;
mod token;
mod transfer;

use std::collections::VecDeque;

use slab::Slab;

pub use self::agreement::Vote;
use self::arrivals::Arrivals;
use self::backlog::Backlog;
pub use self::config::Config;
use self::copying::Group;
pub use self::endpoint::Links;
use self::endpoint::{Endpoint, Endpoints};
use self::fragments::FragmentState;
pub use self::inventory::Holdings;
use self::loss::Recovery;
pub use self::loss::Roster;
pub use self::observer::Observer;
pub use self::receiving::Claimed;
pub use self::sending::{SendMode, Started};
use self::serving::Served;
use self::token::Purpose;
pub(crate) use self::transfer::Transfer;
use crate::credit::Budget;
use crate::matcher::PostedReceives;
use crate::staging::Staging;
use crate::{
    Buffer, Copier, Failure, Fault, Limits, Offer, Plan, Registration, RequestId, RequestKind,
    Requests, Span, Stats, Token, Transport, plan,
};

/// What the engine keeps for each transport.
struct Link {
    takes_layouts: bool,
    staging: Option<Registration>,
}

/// One rank's requests, matcher, flow control and transfers.
pub struct Engine<A> {
    // Dropped before the copier, whose staging memory they may still use.
    transports: Box<[Box<dyn Transport<A>>]>,
    copier: Option<Box<dyn Copier<A>>>,
    links: Vec<Link>,
    config: Config,
    /// Stands in for the buffer of a message that is discarded.
    nowhere: Span<A>,

    requests: Requests<A>,
    /// The sends and receives that have not ended.
    unfinished: usize,
    endings: u32,
    watched: Vec<RequestId>,
    resumed: Vec<RequestId>,
    served: Vec<Served>,
    /// Posts take the fast path while fewer of their kind are pending. 0 closes it.
    fast_path_limit: usize,

    endpoints: Endpoints,
    budget: Budget,
    posted: PostedReceives,
    arrivals: Arrivals,
    backlog: Backlog,
    fragments: Slab<FragmentState<A>>,
    /// Small offers with the tick at which each was made.
    impatient: VecDeque<(RequestId, Offer, u64)>,
    ticks: u64,
    /// The small host messages that are still to go eagerly, after a single copy came to nothing.
    /// It covers all peers, since a rank that has run ahead of one has mostly run ahead of others.
    back_off: u32,

    staging: Option<Staging<A>>,
    /// Where a small laid-out host message is packed.
    scratch: Vec<u8>,
    groups: Slab<Group>,
    copies_in_flight: usize,
    ended_copies: Vec<(Token, Result<(), Fault>)>,

    /// Counts calls of [`Self::progress`].
    round: u64,
    copies_flushed_in: u64,
    has_unflushed: bool,
    /// Whether a transport may have something that leaves only in a poll.
    may_be_undrained: bool,

    is_closing: bool,
    finalized_peers: usize,
    /// Peers that have our goodbye, and have not said theirs.
    goodbyes_due: usize,
    /// Set where it is met; the engine breaks down when that call ends.
    fault: Option<Fault>,
    recovery: Box<Recovery>,
    has_trouble: bool,
    /// The requests with lost peers that a transport or a GPU has yet to let go of.
    doomed: Vec<(RequestId, u32)>,
    stats: Stats,
    observer: Option<Box<dyn Observer>>,
}

impl<A: Copy> Engine<A> {
    /// `host` is the attributes of plain host memory.
    pub fn new(
        transports: Vec<Box<dyn Transport<A>>>,
        links: Links,
        copier: Box<dyn Copier<A>>,
        host: A,
        mut config: Config,
    ) -> Self {
        config.chunk = config.chunk.max(1);
        config.chunks = config.chunks.max(1);
        // A frame carries credit in 32 bits.
        config.eager_room = config.eager_room.min(u32::MAX as usize);
        config.max_pending = config.max_pending.clamp(1, 1 << 22);
        let limits: Vec<Limits> = transports.iter().map(|it| it.limits()).collect();
        for limits in &limits {
            config.arena = Staging::<A>::small_size(config.arena, limits.eager);
        }
        let (endpoints, budget) = Endpoints::new(links, limits, config.eager_room);
        let link =
            |it: &dyn Transport<A>| Link { takes_layouts: it.takes_layouts(), staging: None };
        Self {
            links: transports.iter().map(|transport| link(&**transport)).collect(),
            transports: transports.into(),
            copier: Some(copier),
            config,
            nowhere: Span::empty(host),
            requests: Requests::new(Span::empty(host)),
            unfinished: 0,
            endings: 0,
            watched: Vec::new(),
            resumed: Vec::new(),
            served: Vec::new(),
            fast_path_limit: config.max_pending,
            endpoints,
            budget,
            posted: PostedReceives::default(),
            arrivals: Arrivals::default(),
            backlog: Backlog::default(),
            fragments: Slab::new(),
            impatient: VecDeque::new(),
            ticks: 0,
            back_off: 0,
            staging: None,
            scratch: Vec::new(),
            groups: Slab::new(),
            copies_in_flight: 0,
            ended_copies: Vec::new(),
            round: 1,
            copies_flushed_in: 0,
            has_unflushed: false,
            may_be_undrained: true,
            is_closing: false,
            finalized_peers: 0,
            goodbyes_due: 0,
            fault: None,
            recovery: Box::default(),
            has_trouble: false,
            doomed: Vec::new(),
            stats: Stats::default(),
            observer: None,
        }
    }

    /// Says that the GPU has finished with the buffer of a request that was posted gated. With a
    /// fault, the buffer is not touched and the request fails. If it has ended, nothing happens.
    pub fn open_gate(&mut self, id: RequestId, verdict: Result<(), Fault>) {
        let request = &mut self.requests[id];
        if request.has_ended() || !std::mem::take(&mut request.gated) {
            return;
        }
        if let Err(fault) = verdict {
            request.report.fail(Failure::Fault(fault));
        }
        if request.kind() == RequestKind::Send {
            self.ungate_send(id)
        } else {
            self.ungate_receive(id)
        }
        self.flush();
    }

    /// The peers that this rank has had anything to do with. The list only grows.
    pub fn contacts(&self) -> &[u32] {
        self.endpoints.contacts()
    }

    /// The attributes of plain host memory.
    #[inline]
    pub fn host(&self) -> A {
        *self.nowhere.attributes()
    }

    /// What has been moved so far.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Whether this rank, and not `peer`, would make their next copy on a GPU that they share.
    pub fn has_gpu_turn(&self, peer: u32) -> bool {
        let transport = self.transports.get(self.endpoints.link(peer));
        transport.is_some_and(|transport| transport.has_gpu_turn(peer as usize))
    }

    /// The limits of the transport that serves a rank.
    #[inline]
    pub fn limits_for(&self, peer: u32) -> &Limits {
        self.endpoints.limits(peer)
    }

    /// The transport that serves a rank, unless the engine has stopped.
    pub fn transport(&mut self, peer: u32) -> Option<&mut dyn Transport<A>> {
        Some(&mut **self.transports.get_mut(self.endpoints.link(peer))?)
    }

    #[inline]
    fn plan_for(&self, peer: u32, len: usize, is_device: bool) -> Plan {
        plan(len, is_device, self.limits_for(peer), self.config.hmem_allowed)
    }

    #[inline]
    fn plan_buffer(&self, peer: u32, buffer: &Buffer<A>) -> Plan {
        let (len, is_device) = (buffer.len(), buffer.is_device());
        let plan = self.plan_for(peer, len, is_device);
        if !buffer.has_layout() {
            return plan;
        }
        let takes_layouts = self.links[self.endpoints.link(peer)].takes_layouts;
        let is_offerable = is_device && buffer.strided().is_some();
        plan.laid_out(len, self.limits_for(peer), is_offerable, takes_layouts && !is_device)
    }

    #[inline]
    fn transport_for(&mut self, peer: u32) -> &mut dyn Transport<A> {
        &mut *self.transports[self.endpoints.link(peer)]
    }

    /// Why no request can be posted beside `pending` others, if so.
    #[inline]
    fn obstacle(&self, pending: usize) -> Option<Failure> {
        if let Some(fault) = &self.fault {
            Some(Failure::Fault(fault.clone()))
        } else if self.is_closing {
            Some(Failure::Finalized)
        } else {
            (pending >= self.config.max_pending)
                .then_some(Failure::TooMany(self.config.max_pending))
        }
    }

    /// Keeps the first fault and gives `None` in its place.
    #[inline]
    fn checked<T>(&mut self, result: Result<T, Fault>) -> Option<T> {
        result.map_err(|fault| self.note(fault)).ok()
    }

    #[cold]
    fn note(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
        self.fast_path_limit = 0;
    }

    /// The staging memory, allocated on first need.
    fn staging(&mut self) -> Option<&mut Staging<A>> {
        if self.staging.is_none() {
            let Config { chunk, chunks, arena, .. } = self.config;
            let len = Staging::<A>::bytes_needed(chunk, chunks, arena);
            // SAFETY: the engine drops its copier only when nothing uses the staging any more.
            #[allow(unsafe_code)]
            let memory = unsafe { self.copier.as_mut()?.staging(len) };
            self.staging = Some(Staging::new(self.checked(memory)?, arena));
        }
        self.staging.as_mut()
    }
}
