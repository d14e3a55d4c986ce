//! Sends and receives, in all modes and forms.

pub mod buffered;
pub mod partitioned;
pub mod probe;

use rankwire::binding::Locked;
use rankwire::{Buffer, Pending, RawBuffer, Request, Source, Tag};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::{self, Comm};
use crate::error::{Result, ensure};
use crate::memory::{self, Bytes, Delivery, Region};
use crate::registry::Shared;
use crate::request::handles::{publish_message, publish_sent};
use crate::request::{self, Form, Operation, Origin, Task, Work};
use crate::status::{Outcome, Status};

/// The messages that a receive or a probe accepts. `None` for `MPI_PROC_NULL`.
#[inline(always)]
pub fn pattern(comm: &Comm, source: i32, tag: i32) -> Result<Option<(Source, Tag)>> {
    let tag = if tag == ANY_TAG { Tag::Any } else { Tag::Exactly(checked_tag(tag)?) };
    Ok(match source {
        PROC_NULL => None,
        ANY_SOURCE => Some((Source::Any, tag)),
        rank => Some((Source::Rank(comm.member(rank, ERR_RANK)?), tag)),
    })
}

/// `None` for `MPI_PROC_NULL`.
#[inline(always)]
pub fn destination(comm: &Comm, rank: i32) -> Result<Option<usize>> {
    if rank == PROC_NULL { Ok(None) } else { comm.member(rank, ERR_RANK).map(Some) }
}

#[inline(always)]
pub fn checked_tag(tag: i32) -> Result<u32> {
    ensure!(tag >= 0, ERR_TAG, "the tag {tag} is negative");
    Ok(tag as u32)
}

struct Send {
    comm: Shared<Comm>,
    data: Region,
    /// `None` for `MPI_PROC_NULL`.
    to: Option<usize>,
    tag: u32,
    is_synchronous: bool,
}

impl Send {
    #[inline(always)]
    fn new(
        buffer: Ptr<u8>,
        count: i64,
        datatype: Handle,
        to: i32,
        tag: i32,
        comm: Handle,
    ) -> Result<Self> {
        let (comm, data) = (comm::get(comm)?, Region::new(buffer, count, datatype)?);
        let to = destination(&comm, to)?;
        Ok(Self { comm, data, to, tag: checked_tag(tag)?, is_synchronous: false })
    }

    #[inline(always)]
    fn request<B: Buffer + std::marker::Send>(&self, buffer: B, to: usize) -> Request<B> {
        if self.is_synchronous {
            self.comm.ranks.issend(buffer, to, self.tag)
        } else {
            self.comm.ranks.isend(buffer, to, self.tag)
        }
    }

    fn post(&self, bytes: Bytes) -> Work {
        let Some(to) = self.to else { return Work::Ended(Outcome::NO_PEER) };
        Work::Message { request: self.request(bytes.lend(), to), room: self.data.len() }
    }

    fn start_with_gaps(&self) -> Result<Work> {
        let Some(to) = self.to else { return Ok(Work::Ended(Outcome::NO_PEER)) };
        let Some(spread) = self.data.spread() else { return Ok(self.post(self.data.snapshot()?)) };
        let request = self.request(spread.buffer, to);
        Ok(Work::running(request, Some(self.data.len()), Delivery::default()))
    }
}

impl Operation for Send {
    fn start(&self) -> Result<Work> {
        self.data.dense().map_or_else(|| self.start_with_gaps(), |bytes| Ok(self.post(bytes)))
    }

    fn publish(&self, origin: &Origin, request: Ptr<Handle>) -> Result {
        match (self.data.dense(), self.to) {
            (Some(data), Some(to)) => post_send(
                &self.comm,
                (&data.lend(), self.data.len()),
                (to, self.tag),
                self.is_synchronous,
                request,
            ),
            _ => request::publish(origin.clone(), self.start()?, request),
        }
    }
}

struct Receive {
    comm: Shared<Comm>,
    data: Region,
    pattern: Option<(Source, Tag)>,
}

impl Receive {
    #[inline(always)]
    fn new(
        buffer: Ptr<u8>,
        count: i64,
        datatype: Handle,
        from: i32,
        tag: i32,
        comm: Handle,
    ) -> Result<Self> {
        let (comm, data) = (comm::get(comm)?, Region::new(buffer, count, datatype)?);
        Ok(Self { pattern: pattern(&comm, from, tag)?, comm, data })
    }

