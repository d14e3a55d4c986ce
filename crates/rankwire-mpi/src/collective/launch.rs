//! Starts a checked collective on the program's memory.

use std::ops::Range;

use rankwire::Communicator;
use rankwire::collective::{InPlace, Reducer};

use crate::comm::Comm;
use crate::error::Result;
use crate::memory::Blocks;
use crate::registry::Shared;
use crate::request::{Operation, Work};
use crate::status::Outcome;

pub enum Kind {
    Barrier,
    Broadcast(usize),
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
    ReduceScatter(Reducer<u8>, Vec<usize>),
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
        let nothing = Blocks::None;
        let (input, sent, _) = self.input.as_ref().unwrap_or(&nothing).join()?;
        let (output, received, mut delivery) = self.output.as_ref().unwrap_or(&nothing).join()?;
        let (input, mut output) = (input.lend(), output.lend());
        let (sent, received): (&[Range<usize>], &[Range<usize>]) = (&sent, &received);

        // Each form of each call has a type of its own.
        macro_rules! either {
            ($blocking:expr, $request:expr) => {
                if blocks {
                    $blocking?;
                    Work::Ended(delivery.finish(usize::MAX).into())
                } else {
                    Work::running($request, None, delivery)
                }
            };
        }
        macro_rules! call {
            ($blocking:ident, $request:ident $(, $argument:expr)*) => {
                match self.input {
                    None => either!(
                        ranks.$blocking(InPlace, &mut output $(, $argument)*),
                        ranks.$request(InPlace, output $(, $argument)*)
                    ),
                    _ => call!(apart $blocking, $request $(, $argument)*),
                }
            };
            (scattering $blocking:ident, $request:ident $(, $argument:expr)*) => {
                match self.output {
                    None => either!(
                        ranks.$blocking(&input, InPlace $(, $argument)*),
                        ranks.$request(input, InPlace $(, $argument)*)
                    ),
                    _ => call!(apart $blocking, $request $(, $argument)*),
                }
            };
            (apart $blocking:ident, $request:ident $(, $argument:expr)*) => {
                either!(
                    ranks.$blocking(&input, &mut output $(, $argument)*),
                    ranks.$request(input, output $(, $argument)*)
                )
            };
        }

        Ok(match &self.kind {
            Kind::Barrier => either!(ranks.barrier(), ranks.ibarrier()),
            Kind::Broadcast(root) if *root == ranks.rank() => {
                let mut input = input;
                either!(ranks.broadcast(&mut input, *root), ranks.ibroadcast(input, *root))
            }
            Kind::Broadcast(root) => {
                either!(ranks.broadcast(&mut output, *root), ranks.ibroadcast(output, *root))
            }
            Kind::Gather(root) => call!(gather, igather, *root),
            Kind::Gatherv(root) => call!(gatherv, igatherv, received, *root),
            Kind::Scatter(root) => call!(scattering scatter, iscatter, *root),
            Kind::Scatterv(root) => call!(scattering scatterv, iscatterv, sent, *root),
            Kind::Allgather => call!(allgather, iallgather),
            Kind::Allgatherv => call!(allgatherv, iallgatherv, received),
            Kind::Alltoall => call!(alltoall, ialltoall),
            Kind::Alltoallv => call!(alltoallv, ialltoallv, sent, received),
            Kind::Reduce(reducer, root) => call!(reduce, ireduce, reducer, *root),
            Kind::Allreduce(reducer) => call!(allreduce, iallreduce, reducer),
            Kind::ReduceScatter(reducer, lens) => {
                call!(reduce_scatterv, ireduce_scatterv, lens, reducer)
            }
            Kind::Scan(reducer) => call!(scan, iscan, reducer),
            Kind::Exscan(reducer) => call!(exscan, iexscan, reducer),
        })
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
