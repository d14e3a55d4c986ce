//! Tells a tracer of each step in the life of a send or a receive.

use super::Engine;
use crate::{Report, RequestId, RequestKind};

/// Hears of requests as they go. It has the clock, since the engine has none.
pub trait Observer: Send {
    /// A send or a receive was posted.
    fn posted(&mut self, id: RequestId);
    /// A receive has met its message, or a send has been asked for its bytes, maybe not for the
    /// first time.
    fn matched(&mut self, id: RequestId);
    /// A request of any kind has ended.
    fn ended(&mut self, id: RequestId, kind: RequestKind, report: &Report);
}

impl<A: Copy> Engine<A> {
    /// From now on every send becomes a request, so that the fast path needs no hooks.
    pub fn observe(&mut self, observer: Box<dyn Observer>) {
        (self.observer, self.fast_path_limit) = (Some(observer), 0);
    }

    #[inline]
    pub(super) fn note_posted(&mut self, id: RequestId) {
        if let Some(observer) = &mut self.observer {
            observer.posted(id);
        }
    }

    #[inline(always)]
    pub(super) fn note_matched(&mut self, id: RequestId) {
        if let Some(observer) = &mut self.observer {
            observer.matched(id);
        }
    }
}
