//! The launcher's stand-in on another host: it starts that host's ranks and the agents below it,
//! passes reports up and orders down, and decides nothing.
//!
//! It greets, reads its [`Assignment`], and then talks over a [`Link`] on stdin and stdout, or under
//! `srun` on a socket. When that breaks, or the agent is told to end, it kills all that it started.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rankwire_pmi::frame::Frames;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::branches::{Branches, Parting, Planting};
use super::inbox::Inbox;
use super::job::Job;
use super::link::{End, Link};
use super::node::{News, Node, Order};
use super::output::{Output, Relay};
use super::signals::{self, Received};
use super::spawn::Crew;
use super::step::{self, Listeners};
use super::sys::{self, Inheritance};
use super::verdict::Verdict;
use super::{front, say};

/// The word that makes `rankwire run` an agent.
pub const FLAG: &str = "--agent";

/// The same under `srun`.
pub const LISTENING_FLAG: &str = "--agent-in-step";

/// The start of an agent's first line. What comes before it is a login script's.
pub const GREETING: &str = "\0rankwire agent ";

/// The rest of that line. The number after the slash changes with the messages' layout.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/3");

/// The link's own time limit comes with the assignment, and until then this one holds.
const ASSIGNMENT_PATIENCE: Duration = Duration::from_secs(120);

/// What an agent is to run.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub job: Job,
    pub host: usize,
    /// The hosts that are reached through it.
    pub below: Vec<usize>,
    pub listeners: Option<Listeners>,
    /// 2, or 1 if stdout and stderr are to be one stream.
    pub streams: usize,
}

/// An order on its way down.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dispatch {
    /// `None` for all.
    pub host: Option<usize>,
    pub order: Order,
}

/// What an agent tells the launcher, of its own host or of one below.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// A host, and what its ranks did.
    News(usize, Vec<(usize, News)>),
    /// A rank could not be started.
    Failed(Verdict),
    /// No process of the job is left on the host.
    Idle(usize),
    /// The link to the agent of `through` broke, and these hosts of its branch were not idle.
    Lost { through: usize, hosts: Vec<usize>, why: String },
    /// The agent has hung up on those below it.
    Parted(Parting),
}

/// The words that start an agent with `flag`, on a host that has this program under the same path.
pub fn command_line(flag: &str) -> io::Result<Vec<OsString>> {
    let program = std::env::current_exe()?;
    let is_launcher = program.ends_with("mpiexec") || program.ends_with("mpirun");
    let run = (!is_launcher).then(|| "run".into());
    Ok([program.into()].into_iter().chain(run).chain([flag.into()]).collect())
}

/// Runs an agent and returns its exit code.
pub fn run(listens: bool) -> io::Result<u8> {
    // Only the keeper holds the link, so that the launcher hears of its death at once.
    let from = io::stdin().as_fd().try_clone_to_owned()?;
    let to = io::stdout().as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    front::run("agent", None, async move |inheritance, inbox| {
        let (mut from, mut to) = (End::reading(from)?, End::writing(to)?);
        if listens {
            (from, to) = tokio::select! {
                link = step::await_link(from, to) => link?,
                signal = inbox.next_interrupt() => return Ok(signals::exit_code(signal)),
            };
        }
        keep(inheritance, inbox, from, to).await
    })
}

