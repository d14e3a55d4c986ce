//! Starts the ranks' processes, each as a shell would start it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Pid, Resource, getrlimit, setsid};
use rustix::thread::CpuSet;

use super::binding::Sharing;
use super::environment::{self, Place};
use super::gpus::Gpus;
use super::job::{Job, Program};
use super::output::Output;
use super::redirection::Files;
use super::remote;
use super::replacement::Replacement;
use super::sys::{ChildSetup, Inheritance};
use super::topology::{Cpus, spell_list};
use super::verdict::Verdict;
use super::watch::{EXTRA_DESCRIPTORS, Watch};

/// The lowest number for a rank's PMI socket: clear of those that scripts pick for themselves.
const SOCKET_NUMBER: i32 = 40;

/// Descriptors that the keeper opens for itself, or only for a moment.
const SPARE_DESCRIPTORS: usize = 24;

/// The ranks to start on this host.
pub struct Crew<'a> {
    pub job: &'a Job,
    pub ranks: Vec<usize>,
    /// How many agents this process will start afterwards.
    pub branch_count: usize,
    pub inheritance: Inheritance,
    /// Rank 0's input, if not our own.
    pub stdin: Option<PipeReader>,
    pub output: &'a mut Output,
}

/// The ranks that were started.
pub struct Started {
    pub pids: Vec<Pid>,
    pub watch: Watch,
    /// The CPUs and GPUs of each, in words, if the user asked.
    pub bindings: Vec<String>,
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
    let Crew { job, ranks, branch_count, inheritance, mut stdin, output } = crew;
    let streams = output.descriptors_per_rank();
    let watch = Watch::new(can_afford_extras(ranks.len(), streams, branch_count)?)?;
    let mut started = Started { pids: Vec::new(), watch, bindings: Vec::new(), failure: None };
    let (shares, mut files) = (share_out(job, &ranks)?, Files::default());
    let replacement = (job.replace_mpi && !ranks.is_empty()).then(Replacement::find).transpose()?;
    let programs: Vec<_> = job.program_indices().collect();
    let null = OwnedFd::from(File::open("/dev/null")?);
    let placeholder = fcntl_dupfd_cloexec(&null, SOCKET_NUMBER).unwrap_or(null);
    let socket_number = placeholder.as_raw_fd();

    let on_terminal = File::open("/dev/tty").is_ok();
    if !on_terminal {
        setsid()?;
    }
    for (local_rank, (&rank, share)) in ranks.iter().zip(shares).enumerate() {
        let program = &job.programs[programs[rank]];
        let mut command = command(job, program);
        let place = Place { rank, local_rank, local_size: ranks.len() };
        environment::set(&mut command, job, program, place);
        command.env("PMI_FD", socket_number.to_string()).envs(share.gpus.iter().cloned());
        replacement.iter().for_each(|replacement| replacement.apply(&mut command));
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if let Some(stdin) = stdin.take() {
            command.stdin(stdin);
        }
        if !on_terminal {
            command.process_group(0);
        }
        let spawned = started.watch.add_rank().and_then(|socket| {
            let socket = Some((socket, socket_number));
            ChildSetup { inheritance, cpus: share.cpu_set(), socket }.attach(&mut command);
            let label = job.label.as_ref().map(|label| label.for_rank(job, rank));
            output.connect(&mut command, label.unwrap_or_default())?;
            files.connect(job, rank, &mut command)?;
            command.spawn()
        });
        match spawned {
            Ok(child) => {
                started.pids.push(Pid::from_child(&child));
                started.bindings.extend(job.binding.is_reported.then(|| share.describe()));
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

/// What one rank gets of its host.
struct Share {
    cpus: Cpus,
    /// The variables that hide the other GPUs.
    gpus: Vec<(&'static str, String)>,
}

impl Share {
    fn cpu_set(&self) -> Option<CpuSet> {
        let mut set = CpuSet::new();
        self.cpus.numbers().into_iter().for_each(|cpu| set.set(cpu));
        (!self.cpus.is_empty()).then_some(set)
    }

    fn describe(&self) -> String {
        let gpus = self.gpus.iter().map(|(variable, devices)| format!(", {variable}={devices}"));
        format!("has CPUs {}{}", spell_list(self.cpus.numbers()), gpus.collect::<String>())
    }
}

fn share_out(job: &Job, ranks: &[usize]) -> io::Result<Vec<Share>> {
    if ranks.is_empty() {
        return Ok(Vec::new());
    }
    let lookup = |name: &str| Some(environment::value_for_all(job, name)?.to_string_lossy().into());
    let (gpus, gpus_per_rank) = (&Gpus::find(Path::new("/"), lookup), job.gpus_per_rank);
    if gpus_per_rank.is_some() && gpus.is_empty() {
        return Err(io::Error::other(
            "--gpu-per-rank found no GPU; drop the flag, or list the devices in \
             CUDA_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES or ZE_AFFINITY_MASK",
        ));
    }
    let sharing =
        Sharing { binding: &job.binding, cpus: &Cpus::allowed(), gpus, gpus_per_rank, ranks };
    let share = |(local_rank, cpus)| {
        let gpus = gpus_per_rank.map(|each| gpus.variables(local_rank, each));
        Share { cpus, gpus: gpus.unwrap_or_default() }
    };
    Ok(sharing.plan().map_err(io::Error::other)?.into_iter().enumerate().map(share).collect())
}

/// Whether there are descriptors for the extras too. It is an error if there are too few without them.
fn can_afford_extras(ranks: usize, streams: usize, branches: usize) -> io::Result<bool> {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let in_use = std::fs::read_dir("/proc/self/fd")?.count();
    let needed =
        in_use + SPARE_DESCRIPTORS + ranks * (streams + 1) + branches * remote::DESCRIPTORS;
    if needed > limit {
        return Err(io::Error::other(format!(
            "{ranks} ranks need {needed} open files, but the limit is {limit}; start fewer ranks, \
             or raise `ulimit -Hn`"
        )));
    }
    Ok(needed + EXTRA_DESCRIPTORS * ranks <= limit)
}

/// The first file called `name` in a list of folders like the PATH.
pub fn find_in(folders: &OsStr, name: &OsStr) -> Option<PathBuf> {
    std::env::split_paths(folders).map(|folder| folder.join(name)).find(|path| path.is_file())
}

fn command(job: &Job, program: &Program) -> Command {
    let directory = program.directory.as_ref().map_or(Path::new("."), Path::new);
    let own_path = program.variables.iter().rfind(|(name, _)| name == "PATH");
    let path = || {
        own_path.map(|(_, path)| path.clone()).or_else(|| environment::value_for_all(job, "PATH"))
    };
    let is_only_here = job.searches_directory
        && !program.name.as_bytes().contains(&b'/')
        && directory.join(&program.name).is_file()
        && find_in(&path().unwrap_or_default(), &program.name).is_none();
    let mut command = match is_only_here {
        true => Command::new(Path::new(".").join(&program.name)),
        false => Command::new(&program.name),
    };
    command.args(&program.arguments);
    if let Some(directory) = &program.directory {
        command.current_dir(directory).env("PWD", directory);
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
        0 => (1, error.to_string()),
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
