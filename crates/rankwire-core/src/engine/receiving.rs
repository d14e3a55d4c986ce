//! The life of a receive until it has matched a message, or never will.

use super::{Audience, Claimed, Engine, Operation, Started, Transfer};
use crate::staging::Lease;
use crate::wire::Grant;
use crate::{Buffer, Envelope, Failure, Pattern, Report, Span};

#[derive(Clone, Copy)]
pub(super) enum Stage<A> {
    Posted(Pattern),
    /// Matched to this message, whose bytes it does not have yet.
    Matched(u32),
    Unpacking(Lease<A>),
    /// Nothing is left but to wait for its holds.
    Moving,
}

pub(super) struct Receive<A> {
    pub transfer: Transfer<A>,
    pub stage: Stage<A>,
    pub inflow: Option<Box<Inflow>>,
}

/// The pieces of a large receive.
pub(super) struct Inflow {
    pub grant: Grant,
    pub ended: u64,
    pub is_queued: bool,
}

impl<A: Copy> Engine<A> {
    /// Posts a receive. A named source must be a rank of the job. If `gated`, the buffer is not
    /// written before [`Self::open_gate`].
    #[inline]
    pub fn receive(&mut self, pattern: Pattern, span: Span<A>, gated: bool) -> Started {
        self.receive_laid_out(pattern, span.into(), gated)
    }

    /// Like [`Self::receive`], into a buffer that may have a layout.
    #[inline]
    pub fn receive_laid_out(
        &mut self,
        pattern: Pattern,
        buffer: Buffer<A>,
        gated: bool,
    ) -> Started {
        if !gated
            && let Some(span) = buffer.contiguous()
            && let Some(operation) = self.receive_briefly(pattern, span)
        {
            return self.take_report(operation).map_or(Started::Pending(operation), Started::Ended);
        }
        self.receive_in_full(pattern, buffer, gated)
    }

    pub(super) fn unmatched_report(&self, pattern: Pattern) -> Report {
        let peer = pattern.source.unwrap_or(0);
        self.blank_report(Envelope { communicator: pattern.communicator, peer, tag: 0 })
    }

    fn receive_in_full(&mut self, pattern: Pattern, buffer: Buffer<A>, gated: bool) -> Started {
        let ready = buffer.contiguous().filter(|_| !gated);
        if let Some(operation) = ready.and_then(|span| self.receive_on_gpu(pattern, &span)) {
            return Started::Pending(operation);
        }
        let mut report = self.unmatched_report(pattern);
        if let Some(failure) = self.obstacle(self.receives.len()) {
            report.fail(failure);
            return Started::Ended(report);
        }
        if let Some(message) = self.unexpected.take(pattern) {
            return self.receive_claimed_laid_out(Claimed(message), buffer, gated);
        }
        if self.can_never_match(pattern) {
            report.fail(Failure::PeerFinalized);
            return Started::Ended(report);
        }
        let id = self.add_receive(Transfer::new(buffer, report, gated), Stage::Posted(pattern));
        self.posted.push(pattern, id);
        Started::Pending(Operation::Receive(id))
    }

    /// The envelope and length of the message that a receive would match now.
    pub fn probe(&mut self, pattern: Pattern) -> Result<Option<(Envelope, usize)>, Failure> {
        if let Some(failure) = self.obstacle(0) {
            return Err(failure);
        }
        match self.unexpected.find(pattern).map(|id| &self.messages[id as usize]) {
            Some(message) => Ok(Some((message.envelope, message.len))),
            None if self.can_never_match(pattern) => Err(Failure::PeerFinalized),
            None => Ok(None),
        }
    }

    /// Takes the message that [`Self::probe`] has just found out of matching.
    pub fn claim(&mut self, pattern: Pattern) -> Option<Claimed> {
        self.unexpected.take(pattern).map(Claimed)
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&mut self, claimed: Claimed, span: Span<A>, gated: bool) -> Started {
        self.receive_claimed_laid_out(claimed, span.into(), gated)
    }

