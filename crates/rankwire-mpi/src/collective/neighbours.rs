//! Checks the arguments of neighbour collectives, in all their forms.

use rankwire::binding::{Locked, NeighbourBlocks, PlannedExchange};

use super::Side::{self, Even, Single, Typed, Varying};
use crate::args::{Handle, Integers, Ptr};
use crate::comm::{self, Comm};
use crate::error::Result;
use crate::memory::{Blocks, Bytes, Delivery, Region};
use crate::registry::Shared;
use crate::request::handles::publish_message;
use crate::request::{self, Form, Operation, Origin, Work};

impl Side {
    /// Visits the region of each neighbour, which is `None` where there is no rank.
    fn for_each(
        self,
        peers: &[Option<usize>],
        mut visit: impl FnMut(Option<Region>) -> Result,
    ) -> Result {
        if peers.is_empty() {
            return Ok(());
        }
        let blocks = self.blocks(peers.len() as i64, false)?;
        peers.iter().enumerate().try_for_each(|(index, peer)| {
            visit(peer.and_then(|_| match (self, blocks.as_ref()?) {
                (Even(..), Blocks::Whole(all)) => Some(all.part(index, peers.len())),
                (_, Blocks::Whole(region)) => Some(region.clone()),
                (_, Blocks::PerRank(regions)) => Some(regions[index].clone()),
                (_, Blocks::None) => None,
            }))
        })
    }
}

/// The regions of one side that no layout can describe, and so go through host memory of ours.
#[derive(Default)]
struct Staged(Vec<(Region, Bytes)>);

impl Staged {
    fn add(&mut self, region: Region) -> Result<Bytes> {
        let bytes = Bytes::allocate(region.len())?;
        self.0.push((region, bytes.clone()));
        Ok(bytes)
    }

    fn read(&self) -> Result {
        self.0.iter().try_for_each(|(region, bytes)| region.read(bytes))
    }
}

/// Readies one start. Gives the memory that must be kept for it, and what follows its end.
fn stage([sent, received]: &[Staged; 2]) -> Result<(Vec<Bytes>, Delivery)> {
    if sent.0.is_empty() && received.0.is_empty() {
        return Ok(Default::default());
    }
    // What a short message does not fill must come back as it was.
    sent.read().and(received.read())?;
    let kept = sent.0.iter().chain(&received.0).map(|(_, bytes)| bytes.clone()).collect();
    Ok((kept, Delivery::of_each(received.0.clone())))
}

struct Persistent {
    comm: Shared<Comm>,
    planned: PlannedExchange,
    staged: [Staged; 2],
}

impl Operation for Persistent {
    fn start(&self) -> Result<Work> {
        let (kept, delivery) = stage(&self.staged)?;
        // SAFETY: a persistent request is started only while it is inactive.
        Ok(Work::running(unsafe { self.planned.start(kept) }, None, delivery))
    }

    /// With nothing to do at its end, it needs no more than a message's handle.
    fn publish(&self, origin: &Origin, request: Ptr<Handle>) -> Result {
        if self.staged.iter().any(|side| !side.0.is_empty()) {
            return request::publish(origin.clone(), self.start()?, request);
        }
        // SAFETY: as above.
        let id = unsafe { self.planned.post() };
        publish_message((Locked::between_posts(&self.comm.ranks), id), &self.comm, request)
    }
}

fn perform(name: &'static str, handle: Handle, input: Side, output: Side, form: Form) -> Result {
    let comm = comm::lend(handle)?;
    let graph = comm.neighbours()?;
    let (mut blocks, mut staged) = (NeighbourBlocks::new(graph), <[Staged; 2]>::default());
    for (side, given, peers) in [(0, input, graph.destinations()), (1, output, graph.sources())] {
        given.for_each(peers, |region| {
            macro_rules! add {
                ($buffer:expr) => {
                    // SAFETY: the program keeps its memory during each start, and `stage` keeps ours.
                    Ok(unsafe {
                        if side == 0 { blocks.send(&$buffer) } else { blocks.receive(&mut $buffer) }
                    }?)
                };
            }
            let Some(region) = region else { return add!(Bytes::default().lend()) };
            if let Some(bytes) = region.dense() {
                add!(bytes.lend())
            } else if let Some(mut spread) = region.spread() {
                add!(spread.buffer)
            } else {
                let mut packed = staged[side].add(region)?.lend();
                add!(packed)
            }
        })?;
    }
    match form {
        Form::Blocking(_) => {
            let (_kept, mut delivery) = stage(&staged)?;
            graph.exchange_blocks(name, blocks)?;
            delivery.finish(usize::MAX)
        }
        Form::Immediate(request) => {
            let (kept, delivery) = request.check().and_then(|()| stage(&staged))?;
            let work = Work::running(graph.start_blocks(name, blocks, kept), None, delivery);
            request::publish(handle, work, request)
        }
        Form::Persistent(request) => {
            request.check()?;
            let planned = PlannedExchange::new(graph, Ok(blocks))?;
            form.perform(handle, Persistent { comm: comm::get(handle)?, planned, staged })
        }
    }
}

pub fn neighbor_allgather(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let (input, output) = (Single(from, sent, sent_type), Even(to, count, datatype));
    perform("neighbour_allgather", comm, input, output, form)
}

pub fn neighbor_allgatherv(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Integers,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let (input, output) = (Single(from, sent, sent_type), Varying(to, counts, offsets, datatype));
    perform("neighbour_allgatherv", comm, input, output, form)
}

pub fn neighbor_alltoall(
    from: Ptr<u8>,
    sent: i64,
    sent_type: Handle,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    perform(
        "neighbour_alltoall",
        comm,
        Even(from, sent, sent_type),
        Even(to, count, datatype),
        form,
    )
}

pub fn neighbor_alltoallv(
    from: Ptr<u8>,
    sent: Integers,
    sent_offsets: Integers,
    sent_type: Handle,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Integers,
    datatype: Handle,
    comm: Handle,
    form: Form,
) -> Result {
    let input = Varying(from, sent, sent_offsets, sent_type);
    perform("neighbour_alltoallv", comm, input, Varying(to, counts, offsets, datatype), form)
}

pub fn neighbor_alltoallw(
    from: Ptr<u8>,
    sent: Integers,
    sent_offsets: Ptr<i64>,
    sent_types: Ptr<Handle>,
    to: Ptr<u8>,
    counts: Integers,
    offsets: Ptr<i64>,
    types: Ptr<Handle>,
    comm: Handle,
    form: Form,
) -> Result {
    let input = Typed(from, sent, sent_offsets.into(), sent_types);
    perform("neighbour_alltoallw", comm, input, Typed(to, counts, offsets.into(), types), form)
}
