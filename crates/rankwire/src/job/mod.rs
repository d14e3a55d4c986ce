//! A rank's place in its job, from start-up to finalize.

mod card;
mod launcher;
mod local;
mod names;
mod others;
mod ports;
mod spawn;
mod staging;
mod startup;
mod stats;
mod survey;
mod threads;
mod wiring;

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use rankwire_core::{Fault, NodeMap, Stats};

use self::launcher::Launcher;
pub use self::local::local;
pub(crate) use self::others::{Contact, error_of_socket};
pub use self::ports::Port;
use self::threads::Rota;
use self::wiring::Wiring;
use crate::progress::{Purpose, Step, Workers};
use crate::settings::Settings;
use crate::topology::ContextIds;
use crate::{Communicator, Error, Result};

/// Joins the job that launched this process, and gives the communicator of all its ranks.
///
/// Without a launcher the job has one rank. A launched process calls this once. It starts no GPU.
///
/// With `RANKWIRE_LOG` set, it installs a `tracing` subscriber unless the program has done so.
pub fn init() -> Result<Communicator> {
    let settings = Settings::from_env()?;
    startup::join(Launcher::from_env()?, &settings)
}

/// Keeps a rank in its job. Dropping it finalizes.
pub(crate) struct Membership {
    pub workers: Arc<Workers>,
    pub rank: usize,
    /// Tells the job from any other.
    job: u64,
    pub nodes: NodeMap,
    pub context_ids: ContextIds,
    /// `None` once the rank has left.
    launcher: Mutex<Option<Launcher>>,
    wiring: Wiring,
    rota: Rota,
    others: others::Others,
    family: spawn::Family,
    names: names::Names,
}

impl Membership {
    /// Whether the user lets ranks map each other's GPU memory.
    pub fn allows_ipc(&self) -> bool {
        self.wiring.settings.shm.ipc
    }

    pub fn outlives_ranks(&self) -> bool {
        self.wiring.failures.is_some()
    }

    pub fn finalize(&self) -> Result<()> {
        let mut launcher = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(launcher) = launcher.take() else { return Ok(()) };
        if let Some(folder) = &self.wiring.settings.names {
            self.names.withdraw_all(folder);
        }
        let outcome = self.leave(launcher);
        if let Err(error) = &outcome {
            self.abandon(Fault::Transport(error.to_string()));
        }
        outcome.map_err(|error| error.during(format_args!("rank {}: finalize", self.rank)))
    }

    pub fn program_index(&self) -> Option<usize> {
        self.launcher.lock().unwrap_or_else(PoisonError::into_inner).as_mut()?.program_index()
    }

    /// Leaves bytes with the launcher for any rank to fetch. All ranks call it.
    fn publish(&self, bytes: &[u8]) -> Result<launcher::Directory> {
        self.launcher()?.as_mut().expect("it has not left").publish(bytes)
    }

    /// The launcher, unless the rank has left.
    fn launcher(&self) -> Result<MutexGuard<'_, Option<Launcher>>> {
        let launcher = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        let gone = || crate::p2p::error_of(rankwire_core::Failure::Finalized);
        Some(launcher).filter(|launcher| launcher.is_some()).ok_or_else(gone)
    }

    fn leave(&self, mut launcher: Launcher) -> Result<()> {
        let purpose = || Some(Purpose::Collective("finalize", 0));
        let workers = || self.workers.iter();
        workers().for_each(|worker| worker.enter().cancel_activities());
        for worker in workers() {
            worker.enter().wait(|state| Step::from((!state.has_activities()).then_some(())));
        }
        workers().for_each(|worker| worker.enter().close());
        let closed = workers().try_for_each(|worker| {
            worker.enter().wait_for(purpose, |state| match state.worker.failure() {
                Some(fault) => Step::Done(Err(Error::of_fault(fault))),
                None => state.worker.engine.is_closed().then_some(Ok(())).into(),
            })
        });
        workers().for_each(|worker| worker.dismiss_service());
        // Peers that were never in touch may yet knock or send, and a provider may need this end to
        // poll before a peer sees its last send complete.
        let met = closed.and_then(|()| {
            launcher.barrier_while(|| {
                for worker in workers() {
                    let mut entered = worker.enter();
                    while entered.poll() {}
                    entered.make_round(purpose().filter(|_| worker.index == 0));
                }
            })
        });
        let mut stats = Stats::default();
        workers().for_each(|worker| stats.add(worker.enter().worker.engine.stats()));
        stats::report(self.rank, &stats, self.wiring.settings.stats);
        met?;
        workers().for_each(|worker| worker.enter().worker.engine.shut_down());
        self.flush_trace();
        self.family.await_offspring()?;
        launcher.finalize()
    }

    /// Fails every operation, without waiting for any peer.
    fn abandon(&self, fault: Fault) {
        for worker in self.workers.iter() {
            let mut entered = worker.enter();
            entered.worker.engine.abandon(fault.clone());
            // Activities see the fault, and release the streams that they hold.
            entered.poll();
            drop(entered);
            worker.dismiss_service();
        }
        self.flush_trace();
    }

    fn flush_trace(&self) {
        if let Some(reporter) = &self.wiring.reporter {
            reporter.flush();
        }
    }

    pub fn abort(&self, code: i32) -> ! {
        self.flush_trace();
        let _ = std::io::stdout().flush();
        // If another thread is finalizing, the exit alone tells the launcher.
        let launcher = match self.launcher.try_lock() {
            Ok(launcher) => Some(launcher),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        if let Some(Some(launcher)) = launcher.as_deref() {
            launcher.abort(code);
        }
        std::process::exit(code)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // The launcher blames the first rank to hang up, so it must hear before the peers do.
            self.flush_trace();
            *self.launcher.get_mut().unwrap_or_else(PoisonError::into_inner) = None;
            self.abandon(Fault::Transport("this rank has panicked".into()));
        } else if let Err(error) = self.finalize() {
            tracing::warn!("{error}");
        }
    }
}

/// Tells the user something that they did not ask to hear, in one write.
fn warn(text: &str) {
    let _ = std::io::stderr().write_all(format!("rankwire: {text}\n").as_bytes());
}
