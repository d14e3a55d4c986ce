//! Posts the messages of one collective, and checks how each ends.

use gpu_attr::Attributes;
use rankwire_core::collective::{Sequence, Tag};
use rankwire_core::{Envelope, Failure, Operation, Pattern, Report, Started};

use super::combine::Absorption;
use super::reducer::Combiner;
use crate::buffer::Span;
use crate::communicator::Context;
use crate::p2p::{BLOCKING, Call};
use crate::progress::{Engine, Entered};
use crate::{Error, ErrorKind, Result};

/// What a message must be.
#[derive(Clone, Copy)]
struct Due {
    peer: usize,
    len: usize,
    is_send: bool,
    may_be_short: bool,
}

/// The messages of a collective that are under way. Their memory must stay until none is.
#[derive(Default)]
pub(super) struct Messages {
    plain: Vec<(Operation, Due)>,
    operands: Vec<Operand>,
    /// Whether receives have room to spare.
    pub may_be_short: bool,
}

/// A receive whose bytes are combined as soon as they are there.
struct Operand {
    operation: Operation,
    due: Due,
    absorption: Absorption,
    combiner: Combiner,
    is_diverted: bool,
}

impl Messages {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.plain.is_empty() && self.operands.is_empty()
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        context: &Context,
        engine: &mut Engine,
        peer: usize,
        tag: Tag,
        from: Span,
    ) -> Result<()> {
        let in_job = context.members.in_job(peer)?;
        let envelope = Envelope { communicator: context.collective_id(), peer: in_job, tag: tag.0 };
        if !from.is_device() && engine.send_at_once(envelope, from.bytes(), false).is_some() {
            return Ok(());
        }
        let due = Due { peer, len: from.len(), is_send: true, may_be_short: false };
        self.track(context, due, move || engine.send(envelope, from, BLOCKING))
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        context: &Context,
        engine: &mut Engine,
        peer: usize,
        tag: Tag,
        to: Span,
    ) -> Result<()> {
        let due = Due { peer, len: to.len(), is_send: false, may_be_short: self.may_be_short };
        let pattern = pattern(context, peer, tag)?;
        let Some(operation) = engine.receive_briefly(pattern, to) else {
            return self.track(context, due, move || engine.receive(pattern, to, false));
        };
        self.plain.push((operation, due));
        Ok(())
    }

    /// Receives an operand into host memory and combines it.
    pub fn absorb(
        &mut self,
        context: &Context,
        engine: &mut Engine,
        peer: usize,
        tag: Tag,
        absorption: Absorption,
        combiner: &Combiner,
    ) -> Result<()> {
        let due = Due { peer, len: absorption.via.len(), is_send: false, may_be_short: false };
        match engine.receive(pattern(context, peer, tag)?, absorption.via, false) {
            Started::Ended(report) => {
                due.check(context, report).and_then(|()| absorption.finish(combiner))
            }
            Started::Pending(operation) => {
                let is_diverted = absorption
                    .on_arrival(combiner)
                    .map(|it| engine.divert(operation, it))
                    .is_some();
                let combiner = combiner.clone();
                self.operands.push(Operand { operation, due, absorption, combiner, is_diverted });
                Ok(())
            }
        }
    }

    /// Waits for a moment if only one small receive is under way, and forgets it if it ends.
    #[inline(always)]
    pub fn await_briefly(&mut self, entered: &mut Entered<'_>) -> Result<()> {
        let &[(operation, due)] = &self.plain[..] else { return Ok(()) };
        let Some(landed) = entered.await_landing(operation) else { return Ok(()) };
        self.plain.clear();
        if due.fits(landed.len) { Ok(()) } else { Err(due.wrong_length(landed.len)) }
    }

    /// Forgets the messages that have ended. Fails if any of them did.
    #[inline(always)]
    pub fn collect(&mut self, context: &Context, engine: &mut Engine) -> Result<()> {
        let (&[(operation, due)], []) = (&self.plain[..], &self.operands[..]) else {
            return self.collect_all(context, engine);
        };
        match engine.take_landed(operation) {
            Some(landed) => {
                self.plain.clear();
                if due.fits(landed.len) { Ok(()) } else { Err(due.wrong_length(landed.len)) }
            }
            None if engine.has_ended(operation) => self.collect_all(context, engine),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn collect_all(&mut self, context: &Context, engine: &mut Engine) -> Result<()> {
        let mut outcome = Ok(());
        if !self.operands.is_empty() {
            outcome = self.collect_operands(context, engine);
        }
        self.plain.retain(|&(operation, due)| {
            if !engine.has_ended(operation) {
                return true;
            }
            let Some(report) = engine.take_report(operation) else { return true };
            if outcome.is_ok() {
                outcome = due.check(context, report);
            }
            false
        });
        outcome
    }

    fn collect_operands(&mut self, context: &Context, engine: &mut Engine) -> Result<()> {
        let mut outcome = Ok(());
        self.operands.retain(|operand| {
            let Some(report) = engine.take_report(operand.operation) else { return true };
            let is_combined = operand.is_diverted && engine.end_diversion(operand.operation);
            if outcome.is_ok() {
                outcome = operand.due.check(context, report);
            }
            if outcome.is_ok() && !is_combined {
                outcome = operand.absorption.finish(&operand.combiner);
            }
            false
        });
        outcome
    }

    /// Cancels what can be, and tells the peers unless another rank has told everyone.
    pub fn give_up(&mut self, context: &Context, engine: &mut Engine, call: Sequence) {
        let operands = self.operands.iter().map(|operand| operand.operation);
        for operation in self.plain.iter().map(|&(operation, _)| operation).chain(operands) {
            engine.cancel(operation);
        }
        if find_notice(context, engine, call).is_none() {
            let (tag, nothing) = (Tag::giving_up(call), Span::empty(Attributes::HOST));
            for peer in (0..context.members.len()).filter(|&peer| peer != context.rank) {
                // A peer that cannot be told is not waiting either.
                let _ = self.send(context, engine, peer, tag, nothing);
            }
        }
    }

    /// Posts a message that cannot take the engine's short way.
    #[inline(never)]
    fn track(&mut self, context: &Context, due: Due, post: impl FnOnce() -> Started) -> Result<()> {
        match post() {
            Started::Ended(report) => return due.check(context, report),
            Started::Pending(operation) => self.plain.push((operation, due)),
        }
        Ok(())
    }
}

impl Due {
    #[inline]
    fn fits(self, len: usize) -> bool {
        len == self.len || self.may_be_short && len < self.len
    }

    #[inline]
    fn check(self, context: &Context, report: Report) -> Result<()> {
        if report.failure.is_none() && self.fits(report.len) {
            return Ok(());
        }
        Err(self.error(context, report))
    }

    #[cold]
    fn wrong_length(self, sent: usize) -> Error {
        mismatch(format!("rank {} sent {sent} bytes where {} were due", self.peer, self.len))
    }

    #[cold]
    fn error(self, context: &Context, report: Report) -> Error {
        let Self { peer, is_send, .. } = self;
        match report.failure.map(|failure| *failure) {
            None | Some(Failure::Truncated) => self.wrong_length(report.len),
            Some(failure) if is_send => Call::send(peer, 0).failed(context, failure, None),
            Some(failure) => Call::receive(peer.into(), 0.into()).failed(context, failure, None),
        }
    }
}

#[inline]
fn pattern(context: &Context, peer: usize, tag: Tag) -> Result<Pattern> {
    let source = Some(context.members.in_job(peer)?);
    Ok(Pattern { communicator: context.collective_id(), source, tag: Some(tag.0) })
}

/// A peer's word that it has given a call up.
#[inline]
pub(super) fn find_notice(
    context: &Context,
    engine: &mut Engine,
    call: Sequence,
) -> Option<Envelope> {
    let tag = Some(Tag::giving_up(call).0);
    Some(
        engine.probe(Pattern { communicator: context.collective_id(), source: None, tag }).ok()??.0,
    )
}

#[cold]
pub(super) fn mismatch(cause: String) -> Error {
    let cure = "all ranks must make the same calls in the same order, and agree on sizes, root, \
                element type and operation";
    Error::new(ErrorKind::Mismatch, format!("{cause}; {cure}"))
}
