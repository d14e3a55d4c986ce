//! The messages by which persistent operations find each other once. Nobody blocks on them.

use std::sync::{Arc, OnceLock};

use rankwire_core::{Envelope, Failure, Pattern, RequestId};

use super::{NONBLOCKING, error_of};
use crate::buffer::{Lend, LendMut};
use crate::communicator::Context;
use crate::progress::{Activity, Purpose, Step, Worker};
use crate::{Result, Status};

/// What one end tells the other.
pub(crate) type Terms = [u64; 4];

type Answers = Arc<OnceLock<Result<Vec<Terms>>>>;

/// Dropping it cancels nothing, so that later handshakes still match in the order of their making.
pub(crate) struct Handshake(Answers);

impl Handshake {
    /// Posts the messages. `name` is the call's.
    pub fn start(
        context: &Arc<Context>,
        name: &'static str,
        sent: Vec<(Envelope, Terms)>,
        awaited: Vec<Pattern>,
    ) -> Self {
        let (answers, heard) = (Answers::default(), vec![Terms::default(); awaited.len()]);
        let messages = Messages {
            purpose: Purpose::Collective(name, context.id),
            communicator: context.id,
            sent,
            awaited,
            heard,
            posted: None,
            outcome: Ok(()),
            answers: Arc::clone(&answers),
        };
        let mut entered = context.progress.enter();
        let id = entered.start(Box::new(messages));
        entered.adopt(id, Box::new(()));
        Self(answers)
    }

    /// The terms that each pattern has received, once all have.
    pub fn answers(&self) -> Option<&Result<Vec<Terms>>> {
        self.0.get()
    }
}

struct Messages {
    purpose: Purpose,
    communicator: u32,
    /// Lent to the sends, as `heard` is to the receives.
    sent: Vec<(Envelope, Terms)>,
    awaited: Vec<Pattern>,
    heard: Vec<Terms>,
    posted: Option<Vec<RequestId>>,
    outcome: Result<()>,
    answers: Answers,
}

impl Messages {
    fn post(&mut self, worker: &mut Worker, posted: &mut Vec<RequestId>) -> Result<()> {
        for (&pattern, terms) in self.awaited.iter().zip(&mut self.heard) {
            posted.push(worker.receive(pattern, &mut terms.lend_mut()?));
        }
        for (envelope, terms) in &self.sent {
            posted.push(worker.start_send(*envelope, &mut terms.lend()?, NONBLOCKING));
        }
        Ok(())
    }
}

/// Has the activity that is being advanced, if any, resumed when a pending request ends.
#[inline]
pub(crate) fn park_until<T>(worker: &mut Worker, awaited: RequestId) -> Step<T> {
    if let Some(parent) = worker.advancing {
        worker.engine.resume_at_end(awaited, parent);
    }
    Step::Parked
}

impl Activity for Messages {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let mut posted = self.posted.take().unwrap_or_else(|| {
            let mut posted = Vec::new();
            self.outcome = self.post(worker, &mut posted);
            worker.engine.flush();
            posted
        });
        // Its messages travel under a reserved id, which revoking does not reach.
        if worker.engine.is_revoked(self.communicator) {
            self.outcome = Err(error_of(Failure::Revoked));
            posted.iter().for_each(|&id| worker.engine.cancel_any(id));
        }
        while let Some(report) = posted.last().and_then(|&id| worker.engine.take_report(id)) {
            posted.pop();
            let outcome = report.failure.map_or(Ok(()), |it| Err(error_of(*it)));
            self.outcome = self.outcome.clone().and(outcome);
        }
        let Some(&awaited) = self.posted.insert(posted).last() else {
            let heard = std::mem::take(&mut self.heard);
            self.answers.get_or_init(|| self.outcome.clone().map(|()| heard));
            return Step::Done(Ok(Status::blank(0)));
        };
        park_until(worker, awaited)
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        self.posted.iter().flatten().for_each(|&id| _ = worker.engine.cancel(id));
        false
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(self.purpose)
    }
}
