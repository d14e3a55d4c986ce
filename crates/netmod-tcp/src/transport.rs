//! Joins a listener and each peer's two connections into a [`Transport`].

use std::io::{self, ErrorKind, Write};
use std::mem::{MaybeUninit, take};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rankwire_core::{
    Fault, Fragment, Limits, MAX_HEAD, Posted, Reason, Registration, Sink, Sleep, Span, Token,
    Transport,
};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::EAGER;
use crate::address::{Address, Name};
use crate::inbound::{Inbound, Receives, SCRATCH};
use crate::listener::Listener;
use crate::outbound::Outbound;

/// An event's data is this, or twice a peer's number, plus one for its outbound connection.
const LISTENER: u64 = u64::MAX;

/// A peer that cannot be written to may have connected before it ended. This is ample for that
/// connection to arrive.
const LAST_WORDS: Duration = Duration::from_millis(250);

/// A look at the sockets is a system call, which would slow the messages within the job. So once
/// they have been quiet for the first time, they are looked at only as often as the second.
const QUIET: Duration = Duration::from_millis(1);
const QUIET_INTERVAL: Duration = Duration::from_micros(20);

/// A rank's transport to the ranks of other jobs. Connections are made by the first sends.
pub struct TcpTransport<A> {
    name: Name,
    listener: Listener,
    events: OwnedFd,
    peers: FxHashMap<usize, Peer<A>>,
    numbers: FxHashMap<Name, usize>,
    /// The connections of peers that have added this rank before it has added them.
    early: FxHashMap<Name, TcpStream>,
    /// The peers that have something queued.
    unflushed: FxHashSet<usize>,
    /// The peers to report as lost, and from when.
    ending: FxHashMap<usize, Instant>,
    /// The sends to report as done.
    ended: Vec<Token>,
    scratch: Box<[u8]>,
    last_event: Instant,
    /// `None` if the next poll must look.
    last_look: Option<Instant>,
}

struct Peer<A> {
    address: Address,
    outbound: Option<Outbound<A>>,
    /// What is sent to it is thrown away.
    is_unwritable: bool,
    /// The fragments that were thrown away so.
    unsent: Vec<Token>,
    inbound: Option<Inbound>,
    receives: Receives<A>,
}

fn fault(error: impl Into<io::Error>) -> Fault {
    Fault::Transport(format!(
        "cannot use a socket to another job: {}; each of its ranks may need two, so check the limit \
         on open files (ulimit -n)",
        error.into()
    ))
}

impl<A: Copy> TcpTransport<A> {
    /// Listens on an interface, or on the one that other hosts most likely reach.
    pub fn open(name: Name, interface: Option<&str>) -> io::Result<Self> {
        let (listener, events) = (Listener::open(interface)?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&events, listener.descriptor(), EventData::new_u64(LISTENER), EventFlags::IN)?;
        let (peers, numbers, early, unflushed, ending, ended, last_look) = Default::default();
        let (scratch, last_event) = (vec![0; SCRATCH].into(), Instant::now());
        Ok(Self {
            name,
            listener,
            events,
            peers,
            numbers,
            early,
            unflushed,
            ending,
            ended,
            scratch,
            last_event,
            last_look,
        })
    }

    /// What a peer needs to reach this rank. It holds a secret.
    pub fn address(&self) -> Address {
        self.listener.address
    }

    /// Serves a peer under a number. What it has sent already is then read.
    pub fn add(&mut self, number: usize, name: Name, address: Address) -> Result<(), Fault> {
        let (outbound, is_unwritable, unsent, inbound, receives) = Default::default();
        let peer = Peer { address, outbound, is_unwritable, unsent, inbound, receives };
        self.peers.insert(number, peer);
        self.numbers.insert(name, number);
        self.early.remove(&name).map_or(Ok(()), |stream| self.attach(name, stream))
    }

    /// Whether anything for a peer has yet to reach the kernel.
    pub fn holds_any_for(&self, number: usize) -> bool {
        self.unflushed.contains(&number)
    }

    fn attach(&mut self, name: Name, stream: TcpStream) -> Result<(), Fault> {
        let Some(&number) = self.numbers.get(&name) else {
            self.early.insert(name, stream);
            return Ok(());
        };
        if let Some(peer) = self.peers.get_mut(&number).filter(|peer| peer.inbound.is_none()) {
            let data = EventData::new_u64(2 * number as u64);
            epoll::add(&self.events, &stream, data, EventFlags::IN).map_err(fault)?;
            peer.inbound = Some(Inbound::new(stream));
            self.ending.remove(&number);
        }
        Ok(())
    }

