//! What to run and where: the checked form of a command line, which agents are sent too.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::flags::Starter;
use super::placement::Slots;
use super::policy::Binding;
use super::redirection::{Pattern, Redirection};

/// More than any machine runs, and few enough to be placed in a moment.
pub const MOST_RANKS: usize = 1 << 22;

/// Two levels of agents then reach 4,160 hosts.
const DEFAULT_FAN_OUT: usize = 64;

const DEFAULT_GRACE: Duration = Duration::from_secs(2);

/// Short enough for a failed job to be gone within two seconds.
const DEFAULT_GRACE_AFTER_FAILURE: Duration = Duration::from_millis(500);

const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_secs(30);

/// A whole job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub programs: Vec<Program>,
    pub variables: Vec<(OsString, OsString)>,
    /// In the order of their first ranks.
    pub hosts: Vec<Host>,
    /// For each rank, the index of its host.
    pub placement: Vec<usize>,
    /// What starts each line of a rank's output.
    pub label: Option<Pattern>,
    pub redirection: Redirection,
    pub binding: Binding,
    /// `None` leaves all GPUs in sight of all ranks.
    pub gpus_per_rank: Option<usize>,
    /// Programs that were built for MPICH get our libraries in place of its.
    pub replace_mpi: bool,
    /// A dead rank does not end the job.
    pub keep_going: bool,
    /// A program that is not on the PATH is looked for in its working directory.
    pub searches_directory: bool,
    pub grace: Option<Duration>,
    pub timeout: Option<Duration>,
    pub link_timeout: Option<Duration>,
    /// The program that reaches other hosts, if not ssh.
    pub remote_shell: Option<OsString>,
    pub remote_shell_flags: Vec<OsString>,
    pub starter: Option<Starter>,
    /// One `srun` starts all agents, and the hosts have Slurm's names.
    pub uses_srun: bool,
    pub fan_out: Option<usize>,
    /// The launcher's working directory, once the job is sent to other hosts.
    pub directory: OsString,
    /// Other hosts get all of our environment, not only the library's settings.
    pub forward_everything: bool,
    #[serde(skip)]
    pub trace: Option<PathBuf>,
    /// Where spawned jobs go.
    #[serde(skip)]
    pub slots: Slots,
    /// What programs are told, if not the number of slots.
    #[serde(skip)]
    pub universe_size: Option<usize>,
    /// The flags that were accepted and have no effect, as typed.
    #[serde(skip)]
    pub ignored: Vec<String>,
}

/// One part of a job, between colons.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub ranks: usize,
    pub name: OsString,
    pub arguments: Vec<OsString>,
    /// Absolute. Not a path, since serde refuses those that are not UTF-8.
    pub directory: Option<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

/// A machine that runs ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    /// As ssh takes it.
    pub name: String,
    pub port: Option<u16>,
    /// It is the launcher's own, and needs no agent.
    pub is_local: bool,
}

impl Job {
    pub fn size(&self) -> usize {
        self.placement.len()
    }

    /// For each rank in order, the index of its program.
    pub fn program_indices(&self) -> impl Iterator<Item = usize> {
        let programs = self.programs.iter().enumerate();
        programs.flat_map(|(index, program)| std::iter::repeat_n(index, program.ranks))
    }

    pub fn host_of(&self, rank: usize) -> &Host {
        &self.hosts[self.placement[rank]]
    }

    pub fn ranks_on(&self, host: usize) -> Vec<usize> {
        (0..self.size()).filter(|&rank| self.placement[rank] == host).collect()
    }

    pub fn uses_other_hosts(&self) -> bool {
        self.hosts.iter().any(|host| !host.is_local)
    }

    /// Such as "rank 2 (solver) on node7".
    pub fn describe_rank(&self, rank: usize) -> String {
        let program = self.program_indices().nth(rank).map(|index| &self.programs[index].name);
        let program = program.cloned().unwrap_or_default();
        format!("rank {rank} ({}){}", program.display(), self.whereabouts(rank))
    }

    /// Such as " on node7"; nothing if all ranks are on the launcher's host.
    pub fn whereabouts(&self, rank: usize) -> String {
        if self.uses_other_hosts() {
            format!(" on {}", self.host_of(rank).name)
        } else {
            String::new()
        }
    }

    /// The most agents that one process starts. A lost host takes those below it along, so a job
    /// that is to outlive losses has none below another.
    pub fn fan_out(&self) -> usize {
        self.fan_out.unwrap_or(if self.keep_going { usize::MAX } else { DEFAULT_FAN_OUT })
    }

    /// The time between a signal that asks the job to end and SIGKILL.
    pub fn grace(&self) -> Duration {
        self.grace.unwrap_or(DEFAULT_GRACE)
    }

    pub fn grace_after_failure(&self) -> Duration {
        self.grace.unwrap_or(DEFAULT_GRACE_AFTER_FAILURE)
    }

    /// How long a host, or the launcher, may stay silent before it counts as lost.
    pub fn link_timeout(&self) -> Duration {
        self.link_timeout.unwrap_or(DEFAULT_LINK_TIMEOUT)
    }
}
