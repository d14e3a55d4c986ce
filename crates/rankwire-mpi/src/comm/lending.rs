//! Lends communicators to calls and to messages without counting owners, since an atomic instruction
//! would wait for the last message to reach the other core.

use std::ops::Deref;
use std::sync::atomic::{AtomicPtr, Ordering::*};
use std::sync::{Arc, Mutex};

use super::{COMMS, Comm};
use crate::args::Handle;
use crate::environment::is_concurrent;
use crate::error::Result;
use crate::registry::{Shared, lock};

/// Communicators that cannot go during a call: the predefined ones, and any that a program holds
/// which makes one call at a time.
static STEADY: [AtomicPtr<Comm>; 512] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 512];

/// Those that the program has freed, and how many were still in use at the last sweep.
static RETIRED: Mutex<(Vec<Arc<Comm>>, usize)> = Mutex::new((Vec::new(), 0));

/// A communicator, for the length of one call that runs none of the program's callbacks but an
/// operation.
pub struct Lent {
    comm: *const Comm,
    _owner: Option<Arc<Comm>>,
}

impl Deref for Lent {
    type Target = Comm;

    #[inline(always)]
    fn deref(&self) -> &Comm {
        // SAFETY: it is steady, or has its owner here.
        unsafe { &*self.comm }
    }
}

#[inline(always)]
pub fn lend(handle: Handle) -> Result<Lent> {
    let comm = STEADY[handle % STEADY.len()].load(Acquire);
    // SAFETY: a communicator leaves the table before it can go.
    match unsafe { comm.as_ref() } {
        Some(found) if found.handle() == handle => Ok(Lent { comm, _owner: None }),
        _ => look_up(handle),
    }
}

#[inline(never)]
fn look_up(handle: Handle) -> Result<Lent> {
    let found = super::get(handle)?;
    let comm = std::ptr::from_ref::<Comm>(&found);
    let owner = match found {
        Shared::Predefined(_) => None,
        Shared::Made(owner) => Some(owner),
    };
    if owner.is_none() || !is_concurrent() && COMMS.held(handle).is_ok() {
        STEADY[handle % STEADY.len()].store(comm.cast_mut(), Release);
    }
    Ok(Lent { comm, _owner: owner })
}

/// Follows `MPI_Finalize`.
pub fn forget_all() {
    STEADY.iter().for_each(|place| place.store(std::ptr::null_mut(), Release));
}

/// Keeps the communicator that `release` takes from a handle until nothing points to it.
pub(super) fn retire(handle: Handle, release: impl FnOnce() -> Result) -> Result {
    let comm = COMMS.held(handle)?;
    STEADY[handle % STEADY.len()].store(std::ptr::null_mut(), Release);
    release()?;
    let mut retired = lock(&RETIRED);
    let (all, in_use) = &mut *retired;
    all.push(comm);
    // Looking only when the list has doubled keeps freeing many communicators linear.
    let is_unused =
        |it: &mut Arc<Comm>| Arc::strong_count(it) == 1 && it.messages.load(Acquire) == 0;
    let due = if all.len() > 2 * *in_use { 0 } else { all.len() - 1 };
    let unused: Vec<_> = all.extract_if(due.., is_unused).collect();
    if due == 0 {
        *in_use = all.len();
    }
    // A communicator's end makes calls.
    drop(retired);
    drop(unused);
    Ok(())
}
