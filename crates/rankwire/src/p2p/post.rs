//! Sends and receives that have been checked and classified, and wait only for the lock.

use rankwire_core::{Envelope, Pattern, SendMode};

use super::Call;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::Desk;
use crate::request::Flight;
use crate::{Buffer, BufferMut, Result, Source, Status, Tag};

pub(crate) const BLOCKING: SendMode =
    SendMode { synchronous: false, gated: false, batchable: false };
pub(crate) const NONBLOCKING: SendMode = SendMode { batchable: true, ..BLOCKING };

pub(crate) const fn synchronous(mode: SendMode) -> SendMode {
    SendMode { synchronous: true, ..mode }
}

pub(crate) struct Outbound {
    pub call: Call,
    pub envelope: Envelope,
    pub loan: Loan,
}

impl Outbound {
    #[inline(always)]
    pub fn new(
        context: &Context,
        buffer: &(impl Buffer + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<Self> {
        let mut call = Call::send(to, tag);
        let loan = call.explain(context, buffer.lend_spread())?;
        call.len = loan.len();
        Ok(Self { call, envelope: call.envelope(context)?, loan })
    }

    /// The buffer must stay, unchanged, until the flight has ended.
    #[inline(always)]
    pub fn post(self, context: &Context, desk: &mut Desk, mode: SendMode) -> Flight {
        self.post_then(context, desk, mode, |_, flight| flight)
    }

    /// As [`Self::post`]. The short way gets its own copy of `then`, so that the flight is made
    /// where it is kept.
    #[inline(always)]
    pub fn post_then<R>(
        self,
        context: &Context,
        desk: &mut Desk,
        mode: SendMode,
        then: impl FnOnce(&Desk, Flight) -> R,
    ) -> R {
        let Self { call, envelope, loan } = self;
        if !mode.synchronous
            && !mode.gated
            && loan.is_plain()
            && let Some(route) = desk.send_at_once(envelope, loan.span.bytes(), mode.batchable)
        {
            let peer = context.members.position(envelope.peer).unwrap_or(0);
            return then(
                desk,
                Flight::Ended(Ok(Status::small(peer, envelope.tag, call.len, route))),
            );
        }
        let flight = Flight::new(context, call, desk.send(envelope, loan, mode));
        then(desk, flight)
    }
}

pub(crate) struct Inbound {
    pub call: Call,
    pub pattern: Pattern,
    pub loan: Loan,
}

impl Inbound {
    #[inline(always)]
    pub fn new(
        context: &Context,
        buffer: &mut (impl BufferMut + ?Sized),
        from: Source,
        tag: Tag,
    ) -> Result<Self> {
        let mut call = Call::receive(from, tag);
        let loan = call.explain(context, buffer.lend_spread_mut())?;
        call.len = loan.len();
        Ok(Self { call, pattern: call.pattern(context)?, loan })
    }

    /// The buffer must stay, untouched, until the flight has ended.
    #[inline(always)]
    pub fn post(self, context: &Context, desk: &mut Desk) -> Flight {
        self.post_then(context, desk, |_, flight| flight)
    }

    /// As [`Outbound::post_then`].
    #[inline(always)]
    pub fn post_then<R>(
        self,
        context: &Context,
        desk: &mut Desk,
        then: impl FnOnce(&Desk, Flight) -> R,
    ) -> R {
        let Self { call, pattern, loan } = self;
        if loan.is_plain()
            && let Some(operation) = desk.engine.receive_briefly(pattern, loan.span)
        {
            return then(desk, Flight::of_operation(call, operation));
        }
        let flight = Flight::new(context, call, desk.receive(pattern, loan));
        then(desk, flight)
    }
}
