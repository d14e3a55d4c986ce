//! The state of a communicator's collectives: numbers the calls, gives each its turn at the shared
//! memory, and finds messages that fit none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_core::collective::{Call, MAX_PENDING, Sequence, Tag, Topology};
use rankwire_core::{Envelope, NodeMap, Pattern, RequestId, SharedMemory};

use super::dissent::{Dissent, Sign};
use super::interpreter::Interpreter;
use super::messages::find_notice;
use super::node::{MAX_RANKS, Node};
use crate::communicator::{Context, Groups, Members};
use crate::progress::{Activity, Engine, Step, Worker};
use crate::{Error, ErrorKind, Result, Status};

/// How long a rank that has given a call up goes on turning its messages away unasked. Those of a
/// peer that comes even later wait until this rank waits in another collective, or finalizes.
const SWEEP_FOR: Duration = Duration::from_secs(60);

/// A rank that never waits looks for stray messages once in this many calls, long before their
/// numbers come round.
const CALLS_PER_LOOK: u64 = 1024;

/// The number of the exchange that sets up shared memory. That costs as much as some hundred calls,
/// which a communicator that is made for a few should be spared.
pub(super) const SET_UP: u64 = 16;

/// The most interpreters that are kept, each with the schedule of its last call.
const KEPT_INTERPRETERS: usize = 8;

/// Whether a communicator's collectives go through shared memory.
pub(super) enum Sharing {
    Never,
    /// Its ranks share a node, and have yet to set it up.
    Later,
    Now(Box<Node>),
}

/// The state of one communicator's collectives on this rank.
pub(crate) struct Channel {
    pub(super) topology: Topology,
    pub(super) sharing: Sharing,
    /// While sharing is set up: the first rank's memory, and then each rank's view of it.
    pub(super) mapped: Option<Box<dyn SharedMemory>>,
    pub(super) offered: Option<Box<Node>>,
    /// The number of the next call.
    next: u64,
    running: usize,
    /// Every call before this one has ended.
    floor: u64,
    /// The call that may use the shared memory, which calls do in order.
    turn: u64,
    /// The numbers and requests of the calls that are parked until their turn.
    queue: VecDeque<(u64, RequestId)>,
    #[expect(clippy::vec_box, reason = "a run takes one whole, and lends out its census")]
    interpreters: Vec<Box<Interpreter>>,
    sweepers_made: u32,
}

impl Channel {
    pub fn new(context: &Context, nodes: &NodeMap) -> Self {
        let topology = context.topology.get_or_init(|| topology_of(context, nodes)).clone();
        let may_share = topology.is_one_node()
            && (2..=MAX_RANKS).contains(&topology.size())
            && matches!(context.groups, Groups::One);
        Self {
            topology,
            sharing: if may_share { Sharing::Later } else { Sharing::Never },
            mapped: None,
            offered: None,
            next: 0,
            running: 0,
            floor: 0,
            turn: SET_UP + 1,
            queue: VecDeque::new(),
            interpreters: Vec::new(),
            sweepers_made: 0,
        }
    }

    /// Whether some rank is reached over a network. If that holds for one rank, it does for all.
    pub(super) fn uses_network(&self, context: &Context, engine: &Engine) -> bool {
        !self.topology.is_one_node() || in_job(context).any(|it| !engine.limits_for(it).one_node)
    }

    /// The number of the next call.
    pub fn next_number(&self) -> u64 {
        self.next
    }

    /// Gives a call its number. [`Self::end`] must follow.
    #[inline(always)]
    pub(super) fn begin(&mut self, context: &Context, engine: &mut Engine) -> u64 {
        if self.next % CALLS_PER_LOOK == SET_UP {
            self.do_chores(context, engine);
        }
        (self.next, self.running) = (self.next + 1, self.running + 1);
        self.next - 1
    }

    #[cold]
    fn do_chores(&mut self, context: &Context, engine: &mut Engine) {
        self.sweep(context, engine, None, |_| false);
        if self.next == SET_UP {
            self.next += 1;
            if self.uses_network(context, engine) {
                self.sharing = Sharing::Never;
            }
        }
    }

    #[inline(always)]
    pub(super) fn check_limit(&self) -> Result<()> {
        if self.running <= MAX_PENDING {
            return Ok(());
        }
        let text = format!("{MAX_PENDING} collectives are pending already; wait for some first");
        Err(Error::new(ErrorKind::Limit, text))
    }

    #[inline(always)]
    pub(super) fn end(&mut self) {
        self.running -= 1;
        if self.running == 0 {
            self.floor = self.next;
        }
    }

    /// Whether a call starts in shared memory, or sets that up.
    #[inline(always)]
    pub(super) fn takes_turns(&self, call: u64) -> bool {
        call > SET_UP && !matches!(self.sharing, Sharing::Never)
    }

    #[inline(always)]
    pub(super) fn is_turn_of(&self, call: u64) -> bool {
        self.turn == call
    }

    /// Has a request resumed when its call's turn comes.
    pub(super) fn enqueue(&mut self, call: u64, request: RequestId) {
        self.queue.push_back((call, request));
    }