    /// Like [`Self::receive_claimed`], into a buffer that may have a layout.
    pub fn receive_claimed_laid_out(
        &mut self,
        Claimed(message): Claimed,
        buffer: Buffer<A>,
        gated: bool,
    ) -> Started {
        let mut report = self.blank_report(Envelope::default());
        if let Some(failure) = self.obstacle(0) {
            report.fail(failure);
            return Started::Ended(report);
        }
        let peer = self.messages[message as usize].envelope.peer;
        let id = self.add_receive(Transfer::new(buffer, report, gated), Stage::Moving);
        self.pair(id, message);
        self.pump();
        self.after_post(peer, true);
        let operation = Operation::Receive(id);
        self.take_report(operation).map_or(Started::Pending(operation), Started::Ended)
    }

    /// Throws a claimed message away. Its send ends normally.
    pub fn discard(&mut self, Claimed(message): Claimed) {
        if self.obstacle(0).is_none() {
            self.receive_into_nowhere(message);
            self.flush();
        }
    }

    /// Cancels a receive if it has not matched, and says whether it had not.
    pub fn cancel(&mut self, operation: Operation) -> bool {
        matches!(operation, Operation::Receive(id) if self.unpost(id, Failure::Cancelled))
    }

    /// What a receive waits for, if it has not matched.
    pub fn unmatched(&self, operation: Operation) -> Option<Pattern> {
        match operation {
            Operation::Receive(id) => self.receives.unmatched(id),
            Operation::Send(_) => None,
        }
    }

    /// Ends a receive with a failure if it has not matched, and says whether it had not.
    pub(super) fn unpost(&mut self, id: u32, failure: Failure) -> bool {
        let Some(pattern) = self.receives.unmatched(id) else { return false };
        self.expand(id);
        let receive = &mut self.receives[id as usize];
        receive.stage = Stage::Moving;
        receive.transfer.report.fail(failure);
        self.posted.remove(pattern, id);
        self.let_go(Operation::Receive(id));
        true
    }

    #[inline]
    pub(super) fn can_never_match(&self, pattern: Pattern) -> bool {
        pattern.source.is_some_and(|source| self.peers[source as usize].has_finalized)
    }

    #[inline]
    fn add_receive(&mut self, transfer: Transfer<A>, stage: Stage<A>) -> u32 {
        self.unfinished += 1;
        let id = self.receives.insert(Receive { transfer, stage, inflow: None }) as u32;
        self.note_posted(Operation::Receive(id));
        id
    }

    pub(super) fn receive_into_nowhere(&mut self, message: u32) -> u32 {
        let mut transfer =
            Transfer::new(self.nowhere.into(), self.blank_report(Envelope::default()), false);
        transfer.audience = Audience::Nobody;
        let id = self.add_receive(transfer, Stage::Moving);
        self.pair(id, message);
        id
    }

    /// Fits a receive to the message that it matched: afterwards its buffer is the bytes to move.
    #[inline]
    pub(super) fn fit(&mut self, id: u32, envelope: Envelope, len: usize) {
        self.note_matched(Operation::Receive(id));
        let buffer = &mut self.receives[id as usize].transfer.buffer;
        let accepted = len.min(buffer.len());
        buffer.narrow(0, accepted);
        let path =
            self.plan_buffer(envelope.peer, &self.receives[id as usize].transfer.buffer).path;
        let receive = &mut self.receives[id as usize];
        receive.stage = Stage::Moving;
        let transfer = &mut receive.transfer;
        (transfer.report.envelope, transfer.report.len, transfer.report.path) =
            (envelope, len, path);
        if accepted < len {
            transfer.report.fail(Failure::Truncated);
        }
    }

    pub(super) fn pair(&mut self, id: u32, message_id: u32) {
        self.expand(id);
        let message = &mut self.messages[message_id as usize];
        message.receive = Some(id);
        let (envelope, len) = (message.envelope, message.len);
        self.fit(id, envelope, len);
        self.receives[id as usize].stage = Stage::Matched(message_id);
        self.reconsider(message_id);
    }

    pub(super) fn ungate_receive(&mut self, id: u32) {
        let receive = &mut self.receives[id as usize];
        if let Some(Failure::Fault(fault)) = receive.transfer.report.failure.as_deref().cloned() {
            receive.transfer.buffer = self.nowhere.into();
            receive.transfer.report.path.staged = false;
            if self.unpost(id, Failure::Fault(fault)) {
                return;
            }
        }
        if let Stage::Matched(message) = self.receives[id as usize].stage {
            self.reconsider(message);
        }
    }
}
