//! Carries out one rank's part in a collective, step by step and without blocking.
//!
//! A rank that meets an error, or a message that does not fit its idea of the call, *gives up*: it
//! tells every peer, sends no more data, and ends once its buffers are free.

use std::cell::Cell;
use std::sync::Arc;

use gpu_attr::Attributes;
use gpu_mem::Device;
use netmod_shm::SharedBuffer;
use rankwire_core::collective::{self as core, Area, Place, Schedule, Sequence, Tag};
use spin::mutex::SpinMutex;

use super::census::{Census, Wish};
use super::channel::{Channel, Sweeper, in_job};
use super::combine::{Absorption, combine};
use super::messages::{Messages, mismatch};
use super::scratch::Scratch;
use super::task::Task;
use super::workshop::{Batch, Workshop};
use crate::buffer::Span;
use crate::communicator::Context;
use crate::progress::{Desk, Engine, Step};
use crate::{Communicator, Error, Result};

/// A rank that waits looks for stray messages once in this many polls.
const POLLS_PER_LOOK: u32 = 8;

/// The parts of a run that are on the heap. Each thread keeps those of its last run for its next.
struct Kit {
    channel: Arc<Channel>,
    schedule: Schedule,
    messages: Messages,
    /// This rank's answers, and all ranks'.
    census: [Census; 2],
}

thread_local!(static SPARE_KIT: Cell<Option<Box<Kit>>> = const { Cell::new(None) });

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It has no place among the communicator's calls yet.
    New,
    /// GPU work may still use the buffers, or a persistent collective has no id yet.
    Gated,
    Census,
    Main,
}

/// What a run borrows.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub context: &'a Arc<Context>,
    /// Locked only under the engine's lock, so never contended.
    pub workshop: &'a SpinMutex<Workshop>,
}

pub(super) struct Run {
    pub name: &'static str,
    task: Task,
    kit: Box<Kit>,
    phase: Phase,
    sequence: Sequence,
    tag: Tag,
    /// The input and output of the phase.
    areas: [Span; 2],
    next_step: usize,
    next_segment: Option<usize>,
    scratch: Option<Scratch>,
    /// The GPU on which this rank combines, unless it has to stage.
    gpu: Option<Device>,
    batch: Option<Batch>,
    idle_polls: u32,
    error: Option<Error>,
    has_given_up: bool,
}

impl Run {
    /// A call with bad arguments runs too, to keep its place and to tell the other ranks.
    #[inline(always)]
    pub fn new(communicator: &Communicator, name: &'static str, task: Result<Task>) -> Self {
        let (task, error) = match task {
            Ok(task) => (task, None),
            Err(error) => (Task::barrier(), Some(error)),
        };
        let kit = match SPARE_KIT.try_with(Cell::take).ok().flatten() {
            Some(kit) if kit.channel.context.as_ptr() == Arc::as_ptr(&communicator.context) => kit,
            Some(mut kit) => {
                kit.channel = communicator.channel();
                kit
            }
            None => {
                let (schedule, messages, census) = Default::default();
                Box::new(Kit { channel: communicator.channel(), schedule, messages, census })
            }
        };
        Self {
            name,
            areas: [task.input.span, task.output.span],
            task,
            kit,
            phase: Phase::New,
            sequence: Sequence::default(),
            tag: Tag(0),
            next_step: usize::MAX,
            next_segment: Some(0),
            scratch: None,
            gpu: None,
            batch: None,
            idle_polls: 0,
            error,
            has_given_up: false,
        }
    }

    /// Follows the end of the run, outside the engine's lock.
    #[inline]
    pub fn retire(self, context: &Arc<Context>) {
        if self.has_given_up {
            Sweeper::start(context, &self.kit.channel, self.sequence);
        }
        let _ = SPARE_KIT.try_with(|spare| spare.set(Some(self.kit)));
    }

    pub fn advance(&mut self, setting: Setting<'_>, desk: &mut Desk) -> Step<Result<()>> {
        let engine = &mut desk.engine;
        if matches!(self.phase, Phase::New | Phase::Gated) {
            self.take_place(setting, engine);
            match setting.context.own_space.as_ref().map(|space| space.agreed()) {
                Some(None) => return Step::Waiting,
                Some(Some(Err(error))) => {
                    self.error = Some(error.clone());
                    return Step::Done(self.end(setting));
                }
                _ if !self.start(setting, engine) => return Step::Polling,
                _ => {}
            }
        }
        let mut has_moved = false;
        while self.error.is_none() {
            match self.kit.schedule.steps().get(self.next_step).copied() {
                Some(core::Step::Wait) if !self.is_settled(setting, engine) => {
                    return if has_moved { Step::Moved } else { self.look_round(setting, engine) };
                }
                Some(step) => self.take(step, setting, engine),
                None => match self.next_segment {
                    Some(start) => {
                        self.plan(setting, start);
                        // Other threads get the lock between segments.
                        if start > 0 {
                            return Step::Moved;
                        }
                    }
                    None if self.phase == Phase::Census => self.close_census(),
                    None => return Step::Done(self.end(setting)),
                },
            }
            has_moved = true;
        }
        self.give_up(setting, engine)
    }

