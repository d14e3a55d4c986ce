//! The requests behind handles, which are stamped like those of a `Registry`.
//!
//! A small message costs little more than a lock does, so there are locks only for programs that
//! asked for `MPI_THREAD_MULTIPLE`. The others have promised to make one call at a time.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Mutex, OnceLock};

use super::{Operation, Origin, Work};
use crate::abi::*;
use crate::args::Handle;
use crate::environment::is_concurrent;
use crate::error::{Result, fail};
use crate::registry::{FIRST_SLOT, lock, slot_of};

#[derive(Default)]
pub struct Entry {
    pub comm: Origin,
    /// `None` while a persistent request is inactive.
    pub work: Option<Work>,
    /// What a persistent request starts.
    pub recipe: Option<Box<dyn Operation>>,
}

#[derive(Default)]
struct Slot {
    /// 0 while it is vacant.
    handle: AtomicUsize,
    is_claimed: AtomicBool,
    is_cancel_asked: AtomicBool,
    /// While it is vacant, the handle that it gets next and the slot that is used after it.
    vacancy: Cell<(Handle, Option<&'static Slot>)>,
    entry: UnsafeCell<Entry>,
}

// SAFETY: `entry` is reached only by whoever took the slot from `VACANT`, or holds its claim, and
// `vacancy` only by whoever may use `VACANT`.
unsafe impl Sync for Slot {}

/// Chunk `n` has the slots whose handles' low halves start with bit `n`. Slots never move.
static CHUNKS: [OnceLock<Box<[Slot]>>; 32] = [const { OnceLock::new() }; 32];

/// The first vacant slot.
struct Vacant(Cell<Option<&'static Slot>>, Mutex<()>);

// SAFETY: the list is used under the lock, or by a program that makes one call at a time.
unsafe impl Sync for Vacant {}

static VACANT: Vacant = Vacant(Cell::new(None), Mutex::new(()));

impl Vacant {
    #[inline(always)]
    fn push(&self, handle: Handle, slot: &'static Slot) {
        slot.vacancy.set((handle, self.0.replace(Some(slot))));
    }

    #[inline(always)]
    fn pop(&self) -> (Handle, &'static Slot) {
        let slot = self.0.get().unwrap_or_else(grow);
        let (handle, next) = slot.vacancy.get();
        self.0.set(next);
        (handle, slot)
    }

    #[inline(never)]
    fn pop_locked(&self) -> (Handle, &'static Slot) {
        let _guard = lock(&self.1);
        self.pop()
    }
}

/// Stamps count down from the top, to stay clear of those of other kinds of handle.
const STAMP: Handle = 1 << 32;

#[cold]
fn grow() -> &'static Slot {
    let mut bits = FIRST_SLOT.ilog2() as usize..CHUNKS.len();
    let bit = bits.find(|&bit| CHUNKS[bit].get().is_none()).expect("memory ends before handles do");
    let chunk = CHUNKS[bit].get_or_init(|| (0..1_usize << bit).map(|_| Slot::default()).collect());
    let handle = |index: usize| ((1 << bit) + index).wrapping_sub(STAMP);
    (0..chunk.len()).rev().for_each(|index| VACANT.push(handle(index), &chunk[index]));
    &chunk[0]
}

#[inline(always)]
fn find(handle: Handle) -> Option<&'static Slot> {
    let number = handle as u32;
    let bit = number.checked_ilog2()?;
    CHUNKS[bit as usize].get()?.get((number - (1 << bit)) as usize)
}

pub fn handle_in(slot: usize) -> Option<Handle> {
    let handle = find(slot.wrapping_add(FIRST_SLOT))?.handle.load(Acquire);
    (slot_of(handle) == slot).then_some(handle)
}

/// The entry is made where it is kept, since it is large.
#[inline(always)]
pub fn insert(entry: impl FnOnce() -> Entry) -> Handle {
    let (handle, slot) = if is_concurrent() { VACANT.pop_locked() } else { VACANT.pop() };
    // SAFETY: the slot has just been taken from `VACANT`, and its old entry holds nothing.
    unsafe { slot.entry.get().write(entry()) };
    slot.handle.store(handle, Release);
    handle
}