    /// The connection to a peer, made now if need be. `None` if the peer has gone.
    fn outbound(&mut self, number: usize) -> Result<Option<&mut Outbound<A>>, Fault> {
        let peer = self.peers.get_mut(&number).filter(|peer| !peer.is_unwritable);
        if let Some(peer) = peer.filter(|peer| peer.outbound.is_none()) {
            match Outbound::open(&peer.address, self.name) {
                Ok(opened) => {
                    // Nothing is ever sent back, so it becomes readable only when it ends.
                    let data = EventData::new_u64(2 * number as u64 + 1);
                    epoll::add(&self.events, &opened.stream, data, EventFlags::IN)
                        .map_err(fault)?;
                    peer.outbound = Some(opened);
                }
                Err(error) => self.stop_writing(number, Some(error)),
            }
        }
        let outbound = self.peers.get_mut(&number).and_then(|peer| peer.outbound.as_mut());
        self.unflushed.extend(outbound.is_some().then_some(number));
        Ok(outbound)
    }

    /// Says whether the kernel took anything.
    fn write(&mut self, number: usize) -> Result<bool, Fault> {
        let Some(outbound) = self.peers.get_mut(&number).and_then(|it| it.outbound.as_mut()) else {
            return Ok(false);
        };
        let flushed = outbound.flush(&mut self.ended);
        let is_stuck = !outbound.is_empty();
        if std::mem::replace(&mut outbound.awaits_room, is_stuck) != is_stuck {
            let flags = if is_stuck { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            let data = EventData::new_u64(2 * number as u64 + 1);
            epoll::modify(&self.events, &outbound.stream, data, flags).map_err(fault)?;
        }
        if !is_stuck {
            self.unflushed.remove(&number);
        }
        self.last_event = Instant::now();
        Ok(flushed.map_err(|error| self.stop_writing(number, Some(error))).unwrap_or(true))
    }

    /// The peer is lost once all that it has sent is read.
    fn stop_writing(&mut self, number: usize, why: Option<io::Error>) {
        let Some(peer) = self.peers.get_mut(&number) else { return };
        if explain(peer, why) {
            return self.hang_up(number, None);
        }
        if let Some(outbound) = peer.outbound.take() {
            // A forked child may hold the socket, which would then stay in the set.
            let _ = epoll::delete(&self.events, &outbound.stream);
            peer.unsent.extend(outbound.unsent());
        }
        peer.is_unwritable = true;
        self.unflushed.remove(&number);
        if peer.inbound.is_none() {
            self.ending.entry(number).or_insert(Instant::now() + LAST_WORDS);
        }
    }

    /// The loss is reported by the next poll, once the engine has acted on the peer's last words.
    fn hang_up(&mut self, number: usize, why: Option<io::Error>) {
        let Some(peer) = self.peers.get_mut(&number) else { return };
        if let Some(inbound) = peer.inbound.take() {
            let _ = epoll::delete(&self.events, &inbound.stream);
        }
        self.stop_writing(number, why);
        self.ending.insert(number, Instant::now());
    }

    fn report_losses(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let lost: Vec<_> = self.ending.extract_if(|_, due| *due < now).collect();
        for (number, peer) in lost.iter().filter_map(|(it, _)| self.peers.remove_entry(it)) {
            sink.peer_lost(number);
            let open = peer.receives.values().map(|fragment| fragment.token);
            open.chain(peer.unsent).for_each(|token| sink.fragment_done(token, 0));
        }
        !lost.is_empty()
    }

    fn look(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let mut room = [MaybeUninit::uninit(); 64];
        let (events, _) =
            epoll::wait(&self.events, &mut room, Some(&Timespec::default())).map_err(fault)?;
        let mut moved = false;
        for &mut epoll::Event { data, flags, .. } in events {
            let (data, number) = (data.u64(), (data.u64() / 2) as usize);
            if data == LISTENER {
                for (name, stream) in self.listener.admit().map_err(fault)? {
                    self.attach(name, stream)?;
                    moved = true;
                }
                continue;
            }
            moved = true;
            let Some(peer) = self.peers.get_mut(&number) else { continue };
            if data % 2 == 0 {
                let Some(inbound) = &mut peer.inbound else { continue };
                if let Err(error) =
                    inbound.read(number, &mut peer.receives, &mut self.scratch, sink)
                {
                    self.hang_up(number, Some(error));
                }
            } else if flags == EventFlags::OUT {
                self.write(number)?;
            } else if let Some(outbound) = &peer.outbound {
                let why = outbound.stream.take_error().ok().flatten();
                self.stop_writing(number, why);
            }
        }
        Ok(moved)
    }

    /// Writes to the peers whose sockets are not known to be full.
    fn write_all(&mut self) -> Result<bool, Fault> {
        let has_room = |number: &usize| {
            self.peers[number].outbound.as_ref().is_some_and(|outbound| !outbound.awaits_room)
        };
        let due: Vec<usize> = self.unflushed.iter().copied().filter(has_room).collect();
        due.into_iter().try_fold(false, |moved, number| Ok(moved | self.write(number)?))
    }
}

/// Names a cause other than the peer's end, which the engine will take it for. Says if it is one.
fn explain<A>(peer: &Peer<A>, why: Option<io::Error>) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let is_end =
        |kind| matches!(kind, BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof);
    let Some(error) = why.filter(|error| !is_end(error.kind())) else { return false };
    let text = format!(
        "rankwire: cannot reach a rank of another job at {}: {error}; set FI_TCP_IFACE to an \
             interface that all hosts share, and check the firewall and `ulimit -n`\n",
        peer.address.socket()
    );
    let _ = io::stderr().write_all(text.as_bytes());
    true
}

