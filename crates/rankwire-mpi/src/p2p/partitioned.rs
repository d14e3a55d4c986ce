//! Partitioned sends and receives.

use std::sync::{Arc, Mutex};

use rankwire::partitioned::{PartitionedRecv, PartitionedSend};
use rankwire::{Pending, Request};

use super::{checked_tag, destination};
use crate::abi::*;
use crate::args::{self, Handle, Ptr};
use crate::comm;
use crate::datatype::construct::times;
use crate::error::{Result, ensure, fail};
use crate::info::check_hints;
use crate::memory::{Bytes, Region};
use crate::registry::lock;
use crate::request::{Form, Operation, Task, Work, with_partitioned};
use crate::status::Outcome;

pub struct Partitioned {
    end: End,
    data: Arc<Data>,
}

/// Each is `None` for `MPI_PROC_NULL`.
enum End {
    Send(Option<PartitionedSend<u8>>),
    Receive(Option<PartitionedRecv>),
}

struct Data {
    whole: Region,
    partitions: usize,
    /// Its packed copy, if no layout can describe it.
    staged: Option<Bytes>,
    /// The partitions of a staged receive that have yet to be copied out in this round.
    undelivered: Mutex<Vec<bool>>,
}

impl Data {
    fn new(buffer: Ptr<u8>, partitions: i32, count: i64, datatype: Handle) -> Result<Arc<Self>> {
        ensure!(partitions >= 0, ERR_ARG, "the number of partitions, {partitions}, is negative");
        args::count(count)?;
        let whole = Region::new(buffer, times(count, partitions.into())?, datatype)?;
        let is_lendable = whole.dense().is_some() || whole.spread().is_some();
        let staged = (!is_lendable).then(|| Bytes::allocate(whole.len())).transpose()?;
        let (partitions, undelivered) = (partitions as usize, Mutex::default());
        Ok(Arc::new(Self { whole, partitions, staged, undelivered }))
    }

    fn index(&self, partition: i32) -> Result<usize> {
        let (index, count) = (partition as usize, self.partitions);
        ensure!(index < count, ERR_ARG, "there is no partition {partition} among {count}");
        Ok(index)
    }

    /// A partition, and its place in the packed copy if there is one.
    fn partition(&self, index: usize) -> (Region, Option<Bytes>) {
        let region = self.whole.part(index, self.partitions);
        let packed = self.staged.as_ref().map(|all| all.part(index * region.len(), region.len()));
        (region, packed)
    }

    /// Copies a partition that has arrived to its place, unless it is there.
    fn deliver(&self, index: usize) -> Result {
        let (region, Some(packed)) = self.partition(index) else { return Ok(()) };
        let mut undelivered = lock(&self.undelivered);
        let is_due = undelivered.get_mut(index).is_some_and(std::mem::take);
        if is_due { region.write(&packed) } else { Ok(()) }
    }

    /// # Safety
    /// The receive is not active.
    unsafe fn receive(&self, end: &PartitionedRecv) -> Result<Request<()>> {
        let bytes = match (&self.staged, self.whole.dense()) {
            (Some(packed), _) => {
                // What a short message does not fill must come back as it was.
                self.whole.read(packed)?;
                *lock(&self.undelivered) = vec![true; self.partitions];
                packed.clone()
            }
            (None, Some(bytes)) => bytes,
            (None, None) => {
                let mut spread = self.whole.spread().ok_or_else(has_moved)?;
                // SAFETY: the program keeps its memory, and leaves alone what has not arrived.
                return Ok(unsafe { end.start(&mut spread.buffer) }?);
            }
        };
        // SAFETY: as above, and the round keeps the packed copy.
        Ok(unsafe { end.start(&mut bytes.lend()) }?)
    }

    fn send(&self, end: &PartitionedSend<u8>, index: usize, is_last: bool) -> Result {
        let (region, packed) = self.partition(index);
        packed.iter().try_for_each(|packed| region.read(packed))?;
        // SAFETY: the program leaves a ready partition alone, and the round keeps the packed copy.
        Ok(unsafe {
            match packed.or_else(|| region.dense()) {
                Some(bytes) => end.ready(index, &bytes.lend(), is_last),
                None => end.ready(index, &region.spread().ok_or_else(has_moved)?.buffer, is_last),
            }
        }?)
    }
}

fn has_moved() -> crate::error::Error {
    fail!(ERR_BUFFER, "the buffer is no longer the memory that it was; keep it with its request")
}

/// One start of either end.
struct Round {
    request: Request<()>,
    data: Arc<Data>,
}

impl Task for Round {
    fn test(&mut self) -> bool {
        self.request.test()
    }

