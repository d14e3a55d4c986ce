//! The short way of host messages. It is tried first, before anything is built that only a message
//! in difficulty needs.

use gpu_attr::{Attributes, MemoryKind};
use rankwire_core::{Envelope, Landed, Operation, Pattern, Route};

use super::Call;
use crate::buffer::{Loan, Span};
use crate::communicator::Context;
use crate::progress::Desk;
use crate::request::Running;
use crate::{Result, Source, Status, Tag};

/// A send that ended as it was posted.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub status: Status,
    /// It waits for the next flush, to share a system call.
    pub is_held_back: bool,
}

/// Ordinary host memory that has been lent. It travels in two registers, unlike a [`Loan`].
#[derive(Clone, Copy)]
pub(super) struct Plain {
    address: usize,
    len: usize,
}

impl Plain {
    /// # Safety
    /// The range is being lent, and no driver knows it.
    #[inline(always)]
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    #[inline(always)]
    fn span(self) -> Span {
        // SAFETY: it is being lent, and has these attributes.
        unsafe { Span::new(self.address, self.len, false, Attributes::HOST) }
    }
}

/// Tries the short way with a loan, which is given back if that cannot be taken.
#[inline(always)]
fn attempt<T>(loan: Result<Loan>, way: impl FnOnce(Plain) -> Option<T>) -> Result<T, Result<Loan>> {
    match loan {
        Ok(loan) if loan.is_plain() && loan.span.attributes().kind() == MemoryKind::Host => {
            let plain = Plain { address: loan.span.address(), len: loan.span.len() };
            // It holds nothing, and dropping it would cost a call.
            std::mem::forget(loan);
            way(plain).ok_or_else(|| Ok(Loan { span: plain.span(), gate: None, spread: None }))
        }
        other => Err(other),
    }
}

impl Context {
    /// Sends a buffer now, if nothing stands in the way.
    #[inline(always)]
    pub(super) fn send_briefly(
        &self,
        loan: Result<Loan>,
        to: usize,
        tag: u32,
        batchable: bool,
    ) -> Result<Sent, Result<Loan>> {
        attempt(
            loan,
            #[inline(always)]
            |plain| {
                let (route, is_held_back) = self.send_plain(plain, to, tag, batchable)?;
                Some(Sent { status: Status::small(to as u32, tag, plain.len, route), is_held_back })
            },
        )
    }

    /// Posts a receive, if it needs no full record. The buffer must stay until it has ended.
    #[inline(always)]
    pub(super) fn post_briefly(
        &self,
        loan: Result<Loan>,
        from: Source,
        tag: Tag,
    ) -> Result<Running, Result<Loan>> {
        attempt(
            loan,
            #[inline(always)]
            |plain| Some(running(self.post_plain(plain, from, tag)?, plain.len, from, tag)),
        )
    }

    /// As [`Self::post_briefly`], and waits for the message.
    #[inline(always)]
    pub(super) fn receive_briefly(
        &self,
        loan: Result<Loan>,
        from: Source,
        tag: Tag,
    ) -> Result<Result<Status>, Result<Loan>> {
        attempt(
            loan,
            #[inline(always)]
            |plain| {
                Some(match self.receive_plain(plain, from, tag)? {
                    Ok(landed) => Ok(self.status_of(landed)),
                    Err(operation) => running(operation, plain.len, from, tag)
                        .wait(self, &mut self.progress.enter()),
                })
            },
        )
    }

    /// The route, and whether the message is held back.
    #[inline(always)]
    pub(super) fn send_plain(
        &self,
        plain: Plain,
        to: usize,
        tag: u32,
        batchable: bool,
    ) -> Option<(Route, bool)> {
        let envelope = Envelope { communicator: self.id, peer: self.members.find(to)?, tag };
        self.progress.with_state(
            #[inline(always)]
            |state| {
                let engine = &mut state.desk.engine;
                let route = engine.send_at_once(envelope, plain.span().bytes(), batchable)?;
                Some((route, engine.has_unflushed()))
            },
        )
    }

    #[inline(always)]
    pub(super) fn post_plain(&self, plain: Plain, from: Source, tag: Tag) -> Option<Operation> {
        self.progress.with_state(
            #[inline(always)]
            |state| self.post_at(&mut state.desk, plain, from, tag),
        )
    }

    /// Posts a receive, and gives its message if that lands within a moment.
    #[inline(always)]
    pub(super) fn receive_plain(
        &self,
        plain: Plain,
        from: Source,
        tag: Tag,
    ) -> Option<Result<Landed, Operation>> {
        self.progress.with_state(
            #[inline(always)]
            |state| {
                let operation = self.post_at(&mut state.desk, plain, from, tag)?;
                self.progress.poll_for_landing(state, operation);
                Some(state.desk.engine.take_landed(operation).ok_or(operation))
            },
        )
    }

    #[inline(always)]
    fn post_at(&self, desk: &mut Desk, plain: Plain, from: Source, tag: Tag) -> Option<Operation> {
        desk.engine.receive_briefly(self.pattern(from, tag)?, plain.span())
    }

    #[inline(always)]
    pub(super) fn pattern(&self, from: Source, tag: Tag) -> Option<Pattern> {
        let source = match from {
            Source::Any => None,
            Source::Rank(rank) => Some(self.members.find(rank)?),
        };
        Some(Pattern { communicator: self.id, source, tag: tag.exact() })
    }
}

#[inline(always)]
pub(super) fn running(operation: Operation, len: usize, from: Source, tag: Tag) -> Running {
    let mut call = Call::receive(from, tag);
    call.len = len;
    Running::new(call, operation)
}
