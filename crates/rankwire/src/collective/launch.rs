//! Joins typed buffers to a run: blocking, or as a request.

use std::sync::Arc;

use bytemuck::Pod;
use rankwire_core::RequestId;
use spin::mutex::SpinMutex;

use super::run::Run;
use super::task::{Arguments, Task};
use super::workshop::Workshop;
use crate::buffer::{LendMut, Loan, through_byte};
use crate::communicator::Context;
use crate::progress::{Activity, Entered, Purpose, Step, Worker};
use crate::request::{Held, RequestState};
use crate::{Buffer, BufferMut, Communicator, Request, Result, Status};

/// Stands for a buffer whose data is in the call's other buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InPlace;

/// What a rank contributes to a collective: a [`Buffer`] of `T`, or [`InPlace`].
pub trait Input<T>: sealed::Read {}

/// Where a scatter puts a rank's block: a [`BufferMut`] of `T`, or at the root [`InPlace`].
pub trait Output<T>: sealed::Write {}

mod sealed {
    use super::{Loan, Result};

    pub(crate) trait Read {
        const MOVES: bool = false;

        fn read(&self) -> Result<Option<Loan>> {
            Ok(None)
        }
    }

    pub(crate) trait Write {
        const MOVES: bool = false;

        fn write(&mut self) -> Result<Option<Loan>> {
            Ok(None)
        }

        #[inline(always)]
        fn as_bool(&mut self) -> Option<&mut bool> {
            None
        }
    }
}

impl<T> Input<T> for InPlace {}
impl<T> Output<T> for InPlace {}
impl sealed::Read for InPlace {}
impl sealed::Write for InPlace {}
impl<B: Buffer> Input<B::Element> for B {}
impl<B: BufferMut> Output<B::Element> for B {}

impl<B: Buffer> sealed::Read for B {
    const MOVES: bool = B::IS_INLINE;

    #[inline(always)]
    fn read(&self) -> Result<Option<Loan>> {
        self.lend_spread().map(Some)
    }
}

impl<B: BufferMut> sealed::Write for B {
    const MOVES: bool = B::IS_INLINE;

    #[inline(always)]
    fn write(&mut self) -> Result<Option<Loan>> {
        self.lend_spread_mut().map(Some)
    }

    #[inline(always)]
    fn as_bool(&mut self) -> Option<&mut bool> {
        LendMut::as_bool(self)
    }
}

