//! The launcher of a spawned job: its line to whoever asked for the job, and what it inherits.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rankwire_pmi::frame::{self, Frames};
use rankwire_pmi::spawn::{self, Commission, Progress};
use serde::{Deserialize, Serialize};

use super::assembly;
use super::job::Job;
use super::link::End;
use super::placement::Slots;
use super::policy::{Binding, Target};
use super::registry::Registry;

/// What a spawned job takes over from its parent's launcher.
#[derive(Default, Serialize, Deserialize)]
pub struct Heritage {
    /// The parent without its programs and places.
    settings: Job,
    slots: Slots,
    registry: Option<PathBuf>,
}

impl Heritage {
    /// For a job whose `siblings` ranks, which `parent` has spawned before, still run.
    pub fn new(parent: &Job, siblings: usize, registry: &Registry) -> Heritage {
        let settings = Job {
            variables: parent.variables.clone(),
            label: parent.label.clone(),
            replace_mpi: parent.replace_mpi,
            keep_going: parent.keep_going,
            grace: parent.grace,
            link_timeout: parent.link_timeout,
            remote_shell: parent.remote_shell.clone(),
            remote_shell_flags: parent.remote_shell_flags.clone(),
            starter: parent.starter,
            fan_out: parent.fan_out,
            forward_everything: parent.forward_everything,
            ..Job::default()
        };
        let taken = parent.slots.taken + siblings;
        Heritage {
            settings,
            slots: Slots { taken, ..parent.slots.clone() },
            registry: Some(registry.path()),
        }
    }
}

/// The line to whoever asked for this job.
pub struct Origin {
    socket: UnixStream,
    pub greeting: Vec<u8>,
    /// Where the parent's names are kept.
    pub registry: Option<PathBuf>,
}

impl Origin {
    /// Reads the commission from stdin. `None` if that makes no job, which the parent has been told.
    pub fn accept() -> io::Result<Option<(Origin, Job)>> {
        let misused = || io::Error::other(format!("{} is for the library's own use", spawn::FLAG));
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        let (mut frames, mut block) = (Frames::default(), [0; 4096]);
        let Commission { spawn, heritage } = loop {
            if let Some(commission) = frames.take().map_err(|_| misused())? {
                break commission;
            }
            let len = socket.read(&mut block).ok().filter(|&len| len > 0).ok_or_else(misused)?;
            frames.push(&block[..len]);
        };
        frames.push(&heritage);
        let Heritage { settings, slots, registry } =
            frames.take().map_err(|_| misused())?.unwrap_or_default();
        // Its ranks share their hosts with ranks that are bound already.
        let binding = Binding { target: Target::None, ..Binding::default() };
        let settings = Job { binding, searches_directory: true, ..settings };
        let origin = Origin { socket, greeting: spawn.greeting, registry };
        match assembly::of_parts(settings, slots, spawn.programs.iter().map(words_of)) {
            Ok(job) => Ok(Some((origin, job))),
            Err(why) => {
                origin.report(&Progress::Failed(why));
                Ok(None)
            }
        }
    }

    pub fn report(&self, progress: &Progress) {
        // A parent that has gone has no use for it, and the socket has room for so little.
        let _ = (&self.socket).write_all(&frame::encode(progress));
    }

    /// It ends when the parent does.
    pub fn lifeline(&self) -> io::Result<End> {
        End::reading(self.socket.try_clone()?)
    }
}

/// A program as a part of a command line.
fn words_of(program: &spawn::Program) -> Vec<OsString> {
    let mut words = vec!["--np".into(), program.ranks.to_string().into()];
    words.extend(["--wdir".into(), program.directory.clone()]);
    words.extend(program.hosts.iter().map(|hosts| format!("--host={hosts}").into()));
    for (name, value) in &program.variables {
        words.extend(["--env".into(), name.clone(), value.clone()]);
    }
    words.extend(["--".into(), program.name.clone()]);
    words.extend_from_slice(&program.arguments);
    words
}
