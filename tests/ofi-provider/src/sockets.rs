//! The wire: one Unix stream from each sender to each receiver, and a descriptor to sleep on.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::net::SendFlags;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::violation;

/// An endpoint's address.
pub type Name = u64;

/// Random, since process ids repeat across namespaces that share sockets and folders.
pub fn unique_name() -> Name {
    let mut bytes = [0; 8];
    checked(getrandom(&mut bytes, GetRandomFlags::empty()));
    Name::from_ne_bytes(bytes)
}

fn checked<T>(result: Result<T, impl Into<io::Error>>) -> T {
    result.unwrap_or_else(|error| violation(format!("a system call failed: {}", error.into())))
}

fn socket_address(name: Name) -> SocketAddr {
    checked(SocketAddr::from_abstract_name(format!("strict-fi-{name:x}")))
}

/// Comes before each message's bytes.
#[derive(Clone, Copy)]
pub struct Header {
    pub source: Name,
    pub len: usize,
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

impl Header {
    pub const LEN: usize = 48;

    pub fn encode(&self) -> Vec<u8> {
        let optional = |word: Option<u64>| [u64::from(word.is_some()), word.unwrap_or(0)];
        let words = [[self.source, self.len as u64], optional(self.tag), optional(self.data)];
        words.into_iter().flatten().flat_map(u64::to_ne_bytes).collect()
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
        let optional = |index| (word(index) != 0).then(|| word(index + 1));
        Self { source: word(0), len: word(1) as usize, tag: optional(2), data: optional(4) }
    }
}

/// The other end has closed.
pub struct Gone;

/// A connection that never blocks.
pub struct Stream {
    socket: UnixStream,
    watched: bool,
}

impl Stream {
    fn new(socket: UnixStream) -> Self {
        checked(socket.set_nonblocking(true));
        Self { socket, watched: false }
    }

    pub fn connect(name: Name) -> Result<Self, Gone> {
        match UnixStream::connect_addr(&socket_address(name)) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Err(Gone),
            result => Ok(Self::new(checked(result))),
        }
    }

    pub fn is_writable(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::OUT)];
        poll(&mut socket, Some(&Timespec::default())) == Ok(1)
    }

    /// Returns how many bytes were taken, which may be none.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize, Gone> {
        moved(rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL).map_err(Into::into))
    }

    /// Returns how many bytes came, which may be none. `into` is not empty.
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, Gone> {
        moved(self.socket.read(into))
    }
}

fn moved(result: io::Result<usize>) -> Result<usize, Gone> {
    match result.map_err(|error| error.kind()) {
        Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        Ok(0) | Err(_) => Err(Gone),
        Ok(len) => Ok(len),
    }
}

/// Takes the connections made to one name.
pub struct Listener(UnixListener);

impl Listener {
    pub fn new(name: Name, waiter: &Waiter) -> Self {
        let listener = checked(UnixListener::bind_addr(&socket_address(name)));
        checked(listener.set_nonblocking(true));
        checked(epoll::add(&waiter.epoll, &listener, EventData::new_u64(0), EventFlags::IN));
        Self(listener)
    }

    pub fn accept(&self) -> Option<Stream> {
        match self.0.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            result => Some(Stream::new(checked(result).0)),
        }
    }
}

/// The completion queue's wait object.
pub struct Waiter {
    epoll: OwnedFd,
    bell: OwnedFd,
    armed: bool,
}

impl Waiter {
    pub fn new() -> Self {
        let epoll = checked(epoll::create(CreateFlags::CLOEXEC));
        let bell = checked(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        checked(epoll::add(&epoll, &bell, EventData::new_u64(0), EventFlags::IN));
        Self { epoll, bell, armed: false }
    }

    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Starts or stops watching a stream, which is always watched for the same `events`.
    pub fn watch(&self, stream: &mut Stream, events: EventFlags, wanted: bool) {
        match (std::mem::replace(&mut stream.watched, wanted), wanted) {
            (false, true) => {
                checked(epoll::add(&self.epoll, &stream.socket, EventData::new_u64(0), events));
            }
            (true, false) => checked(epoll::delete(&self.epoll, &stream.socket)),
            _ => {}
        }
    }

    /// Silences the bell until the next [`Self::ring`].
    pub fn arm(&mut self) {
        // Fails only if the bell is silent already.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        self.armed = true;
    }

    /// Announces work that no socket will.
    pub fn ring(&mut self) {
        if std::mem::take(&mut self.armed) {
            checked(rustix::io::write(&self.bell, &1u64.to_ne_bytes()));
        }
    }
}
