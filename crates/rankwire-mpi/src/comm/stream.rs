//! MPICH's streams, and the calls that put messages on a CUDA stream.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rankwire::stream::enqueue::{Enqueuer, Report};
use rankwire::{BufferMut, Stream};

use super::{Comm, get, publish};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::memory::Region;
use crate::p2p::{checked_tag, destination, pattern};
use crate::registry::{Registry, lock};
use crate::request::handles::Claim;
use crate::request::{self, Task, Work};
use crate::status::{Outcome, Status};
use crate::{info, op};

/// `None` stands for a stream of the CPU, which only promises that its calls come one at a time.
pub static STREAMS: Registry<Option<Stream>> = Registry::new("stream", ERR_ARG, X_STREAM_NULL);

/// The stream of a communicator that has one.
pub struct Attached {
    handle: Handle,
    queue: Option<Queue>,
}

type Queue = Arc<Mutex<Enqueuer>>;

/// A message that has been started. One with `MPI_PROC_NULL` has no number.
struct Started {
    queue: Queue,
    number: Option<u64>,
    /// The bytes of a receive's buffer.
    room: Option<usize>,
}

static REQUESTS: Mutex<BTreeMap<Handle, Started>> = Mutex::new(BTreeMap::new());

pub fn info_set_hex(info: Handle, key: Ptr<u8>, value: Ptr<u8>, len: i32) -> Result {
    let digits: String = value.to_vec(len)?.iter().map(|byte| format!("{byte:02x}")).collect();
    info::set(info, key, digits.into_bytes())
}

fn cuda_stream(hints: Handle) -> Result<Option<Stream>> {
    let hints = if hints == INFO_NULL { Vec::new() } else { info::get(hints)? };
    let hint =
        |key: &[u8]| hints.iter().find(|it| it.0 == key).map(|it| String::from_utf8_lossy(&it.1));
    let Some(kind) = hint(b"type") else { return Ok(None) };
    ensure!(
        kind == "cudaStream_t",
        ERR_INFO_VALUE,
        "a stream's type may be cudaStream_t, and not {kind:?}"
    );
    let digits = hint(b"value").filter(|it| it.len() == 2 * size_of::<usize>());
    let handle = digits.and_then(|it| usize::from_str_radix(&it, 16).ok()).ok_or_else(|| {
        fail!(ERR_INFO_VALUE, "the info has no stream; set its \"value\" with MPIX_Info_set_hex")
    })?;
    // SAFETY: the program keeps its stream until it has freed the communicators that use it.
    Ok(Some(unsafe {
        Stream::from_cuda_handle(std::ptr::with_exposed_provenance_mut(handle.to_be()))
    }?))
}

pub fn stream_create(hints: Handle, new: Ptr<Handle>) -> Result {
    STREAMS.publish(cuda_stream(hints)?, new)
}

pub fn stream_free(stream: Ptr<Handle>) -> Result {
    STREAMS.free(stream).map(drop)
}

pub fn stream_comm_create(comm: Handle, handle: Handle, new: Ptr<Handle>) -> Result {
    let stream = if handle == X_STREAM_NULL { None } else { STREAMS.get(handle)? };
    let comm = get(comm)?;
    let ranks = comm.ranks.duplicate()?;
    let queue = stream.map(|it| Arc::new(Mutex::new(Enqueuer::new(ranks.clone(), it))));
    publish(Some(Comm { stream: Some(Attached { handle, queue }), ..comm.child(ranks) }), new)
}

pub fn comm_get_stream(comm: Handle, index: i32, stream: Ptr<Handle>) -> Result {
    let comm = get(comm)?;
    stream.set(comm.stream.as_ref().filter(|_| index == 0).map_or(X_STREAM_NULL, |it| it.handle))
}

/// Waits for a communicator's stream calls, whose errors would otherwise be lost with it.
pub fn finish(comm: &Comm) -> Result {
    let queue = comm.stream.as_ref().and_then(|it| it.queue.as_ref());
    queue.map_or(Ok(()), |queue| Ok(lock(queue).finish()?))
}

fn queue_of(comm: &Comm) -> Result<Queue> {
    comm.stream.as_ref().and_then(|it| it.queue.clone()).ok_or_else(|| {
        fail!(ERR_COMM, "the communicator has no GPU stream; make one with MPIX_Stream_comm_create")
    })
}

/// What a stream call can do with a buffer, whether or not it has gaps.
trait Start {
    fn on(self, buffer: &mut impl BufferMut) -> rankwire::Result<u64>;
}

fn start(data: &Region, call: impl Start) -> Result<u64> {
    if let Some(bytes) = data.dense() {
        return Ok(call.on(&mut bytes.lend())?);
    }
    let scattered = || fail!(ERR_BUFFER, "a stream call's buffer must lie in one allocation");
    Ok(call.on(&mut data.spread().ok_or_else(scattered)?.buffer)?)
}

impl Start for (&Queue, usize, u32) {
    fn on(self, buffer: &mut impl BufferMut) -> rankwire::Result<u64> {
        // SAFETY: the program keeps its memory until the stream has passed the message.
        unsafe { lock(self.0).send(buffer, self.1, self.2) }
    }
}

