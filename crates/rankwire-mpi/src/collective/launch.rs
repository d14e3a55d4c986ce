//! Starts a checked collective on the program's memory.

use rankwire::Communicator;
use rankwire::binding::Ranges;
use rankwire::collective::{InPlace, Reducer};
use smallvec::SmallVec;

use crate::comm::Comm;
use crate::error::Result;
use crate::memory::{Blocks, Bytes, Delivery};
use crate::registry::Shared;
use crate::request::{Operation, Work};
use crate::status::Outcome;

pub enum Kind {
    Barrier,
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

pub struct Collective {
    pub comm: Shared<Comm>,
    pub kind: Kind,
    /// `None` in place.
    pub input: Option<Blocks>,
    /// `None` in place.
    pub output: Option<Blocks>,
}

impl Collective {
    /// Takes its place among the communicator's collectives now, and not when it is started.
    pub fn into_persistent(self) -> impl Operation {
        let comm = self.comm.clone();
        let persistent =
            comm.ranks.persistent_collective(move |ranks, ()| self.launch(ranks, false));
        move || persistent.start(())
    }

    fn launch(&self, ranks: &Communicator, blocks: bool) -> Result<Work> {
        let join = |side: &Option<Blocks>| side.as_ref().map(Blocks::join).transpose();
        let input = join(&self.input)?.map(|(bytes, ranges, _)| (bytes, ranges));
        let (output, delivery) =
            join(&self.output)?.map(|(bytes, ranges, rest)| ((bytes, ranges), rest)).unzip();
        let mut delivery = delivery.unwrap_or_default();
        if !blocks {
            return Ok(self.kind.start(ranks, input, output, delivery));
        }
        self.kind.run(ranks, input, output)?;
        Ok(Work::Ended(delivery.finish(usize::MAX).into()))
    }
}

/// One side of a call as one buffer, with each rank's range in it. `None` in place.
pub type Joined = Option<(Bytes, Ranges)>;

impl Kind {
    /// Makes the blocking call.
    #[inline(always)]
    pub fn run(&self, ranks: &Communicator, input: Joined, output: Joined) -> rankwire::Result<()> {
        let (is_input_apart, is_output_apart) = (input.is_some(), output.is_some());
        let ((input, sent), (output, received)) =
            (input.unwrap_or_default(), output.unwrap_or_default());
        let (mut input, output) = (input.lend(), &mut output.lend());
        macro_rules! call {
            ($name:ident $(, $argument:expr)*) => {
                match is_input_apart {
                    true => ranks.$name(&input, output $(, $argument)*),
                    false => ranks.$name(InPlace, output $(, $argument)*),
                }
            };
        }
        match self {
            Self::Barrier => ranks.barrier(),
            &Self::Broadcast { root, is_root: true } => ranks.broadcast(&mut input, root),
            &Self::Broadcast { root, .. } => ranks.broadcast(output, root),
            &Self::Gather(root) => call!(gather, root),
            &Self::Gatherv(root) => call!(gatherv, &received, root),
            &Self::Scatter(root) if is_output_apart => ranks.scatter(&input, output, root),
            &Self::Scatter(root) => ranks.scatter(&input, InPlace, root),
            &Self::Scatterv(root) if is_output_apart => ranks.scatterv(&input, output, &sent, root),
            &Self::Scatterv(root) => ranks.scatterv(&input, InPlace, &sent, root),
            Self::Allgather => call!(allgather),
            Self::Allgatherv => call!(allgatherv, &received),
            Self::Alltoall => call!(alltoall),
            Self::Alltoallv => call!(alltoallv, &sent, &received),
            Self::Reduce(reducer, root) => call!(reduce, reducer, *root),
            Self::Allreduce(reducer) => call!(allreduce, reducer),
            Self::ReduceScatter(reducer, lens) => call!(reduce_scatterv, lens, reducer),
            Self::ReduceScatterBlock(reducer) => call!(reduce_scatter, reducer),
            Self::Scan(reducer) => call!(scan, reducer),
            Self::Exscan(reducer) => call!(exscan, reducer),
        }
    }

    /// Starts the call.
    #[inline(never)]
    pub fn start(
        &self,
        ranks: &Communicator,
        input: Joined,
        output: Joined,
        rest: Delivery,
    ) -> Work {
        let (is_input_apart, is_output_apart) = (input.is_some(), output.is_some());
        let ((input, sent), (output, received)) =
            (input.unwrap_or_default(), output.unwrap_or_default());
        let (input, output) = (input.lend(), output.lend());
        // Each call's request has a type of its own.
        macro_rules! start {
            ($name:ident($($argument:expr),*)) => {
                Work::running(ranks.$name($($argument),*), None, rest)
            };
            ($name:ident $(, $argument:expr)*) => {
                match is_input_apart {
                    true => start!($name(input, output $(, $argument)*)),
                    false => start!($name(InPlace, output $(, $argument)*)),
                }
            };
        }
        match self {
            Self::Barrier => start!(ibarrier()),
            &Self::Broadcast { root, is_root: true } => start!(ibroadcast(input, root)),
            &Self::Broadcast { root, .. } => start!(ibroadcast(output, root)),
            &Self::Gather(root) => start!(igather, root),
            &Self::Gatherv(root) => start!(igatherv, &received, root),
            &Self::Scatter(root) if is_output_apart => start!(iscatter(input, output, root)),
            &Self::Scatter(root) => start!(iscatter(input, InPlace, root)),
            &Self::Scatterv(root) if is_output_apart => {
                start!(iscatterv(input, output, &sent, root))
            }
            &Self::Scatterv(root) => start!(iscatterv(input, InPlace, &sent, root)),
            Self::Allgather => start!(iallgather),
            Self::Allgatherv => start!(iallgatherv, &received),
            Self::Alltoall => start!(ialltoall),
            Self::Alltoallv => start!(ialltoallv, &sent, &received),
            Self::Reduce(reducer, root) => start!(ireduce, reducer, *root),
            Self::Allreduce(reducer) => start!(iallreduce, reducer),
            Self::ReduceScatter(reducer, lens) => start!(ireduce_scatterv, lens, reducer),
            Self::ReduceScatterBlock(reducer) => start!(ireduce_scatter, reducer),
            Self::Scan(reducer) => start!(iscan, reducer),
            Self::Exscan(reducer) => start!(iexscan, reducer),
        }
    }
}

impl Operation for Collective {
    fn start(&self) -> Result<Work> {
        self.launch(&self.comm.ranks, false)
    }

    fn run(&self) -> Result<Outcome> {
        Ok(self.launch(&self.comm.ranks, true)?.conclude())
    }
}
