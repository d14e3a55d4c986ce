//! Carries out the operations that origins ask of this rank's window.

use rustc_hash::FxHashMap;

use super::record::{Record, Verb, verdict};
use super::scratch::Messages;
use super::update::Accumulate;
use super::{Lock, Place, Update, tag};
use crate::{Buffer, Engine, Pattern, RequestId, Span};

/// With this many messages of one origin's under way, its next records wait.
const MOST_PENDING: usize = 256;
/// The most messages of records that one origin has read in one turn.
const MESSAGES_PER_TURN: usize = 16;

/// A rank's own window, as its [`Target`] needs it.
pub trait Exposed<A> {
    /// Those bytes, if all of them are exposed.
    fn locate(&self, place: &Place) -> Option<Buffer<A>>;

    /// Takes a lock for an origin, unless another's stands in the way.
    fn try_lock(&mut self, lock: Lock) -> bool;

    /// Releases such a lock.
    fn unlock(&mut self, lock: Lock);

    /// Counts a signal.
    fn signal(&mut self);

    /// Updates host memory that stands for `place`, atomically for each element. Returns false,
    /// with nothing changed, if the rule is unknown.
    fn update(
        &mut self,
        place: &Place,
        memory: &Buffer<A>,
        update: Update,
        operand: &[u8],
        old: Option<&mut [u8]>,
    ) -> bool;

    /// Room for an operand on the GPU of `memory`, if a kernel should make this update.
    fn room_on_gpu(&mut self, memory: &Span<A>, update: Update) -> Option<Span<A>>;

    /// Runs that kernel, once the operand is there, and says whether it has ended well. It is
    /// called until it gives an answer, and then takes the room back. Without `memory` it only
    /// does the latter.
    fn run_kernel(&mut self, memory: Option<Span<A>>, update: Update) -> Option<bool>;
}

/// What a target that has work left waits for, from the least urgent to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    /// Messages, which resume its request.
    Messages,
    /// A lock or a kernel, which nothing announces.
    Polling,
    /// Only its next turn.
    Nothing,
}

/// What one origin has asked for.
pub(super) struct Client<A> {
    pub peer: u32,
    /// The records in hand, and how many of their bytes have been dealt with.
    records: Vec<u8>,
    done: usize,
    incoming: Messages<()>,
    pub messages: Messages<()>,
    accumulate: Option<Box<Accumulate<A>>>,
    /// What the next flush will answer.
    pub verdict: usize,
    is_listed: bool,
}

/// Serves one window.
pub struct Target<A> {
    communicator: u32,
    /// This rank, and the request that the engine resumes when there is news.
    own: u32,
    request: RequestId,
    clients: FxHashMap<u32, Client<A>>,
    /// The origins that may have work here.
    busy: Vec<u32>,
    /// The origin whose accumulate has device memory to itself.
    updating: Option<u32>,
    is_closing: bool,
}

/// What a client borrows for its turn.
pub(super) struct Turn<'a, A, E> {
    pub engine: &'a mut Engine<A>,
    pub window: &'a mut E,
    pub updating: &'a mut Option<u32>,
    pub communicator: u32,
    pub own: u32,
    pub request: RequestId,
}

impl<A: Copy> Target<A> {
    /// Starts to serve the window's own communicator. `request` is resumed whenever there is news.
    pub fn new(engine: &mut Engine<A>, communicator: u32, own: u32, request: RequestId) -> Self {
        engine.serve(communicator, request);
        let (clients, busy) = Default::default();
        Self { communicator, own, request, clients, busy, updating: None, is_closing: false }
    }

    /// Takes no further records. It must be advanced until it has no work left.
    pub fn close(&mut self, engine: &mut Engine<A>) {
        engine.stop_serving(self.communicator);
        self.is_closing = true;
    }

    /// Does what can be done. `None` if no work is left.
    pub fn advance(
        &mut self,
        engine: &mut Engine<A>,
        window: &mut impl Exposed<A>,
    ) -> Option<Wait> {
        let Self { communicator, own, request, is_closing, .. } = *self;
        while let Some(peer) = engine.next_caller(communicator) {
            let client = self
                .clients
                .entry(peer)
                .or_insert_with(|| Client::new(peer, communicator, request));
            if !std::mem::replace(&mut client.is_listed, true) {
                self.busy.push(peer);
            }
        }
        let turn =
            &mut Turn { engine, window, updating: &mut self.updating, communicator, own, request };
        let mut most_urgent = None;
        self.busy.retain(|peer| {
            let client = self.clients.get_mut(peer).expect("a busy origin has a client");
            let wait = client.take_turn(turn, is_closing);
            (most_urgent, client.is_listed) = (most_urgent.max(wait), wait.is_some());
            client.is_listed
        });
        if engine.has_unflushed() {
            engine.flush();
        }
        most_urgent
    }
}

impl<A: Copy> Client<A> {
    fn new(peer: u32, communicator: u32, request: RequestId) -> Self {
        let [incoming, messages] = [(); 2].map(|()| Messages::new(communicator, Some(request)));
        let (records, accumulate, verdict) = (Vec::new(), None, verdict::DONE);
        Self { peer, records, done: 0, incoming, messages, accumulate, verdict, is_listed: false }
    }

    /// Forgets the messages that have ended, and says whether that was all.
    #[inline]
    fn settle(&mut self, engine: &mut Engine<A>) -> bool {
        while let Some((report, (), _)) = self.messages.pop(engine) {
            if report.failure.is_some() {
                self.fail(verdict::FAILED);
            }
        }
        self.messages.is_empty()
    }

