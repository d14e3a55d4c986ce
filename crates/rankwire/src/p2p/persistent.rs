//! The sends and receives of one buffer, checked once and repeated step after step.

use std::fmt;
use std::sync::Arc;

use rankwire_core::RequestId;

use super::{Call, NONBLOCKING};
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::layout::{Layout, SharedLoan, check_apart};
use crate::progress::{Activity, Step, Worker};
use crate::request::Held;
use crate::{BufferMut, Communicator, Error, ErrorKind, Request, Result, Status};

/// A buffer, and the messages that leave and enter it at each step. See
/// [`Communicator::persistent`].
pub struct Persistent<B> {
    context: Arc<Context>,
    buffer: B,
    /// Receives come first, so that messages find them posted.
    messages: Vec<Message>,
}

struct Message {
    call: Call,
    layout: Layout,
    is_receive: bool,
}

impl Communicator {
    /// Starts a list of messages from and into parts of one buffer, such as a grid's halo.
    ///
    /// Ranks, bounds and overlaps are checked as each is added. A step asks once what the memory
    /// is, posts every message under one lock, and lets them share GPU and system calls.
    ///
    /// ```
    /// use rankwire::layout::Layout;
    /// # let world = rankwire::init()?;
    /// let cell = |index| Layout::of::<u8>().indexed([index..index + 1]);
    /// let mut halo = world.persistent(vec![0_u8; 4]);
    /// halo.add_send(&cell(2)?, 0, 7)?.add_recv(&cell(0)?, 0, 7)?;
    /// for step in 1..=3 {
    ///     halo.buffer_mut()[2] = step;
    ///     halo.run()?;
    ///     assert_eq!(halo.buffer()[0], step);
    /// }
    /// # Ok::<(), rankwire::Error>(())
    /// ```
    pub fn persistent<B: BufferMut>(&self, buffer: B) -> Persistent<B> {
        Persistent { context: Arc::clone(&self.context), buffer, messages: Vec::new() }
    }
}

impl<B: BufferMut> Persistent<B> {
    /// Sends this part of the buffer at each step.
    pub fn add_send(&mut self, layout: &Layout, to: usize, tag: u32) -> Result<&mut Self> {
        self.add(Message { call: Call::send(to, tag), layout: layout.clone(), is_receive: false })
    }

    /// Receives into this part of the buffer at each step. The message must fill it exactly.
    pub fn add_recv(&mut self, layout: &Layout, from: usize, tag: u32) -> Result<&mut Self> {
        let call = Call::receive(from.into(), tag.into());
        self.add(Message { call, layout: layout.clone(), is_receive: true })
    }

    fn add(&mut self, mut message: Message) -> Result<&mut Self> {
        message.call.len = message.layout.bytes();
        message.call.pattern(&self.context)?;
        let receives = self.messages.partition_point(|it| it.is_receive);
        let apart = if message.is_receive {
            check_apart(&message.layout, self.messages.iter().map(|it| &it.layout))
        } else {
            let mut written = self.messages[..receives].iter();
            written.try_for_each(|it| check_apart(&it.layout, [&message.layout].into_iter()))
        };
        let fits = apart.and_then(|()| SharedLoan::new(self.buffer.lend()?).part(&message.layout));
        message.call.explain(&self.context, fits)?;
        let place = if message.is_receive { receives } else { self.messages.len() };
        self.messages.insert(place, message);
        Ok(self)
    }

    /// Does one step, and blocks until all its messages have ended.
    ///
    /// If one fails, the receives that have not matched are cancelled.
    pub fn run(&mut self) -> Result<()> {
        let mut round = self.round()?;
        self.context.progress.enter().wait(|state| round.advance(&mut state.worker)).map(drop)
    }