    #[inline(never)]
    fn start_with_gaps(&self, from: Source, tag: Tag) -> Result<Work> {
        let (ranks, room) = (&self.comm.ranks, Some(self.data.len()));
        if let Some(spread) = self.data.spread() {
            let request = ranks.irecv(spread.buffer, from, tag);
            return Ok(Work::running(request, room, Delivery::default()));
        }
        let (bytes, delivery) = self.data.staged()?;
        Ok(Work::running(ranks.irecv(bytes.lend(), from, tag), room, delivery))
    }
}

impl Operation for Receive {
    fn start(&self) -> Result<Work> {
        let Some((from, tag)) = self.pattern else { return Ok(Work::Ended(Outcome::NO_PEER)) };
        let Some(bytes) = self.data.dense() else { return self.start_with_gaps(from, tag) };
        let request = self.comm.ranks.irecv(bytes.lend(), from, tag);
        Ok(Work::Message { request, room: self.data.len() })
    }

    fn publish(&self, origin: &Origin, request: Ptr<Handle>) -> Result {
        match (self.data.dense(), self.pattern) {
            (Some(data), Some(pattern)) => {
                post_receive(&self.comm, &mut data.lend(), pattern, request)
            }
            // Only a receive that is posted so can stay pending after a death.
            (None, Some(pattern @ (Source::Any, _))) => match self.data.spread() {
                Some(mut spread) => post_receive(&self.comm, &mut spread.buffer, pattern, request),
                None => request::publish(origin.clone(), self.start()?, request),
            },
            _ => request::publish(origin.clone(), self.start()?, request),
        }
    }
}

#[inline(always)]
fn post_send(
    comm: &Comm,
    (data, len): (&RawBuffer, usize),
    (to, tag): (usize, u32),
    is_synchronous: bool,
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    // SAFETY: the program keeps its memory until the request has ended.
    match unsafe { Locked::send(&comm.ranks, data, to, tag, is_synchronous) }? {
        Some(posted) => publish_message(posted, comm, request),
        None => publish_sent(to, tag, len, request),
    }
}

#[inline(always)]
fn post_receive(
    comm: &Comm,
    data: &mut impl rankwire::BufferMut,
    (from, tag): (Source, Tag),
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    // SAFETY: the program keeps its memory until the request has ended.
    publish_message(unsafe { Locked::receive(&comm.ranks, data, from, tag) }?, comm, request)
}

/// A send and a receive behind one request.
struct Exchange {
    send: Work,
    receive: Work,
    has_sent: bool,
}

impl Task for Exchange {
    fn test(&mut self) -> bool {
        self.has_sent = self.send.test();
        if self.has_sent && self.send.outcome().result.is_err() {
            // The peer may never answer what it did not get.
            let _ = self.receive.cancel();
        }
        self.has_sent && self.receive.test()
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        if self.has_sent { self.receive.pending() } else { self.send.pending() }
    }

    fn outcome(&mut self) -> Outcome {
        let Outcome { status, result } = self.receive.outcome();
        Outcome { status, result: self.send.outcome().result.and(result) }
    }

    fn cancel(&mut self) -> Result {
        self.receive.cancel()
    }
}

fn exchange(send: impl Operation, receive: Receive, comm: Handle, form: Form) -> Result {
    let start = move || {
        let mut receive = receive.start()?;
        match send.start() {
            Ok(send) => Ok(Exchange { receive, send, has_sent: false }),
            // The program's buffer must be left alone once the call has failed.
            Err(error) => receive.cancel().and(receive.finish().result).and(Err(error)),
        }
    };
    let Form::Blocking(status) = form else {
        return form.perform(comm, move || Ok(Work::Other(Box::new(start()?))));
    };
    let mut both = start()?;
    both.send.wait();
    if both.send.outcome().result.is_err() {
        both.cancel()?;
    }
    both.receive.wait();
    both.outcome().write(status)
}

/// Keeps what needs packing or an entry from taking registers and stack from what does not.
#[inline(never)]
fn out_of_line(call: impl FnOnce() -> Result) -> Result {
    call()
}

