//! One rank's protocol state. The shell posts operations and calls [`Engine::progress`].
//!
//! Frames to a peer leave through one queue in the order they were posted, so a small host message
//! cannot overtake a GPU message that is still being packed.

mod arrival;
mod briefs;
mod closing;
mod config;
mod copying;
mod delivery;
mod diversions;
mod inventory;
mod job;
mod observer;
mod offered;
mod outbox;
mod pieces;
mod progress;
mod receiving;
mod sending;
mod spares;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

pub use briefs::Landed;
pub use config::Config;
pub use inventory::Holdings;
pub use observer::Observer;
pub use sending::{SendMode, Started};

use crate::matcher::{PostedReceives, UnexpectedMessages};
use crate::staging::Staging;
use crate::{
    Buffer, Copier, Envelope, Failure, Fault, Limits, Offer, Path, Plan, Registration, Report,
    Slots, Span, Stats, Token, Transport, plan,
};
use briefs::Receives;
use copying::Group;
use delivery::Message;
use diversions::Diversions;
use job::Job;
use offered::Offered;
use outbox::Outgoing;
use pieces::PieceState;
use sending::Send;
use spares::Spares;

/// Names a send or a receive until its report is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A send.
    Send(u32),
    /// A receive.
    Receive(u32),
}

/// A message that a matched probe took out of matching.
#[derive(Debug, PartialEq, Eq)]
pub struct Claimed(u32);

/// Who wants to know that an operation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Audience {
    Poller,
    Watcher,
    Nobody,
}

/// What sends and receives have in common.
struct Transfer<A> {
    buffer: Buffer<A>,
    report: Report,
    /// Reasons why it cannot end yet: its own protocol, and each token that is out.
    holds: u32,
    /// A GPU is still using the buffer.
    gated: bool,
    audience: Audience,
    registration: Option<Registration>,
}

impl<A> Transfer<A> {
    #[inline]
    fn new(buffer: Buffer<A>, report: Report, gated: bool) -> Self {
        Self { buffer, report, holds: 1, gated, audience: Audience::Poller, registration: None }
    }
}

struct Link {
    limits: Limits,
    takes_layouts: bool,
    staging: Option<Registration>,
}

struct Peer {
    link: usize,
    credit: usize,
    credit_owed: usize,
    envelopes_sent: u64,
    envelopes_received: u64,
    outbox: VecDeque<Outgoing>,
    pieces_out: VecDeque<(u32, Registration)>,
    is_backlogged: bool,
    /// The last round in which a post to this peer was flushed at once.
    flushed_in: u64,
    has_finalized: bool,
    /// One of the two ranks has knocked at the other.
    has_knocked: bool,
    has_our_goodbye: bool,
}

/// One rank's matcher, flow control and transfers.
pub struct Engine<A> {
    // Dropped before the copier, whose staging memory they may still use.
    transports: Box<[Box<dyn Transport<A>>]>,
    copier: Option<Box<dyn Copier<A>>>,
    links: Vec<Link>,
    peers: Vec<Peer>,
    config: Config,
    /// Stands in for the buffer of a message that is discarded.
    nowhere: Span<A>,

    sends: Slots<Send<A>>,
    receives: Receives<A>,
    messages: Slab<Message>,
    /// By receive: the message of each that is [`briefs::Brief::Offered`].
    offered: Vec<Offered>,
    pieces: Slab<PieceState<A>>,
    unfinished: usize,
    posted: PostedReceives,
    unexpected: UnexpectedMessages,
    /// Announced messages that expect another frame, by sender and serial.
    awaited: FxHashMap<(u32, u64), u32>,
    spares: Spares,
    diversions: Diversions,

    staging: Option<Staging<A>>,
    /// Where a small laid-out host message is packed.
    scratch: Vec<u8>,
    groups: Slab<Group>,
    copies_in_flight: usize,
    ended_copies: Vec<(Token, Result<(), Fault>)>,

    // Work that waits for its turn or for a resource, oldest first.
    backlogged_peers: Vec<u32>,
    deliverable: VecDeque<u32>,
    to_pack: VecDeque<u32>,
    to_unpack: VecDeque<u32>,
    to_stage: VecDeque<u32>,
    to_post_direct: VecDeque<u32>,
    to_post_staged: VecDeque<u32>,
    to_release: Vec<(usize, Registration)>,
    /// Small offers with the tick at which each was made.
    impatient: VecDeque<(u32, Offer, u64)>,

    round: u64,
    ticks: u64,
    copies_flushed_in: u64,
    has_unflushed: bool,
    finished: Vec<Operation>,
    stats: Stats,
    is_closing: bool,
    finalized_peers: usize,
    /// Peers that have our goodbye, and have not said theirs.
    goodbyes_due: usize,
    observer: Option<Box<dyn Observer>>,
    /// The limit on pending operations for the short way, which an observer closes.
    max_brief: usize,
    /// Set where it is met; the engine breaks down when that call ends.
    fault: Option<Fault>,
}

