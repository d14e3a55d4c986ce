//! Sets variables for libfabric to read, which is the only way to tell it some things.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::keeping_signal_handlers;

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// As [`keeping_signal_handlers`], with these variables set, except those that the user has set.
pub fn with_defaults<T>(defaults: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
    // Its lock serves the environment too: a second lock could be taken in the other order.
    keeping_signal_handlers(|| with_variables(defaults, work))
}

/// `setenv` may free the list that another thread's `getenv` is reading. So this puts a longer copy
/// in its place and frees neither.
fn with_variables<T>(defaults: &[(&str, &str)], work: impl FnOnce() -> T) -> T {
    let unset: Vec<_> =
        defaults.iter().filter(|(name, _)| std::env::var_os(name).is_none()).collect();
    if unset.is_empty() {
        return work();
    }
    let added = unset.iter().map(|(name, value)| {
        CString::new(format!("{name}={value}")).expect("our own text has no zero byte").into_raw()
    });
    // SAFETY: `environ` is null or a list that ends with null, and a thread that changed it now
    // would break the rules of `setenv` with any reader.
    unsafe {
        let current = AtomicPtr::from_ptr(&raw mut environ);
        let old = current.load(Ordering::Acquire);
        let entries = (0..).map_while(|at| (!old.is_null()).then(|| *old.add(at)));
        let kept = entries.take_while(|entry| !entry.is_null());
        let longer: Vec<_> = kept.chain(added).chain([null_mut()]).collect();
        current.store(longer.leak().as_mut_ptr(), Ordering::Release);
    }
    let outcome = work();
    for (name, _) in unset.iter().rev() {
        // SAFETY: `unsetenv` frees nothing, and moves only the entries that `work` has added.
        unsafe { std::env::remove_var(name) };
    }
    outcome
}
