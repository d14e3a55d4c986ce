//! Failures that let a rank go on, so that one does not hide the next.

use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering};

static COUNT: AtomicUsize = AtomicUsize::new(0);
const MOST_SHOWN: usize = 200;

/// Prints one line now, and fails the case when the rank has finalized.
pub fn fail(what: impl Display) {
    if COUNT.fetch_add(1, Ordering::Relaxed) < MOST_SHOWN {
        eprintln!("FAIL {what}");
    }
}

pub(crate) fn count() -> usize {
    COUNT.load(Ordering::Relaxed)
}

/// As `assert!` with a message, but through [`fail`].
#[macro_export]
macro_rules! expect {
    ($holds:expr, $($what:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            $crate::fail(format_args!($($what)+));
        }
    }};
}
