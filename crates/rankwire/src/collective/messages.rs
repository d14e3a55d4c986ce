//! Posts the messages of one collective, and checks how each ends.

use gpu_attr::Attributes;
use rankwire_core::collective::{Sequence, Tag};
use rankwire_core::{Envelope, Failure, Operation, Pattern, Report, Started};

use crate::buffer::Span;
use crate::communicator::Context;
use crate::p2p::{BLOCKING, Call};
use crate::progress::Engine;
use crate::{Error, ErrorKind, Result};

/// What a message must be.
#[derive(Clone, Copy)]
struct Due {
    peer: usize,
    len: usize,
    is_send: bool,
}

/// The messages of a collective that are under way. Their memory must stay until none is.
#[derive(Default)]
pub(super) struct Messages(Vec<(Operation, Due)>);

impl Messages {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn send(
        &mut self,
        context: &Context,
        engine: &mut Engine,
        peer: usize,
        tag: Tag,
        from: Span,
    ) -> Result<()> {
        let in_job = context.members.in_job(peer)?;
        let envelope = Envelope { communicator: context.id + 1, peer: in_job, tag: tag.0 };
        let due = Due { peer, len: from.len(), is_send: true };
        self.track(context, engine.send(envelope, from, BLOCKING), due)
    }

    #[inline]
    pub fn receive(
        &mut self,
        context: &Context,
        engine: &mut Engine,
        peer: usize,
        tag: Tag,
        to: Span,
    ) -> Result<()> {
        let source = Some(context.members.in_job(peer)?);
        let pattern = Pattern { communicator: context.id + 1, source, tag: Some(tag.0) };
        let due = Due { peer, len: to.len(), is_send: false };
        self.track(context, engine.receive(pattern, to, false), due)
    }

    /// Forgets the messages that have ended. Fails if any of them did.
    #[inline]
    pub fn collect(&mut self, context: &Context, engine: &mut Engine) -> Result<()> {
        let mut outcome = Ok(());
        self.0.retain(|&(operation, due)| {
            let Some(report) = engine.take_report(operation) else { return true };
            if outcome.is_ok() {
                outcome = due.check(context, report);
            }
            false
        });
        outcome
    }

    /// Cancels what can be, and tells the peers unless another rank has told everyone.
    pub fn give_up(&mut self, context: &Context, engine: &mut Engine, call: Sequence) {
        for &(operation, _) in &self.0 {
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

    #[inline]
    fn track(&mut self, context: &Context, started: Started, due: Due) -> Result<()> {
        match started {
            Started::Ended(report) => return due.check(context, report),
            Started::Pending(operation) => self.0.push((operation, due)),
        }
        Ok(())
    }
}

impl Due {
    #[inline]
    fn check(self, context: &Context, report: Report) -> Result<()> {
        if report.failure.is_none() && report.len == self.len {
            return Ok(());
        }
        Err(self.error(context, report))
    }

    #[cold]
    fn error(self, context: &Context, report: Report) -> Error {
        let Self { peer, len, is_send } = self;
        match report.failure.map(|failure| *failure) {
            None | Some(Failure::Truncated) => {
                mismatch(format!("rank {peer} sent {} bytes where {len} were due", report.len))
            }
            Some(failure) if is_send => Call::send(peer, 0).failed(context, failure, None),
            Some(failure) => Call::receive(peer.into(), 0.into()).failed(context, failure, None),
        }
    }
}

/// A peer's word that it has given a call up.
#[inline]
pub(super) fn find_notice(
    context: &Context,
    engine: &mut Engine,
    call: Sequence,
) -> Option<Envelope> {
    let tag = Some(Tag::giving_up(call).0);
    Some(engine.probe(Pattern { communicator: context.id + 1, source: None, tag }).ok()??.0)
}

#[cold]
pub(super) fn mismatch(cause: String) -> Error {
    let cure = "all ranks must make the same calls in the same order, and agree on sizes, root, \
                element type and operation";
    Error::new(ErrorKind::Mismatch, format!("{cause}; {cure}"))
}
