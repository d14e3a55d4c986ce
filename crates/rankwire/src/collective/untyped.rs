//! Collectives on bytes, chosen at run time, as a binding for another language calls them.

use rankwire_core::RequestId;
use rankwire_core::collective::{Ranges, Share};
use smallvec::SmallVec;

use super::Reducer;
use super::task::Task;
use crate::progress::Entered;
use crate::request::Held;
use crate::{Communicator, RawBuffer, Request, Result};

/// A collective, with its arguments apart from the buffers. A `usize` is the root.
#[allow(missing_docs, reason = "they are MPI's")]
pub enum CollectiveKind {
    Barrier,
    /// The root's data is its input.
    Broadcast {
        root: usize,
        is_root: bool,
    },
    Gather(usize),
    Gatherv(usize),
    Scatter(usize),
    Scatterv(usize),
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce(Reducer<u8>, usize),
    Allreduce(Reducer<u8>),
    /// With each rank's bytes.
    ReduceScatter(Reducer<u8>, SmallVec<[usize; 16]>),
    ReduceScatterBlock(Reducer<u8>),
    Scan(Reducer<u8>),
    Exscan(Reducer<u8>),
}

/// A collective's input or output, with each rank's range in it if those vary. `None` in place.
pub type CollectiveSide = Option<(RawBuffer, Ranges)>;

impl CollectiveKind {
    /// Makes the blocking call, on an input and an output.
    #[inline(always)]
    pub fn run(&self, ranks: &Communicator, sides: [&CollectiveSide; 2]) -> Result<()> {
        let mut task = Task::barrier();
        let checked = self.describe(ranks, &mut task, sides);
        ranks.wait_for_task(self.name(), &mut task, checked)
    }

    /// Starts the call as a request.
    pub fn start(
        &self,
        ranks: &Communicator,
        [input, output]: [CollectiveSide; 2],
    ) -> Request<[Option<RawBuffer>; 2]> {
        let mut task = Task::barrier();
        let checked = self.describe(ranks, &mut task, [&input, &output]);
        let held = Held::new([input, output].map(|side| side.map(|(buffer, _)| buffer)), false);
        ranks.request(self.name(), held, &mut task, checked)
    }

    /// Starts the call, whose memory must stay until the engine's request has ended.
    #[inline(always)]
    pub(crate) fn post<'a>(
        &self,
        ranks: &'a Communicator,
        sides: [&CollectiveSide; 2],
    ) -> Option<(Entered<'a>, RequestId)> {
        let mut task = Task::barrier();
        let checked = self.describe(ranks, &mut task, sides);
        ranks.post_task(self.name(), &mut task, checked)
    }

    #[inline(always)]
    fn describe(
        &self,
        ranks: &Communicator,
        task: &mut Task,
        sides: [&CollectiveSide; 2],
    ) -> Result<()> {
        let [input, output] = match (self, sides) {
            (Self::Barrier, _) => return Ok(()),
            (Self::Broadcast { is_root: true, .. }, [data, _])
            | (Self::Broadcast { .. }, [_, data]) => [None, data.as_ref()],
            (_, [input, output]) => [input.as_ref(), output.as_ref()],
        };
        let sent = input.map_or(&[][..], |(_, ranges)| ranges);
        let received = output.map_or(&[][..], |(_, ranges)| ranges);
        input.map_or(Ok(()), |(buffer, _)| buffer.lend_into(&mut task.input))?;
        output.map_or(Ok(()), |(buffer, _)| buffer.lend_into(&mut task.output))?;
        let it = task.arguments(&ranks.context, [input.is_some(), output.is_some()], 1);
        match self {
            Self::Barrier => Ok(()),
            &Self::Broadcast { root, .. } => it.broadcast(root),
            &Self::Gather(root) => it.gather(None, root),
            &Self::Gatherv(root) => it.gather(Some(received), root),
            &Self::Scatter(root) => it.scatter(None, root),
            &Self::Scatterv(root) => it.scatter(Some(sent), root),
            Self::Allgather => it.allgather(None),
            Self::Allgatherv => it.allgather(Some(received)),
            Self::Alltoall => it.alltoall(None),
            Self::Alltoallv => it.alltoall(Some([sent, received])),
            Self::Reduce(by, root) => it.reduce(Share::Root(*root), by.combiner.clone()),
            Self::Allreduce(by) => it.reduce(Share::All, by.combiner.clone()),
            Self::ReduceScatter(by, lens) => it.reduce_scatter(Some(lens), by.combiner.clone()),
            Self::ReduceScatterBlock(by) => it.reduce_scatter(None, by.combiner.clone()),
            Self::Scan(by) => it.reduce(Share::Inclusive, by.combiner.clone()),
            Self::Exscan(by) => it.reduce(Share::Exclusive, by.combiner.clone()),
        }
    }

    /// What errors and hang reports call it.
    #[inline(always)]
    fn name(&self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast { .. } => "broadcast",
            Self::Gather(_) => "gather",
            Self::Gatherv(_) => "gatherv",
            Self::Scatter(_) => "scatter",
            Self::Scatterv(_) => "scatterv",
            Self::Allgather => "allgather",
            Self::Allgatherv => "allgatherv",
            Self::Alltoall => "alltoall",
            Self::Alltoallv => "alltoallv",
            Self::Reduce(..) => "reduce",
            Self::Allreduce(_) => "allreduce",
            Self::ReduceScatter(..) => "reduce_scatterv",
            Self::ReduceScatterBlock(_) => "reduce_scatter",
            Self::Scan(_) => "scan",
            Self::Exscan(_) => "exscan",
        }
    }
}
