//! The calls of a communicator that are ordered on a stream.

use std::sync::Arc;

use super::lists::Lists;
use super::messages::{Message, Messages, Observer};
use super::passage::{Access, Passage};
use super::pulls::Pulls;
use super::{Group, Queued, Region, Stream, StreamBuffer, StreamBufferMut, keeper};
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::Activity;
use crate::request::Held;
use crate::{Buffer, BufferMut, Communicator, Error, Persistent, Result, Source, Tag};

/// A communicator whose calls queue on a stream and return at once. See [the module](super).
///
/// They match ordinary calls on the other side, in the order in which they were made. An error
/// that a call returns means that nothing was queued; later ones come out of its [`Queued`].
#[derive(Debug)]
pub struct OnStream<'w> {
    pub(super) world: &'w Communicator,
    pub(super) stream: Stream,
}

impl Communicator {
    /// Orders calls behind a stream's earlier work and ahead of its later work.
    pub fn on(&self, stream: impl Into<Stream>) -> OnStream<'_> {
        OnStream { world: self, stream: stream.into() }
    }
}

impl OnStream<'_> {
    /// Sends what the buffer holds when the stream gets here. Later work may overwrite it.
    ///
    /// The stream usually goes on without waiting for the receiver, but must not be relied on to:
    /// use a [`group`](Self::group) to exchange messages.
    pub fn send(&self, buffer: &impl StreamBuffer, to: usize, tag: u32) -> Result<Queued> {
        self.group(|group| group.send(buffer, to, tag))
    }

    /// Holds the stream until a message lies at the start of the buffer.
    pub fn recv(
        &self,
        buffer: &mut impl StreamBufferMut,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Queued> {
        self.group(|group| group.recv(buffer, from, tag))
    }

    /// Starts several messages together, and holds the stream once for all of them.
    ///
    /// If one fails other than by truncation, the receives that have not matched are cancelled.
    pub fn group<'a>(&'a self, list: impl FnOnce(&mut Group<'a>)) -> Result<Queued> {
        self.prepare()?;
        let context = &self.world.context;
        self.start_together(context, Group::collect(context, &self.stream, list)?, None)
    }

    /// Queues one step of a [`Persistent`], such as a halo exchange, as a [`group`](Self::group).
    ///
    /// As in a group, a message may be shorter than its receive.
    pub fn step<B: StreamBufferMut>(&self, messages: &mut Persistent<B>) -> Result<Queued> {
        self.prepare()?;
        self.start_together(&self.world.context, self.members(messages)?, None)
    }

    /// The messages of a `Persistent`, each with its part of the buffer.
    pub(super) fn members<'a, B: StreamBufferMut>(
        &'a self,
        messages: &'a mut Persistent<B>,
    ) -> Result<Vec<(Message, Region<'a>)>> {
        let (context, buffer, listed) = messages.parts();
        if !Arc::ptr_eq(context, &self.world.context) {
            let text = "the messages were listed on another communicator; call `on` on that one";
            return Err(Error::invalid(text));
        }
        let mut whole = buffer.borrow_mut_on(&self.stream)?;
        let members = listed.map(|(call, is_receive, layout)| {
            let buffer = call.explain(context, whole.pick(layout))?;
            Ok((Message::of(context, call, is_receive)?, Region { buffer, guard: None }))
        });
        let mut members = members.collect::<Result<Vec<_>>>()?;
        if let Some((_, first)) = members.first_mut() {
            first.guard = whole.guard.take();
        }
        Ok(members)
    }

    pub(super) fn start_together(
        &self,
        context: &Arc<Context>,
        members: Vec<(Message, Region<'_>)>,
        observer: Option<Observer>,
    ) -> Result<Queued> {
        let (messages, regions): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        let mut regions: Vec<_> =
            regions.into_iter().zip(messages.iter().map(Message::access)).collect();
        let (pulls, lists) = Pulls::plan((context, &self.stream), &messages, &mut regions)?;
        self.run(regions, lists, |passage| {
            let all = messages.into_iter().zip((0..).map(|place| passage.loan(place))).collect();
            let mut work = Box::new(Messages::new(context, passage, all, pulls));
            work.observer = observer;
            Ok(work)
        })
    }

    /// Sends any buffer, host memory included, and owns it until the call has ended.
    ///
    /// If the buffer has a stream of its own, the call first waits for the work queued there.
    pub fn send_owned<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        to: usize,
        tag: u32,
    ) -> Queued<B> {
        let message = Message::send(&self.world.context, to, tag);
        self.start_owned(Held::new(buffer, B::IS_INLINE), message, |buffer| buffer.lend_spread())
    }

    /// Receives into any buffer, which it treats as [`send_owned`](Self::send_owned) does.
    pub fn recv_owned<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Queued<B> {
        let message = Message::receive(&self.world.context, from.into(), tag.into());
        self.start_owned(Held::new(buffer, B::IS_INLINE), message, B::lend_spread_mut)
    }

    /// Comes before anything is borrowed, which could spoil a capture.
    pub(super) fn prepare(&self) -> Result<()> {
        keeper::forget_oldest();
        let rank = self.world.rank();
        self.stream.check_usable().map_err(|it| it.during(format_args!("rank {rank}: stream call")))
    }

    /// Runs any activity in the stream's order, on the passage's loans of these regions.
    pub(super) fn run(
        &self,
        regions: Vec<(Region<'_>, Access)>,
        lists: Option<Lists>,
        work: impl FnOnce(&Arc<Passage>) -> Result<Box<dyn Activity>>,
    ) -> Result<Queued> {
        let listed = regions.iter().map(|(region, access)| (region, *access));
        let passage = Passage::new(&self.stream, listed, lists)?;
        let (held, work) = (Held::new((), false), work(&passage)?);
        // SAFETY: the passage is new, and the regions are dropped below.
        let queued = unsafe { Queued::start(self.world, &self.stream, &passage, held, work) };
        // Their guards queue the events that later users of the buffers wait for.
        if regions.iter().any(|(region, _)| region.guard.is_some()) {
            let _ = self.stream.with_raw(|_| drop(regions));
        }
        Ok(queued)
    }

    fn start_owned<B: Send + 'static>(
        &self,
        mut held: Held<B>,
        message: Result<Message>,
        lend: impl FnOnce(&mut B) -> Result<Loan>,
    ) -> Queued<B> {
        let context = &self.world.context;
        let planned = self.prepare().and(message).and_then(|message| {
            let placed = lend(held.get()).and_then(|loan| self.place(loan, message));
            Ok((message, message.call.explain(context, placed)?))
        });
        match planned {
            Err(error) => Queued::failed(self.world, held, error),
            Ok((message, (passage, loan, pulls))) => {
                let work = Box::new(Messages::new(context, &passage, vec![(message, loan)], pulls));
                // SAFETY: the passage is new, and the buffer is held until the stream has passed.
                unsafe { Queued::start(self.world, &self.stream, &passage, held, work) }
            }
        }
    }

    /// The passage of an owned buffer, and the loan that stands for it.
    fn place(&self, mut loan: Loan, message: Message) -> Result<(Arc<Passage>, Loan, Pulls)> {
        if let Some(mut gate) = loan.gate.take() {
            while !gate.is_open().map_err(Error::of_fault)? {
                std::thread::yield_now();
            }
        }
        // SAFETY: the caller holds the buffer until the stream has passed.
        let mut regions = [(unsafe { Region::of(&self.stream, loan) }?, message.access())];
        let (pulls, lists) =
            Pulls::plan((&self.world.context, &self.stream), &[message], &mut regions)?;
        let passage = Passage::new(&self.stream, [(&regions[0].0, regions[0].1)], lists)?;
        Ok((Arc::clone(&passage), passage.loan(0), pulls))
    }
}
