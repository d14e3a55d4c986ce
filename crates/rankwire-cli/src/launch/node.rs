//! The ranks on one host: it reports what they do and carries out orders, and decides nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use super::family::Family;
use super::spawn::{self, Crew};
use super::verdict::Verdict;
use super::watch::Watch;
use super::{signals, sys};

/// Something that a rank did.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    /// It was started with the CPUs and GPUs that the text names, if the user asked to be told.
    Bound(String),
    /// Bytes came on its PMI socket.
    Sent(Vec<u8>),
    /// Bytes came on its socket for inquiries. None, when it opens a new one.
    Testified(Vec<u8>),
    /// It goes on asking without reading the replies.
    Deaf,
    /// Its PMI socket closed.
    HungUp,
    /// The process that joined the job on behalf of a wrapper script ended.
    JoinerEnded,
    /// The process that we started ended; how, follows.
    Ended,
    Exited(u8),
    Killed(u8),
}

/// Something to do to the ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Reply {
        rank: usize,
        bytes: Vec<u8>,
    },
    /// Send every rank these bytes.
    Release(Vec<u8>),
    /// Watch the process that last wrote to this rank's socket.
    FollowJoiner(usize),
    /// Ask every rank what it waits for.
    Inquire,
    /// Signal the ranks and all their descendants.
    SignalAll(Vec<i32>),
    /// Signal the processes that we started.
    SignalRanks(i32),
    /// The same, but only those that have a handler for it.
    SignalHandlers(i32),
}

/// One host's share of a job.
pub struct Node {
    /// The job's numbers for our ranks, in order. Everything else here goes by index in this.
    ranks: Vec<usize>,
    /// `None` once reaped, or if never started.
    pids: Vec<Option<Pid>>,
    watch: Watch,
    has_news: AsyncFd<OwnedFd>,
    pending: Vec<(usize, News)>,
    pub family: Family,
}

impl Node {
    /// Starts the ranks, and says why if not all could be. Those count as having exited.
    pub fn start(crew: Crew) -> io::Result<(Node, Option<Verdict>)> {
        let (family, ranks) = (Family::adopt()?, crew.ranks.clone());
        let spawn::Started { pids, watch, bindings, failure } = spawn::start(crew)?;
        let unstarted = (pids.len()..ranks.len()).map(|index| (index, News::Exited(0)));
        let pending = bindings.into_iter().map(News::Bound).enumerate().chain(unstarted).collect();
        let pids = (0..ranks.len()).map(|index| pids.get(index).copied()).collect();
        let has_news = sys::readable(watch.descriptor().try_clone_to_owned()?)?;
        Ok((Node { ranks, pids, watch, has_news, pending, family }, failure))
    }

    /// Waits until there may be news other than of a child's end, which SIGCHLD announces.
    pub async fn stirred(&self) -> io::Result<()> {
        if self.pending.is_empty() {
            self.has_news.readable().await?.clear_ready();
        }
        Ok(())
    }

    /// All that has happened since the last call, oldest first, each with its rank.
    pub fn news(&mut self, children_changed: bool) -> io::Result<Vec<(usize, News)>> {
        // Reaped first and reported last, so that all that a rank said before its end is known.
        let reap = || children_changed.then(|| self.family.reap())?;
        let exits: Vec<_> = std::iter::from_fn(reap).collect();
        let mut news = std::mem::take(&mut self.pending);
        self.watch.collect(&mut news)?;
        for (pid, status) in exits {
            let Some(index) = self.pids.iter().position(|&ours| ours == Some(pid)) else {
                continue;
            };
            self.pids[index] = None;
            let exited = News::Exited(status.exit_status().unwrap_or(1) as u8);
            news.push((
                index,
                status.terminating_signal().map_or(exited, |s| News::Killed(s as u8)),
            ));
        }
        Ok(news.into_iter().map(|(index, news)| (self.ranks[index], news)).collect())
    }

    pub fn carry_out(&mut self, order: &Order) {
        let running = self.pids.iter().flatten().copied();
        match *order {
            Order::Reply { rank, ref bytes } => {
                if let Ok(index) = self.ranks.binary_search(&rank) {
                    self.reply(index, bytes[..].into());
                }
            }
            Order::Release(ref bytes) => {
                let bytes = Arc::<[u8]>::from(&bytes[..]);
                (0..self.ranks.len()).for_each(|index| self.reply(index, bytes.clone()));
            }
            Order::FollowJoiner(rank) => {
                if let Ok(index) = self.ranks.binary_search(&rank)
                    && let Some(joiner) = self.watch.last_sender(index)
                    && Some(joiner) != self.pids[index]
                {
                    self.family.note(joiner);
                    self.watch.follow_joiner(index, joiner);
                }
            }
            Order::Inquire => self.watch.inquire(),
            Order::SignalAll(ref signals) => self.family.signal_all(signals),
            Order::SignalRanks(signal) => running.for_each(|pid| sys::kill(pid, signal)),
            Order::SignalHandlers(signal) => running
                .filter(|&pid| signals::is_caught(pid, signal))
                .for_each(|pid| sys::kill(pid, signal)),
        }
    }

    /// Whether the ranks and all that they started are gone.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.pids.iter().all(Option::is_none) && self.family.is_empty()
    }

    fn reply(&mut self, index: usize, bytes: Arc<[u8]>) {
        if !self.watch.reply(index, bytes) {
            self.pending.push((index, News::Deaf));
        }
    }
}
