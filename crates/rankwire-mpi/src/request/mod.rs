//! Requests: the forms in which an operation can be called, and its life after the call.

mod brief;
pub mod completion;
pub mod generalized;
mod origin;
mod sleep;
pub mod table;
mod work;

use std::sync::Mutex;

pub use self::origin::Origin;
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
    pub fn perform(self, comm: impl Into<Origin>, operation: impl Operation) -> Result {
        match self {
            Self::Blocking(status) => operation.run()?.write(status),
            Self::Immediate(request) => {
                request.check()?;
                publish(comm, operation.start()?, request)
            }
            Self::Persistent(request) => {
                request.check()?;
                request.set(table::insert(|| Entry {
                    comm: comm.into(),
                    work: None,
                    recipe: Some(Box::new(operation)),
                }))
            }
        }
    }
}

#[inline(always)]
pub fn publish(comm: impl Into<Origin>, work: Work, request: Ptr<Handle>) -> Result {
    publish_with(comm, || work, request)
}

/// As `publish`, for work that is best made where it is kept.
#[inline(always)]
pub fn publish_with(
    comm: impl Into<Origin>,
    work: impl FnOnce() -> Work,
    request: Ptr<Handle>,
) -> Result {
    request.set(table::insert(
        #[inline(always)]
        move || Entry { comm: comm.into(), work: Some(work()), recipe: None },
    ))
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
    rankwire::test_any(&mut all.iter_mut().filter_map(Work::pending).collect::<Vec<_>>());
    all.extract_if(.., Work::has_ended).for_each(|work| _ = work.finish());
    let mut orphans = lock(&ORPHANS);
    orphans.survivors = all.len();
    orphans.all.append(&mut all);
}

pub fn request_free(request: Ptr<Handle>) -> Result {
    let handle = request.get()?;
    let mut claim = Claim::new(handle)?;
    let (work, comm) = (claim.work.take(), std::mem::take(&mut claim.comm));
    claim.remove();
    request.set(REQUEST_NULL)?;
    let work = work.and_then(|work| generalized::keep_if_open(handle, work));
    let Some(mut work) = work else { return Ok(()) };
    if work.test() {
        // Whether a message that is too long has come yet is chance, and later nobody can be told.
        let failure = work.finish().result.err().filter(|error| error.0.class != ERR_TRUNCATE);
        return failure.map_or(Ok(()), |error| Err(comm.blame(error)));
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

pub fn start(request: Ptr<Handle>) -> Result {
    let mut claim = Claim::new(request.get()?)?;
    ensure!(claim.work.is_none(), ERR_REQUEST, "the request is active; wait for it first");
    let started = claim.recipe.as_ref().map(|recipe| recipe.start()).transpose();
    claim.work = started.map_err(|error| claim.comm.blame(error))?;
    Ok(())
}

pub fn startall(count: i32, requests: Ptr<Handle>) -> Result {
    (0..crate::args::count(count)?).try_for_each(|index| start(requests.at(index)))
}

pub fn cancel(request: Ptr<Handle>) -> Result {
    let Some(mut claim) = Claim::or_ask_to_cancel(request.get()?)? else {
        sleep::wake_all();
        return Ok(());
    };
    claim.work.as_mut().map_or(Ok(()), Work::cancel)
}
