//! Starts the ranks' processes, each as a shell would start it.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Pid, Resource, getrlimit, setsid};

use super::gpus::Gpus;
use super::job::{Job, Program};
use super::output::Output;
use super::sys::{ChildSetup, Inheritance};
use super::verdict::Verdict;
use super::watch::{EXTRA_DESCRIPTORS, Watch};
use super::{binding, remote};

/// The lowest number for a rank's PMI socket: clear of those that scripts pick for themselves.
const SOCKET_NUMBER: i32 = 40;

/// Descriptors that the keeper opens for itself, or only for a moment.
const SPARE_DESCRIPTORS: usize = 24;

/// The ranks to start on this host.
pub struct Crew<'a> {
    pub job: &'a Job,
    pub ranks: Vec<usize>,
    pub inheritance: Inheritance,
    /// Rank 0's input, if not our own.
    pub stdin: Option<PipeReader>,
    pub output: &'a mut Output,
}

/// The ranks that were started.
pub struct Started {
    pub pids: Vec<Pid>,
    pub watch: Watch,
    /// Why the next rank could not be.
    pub failure: Option<Verdict>,
}

/// Starts the ranks, and moves the keeper to a session of its own, out of reach of signals sent to
/// the launcher's process group.
///
/// With a controlling terminal the ranks stay in that group, like the parts of a pipeline, so that
/// reading the terminal, Ctrl-C and Ctrl-Z just work. Without one each gets its own group, and a
/// signal sent to the launcher's reaches it once, through us.
pub fn start(crew: Crew) -> io::Result<Started> {
    let Crew { job, ranks, inheritance, mut stdin, output } = crew;
    let streams = output.descriptors_per_rank();
    let watch = Watch::new(can_afford_extras(ranks.len(), streams, job.hosts.len() - 1)?)?;
    let mut started = Started { pids: Vec::new(), watch, failure: None };
    let wants_gpus = job.gpu_per_rank && !ranks.is_empty();
    let gpus = if wants_gpus { Gpus::find(&job.variables)? } else { Gpus::default() };
    let programs: Vec<_> = job.program_indices().collect();
    let null = OwnedFd::from(File::open("/dev/null")?);
    let placeholder = fcntl_dupfd_cloexec(&null, SOCKET_NUMBER).unwrap_or(null);
    let socket_number = placeholder.as_raw_fd();
    let mut cpus = binding::plan(job.binding, ranks.len()).into_iter();

    let on_terminal = File::open("/dev/tty").is_ok();
    if !on_terminal {
        setsid()?;
    }
    for (local_rank, &rank) in ranks.iter().enumerate() {
        let program = &job.programs[programs[rank]];
        let mut command = command(job, program, rank);
        command.env("PMI_FD", socket_number.to_string()).envs(gpus.variables(local_rank));
        for name in ["RANKWIRE_LOCAL_RANK", "MPI_LOCALRANKID"] {
            command.env(name, local_rank.to_string());
        }
        command.env("MPI_LOCALNRANKS", ranks.len().to_string());
        if let Some(stdin) = stdin.take() {
            command.stdin(stdin);
        }
        if !on_terminal {
            command.process_group(0);
        }
        let spawned = started.watch.add_rank().and_then(|socket| {
            let socket = Some((socket, socket_number));
            ChildSetup { inheritance, cpus: cpus.next(), socket }.attach(&mut command);
            let label = if job.label { format!("[{rank}] ") } else { String::new() };
            output.connect(&mut command, label)?;
            command.spawn()
        });
        match spawned {
            Ok(child) => {
                started.pids.push(Pid::from_child(&child));
                started.watch.follow_process(local_rank, Pid::from_child(&child));
            }
            Err(error) => {
                started.failure = Some(explain(job, program, rank, &error));
                break;
            }
        }
    }
    if on_terminal {
        setsid()?;
    }
    Ok(started)
}

/// Whether there are descriptors for the extras too. It is an error if there are too few without them.
fn can_afford_extras(ranks: usize, streams: usize, other_hosts: usize) -> io::Result<bool> {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let in_use = std::fs::read_dir("/proc/self/fd")?.count();
    let needed =
        in_use + SPARE_DESCRIPTORS + ranks * (streams + 1) + other_hosts * remote::DESCRIPTORS;
    if needed > limit {
        return Err(io::Error::other(format!(
            "{ranks} ranks need {needed} open files, but the limit is {limit}; start fewer ranks, \
             or raise `ulimit -Hn`"
        )));
    }
    Ok(needed + EXTRA_DESCRIPTORS * ranks <= limit)
}

fn command(job: &Job, program: &Program, rank: usize) -> Command {
    let mut command = Command::new(&program.name);
    command.args(&program.arguments);
    if let Some(directory) = &program.directory {
        command.current_dir(directory).env("PWD", directory);
    }
    // Left by an outer launcher, these would send MPI libraries there.
    command.env_remove("PMI_PORT").env_remove("PMI_ID").env_remove("PMI_SPAWNED");
    // A rank is killed when another fails, and these runtimes would lose what they had buffered.
    for name in ["PYTHONUNBUFFERED", "GFORTRAN_UNBUFFERED_PRECONNECTED"] {
        command.env(name, std::env::var_os(name).unwrap_or("1".into()));
    }
    command.envs(job.variables.iter().chain(&program.variables).cloned());
    for name in ["RANKWIRE_RANK", "PMI_RANK"] {
        command.env(name, rank.to_string());
    }
    for name in ["RANKWIRE_SIZE", "PMI_SIZE"] {
        command.env(name, job.size().to_string());
    }
    if rank > 0 {
        command.stdin(Stdio::null());
    }
    command
}

/// A shell's exit code for the error, with its likely cure.
fn explain(job: &Job, program: &Program, rank: usize, error: &io::Error) -> Verdict {
    let name = program.name.display();
    let directory = program.directory.as_ref().map_or(Path::new("."), Path::new);
    let path = directory.join(&program.name);
    let searched = !program.name.as_bytes().contains(&b'/');
    let (code, reason) = match error.raw_os_error().unwrap_or(0) {
        _ if directory.join(".").metadata().is_err() => {
            (1, format!("cannot enter {}: {error}; choose another with -wdir", directory.display()))
        }
        libc::ENOENT if searched && path.is_file() => (
            127,
            format!("command not found in PATH; write ./{name} for the file in this directory"),
        ),
        libc::ENOENT if searched => (127, "command not found".into()),
        libc::ENOENT if path.is_file() => (127, "its interpreter or loader was not found".into()),
        libc::ENOENT => (127, "no such file".into()),
        libc::EACCES if path.is_dir() => (126, "is a directory".into()),
        libc::EACCES => (126, "permission denied; is it executable?".into()),
        libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE => {
            (1, format!("cannot start rank {rank}: {error}; start fewer, or raise `ulimit`"))
        }
        _ => (126, format!("cannot execute: {error}")),
    };
    Verdict { code, message: Some(format!("{name}{}: {reason}", job.whereabouts(rank))) }
}
