//! Sets a variable for libfabric to read, which is the only way to tell it some things.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Runs `work` with a variable set, unless the user has set it.
///
/// `setenv` may free the list that another thread's `getenv` is reading. So this puts a longer copy
/// in its place and frees neither. Calls must not nest.
pub fn with_default<T>(name: &str, value: &str, work: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if std::env::var_os(name).is_some() {
        return work();
    }
    let entry = CString::new(format!("{name}={value}")).expect("our own text has no zero byte");
    // SAFETY: `environ` is null or a list that ends with null, and a thread that changed it now
    // would break the rules of `setenv` with any reader.
    unsafe {
        let current = AtomicPtr::from_ptr(&raw mut environ);
        let old = current.load(Ordering::Acquire);
        let entries = (0..).map_while(|at| (!old.is_null()).then(|| *old.add(at)));
        let kept = entries.take_while(|entry| !entry.is_null());
        let longer: Vec<_> = kept.chain([entry.into_raw(), null_mut()]).collect();
        current.store(longer.leak().as_mut_ptr(), Ordering::Release);
    }
    let outcome = work();
    // SAFETY: `unsetenv` frees nothing, and moves only the entries that `work` has added.
    unsafe { std::env::remove_var(name) };
    outcome
}
