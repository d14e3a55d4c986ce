//! Runs one function on several ranks, as processes or as threads of a child process.
//!
//! Ranks keep in step over sockets to the test, so a transport is polled only when a test says so.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use libtest_mimic::Failed;
use netmod_shm::{Config, Endpoint, ShmTransport};
use rankwire_core::{Fault, Offer, Posted, Reason, Route, Sink, Sleep, Token, Transport};
use rustix::event::{PollFd, PollFlags, Timespec};

pub type Span = rankwire_core::Span<gpu_attr::Attributes>;
pub type Verdict = Result<Route, Reason>;

/// Tells a child its test's name and its rank, or `threads`.
pub const ROLE: &str = "SHM_TEST_ROLE";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub body: fn(&mut Rank),
    pub size: usize,
    pub as_threads: bool,
    pub environment: Vec<(&'static str, String)>,
    pub is_skipped: bool,
}

impl Case {
    pub fn new(name: &str, size: usize, body: fn(&mut Rank)) -> Self {
        let name = name.replace(' ', "");
        Self { name, body, size, as_threads: false, environment: Vec::new(), is_skipped: false }
    }

    pub fn threads(self) -> Self {
        Self { name: format!("{}::threads", self.name), as_threads: true, ..self }
    }

    /// The test's side.
    pub fn run(&self) -> Result<(), Failed> {
        let spawn = |role: String, input: Stdio| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.env(ROLE, format!("{} {role}", self.name)).envs(self.environment.clone());
            command.stdin(input).spawn().unwrap()
        };
        let (mut children, mut sockets): (Vec<Child>, Vec<_>) = Default::default();
        if self.as_threads {
            children.push(spawn("threads".to_owned(), Stdio::null()));
        }
        for rank in (0..self.size).filter(|_| !self.as_threads) {
            let (near, far) = UnixStream::pair().unwrap();
            children.push(spawn(rank.to_string(), OwnedFd::from(far).into()));
            sockets.push(near);
        }
        relay(sockets);
        let deadline = Instant::now() + PATIENCE;
        let statuses = children.iter_mut().map(|child| {
            while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
            let _ = child.kill();
            child.wait().unwrap()
        });
        let failed: Vec<_> = statuses.enumerate().filter(|(_, it)| !it.success()).collect();
        if failed.is_empty() { Ok(()) } else { Err(format!("processes failed: {failed:?}").into()) }
    }

    /// The child's side.
    pub fn play(&self, role: &str) {
        let play = |rank, socket| {
            let (transport, events) = (None, Events::default());
            let is_thread = self.as_threads;
            (self.body)(&mut Rank { rank, size: self.size, is_thread, socket, transport, events });
        };
        if let Ok(rank) = role.parse() {
            return play(rank, std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        }
        std::thread::scope(|scope| {
            let start = |rank| {
                let (near, far) = UnixStream::pair().unwrap();
                scope.spawn(move || play(rank, far));
                near
            };
            relay((0..self.size).map(start).collect());
        });
    }
}

fn write_frame(socket: &mut UnixStream, bytes: &[u8]) -> std::io::Result<()> {
    socket.write_all(&[&bytes.len().to_ne_bytes(), bytes].concat())
}

fn read_frame(from: &mut impl Read) -> std::io::Result<Vec<u8>> {
    let mut len = [0; size_of::<usize>()];
    from.read_exact(&mut len)?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    from.read_exact(&mut bytes).map(|()| bytes)
}

/// Gives every rank's next frame to all, until one leaves.
fn relay(mut sockets: Vec<UnixStream>) {
    sockets.iter().for_each(|socket| socket.set_read_timeout(Some(PATIENCE)).unwrap());
    while !sockets.is_empty() {
        let mut all = Vec::new();
        for socket in &mut sockets {
            let Ok(frame) = read_frame(socket) else { return };
            all.extend(frame.len().to_ne_bytes().into_iter().chain(frame));
        }
        sockets.iter_mut().for_each(|socket| drop(write_frame(socket, &all)));
    }
}

#[derive(Default)]
pub struct Events {
    pub packets: Vec<(usize, Vec<u8>)>,
    pub last_packet_at: usize,
    pub lost: Vec<usize>,
    pub verdicts: HashMap<u64, Verdict>,
}

impl Sink for Events {
    fn peer_lost(&mut self, peer: usize) {
        self.lost.push(peer);
    }

    fn packet(&mut self, peer: usize, bytes: &[u8]) -> bool {
        self.packets.push((peer, bytes.to_vec()));
        self.last_packet_at = bytes.as_ptr().addr();
        false
    }

    fn fragment_done(&mut self, token: Token, _: usize) {
        panic!("{token:?} ended as a fragment, but none was posted");
    }

    fn offer_done(&mut self, token: Token, verdict: Verdict) {
        assert!(self.verdicts.insert(token.0, verdict).is_none(), "{token:?} ended twice");
    }
}

pub struct Rank {
    pub rank: usize,
    pub size: usize,
    pub is_thread: bool,
    socket: UnixStream,
    pub transport: Option<ShmTransport>,
    pub events: Events,
}

impl Rank {
    pub fn gather(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        write_frame(&mut self.socket, bytes).expect("another rank has failed");
        let all = read_frame(&mut self.socket).expect("another rank has failed");
        let mut rest = &all[..];
        (0..self.size).map(|_| read_frame(&mut rest).unwrap()).collect()
    }

    pub fn barrier(&mut self) {
        self.gather(&[]);
    }

