//! Persistent requests. Each holds the ordinary request that it has last started, which is null
//! while it is inactive.

use std::cell::UnsafeCell;

use rankwire::binding::Pool;

use super::{Operation, Origin, handles};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure, fail};
use crate::p2p::partitioned::Partitioned;

pub struct Persistent {
    pub comm: Origin,
    pub(super) operation: Box<dyn Operation>,
    current: UnsafeCell<Handle>,
}

pub fn publish(comm: Origin, operation: Box<dyn Operation>, request: Ptr<Handle>) -> Result {
    let persistent = Persistent { comm, operation, current: REQUEST_NULL.into() };
    request.set(handles::insert_persistent(Box::new(persistent))?)
}

/// Where the handle of the ordinary request lies that the program's request stands for.
#[inline(always)]
pub fn resolve(pool: &Pool, request: Ptr<Handle>) -> Result<Ptr<Handle>> {
    match request.get()? {
        handle if handles::is_persistent(handle) => {
            Ok(handles::persistent(pool, handle)?.current())
        }
        _ => Ok(request),
    }
}

impl Persistent {
    #[inline(always)]
    pub fn current(&self) -> Ptr<Handle> {
        Ptr::to(&self.current)
    }
}

pub fn start(request: Ptr<Handle>) -> Result {
    let handle = request.get()?;
    ensure!(handles::is_persistent(handle), ERR_REQUEST, "{handle:#x} is not a persistent request");
    let persistent = handles::persistent(handles::lock_between_posts(handle)?.pool(), handle)?;
    let is_inactive = persistent.current().get()? == REQUEST_NULL;
    ensure!(is_inactive, ERR_REQUEST, "the request is active; wait for it first");
    let Persistent { comm, operation, .. } = persistent;
    operation.publish(comm, persistent.current()).map_err(|error| comm.blame(error))
}

pub fn startall(count: i32, requests: Ptr<Handle>) -> Result {
    (0..crate::args::count(count)?).try_for_each(|index| start(requests.at(index)))
}

/// Lends a partitioned request to one call. Other threads may test it or wait for it meanwhile.
pub fn with_partitioned(handle: Handle, call: impl FnOnce(&Partitioned) -> Result) -> Result {
    let refusal = || fail!(ERR_REQUEST, "{handle:#x} is not a partitioned request");
    if !handles::is_persistent(handle) {
        return Err(refusal());
    }
    let Persistent { comm, operation, .. } =
        handles::persistent(handles::lock_between_posts(handle)?.pool(), handle)?;
    operation.as_partitioned().ok_or_else(refusal).and_then(call).map_err(|error| comm.blame(error))
}
