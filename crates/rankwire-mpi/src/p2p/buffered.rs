//! Buffered sends. Copies are kept in our own memory; the attached buffer only sets their limit.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rankwire::Pending;

use super::Send;
use crate::abi::*;
use crate::args::{self, Handle, Integers, Ptr};
use crate::comm;
use crate::error::{Result, ensure, fail};
use crate::handlers::NO_COMM;
use crate::registry::lock;
use crate::request::{self, Form, Task, Work};
use crate::session::SESSIONS;
use crate::status::Outcome;

pub struct Attached {
    address: Ptr<u8>,
    size: usize,
    used: usize,
    /// The sends under way, with their lengths.
    sends: VecDeque<(Work, usize)>,
}

pub type Attachment = Mutex<Option<Attached>>;

static OF_PROCESS: Attachment = Mutex::new(None);

impl Attached {
    /// Forgets the oldest sends that have ended.
    fn reclaim(&mut self) -> Result {
        while self.sends.front_mut().is_some_and(|(work, _)| work.test()) {
            let Some((work, len)) = self.sends.pop_front() else { break };
            self.used -= len;
            work.finish().result?;
        }
        Ok(())
    }

    fn send(&mut self, send: &Send) -> Result {
        self.reclaim()?;
        let (len, Self { size, used, .. }) = (send.data.len(), &*self);
        let fits = self.address.address() == BUFFER_AUTOMATIC || len <= size - used;
        ensure!(
            fits,
            ERR_BUFFER,
            "{len} bytes do not fit: {used} of {size} are in use; attach more"
        );
        let mut work = send.post(send.data.snapshot()?);
        // Nobody waits for this send, so it must not be held back to share a system call.
        work.test();
        self.sends.push_back((work, len));
        self.used += len;
        Ok(())
    }
}

pub fn bsend(
    buffer: Ptr<u8>,
    count: i64,
    datatype: Handle,
    to: i32,
    tag: i32,
    comm: Handle,
    form: Form,
) -> Result {
    let send = Send::new(buffer, count, datatype, to, tag, comm)?;
    form.perform(comm, move || {
        if send.to.is_some() {
            send_through_any(&send)?;
        }
        Ok(Work::Ended(Outcome::EMPTY))
    })
}

/// A communicator's own buffer is the only one for it. Any other uses the process's, or else the
/// first session's that has room, since it does not know which session its group came from.
fn send_through_any(send: &Send) -> Result {
    let through = |attachment: &Attachment| lock(attachment).as_mut().map(|it| it.send(send));
    if let Some(outcome) = through(&send.comm.attachment) {
        return outcome;
    }
    let mut outcome = through(&OF_PROCESS);
    let is_unsent = |it: &Option<Result>| {
        it.as_ref().is_none_or(|it| it.as_ref().is_err_and(|it| it.0.class == ERR_BUFFER))
    };
    if is_unsent(&outcome) {
        for session in SESSIONS.filter_map(|_, it| Some(Arc::clone(it))) {
            if is_unsent(&outcome) {
                outcome = through(&session.attachment).or(outcome);
            }
        }
    }
    outcome.unwrap_or_else(|| Err(none_attached()))
}

fn none_attached() -> crate::error::Error {
    fail!(ERR_BUFFER, "no buffer is attached; call MPI_Buffer_attach first")
}

pub fn attach(attachment: &Attachment, address: Ptr<u8>, size: i64) -> Result {
    let size = if address.address() == BUFFER_AUTOMATIC { 0 } else { args::count(size)? };
    let mut attachment = lock(attachment);
    ensure!(attachment.is_none(), ERR_BUFFER, "a buffer is attached already; detach it first");
    *attachment = Some(Attached { address, size, used: 0, sends: VecDeque::new() });
    Ok(())
}

pub fn detach(attachment: &Attachment, address: Ptr<u8>, size: Integers) -> Result {
    let flushed = flush(attachment).finish().result;
    let attached = lock(attachment).take().ok_or_else(none_attached)?;
    address.cast().set(attached.address).and(size.set(attached.size as i64)).and(flushed)
}

struct Flush {
    sends: VecDeque<(Work, usize)>,
    /// The first failure among the sends that have ended.
    result: Result,
}

impl Task for Flush {
    fn test(&mut self) -> bool {
        while self.sends.front_mut().is_some_and(|(work, _)| work.test()) {
            let Some((work, _)) = self.sends.pop_front() else { break };
            self.result = self.result.clone().and(work.finish().result);
        }
        self.sends.is_empty()
    }

    fn outcome(&mut self) -> Outcome {
        self.result.clone().into()
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        self.sends.front_mut()?.0.pending()
    }
}

pub fn flush(attachment: &Attachment) -> Work {
    let sends = lock(attachment).as_mut().map(|attached| {
        attached.used = 0;
        std::mem::take(&mut attached.sends)
    });
    Work::Other(Box::new(Flush { sends: sends.unwrap_or_default(), result: Ok(()) }))
}

pub fn buffer_attach(address: Ptr<u8>, size: i64) -> Result {
    attach(&OF_PROCESS, address, size)
}

pub fn buffer_detach(address: Ptr<u8>, size: Integers) -> Result {
    detach(&OF_PROCESS, address, size)
}

pub fn buffer_flush() -> Result {
    flush(&OF_PROCESS).finish().result
}

pub fn buffer_iflush(request: Ptr<Handle>) -> Result {
    request.check().and_then(|()| request::publish(NO_COMM, flush(&OF_PROCESS), request))
}

pub fn comm_attach_buffer(comm: Handle, address: Ptr<u8>, size: i64) -> Result {
    attach(&comm::get(comm)?.attachment, address, size)
}

pub fn comm_detach_buffer(comm: Handle, address: Ptr<u8>, size: Integers) -> Result {
    detach(&comm::get(comm)?.attachment, address, size)
}

pub fn comm_flush_buffer(comm: Handle) -> Result {
    flush(&comm::get(comm)?.attachment).finish().result
}

pub fn comm_iflush_buffer(comm: Handle, request: Ptr<Handle>) -> Result {
    request.check()?;
    request::publish(comm, flush(&comm::get(comm)?.attachment), request)
}
