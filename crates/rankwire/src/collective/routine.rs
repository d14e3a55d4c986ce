//! The short way of a blocking barrier, or a small built-in allreduce in host memory.
//!
//! Programs repeat these calls, and setting up a run costs more than their messages do. So each
//! thread keeps its latest ones checked and planned. The messages are those that a run would send.

use std::cell::RefCell;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use gpu_attr::Attributes;
use gpu_mem::{Element, Operation};
use rankwire_core::collective::{
    self as core, Call, Collective, Place, SMALL_REDUCTION, Schedule, Sequence, Share, Tag,
};

use super::arithmetic::{Kernel, kernel};
use super::channel::{Channel, Sweeper};
use super::messages::Messages;
use super::reducer::Combiner;
use super::scratch::Line;
use crate::buffer::{Loan, Span};
use crate::communicator::Context;
use crate::progress::{Entered, Purpose, Step};
use crate::{Communicator, Error, Result};

/// The most routines that a thread keeps.
const KEPT: usize = 8;
/// A wait that lasts longer than this many polls looks for a sign that it is in vain.
const TRUSTING_POLLS: u32 = 32;

thread_local!(static ROUTINES: RefCell<Vec<Routine>> = const { RefCell::new(Vec::new()) });

/// All that tells one call of a communicator from another, but for where its buffers are.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    len: usize,
    /// `None` for a barrier.
    reduction: Option<(Element, Operation)>,
    in_place: bool,
}

struct Routine {
    shape: Shape,
    channel: Arc<Channel>,
    tag: Tag,
    schedule: Schedule,
    kernel: Option<Kernel>,
    scratch: Vec<Line>,
    messages: Messages,
}

/// `None` if the call has to take the long way.
pub(super) fn barrier(communicator: &Communicator) -> Option<Result<()>> {
    // SAFETY: no bytes are lent.
    unsafe { perform(communicator, Shape { len: 0, reduction: None, in_place: false }, [0; 2]) }
}

/// `None` if the call has to take the long way, which also words what is wrong with its arguments.
#[inline(always)]
pub(super) fn allreduce(
    communicator: &Communicator,
    input: Option<&Loan>,
    output: &Loan,
    combiner: &Combiner,
) -> Option<Result<()>> {
    let &Combiner::BuiltIn(element, operation) = combiner else { return None };
    let (to, len) = (output.span.address(), output.span.len());
    let suits = |input: &Loan| {
        input.is_plain() && input.span.len() == len && input.span.address().abs_diff(to) >= len
    };
    if len > SMALL_REDUCTION || !output.is_plain() || !input.is_none_or(suits) {
        return None;
    }
    let shape = Shape { len, reduction: Some((element, operation)), in_place: input.is_none() };
    let from = input.map_or(to, |input| input.span.address());
    // SAFETY: the loans outlast the call, and have just been found to be as it asks.
    unsafe { perform(communicator, shape, [from, to]) }
}

/// # Safety
/// `buffers` are the addresses of the input and the output. Each is host memory of the shape's length
/// that is lent for the call, the output for writing. They are apart, unless the shape is in place.
unsafe fn perform(
    communicator: &Communicator,
    shape: Shape,
    buffers: [usize; 2],
) -> Option<Result<()>> {
    let context = &communicator.context;
    let with_routines = |routines: &RefCell<Vec<Routine>>| {
        // A waker or a destructor that runs during a wait may make a call of its own.
        let mut routines = routines.try_borrow_mut().ok()?;
        let fits =
            |it: &Routine| it.shape == shape && it.channel.context.as_ptr() == Arc::as_ptr(context);
        let index = routines.iter().position(fits);
        let index = index.or_else(|| learn(&mut routines, communicator, shape))?;
        // SAFETY: passed on.
        Some(unsafe { routines[index].run(context, buffers) })
    };
    ROUTINES.try_with(with_routines).ok()?
}

/// Adds a routine and says where, unless the shape is not valid.
#[cold]
fn learn(routines: &mut Vec<Routine>, communicator: &Communicator, shape: Shape) -> Option<usize> {
    // Only a run waits for the ranks to agree on a persistent collective's id.
    if communicator.context.own_space.is_some() {
        return None;
    }
    let (collective, kernel) = match shape.reduction {
        None => (Collective::Barrier, None),
        Some((element, _)) if !shape.len.is_multiple_of(element.size()) => return None,
        Some((element, operation)) => {
            let reduction = Combiner::BuiltIn(element, operation).reduction(Share::All, shape.len);
            (Collective::Reduce(reduction), Some(kernel(element, operation)?))
        }
    };
    // The oldest gives up its allocations, so that a program with many shapes makes none.
    let oldest = (routines.len() == KEPT).then(|| routines.remove(0));
    let (mut schedule, mut scratch, messages) =
        oldest.map(|it| (it.schedule, it.scratch, it.messages)).unwrap_or_default();
    let (call, channel) = (Call::new(collective, shape.in_place), communicator.channel());
    let rest = schedule.plan(&call, &channel.topology, communicator.rank(), 0);
    assert!(rest.is_none(), "a small reduction is one segment");
    if size_of_val(&scratch[..]) < schedule.scratch_len() {
        scratch = Line::zeroed(schedule.scratch_len());
    }
    let tag = Tag::of(Sequence::default(), &call);
    routines.push(Routine { shape, channel, tag, schedule, kernel, scratch, messages });
    Some(routines.len() - 1)
}

