//! Ends requests, tells whoever listens, and frees them.

use super::Engine;
use crate::request::Listener;
use crate::{Envelope, Failure, Path, Report, RequestId, RequestKind, Requests, Route};

impl<A: Copy> Engine<A> {
    /// The pool of requests.
    #[inline(always)]
    pub fn requests(&self) -> &Requests<A> {
        &self.requests
    }

    /// Sets [`Request::owner`](crate::Request::owner).
    #[inline(always)]
    pub fn set_owner(&mut self, id: RequestId, owner: usize) {
        self.requests[id].owner = owner;
    }

    /// Makes a request for work of a layer above.
    pub fn open_request(&mut self) -> RequestId {
        let (id, request) = self.requests.insert(RequestKind::Other);
        request.capacity = 0;
        request.report.describe(Envelope::default(), 0, Path::small(Route::Ring));
        id
    }

    /// Ends a request that [`Self::open_request`] made.
    pub fn complete(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        assert!(request.kind == Some(RequestKind::Other), "only the engine ends its messages");
        (request.holds, self.endings) = (0, self.endings.wrapping_add(1));
        self.tell_listener(id);
    }

    /// Gives a request that has ended another failure.
    pub fn replace_failure(&mut self, id: RequestId, failure: Failure) {
        self.requests[id].report.failure = Some(Box::new(failure));
        self.endings = self.endings.wrapping_add(1);
    }

    /// Has a request that failed as it was posted count as a success.
    pub fn clear_failure(&mut self, id: RequestId) {
        self.requests[id].report.failure = None;
    }

    /// Counts the requests that have ended. It wraps.
    #[inline(always)]
    pub fn endings(&self) -> u32 {
        self.endings
    }

    /// Frees a request that has ended. Its name may then pass to another.
    #[inline(always)]
    pub fn free(&mut self, id: RequestId) {
        self.requests.remove(id);
    }

    /// Frees a request if it has ended, and gives its report.
    #[inline]
    pub fn take_report(&mut self, id: RequestId) -> Option<Report> {
        let request = &mut self.requests[id];
        let report = request
            .has_ended()
            .then(|| Report { failure: request.report.failure.take(), ..request.report })?;
        self.free(id);
        Some(report)
    }

    /// Asks for a request that has not ended to be listed by [`Self::next_watched`] when it does.
    pub fn watch(&mut self, id: RequestId) {
        self.requests[id].listener = Listener::Watcher;
    }

    /// A watched request that has ended. Each is listed once, unless it is freed first.
    #[inline]
    pub fn next_watched(&mut self) -> Option<RequestId> {
        while let Some(id) = self.watched.pop() {
            // It may have been freed, and its name given to another.
            let request = &mut self.requests[id];
            if request.kind.is_some() && request.holds == 0 && request.listener == Listener::Watcher
            {
                request.listener = Listener::Holder;
                return Some(id);
            }
        }
        None
    }

    /// Asks for `parent` to be listed by [`Self::next_resumed`] when a request ends.
    pub fn resume_at_end(&mut self, id: RequestId, parent: RequestId) {
        self.requests[id].listener = Listener::Parent(parent);
    }

    /// Lists a request for [`Self::next_resumed`].
    pub fn resume(&mut self, id: RequestId) {
        self.resumed.push(id);
    }

    /// A request that has news. It may be listed more than once, and may have been freed since.
    #[inline]
    pub fn next_resumed(&mut self) -> Option<RequestId> {
        self.resumed.pop()
    }

    /// Drops one hold on a send or a receive, which ends with the last.
    #[inline]
    pub(super) fn let_go(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        if request.holds > 1 {
            request.holds -= 1;
            return;
        }
        if std::mem::take(&mut request.is_registered)
            && let Some(registration) = request.transfer_mut().registration.take()
        {
            self.backlog.add_release(self.endpoints.link(request.peer()), registration);
        }
        self.end(id);
    }

    /// Ends a send or a receive that holds nothing.
    #[inline(always)]
    pub(super) fn end(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        (request.holds, self.endings) = (0, self.endings.wrapping_add(1));
        self.unfinished -= 1;
        if request.listener != Listener::Nobody {
            let is_send = request.kind == Some(RequestKind::Send);
            let tally = if is_send { &mut self.stats.sent } else { &mut self.stats.received };
            tally.count(&request.report);
        }
        if request.listener != Listener::Holder || self.observer.is_some() {
            self.tell_listener(id);
        }
    }

    #[inline(never)]
    fn tell_listener(&mut self, id: RequestId) {
        let request = &self.requests[id];
        if let Some(observer) = &mut self.observer {
            observer.ended(id, request.kind(), &request.report);
        }
        match request.listener {
            Listener::Holder => {}
            Listener::Watcher => self.watched.push(id),
            Listener::Parent(parent) => self.resumed.push(parent),
            Listener::Nobody => self.free(id),
        }
    }
}
