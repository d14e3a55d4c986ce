//! Keeps the library's frees and unmappings apart from streams that wait for the library.
//!
//! Such a call waits for every stream, and meanwhile the driver takes no work from other threads.
//! If a stream waits for something that the program has yet to queue, the two deadlock.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

/// Says whether the calling thread may free now.
type Rule = fn() -> bool;

/// Read during a free, and written to add a reason against one, so that the two never overlap.
static RULE: RwLock<Rule> = RwLock::new(|| true);

/// Leave to free or unmap GPU memory. No stream starts to wait for the library while it lives.
pub struct FreePermit {
    _rule: RwLockReadGuard<'static, Rule>,
}

impl FreePermit {
    /// `None` if the free must be put off.
    pub fn take() -> Option<Self> {
        let rule = RULE.read().unwrap_or_else(PoisonError::into_inner);
        rule().then_some(Self { _rule: rule })
    }

    /// Makes a `change` while no permit lives. From then on, `may_free` decides who gets one.
    pub fn restrict(may_free: Rule, change: impl FnOnce()) {
        let mut rule = RULE.write().unwrap_or_else(PoisonError::into_inner);
        *rule = may_free;
        change();
    }
}
