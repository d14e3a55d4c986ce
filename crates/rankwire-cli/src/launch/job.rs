//! What to run and where: the checked form of a command line, which agents are sent too.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::binding::Binding;

/// Far above any node's core count, and far below what would bring a node down.
pub const MOST_RANKS: usize = 4096;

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
    pub label: bool,
    pub binding: Binding,
    pub gpu_per_rank: bool,
    pub grace: Option<Duration>,
    pub timeout: Option<Duration>,
    pub link_timeout: Option<Duration>,
    /// The program that reaches other hosts, if not ssh.
    pub remote_shell: Option<OsString>,
    /// Other hosts get all of our environment, not only the library's settings.
    pub forward_everything: bool,
    #[serde(skip)]
    pub trace: Option<PathBuf>,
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
