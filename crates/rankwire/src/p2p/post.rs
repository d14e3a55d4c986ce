//! Sends and receives that have been checked and classified, and wait only for the lock.

use rankwire_core::{Envelope, Pattern, SendMode};

use super::Call;
use crate::buffer::Loan;
use crate::communicator::Context;
use crate::progress::Desk;
use crate::request::Flight;
use crate::{Buffer, BufferMut, Result, Source, Tag};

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
        let loan = call.explain(context, buffer.lend())?;
        call.len = loan.len();
        Ok(Self { call, envelope: call.envelope(context)?, loan })
    }

    /// The buffer must stay, unchanged, until the flight has ended.
    #[inline(always)]
    pub fn post(self, context: &Context, desk: &mut Desk, mode: SendMode) -> Flight {
        Flight::new(context, self.call, desk.send(self.envelope, self.loan, mode))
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
        let loan = call.explain(context, buffer.lend_mut())?;
        call.len = loan.len();
        Ok(Self { call, pattern: call.pattern(context)?, loan })
    }

    /// The buffer must stay, untouched, until the flight has ended.
    #[inline(always)]
    pub fn post(self, context: &Context, desk: &mut Desk) -> Flight {
        Flight::new(context, self.call, desk.receive(self.pattern, self.loan))
    }
}
