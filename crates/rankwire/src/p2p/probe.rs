//! Looks at messages before receiving them, and receives those of unknown length.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use rankwire_core::{Claimed, Pattern, RequestId};

use super::Call;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::{Activity, Entered, Purpose, Step, Worker};
use crate::request::{Held, RequestState};
use crate::{BufferMut, Communicator, Error, ErrorKind, Request, Result, Source, Status, Tag};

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
struct Probe {
    context: Arc<Context>,
    call: Call,
    pattern: Pattern,
}

impl Probe {
    fn new(communicator: &Communicator, from: Source, tag: Tag) -> Result<Self> {
        let (context, call) = (Arc::clone(&communicator.context), Call::probe(from, tag));
        Ok(Self { pattern: call.pattern(&context)?, context, call })
    }

    fn purpose(&self) -> Option<Purpose> {
        Some(Purpose::Probe(self.pattern))
    }

    fn look(&self, worker: &mut Worker) -> Result<Option<Probed>> {
        let found = worker.engine.probe(self.pattern);
        let found = found.map_err(|failure| self.call.failed(&self.context, failure, None))?;
        Ok(found.map(|(envelope, bytes)| {
            let peer = self.context.members.position(envelope.peer).unwrap_or(0) as usize;
            Probed { peer, tag: envelope.tag, bytes }
        }))
    }

    /// Takes the message that `look` has just found.
    fn claim(&self, worker: &mut Worker, probed: Probed) -> Message {
        let claimed = worker.engine.claim(self.pattern);
        Message { context: Arc::clone(&self.context), probed, claimed }
    }

    /// Blocks until there is a message, and runs `then` before any other thread can take it.
    fn wait<T>(&self, then: impl FnOnce(&mut Worker, Probed) -> T) -> Result<T> {
        let (mut entered, mut alone_since) = (self.context.progress.enter(), None);
        let probed = entered.wait_for(
            || self.purpose(),
            |state| match self.look(&mut state.worker).transpose() {
                None if self.call.takes_any_source()
                    && state.worker.is_alone()
                    && state.worker.has_one_caller(&mut alone_since) =>
                {
                    Step::Done(Err(self.call.deserted(&self.context)))
                }
                outcome => outcome.into(),
            },
        )?;
        Ok(then(&mut entered.worker, probed))
    }

    /// A peer that has finalized is an error only for a probe that waits.
    fn test<T>(&self, then: impl FnOnce(&mut Worker, Probed) -> T) -> Result<Option<T>> {
        match self.test_for_wait(then) {
            Err(error) if error.kind() == ErrorKind::PeerFinalized => {
                self.context.progress.enter().give_way(self.purpose());
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn test_for_wait<T>(&self, then: impl FnOnce(&mut Worker, Probed) -> T) -> Result<Option<T>> {
        let mut entered = self.context.progress.enter();
        entered.poll();
        let found = self.look(&mut entered.worker)?.map(|probed| then(&mut entered.worker, probed));
        if found.is_none() {
            entered.give_way(self.purpose());
        }
        Ok(found)
    }
}

/// Ends when a probe would find something. `None` once it is cancelled.
struct Lookout(Option<Probe>);

impl Activity for Lookout {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let is_over = self.0.as_ref().is_none_or(|probe| !matches!(probe.look(worker), Ok(None)));
        is_over.then_some(Ok(Status::blank(0))).into()
    }

    fn cancel(&mut self, _: &mut Worker) -> bool {
        self.0 = None;
        true
    }

    fn purpose(&self) -> Option<Purpose> {
        self.0.as_ref()?.purpose()
    }
}

impl Communicator {
    /// Blocks until a matching message has arrived, and describes it without receiving it.
    ///
    /// Another thread may receive it first; [`matched_probe`](Self::matched_probe) rules that out.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Probed> {
        Probe::new(self, from.into(), tag.into())?.wait(|_, probed| probed)
    }

    /// As [`probe`](Self::probe), without blocking.
    pub fn try_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Probed>> {
        Probe::new(self, from.into(), tag.into())?.test(|_, probed| probed)
    }

    /// Blocks until a matching message has arrived, and takes it out of matching.
    pub fn matched_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Message> {
        let probe = Probe::new(self, from.into(), tag.into())?;
        probe.wait(|worker, probed| probe.claim(worker, probed))
    }

    /// As [`matched_probe`](Self::matched_probe), without blocking.
    pub fn try_matched_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Message>> {
        let probe = Probe::new(self, from.into(), tag.into())?;
        probe.test(|worker, probed| probe.claim(worker, probed))
    }

    /// As [`matched_probe`](Self::matched_probe), for a task. Dropping the future loses nothing.
    pub async fn matched_probe_async(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Message> {
        let probe = Probe::new(self, from.into(), tag.into())?;
        loop {
            if let Some(message) =
                probe.test_for_wait(|worker, probed| probe.claim(worker, probed))?
            {
                return Ok(message);
            }
            let lookout = Box::new(Lookout(Some(probe.clone())));
            Request::start(Held::new((), false), &self.context, lookout).await?;
        }
    }

    /// Receives a message of any length.
    pub fn recv_bytes(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Bytes> {
        self.recv_vec::<u8>(from, tag).map(|(bytes, _)| bytes.into())
    }

    /// Receives a message of any number of `T`s. If its length does not fit `T`, or memory, that is
    /// an error and the message stays to be received.
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Status)> {
        let probe = Probe::new(self, from.into(), tag.into())?;
        let claimed =
            probe.wait(|worker, probed| Ok((room_for(probed)?, probe.claim(worker, probed))));
        let (mut elements, message) = probe.call.explain(&self.context, claimed?)?;
        message.recv(&mut elements).map(|status| (elements, status))
    }
}

fn room_for<T: Pod>(Probed { peer, tag, bytes }: Probed) -> Result<Vec<T>> {
    let message = format_args!("the message of {bytes} bytes from rank {peer} with tag {tag}");
    if bytes.checked_rem(size_of::<T>()) != Some(0) {
        let element = std::any::type_name::<T>();
        let text = format!("{message} is not a whole number of {element}; receive it as bytes");
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>()).map_err(|()| {
        Error::new(ErrorKind::Limit, format!("{message} does not fit in memory; send it in parts"))
    })
}

impl Message {
    /// Its sender, tag and length.
    pub fn probed(&self) -> Probed {
        self.probed
    }

    /// Receives it, as [`Communicator::recv`] would.
    pub fn recv(mut self, buffer: &mut (impl BufferMut + ?Sized)) -> Result<Status> {
        let (context, claimed, probed) = (&*self.context, &mut self.claimed, self.probed);
        let (mut entered, id) = post_claimed(context, claimed, probed, buffer.lend_spread_mut())?;
        context.finish(&mut entered, id)
    }

    /// Starts to receive it, as [`Communicator::irecv`] would.
    pub fn irecv<B: BufferMut + Send + 'static>(mut self, buffer: B) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let loan = held.get().lend_spread_mut();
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
