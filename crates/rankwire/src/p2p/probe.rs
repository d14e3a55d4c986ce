//! Looks at messages before receiving them.

use std::fmt;
use std::sync::Arc;

use rankwire_core::{Claimed, Pattern, RequestId};

use super::Call;
use crate::buffer::{Loan, through_byte};
use crate::communicator::Context;
use crate::progress::{Activity, Entered, Purpose, Step, Worker};
use crate::request::{Held, RequestState};
use crate::{BufferMut, Communicator, ErrorKind, Request, Result, Source, Status, Tag};

/// A message that has arrived and has not been received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probed {
    peer: usize,
    tag: u32,
    bytes: usize,
}

impl Probed {
    /// The rank that sent it.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Its tag.
    pub fn tag(&self) -> u32 {
        self.tag
    }

    /// Its length in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// A message that a matched probe has taken, so that no other receive can. Dropping it discards it.
#[must_use = "dropping a message discards it"]
pub struct Message {
    context: Arc<Context>,
    probed: Probed,
    claimed: Option<Claimed>,
}

/// One probe, checked.
#[derive(Clone)]
pub(super) struct Probe {
    pub context: Arc<Context>,
    pub call: Call,
    pub pattern: Pattern,
}

impl Probe {
    pub fn new(communicator: &Communicator, from: Source, tag: Tag) -> Result<Self> {
        let (context, call) = (Arc::clone(&communicator.context), Call::probe(from, tag));
        Ok(Self { pattern: call.pattern(&context)?, context, call })
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Probe(self.pattern))
    }

    pub fn look(&self, worker: &mut Worker) -> Result<Option<Probed>> {
        let found = worker.engine.probe(self.pattern);
        let found = found.map_err(|failure| self.call.failed(&self.context, failure, None))?;
        Ok(found.map(|(envelope, bytes)| {
            let peer = self.context.members.position(envelope.peer).unwrap_or(0) as usize;
            Probed { peer, tag: envelope.tag, bytes }
        }))
    }

    /// Takes the message that `look` has just found.
    pub fn claim(&self, worker: &mut Worker, probed: Probed) -> Message {
        let claimed = worker.engine.claim(self.pattern);
        Message { context: Arc::clone(&self.context), probed, claimed }
    }

    fn take(&self, worker: &mut Worker) -> Result<Option<Message>> {
        Ok(self.look(worker)?.map(|probed| self.claim(worker, probed)))
    }

    /// Blocks until `find`, which runs under the lock, has found something.
    pub fn wait<T>(&self, find: impl Find<T>) -> Result<T> {
        let mut alone_since = None;
        self.context.progress.enter().wait_for(
            || self.purpose(),
            |state| match find(self, &mut state.worker).transpose() {
                None if self.call.takes_any_source()
                    && state.worker.is_alone()
                    && state.worker.has_one_caller(&mut alone_since) =>
                {
                    Step::Done(Err(self.call.deserted(&self.context)))
                }
                outcome => outcome.into(),
            },
        )
    }

    /// A peer that has finalized is an error only for a probe that waits.
    fn test<T>(&self, find: impl Find<T>) -> Result<Option<T>> {
        let mut entered = self.context.progress.enter();
        entered.poll();
        let found = match find(self, &mut entered.worker) {
            Err(error) if error.kind() == ErrorKind::PeerFinalized => None,
            outcome => outcome?,
        };
        if found.is_none() {
            entered.give_way(self.purpose());
        }
        Ok(found)
    }

    pub fn try_once<T>(&self, find: impl Find<T>) -> Result<Option<T>> {
        let mut entered = self.context.progress.enter();
        entered.poll();
        find(self, &mut entered.worker)
    }

    /// As [`Self::wait`], for a task. It finds and returns in one poll, so a drop loses nothing.
    async fn wait_in_task<T>(&self, find: impl Find<T>) -> Result<T> {
        loop {
            if let Some(found) = self.try_once(&find)? {
                return Ok(found);
            }
            self.look_out(|_, _| false).await?;
        }
    }

    /// A request that ends when the probe would find something or fail, or there is other news.
    pub fn look_out(&self, has_other_news: fn(&Self, &Worker) -> bool) -> Request<()> {
        let lookout = Lookout { probe: self.clone(), has_other_news, is_cancelled: false };
        Request::start(Held::new((), false), &self.context, Box::new(lookout))
    }
}

