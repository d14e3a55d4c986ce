//! Standard sends and receives of basic types on a predefined communicator, with nothing wrong in
//! their arguments.
//!
//! Those need none of the records of the general way, and what is rare here is kept out of line.
//! `None` leaves a call to the general way, which also words the errors.

use rankwire::tickets::{self, Range, Sending, Ticket};
use rankwire::{Communicator, Source, Tag};

use super::out_of_line;
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::comm::{self, Comm};
use crate::error::Result;
use crate::memory;
use crate::registry::Shared;
use crate::request::{Form, Work, publish, publish_with};
use crate::status::{Outcome, Status};

#[inline(always)]
fn member(comm: &Comm, rank: i32) -> Option<usize> {
    Some(rank as usize).filter(|&rank| rank < comm.ranks.size())
}

#[inline(always)]
fn brief(comm: &'static Comm, ticket: Ticket) -> Work {
    Work::Brief { comm: Shared::Predefined(comm), ticket }
}

#[inline(always)]
pub fn send(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    handle: Handle,
    form: Form,
) -> Option<Result> {
    let comm = comm::predefined_as(handle)?;
    let (ranks, to, tag) = (&comm.ranks, member(comm, to)?, u32::try_from(tag).ok()?);
    let (mut range, room) = memory::basic_range(buffer, count, datatype)?;
    let range = &mut range;
    Some(match form {
        Form::Blocking(_) => match tickets::send(ranks, range, to, tag, false) {
            Sending::Declined => out_of_line(move || Ok(ranks.send(range, to, tag).map(drop)?)),
            _ => Ok(()),
        },
        Form::Immediate(out) if !out.is_null() => {
            match tickets::send(ranks, range, to, tag, true) {
                Sending::Ended => publish_with(handle, move || Work::sent(to, tag, room), out),
                sending => out_of_line(move || {
                    let request = match tickets::send_on_gpu(ranks, range, to, tag) {
                        Some(Ok(ticket)) => {
                            return publish_with(handle, || brief(comm, ticket), out);
                        }
                        Some(Err(request)) => request,
                        None => sending.into_request(ranks, range, to, tag),
                    };
                    publish(handle, Work::Message { request, room }, out)
                }),
            }
        }
        _ => return None,
    })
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
) -> Option<Result> {
    let comm = comm::predefined_as(handle)?;
    let from = if from == ANY_SOURCE { Source::Any } else { Source::Rank(member(comm, from)?) };
    let tag = if tag == ANY_TAG { Tag::Any } else { Tag::Exactly(u32::try_from(tag).ok()?) };
    let (mut range, room) = memory::basic_range(buffer, count, datatype)?;
    let (ranks, range) = (&comm.ranks, &mut range);
    Some(match form {
        Form::Blocking(out) => match tickets::receive(ranks, range, from, tag) {
            Some(Ok(status)) => Status::of(status, room).write(out),
            Some(Err(ticket)) => wait(ranks, ticket, out),
            None => receive_in_full(ranks, range, room, from, tag, out),
        },
        Form::Immediate(out) if !out.is_null() => match tickets::post(ranks, range, from, tag) {
            Some(ticket) => publish_with(handle, move || brief(comm, ticket), out),
            None => out_of_line(move || {
                let request = tickets::irecv(ranks, range, from, tag);
                publish(handle, Work::Message { request, room }, out)
            }),
        },
        _ => return None,
    })
}

#[inline(never)]
fn wait(ranks: &Communicator, ticket: Ticket, out: Ptr<Status>) -> Result {
    let room = ticket.room();
    Outcome::of(ticket.wait(ranks).as_ref().copied(), room).write(out)
}

#[inline(never)]
fn receive_in_full(
    ranks: &Communicator,
    range: &mut Range,
    room: usize,
    from: Source,
    tag: Tag,
    out: Ptr<Status>,
) -> Result {
    Outcome::of(ranks.recv(range, from, tag).as_ref().copied(), room).write(out)
}
