//! Requests: the forms in which an operation can be called, and its life after the call.

mod brief;
pub mod completion;
pub mod generalized;
mod sleep;
pub mod table;
mod work;

use std::sync::Mutex;

use self::table::{Claim, Entry};
pub use self::work::{Task, Work};
use crate::abi::*;
use crate::args::{Handle, Ptr};
use crate::error::{Result, ensure};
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

    fn run(&self) -> Result<Outcome> {
        Ok(self.start()?.finish())
    }
}

impl<F: Fn() -> Result<Work> + Send + 'static> Operation for F {
    fn start(&self) -> Result<Work> {
        self()
    }
}

impl Form {
    #[inline(always)]
    pub fn perform(self, comm: Handle, operation: impl Operation) -> Result {
        match self {
            Self::Blocking(status) => operation.run()?.write(status),
            Self::Immediate(request) => {
                request.check()?;
                publish(comm, operation.start()?, request)
            }
            Self::Persistent(request) => {
                request.check()?;
                request.set(table::insert(|| Entry {
                    comm,
                    work: None,
                    recipe: Some(Box::new(operation)),
                }))
            }
        }
    }
}

#[inline(always)]
pub fn publish(comm: Handle, work: Work, request: Ptr<Handle>) -> Result {
    publish_with(comm, || work, request)
}

/// As `publish`, for work that is best made where it is kept.
#[inline(always)]
pub fn publish_with(comm: Handle, work: impl FnOnce() -> Work, request: Ptr<Handle>) -> Result {
    request.set(table::insert(
        #[inline(always)]
        move || Entry { comm, work: Some(work()), recipe: None },
    ))
}

/// Work whose request was freed. Dropping it would cancel a receive.
static ORPHANS: Mutex<Vec<Work>> = Mutex::new(Vec::new());

pub fn reap_orphans() {
    let mut orphans = std::mem::take(&mut *lock(&ORPHANS));
    orphans.extract_if(.., Work::test).for_each(|work| _ = work.finish());
    lock(&ORPHANS).append(&mut orphans);
}

pub fn request_free(request: Ptr<Handle>) -> Result {
    let mut claim = Claim::new(request.get()?)?;
    let work = claim.work.take();
    claim.remove();
    request.set(REQUEST_NULL)?;
    let Some(mut work) = work else { return Ok(()) };
    if work.test() {
        return work.finish().result;
    }
    let mut orphans = lock(&ORPHANS);
    orphans.push(work);
    // Looking only when the list has doubled keeps freeing many requests linear.
    let is_due = orphans.len().is_power_of_two();
    drop(orphans);
    if is_due {
        reap_orphans();
    }
    Ok(())
}

pub fn start(request: Ptr<Handle>) -> Result {
    let mut claim = Claim::new(request.get()?)?;
    ensure!(claim.work.is_none(), ERR_REQUEST, "the request is active; wait for it first");
    let started = claim.recipe.as_ref().map(|recipe| recipe.start()).transpose();
    claim.work = started.map_err(|error| error.on(claim.comm))?;
    Ok(())
}

pub fn startall(count: i32, requests: Ptr<Handle>) -> Result {
    (0..crate::args::count(count)?).try_for_each(|index| start(requests.at(index)))
}

pub fn cancel(request: Ptr<Handle>) -> Result {
    let Some(mut claim) = Claim::or_ask_to_cancel(request.get()?)? else {
        sleep::Alarm::ring_all();
        return Ok(());
    };
    claim.work.as_mut().map_or(Ok(()), Work::cancel)
}
