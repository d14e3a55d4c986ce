//! A whole job as threads of one process.

use std::panic::resume_unwind;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rankwire_core::Fault;

use super::launcher::Launcher;
use super::startup;
use crate::progress::Workers;
use crate::settings::Settings;
use crate::{Communicator, Error, ErrorKind, Result};

const MAX_RANKS: usize = 1024;

/// Runs `body` on each of `size` ranks, as threads, and returns what each returned.
///
/// It suits tests, and needs no launcher. Each rank finalizes when `body` returns. If one panics,
/// the calls of the others fail, and the panic resumes here.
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
        meeting.enrol(&world.membership.workers);
        // Declared after the communicator, so that a panic is known before the rank leaves.
        let seat = seat;
        let value = body(world.clone());
        world.finalize()?;
        std::mem::forget(seat);
        Ok(value)
    };
    let mut outcomes: Vec<thread::Result<Result<R>>> = thread::scope(|scope| {
        let start = |rank| {
            let builder = thread::Builder::new().name(format!("rank {rank}"));
            builder.spawn_scoped(scope, move || play(rank)).map_err(|error| {
                meeting.fail(rank);
                let text = format!("cannot start rank {rank}: {error}; raise `ulimit -u`");
                Error::new(ErrorKind::Limit, text)
            })
        };
        let threads: Vec<_> = (0..size).map(start).collect();
        threads
            .into_iter()
            .map(|it| it.map_or_else(|error| Ok(Err(error)), |it| it.join()))
            .collect()
    });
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
    ranks: Vec<Arc<Workers>>,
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
        while attendance.round == round {
            if let Some(failed) = attendance.failed {
                return Err(Error::of_fault(Fault::PeerLost(failed)));
            }
            drop(self.changed.wait_timeout(attendance, Duration::from_millis(1)));
            idle();
            attendance = self.attendance();
        }
        Ok(attendance.gathered.clone())
    }

    fn enrol(&self, workers: &Arc<Workers>) {
        let mut attendance = self.attendance();
        attendance.ranks.push(Arc::clone(workers));
        if let Some(failed) = attendance.failed {
            drop(attendance);
            self.fail(failed);
        }
    }

    /// Fails the calls of every rank.
    fn fail(&self, rank: usize) {
        // A rank that panics in a scope is missed by its peers before it has unwound to here.
        let ranks = self.attendance().ranks.clone();
        let missed = ranks.iter().filter_map(|it| it.get(0)).find_map(|first| {
            match first.enter().worker.failure() {
                Some(Fault::PeerLost(lost)) => Some(lost),
                _ => None,
            }
        });
        let mut attendance = self.attendance();
        let first = *attendance.failed.get_or_insert(missed.unwrap_or(rank));
        let ranks = std::mem::take(&mut attendance.ranks);
        drop(attendance);
        for progress in ranks.iter().flat_map(|workers| workers.iter()) {
            progress.enter().worker.engine.abandon(Fault::PeerLost(first));
        }
    }

    fn attendance(&self) -> MutexGuard<'_, Attendance> {
        self.attendance.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