    /// Starts one step. The request gives this value back, for the next.
    pub fn start(self) -> Request<Self>
    where
        B: Send + 'static,
    {
        let (context, mut held) = (Arc::clone(&self.context), Held::new(self, B::IS_INLINE));
        match held.get().round() {
            Ok(round) => Request::start(held, &context, Box::new(round)),
            Err(error) => Request::failed(held, error),
        }
    }

    /// The buffer.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// The buffer, to change or to swap with another between steps.
    pub fn buffer_mut(&mut self) -> &mut B {
        &mut self.buffer
    }

    /// Gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    /// Its communicator, its buffer, and each message with whether it is a receive.
    pub(crate) fn parts(
        &mut self,
    ) -> (&Arc<Context>, &mut B, impl Iterator<Item = (Call, bool, &Layout)>) {
        let messages = self.messages.iter().map(|it| (it.call, it.is_receive, &it.layout));
        (&self.context, &mut self.buffer, messages)
    }

    fn round(&mut self) -> Result<Round> {
        let whole = SharedLoan::new(self.buffer.lend_mut()?);
        let lend = |message: &Message| {
            let loan = message.call.explain(&self.context, whole.part(&message.layout))?;
            Ok((message.call, message.is_receive, loan))
        };
        let unposted = self.messages.iter().map(lend).collect::<Result<Vec<_>>>()?;
        let posted = Vec::with_capacity(unposted.len());
        Ok(Round { context: Arc::clone(&self.context), unposted, posted, error: None })
    }
}

/// One step's messages.
struct Round {
    context: Arc<Context>,
    unposted: Vec<(Call, bool, Loan)>,
    posted: Vec<(Call, RequestId)>,
    error: Option<Error>,
}

impl Round {
    fn post(
        &mut self,
        worker: &mut Worker,
        call: Call,
        is_receive: bool,
        mut loan: Loan,
    ) -> Result<()> {
        let id = match is_receive {
            true => worker.receive(call.pattern(&self.context)?, &mut loan),
            false => worker.start_send(call.envelope(&self.context)?, &mut loan, NONBLOCKING),
        };
        if let Some(outcome) = Call::take_outcome(&self.context, &mut worker.engine, id) {
            return check(&self.context, call, outcome);
        }
        self.posted.push((call, id));
        Ok(())
    }
}

fn check(context: &Context, call: Call, outcome: Result<Status>) -> Result<()> {
    let (came, due) = (outcome?.bytes(), call.len);
    if came == due {
        return Ok(());
    }
    let text = format!("the message has {came} bytes, and its layout {due}; make both ends agree");
    call.explain(context, Err(Error::new(ErrorKind::Mismatch, text)))
}

impl Activity for Round {
    fn advance(&mut self, worker: &mut Worker) -> Step<Result<Status>> {
        let had_failed = self.error.is_some();
        if !self.unposted.is_empty() {
            let mut unposted = std::mem::take(&mut self.unposted).into_iter();
            let post = |(call, is_receive, loan)| self.post(worker, call, is_receive, loan);
            self.error = unposted.try_for_each(post).err();
            worker.engine.flush();
        }
        self.posted.retain(|&(call, id)| {
            let Some(outcome) = Call::take_outcome(&self.context, &mut worker.engine, id) else {
                return true;
            };
            self.error = self.error.take().or(check(&self.context, call, outcome).err());
            false
        });
        if self.posted.is_empty() {
            return Step::Done(self.error.take().map_or(Ok(Status::blank(self.context.rank)), Err));
        }
        if self.error.is_some() && !had_failed {
            self.cancel(worker);
            return Step::Moved;
        }
        Step::Waiting
    }

    fn is_point_to_point(&self) -> bool {
        true
    }

    fn cancel(&mut self, worker: &mut Worker) -> bool {
        let cancelled = self.posted.iter().filter(|&&(_, it)| worker.engine.cancel(it));
        cancelled.count() == self.posted.len()
    }
}

impl<B> fmt::Debug for Persistent<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Persistent({} messages)", self.messages.len())
    }
}
