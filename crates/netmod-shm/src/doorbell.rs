//! Wakes a sleeping rank. A datagram socket does it with no descriptor for each peer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags};

use crate::address::Address;

/// A rank's own bell, with which it also rings others'. A stranger can only cause a needless poll.
pub struct Doorbell(OwnedFd);

fn datagram_socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, net::SocketType::DGRAM, flags, None)
}

impl Doorbell {
    pub fn new(own: &Address) -> Result<Self> {
        let socket = datagram_socket()?;
        net::bind(&socket, &Self::name(own))?;
        Ok(Self(socket))
    }

    pub fn name(of: &Address) -> SocketAddrUnix {
        of.socket("bell")
    }

    /// Errors mean that the peer has gone or has been rung already.
    pub fn ring(&self, peer: &SocketAddrUnix) {
        let send = |socket: &OwnedFd| net::sendto(socket, &[0], SendFlags::NOSIGNAL, peer);
        // Unread rings count against the sender's buffer, which a few hundred sleepers can fill.
        if send(&self.0) == Err(Errno::AGAIN) {
            let _ = datagram_socket().and_then(|fresh| send(&fresh));
        }
    }

    /// Takes one ring. If there are more, the descriptor stays readable.
    pub fn silence(&self) {
        let _ = net::recv(&self.0, &mut [0; 1], RecvFlags::empty());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
