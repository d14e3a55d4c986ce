//! Stream calls on memory that the caller keeps, with a start and a wait for each message, as
//! MPICH's `_enqueue` functions have them. It is internal to rankwire's crates.
//!
//! A wait turns its messages into one call, which is [connected](super::Connected) under a capture.

use std::collections::VecDeque;
use std::ffi::c_void;

use rankwire_core::collective::Share;

use super::connected::{Operation, Program, Workspace};
use super::messages::Message;
use super::passage::LONGEST_EARLY;
use super::{Connected, OnStream, Queued, Region, Stream, keeper};
use crate::buffer::Picked;
use crate::collective::Reducer;
use crate::{Buffer, BufferMut, Communicator, Error, Result, Source, Status, Tag};

/// Hears how a message has ended, before its stream goes on. A graph's launches tell it nothing.
pub type Report = Box<dyn FnOnce(&Result<Status>) + Send>;

struct Started {
    number: u64,
    message: Message,
    buffer: Picked,
}

/// A communicator with a stream.
pub struct Enqueuer {
    ranks: Communicator,
    stream: Stream,
    /// The messages that are not yet on the stream, in the order of their starts.
    started: Vec<Started>,
    count: u64,
    running: VecDeque<Queued>,
    /// What graphs have captured. They may be launched for as long as this value lives.
    captured: Vec<Connected<()>>,
}

impl Stream {
    /// Wraps a `CUstream` in the context that it belongs to, and loads the library's kernels.
    ///
    /// # Safety
    /// As for [`Self::from_cuda`].
    #[doc(hidden)]
    pub unsafe fn from_cuda_handle(stream: *mut c_void) -> Result<Self> {
        // SAFETY: passed on.
        let commands = unsafe { gpu_mem::adopt_cuda_stream(stream.expose_provenance()) };
        Ok(Self::new(commands.map_err(Error::of_fault)?, None))
    }
}

impl Enqueuer {
    /// Nothing else should use the communicator's collectives.
    pub fn new(ranks: Communicator, stream: Stream) -> Self {
        let (started, count, running, captured) = Default::default();
        Self { ranks, stream, started, count, running, captured }
    }

