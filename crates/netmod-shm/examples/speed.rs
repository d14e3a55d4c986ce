//! Times the bare transport between two processes, on each of its ways for host memory.
//! The crate's thresholds come from this table. Name ways to run only those:
//!
//! ```text
//! cargo run --release -p netmod-shm --example speed [packet] [fragment] [offer] [shared]
//! ```

use std::hint::spin_loop;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gpu_attr::Attributes;
use netmod_shm::{Config, Endpoint, SharedBuffer, ShmTransport};
use rankwire_core::{Fragment, Offer, Posted, Reason, Registration, Route, Sink, Token, Transport};

type Span = rankwire_core::Span<Attributes>;

const ARENA: usize = 64 << 20;
const ROUNDS: usize = 9;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Packet,
    Fragment,
    Offer,
}

/// The first word of a packet's head.
const DATA: u64 = 0;
const ANNOUNCE: u64 = 1;
const CLEAR: u64 = 2;

struct Events {
    incoming: Span,
    size: usize,
    /// Messages that have ended, in either direction.
    ended: usize,
    notes: Vec<(u64, usize, u64)>,
}

impl Sink for Events {
    fn peer_lost(&mut self, peer: usize) {
        panic!("rank {peer} has died");
    }

    fn packet(&mut self, _peer: usize, bytes: &[u8]) -> bool {
        let word = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap());
        let (kind, index) = (word(0) & 0xff, word(0) as usize >> 8);
        if kind == DATA {
            self.incoming.part(index * self.size, bytes.len() - 16).write(&bytes[16..]);
            self.ended += 1;
        } else {
            self.notes.push((kind, index, word(8)));
        }
        false
    }

    fn fragment_done(&mut self, _token: Token, _len: usize) {
        self.ended += 1;
    }

    fn offer_done(&mut self, _token: Token, verdict: Result<Route, Reason>) {
        verdict.expect("the offer was refused");
        self.ended += 1;
    }
}

struct Rank {
    /// Locked for each call, as the engine's is.
    transport: Mutex<ShmTransport>,
    peer: usize,
    way: Way,
    outgoing: Span,
    events: Events,
    awaited: usize,
}

impl Rank {
    fn packet(&mut self, kind: u64, index: usize, word: u64, payload: &[u8]) {
        let head = [kind | (index as u64) << 8, word].map(u64::to_ne_bytes);
        let mut transport = self.transport.lock().unwrap();
        while transport.send_packet(self.peer, head.as_flattened(), payload) == Ok(Posted::Busy) {
            transport.poll(&mut self.events).unwrap();
        }
    }

    fn send(&mut self, index: usize) {
        let span = self.outgoing.part(index * self.events.size, self.events.size);
        let word = match self.way {
            Way::Packet => return self.packet(DATA, index, 0, span.bytes()),
            Way::Fragment => 0,
            Way::Offer => {
                self.transport.lock().unwrap().offer(self.peer, span.into(), Token(0)).unwrap().0
            }
        };
        self.packet(ANNOUNCE, index, word, &[]);
        self.awaited += 1;
    }

    fn answer(&mut self, kind: u64, index: usize, offer: u64) {
        let buffer = if kind == CLEAR { self.outgoing } else { self.events.incoming };
        let span = buffer.part(index * self.events.size, self.events.size);
        let (peer, token) = (self.peer, Token(0));
        let fragment =
            Fragment { peer, lane: index as u64, span, registration: Registration(0), token };
        let transport = self.transport.get_mut().unwrap();
        match (kind, offer) {
            (CLEAR, _) => assert_eq!(transport.send_fragment(fragment), Ok(Posted::Taken)),
            (_, 0) => {
                assert_eq!(transport.receive_fragment(fragment), Ok(Posted::Taken));
                self.packet(CLEAR, index, 0, &[]);
            }
            _ => transport.accept(peer, Offer(offer), span.into(), token).unwrap(),
        }
    }

    /// Waits for the sends and for `receives` messages.
    fn wait(&mut self, receives: usize) {
        self.awaited += receives;
        while self.events.ended < self.awaited {
            if !self.transport.lock().unwrap().poll(&mut self.events).unwrap() {
                spin_loop();
            }
            while !self.events.notes.is_empty() {
                let (kind, index, offer) = self.events.notes.remove(0);
                self.answer(kind, index, offer);
            }
        }
    }

