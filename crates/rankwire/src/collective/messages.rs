//! Posts the messages of one collective, and checks how each ends.

use std::time::{Duration, Instant};

use rankwire_core::collective::{Sequence, Tag};
use rankwire_core::{Envelope, Failure, Pattern, Report, RequestId, Started};

use super::dissent::{Dissent, Sign, Terms, wrong_length};
use super::run::Site;
use crate::buffer::{Span, host_span};
use crate::communicator::Context;
use crate::p2p::{BLOCKING, error_of};
use crate::progress::{Engine, Step};
use crate::{Error, ErrorKind, Result};

/// How long a rank that gives a call up waits to hear the arguments of the peer that disagrees.
/// That peer may have ended the call long ago.
const PATIENCE_FOR_NOTICE: Duration = Duration::from_millis(500);

/// What a message must be.
#[derive(Clone, Copy)]
struct Due {
    peer: usize,
    len: usize,
    may_be_short: bool,
}

/// The messages of a collective that are under way. Their memory must stay until none is.
#[derive(Default)]
pub(super) struct Messages {
    posted: Vec<(RequestId, Due)>,
    /// The bodies of this rank's notice and of the awaited one.
    terms: [Terms; 2],
    /// The receive of a peer's notice, that peer, and when to stop waiting.
    awaited: Option<(RequestId, usize, Instant)>,
}

impl Messages {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    pub fn send(&mut self, site: &mut Site<'_>, peer: usize, tag: Tag, from: Span) -> Result<()> {
        let (communicator, in_job) =
            (site.context.collective_id(), site.context.members.in_job(peer)?);
        let envelope = Envelope { communicator, peer: in_job, tag: tag.0 };
        if let Started::Request(id) = site.engine.send(envelope, &from.into(), BLOCKING) {
            self.track(site, id, Due { peer, len: from.len(), may_be_short: false });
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
        self.track(site, id, Due { peer, len: to.len(), may_be_short });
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
        self.posted.push((id, due));
    }

    /// Forgets the messages that have ended. Fails if any of them did.
    #[inline]
    pub fn collect(&mut self, site: &mut Site<'_>) -> Result<()> {
        let mut outcome = Ok(());
        self.posted.retain(|&(id, due)| {
            let Some(report) = site.engine.take_report(id) else { return true };
            if outcome.is_ok() {
                outcome = due.check(report);
            }
            false
        });
        outcome
    }

    /// Takes back the sends, if the communicator has trouble: their peers may never make the call.
    pub fn recall(&self, site: &mut Site<'_>) {
        if site.engine.trouble_in(site.context.id).is_some() {
            self.posted.iter().for_each(|&(id, _)| site.engine.cancel_send(id));
        }
    }

    /// Cancels what can be, and tells the peers. If another rank has told everyone, only it and the
    /// `dissenter` are told, who may be waiting for these `terms`. This rank waits for the dissenter's.
    pub fn give_up(
        &mut self,
        site: &mut Site<'_>,
        call: Sequence,
        terms: Terms,
        dissenter: Option<usize>,
    ) {
        self.posted.iter().for_each(|&(id, _)| _ = site.engine.cancel(id));
        let (context, tag) = (site.context, Tag::giving_up(call));
        // Every rank hears of a death or a revocation anyway.
        if site.engine.trouble_in(context.id).is_some() {
            return;
        }
        self.terms[0] = terms;
        let [own, theirs] = [0, 1].map(|half| {
            let address = (&raw mut self.terms[half]).expose_provenance();
            // SAFETY: they lie in a boxed interpreter, and are left alone until the messages end.
            unsafe { host_span(address, size_of::<Terms>()) }
        });
        let first = find_notice(context, site.engine, call)
            .and_then(|notice| context.members.position(notice.peer))
            .map(|rank| rank as usize);
        let is_told = |peer| first.is_none() || [first, dissenter].contains(&Some(peer));
        for peer in (0..context.members.len()).filter(|&it| it != context.rank && is_told(it)) {
            // A peer that cannot be told is not waiting either.
            let _ = self.send(site, peer, tag, own);
        }
        if let Some(peer) = dissenter {
            let (communicator, source) = (context.collective_id(), context.members.find(peer));
            let pattern = Pattern { communicator, source, tag: Some(tag.0) };
            let id = site.engine.receive(pattern, &theirs.into(), false);
            self.awaited = Some((id, peer, Instant::now() + PATIENCE_FOR_NOTICE));
        }
    }

    /// Gives the notice that [`Self::give_up`] waits for, once, if it comes in time.
    pub fn read_notice(&mut self, site: &mut Site<'_>) -> Step<Option<Dissent>> {
        let Some((id, peer, deadline)) = self.awaited else { return Step::Done(None) };
        if Instant::now() > deadline {
            site.engine.cancel(id);
        }
        let Some(report) = site.engine.take_report(id) else { return Step::Polling };
        self.awaited = None;
        let notice = Dissent { peer, sign: Sign::Notice(self.terms[1]) };
        Step::Done(report.failure.is_none().then_some(notice))
    }
}

impl Due {
    #[inline]
    fn check(self, report: Report) -> Result<()> {
        let fits = report.len == self.len || self.may_be_short && report.len < self.len;
        match report.failure.map(|failure| *failure) {
            None if fits => Ok(()),
            None | Some(Failure::Truncated) => Err(wrong_length(self.peer, report.len, self.len)),
            Some(failure) => Err(failed_with(self.peer, failure)),
        }
    }
}

/// The error of a message to or from a peer, which the user knows nothing of.
#[cold]
pub(super) fn failed_with(peer: usize, failure: Failure) -> Error {
    let (kind, deed) = match failure {
        Failure::PeerFinalized => (
            ErrorKind::PeerFinalized,
            "has finalized without doing its part; if it failed, its own output says why, and \
             otherwise check that all ranks make the same calls",
        ),
        Failure::SenderFailed => {
            (ErrorKind::PeerFailed, "could not read its buffer; its own error says why")
        }
        failure => return error_of(failure),
    };
    Error::new(kind, format!("rank {peer} {deed}"))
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
