//! Sends and receives that have been checked and classified, and wait only for the lock.

use rankwire_core::{Envelope, Pattern, SendMode};

use super::Call;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::Desk;
use crate::request::{Flight, abort_on_panic};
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
        Self::of(context, buffer.lend_spread(), to, tag)
    }

    pub fn of(context: &Context, loan: Result<Loan>, to: usize, tag: u32) -> Result<Self> {
        let mut call = Call::send(to, tag);
        let loan = call.explain(context, loan)?;
        call.len = loan.len();
        Ok(Self { call, envelope: call.envelope(context)?, loan })
    }

    /// The buffer must stay, unchanged, until the flight has ended.
    #[inline(always)]
    pub fn post(self, context: &Context, desk: &mut Desk, mode: SendMode) -> Flight {
        let Self { call, envelope, loan } = self;
        if !mode.synchronous
            && !mode.gated
            && loan.is_plain()
            && let Some(route) = desk.send_at_once(envelope, loan.span.bytes(), mode.batchable)
        {
            let peer = context.members.position(envelope.peer).unwrap_or(0);
            return Flight::Ended(Ok(Status::small(peer, envelope.tag, call.len, route)));
        }
        Flight::new(context, call, abort_on_panic(|| desk.send(envelope, loan, mode)))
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
        Self::of(context, buffer.lend_spread_mut(), from, tag)
    }

    pub fn of(context: &Context, loan: Result<Loan>, from: Source, tag: Tag) -> Result<Self> {
        let mut call = Call::receive(from, tag);
        let loan = call.explain(context, loan)?;
        call.len = loan.len();
        Ok(Self { call, pattern: call.pattern(context)?, loan })
    }

    /// The buffer must stay, untouched, until the flight has ended.
    #[inline(always)]
    pub fn post(self, context: &Context, desk: &mut Desk) -> Flight {
        let Self { call, pattern, loan } = self;
        if loan.is_plain()
            && let Some(operation) = desk.engine.receive_briefly(pattern, loan.span)
        {
            return match desk.engine.take_landed(operation) {
                Some(landed) => Flight::Ended(Ok(context.status_of(landed))),
                None => Flight::of_operation(call, operation),
            };
        }
        Flight::new(context, call, abort_on_panic(|| desk.receive(pattern, loan)))
    }
}
