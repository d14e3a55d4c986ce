//! Sends and receives, in all modes and forms.

pub mod buffered;
mod plain;
pub mod probe;

use rankwire::tickets::{self, Sending};
use rankwire::{Buffer, Pending, Request, Source, Tag};

use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::{self, Comm};
use crate::error::{Result, ensure};
use crate::memory::{Bytes, Delivery, Region};
use crate::registry::Shared;
use crate::request::{Form, Operation, Task, Work};
use crate::status::Outcome;

/// The messages that a receive or a probe accepts. `None` for `MPI_PROC_NULL`.
#[inline(always)]
fn pattern(comm: &Comm, source: i32, tag: i32) -> Result<Option<(Source, Tag)>> {
    let tag = if tag == ANY_TAG { Tag::Any } else { Tag::Exactly(checked_tag(tag)?) };
    Ok(match source {
        PROC_NULL => None,
        ANY_SOURCE => Some((Source::Any, tag)),
        rank => Some((Source::Rank(comm.member(rank, ERR_RANK)?), tag)),
    })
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
        let to = if to == PROC_NULL { None } else { Some(comm.member(to, ERR_RANK)?) };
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
        let (Some(to), Some(mut range), false) = (self.to, self.data.range(), self.is_synchronous)
        else {
            return self
                .data
                .dense()
                .map_or_else(|| self.start_with_gaps(), |it| Ok(self.post(it)));
        };
        let (ranks, room) = (&self.comm.ranks, self.data.len());
        Ok(match tickets::send(ranks, &mut range, to, self.tag, true) {
            Sending::Ended => Work::sent(to, self.tag, room),
            other => {
                Work::Message { request: other.into_request(ranks, &range, to, self.tag), room }
            }
        })
    }

    fn run(&self) -> Result<Outcome> {
        let (Some(to), Some(bytes)) = (self.to, self.data.dense()) else {
            return Ok(self.start()?.finish());
        };
        let (ranks, buffer) = (&self.comm.ranks, bytes.lend());
        if self.is_synchronous {
            ranks.ssend(&buffer, to, self.tag)
        } else {
            ranks.send(&buffer, to, self.tag)
        }?;
        Ok(Outcome::EMPTY)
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
        let Some(mut range) = self.data.range() else { return self.start_with_gaps(from, tag) };
        let (ranks, room) = (&self.comm.ranks, self.data.len());
        Ok(match tickets::post(ranks, &mut range, from, tag) {
            Some(ticket) => Work::Brief { comm: self.comm.clone(), ticket },
            None => Work::Message { request: tickets::irecv(ranks, &mut range, from, tag), room },
        })
    }

    fn run(&self) -> Result<Outcome> {
        let (Some((from, tag)), Some(bytes)) = (self.pattern, self.data.dense()) else {
            return Ok(self.start()?.finish());
        };
        let ended = self.comm.ranks.recv(&mut bytes.lend(), from, tag);
        Ok(Outcome::of(ended.as_ref().copied(), self.data.len()))
    }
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

/// Keeps the general way from taking registers and stack from the plain one.
#[cold]
#[inline(never)]
fn out_of_line(call: impl FnOnce() -> Result) -> Result {
    call()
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
    if let Some(result) = plain::send(buffer, count, datatype, to, tag, comm, form) {
        return result;
    }
    out_of_line(move || form.perform(comm, Send::new(buffer, count, datatype, to, tag, comm)?))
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
    form.perform(
        comm,
        Send { is_synchronous: true, ..Send::new(buffer, count, datatype, to, tag, comm)? },
    )
}

#[inline(always)]
pub fn recv(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    from: i32,
    tag: i32,
    comm: Handle,
    form: Form,
) -> Result {
    if let Some(result) = plain::recv(buffer, count, datatype, from, tag, comm, form) {
        return result;
    }
    out_of_line(move || form.perform(comm, Receive::new(buffer, count, datatype, from, tag, comm)?))
}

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
    comm: Handle,
    form: Form,
) -> Result {
    let send = Send::new(outgoing, send_count, send_type, to, send_tag, comm)?;
    exchange(send, Receive::new(incoming, count, datatype, from, tag, comm)?, comm, form)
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
