//! Writes to the launcher's sockets without risk of SIGPIPE.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, send, sendmsg};

use crate::Error;

/// A short line goes in one write, as Slurm requires.
pub(crate) fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

/// Sends `bytes` with a copy of `descriptor` attached.
pub(crate) fn send_with(
    socket: &UnixStream,
    bytes: &[u8],
    descriptor: BorrowedFd,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor]);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let data = [IoSlice::new(bytes)];
    let sent = retry_on_intr(|| sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL))?;
    send_all(socket, &bytes[sent..])
}

/// Waits until the other end has read all that was sent, or has closed.
pub(crate) fn wait_until_read(socket: &UnixStream) -> io::Result<()> {
    loop {
        let mut unread: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        if unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unread) } < 0 {
            return Err(io::Error::last_os_error());
        }
        if unread == 0 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub(crate) fn closed() -> Error {
    io::Error::other("it closed the socket").into()
}
