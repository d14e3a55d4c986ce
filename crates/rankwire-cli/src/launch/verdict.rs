//! Decides which rank failed first, and so the job's exit code. No I/O and no clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::signals;

/// After a failure, other ranks get this long to finish a message or report an error of their own.
const LINGER: Duration = Duration::from_millis(200);

/// How long a rank that has left the job is given to exit, so that its exit code can be known.
const SETTLE: Duration = Duration::from_millis(1200);

/// How a job ended.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Verdict {
    pub code: u8,
    pub message: Option<String>,
}

impl Verdict {
    /// The job was ended by a signal to the launcher, which the user knows of.
    pub fn interrupted(signal: i32) -> Verdict {
        Verdict { code: signals::exit_code(signal), message: None }
    }
}

/// How a rank failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    Exited(u8),
    Killed(i32),
    Aborted(i32),
    /// It broke the rules of start-up or shutdown. The text completes "rank N ...".
    Misbehaved(String),
}

impl Failure {
    /// How much it looks like a rank's response to a dead peer: an error returned, or a panic.
    fn likeness_to_an_effect(&self) -> u8 {
        match self {
            Failure::Exited(1) | Failure::Aborted(1) => 3,
            Failure::Exited(101) | Failure::Killed(libc::SIGABRT | libc::SIGPIPE) => 2,
            Failure::Killed(_) => 0,
            _ => 1,
        }
    }

    /// `who` names the rank. `interrupt` is the signal, if any, that asked the job to end.
    pub fn verdict(&self, who: &str, interrupt: Option<i32>) -> Verdict {
        let (code, what) = match (self, interrupt) {
            (Failure::Misbehaved(_), Some(signal)) => return Verdict::interrupted(signal),
            (&Failure::Killed(signal), _) if interrupt == Some(signal) => {
                return Verdict::interrupted(signal);
            }
            (&Failure::Exited(code), _) => (code, format!("exited with code {code}")),
            (&Failure::Killed(signal), _) => {
                (signals::exit_code(signal), format!("was killed by {}", signals::describe(signal)))
            }
            (&Failure::Aborted(code), _) => {
                // An exit code has eight bits, and 256 must not turn into success.
                let low_bits = if code as u8 == 0 { u8::from(code != 0) } else { code as u8 };
                (low_bits, format!("aborted the job with code {code}"))
            }
            (Failure::Misbehaved(what), None) => (1, what.clone()),
        };
        Verdict { code, message: Some(format!("{who} {what}")) }
    }
}

#[derive(Clone, Default)]
struct Record {
    host: usize,
    /// Its place in the order of departures.
    departure: Option<usize>,
    exited: bool,
    failure: Option<Failure>,
}

/// What is known of each rank's end.
///
/// A rank *departs* at the first sign that peers could have seen: its process ends, it aborts, or it
/// drops its connection without finalizing. The first failure is that of the first to depart, which
/// need not be the first to exit. News from different hosts has no reliable order, so among the
/// hosts' first failures the one that looks least like an effect of another is taken.
pub struct Ledger {
    ranks: Vec<Record>,
    exited: Vec<usize>,
    /// The running ranks that are unable to speak PMI, and since when.
    silent: BTreeMap<usize, Instant>,
    departures: usize,
    first_failure_seen: Option<Instant>,
}

impl Ledger {
    /// For ranks on these hosts.
    pub fn new(hosts: &[usize]) -> Ledger {
        let ranks = hosts.iter().map(|&host| Record { host, ..Record::default() }).collect();
        Ledger {
            ranks,
            exited: Vec::new(),
            silent: BTreeMap::new(),
            departures: 0,
            first_failure_seen: None,
        }
    }

    pub fn depart(&mut self, rank: usize) {
        self.departures += 1;
        self.ranks[rank].departure.get_or_insert(self.departures);
    }

    pub fn fall_silent(&mut self, rank: usize, now: Instant) {
        if !self.ranks[rank].exited {
            self.silent.entry(rank).or_insert(now);
        }
    }

