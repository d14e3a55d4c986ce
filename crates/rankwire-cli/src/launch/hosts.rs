//! All hosts of a job as the keeper sees them: this one directly, the others through their agents.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::agent::Report;
use super::job::Job;
use super::node::{News, Node, Order};
use super::output::Output;
use super::remote::{Departure, Remote, Tidings};
use super::spawn::Crew;
use super::sys::Inheritance;
use super::verdict::Verdict;

/// How long remote shells get to end by themselves once their links are closed.
const PARTING_TIME: Duration = Duration::from_millis(300);

/// Something that the keeper must know.
pub enum Development {
    Rank(usize, News),
    /// A rank could not be started.
    Failed(Verdict),
    /// Nothing more will be heard of these ranks. The verdict says why.
    Lost(Vec<usize>, Verdict),
}

/// The job's hosts.
pub struct Hosts<'a> {
    job: &'a Job,
    node: Node,
    remotes: BTreeMap<usize, Remote>,
    /// The other hosts on which processes of the job may be running.
    busy: Vec<usize>,
    first_lost: Option<usize>,
    tidings: mpsc::UnboundedReceiver<Tidings>,
    pending: Vec<Development>,
}

impl<'a> Hosts<'a> {
    /// Starts the local ranks and the agents. `stdin` is for a rank 0 on another host.
    pub fn start(
        job: &'a Job,
        inheritance: Inheritance,
        mut stdin: Option<PipeReader>,
        output: &mut Output,
    ) -> io::Result<Hosts<'a>> {
        let ranks = (0..job.size()).filter(|&rank| job.host_of(rank).is_local).collect();
        let (node, failure) = Node::start(Crew { job, ranks, inheritance, stdin: None, output })?;
        let (sender, tidings) = mpsc::unbounded_channel();
        let pending = failure.map(Development::Failed).into_iter().collect();
        let (remotes, busy) = (BTreeMap::new(), Vec::new());
        let mut hosts = Hosts { job, node, remotes, busy, first_lost: None, tidings, pending };
        // Only now has the keeper left the terminal, whose Ctrl-C must not reach the remote shells.
        for host in (0..job.hosts.len()).filter(|&host| !job.hosts[host].is_local) {
            let (sinks, stdin, tidings) = (output.connect_host()?, stdin.take(), sender.clone());
            hosts.busy.push(host);
            match Remote::start(Departure { job, host, inheritance, stdin, sinks, tidings }) {
                Ok(remote) => {
                    hosts.node.family.spare(remote.shell);
                    hosts.remotes.insert(host, remote);
                }
                Err(error) => hosts.lose(host, &error.to_string()),
            }
        }
        Ok(hosts)
    }

    /// Waits until there may be developments. Cancelling it loses nothing.
    pub async fn stirred(&mut self) -> io::Result<()> {
        if !self.pending.is_empty() {
            return Ok(());
        }
        tokio::select! {
            stirred = self.node.stirred() => stirred?,
            Some(tidings) = self.tidings.recv() => self.take_in(tidings),
        }
        Ok(())
    }

    /// All that has happened since the last call.
    pub fn developments(&mut self, children_changed: bool) -> io::Result<Vec<Development>> {
        while let Ok(tidings) = self.tidings.try_recv() {
            self.take_in(tidings);
        }
        let local = self.node.news(children_changed)?;
        self.pending.extend(local.into_iter().map(|(rank, news)| Development::Rank(rank, news)));
        Ok(std::mem::take(&mut self.pending))
    }

    fn take_in(&mut self, (host, report): Tidings) {
        if !self.busy.contains(&host) {
            return;
        }
        match report {
            Ok(Report::News(news)) => {
                if news.iter().any(|&(rank, _)| self.job.placement.get(rank) != Some(&host)) {
                    return self.lose(host, "its agent speaks of ranks that are not its own");
                }
                let news = news.into_iter().map(|(rank, news)| Development::Rank(rank, news));
                self.pending.extend(news);
            }
            Ok(Report::Failed(verdict)) => self.pending.push(Development::Failed(verdict)),
            Ok(Report::Idle) => self.busy.retain(|&busy| busy != host),
            Err(why) => self.lose(host, &why),
        }
    }

    fn lose(&mut self, host: usize, why: &str) {
        self.busy.retain(|&busy| busy != host);
        self.remotes.get(&host).inspect(|remote| remote.hang_up());
        self.first_lost.get_or_insert(host);
        let (ranks, name) = (self.job.ranks_on(host), &self.job.hosts[host].name);
        let message = format!("lost {} on {name}: {why}", super::hang::name_ranks(&ranks));
        self.pending.push(Development::Lost(ranks, Verdict { code: 1, message: Some(message) }));
    }

    /// Gives up on the hosts that still have processes. Their agents kill those on their own.
    pub fn abandon_others(&mut self) {
        for host in self.busy.clone() {
            self.lose(host, "its processes did not end when they were killed");
        }
    }

    /// Gives an order to the host of `rank`.
    pub fn order_for(&mut self, rank: usize, order: Order) {
        self.order_host(self.job.placement[rank], order);
    }

    pub fn order_host(&mut self, host: usize, order: Order) {
        match self.remotes.get(&host) {
            Some(remote) => remote.order(order),
            None => self.node.carry_out(&order),
        }
    }

    pub fn order_all(&mut self, order: &Order) {
        self.order_others(order);
        self.node.carry_out(order);
    }

    pub fn order_others(&self, order: &Order) {
        self.remotes.values().for_each(|remote| remote.order(order.clone()));
    }

    /// Whether the job has no process left on any host that we can reach.
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty() && self.node.is_idle()
    }

    pub fn remove_shared_memory(&self) {
        self.node.family.remove_shared_memory();
    }

    /// Takes the last output from the other hosts and ends their remote shells.
    pub async fn part(mut self) -> Parting {
        let mut parting = Parting { cut_short: None, complaint: String::new() };
        for (&host, remote) in &mut self.remotes {
            if !remote.drain().await {
                parting.cut_short.get_or_insert_with(|| self.job.hosts[host].name.clone());
            }
            remote.hang_up();
        }
        let deadline = Instant::now() + PARTING_TIME;
        for (&host, remote) in &mut self.remotes {
            let complaint = timeout_at(deadline, remote.complaint()).await.unwrap_or_default();
            if self.first_lost == Some(host) {
                parting.complaint = complaint;
            }
        }
        if !self.remotes.is_empty() {
            self.node.family.end_all();
        }
        parting
    }
}

/// How the other hosts left.
pub struct Parting {
    /// A host whose output did not all arrive.
    pub cut_short: Option<String>,
    /// What the remote shell of the first lost host had to say.
    pub complaint: String,
}
