//! The agents below the launcher, or below another agent.
//!
//! Agents form a tree, so that no process starts or talks to more than a few of them. A branch is
//! one agent and the hosts that are reached through it.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, PipeReader};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::agent::{Assignment, Dispatch, Report};
use super::family::Family;
use super::job::Job;
use super::output::Output;
use super::remote::{Departure, Remote, Tidings};
use super::step::Listeners;
use super::sys::Inheritance;

/// How long remote shells get to end by themselves once their links are closed.
const PARTING_TIME: Duration = Duration::from_millis(300);

/// What is needed to start the agents of some hosts.
pub struct Planting<'a> {
    /// With all that other hosts cannot inherit.
    pub job: &'a Job,
    pub hosts: &'a [usize],
    /// Where the agents wait, if `srun` has started them already.
    pub listeners: Option<&'a Listeners>,
    pub inheritance: Inheritance,
    /// Rank 0's input, if it runs on the first host.
    pub stdin: Option<PipeReader>,
    pub output: &'a mut Output,
    pub family: &'a mut Family,
}

struct Branch {
    /// Its agent's own.
    host: usize,
    /// Its hosts on which processes of the job may be running.
    busy: BTreeSet<usize>,
    remote: Option<Remote>,
    is_lost: bool,
}

/// How the hosts of some branches left.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Parting {
    /// A host whose output did not all arrive.
    pub cut_short: Option<usize>,
    /// What the remote shells of lost hosts had to say.
    pub complaints: Vec<(usize, String)>,
}

/// All branches of one process.
pub struct Branches {
    branches: Vec<Branch>,
    branch_of_host: HashMap<usize, usize>,
    tidings: mpsc::UnboundedReceiver<Tidings>,
    pending: Vec<Report>,
    parting: Parting,
}

/// Cuts `hosts` into at most `most` runs of nearly one length.
fn split(hosts: &[usize], most: usize) -> impl Iterator<Item = &[usize]> {
    let count = most.min(hosts.len());
    (0..count).map(move |run| &hosts[run * hosts.len() / count..(run + 1) * hosts.len() / count])
}

impl Branches {
    /// Starts an agent for each branch. A branch that cannot be started is reported as lost.
    pub fn start(planting: Planting) -> io::Result<Branches> {
        let Planting { job, hosts, listeners, inheritance, mut stdin, output, family } = planting;
        let (sender, tidings) = mpsc::unbounded_channel();
        let mut all = Branches {
            branches: Vec::new(),
            branch_of_host: HashMap::new(),
            tidings,
            pending: Vec::new(),
            parting: Parting::default(),
        };
        for (branch, hosts) in split(hosts, job.fan_out()).enumerate() {
            all.branch_of_host.extend(hosts.iter().map(|&host| (host, branch)));
            let sinks = output.connect_host()?;
            let assignment = Assignment {
                job: job.clone(),
                host: hosts[0],
                below: hosts[1..].to_vec(),
                listeners: listeners.map(|listeners| listeners.of(hosts)),
                streams: sinks.len(),
            };
            let (stdin, tidings) = (stdin.take(), sender.clone());
            let departure = Departure { assignment, branch, inheritance, stdin, sinks, tidings };
            let started = Remote::start(departure).map_err(|error| {
                let _ = sender.send((branch, Err(error.to_string())));
            });
            let (busy, remote) = (hosts.iter().copied().collect(), started.ok());
            remote.iter().filter_map(|remote| remote.shell).for_each(|shell| family.spare(shell));
            all.branches.push(Branch { host: hosts[0], busy, remote, is_lost: false });
        }
        Ok(all)
    }

    /// Waits until there may be reports. Cancelling it loses nothing.
    pub async fn stirred(&mut self) {
        if self.pending.is_empty() {
            match self.tidings.recv().await {
                Some(tidings) => self.take_in(tidings),
                None => std::future::pending().await,
            }
        }
    }

