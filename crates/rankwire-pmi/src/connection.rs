//! A rank's socket to a launcher that speaks PMI-1, shared by the rank's threads.
//!
//! One request is in flight at a time. The end of a fence and news of failed ranks come whenever
//! they are ready, so whichever thread reads one of those keeps it for the thread that wants it.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::line::{self, field};
use crate::{Error, extension, socket};

/// A line from the launcher, with the bytes that followed it if it announced any.
#[derive(Debug)]
pub(crate) struct Reply {
    pub line: String,
    pub payload: Vec<u8>,
}

impl Reply {
    fn expect(self, request: &str, command: &str) -> Result<Reply, Error> {
        let is_refusal = field(&self.line, "rc").is_some_and(|rc| rc != "0");
        if field(&self.line, "cmd") != Some(command) || is_refusal {
            return Err(Error::bad_reply(request, &self.line));
        }
        Ok(self)
    }
}

#[derive(Debug, Default)]
struct State {
    received: Vec<u8>,
    /// The reply that will end the fence that the rank is in.
    fence: Option<&'static str>,
    release: Option<Reply>,
    failed_ranks: Vec<usize>,
    /// The launcher has been asked to tell of the next failure.
    watches_failures: bool,
}

#[derive(Debug)]
pub(crate) struct Connection {
    socket: UnixStream,
    state: Mutex<State>,
}

impl Connection {
    pub fn new(socket: UnixStream) -> io::Result<Connection> {
        socket.set_nonblocking(false)?;
        Ok(Connection { socket, state: Mutex::default() })
    }

    /// Sends a request, and returns the launcher's answer, whatever that is.
    pub fn exchange(&self, request: &str, payload: &[u8]) -> Result<Reply, Error> {
        let state = &mut *self.state();
        if state.fence.is_some() {
            // Slurm takes one read for one request, and may not have read the fence's yet.
            socket::wait_until_read(&self.socket)?;
        }
        self.send(request, payload)?;
        loop {
            if let Some(reply) = self.receive(state, request)? {
                return Ok(reply);
            }
        }
    }

    /// Sends a request, which must succeed with the reply `expected`.
    pub fn call(&self, request: &str, expected: &str) -> Result<Reply, Error> {
        self.exchange(request, &[])?.expect(request, expected)
    }

    /// As [`Self::call`], and reads what is wanted from the reply's line.
    pub fn ask<T>(
        &self,
        request: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, Error> {
        let Reply { line, .. } = self.call(request, expected)?;
        parse(&line).ok_or_else(|| Error::bad_reply(request, &line))
    }

    /// Sends a request that is answered once all ranks have sent it. Meanwhile it calls `idle`,
    /// which says how long to sleep, and which like any other thread may make other requests.
    pub fn fence(
        &self,
        (request, payload): (&str, &[u8]),
        expected: &'static str,
        mut idle: impl FnMut() -> Duration,
    ) -> Result<Reply, Error> {
        let mut state = self.state();
        state.fence = Some(expected);
        self.send(request, payload)?;
        drop(state);
        loop {
            let nap = idle();
            let has_input = |state: &State| state.release.is_some() || !state.received.is_empty();
            if !has_input(&self.state()) {
                self.is_readable(nap)?;
            }
            let mut state = self.state();
            self.take_in_waiting(&mut state, request, |state| state.release.is_some())?;
            if let Some(release) = state.release.take() {
                return release.expect(request, expected);
            }
        }
    }

    /// The ranks of whose failure the launcher has told so far. It does not wait.
    pub fn failed_ranks(&self) -> Result<Vec<usize>, Error> {
        let state = &mut *self.state();
        self.take_in_waiting(state, "cmd=rw_watch", |_| false)?;
        if !std::mem::replace(&mut state.watches_failures, true) {
            self.send(&format!("cmd=rw_watch known={}", state.failed_ranks.len()), &[])?;
        }
        Ok(state.failed_ranks.clone())
    }

    /// Sends a request that has no answer. It takes no lock, so that a rank can always abort.
    pub fn send(&self, request: &str, payload: &[u8]) -> io::Result<()> {
        socket::send_all(&self.socket, &[request.as_bytes(), b"\n", payload].concat())
    }

    /// Hands the launcher the far end of a new socket, and returns the near one.
    pub fn open_socket(&self, request: &str) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let _turn = self.state();
        socket::send_with(&self.socket, format!("{request}\n").as_bytes(), theirs.as_fd())?;
        Ok(ours)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_readable(&self, within: Duration) -> io::Result<bool> {
        let within = Timespec::try_from(within).unwrap_or_default();
        match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&within)) {
            Ok(0) | Err(Errno::INTR) => Ok(false),
            Ok(_) => Ok(true),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Reads what has come while no request was in flight, until there is `enough`.
    fn take_in_waiting(
        &self,
        state: &mut State,
        request: &str,
        enough: impl Fn(&State) -> bool,
    ) -> Result<(), Error> {
        while !enough(state) && (!state.received.is_empty() || self.is_readable(Duration::ZERO)?) {
            if let Some(stray) = self.receive(state, request)? {
                return Err(Error::bad_reply(request, &stray.line));
            }
        }
        Ok(())
    }

    /// Waits for the launcher's next message. `None` if that was kept in `state`.
    fn receive(&self, state: &mut State, request: &str) -> Result<Option<Reply>, Error> {
        let line = self.read_line(&mut state.received, request)?;
        let garbled = || Error::bad_reply(request, &line);
        let command = field(&line, "cmd").unwrap_or_default();
        let mut payload = Vec::new();
        if let Some(len) = field(&line, "len").filter(|_| command.starts_with("rw_")) {
            let len = len.parse().ok().filter(|&len| len <= extension::GATHER_LIMIT);
            let len: usize = len.ok_or_else(garbled)?;
            payload.extend(state.received.drain(..len.min(state.received.len())));
            let known = payload.len();
            payload.resize(len, 0);
            (&self.socket).read_exact(&mut payload[known..])?;
        }
        if command == "rw_failed" {
            state.failed_ranks.extend(extension::split_ranks(&payload).ok_or_else(garbled)?);
            state.watches_failures = false;
        } else if state.fence.take_if(|expected| *expected == command).is_some() {
            state.release = Some(Reply { line, payload });
        } else {
            return Ok(Some(Reply { line, payload }));
        }
        Ok(None)
    }

    fn read_line(&self, received: &mut Vec<u8>, request: &str) -> Result<String, Error> {
        loop {
            if let Some(line) = line::take(received) {
                return Ok(line);
            }
            if received.len() > line::RECEIVE_LIMIT {
                return Err(Error::bad_reply(request, &String::from_utf8_lossy(received)));
            }
            let mut block = [0; 2048];
            match (&self.socket).read(&mut block) {
                Ok(0) => return Err(socket::closed()),
                Ok(len) => received.extend_from_slice(&block[..len]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