    #[inline(always)]
    pub(super) fn end_turn(&mut self, engine: &mut Engine) {
        self.turn += 1;
        while let Some(&(call, request)) = self.queue.front()
            && (call <= self.turn || !self.takes_turns(call))
        {
            engine.resume(request);
            self.queue.pop_front();
        }
    }

    /// The interpreter that already has this call's schedule, or else the least recently used.
    pub(super) fn take_interpreter(&mut self, call: &Call) -> Box<Interpreter> {
        let oldest = (self.interpreters.len() >= KEPT_INTERPRETERS).then_some(0);
        let place = self.interpreters.iter().rposition(|it| it.has_planned(call));
        let place =
            place.or_else(|| self.interpreters.iter().position(|it| it.is_blank())).or(oldest);
        place.map(|place| self.interpreters.remove(place)).unwrap_or_default()
    }

    pub(super) fn keep_interpreter(&mut self, interpreter: Box<Interpreter>) {
        if self.interpreters.len() < KEPT_INTERPRETERS {
            self.interpreters.push(interpreter);
        }
    }

    /// A peer that has given up the call with this tag, or takes it for another.
    pub(super) fn find_dissent(
        &self,
        context: &Context,
        engine: &mut Engine,
        own: Tag,
    ) -> Option<Dissent> {
        let is_alarming = |tag: Tag| tag.sequence() == own.sequence() && tag != own;
        let found = self.sweep(context, engine, None, is_alarming);
        let (message, len) =
            found.or_else(|| Some((find_notice(context, engine, own.sequence())?, 0)))?;
        let (peer, tag) = (context.members.position(message.peer).unwrap_or(0), Tag(message.tag));
        let is_notice = tag == Tag::giving_up(own.sequence());
        let sign = if is_notice { Sign::GivenUp } else { Sign::Message { tag, len } };
        Some(Dissent { peer: peer as usize, sign })
    }

    /// Looks at the oldest unreceived message of each peer, and throws away those of calls that
    /// have ended or are `given_up`. Returns a message that `is_alarming`, and its length.
    pub(super) fn sweep(
        &self,
        context: &Context,
        engine: &mut Engine,
        given_up: Option<Sequence>,
        is_alarming: impl Fn(Tag) -> bool,
    ) -> Option<(Envelope, usize)> {
        let from = |source| Pattern { communicator: context.collective_id(), source, tag: None };
        engine.probe(from(None)).ok()??;
        let floor = Sequence::of(self.floor);
        // Only a peer that this rank is in contact with can have sent anything.
        for index in 0..context.members.len().min(engine.contacts().len()) {
            let pattern = from(match context.members.len() < engine.contacts().len() {
                true => context.members.find(index),
                false => Some(engine.contacts()[index]),
            });
            while let Ok(Some((envelope, len))) = engine.probe(pattern) {
                let tag = Tag(envelope.tag);
                if is_alarming(tag) {
                    return Some((envelope, len));
                }
                if !tag.sequence().is_before(floor) && Some(tag.sequence()) != given_up {
                    break;
                }
                let message = engine.claim(pattern)?;
                engine.discard(message);
            }
        }
        None
    }
}

/// The job's rank of each member.
pub(super) fn in_job(context: &Context) -> impl Iterator<Item = u32> {
    context.members.iter()
}

fn topology_of(context: &Context, nodes: &NodeMap) -> Topology {
    let listed = in_job(context).map(|rank| nodes.node_of(rank as usize));
    match (&context.groups, &context.members, nodes.block()) {
        (&Groups::Joined(first), ..) => Topology::of_two_groups(&listed.collect::<Vec<_>>(), first),
        (_, &Members::First(size), Some(block)) => Topology::in_blocks(size, block),
        _ => Topology::new(listed),
    }
}

/// Turns away what peers still send for a call that this rank has given up, so that their sends
/// end and they can report the error too.
pub(super) struct Sweeper {
    context: Arc<Context>,
    given_up: Sequence,
    number: u32,
    /// `None` once it is cancelled.
    until: Option<Instant>,
}

impl Sweeper {
    /// Takes the engine's lock.
    #[cold]
    pub fn start(context: &Arc<Context>, given_up: Sequence) {
        let mut entered = context.progress.enter();
        let channel = entered.worker.cells.rw(context.channel());
        channel.sweepers_made = channel.sweepers_made.wrapping_add(1);
        let (number, until) = (channel.sweepers_made, Some(Instant::now() + SWEEP_FOR));
        let sweeper = Self { context: Arc::clone(context), given_up, number, until };
        let id = entered.start(Box::new(sweeper));
        entered.adopt(id, Box::new(()));
        entered.hand_over();
    }
}

impl Activity for Sweeper {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let channel = worker.cells.ro(self.context.channel());
        channel.sweep(&self.context, &mut worker.engine, Some(self.given_up), |_| false);
        let is_relieved = channel.sweepers_made != self.number
            && self.given_up.is_before(Sequence::of(channel.floor));
        let is_due = self.until.is_none_or(|until| Instant::now() > until);
        let has_stopped = worker.engine.trouble_in(self.context.id).is_some();
        if is_relieved || is_due || has_stopped {
            return Step::Done(Ok(Status::blank(self.context.rank)));
        }
        Step::Polling
    }

    fn cancel(&mut self, _worker: &mut Worker) -> bool {
        self.until = None;
        true
    }
}
