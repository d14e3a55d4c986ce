//! Point-to-point calls: blocking, and as requests that own their buffers.

mod brief;
mod call;
mod persistent;
mod post;
mod probe;
mod scope;
pub mod tickets;
#[cfg(feature = "serde")]
mod values;

use rankwire_core::SendMode;

pub(crate) use self::call::{Call, error_of};
pub use self::persistent::Persistent;
pub(crate) use self::post::{BLOCKING, Inbound, NONBLOCKING, Outbound, synchronous};
pub use self::probe::{Message, Probed};
pub use self::scope::{Scope, ScopedRequest};
use crate::request::{Flight, Held};
use crate::{Buffer, BufferMut, Communicator, Request, Result, Source, Status, Tag};

impl Communicator {
    /// Sends a buffer, and returns once it may be changed.
    ///
    /// A small message is usually kept for its receiver. A large one waits for the receive, so two
    /// ranks that both send first can deadlock: use [`sendrecv`](Self::sendrecv) or requests.
    #[inline(always)]
    pub fn send(&self, buffer: &(impl Buffer + ?Sized), to: usize, tag: u32) -> Result<Status> {
        let loan = buffer.lend_spread();
        match self.context.send_briefly(loan, to, tag, false) {
            Ok(sent) => Ok(sent.status),
            Err(loan) => self.send_blocking(Outbound::of(&self.context, loan, to, tag)?, BLOCKING),
        }
    }

    /// As [`send`](Self::send), but returns only after a receive has matched the message.
    pub fn ssend(&self, buffer: &(impl Buffer + ?Sized), to: usize, tag: u32) -> Result<Status> {
        self.send_blocking(Outbound::new(&self.context, buffer, to, tag)?, synchronous(BLOCKING))
    }

    /// Receives the oldest matching message into the start of a buffer.
    ///
    /// A message that is longer than the buffer fills it, and is an error. Later ones still arrive.
    #[inline(always)]
    pub fn recv(
        &self,
        buffer: &mut (impl BufferMut + ?Sized),
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        let (loan, from, tag) = (buffer.lend_spread_mut(), from.into(), tag.into());
        match self.context.receive_briefly(loan, from, tag) {
            Ok(outcome) => outcome,
            Err(loan) => self.recv_blocking(Inbound::of(&self.context, loan, from, tag)?),
        }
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
        let (context, mut held) = (&self.context, Held::new(buffer, B::IS_INLINE));
        let loan = held.get().lend_spread();
        match context.send_briefly(loan, to, tag, true) {
            Ok(sent) => Request::of_sent(held, context, sent.status, sent.is_held_back),
            Err(loan) => {
                self.isend_in_full(held, Outbound::of(context, loan, to, tag), NONBLOCKING)
            }
        }
    }

    /// As [`isend`](Self::isend), but ends only after a receive has matched the message.
    pub fn issend<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u32) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let outbound = Outbound::new(&self.context, held.get(), to, tag);
        self.isend_in_full(held, outbound, synchronous(NONBLOCKING))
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
        let (loan, from, tag) = (held.get().lend_spread_mut(), from.into(), tag.into());
        match context.post_briefly(loan, from, tag) {
            Ok(running) => Request::of_flight(held, context, Flight::Running(running)),
            Err(loan) => self.irecv_in_full(held, Inbound::of(context, loan, from, tag)),
        }
    }

    #[inline(never)]
    fn isend_in_full<B: Send>(
        &self,
        held: Held<B>,
        outbound: Result<Outbound>,
        mode: SendMode,
    ) -> Request<B> {
        let (context, outbound) = match outbound {
            Ok(outbound) => (&self.context, outbound),
            Err(error) => return Request::failed(held, error),
        };
        let desk = &mut context.progress.enter().desk;
        let flight = outbound.post(context, desk, mode);
        Request::new(held, context, desk, flight)
    }

    #[inline(never)]
    fn irecv_in_full<B: Send>(&self, held: Held<B>, inbound: Result<Inbound>) -> Request<B> {
        let (context, inbound) = match inbound {
            Ok(inbound) => (&self.context, inbound),
            Err(error) => return Request::failed(held, error),
        };
        let desk = &mut context.progress.enter().desk;
        let flight = inbound.post(context, desk);
        Request::new(held, context, desk, flight)
    }

    fn send_blocking(&self, outbound: Outbound, mode: SendMode) -> Result<Status> {
        let mut entered = self.context.progress.enter();
        outbound.post(&self.context, &mut entered.desk, mode).finish(&self.context, &mut entered)
    }

    fn recv_blocking(&self, inbound: Inbound) -> Result<Status> {
        let mut entered = self.context.progress.enter();
        inbound.post(&self.context, &mut entered.desk).finish(&self.context, &mut entered)
    }
}
