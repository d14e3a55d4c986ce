//! Keeps our own threads out of the drivers while the process exits.
//!
//! A driver tears itself down in an exit handler, and a thread that is inside it then crashes.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// A driver call may wait for a kernel that never ends, and the process must still exit.
const PATIENCE: Duration = Duration::from_secs(2);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static HOLDS: AtomicU32 = AtomicU32::new(0);
/// A forked child has the count of holds, but not their threads.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// While this lives, an exit waits before it tears the drivers down.
#[must_use]
pub struct ExitHold(());

impl ExitHold {
    /// `None` once the process exits. The thread must then call no driver, and should not end
    /// either, since that runs the drivers' thread destructors.
    pub fn take() -> Option<Self> {
        static FIRST: Once = Once::new();
        FIRST.call_once(precede_drivers);
        HOLDS.fetch_add(1, SeqCst);
        Some(Self(())).filter(|hold| !hold.is_awaited())
    }

    /// Whether an exit waits for this hold to be dropped.
    pub fn is_awaited(&self) -> bool {
        IS_EXITING.load(SeqCst)
    }
}

impl Drop for ExitHold {
    fn drop(&mut self) {
        HOLDS.fetch_sub(1, SeqCst);
    }
}

/// Handlers run in the reverse order of their registration, so this follows each driver's start.
pub(crate) fn precede_drivers() {
    PROCESS.store(std::process::id(), SeqCst);
    // SAFETY: the handler may run at any time and more than once, and does not unwind.
    unsafe { libc::atexit(await_holds) };
}

extern "C" fn await_holds() {
    if IS_EXITING.swap(true, SeqCst) || PROCESS.load(SeqCst) != std::process::id() {
        return;
    }
    let start = Instant::now();
    while HOLDS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(100));
    }
}
