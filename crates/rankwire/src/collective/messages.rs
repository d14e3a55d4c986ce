//! Posts the messages of one collective, and checks how each ends.

use gpu_attr::Attributes;
use rankwire_core::collective::{Sequence, Tag};
use rankwire_core::{Envelope, Failure, Pattern, Report, RequestId, Started};

use super::run::Site;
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
    may_be_short: bool,
}

/// The messages of a collective that are under way. Their memory must stay until none is.
#[derive(Default)]
pub(super) struct Messages(Vec<(RequestId, Due)>);

impl Messages {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn send(&mut self, site: &mut Site<'_>, peer: usize, tag: Tag, from: Span) -> Result<()> {
        let (communicator, in_job) =
            (site.context.collective_id(), site.context.members.in_job(peer)?);
        let envelope = Envelope { communicator, peer: in_job, tag: tag.0 };
        if let Started::Request(id) = site.engine.send(envelope, &from.into(), BLOCKING) {
            self.track(site, id, Due { peer, len: from.len(), is_send: true, may_be_short: false });
        }
        Ok(())
    }

    pub fn receive(
        &mut self,
        site: &mut Site<'_>,
        peer: usize,
        tag: Tag,
        to: Span,
        may_be_short: bool,
    ) -> Result<()> {
        let (communicator, in_job) =
            (site.context.collective_id(), site.context.members.in_job(peer)?);
        let pattern = Pattern { communicator, source: Some(in_job), tag: Some(tag.0) };
        let id = site.engine.receive(pattern, &to.into(), false);
        self.track(site, id, Due { peer, len: to.len(), is_send: false, may_be_short });
        Ok(())
    }

    /// Starts a copy within a GPU as a message to this rank, if that spares it a turn at the GPU.
    pub fn copy_by_staging(&mut self, site: &mut Site<'_>, to: Span, from: Span) -> bool {
        // The receive is matched at once, so any tag will do.
        let (own, tag) = (site.context.rank, Tag(0));
        let transport = site.context.members.find(own).and_then(|it| site.engine.transport(it));
        to.is_device()
            && from.is_device()
            && transport.is_some_and(|it| it.avoids_gpu(to.len()))
            && self.receive(site, own, tag, to, false).and(self.send(site, own, tag, from)).is_ok()
    }

    #[inline]
    fn track(&mut self, site: &mut Site<'_>, id: RequestId, due: Due) {
        if let Some(parent) = site.request {
            site.engine.resume_at_end(id, parent);
        }
        self.0.push((id, due));
    }

    /// Forgets the messages that have ended. Fails if any of them did.
    #[inline]
    pub fn collect(&mut self, site: &mut Site<'_>) -> Result<()> {
        let mut outcome = Ok(());
        self.0.retain(|&(id, due)| {
            let Some(report) = site.engine.take_report(id) else { return true };
            if outcome.is_ok() {
                outcome = due.check(site.context, report);
            }
            false
        });
        outcome
    }

    /// Takes back the sends, if the communicator has trouble: their peers may never make the call.
    pub fn recall(&self, site: &mut Site<'_>) {
        if site.engine.trouble_in(site.context.id).is_some() {
            self.0.iter().for_each(|&(id, _)| site.engine.cancel_send(id));
        }
    }

    /// Cancels what can be, and tells the peers unless another rank has told everyone.
    pub fn give_up(&mut self, site: &mut Site<'_>, call: Sequence) {
        self.0.iter().for_each(|&(id, _)| _ = site.engine.cancel(id));
        let context = site.context;
        // Every rank hears of a death or a revocation anyway.
        if site.engine.trouble_in(context.id).is_none()
            && find_notice(context, site.engine, call).is_none()
        {
            let (tag, nothing) = (Tag::giving_up(call), Span::empty(Attributes::HOST));
            for peer in (0..context.members.len()).filter(|&peer| peer != context.rank) {
                // A peer that cannot be told is not waiting either.
                let _ = self.send(site, peer, tag, nothing);
            }
        }
    }
}

impl Due {
    #[inline]
    fn check(self, context: &Context, report: Report) -> Result<()> {
        let fits = report.len == self.len || self.may_be_short && report.len < self.len;
        match report.failure.map(|failure| *failure) {
            None if fits => Ok(()),
            None | Some(Failure::Truncated) => Err(wrong_length(self.peer, report.len, self.len)),
            Some(failure) if self.is_send => {
                Err(Call::send(self.peer, 0).failed(context, failure, None))
            }
            Some(failure) => Err(receive_failed(context, self.peer, failure)),
        }
    }
}

#[cold]
pub(super) fn receive_failed(context: &Context, peer: usize, failure: Failure) -> Error {
    Call::receive(peer.into(), 0.into()).failed(context, failure, None)
}

/// A peer's word that it has given a call up.
#[inline]
pub(super) fn find_notice(
    context: &Context,
    engine: &mut Engine,
    call: Sequence,
) -> Option<Envelope> {
    let (communicator, tag) = (context.collective_id(), Some(Tag::giving_up(call).0));
    Some(engine.probe(Pattern { communicator, source: None, tag }).ok()??.0)
}

#[cold]
pub(crate) fn wrong_length(peer: usize, came: usize, due: usize) -> Error {
    mismatch(format!("rank {peer} sent {came} bytes where {due} were due"))
}

/// A peer has given the call up, or else takes it for another.
#[cold]
pub(super) fn dissent(peer: usize, has_given_up: bool) -> Error {
    mismatch(match has_given_up {
        true => format!("rank {peer} has given it up, and its own error says why"),
        false => format!("rank {peer} is in another collective, or has other arguments"),
    })
}

#[cold]
pub(super) fn mismatch(cause: String) -> Error {
    let cure = "all ranks must make the same calls in the same order, and agree on sizes, root, \
                element type and operation";
    Error::new(ErrorKind::Mismatch, format!("{cause}; {cure}"))
}