/// The sole use of a request, for one call.
pub struct Claim(&'static Slot);

impl Claim {
    /// `None` where `new` would fail.
    ///
    /// # Safety
    /// No other thread is in the library, and this one makes no other claim while it has this.
    #[inline(always)]
    pub unsafe fn alone(handle: Handle) -> Option<Self> {
        let slot = find(handle)?;
        let is_free = slot.handle.load(Acquire) == handle && !slot.is_claimed.load(Relaxed);
        is_free.then(|| Self(slot))
    }

    #[inline(always)]
    pub fn new(handle: Handle) -> Result<Self> {
        Self::take(handle)?.map_err(|_| {
            fail!(ERR_REQUEST, "the request is named twice, or another thread waits for it")
        })
    }

    /// If another thread has the request, it is asked to cancel it.
    pub fn or_ask_to_cancel(handle: Handle) -> Result<Option<Self>> {
        Ok(Self::take(handle)?.map_err(|slot| slot.is_cancel_asked.store(true, Relaxed)).ok())
    }

    #[inline(always)]
    fn take(handle: Handle) -> Result<std::result::Result<Self, &'static Slot>> {
        let invalid = || {
            fail!(ERR_REQUEST, "the request {handle:#x} is null, has been freed, or was never made")
        };
        let slot = find(handle).ok_or_else(invalid)?;
        let is_current = || slot.handle.load(Acquire) == handle;
        if !is_current() {
            return Err(invalid());
        }
        let was_claimed = if is_concurrent() {
            slot.is_claimed.swap(true, Acquire)
        } else {
            slot.is_claimed.load(Relaxed)
        };
        if was_claimed {
            return Ok(Err(slot));
        }
        slot.is_claimed.store(true, Relaxed);
        Some(Self(slot)).filter(|_| is_current()).map(Ok).ok_or_else(invalid)
    }

    /// Cancels the work if another thread has asked for that.
    pub fn cancel_if_asked(&mut self) {
        let is_asked =
            self.0.is_cancel_asked.load(Relaxed) && self.0.is_cancel_asked.swap(false, Relaxed);
        if let Some(work) = self.work.as_mut().filter(|_| is_asked) {
            let _ = work.cancel();
        }
    }

    /// Makes progress, and says whether there is nothing left to wait for.
    pub fn test(&mut self) -> bool {
        self.cancel_if_asked();
        self.work.as_mut().is_none_or(Work::test)
    }

    /// Makes the request inactive. It is too late to cancel it.
    #[inline(always)]
    pub fn deactivate(&mut self) {
        self.work = None;
        self.0.is_cancel_asked.store(false, Relaxed);
    }

    #[inline(always)]
    pub fn remove(mut self) {
        self.deactivate();
        (self.recipe, self.comm) = (None, Origin::default());
        let _guard = is_concurrent().then(|| lock(&VACANT.1));
        // SAFETY: the lock, or the program's promise, keeps other threads out.
        unsafe { self.vacate_alone() }
    }

    /// As `remove`, for a request that keeps no work, recipe or communicator.
    ///
    /// # Safety
    /// No other thread makes or removes a request meanwhile.
    #[inline(always)]
    pub unsafe fn vacate_alone(self) {
        let (slot, next) = (self.0, self.0.handle.load(Relaxed).wrapping_sub(STAMP));
        slot.handle.store(0, Release);
        drop(self);
        VACANT.push(next, slot);
    }
}

impl Deref for Claim {
    type Target = Entry;

    #[inline]
    fn deref(&self) -> &Entry {
        // SAFETY: this is the slot's one claim.
        unsafe { &*self.0.entry.get() }
    }
}

impl DerefMut for Claim {
    #[inline]
    fn deref_mut(&mut self) -> &mut Entry {
        // SAFETY: this is the slot's one claim.
        unsafe { &mut *self.0.entry.get() }
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        self.0.is_claimed.store(false, Release);
    }
}