impl Communicator {
    /// Lends a call's buffers to a barrier's task, and has `describe` make it that call's. The
    /// buffers must then stay where they are until its run has ended.
    #[inline(always)]
    pub(crate) fn describe<T: Pod>(
        &self,
        task: &mut Task,
        input: &impl Input<T>,
        output: &mut impl Output<T>,
        describe: impl FnOnce(Arguments<'_>) -> Result<()>,
    ) -> Result<()> {
        describe(task.lend(&self.context, [input.read()?, output.write()?], size_of::<T>()))
    }

    /// Blocks until the call has ended.
    #[inline(always)]
    pub(super) fn complete<T: Pod>(
        &self,
        name: &'static str,
        input: &impl Input<T>,
        output: &mut impl Output<T>,
        describe: impl FnOnce(Arguments<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut task = Task::barrier();
        if let Some(flag) = sealed::Write::as_bool(output) {
            return through_byte(flag, |byte| {
                let checked =
                    self.describe_bool(&mut task, input.read(), byte.lend_mut(), describe);
                self.wait_for_task(name, &mut task, checked)
            });
        }
        let checked = self.describe(&mut task, input, output, describe);
        self.wait_for_task(name, &mut task, checked)
    }

    /// As [`Self::describe`], where the output is a `bool` that the caller has taken care of.
    pub(super) fn describe_bool(
        &self,
        task: &mut Task,
        input: Result<Option<Loan>>,
        output: Result<Loan>,
        describe: impl FnOnce(Arguments<'_>) -> Result<()>,
    ) -> Result<()> {
        describe(task.lend(&self.context, [input?, Some(output?)], 1))
    }

    #[inline(never)]
    pub(super) fn wait_for_task(
        &self,
        name: &'static str,
        task: &mut Task,
        checked: Result<()>,
    ) -> Result<()> {
        let (context, workshop) = (self.context.whole(), &**self.workshop());
        let mut run = self.new_run(name, task, checked);
        let outcome = context.progress.enter().wait_for(
            || Some(Purpose::Collective(name, context.id)),
            #[inline(always)]
            |state| {
                let step = run.advance(task, context, workshop, &mut state.worker);
                state.take_errands();
                step
            },
        );
        run.retire(context);
        outcome
    }

    #[inline(always)]
    fn new_run(&self, name: &'static str, task: &mut Task, checked: Result<()>) -> Run {
        self.make_channel();
        if checked.is_err() {
            *task = Task::barrier();
        }
        Run::new(name, checked.err())
    }

    /// Starts a request that owns both buffers.
    pub(super) fn launch<T: Pod, I: Input<T> + Send, O: Output<T> + Send>(
        &self,
        name: &'static str,
        mut buffers: (I, O),
        describe: impl FnOnce(Arguments<'_>) -> Result<()>,
    ) -> Request<(I, O)> {
        let mut task = Task::barrier();
        if sealed::Write::as_bool(&mut buffers.1).is_some() {
            let mut input = Ok(None);
            let (held, output) = Held::with_bool(buffers, |buffers| {
                input = buffers.0.read();
                sealed::Write::as_bool(&mut buffers.1)
            });
            let checked = self.describe_bool(&mut task, input, output, describe);
            return self.request(name, held, &mut task, checked);
        }
        let mut held = Held::new(buffers, I::MOVES || O::MOVES);
        let (input, output) = held.get();
        let checked = self.describe(&mut task, input, output, describe);
        self.request(name, held, &mut task, checked)
    }

    /// Starts a task on the held buffers.
    #[inline(always)]
    pub(super) fn request<B: Send>(
        &self,
        name: &'static str,
        held: Held<B>,
        task: &mut Task,
        checked: Result<()>,
    ) -> Request<B> {
        match self.post_task(name, task, checked).map(|(_, id)| id) {
            Some(id) => Request::new(held, Some(&self.context), RequestState::Posted(id)),
            None => Request::ended(held, Status::blank(self.context.rank)),
        }
    }

    /// Starts a task, and keeps the lock. `None` if it has succeeded at once, and needs no request.
    #[inline(never)]
    pub(super) fn post_task(
        &self,
        name: &'static str,
        task: &mut Task,
        checked: Result<()>,
    ) -> Option<(Entered<'_>, RequestId)> {
        let (context, workshop) = (self.context.whole(), self.workshop());
        let mut run = self.new_run(name, task, checked);
        let mut entered = context.progress.enter();
        let pending = entered.start_unboxed(
            &mut (&mut run, task),
            |(run, task), worker| {
                let step = run.advance(task, context, workshop, worker);
                step.map(|outcome| outcome.map(|()| Status::blank(context.rank)))
            },
            |(run, task)| {
                Box::new(Background {
                    run: std::mem::replace(run, Run::new(name, None)),
                    task: std::mem::replace(task, Task::barrier()),
                    context: Arc::clone(context),
                    workshop: Arc::clone(workshop),
                })
            },
        );
        if pending.is_none() {
            // No wait will start what is held back.
            entered.flush();
        }
        pending.map(|id| (entered, id))
    }

    /// The call that `describe` makes of a barrier's task, as an activity. Its first step gives it
    /// its place among the communicator's calls.
    pub(crate) fn activity(
        &self,
        name: &'static str,
        describe: impl FnOnce(&mut Task) -> Result<()>,
    ) -> Box<dyn Activity> {
        Box::new(self.background(name, describe))
    }

    #[inline(always)]
    pub(super) fn background(
        &self,
        name: &'static str,
        describe: impl FnOnce(&mut Task) -> Result<()>,
    ) -> Background {
        let mut task = Task::barrier();
        let checked = describe(&mut task);
        let run = self.new_run(name, &mut task, checked);
        let (context, workshop) = (Arc::clone(self.context.whole()), Arc::clone(self.workshop()));
        Background { run, task, context, workshop }
    }
}

/// A run that nobody blocks on.
pub(super) struct Background {
    run: Run,
    task: Task,
    context: Arc<Context>,
    workshop: Arc<SpinMutex<Workshop>>,
}

impl Background {
    /// Takes its place among the communicator's calls, before its arguments are known.
    pub fn reserve(&mut self, worker: &mut Worker) {
        self.run.reserve(&self.context, worker);
    }

    /// Gives a barrier whose place is reserved the arguments of another call, or their error.
    pub fn describe(&mut self, describe: impl FnOnce(&mut Task, &Context) -> Result<()>) {
        if let Err(error) = describe(&mut self.task, &self.context) {
            self.task = Task::barrier();
            self.run.refuse(error);
        }
    }
}

impl Activity for Background {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let step = self.run.advance(&mut self.task, &self.context, &self.workshop, worker);
        step.map(|outcome| outcome.map(|()| Status::blank(self.context.rank)))
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Collective(self.run.name, self.context.id))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.run.retire(&self.context);
    }
}