impl<A: Copy + 'static> Transport<A> for TcpTransport<A>
where
    Self: Send,
{
    fn limits(&self) -> Limits {
        Limits {
            inject: EAGER,
            eager: EAGER,
            bulk: 1 << 20,
            staged_bulk: 320 << 10,
            hmem: false,
            one_node: false,
            offer_from: usize::MAX,
            mapped_offer_from: usize::MAX,
            access_from: usize::MAX,
            access_below: usize::MAX,
            coalesces: true,
        }
    }

    fn send_packet(&mut self, peer: usize, head: &[u8], payload: &[u8]) -> Result<Posted, Fault> {
        assert!(head.len() <= MAX_HEAD && payload.len() <= EAGER, "packet beyond the limits");
        match self.outbound(peer)? {
            Some(outbound) if outbound.is_full() => return Ok(Posted::Busy),
            Some(outbound) => outbound.push_packet(head, payload),
            None => {}
        }
        Ok(Posted::Taken)
    }

    fn flush(&mut self) -> Result<(), Fault> {
        if self.unflushed.is_empty() { Ok(()) } else { self.write_all().map(drop) }
    }

    fn register(&mut self, span: Span<A>, _writable: bool) -> Result<Registration, Reason> {
        assert!(!span.is_device(), "this transport takes no device memory");
        Ok(Registration(0))
    }

    fn release(&mut self, _registration: Registration) {}

    fn receive_fragment(&mut self, fragment: Fragment<A>) -> Result<Posted, Fault> {
        match self.peers.get_mut(&fragment.peer) {
            Some(peer) => _ = peer.receives.insert(fragment.lane, fragment),
            None => self.ended.push(fragment.token),
        }
        Ok(Posted::Taken)
    }

    fn send_fragment(&mut self, fragment: Fragment<A>) -> Result<Posted, Fault> {
        if let Some(outbound) = self.outbound(fragment.peer)? {
            outbound.push_fragment(fragment);
        } else {
            let peer = self.peers.get_mut(&fragment.peer);
            peer.map_or(&mut self.ended, |peer| &mut peer.unsent).push(fragment.token);
        }
        Ok(Posted::Taken)
    }

    fn as_any(&mut self) -> Option<&mut dyn std::any::Any> {
        Some(self)
    }

    fn give_up_on(&mut self, peer: usize) {
        self.hang_up(peer, None);
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let mut moved = !self.unflushed.is_empty() && self.write_all()? || !self.ended.is_empty();
        take(&mut self.ended).into_iter().for_each(|token| sink.fragment_done(token, 0));
        let now = Instant::now();
        let is_quiet = now - self.last_event > QUIET && self.ending.is_empty();
        if is_quiet && self.last_look.is_some_and(|then| now - then < QUIET_INTERVAL) {
            return Ok(moved);
        }
        self.last_look = Some(now);
        if self.look(sink)? {
            (self.last_event, moved) = (now, true);
        }
        // Its connection may have waited to be accepted, so this follows the look.
        if !self.ending.is_empty() {
            take(&mut self.ended).into_iter().for_each(|token| sink.fragment_done(token, 0));
            moved |= self.report_losses(now, sink);
        }
        Ok(moved)
    }

    fn is_drained(&self) -> bool {
        self.unflushed.is_empty()
    }

    fn arm(&mut self) -> Sleep {
        self.last_look = None;
        match self.write_all() {
            Ok(false) if self.ended.is_empty() && self.ending.is_empty() => {
                Sleep::Descriptor(self.events.as_raw_fd())
            }
            Ok(false) if self.ended.is_empty() => Sleep::Timed,
            _ => Sleep::NotNow,
        }
    }
}
