//! The first and last phases of a run whose buffers have gaps. It works on packed copies of them.

use super::{Phase, Run, Site};
use crate::Result;
use crate::buffer::{Picked, Span};
use crate::collective::scratch::Scratch;
use crate::collective::task::Task;
use crate::collective::workshop::Batch;
use crate::progress::Step;

#[derive(Default)]
pub(super) struct Packing {
    scratch: Vec<Scratch>,
    /// The output and its packed copy, until that is copied back.
    output: Option<(Picked, Span)>,
    batch: Option<Batch>,
}

impl Packing {
    /// The output is packed too, since a call may read it or leave parts of it alone.
    fn start(&mut self, task: &mut Task, site: &Site<'_>) -> Result<()> {
        let mut workshop = site.workshop.lock();
        for (loan, is_output) in [(&mut task.input, false), (&mut task.output, true)] {
            if loan.buffer.has_layout() {
                let scratch = workshop.host(loan.len(), loan.buffer.is_device())?;
                let packed = scratch.span.part(0, loan.len());
                self.scratch.push(scratch);
                let buffer = std::mem::replace(&mut loan.buffer, packed.into());
                workshop.pack(&mut self.batch, &buffer, packed);
                self.output = is_output.then_some((buffer, packed));
            }
        }
        Ok(())
    }
}

impl Run {
    /// An error is only noted, since the call must still take its turn in order to give up.
    pub(super) fn pack(&mut self, task: &mut Task, site: &Site<'_>) -> Step<Phase> {
        if self.packing.is_none() {
            let mut packing = Box::<Packing>::default();
            let started = match task.are_gates_open() {
                Ok(false) => return Step::Polling,
                verdict => verdict.and_then(|_| packing.start(task, site)),
            };
            (self.error, self.packing) = (self.error.take().or(started.err()), Some(packing));
        }
        self.await_copies(site).map(|()| if self.has_turn { Phase::Turn } else { Phase::Queued })
    }

    pub(super) fn unpack(&mut self, site: &Site<'_>) -> Step<Phase> {
        if let Some(packing) = &mut self.packing
            && let Some((output, packed)) = packing.output.take().filter(|_| self.error.is_none())
        {
            site.workshop.lock().unpack(&mut packing.batch, &output, packed);
        }
        self.await_copies(site).map(|()| {
            let used = self.packing.take().into_iter().flat_map(|packing| packing.scratch);
            used.for_each(|scratch| site.workshop.lock().store.give_back(scratch));
            Phase::Ended
        })
    }

    fn await_copies(&mut self, site: &Site<'_>) -> Step<()> {
        let packing = self.packing.as_mut().expect("the buffers are being packed");
        let Some(verdict) = site.workshop.lock().settle(&mut packing.batch) else {
            return Step::Polling;
        };
        self.error = self.error.take().or(verdict.err());
        Step::Done(())
    }
}
