//! Connects the groups of two jobs at a port, or two processes that share a socket.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use netmod_tcp::PortName;

use super::Membership;
use super::others::{error_of_socket, interface};
use crate::topology::Side;
use crate::{Communicator, Result};

/// A wait for another job sleeps for a small part of the time that it has taken, within these.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// Where another job can connect to this one. Dropping it turns away those that wait there.
#[doc(hidden)]
pub struct Port(pub(super) netmod_tcp::Port);

impl Port {
    /// Opens one.
    pub fn open() -> Result<Self> {
        let opened = netmod_tcp::Port::open(interface().as_deref());
        opened.map(Self).map_err(|error| error_of_socket(error).during("cannot open a port"))
    }

    /// What the other job must be told. Whoever has it can connect.
    pub fn name(&self) -> String {
        self.0.name().to_string()
    }
}

impl Membership {
    /// Serves the peers once, for a thread that waits for something else.
    pub(super) fn attend(&self) {
        for worker in self.workers.iter() {
            let mut entered = worker.enter();
            while entered.poll() {}
            entered.make_round(None);
        }
    }

    /// What such a thread does between its looks at a socket.
    pub(super) fn idler(&self) -> impl FnMut() -> io::Result<()> {
        let start = Instant::now();
        move || {
            self.attend();
            std::thread::sleep((start.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP));
            Ok(())
        }
    }
}

/// Each gives an inter-communicator, and is a collective of this one. Only the root's closure is
/// called, and its error is every rank's.
#[doc(hidden)]
impl Communicator {
    /// Waits for a group to connect at a port of the root's.
    pub fn accept<P: std::ops::Deref<Target = Port>>(
        &self,
        root: usize,
        port: impl FnOnce() -> Result<P, String>,
    ) -> Result<Self> {
        self.connect_jobs(root, Side::First, |ours| {
            let port = port().map_err(crate::Error::invalid)?;
            port.0.accept(ours, &mut self.membership.idler()).map_err(error_of_socket)
        })
    }

    /// Connects at the port of this name. It waits to be accepted for the time given, or else for
    /// that of the settings.
    pub fn connect(
        &self,
        root: usize,
        port: impl FnOnce() -> Result<(Vec<u8>, Option<Duration>), String>,
    ) -> Result<Self> {
        self.connect_jobs(root, Side::Second, |ours| {
            let (name, patience) = port().map_err(crate::Error::invalid)?;
            let patience = patience.unwrap_or(self.membership.wiring.settings.accept_timeout);
            let idle = &mut self.membership.idler();
            PortName::parse(&name)
                .and_then(|port| port.connect(ours, patience, idle))
                .map_err(error_of_socket)
        })
    }

    /// Connects this rank alone with the process at the other end of a socket, which does the same.
    pub fn join_through(&self, socket: BorrowedFd) -> Result<Self> {
        self.alone()?.connect_jobs(0, Side::Either, |ours| {
            let joined = Port::open()?.0.join(socket, ours, &mut self.membership.idler());
            joined.map_err(|error| error_of_socket(error).during("the process at the other end"))
        })
    }
}
