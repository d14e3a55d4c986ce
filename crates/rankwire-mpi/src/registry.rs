//! The objects behind handles.
//!
//! A handle holds a slot's number in its low half, and a stamp that no other handle has had in its
//! high half. So a freed, made-up or wrongly typed handle is recognised, and is never followed.
//! A freed communicator or datatype keeps its handle while it is in use, since callbacks are given it.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::LocalKey;

use crate::args::{Handle, Ptr};
use crate::error::{Error, Result, fail};

/// The standard keeps the values below this for predefined handles.
pub const FIRST_SLOT: usize = 4096;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn slot_of(handle: Handle) -> usize {
    (handle as u32 as usize).wrapping_sub(FIRST_SLOT)
}

/// An object that outlives its handle while it is in use. A predefined one costs no counting.
pub enum Shared<T: 'static> {
    Predefined(&'static T),
    Made(Arc<T>),
}

impl<T> Shared<T> {
    pub fn new(object: T) -> Self {
        Self::Made(Arc::new(object))
    }
}

impl<T> Clone for Shared<T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        match self {
            Self::Predefined(object) => Self::Predefined(object),
            Self::Made(object) => Self::Made(Arc::clone(object)),
        }
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        match self {
            Self::Predefined(object) => object,
            Self::Made(object) => object,
        }
    }
}

struct Slots<T> {
    all: Vec<Option<(Handle, T)>>,
    free: Vec<usize>,
}

/// The objects of one kind that the program has made.
pub struct Registry<T> {
    slots: Mutex<Slots<T>>,
    noun: &'static str,
    class: i32,
    null: Handle,
}

impl<T> Registry<T> {
    pub const fn new(noun: &'static str, class: i32, null: Handle) -> Self {
        let slots = Mutex::new(Slots { all: Vec::new(), free: Vec::new() });
        Self { slots, noun, class, null }
    }

    pub fn insert(&self, object: T) -> Handle {
        static STAMP: AtomicU32 = AtomicU32::new(1);
        let mut slots = lock(&self.slots);
        let slot = slots.free.pop().unwrap_or_else(|| {
            slots.all.push(None);
            slots.all.len() - 1
        });
        let handle = (STAMP.fetch_add(1, Relaxed) as usize) << 32 | (slot + FIRST_SLOT);
        slots.all[slot] = Some((handle, object));
        handle
    }

    /// Gives the program a handle to a new object.
    pub fn publish(&self, object: T, handle: Ptr<Handle>) -> Result {
        handle.check()?;
        handle.set(self.insert(object))
    }

    /// `visit` must not call the program, which may call back.
    pub fn with<R>(&self, handle: Handle, visit: impl FnOnce(&mut T) -> R) -> Result<R> {
        match lock(&self.slots).all.get_mut(slot_of(handle)) {
            Some(Some((current, object))) if *current == handle => Ok(visit(object)),
            _ => Err(self.invalid(handle)),
        }
    }

    pub fn get(&self, handle: Handle) -> Result<T>
    where
        T: Clone,
    {
        self.with(handle, |object| object.clone())
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        let (mut slots, slot) = (lock(&self.slots), slot_of(handle));
        let taken = slots.all.get_mut(slot).and_then(|it| it.take_if(|it| it.0 == handle));
        let (_, object) = taken.ok_or_else(|| self.invalid(handle))?;
        slots.free.push(slot);
        Ok(object)
    }

    /// Takes an object out, and makes the program's handle null.
    pub fn free(&self, handle: Ptr<Handle>) -> Result<T> {
        let object = self.remove(handle.get()?)?;
        handle.set(self.null).map(|()| object)
    }

    pub fn handle_in(&self, slot: usize) -> Option<Handle> {
        Some(lock(&self.slots).all.get(slot)?.as_ref()?.0)
    }

    /// `visit` must not call the program, which may call back.
    pub fn filter_map<R>(&self, mut visit: impl FnMut(Handle, &T) -> Option<R>) -> Vec<R> {
        lock(&self.slots)
            .all
            .iter()
            .flatten()
            .filter_map(|(handle, it)| visit(*handle, it))
            .collect()
    }

    #[cold]
    fn invalid(&self, handle: Handle) -> Error {
        let why = match handle {
            _ if handle == self.null => "is the null handle",
            1..FIRST_SLOT => "is a predefined handle that cannot be used here",
            _ => crate::foreign::origin(handle).unwrap_or("has been freed, or was never made"),
        };
        fail!(self.class, "the {} {handle:#x} {why}", self.noun)
    }
}