    pub fn fail(&mut self, verdict: usize) {
        if self.verdict == verdict::DONE {
            self.verdict = verdict;
        }
    }

    fn take_turn(
        &mut self,
        turn: &mut Turn<'_, A, impl Exposed<A>>,
        is_closing: bool,
    ) -> Option<Wait> {
        for _ in 0..MESSAGES_PER_TURN {
            if let Some(wait) = self.read_records(turn, is_closing) {
                return Some(wait);
            }
            if self.incoming.is_empty() {
                let (source, tag) = (Some(self.peer), Some(tag::RECORDS));
                let pattern = Pattern { communicator: turn.communicator, source, tag };
                let Some(Ok(Some((_, len)))) = (!is_closing).then(|| turn.engine.probe(pattern))
                else {
                    return (!self.settle(turn.engine)).then_some(Wait::Messages);
                };
                let room = std::mem::take(&mut self.records);
                self.incoming.receive_bytes(turn.engine, (self.peer, tag::RECORDS), room, len, ());
            }
            let Some((report, (), records)) = self.incoming.pop(turn.engine) else {
                return Some(Wait::Messages);
            };
            self.done = if report.failure.is_some() { records.len() } else { 0 };
            self.records = records;
        }
        Some(Wait::Nothing)
    }

    /// Deals with the records in hand, unless one has to wait.
    #[inline]
    fn read_records(
        &mut self,
        turn: &mut Turn<'_, A, impl Exposed<A>>,
        is_closing: bool,
    ) -> Option<Wait> {
        let records = std::mem::take(&mut self.records);
        let mut rest = records.get(self.done..).unwrap_or_default();
        let wait = loop {
            if let Some(mut accumulate) = self.accumulate.take()
                && let Some(wait) = accumulate.advance(self, turn)
            {
                self.accumulate = Some(accumulate);
                break Some(wait);
            }
            if rest.is_empty() || is_closing {
                self.done = records.len();
                break None;
            }
            let Some(record) = Record::read(&mut rest) else {
                self.fail(verdict::FAILED);
                rest = &[];
                continue;
            };
            match self.carry_out(record, turn) {
                None => self.done = records.len() - rest.len(),
                wait => break wait,
            }
        };
        self.records = records;
        wait
    }

    /// Starts what a record asks for, or says why it must be tried again.
    #[inline]
    fn carry_out(
        &mut self,
        record: Record<'_>,
        turn: &mut Turn<'_, A, impl Exposed<A>>,
    ) -> Option<Wait> {
        let (peer, engine) = (self.peer, &mut *turn.engine);
        let must_settle = matches!(record.verb, Verb::Flush(_) | Verb::Signal);
        if (must_settle || self.messages.len() >= MOST_PENDING)
            && !self.settle(engine)
            && (must_settle || self.messages.len() >= MOST_PENDING)
        {
            return Some(Wait::Messages);
        }
        match record.verb {
            Verb::Lock(lock) => return (!turn.window.try_lock(lock)).then_some(Wait::Polling),
            Verb::Signal => turn.window.signal(),
            Verb::Flush(lock) => {
                lock.into_iter().for_each(|lock| turn.window.unlock(lock));
                let mut answer = vec![0; std::mem::replace(&mut self.verdict, verdict::DONE)];
                self.messages.send_bytes(engine, (peer, tag::ANSWER), &mut answer, ());
            }
            verb => match (turn.window.locate(&record.place), record.inline) {
                (None, _) => self.refuse(engine, &record),
                (Some(from), _) if verb == Verb::Get => {
                    self.messages.send(engine, (peer, tag::ANSWER), &from, ());
                }
                (Some(memory), inline) => match verb {
                    Verb::Accumulate(update, fetches) => {
                        self.accumulate =
                            Accumulate::start(self, turn, record, memory, (update, fetches));
                    }
                    _ => turn.land(&mut self.messages, peer, inline, &memory),
                },
            },
        }
        None
    }

    /// Throws away the data of an operation outside the window, and answers it with nothing.
    #[cold]
    fn refuse(&mut self, engine: &mut Engine<A>, record: &Record<'_>) {
        let nothing = Span::empty(engine.host()).into();
        if record.inline.is_none() {
            self.messages.receive(engine, (self.peer, tag::DATA), &nothing, ());
        }
        let is_answered = matches!(record.verb, Verb::Get | Verb::Accumulate(_, true));
        if is_answered {
            self.messages.send(engine, (self.peer, tag::ANSWER), &nothing, ());
        }
        if !is_answered || record.inline.is_none() {
            // The verdict waits for the message that is thrown away, which ends as too long.
            self.verdict = verdict::OUTSIDE;
        }
    }
}

impl<A: Copy, E> Turn<'_, A, E> {
    /// Brings a record's data to `to`, now or by messages.
    #[inline]
    pub fn land(
        &mut self,
        messages: &mut Messages<()>,
        peer: u32,
        inline: Option<&[u8]>,
        to: &Buffer<A>,
    ) {
        match inline {
            None => messages.receive(self.engine, (peer, tag::DATA), to, ()),
            Some(bytes) if !to.is_device() => to.unpack(0, bytes),
            Some(bytes) => self.store(messages, &mut bytes.to_vec(), to),
        }
    }

    /// Copies bytes into memory of any kind, as a message to this rank.
    pub fn store(&mut self, messages: &mut Messages<()>, bytes: &mut Vec<u8>, to: &Buffer<A>) {
        messages.receive(self.engine, (self.own, tag::COPY), to, ());
        messages.send_bytes(self.engine, (self.own, tag::COPY), bytes, ());
    }
}
