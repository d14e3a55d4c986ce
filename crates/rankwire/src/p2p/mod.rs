//! Point-to-point calls: blocking, and as requests that own their buffers.

mod call;
mod handshake;
mod incoming;
mod persistent;
mod post;
mod probe;
mod scope;
#[cfg(feature = "serde")]
pub(crate) mod values;
mod vectors;

pub(crate) use self::call::{Call, error_of};
pub(crate) use self::handshake::{Handshake, Terms, park_until};
pub use self::incoming::Incoming;
pub(crate) use self::incoming::Interrupted;
pub use self::persistent::Persistent;
pub(crate) use self::post::{BLOCKING, NONBLOCKING, synchronous};
pub use self::probe::{Message, Probed};
pub use self::scope::{Scope, ScopedRequest};
use crate::buffer::{LendMut, through_byte};
use crate::request::Held;
use crate::{Buffer, BufferMut, Communicator, Request, Result, Source, Status, Tag};

impl Communicator {
    /// Sends a buffer, and returns once it may be changed.
    ///
    /// A small message is usually kept for its receiver. A large one waits for the receive, so two
    /// ranks that both send first can deadlock: use [`sendrecv`](Self::sendrecv) or requests.
    #[inline(always)]
    pub fn send(&self, buffer: &(impl Buffer + ?Sized), to: usize, tag: u32) -> Result<Status> {
        self.context.send(&mut buffer.lend_spread(), to, tag, BLOCKING)
    }

    /// As [`send`](Self::send), but returns only after a receive has matched the message.
    pub fn ssend(&self, buffer: &(impl Buffer + ?Sized), to: usize, tag: u32) -> Result<Status> {
        self.context.send(&mut buffer.lend_spread(), to, tag, synchronous(BLOCKING))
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
        if let Some(flag) = buffer.as_bool() {
            let (from, tag) = (from.into(), tag.into());
            return through_byte(flag, |it| self.context.receive(&mut it.lend_mut(), from, tag));
        }
        self.context.receive(&mut buffer.lend_spread_mut(), from.into(), tag.into())
    }

    /// Sends and receives at once, so that a ring of ranks cannot deadlock.
    ///
    /// It returns the status of the receive.
    #[inline(always)]
    pub fn sendrecv(
        &self,
        outgoing: &(impl Buffer + ?Sized),
        to: usize,
        send_tag: u32,
        incoming: &mut (impl BufferMut + ?Sized),
        from: impl Into<Source>,
        receive_tag: impl Into<Tag>,
    ) -> Result<Status> {
        if let Some(flag) = incoming.as_bool() {
            let (from, tag) = (from.into(), receive_tag.into());
            return through_byte(flag, |it| {
                let (mut outgoing, mut incoming) = (outgoing.lend_spread(), it.lend_mut());
                let outbound = self.context.outbound(&mut outgoing, to, send_tag)?;
                self.context.exchange(outbound, self.context.inbound(&mut incoming, from, tag)?)
            });
        }
        let (mut outgoing, mut incoming) = (outgoing.lend_spread(), incoming.lend_spread_mut());
        let outbound = self.context.outbound(&mut outgoing, to, send_tag)?;
        let inbound = self.context.inbound(&mut incoming, from.into(), receive_tag.into())?;
        self.context.exchange(outbound, inbound)
    }

    /// Starts a send, which owns the buffer until it ends. Any error comes out of the request.
    #[inline]
    pub fn isend<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u32) -> Request<B> {
        self.start_send(buffer, to, tag, NONBLOCKING)
    }

    /// As [`isend`](Self::isend), but ends only after a receive has matched the message.
    pub fn issend<B: Buffer + Send + 'static>(&self, buffer: B, to: usize, tag: u32) -> Request<B> {
        self.start_send(buffer, to, tag, synchronous(NONBLOCKING))
    }

    /// Starts a receive, which owns the buffer until it ends. Any error comes out of the request.
    #[inline]
    pub fn irecv<B: BufferMut + Send + 'static>(
        &self,
        mut buffer: B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Request<B> {
        if buffer.as_bool().is_some() {
            let (held, mut loan) = Held::with_bool(buffer, B::as_bool);
            let request_state = self.context.start_receive(&mut loan, from.into(), tag.into());
            return Request::new(held, Some(&self.context), request_state);
        }
        let mut held = Held::new(buffer, B::IS_INLINE);
        let mut loan = held.get().lend_spread_mut();
        let request_state = self.context.start_receive(&mut loan, from.into(), tag.into());
        Request::new(held, Some(&self.context), request_state)
    }

    #[inline(always)]
    fn start_send<B: Buffer + Send>(
        &self,
        buffer: B,
        to: usize,
        tag: u32,
        mode: rankwire_core::SendMode,
    ) -> Request<B> {
        let mut held = Held::new(buffer, B::IS_INLINE);
        let (request_state, has_more) =
            self.context.start_send(&mut held.get().lend_spread(), to, tag, mode);
        Request::new(held, has_more.then_some(&self.context), request_state)
    }
}
