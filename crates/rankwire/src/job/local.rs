//! A whole job as threads of one process.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rankwire_core::Fault;
use rankwire_pmi::hang::{State, report};
use rankwire_pmi::{Snapshot, Wait};

use super::launcher::Launcher;
use super::{startup, warn};
use crate::hang::{self, ThreadId, Watch};
use crate::progress::Workers;
use crate::settings::Settings;
use crate::{Communicator, Error, ErrorKind, Result};

const MAX_RANKS: usize = 1024;

/// The time between looks for a deadlock.
const LOOK_EVERY: Duration = Duration::from_millis(125);
/// The rounds without any progress that make one. They outlast the library's own time-outs, after
/// which a wait may end with a better error.
const ROUNDS_OF_DEADLOCK: u32 = 16;

/// Runs `body` on each of `size` ranks, as threads, and returns what each returned.
///
/// It suits tests, and needs no launcher. Each rank finalizes when `body` returns. If one panics,
/// the calls of the others fail, and the panic resumes here.
///
/// If the ranks deadlock, their calls fail after a few seconds, and so does this, with
/// [`ErrorKind::Deadlock`] and a report of what each rank waits for. That happens only once no thread
/// of the process can go on. A thread that computes, sleeps or waits for input may yet send.
///
/// ```
/// let heard = rankwire::local(3, |world| {
///     let (next, mut from_previous) = ((world.rank() + 1) % 3, 0_usize);
///     world.sendrecv(&world.rank(), next, 0, &mut from_previous, rankwire::Source::Any, 0)?;
///     Ok(from_previous)
/// })?;
/// assert_eq!(heard.into_iter().collect::<rankwire::Result<Vec<_>>>()?, [2, 0, 1]);
/// # Ok::<(), rankwire::Error>(())
/// ```
pub fn local<R: Send>(size: usize, body: impl Fn(Communicator) -> R + Sync) -> Result<Vec<R>> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid(format!("a local job has 1 to {MAX_RANKS} ranks, not {size}")));
    }
    let (settings, meeting) = (Settings::from_env()?, Meeting::new(size));
    let play = |rank| {
        let seat = Seat { meeting: &meeting, rank };
        let launcher = Launcher::Threads { meeting: Arc::clone(&meeting), rank };
        let world = startup::join(launcher, &settings)?;
        meeting.enrol(rank, &world.membership.workers);
        // Declared after the communicator, so that a panic is known before the rank leaves.
        let seat = seat;
        let value = body(world.clone());
        world.finalize()?;
        std::mem::forget(seat);
        Ok(value)
    };
    let mut deadlock = None;
    let mut outcomes: Vec<thread::Result<Result<R>>> = thread::scope(|scope| {
        let (running, ended) = mpsc::channel();
        let start = |rank| {
            let builder = thread::Builder::new().name(format!("rank {rank}"));
            let running = running.clone();
            let play = move || {
                let _running = running;
                play(rank)
            };
            builder.spawn_scoped(scope, play).map_err(|error| {
                meeting.fail(rank);
                let text = format!("cannot start rank {rank}: {error}; raise `ulimit -u`");
                Error::new(ErrorKind::Limit, text)
            })
        };
        let threads: Vec<_> = (0..size).map(start).collect();
        drop(running);
        deadlock = meeting.watch(&ended);
        threads
            .into_iter()
            .map(|it| it.map_or_else(|error| Ok(Err(error)), |it| it.join()))
            .collect()
    });
    if let Some(report) = deadlock {
        return Err(Error::new(ErrorKind::Deadlock, report));
    }
    // The first to fail is the cause, and the others followed from it.
    if let Some(first) = meeting.attendance().failed {
        outcomes.swap(0, first);
    }
    let outcomes: thread::Result<Vec<_>> = outcomes.into_iter().collect();
    outcomes.unwrap_or_else(|panic| resume_unwind(panic)).into_iter().collect()
}

/// Dropped only by a rank that fails.
struct Seat<'a> {
    meeting: &'a Meeting,
    rank: usize,
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.meeting.fail(self.rank);
    }
}

/// Does for threads what a launcher does for processes.
pub(super) struct Meeting {
    size: usize,
    attendance: Mutex<Attendance>,
    changed: Condvar,
}

#[derive(Default)]
struct Attendance {
    arrived: Vec<(usize, Vec<u8>)>,
    round: u64,
    /// What the ranks gave in the last full round.
    gathered: Vec<Vec<u8>>,
    failed: Option<usize>,
    /// What fails the calls of the ranks, once one has failed or all are deadlocked.
    fault: Option<Fault>,
    ranks: Vec<Player>,
}