    fn outcome(&mut self) -> Outcome {
        let ended = self.request.outcome().expect("it has ended");
        let Outcome { status, result } = Outcome::of(ended, self.data.whole.len());
        let staged = if self.data.staged.is_some() { self.data.partitions } else { 0 };
        Outcome { status, result: result.and((0..staged).try_for_each(|it| self.data.deliver(it))) }
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        Some(&mut self.request)
    }
}

impl Operation for Partitioned {
    fn start(&self) -> Result<Work> {
        // SAFETY: a persistent request is started only while it is inactive.
        let request = unsafe {
            match &self.end {
                End::Send(Some(end)) => end.start(),
                End::Receive(Some(end)) => self.data.receive(end)?,
                _ => return Ok(Work::Ended(Outcome::NO_PEER)),
            }
        };
        Ok(Work::Other(Box::new(Round { request, data: Arc::clone(&self.data) })))
    }

    fn as_partitioned(&self) -> Option<&Partitioned> {
        Some(self)
    }
}

pub fn psend_init(
    buffer: Ptr<u8>,
    partitions: i32,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    handle: Handle,
    info: Handle,
    request: Ptr<Handle>,
) -> Result {
    let comm = request.check().and(check_hints(info)).and(comm::get(handle))?;
    let (data, tag) = (Data::new(buffer, partitions, count, datatype)?, checked_tag(tag)?);
    let len = data.whole.len() / data.partitions.max(1);
    let open = |to| comm.ranks.partitioned_send(data.partitions, len, to, tag);
    let end = End::Send(destination(&comm, to)?.map(open).transpose()?);
    Form::Persistent(request).perform(handle, Partitioned { end, data })
}

pub fn precv_init(
    buffer: Ptr<u8>,
    partitions: i32,
    count: i64,
    datatype: Handle,
    from: i32,
    tag: i32,
    handle: Handle,
    info: Handle,
    request: Ptr<Handle>,
) -> Result {
    let comm = request.check().and(check_hints(info)).and(comm::get(handle))?;
    ensure!(from != ANY_SOURCE, ERR_RANK, "a partitioned receive must name its source");
    ensure!(tag != ANY_TAG, ERR_TAG, "a partitioned receive must name its tag");
    let (data, tag) = (Data::new(buffer, partitions, count, datatype)?, checked_tag(tag)?);
    let open = |from| comm.ranks.partitioned_recv(data.partitions, from, tag);
    let end = End::Receive(destination(&comm, from)?.map(open).transpose()?);
    Form::Persistent(request).perform(handle, Partitioned { end, data })
}

/// Sends none of the partitions unless all exist.
fn ready(request: Handle, partitions: impl Iterator<Item = i32> + Clone) -> Result {
    with_partitioned(request, |Partitioned { end, data }| {
        let End::Send(end) = end else {
            return Err(fail!(
                ERR_REQUEST,
                "the request is a receive; only a send has ready partitions"
            ));
        };
        partitions.clone().try_for_each(|partition| data.index(partition).map(drop))?;
        let mut partitions = partitions.peekable();
        while let (Some(end), Some(partition)) = (end, partitions.next()) {
            data.send(end, partition as usize, partitions.peek().is_none())?;
        }
        Ok(())
    })
}

pub fn psend_for_kernels(request: Handle, for_kernels: Ptr<u8>) -> Result {
    with_partitioned(request, |Partitioned { end, data }| {
        let (End::Send(Some(end)), Some(bytes)) = (end, data.whole.dense()) else {
            return Err(fail!(
                ERR_REQUEST,
                "kernels mark only a send to a rank, of data without gaps"
            ));
        };
        // SAFETY: the program keeps its memory for as long as it keeps the request.
        for_kernels.cast().set(unsafe { end.for_kernels(&bytes.lend()) }?)
    })
}

pub fn pready(partition: i32, request: Handle) -> Result {
    ready(request, [partition].into_iter())
}

pub fn pready_range(first: i32, last: i32, request: Handle) -> Result {
    ensure!(first <= last, ERR_ARG, "the range {first} to {last} ends before it starts");
    ready(request, first..=last)
}

pub fn pready_list(count: i32, partitions: Ptr<i32>, request: Handle) -> Result {
    ready(request, partitions.to_vec(count)?.into_iter())
}

pub fn parrived(request: Handle, partition: i32, flag: Ptr<i32>) -> Result {
    if request == REQUEST_NULL {
        return flag.set(1);
    }
    with_partitioned(request, |Partitioned { end, data }| {
        let End::Receive(end) = end else {
            return Err(fail!(ERR_REQUEST, "the request is a send; only a receive has arrivals"));
        };
        let index = data.index(partition)?;
        let has_arrived = end.as_ref().map_or(Ok(true), |end| end.has_arrived(index))?;
        flag.set(has_arrived.into())?;
        if has_arrived { data.deliver(index) } else { Ok(()) }
    })
}
