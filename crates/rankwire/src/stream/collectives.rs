//! Collectives in the order of a stream. The CPU combines, in the relay.

use rankwire_core::collective::Share;

use super::passage::Access;
use super::{OnStream, Queued, Region, StreamBuffer, StreamBufferMut};
use crate::collective::{Arguments, Reducer, Task};
use crate::request::Held;
use crate::{Request, Result};

impl OnStream<'_> {
    /// Queues a [`broadcast`](crate::Communicator::broadcast). Other ranks may call it in any form.
    pub fn broadcast<B: StreamBufferMut>(&self, buffer: &mut B, root: usize) -> Result<Queued> {
        let regions = self.prepare().and_then(|()| Ok((None, buffer.borrow_mut_on(&self.stream)?)));
        self.collective::<B::Element>("broadcast", regions, |it| it.broadcast(root))
    }

    /// Queues an [`allreduce`](crate::Communicator::allreduce). Other ranks may call it in any form.
    pub fn allreduce<B: StreamBufferMut>(
        &self,
        input: &impl StreamBuffer<Element = B::Element>,
        output: &mut B,
        op: impl Into<Reducer<B::Element>>,
    ) -> Result<Queued> {
        let regions = self.prepare().and_then(|()| {
            Ok((Some(input.borrow_on(&self.stream)?), output.borrow_mut_on(&self.stream)?))
        });
        self.collective::<B::Element>("allreduce", regions, |it| {
            it.reduce(Share::All, op.into().combiner)
        })
    }

    /// `regions` are the input, unless the output holds it, and the output.
    pub(super) fn collective<T>(
        &self,
        name: &'static str,
        regions: Result<(Option<Region<'_>>, Region<'_>)>,
        describe: impl FnOnce(Arguments<'_>) -> Result<()>,
    ) -> Result<Queued> {
        let context = &self.world.context;
        let queued = regions.and_then(|(input, output)| {
            let has_input = input.is_some();
            let regions = [(output, Access::Modify)]
                .into_iter()
                .chain(input.map(|input| (input, Access::Read)));
            self.run(regions.collect(), None, |passage| {
                let (input, output) = (has_input.then(|| passage.loan(1)), Some(passage.loan(0)));
                let mut task = Task::barrier();
                describe(task.lend(context, [input, output], size_of::<T>()))?;
                Ok(self.world.activity(name, |blank| {
                    *blank = task;
                    Ok(())
                }))
            })
        });
        // A call that cannot start still takes its place, to tell the other ranks.
        queued.inspect_err(|error| {
            let refusal = self.world.activity(name, |_| Err(error.clone()));
            drop(Request::start(Held::new((), false), context, refusal));
        })
    }
}
