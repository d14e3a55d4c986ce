//! Carries out the plan of a neighbour collective, step by step and without blocking.

use std::sync::Arc;

use rankwire_core::{Envelope, Failure, Pattern, Report, RequestId, Started};
use spin::mutex::SpinMutex;

use super::plan::{Plan, Transfer};
use crate::buffer::Loan;
use crate::collective::dissent::wrong_length;
use crate::collective::workshop::{Batch, Workshop};
use crate::communicator::Context;
use crate::p2p::{NONBLOCKING, error_of, park_until};
use crate::progress::{Activity, Gate, Purpose, Step, Worker};
use crate::{Communicator, Error, Result, Status};

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    Packing,
    Moving,
    Unpacking,
}

/// What a message that is under way must be.
#[derive(Clone, Copy)]
struct Due {
    id: RequestId,
    rank: usize,
    len: usize,
}

/// Running it again allocates nothing.
pub(super) struct Exchange {
    pub name: &'static str,
    pub context: Arc<Context>,
    pub workshop: Arc<SpinMutex<Workshop>>,
    pub plan: Plan,
    /// GPU work that must end before any block is touched.
    pub gate: Option<Box<dyn Gate>>,
    pub may_receive_less: bool,
    /// The first error of this run.
    pub error: Option<Error>,
    phase: Phase,
    posted: Vec<Due>,
    batch: Option<Batch>,
}

impl Exchange {
    pub fn new(ranks: &Communicator, name: &'static str, plan: Plan) -> Self {
        Self {
            name,
            context: Arc::clone(&ranks.context),
            workshop: Arc::clone(ranks.workshop()),
            posted: Vec::with_capacity(plan.outward.transfers.len() + plan.inward.transfers.len()),
            plan,
            gate: None,
            may_receive_less: false,
            error: None,
            phase: Phase::Idle,
            batch: None,
        }
    }

    /// Gives back the working memory of its plan. It is not running.
    pub fn forget_plan(&mut self) {
        if let Some(scratch) = std::mem::take(&mut self.plan).scratch {
            self.workshop.lock().store.give_back(scratch);
        }
    }

    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.error.get_or_insert(error);
        }
    }

    /// Gives up if the communicator is revoked or has lost a rank, since a neighbour may then have
    /// turned to recovery. Says whether it has.
    #[inline]
    pub fn gives_up(&mut self, worker: &mut Worker) -> bool {
        let engine = &mut worker.engine;
        let trouble = engine.has_trouble().then(|| engine.trouble_in(self.context.id)).flatten();
        let Some(failure) = trouble else { return false };
        self.note(Err(error_of(failure)));
        self.posted.iter().for_each(|due| engine.cancel_any(due.id));
        true
    }

    fn have_copies_ended(&mut self) -> bool {
        self.batch.is_none() || {
            let verdict = self.workshop.lock().settle(&mut self.batch);
            verdict.map(|verdict| self.note(verdict)).is_some()
        }
    }

    /// After an error the messages are empty, so that the neighbours fail too.
    fn send(&mut self, worker: &mut Worker) {
        let outward = &mut self.plan.outward;
        outward.on_cpu.iter().for_each(|(block, place)| block.pack_into(*place));
        for Transfer { rank, envelope, loan } in &mut outward.transfers {
            let loan = if self.error.is_some() { &mut Loan::nothing() } else { loan };
            if let Started::Request(id) = worker.send(*envelope, loan, NONBLOCKING) {
                self.posted.push(Due { id, rank: *rank, len: loan.len() });
            }
        }
    }

    fn receive(&mut self, worker: &mut Worker) {
        for Transfer { rank, envelope, loan } in &mut self.plan.inward.transfers {
            let Envelope { communicator, peer, tag } = *envelope;
            let id =
                worker.receive(Pattern { communicator, source: Some(peer), tag: Some(tag) }, loan);
            self.posted.push(Due { id, rank: *rank, len: loan.len() });
        }
    }

    /// Starts the messages, and copies this rank's own blocks while they travel.
    fn follow_posts(&mut self, worker: &mut Worker) -> Phase {
        if worker.engine.has_unflushed() {
            worker.engine.flush();
        }
        for (to, from) in &self.plan.loops {
            match to.contiguous() {
                Some(to) => from.pack_into(to),
                None => to.unpack(0, from.span().bytes()),
            }
        }
        Phase::Moving
    }

    fn check(&self, Due { rank, len, .. }: Due, report: Report) -> Result<()> {
        match report.failure.map(|failure| *failure) {
            None if report.len == len || self.may_receive_less => Ok(()),
            None | Some(Failure::Truncated) => Err(wrong_length(rank, report.len, len)),
            Some(failure) => Err(error_of(failure).during(format_args!("with rank {rank}"))),
        }
    }

    fn begin(&mut self, worker: &mut Worker) -> Phase {
        if self.plan.outward.on_gpu.is_empty() {
            // The peers wait for the sends, and their messages are not taken in before a poll.
            self.send(worker);
            self.receive(worker);
            return self.follow_posts(worker);
        }
        let mut workshop = self.workshop.lock();
        for (block, copy) in &self.plan.outward.on_gpu {
            workshop.pack(&mut self.batch, block, *copy);
        }
        drop(workshop);
        self.receive(worker);
        Phase::Packing
    }

    fn unpack(&mut self) {
        let inward = &self.plan.inward;
        inward.on_cpu.iter().for_each(|(block, place)| block.unpack(0, place.bytes()));
        if !inward.on_gpu.is_empty() {
            let mut workshop = self.workshop.lock();
            for (block, copy) in &inward.on_gpu {
                workshop.unpack(&mut self.batch, block, *copy);
            }
        }
    }
}

impl Activity for Exchange {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        loop {
            self.phase = match self.phase {
                Phase::Idle => {
                    match self.gate.as_mut().map(|gate| gate.is_open()) {
                        Some(Ok(false)) => return Step::Polling,
                        Some(Err(fault)) => self.note(Err(Error::of_fault(fault))),
                        _ => {}
                    }
                    self.gate = None;
                    if self.gives_up(worker) {
                        break;
                    }
                    self.begin(worker)
                }
                Phase::Packing => {
                    if !self.have_copies_ended() {
                        return Step::Polling;
                    }
                    self.send(worker);
                    self.follow_posts(worker)
                }
                Phase::Moving => {
                    self.gives_up(worker);
                    while let Some(&due) = self.posted.last() {
                        let Some(report) = worker.engine.take_report(due.id) else {
                            return park_until(worker, due.id);
                        };
                        self.posted.pop();
                        self.note(self.check(due, report));
                    }
                    if self.error.is_none() {
                        self.unpack();
                    }
                    Phase::Unpacking
                }
                Phase::Unpacking => match self.have_copies_ended() {
                    true => break,
                    false => return Step::Polling,
                },
            };
        }
        self.phase = Phase::Idle;
        let (rank, name) = (self.context.rank, self.name);
        Step::Done(match self.error.take() {
            None => Ok(Status::blank(rank)),
            Some(error) => Err(error.during(format_args!("rank {rank}: {name}"))),
        })
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Collective(self.name, self.context.id))
    }
}

/// Blocks until an activity of this communicator has ended, with no request for it.
pub(super) fn complete(context: &Context, activity: &mut impl Activity) -> Result<()> {
    let purpose = activity.purpose();
    let mut entered = context.progress.enter();
    entered.wait_for(|| purpose, |state| activity.advance(&mut state.worker)).map(drop)
}