impl<A: Copy> Engine<A> {
    /// `links` gives, for each rank including this one, the index of the transport that serves it.
    /// `host` is the attributes of plain host memory.
    pub fn new(
        transports: Vec<Box<dyn Transport<A>>>,
        links: &[usize],
        copier: Box<dyn Copier<A>>,
        host: A,
        mut config: Config,
    ) -> Self {
        config.chunk = config.chunk.max(1);
        config.chunks = config.chunks.max(1);
        config.credit = config.credit.min(u32::MAX as usize);
        config.max_pending = config.max_pending.clamp(1, 1 << 23);
        let peer = |&link| Peer {
            link,
            credit: config.credit,
            credit_owed: 0,
            envelopes_sent: 0,
            envelopes_received: 0,
            outbox: VecDeque::new(),
            pieces_out: VecDeque::new(),
            is_backlogged: false,
            flushed_in: 0,
            has_finalized: false,
            has_knocked: false,
            has_our_goodbye: false,
        };
        let peers = links.iter().map(peer).collect();
        let links: Vec<Link> = transports
            .iter()
            .map(|t| Link { limits: t.limits(), takes_layouts: t.takes_layouts(), staging: None })
            .collect();
        for link in &links {
            config.arena = Staging::<A>::arena_size(config.arena, link.limits.eager);
        }
        Self {
            transports: transports.into(),
            copier: Some(copier),
            links,
            peers,
            max_brief: config.max_pending,
            config,
            nowhere: Span::empty(host),
            sends: Slots::new(),
            receives: Receives::new(),
            messages: Slab::new(),
            offered: Vec::new(),
            pieces: Slab::new(),
            unfinished: 0,
            posted: PostedReceives::default(),
            unexpected: UnexpectedMessages::default(),
            awaited: FxHashMap::default(),
            spares: Spares::default(),
            diversions: Diversions::default(),
            staging: None,
            scratch: Vec::new(),
            groups: Slab::new(),
            copies_in_flight: 0,
            ended_copies: Vec::new(),
            backlogged_peers: Vec::new(),
            deliverable: VecDeque::new(),
            to_pack: VecDeque::new(),
            to_unpack: VecDeque::new(),
            to_stage: VecDeque::new(),
            to_post_direct: VecDeque::new(),
            to_post_staged: VecDeque::new(),
            to_release: Vec::new(),
            impatient: VecDeque::new(),
            round: 1,
            ticks: 0,
            copies_flushed_in: 0,
            has_unflushed: false,
            finished: Vec::new(),
            stats: Stats::default(),
            is_closing: false,
            finalized_peers: 0,
            goodbyes_due: 0,
            observer: None,
            fault: None,
        }
    }

    /// Whether an operation has ended, so that its buffer is free.
    #[inline]
    pub fn has_ended(&self, operation: Operation) -> bool {
        match operation {
            Operation::Send(id) => self.sends[id as usize].transfer.holds == 0,
            Operation::Receive(id) => self.receives.has_ended(id),
        }
    }

    /// Takes the report of an operation that has ended. Its name is then free for another.
    #[inline]
    pub fn take_report(&mut self, operation: Operation) -> Option<Report> {
        if let Some(Landed { envelope, len, route }) = self.take_landed(operation) {
            return Some(Report::new(envelope, len, Path::small(route)));
        }
        self.has_ended(operation).then(|| self.remove(operation))
    }

    fn remove(&mut self, operation: Operation) -> Report {
        match operation {
            Operation::Send(id) => self.sends.remove(id as usize).transfer.report,
            Operation::Receive(id) => self.receives.remove(id as usize).transfer.report,
        }
    }

    /// Asks for an operation that has not ended to be listed by [`Self::next_watched`] when it does.
    pub fn watch(&mut self, operation: Operation) {
        if let Operation::Receive(id) = operation {
            self.expand(id);
        }
        if let Some(transfer) = self.find(operation) {
            transfer.audience = Audience::Watcher;
        }
    }

    /// A watched operation that has ended. Each is listed once, unless its report is taken first.
    #[inline]
    pub fn next_watched(&mut self) -> Option<Operation> {
        while let Some(operation) = self.finished.pop() {
            // Its report may have been taken, and its name given to another.
            if let Some(transfer) = self.find(operation)
                && transfer.holds == 0
                && transfer.audience == Audience::Watcher
            {
                transfer.audience = Audience::Poller;
                return Some(operation);
            }
        }
        None
    }

