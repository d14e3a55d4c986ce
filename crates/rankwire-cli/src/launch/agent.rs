//! The launcher's stand-in on another host: it starts that host's ranks and obeys the launcher.
//!
//! It greets, reads its [`Assignment`], and then talks over a [`Link`] on stdin and stdout. When
//! that breaks, or the agent is told to end, it kills all that it started.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rankwire_pmi::frame::Frames;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::inbox::Inbox;
use super::job::Job;
use super::link::{End, Link};
use super::node::{News, Node, Order};
use super::output::{Output, Relay};
use super::signals::{self, Received};
use super::spawn::Crew;
use super::sys::{self, Inheritance};
use super::verdict::Verdict;
use super::{front, say};

/// The word that makes `rankwire run` an agent.
pub const FLAG: &str = "--agent";

/// The start of an agent's first line. What comes before it is a login script's.
pub const GREETING: &str = "\0rankwire agent ";

/// The rest of that line. The number after the slash changes with the messages' layout.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/2");

/// The link's own time limit comes with the assignment, and until then this one holds.
const ASSIGNMENT_PATIENCE: Duration = Duration::from_secs(120);

/// What an agent is to run.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub job: Job,
    pub host: usize,
    /// 2, or 1 if stdout and stderr are to be one stream.
    pub streams: usize,
}

/// What an agent tells the launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    News(Vec<(usize, News)>),
    /// A rank could not be started.
    Failed(Verdict),
    /// No process of the job is left on the host.
    Idle,
}

/// Runs an agent and returns its exit code.
pub fn run() -> io::Result<u8> {
    // Only the keeper holds the link, so that the launcher hears of its death at once.
    let from = io::stdin().as_fd().try_clone_to_owned()?;
    let to = io::stdout().as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    front::run("agent", None, async move |inheritance, inbox| {
        keep(inheritance, inbox, End::reading(from)?, End::writing(to)?).await
    })
}

async fn keep(inheritance: Inheritance, inbox: Inbox, from: End, to: End) -> io::Result<u8> {
    to.write_all(format!("{GREETING}{VERSION}\n").as_bytes()).await?;
    let mut frames = Frames::default();
    let Assignment { job, host, streams } = tokio::select! {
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
    let mut output = Output::to(files);
    let (mut node, failure) =
        Node::start(Crew { job: &job, ranks, inheritance, stdin, output: &mut output })?;
    let relay = output.start()?;

    // With room for few reports, a slow link holds back ranks that trace.
    let (reports, outgoing) = mpsc::channel(4);
    let (to_node, orders) = mpsc::unbounded_channel();
    let linked = link.run((frames, from, to), outgoing, |order| drop(to_node.send(order)));
    let ended = tokio::select! {
        _ = linked => Ok(0),
        ended = serve(&mut node, failure, relay, &inbox, orders, reports) => ended,
    };
    node.family.end_all();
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

/// Passes news up and orders down, until a signal ends the agent.
async fn serve(
    node: &mut Node,
    failure: Option<Verdict>,
    relay: Relay,
    inbox: &Inbox,
    mut orders: mpsc::UnboundedReceiver<Order>,
    reports: mpsc::Sender<Report>,
) -> io::Result<u8> {
    let report = async |report| reports.send(report).await.map_err(io::Error::other);
    if let Some(verdict) = failure {
        report(Report::Failed(verdict)).await?;
    }
    let (mut relay, mut children_changed) = (Some(relay), true);
    loop {
        let news = node.news(std::mem::take(&mut children_changed))?;
        if !news.is_empty() {
            report(Report::News(news)).await?;
        }
        if let Some(relay) = relay.take_if(|_| node.is_idle()) {
            tokio::spawn(relay.finish());
            report(Report::Idle).await?;
        }
        tokio::select! {
            stirred = node.stirred() => stirred?,
            Some(order) = orders.recv() => node.carry_out(&order),
            received = inbox.next(true) => {
                let signal = received.map_or(libc::SIGKILL, |Received { signal, .. }| signal);
                children_changed = signal == libc::SIGCHLD;
                if received.is_none() || signals::ENDING.contains(&signal) && !sys::is_ignored(signal) {
                    say(&format!("the agent was ended by {}", signals::describe(signal)));
                    return Ok(signals::exit_code(signal));
                }
            }
        }
    }
}
