//! Starts a further job, which connects to its parents as it starts up.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rankwire_pmi::spawn::{Offspring, Program, Spawn};

use super::launcher::{Launcher, error_of};
use super::others::error_of_socket;
use super::{Membership, Port};
use crate::communicator::Context;
use crate::topology::Side;
use crate::{Communicator, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Family {
    /// The inter-communicator with those that spawned this job, until the program takes it.
    parents: Mutex<Option<Arc<Context>>>,
    /// The jobs that this rank has spawned with no launcher of ours above it.
    offspring: Mutex<Vec<Offspring>>,
}

impl Family {
    fn offspring(&self) -> MutexGuard<'_, Vec<Offspring>> {
        self.offspring.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets the jobs that have ended well. One that has failed is an error.
    fn reap(&self) -> Result<()> {
        let mut failure = None;
        self.offspring().retain_mut(|job| {
            // A program that reaps all its children has taken the code, of a job that has ended.
            let code = job.exit_code().unwrap_or(Some(0));
            failure = failure.or(code.filter(|&code| code != 0));
            code != Some(0)
        });
        let text = |code| format!("a job that this rank has spawned has failed with code {code}");
        failure.map_or(Ok(()), |code| Err(Error::new(ErrorKind::PeerFailed, text(code))))
    }

    /// Waits for them as a launcher would, since they are killed when this process ends.
    pub fn await_offspring(&self) -> Result<()> {
        while self.reap().map(|()| !self.offspring().is_empty())? {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

impl Membership {
    /// Returns once every rank of the new job has begun to start up.
    fn start_job(&self, spawn: &Spawn, launcher: &Path) -> Result<()> {
        if let Launcher::Pmi(client) = self.launcher()?.as_mut().expect("it has not left") {
            match client.spawn_while(spawn, || self.attend()) {
                Err(rankwire_pmi::Error::NotOffered(_)) => {}
                outcome => return outcome.map_err(error_of),
            }
        }
        self.family.reap()?;
        let job = Offspring::start(launcher, spawn, || self.attend()).map_err(error_of)?;
        self.family.offspring().push(job);
        Ok(())
    }
}

#[doc(hidden)]
impl Communicator {
    /// Starts a job of the root's programs, and gives the inter-communicator with it. It is a
    /// collective. `launcher` is the `rankwire` program, for a job that it has not started.
    pub fn spawn(
        &self,
        root: usize,
        launcher: &Path,
        programs: impl FnOnce() -> Result<Vec<Program>, String>,
    ) -> Result<Self> {
        let membership = &self.membership;
        self.connect_jobs(root, Side::First, |ours| {
            let (programs, port) = (programs().map_err(Error::invalid)?, Port::open()?);
            membership.start_job(&Spawn { programs, greeting: port.name().into() }, launcher)?;
            let (start, mut idle) = (Instant::now(), membership.idler());
            let patience = membership.wiring.settings.accept_timeout;
            let idle = &mut || match membership.family.reap() {
                Err(error) => Err(io::Error::other(error)),
                Ok(()) if start.elapsed() > patience => Err(io::Error::other(format!(
                    "the new job has not connected in {patience:?}; build it with rankwire, or \
                     raise RANKWIRE_ACCEPT_TIMEOUT"
                ))),
                Ok(()) => idle(),
            };
            port.0.accept(ours, idle).map_err(error_of_socket)
        })
    }

    /// The inter-communicator with the ranks that spawned this job. Only the first call gets it.
    pub fn take_parents(&self) -> Option<Self> {
        let parents = &self.membership.family.parents;
        let context = parents.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        Some(Self { context, membership: Arc::clone(&self.membership) })
    }

    /// How many ranks this job and those that it spawns have room for: `MPI_UNIVERSE_SIZE`.
    pub fn universe_size(&self) -> Option<usize> {
        match self.membership.launcher().ok()?.as_ref()? {
            Launcher::Pmi(client) => client.universe_size(),
            Launcher::Threads { .. } => std::thread::available_parallelism().ok().map(Into::into),
        }
    }

    /// Connects the world to the ranks that have spawned it, at their port.
    pub(super) fn meet_parents(&self, port: Vec<u8>) -> Result<()> {
        let parents = self.connect(0, || Ok((port, Some(Duration::MAX))));
        let context = parents.map_err(|error| error.during("connect to the parents"))?.context;
        *self.membership.family.parents.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(context);
        Ok(())
    }
}