    #[inline]
    fn take_place(&mut self, setting: Setting<'_>, engine: &mut Engine) {
        if self.phase == Phase::New {
            let channel = &self.kit.channel;
            (self.sequence, self.phase) = (channel.begin(setting.context, engine), Phase::Gated);
            self.tag = Tag::of(self.sequence, &self.task.call);
            self.note(channel.check_limit());
            self.kit.messages.may_be_short =
                setting.context.allows_spare_room() && self.task.call.receives_listed_blocks();
        }
    }

    /// Starts once its buffers are ready, and says whether they are.
    #[inline]
    fn start(&mut self, setting: Setting<'_>, engine: &mut Engine) -> bool {
        for gate in [&mut self.task.input.gate, &mut self.task.output.gate] {
            match gate.as_mut().map(|gate| gate.is_open()) {
                Some(Ok(false)) => return false,
                Some(Err(fault)) => self.error = Some(Error::of_fault(fault)),
                _ => {}
            }
        }
        self.phase = Phase::Main;
        self.task.call.staged =
            self.task.combiner.is_some() && self.areas.iter().any(Span::is_device);
        if let Some(reduction) = self.task.call.large_reduction() {
            self.open_census(setting, engine, reduction.len);
        }
        true
    }

    fn open_census(&mut self, setting: Setting<'_>, engine: &Engine, len: usize) {
        let (context, combiner) = (setting.context, self.task.combiner.as_ref());
        self.gpu = combiner.and_then(|it| setting.workshop.lock().gpu_for(it, self.areas));
        let channel = &self.kit.channel;
        // Short segments would each wait for a GPU, and peers copy shared buffers without a ring.
        let shuns_packets =
            |span: &Span| span.is_device() || SharedBuffer::holds(span.address(), span.len());
        let wish = match &self.gpu {
            Some(gpu) => {
                let neighbours = in_job(context).take_while(|_| channel.topology.is_one_node());
                let turns = neighbours.filter(|&peer| engine.has_gpu_turn(peer)).count();
                Wish::Gpu { name: bytemuck::cast(gpu.uuid().0), turns }
            }
            None => match channel.wish(context, engine) {
                Wish::Packets(_) if self.areas.iter().any(shuns_packets) => Wish::Host,
                wish => wish,
            },
        };
        self.kit.census[0] = Census::new(len, self.task.call.signature(), context.rank, wish);
        self.areas = self.kit.census.each_mut().map(|census| {
            let address = std::ptr::from_mut(census).expose_provenance();
            // SAFETY: the kit is boxed, and these are left alone until the phase has ended.
            unsafe { Span::new(address, size_of::<Census>(), false, Attributes::HOST) }
        });
        self.phase = Phase::Census;
    }

    fn close_census(&mut self) {
        match self.kit.census[1].placement(self.kit.channel.topology.is_one_node()) {
            Some(placement) => self.task.call.placement = placement,
            None => self.error = Some(mismatch("the ranks' reductions differ".into())),
        }
        self.areas = [self.task.input.span, self.task.output.span];
        (self.phase, self.next_segment) = (Phase::Main, Some(0));
    }

    /// Makes the steps of a segment, and finds their working memory.
    #[inline]
    fn plan(&mut self, setting: Setting<'_>, start: usize) {
        let (Kit { schedule, channel, .. }, rank) = (&mut *self.kit, setting.context.rank);
        let on_gpu = self.gpu.as_ref().filter(|_| self.phase == Phase::Main);
        self.task.call.staged &= on_gpu.is_none();
        self.next_step = 0;
        let call = if self.phase == Phase::Census { &Census::call() } else { &self.task.call };
        self.next_segment = schedule.plan(call, &channel.topology, rank, start);
        let len = schedule.scratch_len();
        let suits = |span: Span| span.len() >= len && span.is_device() == on_gpu.is_some();
        if len == 0 || self.scratch.as_ref().is_some_and(|scratch| suits(scratch.span)) {
            return;
        }
        let mut workshop = setting.workshop.lock();
        if let Some(unsuited) = self.scratch.take() {
            workshop.store.give_back(unsuited);
        }
        let found = match on_gpu.map(|gpu| workshop.store.device(gpu, len)) {
            Some(Some(scratch)) => Ok(scratch),
            Some(None) => {
                tracing::debug!("no device memory for {len} bytes, so a reduction is staged");
                drop(workshop);
                (self.gpu, self.task.call.staged) = (None, true);
                return self.plan(setting, start);
            }
            None if self.areas.iter().any(Span::is_device) => workshop.pinned(len),
            None => workshop.store.heap(len),
        };
        let outcome = found.map(|scratch| self.scratch = Some(scratch));
        self.note(outcome);
    }

