//! What a waiting rank does ten times a second: it knocks at the peers that it waits for, asks for
//! news of deaths, answers the launcher's inquiry, and hands over its trace. A busy rank pays nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_core::Pattern;
use rankwire_pmi::{Arrival, Snapshot, Wait};
use rustc_hash::FxHashSet;

use super::{Engine, Reporter, State};

const INTERVAL: Duration = Duration::from_millis(100);
const TESTS_PER_LOOK: u32 = 64;
const TESTS_PER_HELP: u32 = 1024;

/// What a call waits for, where the engine's requests do not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Probe(Pattern),
    /// Its name, and its communicator's id.
    Collective(&'static str, u32),
}

pub(super) struct Rounds {
    rank: u32,
    worker: usize,
    due: Instant,
    /// Counts fruitless tests.
    tests: u32,
    reporter: Option<Arc<Reporter>>,
    /// Those of the threads that sleep.
    pub purposes: Vec<Purpose>,
    /// The peers to knock at, kept so that a round allocates nothing.
    sources: FxHashSet<Option<u32>>,
}

impl Rounds {
    pub fn new([rank, worker]: [usize; 2], reporter: Option<Arc<Reporter>>) -> Self {
        let due = Instant::now() + INTERVAL;
        reporter.iter().for_each(|reporter| reporter.expect_worker(worker));
        let (purposes, sources) = Default::default();
        Self { rank: rank as u32, worker, due, tests: 0, reporter, purposes, sources }
    }

    fn knock(&mut self, engine: &mut Engine, purposes: &[Purpose]) {
        let probes = purposes.iter().filter_map(|purpose| match purpose {
            Purpose::Probe(pattern) => Some(*pattern),
            Purpose::Collective(..) => None,
        });
        for pattern in engine.unmatched_receives().chain(probes) {
            self.sources.insert(pattern.source);
        }
        for source in self.sources.drain() {
            match source {
                Some(peer) => engine.knock(peer),
                None => engine.knock_around(self.rank),
            }
        }
    }
}

impl State {
    /// Counts a fruitless test, since a loop of those waits too. The count that it gives wraps.
    #[inline]
    pub(super) fn count_test(&mut self, purpose: Option<Purpose>) -> u32 {
        self.rounds.tests = (self.rounds.tests + 1) % TESTS_PER_HELP;
        if self.rounds.tests.is_multiple_of(TESTS_PER_LOOK) {
            self.make_round(purpose);
        }
        self.rounds.tests
    }

    fn purposes(&self, own: Option<Purpose>) -> Vec<Purpose> {
        let callers = own.into_iter().chain(self.rounds.purposes.iter().copied());
        let of_activities = self.activities.iter().filter_map(|(_, activity)| activity.purpose());
        callers.chain(of_activities).collect()
    }

    /// What this worker's requests and sleeping threads wait for.
    pub fn snapshot(&self) -> Snapshot {
        snapshot(&self.worker.engine, &self.purposes(None))
    }

    /// Makes a round if one is due, and says whether it did.
    #[cold]
    pub fn make_round(&mut self, own: Option<Purpose>) -> bool {
        let now = Instant::now();
        if now < self.rounds.due {
            return false;
        }
        self.listeners.is_disturbed |= self.worker.hear_of_deaths();
        let purposes = self.purposes(own);
        // A parked collective looks for signs that the ranks disagree.
        self.activities.iter().for_each(|(id, _)| self.worker.engine.resume(id));
        self.worker.is_about_to_sleep = true;
        self.advance_activities(0);
        self.worker.is_about_to_sleep = false;
        self.rounds.knock(&mut self.worker.engine, &purposes);
        self.listeners.is_disturbed |= self.worker.engine.flush();
        if let Some(reporter) = &self.rounds.reporter {
            reporter.flush();
            reporter.answer(self.rounds.worker, || snapshot(&self.worker.engine, &purposes));
        }
        // A round visits every pending receive, and with millions must leave time for the work.
        self.rounds.due = now + INTERVAL.max(10 * now.elapsed());
        true
    }
}

/// Users know a communicator by half its id, and a collective by its name and not its messages.
fn snapshot(engine: &Engine, purposes: &[Purpose]) -> Snapshot {
    let is_users = |id: u32| id.is_multiple_of(2);
    let receive = |Pattern { communicator, source, tag }| Wait::Receive {
        source,
        tag,
        communicator: communicator / 2,
    };
    let collective =
        |name: &'static str, id| Wait::Collective { name: name.into(), communicator: id / 2 };
    let calls = purposes.iter().map(|purpose| match *purpose {
        Purpose::Probe(pattern) => receive(pattern),
        Purpose::Collective(name, id) => collective(name, id),
    });
    let is_named = |id: u32| {
        purposes.iter().any(|it| matches!(*it, Purpose::Collective(_, of) if of + 1 == id))
    };
    let nameless = |id| (!is_named(id)).then(|| collective("a collective", id));
    let receives = engine.unmatched_receives().filter_map(|it| match it.communicator {
        id if is_users(id) => Some(receive(it)),
        id => nameless(id),
    });
    let sends = engine.unfinished_sends().filter_map(|(to, lacks_room)| match to.communicator {
        id if is_users(id) && lacks_room => {
            Some(Wait::EagerRoom { destination: to.peer, tag: to.tag, communicator: id / 2 })
        }
        id if is_users(id) => {
            Some(Wait::Send { destination: to.peer, tag: to.tag, communicator: id / 2 })
        }
        id => nameless(id),
    });
    let unmatched = engine.unexpected_messages().filter(|(from, _)| is_users(from.communicator));
    let unmatched = unmatched.map(|(from, len)| Arrival {
        source: from.peer,
        tag: from.tag,
        communicator: from.communicator / 2,
        len: len as u64,
    });
    Snapshot {
        waits: calls.chain(receives).chain(sends).take(Snapshot::MOST_ENTRIES).collect(),
        unmatched: unmatched.take(Snapshot::MOST_ENTRIES).collect(),
    }
}
