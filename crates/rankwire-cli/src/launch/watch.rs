//! Watches the ranks' sockets and processes, and reports what happens in the order it happened.
//!
//! Ranks fail within microseconds of a dead peer, long before the keeper wakes. An edge-triggered
//! epoll lists descriptors in the order they became ready, which keeps who went first.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::node::News;
use super::sys;

/// More than a socket holds. A rank that keeps its socket full waits for its next turn after this.
const READ_LIMIT: usize = 512 * 1024;

/// Ranks wait for each reply, so only one that is not speaking PMI leaves more than this unread.
const UNSENT_LIMIT: usize = 16;

/// Descriptors for each rank beyond its PMI socket: two pidfds, and its socket for inquiries.
pub const EXTRA_DESCRIPTORS: usize = 3;

/// The descriptors of a rank, as numbered in epoll's tokens.
const SOCKET: u64 = 0;
const PROCESS: u64 = 1;
const JOINER: u64 = 2;
const INQUIRIES: u64 = 3;
const KINDS: u64 = 4;

const WITHOUT_WAITING: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

#[derive(Default)]
struct Watched {
    socket: Option<OwnedFd>,
    /// Replies that the socket had no room for, each with how much of it has gone.
    unsent: VecDeque<(Arc<[u8]>, usize)>,
    last_sender: Option<Pid>,
    process: Option<OwnedFd>,
    joiner: Option<OwnedFd>,
    inquiries: Option<OwnedFd>,
}

/// The watch over all ranks of a host, by local rank.
pub struct Watch {
    epoll: OwnedFd,
    ranks: Vec<Watched>,
    /// Without the extra descriptors only sockets tell the order, and ranks cannot be asked.
    use_extras: bool,
}

impl Watch {
    pub fn new(use_extras: bool) -> io::Result<Watch> {
        Ok(Watch { epoll: epoll::create(CreateFlags::CLOEXEC)?, ranks: Vec::new(), use_extras })
    }