    /// Gives the other of two ranks some words, and returns its words.
    pub fn swap(&mut self, words: &[u64]) -> Vec<u64> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let theirs = self.gather(&bytes).swap_remove(1 - self.rank);
        theirs.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
    }

    pub fn connect(&mut self, config: &Config) {
        let endpoint = Endpoint::open(self.rank, self.size, config).unwrap();
        let addresses: Vec<_> = self.gather(&endpoint.address()).into_iter().map(Some).collect();
        self.transport = Some(endpoint.connect(&addresses).unwrap());
        self.wait("the segment comes", |rank| rank.shm().is_joined() && rank.shm().is_drained());
        self.barrier();
    }

    pub fn shm(&mut self) -> &mut ShmTransport {
        self.transport.as_mut().expect("the rank is connected")
    }

    pub fn poll(&mut self) -> Result<bool, Fault> {
        self.transport.as_mut().expect("the rank is connected").poll(&mut self.events)
    }

    /// Sleeps as told, with no time-out to hide a doorbell that was not rung.
    pub fn sleep(&mut self) {
        match self.shm().arm() {
            Sleep::NotNow => std::thread::yield_now(),
            Sleep::Timed => std::thread::sleep(Duration::from_micros(100)),
            Sleep::Descriptor(number) => {
                // SAFETY: the transport keeps its descriptor open.
                let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number) };
                let mut set = [PollFd::new(&descriptor, PollFlags::IN)];
                let limit = Timespec { tv_sec: PATIENCE.as_secs() as i64 / 2, tv_nsec: 0 };
                let ready = rustix::event::poll(&mut set, Some(&limit));
                assert_ne!(ready, Ok(0), "nothing woke rank {}", self.rank);
            }
        }
    }

    pub fn wait(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE / 2;
        while !holds(self) {
            assert!(Instant::now() < deadline, "rank {} waited in vain until {what}", self.rank);
            if !self.poll().unwrap() && !holds(self) {
                self.sleep();
            }
        }
    }

    pub fn send(&mut self, to: usize, bytes: &[u8]) {
        let mut is_taken = false;
        self.wait("a packet is taken", |rank| {
            is_taken = is_taken || rank.shm().send_packet(to, &[], bytes) == Ok(Posted::Taken);
            is_taken
        });
    }

    pub fn verdict(&mut self, token: u64) -> Verdict {
        self.wait("an offer ends", |rank| rank.events.verdicts.contains_key(&token));
        self.events.verdicts.remove(&token).expect("just seen")
    }

    /// Of two ranks, `from` offers its spans and the other accepts into its own. Nobody polls.
    /// Returns each offer's refusal, if it met one at this end or never left the other.
    pub fn start(&mut self, from: usize, spans: &[Span]) -> Vec<Option<Reason>> {
        let (peer, spans) = (1 - self.rank, spans.iter().zip(0..));
        let refusals = if self.rank == from {
            let offer =
                |(&span, token): (&Span, _)| self.shm().offer(peer, span.into(), Token(token));
            let offers: Vec<_> = spans.map(offer).collect();
            self.swap(&offers.iter().map(|it| it.map_or(0, |offer| offer.0)).collect::<Vec<_>>());
            offers.into_iter().map(Result::err).collect()
        } else {
            let offers = self.swap(&[]);
            let accept = |((&span, token), offer): ((&Span, _), _)| match offer {
                0 => Some(NOT_OFFERED),
                _ => self.shm().accept(peer, Offer(offer), span.into(), Token(token)).err(),
            };
            spans.zip(offers).map(accept).collect()
        };
        self.barrier();
        refusals
    }

    /// As `start`, then waits for the verdicts and checks that both ends have the same.
    pub fn transfer(&mut self, from: usize, spans: &[Span]) -> Vec<Verdict> {
        let refusals = self.start(from, spans).into_iter().zip(0..);
        let verdict =
            |(refusal, token): (Option<_>, _)| refusal.map_or_else(|| self.verdict(token), Err);
        let verdicts: Vec<_> = refusals.map(verdict).collect();
        let texts = verdicts.iter().map(|verdict| format!("{verdict:?}\n")).collect::<String>();
        let all = self.gather(texts.as_bytes()).into_iter().map(String::from_utf8);
        let all: Vec<_> = all.map(Result::unwrap).collect();
        for (sent, received) in all[from].lines().zip(all[1 - from].lines()) {
            assert!(sent == received || received.contains(NOT_OFFERED.0), "{sent} != {received}");
        }
        verdicts
    }

    /// Checks that one offer is refused, and that its sender reads `words` in the reason.
    pub fn expect_refusal(&mut self, from: usize, span: Span, words: &str) {
        let reason = self.transfer(from, &[span])[0].expect_err(words);
        assert!(self.rank != from || reason.0.contains(words), "{reason:?} lacks {words:?}");
    }
}

const NOT_OFFERED: Reason = Reason("never offered");

/// Lends host memory for the rest of the process's life.
pub fn lend(bytes: &'static mut [u8]) -> Span {
    let address = bytes.as_mut_ptr().expose_provenance();
    // SAFETY: the borrow is exclusive and lasts for ever.
    unsafe { Span::new(address, bytes.len(), false, gpu_attr::Attributes::HOST) }
}

/// Lists test functions under their module's and their own names.
macro_rules! cases {
    ($size:expr; $($test:ident),* $(,)?) => {
        [$(crate::job::Case::new(
            concat!(module_path!(), "::", stringify!($test)).trim_start_matches("shm::"),
            $size,
            $test,
        )),*]
    };
}
pub(crate) use cases;
