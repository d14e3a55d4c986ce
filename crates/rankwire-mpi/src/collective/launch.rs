//! Starts a checked collective on the program's memory.

use rankwire::Communicator;
use rankwire::binding::{CollectiveKind, CollectiveSide};

use crate::comm::Comm;
use crate::error::Result;
use crate::memory::{Blocks, Delivery};
use crate::registry::Shared;
use crate::request::{Operation, Work};
use crate::status::Outcome;

pub struct Collective {
    pub comm: Shared<Comm>,
    pub kind: CollectiveKind,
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
        let ((input, _), (output, mut delivery)) = (join(&self.input)?, join(&self.output)?);
        if !blocks {
            return Ok(Work::running(self.kind.start(ranks, [input, output]), None, delivery));
        }
        self.kind.run(ranks, [&input, &output])?;
        Ok(Work::Ended(delivery.finish(usize::MAX).into()))
    }
}

fn join(side: &Option<Blocks>) -> Result<(CollectiveSide, Delivery)> {
    let Some(blocks) = side else { return Ok(Default::default()) };
    blocks.join().map(|(bytes, ranges, delivery)| (Some((bytes.lend(), ranges)), delivery))
}

impl Operation for Collective {
    fn start(&self) -> Result<Work> {
        self.launch(&self.comm.ranks, false)
    }

    fn run(&self) -> Result<Outcome> {
        Ok(self.launch(&self.comm.ranks, true)?.conclude())
    }
}