    fn on(&self) -> OnStream<'_> {
        self.ranks.on(&self.stream)
    }

    fn is_capturing(&self) -> Result<bool> {
        self.stream.commands().is_capturing().map_err(Error::of_fault)
    }

    /// Gives the error of any earlier call that has failed since the last look.
    pub fn check(&mut self) -> Result<()> {
        keeper::forget_oldest();
        while let Some(call) = self
            .running
            .front_mut()
            .is_some_and(Queued::test)
            .then(|| self.running.pop_front())
            .flatten()
        {
            call.wait()?;
        }
        self.captured.iter().try_for_each(Connected::check)
    }

    /// Waits for the calls that are on the stream.
    pub fn finish(&mut self) -> Result<()> {
        let ended = self.running.drain(..).map(|call| call.wait().map(drop).map_err(Error::from));
        ended.fold(Ok(()), Result::and).and(self.check())
    }

    /// Starts a send, and gives its number.
    ///
    /// # Safety
    /// The memory stays, and is used only in the stream's order, until the stream has passed the
    /// message's [wait](Self::wait) for the last time.
    pub unsafe fn send(&mut self, buffer: &impl Buffer, to: usize, tag: u32) -> Result<u64> {
        let message = Message::send(&self.ranks.context, to, tag)?;
        // SAFETY: passed on.
        let buffer = unsafe { Region::of(&self.stream, buffer.lend_spread()?) }?.buffer;
        // A send that holds its stream goes together with the receives of its exchange.
        let holds = !buffer.is_device() || buffer.len() > LONGEST_EARLY;
        let waits = self.started.iter().any(|it| holds || !it.message.is_receive());
        let number = self.start(message, buffer);
        if !waits && !self.is_capturing()? {
            self.wait(vec![(number, None)])?;
        }
        Ok(number)
    }

    /// Starts a receive, and gives its number.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn receive(
        &mut self,
        buffer: &mut impl BufferMut,
        from: Source,
        tag: Tag,
    ) -> Result<u64> {
        let message = Message::receive(&self.ranks.context, from, tag)?;
        // SAFETY: passed on.
        let buffer = unsafe { Region::of(&self.stream, buffer.lend_spread_mut()?) }?.buffer;
        Ok(self.start(message, buffer))
    }

    fn start(&mut self, message: Message, buffer: Picked) -> u64 {
        self.count += 1;
        self.started.push(Started { number: self.count, message, buffer });
        self.count
    }

    /// Has the stream wait for these messages. All started sends go with them, and so does an
    /// earlier receive that could match the same message as one of them.
    pub fn wait(&mut self, mut awaited: Vec<(u64, Option<Report>)>) -> Result<()> {
        self.check()?;
        awaited.sort_by_key(|it| it.0);
        let place = |number| awaited.binary_search_by_key(&number, |it| it.0).ok();
        let (mut due, mut left) = (Vec::<Started>::new(), Vec::new());
        for it in self.started.drain(..).rev() {
            let is_due = !it.message.is_receive()
                || place(it.number).is_some()
                || due.iter().any(|later| later.message.competes_with(&it.message));
            if is_due { due.push(it) } else { left.push(it) }
        }
        self.started.extend(left.into_iter().rev());
        let places: Vec<_> = due.iter().rev().map(|it| place(it.number)).collect();
        let due = due.into_iter().rev();
        if places.is_empty() {
            return Ok(());
        } else if self.is_capturing()? {
            let operations = due.map(|it| Operation::Message(it.message, it.buffer)).collect();
            return self.capture(Program::new(
                &self.ranks,
                &self.stream,
                operations,
                Workspace::default(),
            ));
        }
        let mut reports: Vec<_> = places.into_iter().map(|it| awaited[it?].1.take()).collect();
        let observer = move |place: usize, outcome: &Result<Status>| {
            reports[place].take().into_iter().for_each(|report| report(outcome));
        };
        let members = due.map(|it| (it.message, Region { buffer: it.buffer, guard: None }));
        self.stream.check_usable()?;
        let call = self.on().start_together(
            &self.ranks.context,
            members.collect(),
            Some(Box::new(observer)),
        )?;
        self.running.push_back(call);
        Ok(())
    }

    /// Queues an allreduce, which is in place if it has no `input`.
    ///
    /// # Safety
    /// As for [`Self::send`], until the stream has passed this call.
    pub unsafe fn allreduce(
        &mut self,
        input: Option<&impl Buffer>,
        output: &mut impl BufferMut,
        reducer: Reducer<u8>,
    ) -> Result<()> {
        self.wait(Vec::new())?;
        // SAFETY: passed on.
        let region = |loan: Result<_>| unsafe { Region::of(&self.stream, loan?) };
        let input = input.map(|it| region(it.lend())).transpose();
        let regions = input.and_then(|input| Ok((input, region(output.lend_mut())?)));
        if self.is_capturing()? {
            let (input, data) = match regions {
                Ok((input, output)) => (input.map(|it| it.buffer), Ok(output.buffer)),
                Err(error) => (None, Err(error)),
            };
            return self.capture(self.on().connect_collective(
                data,
                input,
                Some(&reducer.combiner),
                0,
            ));
        }
        let regions = self.stream.check_usable().and(regions);
        let call = self
            .on()
            .collective::<u8>("allreduce", regions, |it| it.reduce(Share::All, reducer.combiner))?;
        self.running.push_back(call);
        Ok(())
    }

    fn capture(&mut self, program: Result<Program>) -> Result<()> {
        let mut connected = Connected::of_program(program?);
        // SAFETY: whoever started its messages keeps their memory while the graph may be launched.
        let captured = unsafe { connected.capture() };
        self.captured.push(connected);
        captured
    }
}
