//! Requests for work that the program does itself.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::handles::{self, Claim, Entry};
use super::{Task, Work};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, returned};
use crate::handlers::NO_COMM;
use crate::registry::lock;
use crate::status::{Outcome, Status};

/// The work of the requests that the program has freed before it has declared them complete.
static FREED: Mutex<BTreeMap<Handle, Work>> = Mutex::new(BTreeMap::new());

struct Generalized {
    handle: Handle,
    query: Option<unsafe extern "C" fn(Ptr<u8>, *mut Status) -> i32>,
    free: Option<unsafe extern "C" fn(Ptr<u8>) -> i32>,
    cancel: Option<unsafe extern "C" fn(Ptr<u8>, i32) -> i32>,
    state: Ptr<u8>,
}

impl Task for Generalized {
    fn test(&mut self) -> bool {
        !handles::is_open(self.handle)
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
    let handle =
        handles::insert(Entry { comm: NO_COMM.into(), work: Work::Ended(Outcome::EMPTY) }, true)?;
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
    Claim::new(handle)?.work = Work::Other(Box::new(task));
    request.set(handle)
}

/// Keeps the work of a freed request until it is declared complete. Any other claim is given back.
pub(super) fn keep_if_open(request: Handle, mut claim: Claim) -> Option<Claim> {
    let mut freed = lock(&FREED);
    if !handles::is_open(request) {
        return Some(claim);
    }
    freed.insert(request, std::mem::replace(&mut claim.work, Work::Ended(Outcome::EMPTY)));
    None
}

pub fn grequest_complete(request: Handle) -> Result {
    handles::complete(request)?;
    let Some(work) = lock(&FREED).remove(&request) else { return Ok(()) };
    Claim::new(request)?.remove();
    work.finish().result
}