    #[inline]
    fn span(&self, place: Place) -> Span {
        match (place.area, &self.scratch) {
            (Area::Input, _) if place.len > 0 => self.areas[0].part(place.offset, place.len),
            (Area::Output, _) if place.len > 0 => self.areas[1].part(place.offset, place.len),
            (_, Some(scratch)) if place.len > 0 => scratch.span.part(place.offset, place.len),
            _ => Span::empty(Attributes::HOST),
        }
    }

    #[inline]
    fn take(&mut self, step: core::Step, setting: Setting<'_>, engine: &mut Engine) {
        self.next_step += 1;
        match step {
            core::Step::Send { peer, from } => {
                let from = self.span(from);
                let posted = self.kit.messages.send(setting.context, engine, peer, self.tag, from);
                self.note(posted);
            }
            core::Step::Receive { peer, to } => {
                let to = self.span(to);
                let posted = self.kit.messages.receive(setting.context, engine, peer, self.tag, to);
                self.note(posted);
            }
            core::Step::Copy { to, from } => match (self.span(to), self.span(from)) {
                // C programs pass their own block of one buffer as the other, for `MPI_IN_PLACE`.
                (to, from) if to.address() == from.address() => {}
                (to, from) if to.is_device() || from.is_device() => {
                    setting.workshop.lock().copy(&mut self.batch, to, from);
                }
                (to, from) if to.address().abs_diff(from.address()) < to.len() => {
                    let apart = from.bytes().to_vec();
                    to.write(&apart);
                }
                (to, from) => to.write(from.bytes()),
            },
            core::Step::Reduce { to, left, right } => {
                let [to, left, right] = [self.span(to), self.span(left), self.span(right)];
                let combiner = match (self.phase, &self.task.combiner) {
                    (Phase::Main, Some(combiner)) => combiner,
                    _ => &Census::COMBINER,
                };
                if to.is_device() {
                    setting.workshop.lock().reduce(&mut self.batch, combiner, [to, left, right]);
                } else {
                    self.note(combine(combiner, to, left, right));
                }
            }
            core::Step::Absorb { peer, to, own, via, is_left } => {
                let [to, own, via] = [to, own, via].map(|place| self.span(place));
                let absorption = Absorption { to, own, via, is_left };
                let combiner = self.task.combiner.as_ref().expect("only reductions absorb");
                let posted = self.kit.messages.absorb(
                    setting.context,
                    engine,
                    peer,
                    self.tag,
                    absorption,
                    combiner,
                );
                self.note(posted);
            }
            core::Step::Wait => {}
        }
    }

    /// Keeps the first error.
    #[inline]
    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.error.get_or_insert(error);
        }
    }

    /// Takes in what has ended, and says whether that was everything.
    #[inline]
    fn is_settled(&mut self, setting: Setting<'_>, engine: &mut Engine) -> bool {
        if let Some(verdict) = self.batch.and_then(|batch| setting.workshop.lock().poll(batch)) {
            self.batch = None;
            self.note(verdict.map_err(Error::of_fault));
        }
        let outcome = self.kit.messages.collect(setting.context, engine);
        self.note(outcome);
        self.kit.messages.is_empty() && self.batch.is_none()
    }

    /// Looks for a sign that the wait is in vain. Only after a look may the thread sleep untimed.
    #[inline]
    fn look_round(&mut self, setting: Setting<'_>, engine: &mut Engine) -> Step<Result<()>> {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        if self.error.is_none() && !self.idle_polls.is_multiple_of(POLLS_PER_LOOK) {
            return Step::Polling;
        }
        self.note(self.kit.channel.find_dissent(setting.context, engine, self.tag));
        match (&self.error, self.batch) {
            (Some(_), _) => Step::Moved,
            (None, Some(_)) => Step::Polling,
            (None, None) => Step::Waiting,
        }
    }

    #[cold]
    fn give_up(&mut self, setting: Setting<'_>, engine: &mut Engine) -> Step<Result<()>> {
        let context = setting.context;
        if !std::mem::replace(&mut self.has_given_up, true) {
            self.kit.messages.give_up(context, engine, self.sequence);
        }
        self.kit.channel.sweep(context, engine, Some(self.sequence), |_| false);
        if self.is_settled(setting, engine) { Step::Done(self.end(setting)) } else { Step::Polling }
    }

    #[inline]
    fn end(&mut self, setting: Setting<'_>) -> Result<()> {
        self.kit.channel.end();
        if let Some(scratch) = self.scratch.take() {
            setting.workshop.lock().store.give_back(scratch);
        }
        let rank = setting.context.rank;
        let blame = |error: Error| error.during(format_args!("rank {rank}: {}", self.name));
        self.error.take().map(blame).map_or(Ok(()), Err)
    }
}