    fn ping_pong(&mut self) {
        self.wait(1 - self.peer);
        self.send(0);
        self.wait(self.peer);
    }

    fn stream(&mut self, window: usize) {
        if self.peer == 1 {
            (0..window).for_each(|index| self.send(index));
            self.wait(1);
        } else {
            self.wait(window);
            self.packet(DATA, 0, 0, &[]);
        }
    }

    fn median(&mut self, steps: usize, step: impl Fn(&mut Self)) -> Duration {
        let mut rounds = [Duration::ZERO; ROUNDS].map(|_| {
            let start = Instant::now();
            (0..steps).for_each(|_| step(self));
            start.elapsed() / steps as u32
        });
        rounds.sort();
        rounds[ROUNDS / 2]
    }

    fn row(&mut self, name: &str, size: usize, socket: &mut UnixStream) {
        self.events.size = size;
        socket.write_all(&[0]).unwrap();
        socket.read_exact(&mut [0]).unwrap();
        let (window, steps) = ((ARENA / size).min(64), ((16 << 20) / (size + 4096)).max(1));
        let latency = self.median(steps, Self::ping_pong).as_secs_f64() / 2.0;
        let each = self.median(steps.div_ceil(16), |rank| rank.stream(window)) / window as u32;
        if self.peer == 1 {
            let rate = 1.0 / each.as_secs_f64();
            let (micros, millions, gigabytes) =
                (latency * 1e6, rate / 1e6, rate * size as f64 / 1e9);
            println!("{name:8}{size:9} B {micros:9.2} us {millions:7.2} M/s {gigabytes:6.2} GB/s");
        }
    }
}

fn lend(buffer: &'static mut [u8]) -> Span {
    buffer.fill(1);
    let start = buffer.as_mut_ptr().expose_provenance().next_multiple_of(4096);
    // SAFETY: the buffer is a page longer than the span, lives for ever and has no other user.
    unsafe { Span::new(start, ARENA, false, Attributes::HOST) }
}

fn main() {
    let (first, second) = UnixStream::pair().unwrap();
    // SAFETY: the process has one thread.
    let rank = usize::from(unsafe { libc::fork() } == 0);
    let mut socket = if rank == 0 { first } else { second };
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let mut own = rustix::thread::CpuSet::new();
    own.set((0..1024).filter(|&cpu| allowed.is_set(cpu)).nth(rank).expect("two cores"));
    rustix::thread::sched_setaffinity(None, &own).unwrap();

    let endpoint = Endpoint::open(rank, 2, &Config::default()).unwrap();
    let mut address = endpoint.address();
    socket.write_all(&address).unwrap();
    socket.read_exact(&mut address).unwrap();
    let transport = endpoint.connect(&[Some(address.clone()), Some(address)]).unwrap();
    let plain = [(); 2].map(|()| lend(vec![0; ARENA + 4096].leak()));
    let shared = [(); 2]
        .map(|()| lend(&mut Box::leak(Box::new(SharedBuffer::new(ARENA + 4096).unwrap()))[..]));
    let events = Events { incoming: plain[1], size: 0, ended: 0, notes: Vec::new() };
    let transport = Mutex::new(transport);
    let (peer, way, outgoing) = (1 - rank, Way::Packet, plain[0]);
    let mut rank = Rank { transport, peer, way, outgoing, events, awaited: 0 };

    let large = [32 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20];
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    for (name, way, sizes, buffers) in [
        ("packet", Way::Packet, [8, 256, 4096, 16 << 10, 32 << 10], plain),
        ("fragment", Way::Fragment, large, plain),
        ("offer", Way::Offer, large, plain),
        ("shared", Way::Offer, large, shared),
    ] {
        if wanted.is_empty() || wanted.iter().any(|it| it == name) {
            (rank.way, rank.outgoing, rank.events.incoming) = (way, buffers[0], buffers[1]);
            sizes.into_iter().for_each(|size| rank.row(name, size, &mut socket));
        }
    }
}
