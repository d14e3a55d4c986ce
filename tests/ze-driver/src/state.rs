//! The driver's switches and counters, and the small helpers of every entry point.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use level_zero_sys::*;

use crate::{Counters, SWITCHES_VARIABLE, Switch};

static SWITCHES: LazyLock<AtomicU32> = LazyLock::new(|| {
    let names = std::env::var(SWITCHES_VARIABLE).unwrap_or_default();
    let bits = names.split(',').filter(|name| !name.is_empty()).map(|name| {
        let switch = Switch::ALL.into_iter().find(|switch| switch.name() == name);
        let known = Switch::ALL.map(Switch::name);
        1 << switch.unwrap_or_else(|| misuse(&format!("{name} is none of {known:?}"))) as u32
    });
    AtomicU32::new(bits.fold(0, |all, bit| all | bit))
});

pub fn is_on(switch: Switch) -> bool {
    SWITCHES.load(Ordering::SeqCst) & 1 << switch as u32 != 0
}

pub fn count() -> MutexGuard<'static, Counters> {
    static COUNTERS: LazyLock<Mutex<Counters>> = LazyLock::new(Mutex::default);
    COUNTERS.lock().unwrap()
}

#[unsafe(no_mangle)]
extern "C" fn ze_test_driver_set(switch: Switch, on: bool) {
    if on {
        SWITCHES.fetch_or(1 << switch as u32, Ordering::SeqCst);
    } else {
        SWITCHES.fetch_and(!(1 << switch as u32), Ordering::SeqCst);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ze_test_driver_counters() -> Counters {
    *count()
}

/// Ends the process for what would be undefined behaviour on a real GPU.
pub fn misuse(what: &str) -> ! {
    eprintln!("Level Zero test driver: {what}");
    std::process::abort()
}

pub type Outcome<T = ()> = Result<T, ze_result_t>;

/// Runs the body of an entry point.
pub fn status(body: impl FnOnce() -> Outcome) -> ze_result_t {
    body().err().unwrap_or(ZE_RESULT_SUCCESS)
}

pub fn require(condition: bool, otherwise: ze_result_t) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// A result that the caller wants written, or null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Writes a result that the caller need not ask for.
    pub fn offer(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: an `Out` comes only from the C caller, who gives room for a `T`.
            unsafe { self.0.write(value) }
        }
    }

    pub fn put(self, value: T) -> Outcome {
        require(!self.0.is_null(), ZE_RESULT_ERROR_INVALID_NULL_POINTER)?;
        self.offer(value);
        Ok(())
    }
}

/// The start of an array whose length is another argument.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T: Copy> Array<T> {
    /// # Safety
    /// `len` is the length that the caller gave.
    pub unsafe fn read(&self, len: usize) -> Vec<T> {
        // SAFETY: the array has `len` items.
        (0..len).map(|index| unsafe { self.0.add(index).read() }).collect()
    }

    /// Gives the number of items if the caller has no room, and otherwise those that fit.
    ///
    /// # Safety
    /// `room` is the length that the caller gave.
    pub unsafe fn fill(&self, room: &mut u32, items: &[T]) -> ze_result_t {
        if *room == 0 || self.0.is_null() {
            *room = items.len() as u32;
        } else {
            *room = (*room).min(items.len() as u32);
            // SAFETY: the array has room for at least so many.
            unsafe { self.0.copy_from(items.as_ptr(), *room as usize) }
        }
        ZE_RESULT_SUCCESS
    }
}