#[inline(never)]
fn wait(
    context: &Context,
    entered: &mut Entered<'_>,
    channel: &Channel,
    messages: &mut Messages,
    name: &'static str,
    tag: Tag,
) -> Result<()> {
    let (purpose, mut polls) = (|| Some(Purpose::Collective(name, context.id)), 0_u32);
    entered.wait_for(purpose, |state| {
        let engine = &mut state.desk.engine;
        polls = polls.saturating_add(1);
        match messages.collect(context, engine) {
            Ok(()) if messages.is_empty() => Step::Done(Ok(())),
            Ok(()) if polls <= TRUSTING_POLLS => Step::Polling,
            Ok(()) => channel.find_dissent(context, engine, tag).err().map(Err).into(),
            Err(error) => Step::Done(Err(error)),
        }
    })
}

impl Shape {
    fn name(self) -> &'static str {
        if self.reduction.is_some() { "allreduce" } else { "barrier" }
    }
}

impl Routine {
    /// # Safety
    /// As for [`perform`].
    #[inline(always)]
    unsafe fn run(&mut self, context: &Arc<Context>, buffers: [usize; 2]) -> Result<()> {
        let mut entered = context.progress.enter();
        let sequence = self.channel.begin(context, &mut entered.desk.engine);
        // SAFETY: passed on. No message is left when this function returns.
        match unsafe { self.walk(context, &mut entered, self.tag.at(sequence), buffers) } {
            Ok(()) => {
                self.channel.end();
                Ok(())
            }
            Err(error) => Err(self.give_up(context, entered, sequence, error)),
        }
    }

    /// # Safety
    /// As for [`perform`]. After an error, the loans last until the messages have ended.
    #[inline(always)]
    unsafe fn walk(
        &mut self,
        context: &Context,
        entered: &mut Entered<'_>,
        tag: Tag,
        [input, output]: [usize; 2],
    ) -> Result<()> {
        let Self { shape, channel, schedule, kernel, scratch, messages, .. } = self;
        channel.check_limit()?;
        let scratch = (scratch.as_mut_ptr().expose_provenance(), size_of_val(&scratch[..]));
        let areas = [(input, shape.len), (output, shape.len), scratch];
        let span = |place: &Place| {
            let (start, len) = areas[place.area as usize];
            assert!(place.len == 0 || place.offset + place.len <= len, "a step leaves its buffer");
            // SAFETY: it lies in host memory that is lent, and a schedule never writes its input.
            unsafe { Span::new(start + place.offset, place.len, false, Attributes::HOST) }
        };
        for step in schedule.steps() {
            let engine = &mut entered.desk.engine;
            match step {
                core::Step::Send { peer, from } => {
                    messages.send(context, engine, *peer, tag, span(from))?
                }
                core::Step::Receive { peer, to } => {
                    messages.receive(context, engine, *peer, tag, span(to))?
                }
                core::Step::Copy { to, from } => span(to).write(span(from).bytes()),
                core::Step::Reduce { to, left, right } => {
                    let start = |place| with_exposed_provenance_mut(span(place).address());
                    let kernel = kernel.expect("a barrier combines nothing");
                    // SAFETY: a step's places have one length, and lie as the kernel asks.
                    unsafe { kernel(start(to), start(left), start(right), to.len) };
                }
                core::Step::Wait if messages.is_empty() => {}
                core::Step::Wait => {
                    messages.await_briefly(entered)?;
                    if !messages.is_empty() {
                        wait(context, entered, channel, messages, shape.name(), tag)?;
                    }
                }
                core::Step::Absorb { .. } => {
                    unreachable!("a small reduction is not cut into packets")
                }
            }
        }
        Ok(())
    }

    /// Tells the peers, and waits until the buffers are free.
    #[cold]
    fn give_up(
        &mut self,
        context: &Arc<Context>,
        mut entered: Entered<'_>,
        sequence: Sequence,
        error: Error,
    ) -> Error {
        let (name, Self { channel, messages, .. }) = (self.shape.name(), self);
        messages.give_up(context, &mut entered.desk.engine, sequence);
        let purpose = || Some(Purpose::Collective(name, context.id));
        entered.wait_for(purpose, |state| {
            channel.sweep(context, &mut state.desk.engine, Some(sequence), |_| false);
            // The first error is the one to report.
            let _ = messages.collect(context, &mut state.desk.engine);
            if messages.is_empty() { Step::Done(()) } else { Step::Polling }
        });
        channel.end();
        drop(entered);
        Sweeper::start(context, channel, sequence);
        error.during(format_args!("rank {}: {name}", context.rank))
    }
}
