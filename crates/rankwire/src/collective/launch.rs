//! Joins typed buffers to a run: blocking, or as a request.

use std::sync::Arc;

use bytemuck::Pod;
use spin::mutex::SpinMutex;

use super::run::{Run, Setting};
use super::task::{Arguments, Task};
use super::workshop::Workshop;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::{Activity, Desk, Purpose, Step};
use crate::request::Held;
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
        self.lend().map(Some)
    }
}

impl<B: BufferMut> sealed::Write for B {
    const MOVES: bool = B::IS_INLINE;

    #[inline(always)]
    fn write(&mut self) -> Result<Option<Loan>> {
        self.lend_mut().map(Some)
    }
}

impl Communicator {
    /// Lends a call's buffers, which must then stay where they are until its run has ended.
    #[inline(always)]
    pub(crate) fn arguments<T: Pod>(
        &self,
        input: &impl Input<T>,
        output: &mut impl Output<T>,
    ) -> Result<Arguments<'_>> {
        let (input, output) = (input.read()?, output.write()?);
        Ok(Arguments { context: &self.context, input, output, unit: size_of::<T>().max(1) })
    }

    /// Blocks until the task has ended.
    pub(super) fn complete(&self, name: &'static str, task: Result<Task>) -> Result<()> {
        let setting = Setting { context: &self.context, workshop: self.workshop() };
        let mut run = Run::new(self, name, task);
        let outcome = wait(&mut run, setting);
        run.retire(&self.context);
        outcome
    }

    /// Starts a request that owns both buffers.
    pub(super) fn launch<T: Pod, I: Input<T> + Send, O: Output<T> + Send>(
        &self,
        name: &'static str,
        buffers: (I, O),
        describe: impl FnOnce(Arguments<'_>) -> Result<Task>,
    ) -> Request<(I, O)> {
        let mut held = Held::new(buffers, I::MOVES || O::MOVES);
        let (input, output) = held.get();
        let task = self.arguments(input, output).and_then(describe);
        Request::start(held, &self.context, self.activity(name, task))
    }

    /// The task as an activity. Its first step gives it its place among the communicator's calls.
    pub(crate) fn activity(&self, name: &'static str, task: Result<Task>) -> Box<dyn Activity> {
        Box::new(Background {
            run: Some(Run::new(self, name, task)),
            context: Arc::clone(&self.context),
            workshop: Arc::clone(self.workshop()),
        })
    }
}

fn wait(run: &mut Run, setting: Setting<'_>) -> Result<()> {
    let name = run.name;
    let purpose = || Some(Purpose::Collective(name, setting.context.id));
    setting
        .context
        .progress
        .enter()
        .wait_for(purpose, |state| run.advance(setting, &mut state.desk))
}

/// A run that nobody blocks on.
struct Background {
    /// `None` only while it is dropped.
    run: Option<Run>,
    context: Arc<Context>,
    workshop: Arc<SpinMutex<Workshop>>,
}

impl Activity for Background {
    fn advance(&mut self, desk: &mut Desk) -> Step<Result<Status>> {
        let setting = Setting { context: &self.context, workshop: &self.workshop };
        match self.run.as_mut().expect("it has not been dropped").advance(setting, desk) {
            Step::Done(outcome) => Step::Done(outcome.map(|()| Status::blank(self.context.rank))),
            Step::Moved => Step::Moved,
            Step::Waiting => Step::Waiting,
            Step::Polling => Step::Polling,
        }
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Collective(self.run.as_ref()?.name, self.context.id))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(run) = self.run.take() {
            run.retire(&self.context);
        }
    }
}