#[inline(always)]
fn send_in_mode(
    (buffer, count, datatype): (Ptr<u8>, i64, Handle),
    (to, tag, handle): (i32, i32, Handle),
    is_synchronous: bool,
    form: Form,
) -> Result {
    let comm = comm::lend(handle)?;
    if let Some(data) = memory::dense(buffer, count, datatype)
        && let Some(to) = destination(&comm, to)?
    {
        let (ranks, tag, len, data) = (&comm.ranks, checked_tag(tag)?, data.len(), data.lend());
        match form {
            Form::Blocking(_) if is_synchronous => {
                return Ok(ranks.ssend(&data, to, tag).map(drop)?);
            }
            Form::Blocking(_) => return Ok(ranks.send(&data, to, tag).map(drop)?),
            Form::Immediate(request) => {
                return post_send(&comm, (&data, len), (to, tag), is_synchronous, request);
            }
            Form::Persistent(_) => {}
        }
    }
    out_of_line(move || {
        let send = Send::new(buffer, count, datatype, to, tag, handle)?;
        form.perform(handle, Send { is_synchronous, ..send })
    })
}

#[inline(always)]
pub fn send(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
    form: Form,
) -> Result {
    send_in_mode((buffer, count, datatype), (to, tag, comm), false, form)
}

/// Knowing that the receive is posted gains nothing here.
pub use send as rsend;

pub fn ssend(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
    form: Form,
) -> Result {
    send_in_mode((buffer, count, datatype), (to, tag, comm), true, form)
}

#[inline(always)]
pub fn recv(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    from: i32,
    tag: i32,
    handle: Handle,
    form: Form,
) -> Result {
    let comm = comm::lend(handle)?;
    if let Some(data) = memory::dense(buffer, count, datatype)
        && let Some((from, tag)) = pattern(&comm, from, tag)?
    {
        let (room, mut data) = (data.len(), data.lend());
        match form {
            Form::Blocking(status) => {
                return Status::tell(comm.ranks.recv(&mut data, from, tag), room, status);
            }
            Form::Immediate(request) => {
                return post_receive(&comm, &mut data, (from, tag), request);
            }
            Form::Persistent(_) => {}
        }
    }
    out_of_line(move || {
        form.perform(handle, Receive::new(buffer, count, datatype, from, tag, handle)?)
    })
}

#[inline(always)]
pub fn sendrecv(
    outgoing: Ptr<u8>,
    send_count: i64,
    send_type: Handle,
    to: i32,
    send_tag: i32,
    incoming: Ptr<u8>,
    count: i64,
    datatype: Handle,
    from: i32,
    tag: i32,
    handle: Handle,
    form: Form,
) -> Result {
    let comm = comm::lend(handle)?;
    if let Form::Blocking(status) = form
        && let Some(sent) = memory::dense(outgoing, send_count, send_type)
        && let Some(data) = memory::dense(incoming, count, datatype)
    {
        let (ranks, send_tag) = (&comm.ranks, checked_tag(send_tag)?);
        let (sent, room, mut data) = (sent.lend(), data.len(), data.lend());
        let ended = match (destination(&comm, to)?, pattern(&comm, from, tag)?) {
            (Some(to), Some((from, tag))) => {
                ranks.sendrecv(&sent, to, send_tag, &mut data, from, tag)
            }
            (None, Some(_)) => {
                return out_of_line(move || {
                    recv(incoming, count, datatype, from, tag, handle, form)
                });
            }
            (_, None) => {
                return out_of_line(move || {
                    let form = Form::Blocking(Ptr::NULL);
                    send(outgoing, send_count, send_type, to, send_tag as i32, handle, form)?;
                    Outcome::NO_PEER.write(status)
                });
            }
        };
        return Status::tell(ended, room, status);
    }
    out_of_line(move || {
        let send = Send::new(outgoing, send_count, send_type, to, send_tag, handle)?;
        exchange(send, Receive::new(incoming, count, datatype, from, tag, handle)?, handle, form)
    })
}

pub fn sendrecv_replace(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    send_tag: i32,
    from: i32,
    tag: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let send = Send::new(buffer, count, datatype, to, send_tag, comm)?;
    let bytes = send.data.snapshot()?;
    let send = move || Ok(send.post(bytes.clone()));
    exchange(send, Receive::new(buffer, count, datatype, from, tag, comm)?, comm, form)
}
