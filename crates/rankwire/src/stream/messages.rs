//! The sends and receives of one stream call.

use std::sync::Arc;

use rankwire_core::{Envelope, Failure, Pattern, Reason, RequestId};

use super::passage::{Access, Passage};
use super::pulls::Pulls;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::p2p::{Call, NONBLOCKING};
use crate::progress::{Activity, Step, Worker};
use crate::{Error, ErrorKind, Result, Source, Status, Tag};

const RELAYED: Reason = Reason("a stream call's own stream copies through pinned host memory");

#[derive(Clone, Copy)]
enum Address {
    To(Envelope),
    From(Pattern),
}

/// A send or a receive whose rank and tag have been checked.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub call: Call,
    address: Address,
}

impl Message {
    pub fn send(context: &Context, to: usize, tag: u32) -> Result<Self> {
        Self::of(context, Call::send(to, tag), false)
    }

    pub fn receive(context: &Context, from: Source, tag: Tag) -> Result<Self> {
        Self::of(context, Call::receive(from, tag), true)
    }

    pub fn of(context: &Context, call: Call, is_receive: bool) -> Result<Self> {
        let address = match is_receive {
            true => Address::From(call.pattern(context)?),
            false => Address::To(call.envelope(context)?),
        };
        Ok(Self { call, address })
    }

    /// Its tag, unless it may be any.
    pub fn tag(&self) -> Option<u32> {
        match self.address {
            Address::To(envelope) => Some(envelope.tag),
            Address::From(pattern) => pattern.tag,
        }
    }

    pub fn is_receive(&self) -> bool {
        matches!(self.address, Address::From(_))
    }

    /// The other end, as a rank of the job, unless it may be any.
    pub fn peer(&self) -> Option<u32> {
        match self.address {
            Address::To(envelope) => Some(envelope.peer),
            Address::From(pattern) => pattern.source,
        }
    }

    /// Whether both are receives, and some message would match either.
    pub fn competes_with(&self, other: &Self) -> bool {
        let may_agree = |both: [Option<u32>; 2]| both.contains(&None) || both[0] == both[1];
        self.is_receive()
            && other.is_receive()
            && may_agree([self.peer(), other.peer()])
            && may_agree([self.tag(), other.tag()])
    }

    pub fn access(&self) -> Access {
        if self.is_receive() { Access::Receive } else { Access::Read }
    }
}

/// Hears of the end of a message, by its place in the call, before the stream goes on.
pub(super) type Observer = Box<dyn FnMut(usize, &Result<Status>) + Send>;

/// Posts its messages at once, so that they take their places in matching, and collects them.
pub(super) struct Messages {
    context: Arc<Context>,
    passage: Arc<Passage>,
    pulls: Pulls,
    pub observer: Option<Observer>,
    unposted: Vec<(Message, Loan)>,
    /// Each with its place in the call, which is also its region's.
    posted: Vec<(Message, RequestId, usize)>,
    /// The place of the message whose status is the call's.
    speaker: usize,
    outcome: Result<Status>,
}

impl Messages {
    pub fn new(
        context: &Arc<Context>,
        passage: &Arc<Passage>,
        all: Vec<(Message, Loan)>,
        pulls: Pulls,
    ) -> Self {
        Self {
            pulls,
            observer: None,
            context: Arc::clone(context),
            passage: Arc::clone(passage),
            posted: Vec::with_capacity(all.len()),
            speaker: all.iter().position(|(message, _)| message.is_receive()).unwrap_or(0),
            unposted: all,
            outcome: Ok(Status::blank(context.rank)),
        }
    }

    fn post(&mut self, worker: &mut Worker) {
        for (place, (message, mut loan)) in self.unposted.drain(..).enumerate() {
            let id = match message.address {
                Address::To(envelope) => match self.pulls.note(place) {
                    Some(note) => worker.send_with_note(envelope, &mut loan, note),
                    None => worker.start_send(envelope, &mut loan, NONBLOCKING),
                },
                Address::From(pattern) => worker.receive(pattern, &mut loan),
            };
            self.pulls.note_posted(place, id);
            self.posted.push((message, id, place));
        }
    }

    /// Frees a request that has ended. Keeps the first error, or else the call's own status.
    fn note(&mut self, worker: &mut Worker, id: RequestId, place: usize) {
        let request = &worker.engine.requests()[id];
        if matches!(request.report().failure.as_deref(), None | Some(Failure::Truncated)) {
            self.passage.note_filled(place, request.report().len);
        }
        let mut outcome = Call::outcome(&self.context, request);
        worker.engine.free(id);
        if let (Ok(status), true) = (&mut outcome, self.passage.is_relayed(place)) {
            (status.path.staged, status.path.reason) = (true, RELAYED);
        }
        self.observer.iter_mut().for_each(|observer| observer(place, &outcome));
        if self.outcome.is_ok() && (place == self.speaker || outcome.is_err()) {
            self.outcome = outcome;
        }
    }
}

impl Activity for Messages {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        if !self.unposted.is_empty() {
            self.post(worker);
        }
        // A receive that need not wait for the stream would not hear of its failure.
        let arrival = self.passage.has_arrived();
        if let (Err(fault), Ok(_)) = (&arrival, &self.outcome) {
            let rank = self.context.rank;
            let error = Error::of_fault(fault.clone());
            self.outcome = Err(error.during(format_args!("rank {rank}: stream call")));
        }
        // A peer that has lost one message of an exchange may never send its own.
        if self.outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Truncated) {
            self.cancel(worker);
        }
        let mut step = match self.pulls.advance(worker, &self.passage) {
            true => Step::Moved,
            false if arrival == Ok(false) || !self.pulls.are_settled() => Step::Polling,
            false => Step::Waiting,
        };
        let mut posted = std::mem::take(&mut self.posted);
        posted.retain(|&(_, id, place)| {
            if !(worker.engine.requests()[id].has_ended() && self.pulls.has_let_go(place)) {
                return true;
            }
            self.note(worker, id, place);
            step = Step::Moved;
            false
        });
        self.posted = posted;
        if self.posted.is_empty() {
            return Step::Done(self.outcome.clone());
        }
        let only_sends = !self.posted.iter().any(|(message, ..)| message.is_receive());
        let is_free = only_sends && self.pulls.are_settled() && self.passage.has_own_relay();
        if is_free && !self.passage.try_release() {
            return Step::Polling;
        }
        step
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        let cancelled = self.posted.iter().filter(|&&(_, id, _)| worker.engine.cancel(id));
        let count = cancelled.count();
        count > 0 && count == self.posted.len()
    }
}
