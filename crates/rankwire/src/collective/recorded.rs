//! The whole schedule of a collective, for a stream that will carry it out by itself.

use rankwire_core::collective::{Call, Collective, Placement, Schedule, Share, Step};

use super::Combiner;
use crate::Communicator;

impl Combiner {
    /// The allreduce of `len` bytes with this.
    pub(crate) fn allreduce(&self, len: usize) -> Collective {
        Collective::Reduce(self.reduction(Share::All, len))
    }
}

impl Communicator {
    /// This rank's steps for a collective in place, and the bytes of scratch memory that they use.
    pub(crate) fn record(&self, collective: Collective) -> (Vec<Step>, usize) {
        self.make_channel();
        let call = Call { placement: Placement::Gpus, ..Call::new(collective, true) };
        let (mut schedule, mut steps, mut scratch_len) = (Schedule::default(), Vec::new(), 0);
        let (entered, mut next) = (self.context.progress.enter(), Some(0));
        let topology = &entered.worker.cells.ro(self.context.channel()).topology;
        while let Some(start) = next {
            next = schedule.plan(&call, topology, self.rank(), start);
            steps.extend(schedule.steps());
            scratch_len = scratch_len.max(schedule.scratch_len());
        }
        (steps, scratch_len)
    }
}
