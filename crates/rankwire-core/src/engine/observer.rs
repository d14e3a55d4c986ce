//! Tells a tracer of each step in the life of an operation.

use super::{Engine, Operation};
use crate::Report;

/// Hears of operations as they go. It has the clock, since the engine has none.
pub trait Observer: Send {
    /// The operation was posted.
    fn posted(&mut self, operation: Operation);
    /// A receive has met its message, or a send has been asked for its bytes, maybe not for the
    /// first time.
    fn matched(&mut self, operation: Operation);
    /// The operation has ended.
    fn ended(&mut self, operation: Operation, report: &Report);
}

impl<A: Copy> Engine<A> {
    /// From now on small messages get full records too, so that the short way needs no hooks.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        (self.observer, self.max_brief) = (Some(observer), 0);
    }

    #[inline]
    pub(super) fn note_posted(&mut self, operation: Operation) {
        if let Some(observer) = &mut self.observer {
            observer.posted(operation);
        }
    }

    #[inline]
    pub(super) fn note_matched(&mut self, operation: Operation) {
        if let Some(observer) = &mut self.observer {
            observer.matched(operation);
        }
    }
}
