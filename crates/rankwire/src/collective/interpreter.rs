//! Carries out the schedule of a collective, step by step and without blocking.

use gpu_attr::Attributes;
use gpu_mem::Device;
use rankwire_core::collective::{self as core, Area, Call, Place, Schedule, Tag};

use super::census::Census;
use super::combine::combine;
use super::messages::Messages;
use super::reducer::Combiner;
use super::run::Site;
use super::scratch::Scratch;
use super::workshop::Batch;
use crate::Result;
use crate::buffer::{Span, host_span};
use crate::progress::{Errand, Step};

/// What a schedule works on.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub call: &'a Call,
    pub combiner: Option<&'a Combiner>,
    pub tag: Tag,
    /// The input and the output.
    pub areas: [&'a Span; 2],
}

/// All that a collective has under way outside shared memory. Reusing it allocates nothing.
#[derive(Default)]
pub(super) struct Interpreter {
    schedule: Schedule,
    /// The call whose whole schedule that is.
    planned: Option<Call>,
    next_step: usize,
    next_segment: Option<usize>,
    pub messages: Messages,
    pub scratch: Option<Scratch>,
    /// The GPU on which this rank combines, unless it has to stage.
    pub gpu: Option<Device>,
    batch: Option<Batch>,
    /// A user's function that runs outside the lock.
    errand: Option<Errand<Result<()>>>,
    /// This rank's answers, and all ranks'.
    pub census: [Census; 2],
}

impl Interpreter {
    pub fn has_planned(&self, call: &Call) -> bool {
        self.planned.as_ref() == Some(call)
    }

    pub fn is_blank(&self) -> bool {
        self.planned.is_none()
    }

    /// Readies it for another job.
    pub fn rewind(&mut self) {
        (self.next_step, self.next_segment) = (usize::MAX, Some(0));
    }

    /// The two halves of the census as an input and an output.
    pub fn census_areas(&mut self) -> [Span; 2] {
        [0, 1].map(|half| {
            let address = (&raw mut self.census[half]).expose_provenance();
            // SAFETY: an interpreter is boxed, and these are left alone until their job has ended.
            unsafe { host_span(address, size_of::<Census>()) }
        })
    }

    /// Goes as far as it can. It is `Waiting` for its messages, and `Polling` for a GPU.
    pub fn advance(&mut self, site: &mut Site<'_>, job: Job<'_>) -> Result<Step<()>> {
        let mut has_moved = false;
        loop {
            match (self.schedule.steps().get(self.next_step).copied(), self.next_segment) {
                (Some(core::Step::Wait), _) if !self.is_settled(site)? => {
                    return Ok(if has_moved { Step::Moved } else { self.pause() });
                }
                (Some(step), _) => self.take(step, site, job)?,
                (None, Some(start)) => {
                    self.plan(site, job, start)?;
                    // Other threads get the lock between segments.
                    if start > 0 {
                        return Ok(Step::Moved);
                    }
                }
                (None, None) => return Ok(Step::Done(())),
            }
            has_moved = true;
        }
    }

    /// How to wait until it is settled.
    pub fn pause<T>(&self) -> Step<T> {
        if self.batch.is_some() || self.errand.is_some() { Step::Polling } else { Step::Waiting }
    }

    /// Makes the steps of a segment, and finds their working memory.
    fn plan(&mut self, site: &mut Site<'_>, job: Job<'_>, start: usize) -> Result<()> {
        let has_device_memory = job.areas.iter().any(|span| span.is_device());
        let on_gpu = self.gpu.as_ref().filter(|_| has_device_memory);
        let staged = job.combiner.is_some() && has_device_memory && on_gpu.is_none();
        (self.next_step, self.next_segment) = (0, None);
        if staged || start > 0 || !self.has_planned(job.call) {
            let call = Call { staged, ..job.call.clone() };
            self.next_segment =
                self.schedule.plan(&call, &site.channel.topology, site.context.rank, start);
            self.planned = (start == 0 && self.next_segment.is_none()).then_some(call);
        }
        let len = self.schedule.scratch_len();
        let suits = |span: Span| span.len() >= len && span.is_device() == on_gpu.is_some();
        if len == 0 || self.scratch.as_ref().is_some_and(|scratch| suits(scratch.span)) {
            return Ok(());
        }
        let mut workshop = site.workshop.lock();
        if let Some(unsuited) = self.scratch.take() {
            workshop.store.give_back(unsuited);
        }
        self.scratch = Some(match on_gpu.map(|gpu| workshop.store.device(gpu, len)) {
            Some(Some(scratch)) => scratch,
            Some(None) => {
                tracing::debug!("no device memory for {len} bytes, so a reduction is staged");
                drop(workshop);
                self.gpu = None;
                return self.plan(site, job, start);
            }
            None if has_device_memory => workshop.pinned(len)?,
            None => workshop.store.heap(len)?,
        });
        Ok(())
    }

