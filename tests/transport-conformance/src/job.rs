//! Several ranks in one thread, with a record of their events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use rankwire_core::{
    Fragment, Limits, MAX_HEAD, Posted, Reason, Registration, Route, Sink, Span, Token, Transport,
};

use crate::memory::Memory;

/// How long anything may take before it counts as a hang.
const PATIENCE: Duration = Duration::from_secs(20);

/// What one rank's transport has reported.
#[derive(Default)]
pub struct Events {
    /// The packets with their senders, in the order of delivery.
    pub packets: Vec<(usize, Vec<u8>)>,
    /// The length reported for each finished fragment.
    pub fragments: HashMap<Token, usize>,
    /// Whether a peer has been dropped, and so may be reported lost.
    pub expects_loss: bool,
}

impl Events {
    /// The number of events.
    pub fn count(&self) -> usize {
        self.packets.len() + self.fragments.len()
    }
}

impl Sink for Events {
    fn peer_lost(&mut self, peer: usize) {
        assert!(self.expects_loss, "rank {peer} has died");
    }

    fn packet(&mut self, peer: usize, bytes: &[u8]) -> bool {
        self.packets.push((peer, bytes.to_vec()));
        false
    }

    fn fragment_done(&mut self, token: Token, len: usize) {
        assert!(self.fragments.insert(token, len).is_none(), "{token:?} finished twice");
    }

    fn offer_done(&mut self, token: Token, _: Result<Route, Reason>) {
        panic!("{token:?} ended as an offer, but none was made");
    }
}

/// The ranks of a test. Its methods panic on a fault or a hang.
pub struct Job {
    /// Dropped before the memory that they were lent.
    transports: Vec<Option<Box<dyn Transport<Attributes>>>>,
    memory: Memory,
    /// By rank.
    pub events: Vec<Events>,
}

impl Job {
    /// Takes connected transports, in the order of their ranks.
    pub fn new<T: Transport<Attributes> + 'static>(transports: Vec<T>) -> Self {
        Self::of_boxed(transports.into_iter().map(|it| Box::new(it) as _).collect())
    }

    pub(crate) fn of_boxed(transports: Vec<Box<dyn Transport<Attributes>>>) -> Self {
        Self {
            events: transports.iter().map(|_| Events::default()).collect(),
            transports: transports.into_iter().map(Some).collect(),
            memory: Memory::default(),
        }
    }

    /// A rank's transport.
    pub fn rank(&mut self, rank: usize) -> &mut dyn Transport<Attributes> {
        self.parts(rank).0
    }

    /// A rank's transport and its sink.
    pub fn parts(&mut self, rank: usize) -> (&mut dyn Transport<Attributes>, &mut Events) {
        let transport = self.transports[rank].as_deref_mut().expect("the rank has been dropped");
        (transport, &mut self.events[rank])
    }

    /// The limits of rank 0.
    pub fn limits(&mut self) -> Limits {
        self.rank(0).limits()
    }

    /// Drops a rank's transport.
    pub fn end(&mut self, rank: usize) {
        self.transports[rank] = None;
    }

    /// Polls one rank once, and returns whether anything moved.
    pub fn poll(&mut self, rank: usize) -> bool {
        let (transport, events) = self.parts(rank);
        let before = events.count();
        let moved = transport.poll(events).unwrap_or_else(|fault| panic!("rank {rank}: {fault}"));
        assert!(moved || events.count() == before, "a poll with events said that nothing moved");
        moved
    }

    /// Polls every rank that is left once, and returns whether anything moved.
    pub fn poll_all(&mut self) -> bool {
        let mut moved = false;
        for rank in 0..self.transports.len() {
            moved |= self.transports[rank].is_some() && self.poll(rank);
        }
        moved
    }

    /// Repeats `step` until it returns true, and polls nothing itself.
    pub fn repeat_until(&mut self, what: &str, mut step: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !step(self) {
            assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
            std::thread::yield_now();
        }
    }

    /// Polls all ranks until `holds`.
    pub fn poll_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        self.repeat_until(what, |job| {
            holds(job) || {
                job.poll_all();
                false
            }
        });
    }

    /// Polls all ranks until nothing has moved for a while.
    pub fn settle(&mut self) {
        let mut quiet = 0;
        self.repeat_until("nothing moves", |job| {
            quiet = if job.poll_all() { 0 } else { quiet + 1 };
            quiet == 50
        });
    }

    /// Offers one packet, split into as long a head as is allowed and a payload.
    pub fn try_send(&mut self, from: usize, to: usize, bytes: &[u8]) -> Posted {
        let (head, payload) = bytes.split_at(bytes.len().min(MAX_HEAD));
        self.rank(from).send_packet(to, head, payload).unwrap()
    }

    /// Polls until a packet is taken.
    pub fn send(&mut self, from: usize, to: usize, bytes: &[u8]) {
        self.poll_until("a packet is taken", |job| job.try_send(from, to, bytes) == Posted::Taken);
    }

    /// Waits for just these packets at `to`, all from `from`, and clears its record of them.
    pub fn expect_packets(&mut self, from: usize, to: usize, expected: &[Vec<u8>]) {
        self.poll_until("all packets come", |job| job.events[to].packets.len() >= expected.len());
        let packets = std::mem::take(&mut self.events[to].packets);
        assert_eq!(packets.len(), expected.len(), "the number of packets");
        for (index, ((sender, bytes), expected)) in packets.iter().zip(expected).enumerate() {
            assert_eq!((*sender, bytes.len()), (from, expected.len()), "packet {index}");
            assert!(bytes == expected, "packet {index}, of {} bytes, differs", bytes.len());
        }
    }

    /// Sends a packet each way, so that two ranks are connected, and lets all come to rest.
    pub fn greet(&mut self, a: usize, b: usize) {
        for (from, to) in [(a, b), (b, a)] {
            self.send(from, to, b"hello");
            self.expect_packets(from, to, &[b"hello".to_vec()]);
        }
        self.settle();
    }

    /// Host memory that lasts as long as the job.
    pub(crate) fn lend(&mut self, bytes: Vec<u8>) -> Span<Attributes> {
        // SAFETY: tests use a span only while they have its job, whose transports go first.
        unsafe { self.memory.lend(bytes) }
    }

    /// New host memory, registered with a rank.
    pub(crate) fn registered(&mut self, rank: usize, bytes: Vec<u8>, writable: bool) -> Registered {
        let span = self.lend(bytes);
        let registration = self.rank(rank).register(span, writable).expect("host memory is taken");
        (span, registration)
    }

    /// Polls until the receiving half of a fragment is taken.
    pub fn receive_fragment(&mut self, rank: usize, fragment: Fragment<Attributes>) {
        self.poll_until("a receive is taken", |job| {
            job.rank(rank).receive_fragment(fragment).unwrap() == Posted::Taken
        });
    }

    /// Polls until the sending half of a fragment is taken.
    pub fn send_fragment(&mut self, rank: usize, fragment: Fragment<Attributes>) {
        self.poll_until("a send is taken", |job| {
            job.rank(rank).send_fragment(fragment).unwrap() == Posted::Taken
        });
    }

    /// Polls until a fragment has finished, and takes its length out of the record.
    pub fn wait_fragment(&mut self, rank: usize, token: Token) -> usize {
        self.poll_until("a fragment finishes", |job| {
            job.events[rank].fragments.contains_key(&token)
        });
        self.events[rank].fragments.remove(&token).expect("seen above")
    }
}

/// A span and its registration.
pub(crate) type Registered = (Span<Attributes>, Registration);
