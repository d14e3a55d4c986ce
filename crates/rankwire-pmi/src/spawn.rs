//! Asks for a further job: a rank's request, and the socket to the launcher that runs that job.
//!
//! A spawned job has a launcher of its own, started with [`FLAG`] and a socket as its stdin. It reads
//! a [`Commission`], answers with [`Progress`], and kills its ranks if the socket closes.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::{self, Frames};
use crate::{Error, socket};

/// The word that makes `mpiexec` the launcher of a spawned job.
pub const FLAG: &str = "--spawned";

/// How long a rank that waits for a job to start sleeps between calls of its closure.
pub(crate) const NAP: Duration = Duration::from_millis(10);

/// A job to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// Its programs, in the order of their ranks.
    pub programs: Vec<Program>,
    /// What its ranks get from [`Client::greeting`](crate::Client::greeting), such as the parents'
    /// address and a secret. It is never on a command line or in the environment.
    pub greeting: Vec<u8>,
}

/// One program of a job to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// Looked for on the PATH, and then in its directory.
    pub name: OsString,
    /// The words after its name.
    pub arguments: Vec<OsString>,
    /// How many ranks run it.
    pub ranks: usize,
    /// Its working directory, from that of the rank that asks. Empty for the same.
    pub directory: OsString,
    /// Hosts as for `--host`. Without them it takes the next slots of the parent job's hosts.
    pub hosts: Option<String>,
    /// Variables to set for it.
    pub variables: Vec<(OsString, OsString)>,
}

impl Spawn {
    /// The same with absolute directories, since the launcher has a working directory of its own.
    pub(crate) fn anchored(&self) -> Result<Spawn, Error> {
        let mut spawn = self.clone();
        for program in &mut spawn.programs {
            let absolute = std::path::absolute(Path::new(".").join(&program.directory));
            program.directory = absolute.map_err(|it| Error::SpawnFailed(it.to_string()))?.into();
        }
        Ok(spawn)
    }
}

/// What the launcher of a spawned job is to run.
#[derive(Serialize, Deserialize)]
pub struct Commission {
    /// The request.
    pub spawn: Spawn,
    /// The settings of the parent job's launcher, in its own format. Empty if a rank is the parent.
    pub heritage: Vec<u8>,
}

/// What the launcher of a spawned job reports.
#[derive(Debug, Serialize, Deserialize)]
pub enum Progress {
    /// Every rank has joined the job.
    Started,
    /// The job has ended before that, for this reason.
    Failed(String),
    /// A job that had started has ended, with this exit code.
    Ended(u8),
}

/// A job that this process has spawned by itself, for want of `rankwire run` above it.
///
/// Dropping it, or the end of this process, kills that job.
#[derive(Debug)]
pub struct Offspring {
    socket: UnixStream,
    launcher: Child,
}

impl Offspring {
    /// Runs `launcher`, which is the `rankwire` program, and waits until every rank of the new job
    /// has joined it. It calls `idle` meanwhile.
    pub fn start(launcher: &Path, spawn: &Spawn, idle: impl FnMut()) -> Result<Offspring, Error> {
        let commission = Commission { spawn: spawn.anchored()?, heritage: Vec::new() };
        let started = || {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = Command::new(launcher);
            let launcher =
                command.arg0("mpiexec").arg(FLAG).stdin(OwnedFd::from(theirs)).spawn()?;
            drop(command);
            let mut offspring = Offspring { socket, launcher };
            socket::send_all(&offspring.socket, &frame::encode(&commission))?;
            Ok((offspring.first_report(idle)?, offspring))
        };
        let unusable = |error: io::Error| format!("cannot run {}: {error}", launcher.display());
        match started().map_err(unusable).map_err(Error::SpawnFailed)? {
            (Progress::Failed(why), _) => Err(Error::SpawnFailed(why)),
            (_, offspring) => Ok(offspring),
        }
    }

    fn first_report(&mut self, mut idle: impl FnMut()) -> io::Result<Progress> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        self.socket.set_read_timeout(Some(NAP))?;
        let (mut frames, mut block) = (Frames::default(), [0; 4096]);
        loop {
            if let Some(progress) = frames.take().map_err(io::Error::other)? {
                return Ok(progress);
            }
            match self.socket.read(&mut block) {
                Ok(0) => return Err(io::Error::other("it ended without a word")),
                Ok(len) => frames.push(&block[..len]),
                Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => idle(),
                Err(error) => return Err(error),
            }
        }
    }

    /// The job's exit code, if it has ended. Its launcher has then said why it is not 0.
    pub fn exit_code(&mut self) -> io::Result<Option<i32>> {
        let code = |status: ExitStatus| status.code().unwrap_or(128 + status.signal().unwrap_or(0));
        Ok(self.launcher.try_wait()?.map(code))
    }
}

impl Drop for Offspring {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = self.launcher.wait();
    }
}