/// The handles that one thread has used lately, each with its registry's `replacements` at that time.
pub struct Recent<T>(RefCell<[(Handle, u64, Weak<T>); RECENT]>);

const RECENT: usize = 32;

impl<T> Recent<T> {
    pub const fn new() -> Self {
        Self(RefCell::new([const { (0, 0, Weak::new()) }; RECENT]))
    }
}

enum Hold<T> {
    ByProgram(Arc<T>),
    /// The program has freed the handle.
    ByUsers(Weak<T>),
}

/// The objects of a kind that requests and other objects go on using once they have been freed.
pub struct SharedRegistry<T> {
    handles: Registry<Hold<T>>,
    /// The freed handles that still have slots, and how many were in use at the last sweep.
    freed: Mutex<(Vec<Handle>, usize)>,
    /// How often a handle has been given another object.
    replacements: AtomicU64,
}

impl<T> SharedRegistry<T> {
    pub const fn new(noun: &'static str, class: i32, null: Handle) -> Self {
        Self {
            handles: Registry::new(noun, class, null),
            freed: Mutex::new((Vec::new(), 0)),
            replacements: AtomicU64::new(0),
        }
    }

    pub fn insert(&self, object: Arc<T>) -> Handle {
        self.handles.insert(Hold::ByProgram(object))
    }

    pub fn publish(&self, object: T, handle: Ptr<Handle>) -> Result {
        self.handles.publish(Hold::ByProgram(Arc::new(object)), handle)
    }

    pub fn handle_in(&self, slot: usize) -> Option<Handle> {
        self.handles.handle_in(slot)
    }

    fn find(
        &self,
        handle: Handle,
        look: impl FnOnce(&mut Hold<T>) -> Option<Arc<T>>,
    ) -> Result<Arc<T>> {
        self.handles.with(handle, look)?.ok_or_else(|| self.handles.invalid(handle))
    }

    fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.find(handle, |hold| match hold {
            Hold::ByProgram(object) => Some(Arc::clone(object)),
            Hold::ByUsers(object) => object.upgrade(),
        })
    }

    /// The object of a handle that the program has not freed.
    pub fn held(&self, handle: Handle) -> Result<Arc<T>> {
        self.find(handle, |hold| match hold {
            Hold::ByProgram(object) => Some(Arc::clone(object)),
            Hold::ByUsers(_) => None,
        })
    }

    /// Gives a handle another object.
    pub fn replace(&self, handle: Handle, new: T) -> Result {
        let old = self.handles.with(handle, |hold| {
            self.replacements.fetch_add(1, Relaxed);
            std::mem::replace(hold, Hold::ByProgram(Arc::new(new)))
        });
        old.map(drop)
    }

    /// Ends the program's hold on an object, and makes its handle null.
    pub fn free(&self, place: Ptr<Handle>) -> Result {
        let handle = place.get()?;
        // The object is dropped here, where no lock is held.
        drop(self.find(handle, |hold| {
            let Hold::ByProgram(object) = hold else { return None };
            let object = Arc::clone(object);
            *hold = Hold::ByUsers(Arc::downgrade(&object));
            Some(object)
        })?);
        let (freed, in_use) = &mut *lock(&self.freed);
        freed.push(handle);
        // Looking only when the list has doubled keeps freeing many handles linear.
        if freed.len() > 2 * *in_use {
            let is_unused =
                |hold: &mut _| matches!(hold, Hold::ByUsers(it) if it.strong_count() == 0);
            let unused =
                freed.extract_if(.., |it| self.handles.with(*it, is_unused).unwrap_or(true));
            unused.for_each(|handle| _ = self.handles.remove(handle));
            *in_use = freed.len();
        }
        place.set(self.handles.null)
    }

    /// The object of a handle. It takes no lock for one that this thread has used lately.
    #[inline]
    pub fn get_through(
        &self,
        recent: &'static LocalKey<Recent<T>>,
        handle: Handle,
    ) -> Result<Shared<T>> {
        let look = |recent: &Recent<T>| {
            let (replacements, entry) =
                (self.replacements.load(Relaxed), &mut recent.0.borrow_mut()[handle % RECENT]);
            if (entry.0, entry.1) == (handle, replacements)
                && let Some(object) = entry.2.upgrade()
            {
                return Ok(object);
            }
            self.get(handle).inspect(|found| *entry = (handle, replacements, Arc::downgrade(found)))
        };
        // Exit handlers call in after the thread's own storage has gone.
        recent.try_with(look).unwrap_or_else(|_| self.get(handle)).map(Shared::Made)
    }
}