#[derive(Clone)]
struct Player {
    rank: usize,
    thread: ThreadId,
    workers: Arc<Workers>,
}

impl Meeting {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, attendance: Mutex::default(), changed: Condvar::new() })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn all_gather(
        &self,
        rank: usize,
        bytes: &[u8],
        mut idle: impl FnMut(),
    ) -> Result<Vec<Vec<u8>>> {
        let mut attendance = self.attendance();
        let round = attendance.round;
        attendance.arrived.push((rank, bytes.to_vec()));
        if attendance.arrived.len() == self.size {
            attendance.arrived.sort();
            attendance.gathered = attendance.arrived.drain(..).map(|(_, bytes)| bytes).collect();
            attendance.round += 1;
            self.changed.notify_all();
        }
        let since = Instant::now();
        while attendance.round == round {
            if let Some(fault) = &attendance.fault {
                return Err(Error::of_fault(fault.clone()));
            }
            drop(self.changed.wait_timeout(attendance, Duration::from_millis(1)));
            hang::note_idle(since.elapsed());
            idle();
            attendance = self.attendance();
        }
        Ok(attendance.gathered.clone())
    }

    fn enrol(&self, rank: usize, workers: &Arc<Workers>) {
        let (mut attendance, thread) = (self.attendance(), hang::this_thread());
        attendance.ranks.push(Player { rank, thread, workers: Arc::clone(workers) });
        if let Some(failed) = attendance.failed {
            drop(attendance);
            self.fail(failed);
        }
    }

    /// Fails the calls of every rank.
    fn fail(&self, rank: usize) {
        // A rank that panics in a scope is missed by its peers before it has unwound to here.
        let ranks = self.attendance().ranks.clone();
        let missed =
            ranks.iter().filter_map(|it| it.workers.get(0)).find_map(|first| {
                match first.enter().worker.failure() {
                    Some(Fault::PeerLost(lost)) => Some(lost),
                    _ => None,
                }
            });
        let first = *self.attendance().failed.get_or_insert(missed.unwrap_or(rank));
        self.abandon(Fault::PeerLost(first));
    }

    fn abandon(&self, fault: Fault) {
        let mut attendance = self.attendance();
        let fault = attendance.fault.get_or_insert(fault).clone();
        let ranks = std::mem::take(&mut attendance.ranks);
        drop(attendance);
        for progress in ranks.iter().flat_map(|player| player.workers.iter()) {
            progress.enter().worker.engine.abandon(fault.clone());
        }
    }

    /// Waits until the ranks have `ended`. If they deadlock, it fails them and gives the report.
    fn watch(&self, ended: &Receiver<()>) -> Option<String> {
        let (mut watch, since) = (Watch::new(), Instant::now());
        let are_running = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        while are_running(LOOK_EVERY) {
            // To the watch of another job, this thread is one that waits.
            hang::note_idle(since.elapsed());
            let (rounds, attendance) = (watch.look(), self.attendance());
            // A rank that waits for a lock of the program's may be held up by another job's deadlock.
            let is_plain = attendance.ranks.iter().all(|it| watch.is_in_library(it.thread));
            let is_over = attendance.fault.is_some();
            drop(attendance);
            if !is_over && rounds >= ROUNDS_OF_DEADLOCK * if is_plain { 1 } else { 2 } {
                let text = format!("the ranks are deadlocked:\n  {}", self.describe().join("\n  "));
                self.abandon(Fault::Transport(text.clone()));
                // A rank that is blocked outside the library may never return.
                if are_running(Duration::from_secs(2)) {
                    warn(&text);
                }
                return Some(text);
            }
        }
        None
    }

    /// The lines of the hang report.
    fn describe(&self) -> Vec<String> {
        let (mut states, ranks) =
            (vec![State::Meeting; self.size], self.attendance().ranks.clone());
        for Player { rank, workers, .. } in ranks {
            let mut all = Snapshot::default();
            for Snapshot { waits, unmatched } in workers.iter().map(|it| it.enter().snapshot()) {
                all.waits.extend(waits);
                all.unmatched.extend(unmatched);
            }
            if self.attendance().arrived.iter().any(|&(other, _)| other == rank) {
                all.waits.push(Wait::Collective { name: "finalize".into(), communicator: 0 });
            }
            states[rank] = State::Answered(all);
        }
        report(&states)
    }

    fn attendance(&self) -> MutexGuard<'_, Attendance> {
        self.attendance.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
