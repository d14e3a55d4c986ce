//! Takes one rank's part in a collective through its phases, without blocking.
//!
//! A rank that meets an error, or finds that another takes the call for something else, *gives up*:
//! it tells every peer, sends no more data, and ends once its buffers are free.

mod by_messages;
mod in_node;
mod packing;

use std::sync::Arc;

use rankwire_core::RequestId;
use rankwire_core::collective::{Sequence, Tag};
use spin::mutex::SpinMutex;

use self::packing::Packing;
use super::channel::{Channel, Sharing, Sweeper};
use super::dissent::{Dissent, Terms};
use super::interpreter::Interpreter;
use super::node::Cursor;
use super::task::Task;
use super::workshop::Workshop;
use crate::communicator::Context;
use crate::p2p::error_of;
use crate::progress::{Engine, Errands, Step, Worker};
use crate::{Error, Result};

/// A rank that waits looks for a sign that it does so in vain once in this many polls.
const POLLS_PER_LOOK: u32 = 64;

/// What a run borrows from its rank, under the lock.
pub(super) struct Site<'a> {
    pub context: &'a Context,
    pub channel: &'a mut Channel,
    pub engine: &'a mut Engine,
    /// Locked only under the engine's lock, so never contended.
    pub workshop: &'a SpinMutex<Workshop>,
    /// The run's own request, unless a thread is blocked on it.
    pub request: Option<RequestId>,
    pub is_about_to_sleep: bool,
    /// Takes a user's function, if other threads may want the lock while that runs.
    pub errands: Option<&'a mut Errands>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It has no place among the communicator's calls yet.
    New,
    /// It has taken its place ahead of its arguments.
    Reserved,
    /// Its buffers with gaps are copied into scratch memory, where it then works.
    Packing,
    /// It waits for its turn, or for a persistent collective's id.
    Queued,
    /// The ranks learn that the first of them has made the shared memory.
    Sharing,
    /// They learn whether all have mapped it.
    Mapping,
    /// It has its turn, and GPU work may still use its buffers.
    Turn,
    /// A GPU copies its operand into scratch memory.
    StagingIn,
    Shared,
    /// Its result is in scratch memory, and GPU work may still use its output.
    StagingOut,
    /// It goes by messages, and GPU work may still use its buffers.
    Gated,
    /// The ranks agree where a large reduction is combined, or a long copy lies.
    Census,
    Scheduled,
    /// It only waits for its messages and copies.
    Settling,
    GivingUp,
    Ended,
}

/// The next phase, or how to wait.
type Next = Result<Step<Phase>>;

pub(super) struct Run {
    pub name: &'static str,
    phase: Phase,
    /// Its place among the communicator's calls.
    number: u64,
    signature: u32,
    has_turn: bool,
    /// Its data lies in the interpreter's scratch memory.
    is_staged: bool,
    idle_polls: u32,
    cursor: Cursor,
    interpreter: Option<Box<Interpreter>>,
    packing: Option<Box<Packing>>,
    /// Set from the start in a call with bad arguments, which runs to keep its place and tell others.
    error: Option<Error>,
    given_up: Option<Sequence>,
    /// The rank that disagrees, if only its notice can say how.
    dissenter: Option<u32>,
}

impl Run {
    #[inline(always)]
    pub fn new(name: &'static str, error: Option<Error>) -> Self {
        Self {
            name,
            phase: Phase::New,
            number: 0,
            signature: 0,
            has_turn: false,
            is_staged: false,
            idle_polls: 0,
            cursor: Cursor::default(),
            interpreter: None,
            packing: None,
            error,
            given_up: None,
            dissenter: None,
        }
    }

    /// Takes its place among the communicator's calls, for an activity that is being advanced.
    pub fn reserve(&mut self, context: &Context, worker: &mut Worker) {
        let channel = worker.cells.rw(context.channel());
        (self.number, self.phase) = (channel.begin(context, &mut worker.engine), Phase::Reserved);
        if let Some(request) = worker.advancing.filter(|_| channel.takes_turns(self.number)) {
            channel.enqueue(self.number, request);
        }
    }

    /// Makes it a call with bad arguments, before its first step.
    pub fn refuse(&mut self, error: Error) {
        self.error = Some(error);
    }

