//! Carries descriptors between ranks, each over a short connection whose ends check each other.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::address::Address;
use crate::layout::MAX_MEMBERS;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a descriptor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Label {
    /// The node's segment, with a digest of the members that it was made for.
    Segment(u64),
    /// The file that holds the sender's shared host buffers.
    Arena,
    /// The sender's GPU allocation with this key.
    Allocation(u64),
    /// Memory that the sender shares under this key.
    Shared(u64),
    /// GPU memory that the receiver maps outside the transport's cache, under a key of its own.
    Uncached(u64),
}

/// A descriptor that has come.
pub struct Passed {
    pub sender: usize,
    pub label: Label,
    pub descriptor: OwnedFd,
}

pub struct DescriptorSocket {
    listener: OwnedFd,
    /// Connections whose descriptor is on its way.
    expected: Vec<OwnedFd>,
}

fn packet_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// The process at the other end, if it belongs to our user.
fn trusted_pid(connection: &OwnedFd) -> Option<i32> {
    use std::os::fd::AsRawFd;
    // rustix's wrapper cannot represent the pid 0 of a process in another namespace.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, into) = (connection.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `into` points at `len` writable bytes.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) };
    (status == 0 && peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
}

/// Whether `pid` is the expected member's. Some sandboxes name the caller for every connection,
/// and our own process has nothing to gain by posing as another.
fn is_or_is_us(pid: i32, expected: Option<i32>) -> bool {
    expected.is_some_and(|expected| pid == expected || pid as u32 == std::process::id())
}

impl DescriptorSocket {
    pub fn new(own: &Address) -> Result<Self> {
        let listener = packet_socket()?;
        net::bind(&listener, &own.socket("post"))?;
        net::listen(&listener, MAX_MEMBERS as i32)?;
        Ok(Self { listener, expected: Vec::new() })
    }

    /// Leaves a descriptor with a peer, which need not be looking.
    pub fn send(to: &Address, sender: usize, label: Label, descriptor: BorrowedFd) -> Result<()> {
        let connection = packet_socket()?;
        net::connect(&connection, &to.socket("post"))?;
        if !trusted_pid(&connection).is_some_and(|pid| is_or_is_us(pid, Some(to.pid))) {
            return Err(Errno::CONNREFUSED);
        }
        let (kind, key) = match label {
            Label::Segment(digest) => (0, digest),
            Label::Arena => (1, 0),
            Label::Allocation(key) => (2, key),
            Label::Shared(key) => (3, key),
            Label::Uncached(key) => (4, key),
        };
        let words = [sender as u64, kind, key].map(u64::to_ne_bytes);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let descriptors = [descriptor];
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let text = [IoSlice::new(words.as_flattened())];
        net::sendmsg(&connection, &text, &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Whether a descriptor is coming that the listener will not announce.
    pub fn is_expecting(&self) -> bool {
        !self.expected.is_empty()
    }

    /// Takes what members have left. `pid_of` gives a member's process.
    pub fn collect(&mut self, pid_of: impl Fn(usize) -> Option<i32>) -> Result<Vec<Passed>> {
        let mut passed = Vec::new();
        let mut earlier = std::mem::take(&mut self.expected).into_iter();
        for _ in 0..MAX_MEMBERS {
            let accept = || net::accept_with(&self.listener, FLAGS);
            let connection = match earlier.next().map_or_else(accept, Ok) {
                Ok(connection) => connection,
                Err(Errno::AGAIN) => break,
                Err(Errno::CONNABORTED | Errno::INTR) => continue,
                Err(error) => return Err(error),
            };
            let Some(pid) = trusted_pid(&connection) else { continue };
            match receive(&connection) {
                Ok(arrival) => {
                    passed.extend(arrival.filter(|it| is_or_is_us(pid, pid_of(it.sender))))
                }
                Err(Errno::AGAIN | Errno::INTR) => self.expected.push(connection),
                Err(Errno::MFILE) => return Err(Errno::MFILE),
                Err(_) => {}
            }
        }
        Ok(passed)
    }
}

fn receive(connection: &OwnedFd) -> Result<Option<Passed>> {
    let mut words = [[0; 8]; 3];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut text = [IoSliceMut::new(words.as_flattened_mut())];
    let mut read = || net::recvmsg(connection, &mut text, &mut control, RecvFlags::CMSG_CLOEXEC);
    // Linux reports the end if the sender writes and closes between its two looks at the socket.
    let received = read().and_then(|first| if first.bytes == 0 { read() } else { Ok(first) })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if descriptor.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE);
    }
    let [sender, kind, key] = words.map(u64::from_ne_bytes);
    let label = match kind {
        0 => Label::Segment(key),
        1 => Label::Arena,
        2 => Label::Allocation(key),
        3 => Label::Shared(key),
        4 => Label::Uncached(key),
        _ => return Ok(None),
    };
    let whole = descriptor.filter(|_| received.bytes == size_of_val(&words));
    Ok(whole.map(|descriptor| Passed { sender: sender as usize, label, descriptor }))
}

impl AsFd for DescriptorSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_descriptors_of_members_are_taken() {
        let address = Address::new().unwrap();
        let mut descriptor_socket = DescriptorSocket::new(&address).unwrap();
        let file = crate::region::memory_file("arrival").unwrap();
        for sender in [9, 1] {
            DescriptorSocket::send(&address, sender, Label::Allocation(5), file.as_fd()).unwrap();
        }
        let scribbler = packet_socket().unwrap();
        net::connect(&scribbler, &address.socket("post")).unwrap();
        net::send(&scribbler, b"no arrival", SendFlags::empty()).unwrap();
        let passed =
            descriptor_socket.collect(|member| (member < 2).then_some(address.pid)).unwrap();
        let taken: Vec<_> = passed.iter().map(|arrival| (arrival.sender, arrival.label)).collect();
        assert_eq!(taken, [(1, Label::Allocation(5))]);
        assert!(!is_or_is_us(address.pid + 1, Some(address.pid + 2)));
    }
}