    pub fn exit(&mut self, rank: usize) {
        self.depart(rank);
        if !std::mem::replace(&mut self.ranks[rank].exited, true) {
            self.exited.push(rank);
            self.silent.remove(&rank);
        }
    }

    pub fn fail(&mut self, rank: usize, failure: Failure, now: Instant) {
        self.depart(rank);
        self.ranks[rank].failure.get_or_insert(failure);
        self.first_failure_seen.get_or_insert(now);
    }

    pub fn has_exited(&self, rank: usize) -> bool {
        self.ranks[rank].exited
    }

    pub fn all_exited(&self) -> bool {
        self.exited.len() == self.ranks.len()
    }

    pub fn first_failure_seen(&self) -> Option<Instant> {
        self.first_failure_seen
    }

    /// The ranks that still run, long after they dropped their connection.
    pub fn long_silent(&self, now: Instant) -> impl Iterator<Item = usize> {
        self.silent.iter().filter(move |&(_, &since)| now >= since + SETTLE).map(|(&rank, _)| rank)
    }

    /// The ranks that will never enter another barrier.
    pub fn gone(&self, now: Instant) -> impl Iterator<Item = usize> {
        self.exited.iter().copied().chain(self.long_silent(now))
    }

    /// The first failure among those known.
    pub fn culprit(&self) -> Option<(usize, &Failure)> {
        let ranks = self.ranks.iter().enumerate();
        let failed = ranks.filter_map(|(rank, record)| Some((rank, record.failure.as_ref()?)));
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|&(rank, _)| (self.ranks[rank].host, self.ranks[rank].departure));
        failed.dedup_by_key(|&mut (rank, _)| self.ranks[rank].host);
        let first_of_each_host = failed.into_iter();
        first_of_each_host
            .min_by_key(|&(rank, how)| (how.likeness_to_an_effect(), self.ranks[rank].departure))
    }

    /// Whether there is a culprit, and waiting longer would not change it.
    pub fn is_settled(&self, now: Instant) -> bool {
        let (Some(seen), Some((culprit, _))) = (self.first_failure_seen, self.culprit()) else {
            return false;
        };
        let left_earlier = |record: &Record| {
            record.departure.is_some() && record.departure < self.ranks[culprit].departure
        };
        let undecided = self.ranks.iter().any(|record| left_earlier(record) && !record.exited);
        self.all_exited() || now >= seen + if undecided { SETTLE } else { LINGER }
    }

    /// The next time at which an answer may change without any news.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let silences = self.silent.values().map(|&since| since + SETTLE);
        let waits =
            self.first_failure_seen.into_iter().flat_map(|seen| [seen + LINGER, seen + SETTLE]);
        silences.chain(waits).filter(|&deadline| deadline > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_that_departed_first_is_waited_for_and_blamed() {
        let (mut ledger, start) = (Ledger::new(&[0; 3]), Instant::now());
        ledger.depart(2);
        ledger.exit(0);
        ledger.fail(0, Failure::Exited(1), start);
        assert!(!ledger.is_settled(start + LINGER));
        assert!(ledger.is_settled(start + SETTLE));
        ledger.exit(2);
        ledger.fail(2, Failure::Exited(101), start + LINGER);
        assert!(ledger.is_settled(start + LINGER));
        assert_eq!(ledger.culprit(), Some((2, &Failure::Exited(101))));
    }

    #[test]
    fn a_crash_on_another_host_is_blamed_even_if_its_news_comes_late() {
        for (hosts, culprit) in [([0, 0], 0), ([0, 1], 1)] {
            let mut ledger = Ledger::new(&hosts);
            ledger.fail(0, Failure::Exited(1), Instant::now());
            ledger.fail(1, Failure::Killed(libc::SIGSEGV), Instant::now());
            assert_eq!(ledger.culprit().unwrap().0, culprit);
        }
    }

    #[test]
    fn an_abort_code_never_wraps_round_to_success() {
        let codes = [0, 7, 256, -1].map(|code| Failure::Aborted(code).verdict("", None).code);
        assert_eq!(codes, [0, 7, 1, 255]);
    }
}
