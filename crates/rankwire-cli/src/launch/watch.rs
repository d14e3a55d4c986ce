//! Watches the ranks' PMI sockets and processes, and reports what happens in the order it happened.
//!
//! Ranks fail within microseconds of a dead peer, long before the keeper wakes. An edge-triggered
//! epoll lists descriptors in the order they became ready, which keeps who went first.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SendFlags, send, sockopt};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::sys;

/// Ranks wait for each reply, so only one that is not speaking PMI sends more than this at once.
const READ_LIMIT: usize = 64 * 1024;

/// Something that a rank did.
pub enum Event {
    /// Bytes came on its socket, from this process.
    Sent(Vec<u8>, Option<Pid>),
    /// Its socket closed.
    HungUp,
    /// The process that joined the job on behalf of a wrapper script ended.
    JoinerEnded,
    /// The process that we started ended.
    Ended,
}

/// The descriptors of a rank, as numbered in epoll's tokens.
const SOCKET: u64 = 0;
const PROCESS: u64 = 1;
const JOINER: u64 = 2;
const KINDS: u64 = 3;

struct Watched {
    socket: Option<UnixStream>,
    process: Option<OwnedFd>,
    joiner: Option<OwnedFd>,
}

/// The watch over all ranks.
pub struct Watch {
    epoll: OwnedFd,
    ranks: Vec<Watched>,
    /// Without pidfds, for want of descriptors or of Linux 5.3, only sockets tell the order.
    use_pidfds: bool,
}

impl Watch {
    pub fn new(use_pidfds: bool) -> io::Result<Watch> {
        Ok(Watch { epoll: epoll::create(CreateFlags::CLOEXEC)?, ranks: Vec::new(), use_pidfds })
    }

    /// Readable when [`events`](Self::events) has something.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Adds the next rank, and returns its end of the socket.
    pub fn add_rank(&mut self) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        sockopt::set_socket_passcred(&ours, true)?;
        self.register(ours.as_fd(), self.ranks.len(), SOCKET)?;
        self.ranks.push(Watched { socket: Some(ours), process: None, joiner: None });
        Ok(theirs.into())
    }

    pub fn follow_process(&mut self, rank: usize, pid: Pid) {
        self.ranks[rank].process = self.follow(pid, rank, PROCESS);
    }

    pub fn follow_joiner(&mut self, rank: usize, pid: Pid) {
        self.ranks[rank].joiner = self.follow(pid, rank, JOINER);
    }

    /// Sends a line. False if the rank has stopped reading them; a rank that is gone needs none.
    pub fn reply(&self, rank: usize, line: &str) -> bool {
        let Some(socket) = &self.ranks[rank].socket else { return true };
        match send(socket, line.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(len) => len == line.len(),
            Err(errno) => errno != Errno::AGAIN,
        }
    }

    /// All that has happened since the last call, oldest first, each with its rank.
    pub fn events(&mut self) -> io::Result<Vec<(usize, Event)>> {
        let mut ready = Vec::with_capacity(self.ranks.len() * KINDS as usize + 1);
        let at_once = Some(&Timespec::default());
        retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut ready), at_once))?;
        let mut events = Vec::new();
        for token in ready.iter().map(|event| event.data.u64()) {
            let rank = (token / KINDS) as usize;
            match token % KINDS {
                SOCKET => self.read_socket(rank, &mut events),
                PROCESS => events.push((rank, Event::Ended)),
                _ => events.push((rank, Event::JoinerEnded)),
            }
        }
        Ok(events)
    }

    fn read_socket(&mut self, rank: usize, events: &mut Vec<(usize, Event)>) {
        let (mut block, mut total) = ([0; 2048], 0);
        while let Some(socket) = &self.ranks[rank].socket
            && total < READ_LIMIT
        {
            match sys::receive(socket.as_fd(), &mut block) {
                Ok((len @ 1.., sender)) => {
                    total += len;
                    events.push((rank, Event::Sent(block[..len].to_vec(), sender)));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => {
                    self.ranks[rank].socket = None;
                    events.push((rank, Event::HungUp));
                }
            }
        }
    }

    fn follow(&self, pid: Pid, rank: usize, kind: u64) -> Option<OwnedFd> {
        let pidfd = self.use_pidfds.then(|| pidfd_open(pid, PidfdFlags::empty()))?.ok()?;
        self.register(pidfd.as_fd(), rank, kind).ok().map(|()| pidfd)
    }

    fn register(&self, descriptor: BorrowedFd, rank: usize, kind: u64) -> io::Result<()> {
        let token = EventData::new_u64(rank as u64 * KINDS + kind);
        Ok(epoll::add(&self.epoll, descriptor, token, EventFlags::IN | EventFlags::ET)?)
    }
}