/// One look for a message, which may also take it before any other thread can.
pub(super) trait Find<T>: Fn(&Probe, &mut Worker) -> Result<Option<T>> {}

impl<T, F: Fn(&Probe, &mut Worker) -> Result<Option<T>>> Find<T> for F {}

struct Lookout {
    probe: Probe,
    has_other_news: fn(&Probe, &Worker) -> bool,
    is_cancelled: bool,
}

impl Activity for Lookout {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let is_over = self.is_cancelled
            || !matches!(self.probe.look(worker), Ok(None))
            || (self.has_other_news)(&self.probe, worker);
        is_over.then_some(Ok(Status::blank(0))).into()
    }

    fn cancel(&mut self, _: &mut Worker) -> bool {
        self.is_cancelled = true;
        true
    }

    fn purpose(&self) -> Option<Purpose> {
        self.probe.purpose()
    }
}

impl Communicator {
    /// Blocks until a matching message has arrived, and describes it without receiving it.
    ///
    /// Another thread may receive it first; [`matched_probe`](Self::matched_probe) rules that out.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Probed> {
        Probe::new(self, from.into(), tag.into())?.wait(Probe::look)
    }

    /// As [`probe`](Self::probe), without blocking.
    pub fn try_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Probed>> {
        Probe::new(self, from.into(), tag.into())?.test(Probe::look)
    }

    /// As [`probe`](Self::probe), for a task.
    pub async fn probe_async(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Probed> {
        Probe::new(self, from.into(), tag.into())?.wait_in_task(Probe::look).await
    }

    /// Blocks until a matching message has arrived, and takes it out of matching.
    pub fn matched_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Message> {
        Probe::new(self, from.into(), tag.into())?.wait(Probe::take)
    }

    /// As [`matched_probe`](Self::matched_probe), without blocking.
    pub fn try_matched_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Message>> {
        Probe::new(self, from.into(), tag.into())?.test(Probe::take)
    }

    /// As [`matched_probe`](Self::matched_probe), for a task. Dropping the future loses nothing.
    pub async fn matched_probe_async(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Message> {
        Probe::new(self, from.into(), tag.into())?.wait_in_task(Probe::take).await
    }
}

impl Message {
    /// Its sender, tag and length.
    pub fn probed(&self) -> Probed {
        self.probed
    }

    /// Receives it, as [`Communicator::recv`] would.
    pub fn recv(mut self, buffer: &mut (impl BufferMut + ?Sized)) -> Result<Status> {
        if let Some(flag) = buffer.as_bool() {
            return through_byte(flag, |byte| self.recv(byte));
        }
        let (context, claimed, probed) = (&*self.context, &mut self.claimed, self.probed);
        let (mut entered, id) = post_claimed(context, claimed, probed, buffer.lend_spread_mut())?;
        context.finish(&mut entered, id)
    }

    /// Starts to receive it, as [`Communicator::irecv`] would.
    pub fn irecv<B: BufferMut + Send + 'static>(self, mut buffer: B) -> Request<B> {
        if buffer.as_bool().is_some() {
            let (held, loan) = Held::with_bool(buffer, B::as_bool);
            return self.start(held, loan);
        }
        let mut held = Held::new(buffer, B::IS_INLINE);
        let loan = held.get().lend_spread_mut();
        self.start(held, loan)
    }

    pub(super) fn start<B: Send>(mut self, held: Held<B>, loan: Result<Loan>) -> Request<B> {
        match post_claimed(&self.context, &mut self.claimed, self.probed, loan) {
            Ok((_, id)) => Request::new(held, Some(&self.context), RequestState::Posted(id)),
            Err(error) => Request::failed(held, error),
        }
    }
}

fn post_claimed<'a>(
    context: &'a Context,
    claimed: &mut Option<Claimed>,
    Probed { peer, tag, .. }: Probed,
    mut loan: Result<Loan>,
) -> Result<(Entered<'a>, RequestId)> {
    let (pattern, loan) = context.inbound(&mut loan, peer.into(), tag.into())?;
    let (claimed, mut entered) =
        (claimed.take().expect("not yet received"), context.progress.enter());
    let id = entered.worker.receive_claimed(claimed, pattern, loan);
    Ok((entered, id))
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(claimed) = self.claimed.take() {
            self.context.progress.enter().worker.engine.discard(claimed);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.probed).finish()
    }
}