    /// Follows the end of the run, outside the engine's lock.
    #[inline(always)]
    pub fn retire(&mut self, context: &Arc<Context>) {
        if let Some(sequence) = self.given_up {
            Sweeper::start(context, sequence);
        }
    }

    /// The context's channel must have been made.
    pub fn advance(
        &mut self,
        task: &mut Task,
        context: &Context,
        workshop: &SpinMutex<Workshop>,
        worker: &mut Worker,
    ) -> Step<Result<()>> {
        let (request, is_about_to_sleep) = (worker.advancing, worker.is_about_to_sleep);
        let (channel, engine) = (worker.cells.rw(context.channel()), &mut worker.engine);
        let errands = worker.is_shared.then_some(&mut worker.errands);
        let site =
            &mut Site { context, channel, engine, workshop, request, is_about_to_sleep, errands };
        let mut has_moved = false;
        if self.phase == Phase::New {
            self.number = site.channel.begin(site.context, site.engine);
            self.phase = self.take_place(task, site, request);
        }
        loop {
            let next = match self.phase {
                Phase::Shared => self.work_in_node(task, site),
                Phase::Ended if self.packing.is_none() => return Step::Done(self.end(site)),
                _ => self.advance_phase(task, site),
            };
            match next {
                Ok(Step::Done(phase)) => (self.phase, has_moved) = (phase, true),
                Ok(Step::Waiting | Step::Polling) if has_moved => return Step::Moved,
                Ok(step) => return step.map(|_| Ok(())),
                Err(error) => self.give_up(error, task, site),
            }
        }
    }

    /// Follows the taking of a number. `request` is to be resumed when its turn comes.
    #[inline(always)]
    fn take_place(
        &mut self,
        task: &Task,
        site: &mut Site<'_>,
        request: Option<RequestId>,
    ) -> Phase {
        self.signature = task.call.signature();
        if let Err(error) = site.channel.check_limit() {
            self.error.get_or_insert(error);
        }
        if site.engine.has_trouble() {
            self.error =
                site.engine.trouble_in(site.context.id).map(error_of).or(self.error.take());
        }
        let is_turn = site.channel.is_turn_of(self.number);
        if let (Sharing::Now(node), true) = (&mut site.channel.sharing, is_turn) {
            node.slots.begin(self.number, self.signature);
            self.has_turn = true;
            let is_plain = self.error.is_none() && task.input.is_plain() && task.output.is_plain();
            if is_plain {
                return Phase::Shared;
            }
            return if task.has_gaps() { Phase::Packing } else { Phase::Turn };
        }
        if let Some(request) = request.filter(|_| site.channel.takes_turns(self.number)) {
            site.channel.enqueue(self.number, request);
        }
        if task.has_gaps() { Phase::Packing } else { Phase::Queued }
    }

    #[inline(never)]
    fn advance_phase(&mut self, task: &mut Task, site: &mut Site<'_>) -> Next {
        match self.phase {
            Phase::Reserved => Ok(Step::Done(self.take_place(task, site, None))),
            Phase::Packing => Ok(self.pack(task, site)),
            Phase::Queued => self.await_turn(task, site),
            Phase::Sharing | Phase::Mapping => self.set_up_sharing(task, site),
            Phase::Turn => self.start_turn(task, site),
            Phase::StagingIn => self.settle(task, site, Phase::Shared),
            Phase::StagingOut => self.stage_out(task, site),
            Phase::Gated => self.start_schedule(task, site),
            Phase::Census => self.take_census(task, site),
            Phase::Scheduled => self.follow_schedule(task, site),
            Phase::Settling => self.settle(task, site, Phase::Ended),
            Phase::GivingUp => Ok(self.wind_down(task, site)),
            Phase::Ended => Ok(self.unpack(site)),
            Phase::New | Phase::Shared => unreachable!("`advance` takes these"),
        }
    }

