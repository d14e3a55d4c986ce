//! Posts a window's messages, and keeps the host memory that they use until they have ended.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use crate::{Buffer, Engine, Envelope, Pattern, Report, RequestId, SendMode, Span, Started};

/// More of a window's messages follow, so a transport may hold one back until the next flush.
const BATCHED: SendMode = SendMode { synchronous: false, gated: false, batchable: true };

/// Bytes of ours as a span. Whoever posts that keeps them until the request has ended.
#[inline]
pub(super) fn lend<A: Copy>(bytes: &mut Vec<u8>, engine: &Engine<A>) -> Span<A> {
    // SAFETY: it is host memory, which a `Messages` keeps, and leaks if it is dropped too early.
    unsafe { Span::new(bytes.as_mut_ptr().expose_provenance(), bytes.len(), false, engine.host()) }
}

/// Messages that are under way, oldest first, each with what its owner notes of it.
pub(super) struct Messages<T> {
    communicator: u32,
    pending: VecDeque<(RequestId, T, Vec<u8>)>,
    /// The request to resume as each ends.
    parent: Option<RequestId>,
}

impl<T> Messages<T> {
    pub fn new(communicator: u32, parent: Option<RequestId>) -> Self {
        Self { communicator, pending: VecDeque::new(), parent }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Sends a buffer that outlives the message.
    #[inline]
    pub fn send<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        (peer, tag): (u32, u32),
        from: &Buffer<A>,
        note: T,
    ) -> bool {
        match engine.send(Envelope { communicator: self.communicator, peer, tag }, from, BATCHED) {
            Started::Request(id) => self.track(engine, id, note),
            Started::Sent(_) => return false,
        }
        true
    }

    /// Sends bytes, and leaves `bytes` empty.
    #[inline]
    pub fn send_bytes<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        to: (u32, u32),
        bytes: &mut Vec<u8>,
        note: T,
    ) {
        let from = lend(bytes, engine).into();
        if self.send(engine, to, &from, note) {
            self.keep(std::mem::take(bytes));
        }
        bytes.clear();
    }

    /// Receives into a buffer that outlives the message.
    #[inline]
    pub fn receive<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        (peer, tag): (u32, u32),
        to: &Buffer<A>,
        note: T,
    ) {
        let pattern =
            Pattern { communicator: self.communicator, source: Some(peer), tag: Some(tag) };
        let id = engine.receive(pattern, to, false);
        self.track(engine, id, note);
    }

    /// Receives `len` bytes, which [`Self::pop`] gives.
    pub fn receive_bytes<A: Copy>(
        &mut self,
        engine: &mut Engine<A>,
        from: (u32, u32),
        mut bytes: Vec<u8>,
        len: usize,
        note: T,
    ) {
        bytes.resize(len, 0);
        let to = lend(&mut bytes, engine).into();
        self.receive(engine, from, &to, note);
        self.keep(bytes);
    }

    pub fn track<A: Copy>(&mut self, engine: &mut Engine<A>, id: RequestId, note: T) {
        self.parent.into_iter().for_each(|parent| engine.resume_at_end(id, parent));
        self.pending.push_back((id, note, Vec::new()));
    }

    fn keep(&mut self, bytes: Vec<u8>) {
        self.pending.back_mut().expect("it has just been posted").2 = bytes;
    }

    /// Forgets the oldest message if it has ended, and gives its report, its note and its bytes.
    #[inline]
    pub fn pop<A: Copy>(&mut self, engine: &mut Engine<A>) -> Option<(Report, T, Vec<u8>)> {
        let report = engine.take_report(self.pending.front()?.0)?;
        self.pending.pop_front().map(|(_, note, bytes)| (report, note, bytes))
    }
}

impl<T> Drop for Messages<T> {
    fn drop(&mut self) {
        self.pending.drain(..).for_each(|(_, _, bytes)| std::mem::forget(bytes));
    }
}