    /// Readable when [`collect`](Self::collect) has something to do.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Adds the next rank, and returns its end of the socket.
    pub fn add_rank(&mut self) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        sockopt::set_socket_passcred(&ours, true)?;
        self.register(ours.as_fd(), self.ranks.len(), SOCKET)?;
        self.ranks.push(Watched { socket: Some(ours.into()), ..Watched::default() });
        Ok(theirs.into())
    }

    pub fn follow_process(&mut self, rank: usize, pid: Pid) {
        self.ranks[rank].process = self.follow(pid, rank, PROCESS);
    }

    pub fn follow_joiner(&mut self, rank: usize, pid: Pid) {
        self.ranks[rank].joiner = self.follow(pid, rank, JOINER);
    }

    pub fn last_sender(&self, rank: usize) -> Option<Pid> {
        self.ranks.get(rank)?.last_sender
    }

    /// Sends a reply. False if the rank has stopped reading them; a rank that is gone needs none.
    pub fn reply(&mut self, rank: usize, bytes: Arc<[u8]>) -> bool {
        let Some(watched) = self.ranks.get_mut(rank) else { return true };
        if watched.unsent.len() >= UNSENT_LIMIT {
            return false;
        }
        watched.unsent.push_back((bytes, 0));
        self.flush(rank);
        true
    }

    /// Asks every rank that can be asked what it waits for.
    pub fn inquire(&self) {
        for socket in self.ranks.iter().flat_map(|watched| &watched.inquiries) {
            // A socket with no room holds questions enough.
            let _ = send(socket, b"?", WITHOUT_WAITING);
        }
    }

    /// Appends all that has happened since the last call, oldest first, each with its rank.
    pub fn collect(&mut self, news: &mut Vec<(usize, News)>) -> io::Result<()> {
        let mut ready = Vec::with_capacity(self.ranks.len() * KINDS as usize + 1);
        let at_once = Some(&Timespec::default());
        retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut ready), at_once))?;
        for token in ready.iter().map(|event| event.data.u64()) {
            let rank = (token / KINDS) as usize;
            match token % KINDS {
                SOCKET => {
                    self.flush(rank);
                    self.read_requests(rank, news);
                }
                INQUIRIES => self.read_testimony(rank, news),
                PROCESS => news.push((rank, News::Ended)),
                _ => news.push((rank, News::JoinerEnded)),
            }
        }
        Ok(())
    }

    fn flush(&mut self, rank: usize) {
        let Watched { socket, unsent, .. } = &mut self.ranks[rank];
        let Some(socket) = socket else { return unsent.clear() };
        while let Some((bytes, sent)) = unsent.front_mut() {
            match send(&*socket, &bytes[*sent..], WITHOUT_WAITING) {
                Ok(len) if *sent + len < bytes.len() => *sent += len,
                Err(Errno::AGAIN) => return self.rearm(rank, SOCKET),
                _ => drop(unsent.pop_front()),
            }
        }
    }

    fn read_requests(&mut self, rank: usize, news: &mut Vec<(usize, News)>) {
        let (mut block, mut total) = ([0; 4096], 0);
        while let Some(socket) = &self.ranks[rank].socket {
            if total >= READ_LIMIT {
                return self.rearm(rank, SOCKET);
            }
            match sys::receive(socket.as_fd(), &mut block) {
                Ok((len @ 1.., sender, descriptor)) => {
                    total += len;
                    self.ranks[rank].last_sender = sender;
                    news.push((rank, News::Sent(block[..len].to_vec())));
                    if let Some(socket) = descriptor.filter(|_| self.use_extras) {
                        self.accept_inquiries(rank, socket, news);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => {
                    self.ranks[rank].socket = None;
                    news.push((rank, News::HungUp));
                }
            }
        }
    }

    fn accept_inquiries(&mut self, rank: usize, socket: OwnedFd, news: &mut Vec<(usize, News)>) {
        // A script's earlier program may have left the end of its trace.
        self.read_testimony(rank, news);
        if self.register(socket.as_fd(), rank, INQUIRIES).is_ok() {
            self.ranks[rank].inquiries = Some(socket);
            news.push((rank, News::Testified(Vec::new())));
            self.read_testimony(rank, news);
        }
    }

    fn read_testimony(&mut self, rank: usize, news: &mut Vec<(usize, News)>) {
        let mut total = 0;
        while let Some(socket) = &self.ranks[rank].inquiries {
            if total >= READ_LIMIT {
                return self.rearm(rank, INQUIRIES);
            }
            let mut block = Vec::with_capacity(64 * 1024);
            match recv(socket, spare_capacity(&mut block), RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) => {
                    total += len;
                    news.push((rank, News::Testified(block)));
                }
                Err(Errno::AGAIN) => return,
                _ => self.ranks[rank].inquiries = None,
            }
        }
    }

    fn follow(&self, pid: Pid, rank: usize, kind: u64) -> Option<OwnedFd> {
        let pidfd = self.use_extras.then(|| pidfd_open(pid, PidfdFlags::empty()))?.ok()?;
        self.register(pidfd.as_fd(), rank, kind).ok().map(|()| pidfd)
    }

    fn register(&self, descriptor: BorrowedFd, rank: usize, kind: u64) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, token(rank, kind), EventFlags::IN | EventFlags::ET)?)
    }

    /// Has epoll report a socket again if it is still ready, and when it has room for replies.
    fn rearm(&self, rank: usize, kind: u64) {
        let watched = &self.ranks[rank];
        let socket = if kind == SOCKET { &watched.socket } else { &watched.inquiries };
        let mut flags = EventFlags::IN | EventFlags::ET;
        flags.set(EventFlags::OUT, kind == SOCKET && !watched.unsent.is_empty());
        if let Some(socket) = socket {
            // It fails only for a descriptor that was never registered.
            let _ = epoll::modify(&self.epoll, socket, token(rank, kind), flags);
        }
    }
}

fn token(rank: usize, kind: u64) -> EventData {
    EventData::new_u64(rank as u64 * KINDS + kind)
}