    /// What the agents have reported since the last call, and which of them were lost.
    pub fn reports(&mut self) -> Vec<Report> {
        while let Ok(tidings) = self.tidings.try_recv() {
            self.take_in(tidings);
        }
        std::mem::take(&mut self.pending)
    }

    fn take_in(&mut self, (index, report): Tidings) {
        let branch = &mut self.branches[index];
        let report = match report {
            _ if branch.is_lost => return,
            Ok(report) => report,
            Err(why) => return self.lose(index, &why),
        };
        let is_its_own = match report {
            Report::News(host, _) => branch.busy.contains(&host),
            Report::Failed(_) => true,
            Report::Idle(host) => branch.busy.remove(&host),
            Report::Lost { ref hosts, .. } => hosts.iter().all(|host| branch.busy.remove(host)),
            Report::Parted(Parting { cut_short, complaints }) => {
                self.parting.cut_short = self.parting.cut_short.or(cut_short);
                return self.parting.complaints.extend(complaints);
            }
        };
        if is_its_own {
            self.pending.push(report);
        } else {
            self.lose(index, "its agent speaks of hosts that are not its own");
        }
    }

    fn lose(&mut self, index: usize, why: &str) {
        let branch = &mut self.branches[index];
        let hosts = Vec::from_iter(std::mem::take(&mut branch.busy));
        if !hosts.is_empty() {
            branch.is_lost = true;
            branch.remote.iter().for_each(Remote::hang_up);
            self.pending.push(Report::Lost { through: branch.host, hosts, why: why.to_owned() });
        }
    }

    /// Gives up on the hosts that still have processes. Their agents kill those on their own.
    pub fn abandon(&mut self) {
        for index in 0..self.branches.len() {
            self.lose(index, "its processes did not end when they were killed");
        }
    }

    /// Passes an order down. False if it is for a single host that is in no branch.
    pub fn pass_on(&self, dispatch: &Dispatch) -> bool {
        let branches = match dispatch.host.map(|host| self.branch_of_host.get(&host)) {
            None => &self.branches[..],
            Some(Some(&branch)) => &self.branches[branch..=branch],
            Some(None) => return false,
        };
        let remotes = branches.iter().flat_map(|branch| &branch.remote);
        remotes.for_each(|remote| remote.order(dispatch.clone()));
        true
    }

    pub fn is_empty(&self) -> bool {
        self.branches.is_empty()
    }

    /// Whether the job has no process left on any of these hosts that can be reached.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.branches.iter().all(|branch| branch.busy.is_empty())
    }

    /// Takes the last output from the agents, and hangs up on them.
    pub async fn part(&mut self) -> Parting {
        for Branch { host, remote, .. } in &mut self.branches {
            let Some(remote) = remote else { continue };
            if !remote.drain().await {
                self.parting.cut_short.get_or_insert(*host);
            }
            remote.hang_up();
        }
        // An agent tells of its own parting before it ends its output.
        self.reports();
        let deadline = Instant::now() + PARTING_TIME;
        for Branch { host, remote, is_lost, .. } in &mut self.branches {
            let Some(remote) = remote else { continue };
            let complaint = timeout_at(deadline, remote.complaint()).await.unwrap_or_default();
            self.parting.complaints.extend(is_lost.then_some((*host, complaint)));
        }
        std::mem::take(&mut self.parting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depth(hosts: &[usize], reached: &mut Vec<usize>) -> usize {
        let below = split(hosts, 64).map(|branch| {
            reached.push(branch[0]);
            1 + depth(&branch[1..], reached)
        });
        below.max().unwrap_or(0)
    }

    #[test]
    fn the_tree_reaches_each_host_once_in_few_levels() {
        for (count, levels) in [(0, 0), (1, 1), (64, 1), (65, 2), (4160, 2), (200_000, 3)] {
            let (hosts, mut reached) = (Vec::from_iter(0..count), Vec::new());
            assert_eq!(depth(&hosts, &mut reached), levels, "{count} hosts");
            assert!(reached == hosts, "{count} hosts");
        }
    }
}
