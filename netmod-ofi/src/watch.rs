//! Tells a peer that cannot be reached from one that is merely busy.
//!
//! Providers refuse sends to both alike, since a peer accepts a connection only when it polls.
//! Over TCP the peer's kernel can be asked: it answers for a process that is computing, but not
//! for one that is gone or behind the wrong interface. Other fabrics get a warning.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rankwire_core::Fault;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with};

use crate::fabric::Offering;

/// The peers to which the last send was refused.
pub(crate) struct Watch {
    timeout: Duration,
    /// Where each rank that has been sent to listens, if over TCP.
    pub listeners: FxHashMap<usize, SocketAddr>,
    stalls: FxHashMap<usize, Stall>,
    pub is_out_of_sockets: bool,
}

enum Stall {
    /// Refused since then.
    Young(Instant),
    /// A connection of our own has been under way since then.
    Probing(Instant, SocketAddr, OwnedFd),
    /// The peer is there, or cannot be asked.
    Excused,
}

impl Watch {
    pub fn new(timeout: Duration) -> Self {
        let (listeners, stalls) = Default::default();
        Self { timeout, listeners, stalls, is_out_of_sockets: false }
    }

    /// Whether a send awaits a retry, which no descriptor announces.
    pub fn has_stalls(&self) -> bool {
        !self.stalls.is_empty()
    }

    #[inline]
    pub fn taken(&mut self, rank: usize) {
        if self.has_stalls() {
            self.stalls.remove(&rank);
        }
    }

    #[cold]
    pub fn refused(&mut self, rank: usize, offering: &Offering) -> Result<(), Fault> {
        let stall = self.stalls.entry(rank).or_insert_with(|| Stall::Young(Instant::now()));
        match (&*stall, self.listeners.get(&rank).copied()) {
            (Stall::Young(since), Some(listener)) if since.elapsed() > self.timeout / 4 => {
                let family =
                    if listener.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
                let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
                let socket = socket_with(family, SocketType::STREAM, flags, None)
                    .inspect_err(|_| self.is_out_of_sockets = true)
                    .map_err(|error| cannot_open(rank, error))?;
                *stall = Stall::Probing(Instant::now(), listener, socket);
            }
            (Stall::Young(since), None) if since.elapsed() > self.timeout => {
                tracing::warn!(
                    "libfabric provider {} has taken nothing for rank {rank} in {:?}: that rank is \
                     busy elsewhere or cannot be reached",
                    offering.provider,
                    self.timeout
                );
                *stall = Stall::Excused;
            }
            _ => {}
        }
        if let Stall::Probing(since, listener, socket) = &*stall {
            // Asking again reports how the first attempt has fared.
            match connect(socket, listener) {
                Ok(()) | Err(Errno::ISCONN) => *stall = Stall::Excused,
                Err(Errno::INPROGRESS | Errno::INTR) => {}
                Err(Errno::ALREADY) if since.elapsed() < self.timeout * 3 / 4 => {}
                Err(Errno::ALREADY) => {
                    return Err(unreachable(rank, *listener, offering, Errno::TIMEDOUT));
                }
                Err(error) => return Err(unreachable(rank, *listener, offering, error)),
            }
        }
        Ok(())
    }
}

fn unreachable(rank: usize, listener: SocketAddr, offering: &Offering, error: Errno) -> Fault {
    let Offering { provider, domain, .. } = offering;
    Fault::Transport(format!(
        "libfabric provider {provider} cannot reach rank {rank} at {listener} from interface \
         {domain}: {error}; if that rank is still running, set FI_TCP_IFACE to an interface that \
         all nodes share, and check the firewall"
    ))
}

fn cannot_open(rank: usize, error: Errno) -> Fault {
    Fault::Transport(format!(
        "cannot open a socket to reach rank {rank}: {error}; each peer needs one, so raise the limit \
         on open files (ulimit -n)"
    ))
}