    /// Says that the GPU has finished with the buffer of an operation that was posted gated. With a
    /// fault, the buffer is not touched and the operation fails. If it has ended, nothing happens.
    pub fn open_gate(&mut self, operation: Operation, verdict: Result<(), Fault>) {
        let Some(transfer) = self.find(operation).filter(|it| it.gated && it.holds > 0) else {
            return;
        };
        transfer.gated = false;
        if let Err(fault) = verdict {
            transfer.report.fail(Failure::Fault(fault));
        }
        match operation {
            Operation::Send(id) => self.ungate_send(id),
            Operation::Receive(id) => self.ungate_receive(id),
        }
        self.flush();
    }

    /// What has been moved so far.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Whether this rank, and not `peer`, would make their next copy on a GPU that they share.
    pub fn has_gpu_turn(&self, peer: u32) -> bool {
        let transport = self.transports.get(self.peers[peer as usize].link);
        transport.is_some_and(|transport| transport.has_gpu_turn(peer as usize))
    }

    /// The limits of the transport that serves a rank.
    #[inline]
    pub fn limits_for(&self, peer: u32) -> &Limits {
        &self.links[self.peers[peer as usize].link].limits
    }

    #[inline]
    fn plan_for(&self, peer: u32, len: usize, is_device: bool) -> Plan {
        plan(len, is_device, self.limits_for(peer), self.config.hmem_allowed)
    }

    #[inline]
    fn plan_buffer(&self, peer: u32, buffer: &Buffer<A>) -> Plan {
        let (len, is_device) = (buffer.len(), buffer.is_device());
        let plan = self.plan_for(peer, len, is_device);
        if buffer.contiguous().is_some() {
            return plan;
        }
        let link = &self.links[self.peers[peer as usize].link];
        let is_offerable = is_device && buffer.strided().is_some();
        plan.laid_out(len, &link.limits, is_offerable, link.takes_layouts && !is_device)
    }

    #[inline]
    fn transport_for(&mut self, peer: u32) -> &mut dyn Transport<A> {
        &mut *self.transports[self.peers[peer as usize].link]
    }

    #[inline]
    fn transfer(&mut self, operation: Operation) -> &mut Transfer<A> {
        match operation {
            Operation::Send(id) => &mut self.sends[id as usize].transfer,
            Operation::Receive(id) => &mut self.receives[id as usize].transfer,
        }
    }

    fn find(&mut self, operation: Operation) -> Option<&mut Transfer<A>> {
        match operation {
            Operation::Send(id) => Some(&mut self.sends.get_mut(id as usize)?.transfer),
            Operation::Receive(id) => Some(&mut self.receives.get_mut(id as usize)?.transfer),
        }
    }

    /// Drops one hold on an operation, which ends with the last.
    #[inline]
    fn let_go(&mut self, operation: Operation) {
        let (transfer, tally) = match operation {
            Operation::Send(id) => (&mut self.sends[id as usize].transfer, &mut self.stats.sent),
            Operation::Receive(id) => {
                (&mut self.receives[id as usize].transfer, &mut self.stats.received)
            }
        };
        transfer.holds -= 1;
        if transfer.holds > 0 {
            return;
        }
        self.unfinished -= 1;
        if let Some(observer) = &mut self.observer {
            observer.ended(operation, &transfer.report);
        }
        if let Some(registration) = transfer.registration.take() {
            self.to_release
                .push((self.peers[transfer.report.envelope.peer as usize].link, registration));
        }
        match transfer.audience {
            Audience::Poller => tally.count(&transfer.report),
            Audience::Watcher => {
                tally.count(&transfer.report);
                self.finished.push(operation);
            }
            Audience::Nobody => drop(self.take_report(operation)),
        }
    }

    /// Whether an operation can take the short way beside `pending` others.
    #[inline]
    fn is_open(&self, pending: usize) -> bool {
        self.fault.is_none() && !self.is_closing && pending < self.max_brief
    }

    /// Why no operation can be posted beside `pending` others, if so.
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

    /// The report of an operation that moved nothing.
    #[inline]
    fn blank_report(&self, envelope: Envelope) -> Report {
        Report::new(envelope, 0, self.plan_for(envelope.peer, 0, false).path)
    }

    /// Keeps the first fault and gives `None` in its place.
    #[inline]
    fn checked<T>(&mut self, result: Result<T, Fault>) -> Option<T> {
        result.map_err(|fault| self.note(fault)).ok()
    }

    #[cold]
    fn note(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// The staging memory, allocated on first need.
    fn staging(&mut self) -> Option<&mut Staging<A>> {
        if self.staging.is_none() {
            let Config { chunk, chunks, arena, .. } = self.config;
            let memory =
                self.copier.as_mut()?.staging(Staging::<A>::bytes_needed(chunk, chunks, arena));
            self.staging = Some(Staging::new(self.checked(memory)?, chunk, chunks, arena));
        }
        self.staging.as_mut()
    }
}

/// The credit that a message uses: its bytes, and what an unexpected one costs to keep.
#[inline]
fn credit_for(len: usize) -> usize {
    len + 192
}
