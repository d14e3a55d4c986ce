//! Requests for work that the program does itself.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::table::{self, Entry};
use super::{Task, Work, sleep};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, fail, returned};
use crate::handlers::NO_COMM;
use crate::registry::lock;
use crate::status::{Outcome, Status};

/// The requests that the program has not yet declared complete, with the work of those it has freed.
static OPEN: Mutex<BTreeMap<Handle, Option<Work>>> = Mutex::new(BTreeMap::new());

struct Generalized {
    handle: Handle,
    query: Option<unsafe extern "C" fn(Ptr<u8>, *mut Status) -> i32>,
    free: Option<unsafe extern "C" fn(Ptr<u8>) -> i32>,
    cancel: Option<unsafe extern "C" fn(Ptr<u8>, i32) -> i32>,
    state: Ptr<u8>,
}

impl Task for Generalized {
    fn test(&mut self) -> bool {
        !lock(&OPEN).contains_key(&self.handle)
    }

    fn outcome(&mut self) -> Outcome {
        let mut status = Status::EMPTY;
        // SAFETY: the program gave it for this call.
        let code = self.query.map_or(SUCCESS, |query| unsafe { query(self.state, &mut status) });
        Outcome { status, result: returned(code) }
    }

    fn cancel(&mut self) -> Result {
        let is_complete = self.test().into();
        // SAFETY: the program gave it for this call.
        returned(self.cancel.map_or(SUCCESS, |cancel| unsafe { cancel(self.state, is_complete) }))
    }

    fn release(&mut self) -> Result {
        // SAFETY: the program gave it for this call.
        returned(self.free.map_or(SUCCESS, |free| unsafe { free(self.state) }))
    }
}

pub fn grequest_start(
    query: Ptr<u8>,
    free: Ptr<u8>,
    cancel: Ptr<u8>,
    state: Ptr<u8>,
    request: Ptr<Handle>,
) -> Result {
    request.check()?;
    let handle = table::insert(|| Entry { comm: NO_COMM.into(), ..Entry::default() });
    // SAFETY: the fields have the types that the standard gives these three.
    let task = unsafe {
        Generalized {
            handle,
            query: query.callback(),
            free: free.callback(),
            cancel: cancel.callback(),
            state,
        }
    };
    table::Claim::new(handle)?.work = Some(Work::Other(Box::new(task)));
    lock(&OPEN).insert(handle, None);
    request.set(handle)
}

/// Keeps the work of a freed request until it is declared complete. Any other work is given back.
pub(super) fn keep_if_open(request: Handle, work: Work) -> Option<Work> {
    match lock(&OPEN).get_mut(&request) {
        Some(kept) => kept.replace(work),
        None => Some(work),
    }
}

pub fn grequest_complete(request: Handle) -> Result {
    let closed = lock(&OPEN).remove(&request);
    let freed = closed.ok_or_else(|| {
        fail!(ERR_REQUEST, "{request:#x} is not an incomplete generalized request")
    })?;
    sleep::wake_all();
    freed.map_or(Ok(()), |work| work.finish().result)
}
