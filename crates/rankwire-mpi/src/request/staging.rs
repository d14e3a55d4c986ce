//! Keeps a packed copy of a Fortran array section for as long as a collective's request uses it.

use std::sync::Arc;

use rankwire::Pending;

use super::handles::{self, Entry};
use super::{Operation, Task, Work, persistent};
use crate::args::{Handle, Ptr};
use crate::error::Result;
use crate::handlers::NO_COMM;
use crate::integers::{rankwire_from_int, rankwire_to_int, request_kind};
use crate::status::Outcome;

type Callback = extern "C" fn(Ptr<u8>);

/// A section and the functions of `bindings/fortran_sections.h` that work on its copy.
#[repr(C)]
pub struct Staging {
    section: Ptr<u8>,
    pack: Callback,
    unpack: Callback,
    free: Callback,
}

impl Drop for Staging {
    fn drop(&mut self) {
        (self.free)(self.section);
    }
}

/// The work comes first, so that it is dropped before the copy.
struct Staged<T> {
    inner: T,
    staging: Arc<Staging>,
    is_unpacked: bool,
}

impl<T> Staged<T> {
    fn new(inner: T, staging: Arc<Staging>) -> Box<Self> {
        Box::new(Self { inner, staging, is_unpacked: false })
    }
}

impl Task for Staged<Work> {
    fn test(&mut self) -> bool {
        self.inner.test()
    }

    fn outcome(&mut self) -> Outcome {
        let outcome = self.inner.outcome();
        if !std::mem::replace(&mut self.is_unpacked, true) {
            (self.staging.unpack)(self.staging.section);
        }
        outcome
    }

    fn pending(&mut self) -> Option<&mut dyn Pending> {
        self.inner.pending()
    }

    fn cancel(&mut self) -> Result {
        self.inner.cancel()
    }

    fn release(&mut self) -> Result {
        if let Work::Other(task) = &mut self.inner { task.release() } else { Ok(()) }
    }
}

impl Operation for Staged<Box<dyn Operation>> {
    fn start(&self) -> Result<Work> {
        (self.staging.pack)(self.staging.section);
        Ok(Work::Other(Staged::new(self.inner.start()?, Arc::clone(&self.staging))))
    }
}

fn stage(request: Ptr<Handle>, staging: Arc<Staging>) -> Result {
    let handle = request.get()?;
    if handles::is_persistent(handle) {
        let old = *handles::remove_persistent(handle)?;
        return persistent::publish(old.comm, Staged::new(old.operation, staging), request);
    }
    let Entry { comm, work } = handles::take_collective(handle)?;
    super::publish(comm, Work::Other(Staged::new(work, staging)), request)
}

/// Gives a copy to a request that a collective has just made, whose integer may change.
#[unsafe(no_mangle)]
extern "C" fn rankwire_stage_section(request: &mut i32, staging: Staging) -> i32 {
    let kind = request_kind();
    crate::boundary::enter("a collective on an array section", NO_COMM, || {
        Ptr::lend(rankwire_from_int(kind, *request), |handle| {
            stage(handle, Arc::new(staging))?;
            handle.get().map(|handle| *request = rankwire_to_int(kind, handle))
        })
    })
}
