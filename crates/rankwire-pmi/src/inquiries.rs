//! A rank's second socket to `rankwire run`, which carries hang reports and traces.
//!
//! The launcher asks with one byte, and the rank sends [`Testimony`] in frames. All ranks named
//! here are ranks of the whole job.

use std::borrow::Cow;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};

use crate::{Error, frame, socket};

/// Events go in frames of at most this many, so that no batch is too long for one.
const EVENTS_PER_FRAME: usize = 1024;

/// What a rank is waiting for at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its unfinished operations, oldest first.
    pub waits: Vec<Wait>,
    /// Messages that have arrived and that no receive matches, oldest first.
    pub unmatched: Vec<Arrival>,
}

impl Snapshot {
    /// Only this many entries of each list are sent, so more need not be collected.
    pub const MOST_ENTRIES: usize = 64;
}

/// An unfinished operation. The world's communicator is number 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Wait {
    /// A receive or probe; `None` is a wildcard.
    Receive { source: Option<u32>, tag: Option<u32>, communicator: u32 },
    /// A send that its destination has not matched.
    Send { destination: u32, tag: u32, communicator: u32 },
    /// A call that all ranks of a communicator must make, such as "barrier" or "finalize".
    Collective { name: Cow<'static, str>, communicator: u32 },
    /// A small send that would have ended if its destination had room for more unmatched messages.
    EagerRoom { destination: u32, tag: u32, communicator: u32 },
}

/// A message that waits for a receive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Arrival {
    pub source: u32,
    pub tag: u32,
    pub communicator: u32,
    pub len: u64,
}

/// A named stretch of time, in nanoseconds since the Unix epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Stage {
    pub name: Cow<'static, str>,
    pub start: u64,
    pub end: u64,
}

/// One operation on a rank's timeline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Event {
    /// The operation's name, start and end.
    pub whole: Stage,
    pub peer: Option<u32>,
    pub tag: Option<u32>,
    pub bytes: u64,
    /// Empty if there is none, and likewise the reason for it.
    pub route: Cow<'static, str>,
    pub reason: Cow<'static, str>,
    /// Its parts, which may overlap.
    pub stages: Vec<Stage>,
}

/// What a rank sends.
#[derive(Debug, Serialize, Deserialize)]
pub enum Testimony<'a> {
    /// The answer to an inquiry.
    Snapshot(Snapshot),
    /// Part of its trace.
    Events(Cow<'a, [Event]>),
}

/// The rank's end. Its descriptor becomes readable when the launcher asks for a [`Snapshot`].
#[derive(Debug)]
pub struct Inquiries {
    socket: UnixStream,
    /// Keeps the frames of two threads apart.
    sending: Mutex<()>,
}

impl Inquiries {
    pub(crate) fn new(socket: UnixStream) -> Inquiries {
        Inquiries { socket, sending: Mutex::new(()) }
    }

    /// Whether the launcher has asked since the last call. It does not wait. After an error no
    /// more questions will come and the descriptor stays readable, so stop polling it.
    pub fn is_asked(&self) -> Result<bool, Error> {
        match retry_on_intr(|| recv(&self.socket, &mut [0; 256], RecvFlags::DONTWAIT)) {
            Ok((0, _)) => Err(socket::closed()),
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(io::Error::from(errno).into()),
        }
    }

    /// Answers the launcher, which waits a second for it.
    pub fn answer(&self, snapshot: &Snapshot) {
        self.send(&Testimony::Snapshot(Snapshot {
            waits: snapshot.waits.iter().take(Snapshot::MOST_ENTRIES).cloned().collect(),
            unmatched: snapshot.unmatched.iter().take(Snapshot::MOST_ENTRIES).cloned().collect(),
        }));
    }

    /// Hands over events for the job's timeline. It blocks while the launcher is behind.
    pub fn trace(&self, events: &[Event]) {
        for batch in events.chunks(EVENTS_PER_FRAME) {
            self.send(&Testimony::Events(batch.into()));
        }
    }

    fn send(&self, testimony: &Testimony) {
        let frame = frame::encode(testimony);
        let _turn = self.sending.lock().unwrap_or_else(PoisonError::into_inner);
        // A launcher that has stopped listening has no use for it.
        let _ = socket::send_all(&self.socket, &frame);
    }
}

impl AsFd for Inquiries {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