async fn keep(inheritance: Inheritance, inbox: Inbox, from: End, to: End) -> io::Result<u8> {
    to.write_all(format!("{GREETING}{VERSION}\n").as_bytes()).await?;
    let mut frames = Frames::default();
    let Assignment { job, host, below, listeners, streams } = tokio::select! {
        assignment = read_assignment(&from, &mut frames) => assignment?,
        signal = inbox.next_interrupt() => return Ok(signals::exit_code(signal)),
    };
    let ranks = job.ranks_on(host);
    let mut link = Link::new(job.link_timeout());
    let mut files = Vec::new();
    for _ in 0..streams {
        let (source, file) = io::pipe()?;
        link.send_stream(End::reading(source)?);
        files.push(OwnedFd::from(file));
    }
    let mut stdin: Option<PipeReader> = None;
    if ranks.first() == Some(&0) {
        let (reader, sink) = io::pipe()?;
        link.receive_stream(End::writing(sink)?);
        stdin = Some(reader);
    }
    let kept_open = files.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?;
    let mut output = Output::to(files);
    let branch_count = below.len().min(job.fan_out());
    let (mut node, failure) = Node::start(Crew {
        job: &job,
        ranks,
        branch_count,
        inheritance,
        stdin,
        output: &mut output,
    })?;
    let branches = Branches::start(Planting {
        job: &job,
        hosts: &below,
        listeners: listeners.as_ref(),
        inheritance,
        stdin: None,
        output: &mut output,
        family: &mut node.family,
    })?;
    let relay = output.start()?;

    // With room for few reports, a slow link holds back ranks that trace.
    let (reports, outgoing) = mpsc::channel(4);
    let (to_agent, orders) = mpsc::unbounded_channel();
    let linked = link.run((frames, from, to), outgoing, |order| drop(to_agent.send(order)));
    let mut agent =
        Agent { host, is_in_step: listeners.is_some(), node, branches, orders, reports, kept_open };
    let ended = tokio::select! {
        _ = linked => Ok(0),
        signal = agent.serve(failure, relay, &inbox) => signal.map(|signal| {
            say(&format!("the agent was ended by {}", signals::describe(signal)));
            signals::exit_code(signal)
        }),
    };
    agent.node.family.end_all();
    ended
}

async fn read_assignment(from: &End, frames: &mut Frames) -> io::Result<Assignment> {
    let unexpected = || io::Error::other(format!("{FLAG} is for the launcher's own use"));
    loop {
        if let Some(assignment) = frames.take().map_err(|_| unexpected())? {
            return Ok(assignment);
        }
        frames.push(&timeout(ASSIGNMENT_PATIENCE, from.read()).await?.ok_or_else(unexpected)?);
    }
}

struct Agent {
    host: usize,
    /// Slurm signals the ranks along with their agent, and gives them time to end by themselves.
    is_in_step: bool,
    node: Node,
    branches: Branches,
    orders: mpsc::UnboundedReceiver<Dispatch>,
    reports: mpsc::Sender<Report>,
    /// Our output, whose end tells the other side that it has had our last report.
    kept_open: Vec<OwnedFd>,
}

impl Agent {
    /// Serves until a signal ends the agent, and returns that signal.
    async fn serve(
        &mut self,
        failure: Option<Verdict>,
        relay: Relay,
        inbox: &Inbox,
    ) -> io::Result<i32> {
        if let Some(verdict) = failure {
            self.report(Report::Failed(verdict)).await?;
        }
        if let Some(signal) = self.pass_until_idle(inbox).await? {
            return Ok(signal);
        }
        let finish = async {
            let parting = self.branches.part().await;
            self.report(Report::Parted(parting)).await?;
            relay.finish().await;
            self.kept_open.clear();
            std::future::pending().await
        };
        tokio::select! {
            failed = finish => failed,
            signal = inbox.next_interrupt() => Ok(signal),
        }
    }

    /// Passes news up and orders down until no process is left here or below, or a signal comes.
    async fn pass_until_idle(&mut self, inbox: &Inbox) -> io::Result<Option<i32>> {
        let (mut is_idle, mut children_changed) = (false, true);
        loop {
            let news = self.node.news(std::mem::take(&mut children_changed))?;
            if !news.is_empty() && !is_idle {
                self.report(Report::News(self.host, news)).await?;
            }
            if !is_idle && self.node.is_idle() {
                is_idle = true;
                self.report(Report::Idle(self.host)).await?;
            }
            for report in self.branches.reports() {
                self.report(report).await?;
            }
            if is_idle && self.branches.is_idle() {
                return Ok(None);
            }
            tokio::select! {
                stirred = self.node.stirred() => stirred?,
                () = self.branches.stirred() => {}
                Some(dispatch) = self.orders.recv() => {
                    self.branches.pass_on(&dispatch);
                    if dispatch.host.is_none_or(|host| host == self.host) {
                        self.node.carry_out(&dispatch.order);
                    }
                }
                received = inbox.next(true) => {
                    let signal = received.map_or(libc::SIGKILL, |Received { signal, .. }| signal);
                    children_changed = signal == libc::SIGCHLD;
                    let is_ending = signals::ENDING.contains(&signal) && !sys::is_ignored(signal);
                    if received.is_none() || is_ending && !self.is_in_step {
                        return Ok(Some(signal));
                    }
                }
            }
        }
    }

    async fn report(&self, report: Report) -> io::Result<()> {
        self.reports.send(report).await.map_err(io::Error::other)
    }
}
