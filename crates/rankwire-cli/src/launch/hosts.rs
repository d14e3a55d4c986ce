//! All hosts of a job as the keeper sees them: this one directly, the others through their agents.

use std::io::{self, PipeReader};

use super::agent::{Dispatch, Report};
use super::branches::{Branches, Planting};
use super::environment;
use super::family::Family;
use super::job::Job;
use super::node::{News, Node, Order};
use super::output::Output;
use super::spawn::Crew;
use super::step::Step;
use super::sys::Inheritance;
use super::verdict::Verdict;
use rankwire_pmi::hang::name_ranks;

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
    branches: Branches,
    /// The `srun` that has started the agents, if one did.
    step: Option<Step>,
    first_lost: Option<usize>,
    pending: Vec<Development>,
}

/// How the other hosts left.
pub struct Farewell {
    /// A host whose output did not all arrive.
    pub cut_short: Option<String>,
    /// What the remote shell of the first lost host, or `srun`, had to say.
    pub complaint: String,
}

impl<'a> Hosts<'a> {
    /// Starts the local ranks and the agents. `stdin` is for a rank 0 on another host.
    pub async fn start(
        job: &'a Job,
        inheritance: Inheritance,
        stdin: Option<PipeReader>,
        output: &mut Output,
    ) -> io::Result<Hosts<'a>> {
        let ranks = (0..job.size()).filter(|&rank| job.host_of(rank).is_local).collect();
        let hosts = Vec::from_iter((0..job.hosts.len()).filter(|&host| !job.hosts[host].is_local));
        let branch_count = hosts.len().min(job.fan_out());
        let crew = Crew { job, ranks, branch_count, inheritance, stdin: None, output };
        let (mut node, failure) = Node::start(crew)?;
        // Only now has the keeper left the terminal, whose Ctrl-C must not reach the remote shells.
        let step = match job.uses_srun {
            true => Some(Step::start(job, &hosts, inheritance, &mut node.family).await?),
            false => None,
        };
        let exported = if hosts.is_empty() { Job::default() } else { environment::exported(job)? };
        let branches = Branches::start(Planting {
            job: &exported,
            hosts: &hosts,
            listeners: step.as_ref().map(|step| &step.listeners),
            inheritance,
            stdin,
            output,
            family: &mut node.family,
        })?;
        let pending = failure.map(Development::Failed).into_iter().collect();
        Ok(Hosts { job, node, branches, step, first_lost: None, pending })
    }

    /// Waits until there may be developments. Cancelling it loses nothing.
    pub async fn stirred(&mut self) -> io::Result<()> {
        tokio::select! {
            stirred = self.node.stirred() => stirred,
            () = self.branches.stirred() => Ok(()),
        }
    }

    /// All that has happened since the last call.
    pub fn developments(&mut self, children_changed: bool) -> io::Result<Vec<Development>> {
        self.branches.reports().into_iter().for_each(|report| self.take_in(report));
        let local = self.node.news(children_changed)?;
        self.pending.extend(local.into_iter().map(|(rank, news)| Development::Rank(rank, news)));
        Ok(std::mem::take(&mut self.pending))
    }

    fn take_in(&mut self, report: Report) {
        match report {
            Report::News(host, news) => {
                if news.iter().any(|&(rank, _)| self.job.placement.get(rank) != Some(&host)) {
                    return self.lose(host, &[host], "its agent speaks of ranks not its own");
                }
                let news = news.into_iter().map(|(rank, news)| Development::Rank(rank, news));
                self.pending.extend(news);
            }
            Report::Failed(verdict) => self.pending.push(Development::Failed(verdict)),
            Report::Lost { through, hosts, why } => self.lose(through, &hosts, &why),
            Report::Idle(_) | Report::Parted(_) => {}
        }
    }

    /// `hosts` are in order, and were reached `through` one that may be among them.
    fn lose(&mut self, through: usize, hosts: &[usize], why: &str) {
        self.first_lost.get_or_insert(through);
        let is_lost = |&rank: &usize| hosts.binary_search(&self.job.placement[rank]).is_ok();
        let ranks: Vec<_> = (0..self.job.size()).filter(is_lost).collect();
        let name = self.job.hosts.get(through).map_or("", |host| &host.name);
        let place = match hosts.iter().filter(|&&host| host != through).count() {
            0 => name.to_owned(),
            1 => format!("{name} and the host behind it"),
            count => format!("{name} and the {count} hosts behind it"),
        };
        let message = format!("lost {} on {place}: {why}", name_ranks(&ranks));
        self.pending.push(Development::Lost(ranks, Verdict { code: 1, message: Some(message) }));
    }

    /// Gives up on the hosts that still have processes. Their agents kill those on their own.
    pub fn abandon_others(&mut self) {
        self.branches.abandon();
    }

    /// Gives an order to the host of `rank`.
    pub fn order_for(&mut self, rank: usize, order: Order) {
        self.order_host(self.job.placement[rank], order);
    }

    pub fn order_host(&mut self, host: usize, order: Order) {
        let dispatch = Dispatch { host: Some(host), order };
        if !self.branches.pass_on(&dispatch) {
            self.node.carry_out(&dispatch.order);
        }
    }

    pub fn order_all(&mut self, order: &Order) {
        self.order_others(order);
        self.node.carry_out(order);
    }

    pub fn order_others(&self, order: &Order) {
        self.branches.pass_on(&Dispatch { host: None, order: order.clone() });
    }

    /// Whether the job has no process left on any host that we can reach.
    pub fn is_idle(&self) -> bool {
        self.branches.is_idle() && self.node.is_idle()
    }

    /// The job's processes on this host.
    pub fn family(&mut self) -> &mut Family {
        &mut self.node.family
    }

    /// Takes the last output from the other hosts and ends their remote shells.
    pub async fn part(mut self) -> Farewell {
        let parting = self.branches.part().await;
        let of_first = parting.complaints.into_iter().find(|it| Some(it.0) == self.first_lost);
        let complaint = match self.step {
            Some(step) => step.finish().await,
            None => of_first.map(|(_, complaint)| complaint).unwrap_or_default(),
        };
        if !self.branches.is_empty() {
            self.node.family.end_all();
        }
        let cut_short = parting.cut_short.and_then(|host| self.job.hosts.get(host));
        Farewell { cut_short: cut_short.map(|host| host.name.clone()), complaint }
    }
}