impl Start for (&Queue, (rankwire::Source, rankwire::Tag)) {
    fn on(self, buffer: &mut impl BufferMut) -> rankwire::Result<u64> {
        // SAFETY: as above.
        unsafe { lock(self.0).receive(buffer, self.1.0, self.1.1) }
    }
}

fn start_send(data: Region, to: i32, tag: i32, comm: Handle) -> Result<Started> {
    let (comm, tag) = (get(comm)?, checked_tag(tag)?);
    let queue = queue_of(&comm)?;
    let number = destination(&comm, to)?.map(|to| start(&data, (&queue, to, tag))).transpose()?;
    Ok(Started { queue, number, room: None })
}

fn start_receive(data: Region, from: i32, tag: i32, comm: Handle) -> Result<Started> {
    let comm = get(comm)?;
    let queue = queue_of(&comm)?;
    let number = pattern(&comm, from, tag)?.map(|it| start(&data, (&queue, it))).transpose()?;
    Ok(Started { queue, number, room: Some(data.len()) })
}

/// Has each message's stream wait for it, and write its status before it goes on.
fn wait(mut messages: Vec<(Started, Ptr<Status>)>) -> Result {
    while let Some(queue) = messages.first().map(|it| Arc::clone(&it.0.queue)) {
        let mut awaited = Vec::new();
        for (Started { number, room, .. }, status) in
            messages.extract_if(.., |it| Arc::ptr_eq(&it.0.queue, &queue))
        {
            let report = room.filter(|_| !status.is_null()).map(|room| -> Report {
                Box::new(move |ended| _ = Outcome::of(ended.as_ref().copied(), room).write(status))
            });
            match number {
                Some(number) => awaited.push((number, report)),
                None => Outcome::NO_PEER.write(status)?,
            }
        }
        lock(&queue).wait(awaited)?;
    }
    Ok(())
}

/// The request of a message that only a stream can wait for.
struct ForStream;

impl Task for ForStream {
    fn test(&mut self) -> bool {
        true
    }

    fn outcome(&mut self) -> Outcome {
        Err(fail!(ERR_REQUEST, "this request is a stream's; complete it with MPIX_Wait_enqueue"))
            .into()
    }
}

fn publish_request(started: Started, comm: Handle, request: Ptr<Handle>) -> Result {
    request::publish(comm, Work::Other(Box::new(ForStream)), request)?;
    lock(&REQUESTS).insert(request.get()?, started);
    Ok(())
}

pub fn send_enqueue(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
) -> Result {
    wait(vec![(start_send(Region::new(buffer, count, datatype)?, to, tag, comm)?, Ptr::NULL)])
}

pub fn recv_enqueue(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    from: i32,
    tag: i32,
    comm: Handle,
    status: Ptr<Status>,
) -> Result {
    wait(vec![(start_receive(Region::new(buffer, count, datatype)?, from, tag, comm)?, status)])
}

pub fn isend_enqueue(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
    request: Ptr<Handle>,
) -> Result {
    let data = request.check().and(Region::new(buffer, count, datatype))?;
    publish_request(start_send(data, to, tag, comm)?, comm, request)
}

pub fn irecv_enqueue(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    from: i32,
    tag: i32,
    comm: Handle,
    request: Ptr<Handle>,
) -> Result {
    let data = request.check().and(Region::new(buffer, count, datatype))?;
    publish_request(start_receive(data, from, tag, comm)?, comm, request)
}

pub fn wait_enqueue(request: Ptr<Handle>, status: Ptr<Status>) -> Result {
    waitall_enqueue(1, request, status)
}

pub fn waitall_enqueue(count: i32, requests: Ptr<Handle>, statuses: Ptr<Status>) -> Result {
    let (handles, mut messages) = (requests.to_vec(count)?, Vec::new());
    for &handle in handles.iter().filter(|&&it| it != REQUEST_NULL) {
        let is_started = lock(&REQUESTS).contains_key(&handle);
        ensure!(
            is_started,
            ERR_REQUEST,
            "{handle:#x} is not from MPIX_Isend_enqueue or MPIX_Irecv_enqueue"
        );
    }
    for (index, handle) in handles.into_iter().enumerate() {
        let started = lock(&REQUESTS).remove(&handle);
        if let Some(started) = started {
            Claim::new(handle)?.remove();
            messages.push((started, statuses.at(index)));
        }
        requests.at(index).set(REQUEST_NULL)?;
    }
    wait(messages)
}

pub fn allreduce_enqueue(
    from: Ptr<u8>,
    to: Ptr<u8>,
    count: i64,
    datatype: Handle,
    op: Handle,
    comm: Handle,
) -> Result {
    let (queue, reducer) = (queue_of(&*get(comm)?)?, op::reducer(op, datatype)?);
    let dense = |buffer| -> Result<_> {
        let gaps = || fail!(ERR_TYPE, "a stream's allreduce takes no datatype with gaps");
        Ok(Region::new(buffer, count, datatype)?.dense().ok_or_else(gaps)?.lend())
    };
    let (input, mut output) =
        ((from.address() != IN_PLACE).then(|| dense(from)).transpose()?, dense(to)?);
    // SAFETY: the program keeps its memory until the stream has passed the call.
    Ok(unsafe { lock(&queue).allreduce(input.as_ref(), &mut output, reducer) }?)
}
