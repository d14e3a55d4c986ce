//! Probes, and receives of the messages that they have matched.

use rankwire::{Message, Probed};

use super::pattern;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm;
use crate::error::Result;
use crate::memory::{Delivery, Region};
use crate::registry::Registry;
use crate::request::{Form, Origin, Work};
use crate::status::{Outcome, Status};

/// Each with its communicator.
pub static MESSAGES: Registry<(Message, Origin)> =
    Registry::new("message", ERR_REQUEST, MESSAGE_NULL);

fn describe(probed: Probed, status: Ptr<Status>) -> Result {
    Status::new(probed.peer() as i32, probed.tag() as i32, probed.bytes()).write(status)
}

fn look(from: i32, tag: i32, comm: Handle, status: Ptr<Status>, blocks: bool) -> Result<bool> {
    let comm = comm::lend(comm)?;
    let Some((from, tag)) = pattern(&comm, from, tag)? else {
        return Status::NO_PEER.write(status).map(|()| true);
    };
    let found = if blocks {
        Some(comm.ranks.probe(from, tag)?)
    } else {
        comm.ranks.try_probe(from, tag)?
    };
    found.map_or(Ok(false), |probed| describe(probed, status).map(|()| true))
}

fn take(
    from: i32,
    tag: i32,
    handle: Handle,
    message: Ptr<Handle>,
    status: Ptr<Status>,
    blocks: bool,
) -> Result<bool> {
    let comm = comm::get(handle)?;
    message.set(MESSAGE_NULL)?;
    let Some((from, tag)) = pattern(&comm, from, tag)? else {
        return message.set(MESSAGE_NO_PROC).and(Status::NO_PEER.write(status)).map(|()| true);
    };
    let found = if blocks {
        Some(comm.ranks.matched_probe(from, tag)?)
    } else {
        comm.ranks.try_matched_probe(from, tag)?
    };
    let Some(found) = found else { return Ok(false) };
    describe(found.probed(), status)
        .and(MESSAGES.publish((found, handle.into()), message))
        .map(|()| true)
}

pub fn probe(from: i32, tag: i32, comm: Handle, status: Ptr<Status>) -> Result {
    look(from, tag, comm, status, true).map(drop)
}

pub fn iprobe(from: i32, tag: i32, comm: Handle, flag: Ptr<i32>, status: Ptr<Status>) -> Result {
    flag.set(look(from, tag, comm, status, false)?.into())
}

pub fn mprobe(
    from: i32,
    tag: i32,
    comm: Handle,
    message: Ptr<Handle>,
    status: Ptr<Status>,
) -> Result {
    take(from, tag, comm, message, status, true).map(drop)
}

pub fn improbe(
    from: i32,
    tag: i32,
    comm: Handle,
    flag: Ptr<i32>,
    message: Ptr<Handle>,
    status: Ptr<Status>,
) -> Result {
    flag.check()?;
    flag.set(take(from, tag, comm, message, status, false)?.into())
}

pub fn mrecv(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    message: Ptr<Handle>,
    form: Form,
) -> Result {
    if message.get()? == MESSAGE_NO_PROC {
        message.set(MESSAGE_NULL)?;
        return form.perform(COMM_SELF, || Ok(Work::Ended(Outcome::NO_PEER)));
    }
    let comm = MESSAGES.with(message.get()?, |(_, comm)| comm.clone())?;
    let data = Region::new(buffer, count, datatype).map_err(|error| comm.blame(error))?;
    let start = move || {
        let (room, take) = (data.len(), || MESSAGES.free(message).map(|it| it.0));
        if let Some(bytes) = data.dense() {
            return Ok(Work::Message { request: take()?.irecv(bytes.lend()), room });
        }
        if let Some(it) = data.spread() {
            return Ok(Work::running(take()?.irecv(it.buffer), Some(room), Delivery::default()));
        }
        let (bytes, delivery) = data.staged()?;
        Ok(Work::running(take()?.irecv(bytes.lend()), Some(room), delivery))
    };
    form.perform(comm.clone(), start).map_err(|error| comm.blame(error))
}
