//! A driver's switches and counters.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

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

/// Whether a switch is on.
pub fn is_on(switch: Switch) -> bool {
    SWITCHES.load(Ordering::SeqCst) & 1 << switch as u32 != 0
}

/// The counters, to change.
pub fn count() -> MutexGuard<'static, Counters> {
    static COUNTERS: LazyLock<Mutex<Counters>> = LazyLock::new(Mutex::default);
    COUNTERS.lock().unwrap()
}

#[unsafe(no_mangle)]
extern "C" fn test_gpu_set(switch: Switch, on: bool) {
    if on {
        SWITCHES.fetch_or(1 << switch as u32, Ordering::SeqCst);
    } else {
        SWITCHES.fetch_and(!(1 << switch as u32), Ordering::SeqCst);
    }
}

#[unsafe(no_mangle)]
extern "C" fn test_gpu_counters() -> Counters {
    *count()
}

/// Ends the process for what would be undefined behaviour on a real GPU.
pub fn misuse(what: &str) -> ! {
    eprintln!("test GPU: {what}");
    std::process::abort()
}
