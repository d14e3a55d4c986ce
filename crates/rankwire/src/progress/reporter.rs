//! The rank's line to `rankwire run`, for hang reports and the trace.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use rankwire_core::{Observer, Report, RequestId, RequestKind};
use rankwire_pmi::{Event, Inquiries, Snapshot, Stage};
use rustc_hash::FxHashMap;

/// The most events that a rank keeps before it hands them over.
const BATCH: usize = 1024;
/// How long an answer waits for workers that have not told their part. Busy ones never do.
const GATHERING: Duration = Duration::from_millis(350);

/// The launcher's inquiry, while the rank's workers answer it.
#[derive(Default)]
struct Inquiry {
    /// A bit for each worker that is open, and for each that has answered.
    open: u64,
    answered: u64,
    asked: Option<(Instant, Snapshot)>,
}

/// It has a lock of its own, so that a rank can abort while another thread has the engine's.
pub(crate) struct Reporter {
    inquiries: Inquiries,
    events: Mutex<Vec<Event>>,
    inquiry: Mutex<Inquiry>,
}

impl Reporter {
    pub fn new(inquiries: Inquiries) -> Arc<Self> {
        Arc::new(Self { inquiries, events: Mutex::default(), inquiry: Mutex::default() })
    }

    /// An observer whose events go to the launcher.
    pub fn tracer(self: &Arc<Self>) -> Box<dyn Observer> {
        Box::new(Tracer { reporter: Arc::clone(self), pending: FxHashMap::default() })
    }

    /// Hands over the events so far.
    pub fn flush(&self) {
        let mut events = self.events();
        self.inquiries.trace(&events);
        events.clear();
    }

    pub(super) fn expect_worker(&self, worker: usize) {
        self.inquiry.lock().unwrap_or_else(PoisonError::into_inner).open |= 1 << worker;
    }

    /// Gives a worker's part of the answer, if the launcher has asked.
    pub(super) fn answer(&self, worker: usize, snapshot: impl FnOnce() -> Snapshot) {
        let inquiry = &mut *self.inquiry.lock().unwrap_or_else(PoisonError::into_inner);
        if inquiry.asked.is_none() && self.inquiries.is_asked().unwrap_or(false) {
            (inquiry.asked, inquiry.answered) = (Some((Instant::now(), Snapshot::default())), 0);
        }
        let Some((since, all)) = &mut inquiry.asked else { return };
        if inquiry.answered & 1 << worker == 0 {
            let Snapshot { waits, unmatched } = snapshot();
            all.waits.extend(waits);
            all.unmatched.extend(unmatched);
            inquiry.answered |= 1 << worker;
        }
        if inquiry.answered == inquiry.open || since.elapsed() > GATHERING {
            self.inquiries.answer(all);
            inquiry.asked = None;
        }
    }

    fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Tracer {
    reporter: Arc<Reporter>,
    /// When each request was posted, and when it matched.
    pending: FxHashMap<RequestId, (u64, Option<u64>)>,
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl Observer for Tracer {
    fn posted(&mut self, id: RequestId) {
        self.pending.insert(id, (now(), None));
    }

    fn matched(&mut self, id: RequestId) {
        if let Some((_, matched)) = self.pending.get_mut(&id) {
            matched.get_or_insert_with(now);
        }
    }

    fn ended(&mut self, id: RequestId, kind: RequestKind, report: &Report) {
        let Some((posted, matched)) = self.pending.remove(&id) else { return };
        let (ended, is_send) = (now(), kind == RequestKind::Send);
        let is_users = report.envelope.communicator.is_multiple_of(2);
        let name = match (is_users, is_send) {
            (true, true) => "send",
            (true, false) => "receive",
            (false, true) => "collective send",
            (false, false) => "collective receive",
        };
        let stage = |name: &'static str, start, end| Stage { name: name.into(), start, end };
        let mut event = Event { whole: stage(name, posted, ended), ..Event::default() };
        // A receive that never matched has no message to tell of.
        if is_send || matched.is_some() {
            event.peer = Some(report.envelope.peer);
            event.tag = is_users.then_some(report.envelope.tag);
            event.bytes = report.len as u64;
            event.route = report.path.route.to_string().into();
            event.reason = report.path.reason.0.into();
        }
        if let Some(failure) = &report.failure {
            event.reason = format!("failed: {failure:?}").into();
        }
        if let Some(matched) = matched {
            event.stages = vec![stage("posted", posted, matched), stage("matched", matched, ended)];
        }
        let mut events = self.reporter.events();
        events.push(event);
        if events.len() >= BATCH {
            drop(events);
            self.reporter.flush();
        }
    }
}
