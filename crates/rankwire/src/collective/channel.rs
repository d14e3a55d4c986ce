//! A communicator's collective messages: numbers the calls, and finds messages that fit none.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwire_core::collective::{MAX_PENDING, Sequence, Tag, Topology};
use rankwire_core::{Envelope, Pattern};

use super::census::Wish;
use super::messages::{find_notice, mismatch};
use crate::communicator::Context;
use crate::job::Membership;
use crate::progress::{Activity, Desk, Engine, Step};
use crate::{Error, ErrorKind, Result, Status};

/// How long a rank that has given a call up goes on turning its messages away unasked. Those of a
/// peer that comes even later wait until this rank waits in another collective, or finalizes.
const SWEEP_FOR: Duration = Duration::from_secs(60);

/// A rank that never waits looks for stray messages once in this many calls, long before their
/// numbers come round.
const CALLS_PER_LOOK: u32 = 1024;

/// A number that changes only under the engine's lock.
#[derive(Default)]
struct Counter(AtomicU32);

impl Counter {
    #[inline]
    fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    #[inline]
    fn set(&self, value: u32) {
        self.0.store(value, Relaxed);
    }
}

/// The state of one communicator's collectives on this rank.
pub(crate) struct Channel {
    pub(crate) context: Weak<Context>,
    pub(super) topology: Topology,
    is_one_process: bool,
    next: Counter,
    running: Counter,
    /// Every call before this one has ended.
    floor: Counter,
    sweepers_made: Counter,
}

impl Channel {
    pub fn new(context: &Arc<Context>, job: &Membership) -> Self {
        let &Membership { ref nodes, is_one_process, .. } = job;
        let topology = Topology::new(in_job(context).map(|rank| nodes[rank as usize] as usize));
        let [next, running, floor, sweepers_made] = Default::default();
        Self {
            context: Arc::downgrade(context),
            topology,
            is_one_process,
            next,
            running,
            floor,
            sweepers_made,
        }
    }

    /// How the links to the other ranks would have a large reduction in host memory go.
    pub(super) fn wish(&self, context: &Context, engine: &Engine) -> Wish {
        let links = || in_job(context).map(|peer| engine.limits_for(peer));
        if !self.topology.is_one_node() || links().any(|limits| !limits.one_node) {
            return Wish::Network;
        }
        // Threads copy straight between their buffers, which is faster than a ring.
        let ring = links().next().filter(|_| !self.is_one_process);
        ring.map_or(Wish::Host, |limits| Wish::Packets(limits.eager))
    }

    /// The place of the next call.
    #[inline]
    pub fn next_sequence(&self) -> Sequence {
        Sequence(self.next.get())
    }

    /// Gives a call its place. [`Self::end`] must follow.
    #[inline]
    pub(super) fn begin(&self, context: &Context, engine: &mut Engine) -> Sequence {
        let sequence = self.next_sequence();
        self.next.set(sequence.next().0);
        self.running.set(self.running.get() + 1);
        if sequence.0.is_multiple_of(CALLS_PER_LOOK) {
            self.sweep(context, engine, None, |_| false);
        }
        sequence
    }

    #[inline]
    pub(super) fn check_limit(&self) -> Result<()> {
        if self.running.get() as usize <= MAX_PENDING {
            return Ok(());
        }
        let text = format!("{MAX_PENDING} collectives are pending already; wait for some first");
        Err(Error::new(ErrorKind::Limit, text))
    }

    #[inline]
    pub(super) fn end(&self) {
        self.running.set(self.running.get() - 1);
        if self.running.get() == 0 {
            self.floor.set(self.next.get());
        }
    }

    /// Fails if a peer has given up the call with this tag, or takes it for another.
    pub(super) fn find_dissent(
        &self,
        context: &Context,
        engine: &mut Engine,
        own: Tag,
    ) -> Result<()> {
        let is_alarming = |tag: Tag| tag.sequence() == own.sequence() && tag != own;
        let found = self.sweep(context, engine, None, is_alarming);
        let Some(message) = found.or_else(|| find_notice(context, engine, own.sequence())) else {
            return Ok(());
        };
        let peer = context.members.position(message.peer).unwrap_or(0);
        Err(mismatch(match Tag(message.tag) == Tag::giving_up(own.sequence()) {
            true => format!("rank {peer} has given it up, and its own error says why"),
            false => format!("rank {peer} is in another collective, or has other arguments"),
        }))
    }

    /// Looks at the oldest unreceived message of each peer, and throws away those of calls that
    /// have ended or are `given_up`. Returns a peer whose message `is_alarming`.
    pub(super) fn sweep(
        &self,
        context: &Context,
        engine: &mut Engine,
        given_up: Option<Sequence>,
        is_alarming: impl Fn(Tag) -> bool,
    ) -> Option<Envelope> {
        let from = |source| Pattern { communicator: context.collective_id(), source, tag: None };
        engine.probe(from(None)).ok()??;
        let floor = Sequence(self.floor.get());
        for pattern in in_job(context).map(|peer| from(Some(peer))) {
            while let Ok(Some((envelope, _))) = engine.probe(pattern) {
                let tag = Tag(envelope.tag);
                if is_alarming(tag) {
                    return Some(envelope);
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
    (0..context.members.len()).filter_map(|rank| context.members.in_job(rank).ok())
}

/// Turns away what peers still send for a call that this rank has given up, so that their sends
/// end and they can report the error too.
pub(super) struct Sweeper {
    context: Arc<Context>,
    channel: Arc<Channel>,
    given_up: Sequence,
    number: u32,
    /// `None` once it is cancelled.
    until: Option<Instant>,
}

impl Sweeper {
    /// Takes the engine's lock.
    #[cold]
    pub fn start(context: &Arc<Context>, channel: &Arc<Channel>, given_up: Sequence) {
        let mut entered = context.progress.enter();
        let number = channel.sweepers_made.get().wrapping_add(1);
        channel.sweepers_made.set(number);
        let (context, channel) = (Arc::clone(context), Arc::clone(channel));
        let until = Some(Instant::now() + SWEEP_FOR);
        let work = entered.start(Box::new(Self { context, channel, given_up, number, until }));
        entered.adopt(work, Box::new(()));
        entered.hand_over();
    }
}

impl Activity for Sweeper {
    fn advance(&mut self, desk: &mut Desk) -> Step<Result<Status>> {
        let channel = &self.channel;
        channel.sweep(&self.context, &mut desk.engine, Some(self.given_up), |_| false);
        let is_relieved = channel.sweepers_made.get() != self.number
            && self.given_up.is_before(Sequence(channel.floor.get()));
        let is_due = self.until.is_none_or(|until| Instant::now() > until);
        let has_stopped = desk.engine.probe(Pattern::default()).is_err();
        if is_relieved || is_due || has_stopped {
            return Step::Done(Ok(Status::blank(self.context.rank)));
        }
        Step::Polling
    }

    fn cancel(&mut self, _desk: &mut Desk) -> bool {
        self.until = None;
        true
    }
}