    #[inline(always)]
    fn span(&self, job: Job<'_>, place: Place) -> Span {
        match (place.area, &self.scratch) {
            (Area::Input, _) if place.len > 0 => job.areas[0].part(place.offset, place.len),
            (Area::Output, _) if place.len > 0 => job.areas[1].part(place.offset, place.len),
            (_, Some(scratch)) if place.len > 0 => scratch.span.part(place.offset, place.len),
            _ => Span::empty(Attributes::HOST),
        }
    }

    #[inline]
    fn take(&mut self, step: core::Step, site: &mut Site<'_>, job: Job<'_>) -> Result<()> {
        self.next_step += 1;
        match step {
            core::Step::Send { peer, from } => {
                let from = self.span(job, from);
                self.messages.send(site, peer, job.tag, from)?;
            }
            core::Step::Receive { peer, to } => {
                let (to, may_be_short) = (self.span(job, to), job.call.may_receive_less());
                self.messages.receive(site, peer, job.tag, to, may_be_short)?;
            }
            core::Step::Copy { to, from } => {
                self.copy(site, self.span(job, to), self.span(job, from))
            }
            core::Step::Reduce { to, left, right } => {
                let [to, left, right] = [to, left, right].map(|place| self.span(job, place));
                let combiner = job.combiner.expect("a reduction has a combiner");
                if let (Combiner::Function { .. }, Some(errands)) = (combiner, &mut site.errands) {
                    let combiner = combiner.clone();
                    self.errand = Some(errands.add(move || combine(&combiner, to, left, right)));
                    return Ok(());
                } else if !to.is_device() {
                    return combine(combiner, to, left, right);
                }
                site.workshop.lock().reduce(&mut self.batch, combiner, [to, left, right]);
            }
            core::Step::Wait => {}
        }
        Ok(())
    }

    /// Copies between spans of one length: now, or by a GPU before it is settled.
    pub fn copy(&mut self, site: &mut Site<'_>, to: Span, from: Span) {
        if !to.is_device() && !from.is_device() {
            to.copy_from(from);
        } else if !to.is_empty()
            && to.address() != from.address()
            && !self.messages.copy_by_staging(site, to, from)
        {
            site.workshop.lock().copy(&mut self.batch, to, from);
        }
    }

    /// Whether all its copies, kernels and functions have ended.
    #[inline]
    pub fn has_gpu_ended(&mut self, site: &mut Site<'_>) -> Result<bool> {
        if self.batch.is_some() {
            site.workshop.lock().settle(&mut self.batch).transpose()?;
        }
        let combined = self.errand.take_if(|errand| errand.get().is_some());
        combined.and_then(|errand| errand.get().cloned()).transpose()?;
        Ok(self.batch.is_none() && self.errand.is_none())
    }

    /// Takes in what has ended, and says whether that was everything.
    #[inline]
    pub fn is_settled(&mut self, site: &mut Site<'_>) -> Result<bool> {
        let has_gpu_ended = self.has_gpu_ended(site)?;
        self.messages.collect(site)?;
        Ok(has_gpu_ended && self.messages.is_empty())
    }

    /// Gives back what one call has used. It is settled.
    pub fn release(&mut self, site: &mut Site<'_>) {
        self.gpu = None;
        if let Some(scratch) = self.scratch.take() {
            site.workshop.lock().store.give_back(scratch);
        }
    }
}
