//! Requests: the forms in which an operation can be called, and its life after the call.

pub mod completion;
pub mod generalized;
pub mod handles;
mod origin;
mod persistent;
mod search;
mod staging;
mod work;

use std::sync::Mutex;

use rankwire::binding::Standing;

use self::handles::{Claim, Entry, Found};
pub use self::origin::Origin;
pub use self::persistent::{start, startall, with_partitioned};
pub use self::work::{Task, Work};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::Result;
use crate::p2p::partitioned::Partitioned;
use crate::registry::lock;
use crate::status::{Outcome, Status};

/// Which of a family's functions was called, and where its result goes.
#[derive(Clone, Copy)]
pub enum Form {
    Blocking(Ptr<Status>),
    Immediate(Ptr<Handle>),
    Persistent(Ptr<Handle>),
}

/// An operation whose arguments have been checked.
pub trait Operation: Send + 'static {
    fn start(&self) -> Result<Work>;

    /// Starts it behind a new handle.
    fn publish(&self, comm: &Origin, request: Ptr<Handle>) -> Result {
        publish(comm.clone(), self.start()?, request)
    }

    fn run(&self) -> Result<Outcome> {
        Ok(self.start()?.finish())
    }

    fn as_partitioned(&self) -> Option<&Partitioned> {
        None
    }
}

impl<F: Fn() -> Result<Work> + Send + 'static> Operation for F {
    fn start(&self) -> Result<Work> {
        self()
    }
}

impl Form {
    #[inline(always)]
    pub fn perform(self, comm: impl Into<Origin>, operation: impl Operation) -> Result {
        match self {
            Self::Blocking(status) => operation.run()?.write(status),
            Self::Immediate(request) => {
                request.check()?;
                operation.publish(&comm.into(), request)
            }
            Self::Persistent(request) => {
                request.check()?;
                persistent::publish(comm.into(), Box::new(operation), request)
            }
        }
    }
}

pub fn publish(comm: impl Into<Origin>, work: Work, request: Ptr<Handle>) -> Result {
    request.set(handles::insert(Entry { comm: comm.into(), work }, false)?)
}

/// Work whose request was freed. Dropping it would cancel a receive.
struct Orphans {
    all: Vec<Work>,
    /// How many were left after the last look.
    survivors: usize,
}

static ORPHANS: Mutex<Orphans> = Mutex::new(Orphans { all: Vec::new(), survivors: 0 });

pub fn reap_orphans() {
    let mut all = std::mem::take(&mut lock(&ORPHANS).all);
    all.extract_if(.., Work::test).for_each(|work| _ = work.finish());
    let mut orphans = lock(&ORPHANS);
    orphans.survivors = all.len();
    orphans.all.append(&mut all);
}

/// Whether a message that is too long has come before its request is freed is chance, and later
/// nobody can be told.
fn unless_truncated(result: Result) -> Result {
    result.or_else(|error| if error.0.class == ERR_TRUNCATE { Ok(()) } else { Err(error) })
}

pub fn request_free(request: Ptr<Handle>) -> Result {
    let handle = request.get()?;
    if handles::sent(handle).is_some() {
        return request.set(REQUEST_NULL);
    } else if handles::is_persistent(handle) {
        let freed = handles::remove_persistent(handle)?;
        request.set(REQUEST_NULL)?;
        let is_active = freed.current().get()? != REQUEST_NULL;
        return if is_active { request_free(freed.current()) } else { Ok(()) };
    }
    if let Found::Message(mut message) = handles::find(handles::lock_for(handle)?.pool(), handle)? {
        request.set(REQUEST_NULL)?;
        if message.pool.standing(message.id) != Standing::Ended {
            message.free_at_end();
            return Ok(());
        }
        let result = message.outcome().result;
        message.free();
        return unless_truncated(result);
    }
    let claim = Claim::new(handle)?;
    request.set(REQUEST_NULL)?;
    let Some(claim) = generalized::keep_if_open(handle, claim) else { return Ok(()) };
    let Entry { mut work, comm } = claim.remove();
    if work.test() {
        return unless_truncated(work.finish().result).map_err(|error| comm.blame(error));
    }
    let mut orphans = lock(&ORPHANS);
    orphans.all.push(work);
    // Looking only when the list has doubled keeps freeing many requests linear.
    let is_due = orphans.all.len() > 2 * orphans.survivors;
    drop(orphans);
    if is_due {
        reap_orphans();
    }
    Ok(())
}

pub fn cancel(request: Ptr<Handle>) -> Result {
    let own = request.get()?;
    if handles::sent(own).is_some() {
        return Ok(());
    }
    let handle = persistent::resolve(handles::lock_for(own)?.pool(), request)?.get()?;
    if handles::sent(handle).is_some() || handle == REQUEST_NULL && handles::is_persistent(own) {
        return Ok(());
    }
    if let Found::Message(message) = handles::find(handles::lock_for(handle)?.pool(), handle)? {
        message.cancel();
        return Ok(());
    }
    Claim::new(handle)?.work.cancel()
}
