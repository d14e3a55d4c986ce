//! Point-to-point calls: blocking, and as requests that own their buffers.

mod call;
mod persistent;
mod post;
mod probe;
mod scope;
#[cfg(feature = "serde")]
mod values;

use rankwire_core::SendMode;

pub(crate) use self::call::Call;
pub use self::persistent::Persistent;
pub(crate) use self::post::{BLOCKING, Inbound, NONBLOCKING, Outbound, synchronous};
pub use self::probe::{Message, Probed};
pub use self::scope::{Scope, ScopedRequest};
use crate::request::Held;
use crate::{Buffer, BufferMut, Communicator, Request, Result, Source, Status, Tag};

impl Communicator {
    /// Sends a buffer, and returns once it may be changed.
    ///
    /// A small message is usually kept for its receiver. A large one waits for the receive, so two
    /// ranks that both send first can deadlock: use [`sendrecv`](Self::sendrecv) or requests.
    #[inline]
    pub fn send(&self, buffer: &(impl Buffer + ?Sized), to: usize, tag: u32) -> Result<Status> {
        self.send_blocking(Outbound::new(&self.context, buffer, to, tag)?, BLOCKING)
    }

    /// As [`send`](Self::send), but returns only after a receive has matched the message.
    pub fn ssend(&self, buffer: &(impl Buffer + ?Sized), to: usize, tag: u32) -> Result<Status> {
        self.send_blocking(Outbound::new(&self.context, buffer, to, tag)?, synchronous(BLOCKING))
    }

    /// Receives the oldest matching message into the start of a buffer.
    ///
    /// A message that is longer than the buffer fills it, and is an error. Later ones still arrive.
    #[inline]
    pub fn recv(
        &self,
        buffer: &mut (impl BufferMut + ?Sized),
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        self.recv_blocking(Inbound::new(&self.context, buffer, from.into(), tag.into())?)
    }

    /// Sends and receives at once, so that a ring of ranks cannot deadlock.
    ///
    /// It returns the status of the receive.
    pub fn sendrecv(
        &self,
        outgoing: &(impl Buffer + ?Sized),
        to: usize,
        send_tag: u32,
        incoming: &mut (impl BufferMut + ?Sized),
        from: impl Into<Source>,
        receive_tag: impl Into<Tag>,
    ) -> Result<Status> {
        let context = &*self.context;
        let outbound = Outbound::new(context, outgoing, to, send_tag)?;
        let inbound = Inbound::new(context, incoming, from.into(), receive_tag.into())?;
        let mut entered = context.progress.enter();
        let receive = inbound.post(context, &mut entered.desk);
        let sent =
            outbound.post(context, &mut entered.desk, BLOCKING).finish(context, &mut entered);
        if let (Err(_), Some(work)) = (&sent, receive.work()) {
            entered.cancel(work);
        }
        sent.and(receive.finish(context, &mut entered))
    }

    /// Starts a send, which owns the buffer until it ends. Any error comes out of the request.
    #[inline]
    pub fn isend<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u32) -> Request<B> {
        self.send_owned(buffer, to, tag, NONBLOCKING)
    }

    /// As [`isend`](Self::isend), but ends only after a receive has matched the message.
    pub fn issend<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u32) -> Request<B> {
        self.send_owned(buffer, to, tag, synchronous(NONBLOCKING))
    }

    /// Starts a receive, which owns the buffer until it ends. Any error comes out of the request.
    #[inline]
    pub fn irecv<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<B> {
        let (context, mut held) = (&self.context, Held::new(buffer, B::IS_INLINE));
        match Inbound::new(context, held.get(), from.into(), tag.into()) {
            Ok(inbound) => {
                let desk = &mut context.progress.enter().desk;
                inbound.post_then(
                    context,
                    desk,
                    #[inline(always)]
                    |desk, flight| Request::new(held, context, desk, flight),
                )
            }
            Err(error) => Request::failed(held, error),
        }
    }

    #[inline]
    fn send_owned<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        to: usize,
        tag: u32,
        mode: SendMode,
    ) -> Request<B> {
        let (context, mut held) = (&self.context, Held::new(buffer, B::IS_INLINE));
        match Outbound::new(context, held.get(), to, tag) {
            Ok(outbound) => {
                let desk = &mut context.progress.enter().desk;
                outbound.post_then(
                    context,
                    desk,
                    mode,
                    #[inline(always)]
                    |desk, flight| Request::new(held, context, desk, flight),
                )
            }
            Err(error) => Request::failed(held, error),
        }
    }

    #[inline(always)]
    fn send_blocking(&self, outbound: Outbound, mode: SendMode) -> Result<Status> {
        let mut entered = self.context.progress.enter();
        outbound.post(&self.context, &mut entered.desk, mode).finish(&self.context, &mut entered)
    }

    #[inline(always)]
    fn recv_blocking(&self, inbound: Inbound) -> Result<Status> {
        let mut entered = self.context.progress.enter();
        inbound.post(&self.context, &mut entered.desk).finish(&self.context, &mut entered)
    }
}
