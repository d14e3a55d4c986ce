//! Posts the sends and receives of every form of call, and waits for those of the blocking forms.
//!
//! The buffer of a loan must stay, untouched, until its request has ended.

use rankwire_core::{Envelope, Pattern, RequestId, SendMode, Started};

use super::Call;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::Entered;
use crate::request::RequestState;
use crate::{Error, Result, Source, Status, Tag};

pub(crate) const BLOCKING: SendMode =
    SendMode { synchronous: false, gated: false, batchable: false };
pub(crate) const NONBLOCKING: SendMode = SendMode { batchable: true, ..BLOCKING };

pub(crate) const fn synchronous(mode: SendMode) -> SendMode {
    SendMode { synchronous: true, ..mode }
}

impl Context {
    /// Checks a send, and gives its envelope and its loan.
    #[inline(always)]
    pub(crate) fn outbound<'a>(
        &self,
        loan: &'a mut Result<Loan>,
        to: usize,
        tag: u32,
    ) -> Result<(Envelope, &'a mut Loan)> {
        match (self.members.find(to), loan) {
            (Some(peer), Ok(loan)) => Ok((Envelope { communicator: self.id, peer, tag }, loan)),
            (_, loan) => Err(self.refuse(Call::send(to, tag), loan)),
        }
    }

    /// Checks a receive, and gives its pattern and its loan.
    #[inline(always)]
    pub(crate) fn inbound<'a>(
        &self,
        loan: &'a mut Result<Loan>,
        from: Source,
        tag: Tag,
    ) -> Result<(Pattern, &'a mut Loan)> {
        let source = match from {
            Source::Any => Some(None),
            Source::Rank(rank) => self.members.find(rank).map(Some),
        };
        match (source, loan) {
            (Some(source), Ok(loan)) => {
                Ok((Pattern { communicator: self.id, source, tag: tag.exact() }, loan))
            }
            (_, loan) => Err(self.refuse(Call::receive(from, tag), loan)),
        }
    }

    #[cold]
    fn refuse(&self, mut call: Call, loan: &Result<Loan>) -> Error {
        let checked = call.explain(self, loan.as_ref().map_err(Error::clone)).and_then(|loan| {
            call.len = loan.len();
            call.pattern(self)
        });
        checked.expect_err("either the buffer or the rank is bad")
    }

    /// Sends, and blocks until the send has ended.
    #[inline(always)]
    pub(crate) fn send(
        &self,
        loan: &mut Result<Loan>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Result<Status> {
        let (envelope, loan) = self.outbound(loan, to, tag)?;
        let mut entered = self.progress.enter();
        match entered.worker.send(envelope, loan, mode) {
            Started::Sent(route) => Ok(Status::small(to as u32, tag, loan.len(), route)),
            Started::Request(id) => self.finish(&mut entered, id),
        }
    }

    /// Receives, and blocks until the receive has ended.
    #[inline(always)]
    pub(crate) fn receive(
        &self,
        loan: &mut Result<Loan>,
        from: Source,
        tag: Tag,
    ) -> Result<Status> {
        let (pattern, loan) = self.inbound(loan, from, tag)?;
        let mut entered = self.progress.enter();
        let id = entered.worker.receive(pattern, loan);
        entered.wait_until_over(id);
        entered.take_outcome(self, id)
    }

    /// Sends and receives at once, and gives the status of the receive.
    #[inline(always)]
    pub(crate) fn exchange(
        &self,
        (envelope, outgoing): (Envelope, &mut Loan),
        (pattern, incoming): (Pattern, &mut Loan),
    ) -> Result<Status> {
        let mut entered = self.progress.enter();
        // The peer waits for the send, and no message is taken in before the receive is posted.
        let sent = entered.worker.send(envelope, outgoing, BLOCKING);
        let receive = entered.worker.receive(pattern, incoming);
        if let Started::Request(send) = sent
            && let Err(error) = self.finish(&mut entered, send)
        {
            entered.cancel(receive);
            // The error of the send is the one to report.
            let _ = self.finish(&mut entered, receive);
            return Err(error);
        }
        entered.wait_until_over(receive);
        entered.take_outcome(self, receive)
    }

    /// Blocks until a request has ended, and frees it.
    #[inline(never)]
    pub(crate) fn finish(&self, entered: &mut Entered<'_>, id: RequestId) -> Result<Status> {
        entered.wait_until_over(id);
        entered.take_outcome(self, id)
    }

    /// Starts a send. Also says whether it needs a later call to make progress or to flush.
    pub(crate) fn start_send(
        &self,
        loan: &mut Result<Loan>,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> (RequestState, bool) {
        let (envelope, loan) = match self.outbound(loan, to, tag) {
            Ok(checked) => checked,
            Err(error) => return (RequestState::Ended(Err(error)), false),
        };
        let mut entered = self.progress.enter();
        match entered.worker.send(envelope, loan, mode) {
            Started::Sent(route) => {
                let status = Status::small(to as u32, tag, loan.len(), route);
                (RequestState::Ended(Ok(status)), entered.worker.engine.has_unflushed())
            }
            Started::Request(id) => (RequestState::Posted(id), true),
        }
    }

    /// Starts a receive.
    pub(crate) fn start_receive(
        &self,
        loan: &mut Result<Loan>,
        from: Source,
        tag: Tag,
    ) -> RequestState {
        match self.inbound(loan, from, tag) {
            Ok((pattern, loan)) => {
                RequestState::Posted(self.progress.enter().worker.receive(pattern, loan))
            }
            Err(error) => RequestState::Ended(Err(error)),
        }
    }
}