    fn await_turn(&mut self, task: &Task, site: &mut Site<'_>) -> Next {
        match site.context.own_space.as_ref().map(|space| space.agreed()) {
            Some(None) => return Ok(Step::Waiting),
            Some(Some(Err(error))) => {
                self.error = Some(error.clone());
                return Ok(Step::Done(Phase::Ended));
            }
            _ => {}
        }
        if !site.channel.takes_turns(self.number) {
            return Ok(Step::Done(Phase::Gated));
        } else if !site.channel.is_turn_of(self.number) {
            return Ok(Step::Parked);
        }
        self.has_turn = true;
        let Sharing::Now(node) = &mut site.channel.sharing else {
            return Ok(Step::Done(self.share_memory(task, site)));
        };
        node.slots.begin(self.number, self.signature);
        Ok(Step::Done(Phase::Turn))
    }

    /// Lets the next call use the shared memory.
    #[inline(always)]
    fn end_turn(&mut self, site: &mut Site<'_>, has_given_up: bool) {
        if std::mem::take(&mut self.has_turn) {
            if let Sharing::Now(node) = &mut site.channel.sharing {
                node.end(has_given_up);
                in_node::wake_sleepers(node, site.context, site.engine);
            }
            site.channel.end_turn(site.engine);
        }
    }

    fn sequence(&self) -> Sequence {
        Sequence::of(self.number)
    }

    fn tag(&self, task: &Task) -> Tag {
        Tag::of(self.sequence(), &task.call)
    }

    fn interpreter(&mut self, task: &Task, site: &mut Site<'_>) -> &mut Interpreter {
        self.interpreter.get_or_insert_with(|| site.channel.take_interpreter(&task.call))
    }

    /// Whether this fruitless poll is one that looks further.
    #[inline(always)]
    fn is_due_to_look(&mut self, site: &Site<'_>) -> bool {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        site.is_about_to_sleep || self.idle_polls.is_multiple_of(POLLS_PER_LOOK)
    }

    #[cold]
    fn give_up(&mut self, error: Error, task: &Task, site: &mut Site<'_>) {
        let mut sequence = self.sequence();
        if matches!(self.phase, Phase::Sharing | Phase::Mapping) {
            (site.channel.sharing, sequence) =
                (Sharing::Never, Sequence::of(super::channel::SET_UP));
        }
        let (terms, dissenter) = (Terms::of(&task.call), self.dissenter.map(|it| it as usize));
        self.interpreter.get_or_insert_default().messages.give_up(site, sequence, terms, dissenter);
        self.error.get_or_insert(error);
        (self.phase, self.given_up) = (Phase::GivingUp, Some(sequence));
    }

    /// The error for a rank that disagrees. Unless that has both lengths, its notice is waited for.
    #[cold]
    fn blame(&mut self, task: &Task, dissent: Dissent) -> Error {
        dissent.lengths(&task.call).unwrap_or_else(|| {
            self.dissenter = Some(dissent.peer as u32);
            dissent.error()
        })
    }

    fn wind_down(&mut self, task: &Task, site: &mut Site<'_>) -> Step<Phase> {
        let interpreter = self.interpreter.get_or_insert_default();
        let notice = interpreter.messages.read_notice(site);
        // Discarding the peer's messages would let it end its call, and never send a notice.
        if let Step::Done(notice) = &notice {
            site.channel.sweep(site.context, site.engine, self.given_up, |_| false);
            self.error = notice.and_then(|it| it.lengths(&task.call)).or(self.error.take());
        }
        if site.engine.has_trouble() {
            interpreter.messages.recall(site);
        }
        // The first error is the one to report. A GPU may still be reading the slots.
        let is_settled = interpreter.is_settled(site).unwrap_or(false);
        if interpreter.has_gpu_ended(site).unwrap_or(true) {
            self.end_turn(site, true);
        }
        if is_settled && matches!(notice, Step::Done(_)) {
            Step::Done(Phase::Ended)
        } else {
            Step::Polling
        }
    }

    #[inline(always)]
    fn end(&mut self, site: &mut Site<'_>) -> Result<()> {
        site.channel.end();
        if let Some(mut interpreter) = self.interpreter.take() {
            interpreter.release(site);
            site.channel.keep_interpreter(interpreter);
        }
        let (rank, name) = (site.context.rank, self.name);
        self.error.take().map_or(Ok(()), |it| Err(it.during(format_args!("rank {rank}: {name}"))))
    }
}
