//! The keeper's signals: those that the front passes on, and those sent to the keeper itself.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{ioctl_fionbio, read};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::signals::{self, Received};
use super::sys::{self, readable};

/// Both sources of signals.
pub struct Inbox {
    from_front: AsyncFd<OwnedFd>,
    direct: AsyncFd<OwnedFd>,
}

impl Inbox {
    pub fn new(from_front: PipeReader) -> io::Result<Inbox> {
        ioctl_fionbio(&from_front, true)?;
        let direct = sys::signal_descriptor(signals::ENDING.into_iter().chain([libc::SIGCHLD]))?;
        Ok(Inbox { from_front: readable(from_front.into())?, direct: readable(direct)? })
    }

    /// The next signal, or `None` if the front has died. Cancelling it loses nothing.
    pub async fn next(&self, front_lives: bool) -> Option<Received> {
        let passed_on = self.from_front.async_io(Interest::READABLE, |pipe| {
            let mut byte = [0];
            Ok((read(pipe, &mut byte)? == 1).then(|| Received::from_byte(byte[0])))
        });
        let direct = self.direct.async_io(Interest::READABLE, |pending| {
            Received::next(pending.as_fd()).ok_or(io::ErrorKind::WouldBlock.into())
        });
        tokio::select! {
            // A Ctrl-C is to be known before the deaths that it causes.
            biased;
            received = passed_on, if front_lives => received.ok().flatten(),
            received = direct => received.ok(),
        }
    }

    /// The next signal that asks the job to end; SIGKILL if the front has died.
    pub async fn next_interrupt(&self) -> i32 {
        while let Some(Received { signal, .. }) = self.next(true).await {
            if signals::ENDING.contains(&signal) && !sys::is_ignored(signal) {
                return signal;
            }
        }
        libc::SIGKILL
    }
}
