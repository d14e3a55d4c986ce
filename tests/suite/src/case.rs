//! What a test says of the job that it needs.

use std::ffi::OsString;
use std::time::Duration;

use rankwire::{Backend, Communicator};

use crate::{Gpu, Outcome, Setup};

type Judge = Box<dyn FnOnce(&Outcome) + Send>;

/// One launched job. Its trial is named `[BACKEND::][SETUP::]NAME`.
#[must_use]
pub struct Case {
    name: String,
    pub(crate) ranks: usize,
    pub(crate) body: Box<dyn FnOnce() + Send>,
    pub(crate) backend: Option<Backend>,
    pub(crate) setup: Option<Setup>,
    pub(crate) variables: Vec<(String, OsString)>,
    pub(crate) rank_variables: Vec<(usize, String, OsString)>,
    pub(crate) wrapper: Vec<String>,
    pub(crate) enclosure: Vec<String>,
    pub(crate) timeout: Duration,
    pub(crate) is_alone: bool,
    pub(crate) is_asleep: bool,
    pub(crate) can_run: bool,
    pub(crate) must_fail: bool,
    pub(crate) judge: Option<Judge>,
}

impl Case {
    /// Each rank starts the library, runs `body` and finalizes.
    pub fn new(
        name: impl Into<String>,
        ranks: usize,
        body: impl FnOnce(&Communicator) + Send + 'static,
    ) -> Self {
        Self::program(name, ranks, move || {
            let world = rankwire::init().unwrap();
            body(&world);
            world.finalize().unwrap();
        })
    }

    /// As [`Self::new`], with the backend's first GPU. It is skipped without one.
    pub fn on_gpu(
        backend: Backend,
        name: impl Into<String>,
        ranks: usize,
        body: impl FnOnce(&Communicator, &Gpu) + Send + 'static,
    ) -> Self {
        Self::new(name, ranks, move |world| body(world, &Gpu::open(backend, 0))).with(backend)
    }

    /// Each rank runs `body`, which starts the library itself if it wants to.
    pub fn program(
        name: impl Into<String>,
        ranks: usize,
        body: impl FnOnce() + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            ranks,
            body: Box::new(body),
            backend: None,
            setup: None,
            variables: Vec::new(),
            rank_variables: Vec::new(),
            wrapper: Vec::new(),
            enclosure: Vec::new(),
            timeout: Duration::from_secs(120),
            is_alone: false,
            is_asleep: false,
            can_run: true,
            must_fail: false,
            judge: None,
        }
    }

    /// Needs a backend, but opens no device. A CUDA case gets half the usual time.
    pub fn with(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        if backend == Backend::Cuda { self.timeout(60) } else { self }
    }

    /// Picks the transport, in place of shared memory. It is skipped if that is missing.
    pub fn over(mut self, setup: Setup) -> Self {
        self.setup = Some(setup);
        self
    }

    /// Sets a variable for every rank, after those of the set-up.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Sets a variable for one rank.
    pub fn env_of(mut self, rank: usize, name: &str, value: impl Into<OsString>) -> Self {
        self.rank_variables.push((rank, name.into(), value.into()));
        self
    }

    /// Runs each rank under another command, such as `valgrind`.
    pub fn under(mut self, command: &[&str]) -> Self {
        self.wrapper = command.iter().map(|&word| word.into()).collect();
        self
    }

    /// Runs the launcher under another command, which must end by executing it.
    pub fn inside(mut self, command: &[&str]) -> Self {
        self.enclosure = command.iter().map(|&word| word.into()).collect();
        self
    }

    /// Fails the case if the job takes longer than this.
    pub fn timeout(mut self, seconds: u64) -> Self {
        self.timeout = Duration::from_secs(seconds);
        self
    }

    /// Runs while no other case does, as one that measures free memory must.
    pub fn alone(mut self) -> Self {
        self.is_alone = true;
        self
    }

    /// Runs beside other cases however few the cores are, since its ranks mostly sleep.
    pub fn asleep(mut self) -> Self {
        self.is_asleep = true;
        self
    }

    /// Reports the case as skipped unless the condition holds.
    pub fn only_if(mut self, condition: bool) -> Self {
        self.can_run &= condition;
        self
    }

    /// Wants the job to end by itself with an exit code other than 0.
    pub fn failing(mut self) -> Self {
        self.must_fail = true;
        self
    }

    /// Looks at the ended job, and panics if it is not as it should be.
    pub fn then(mut self, judge: impl FnOnce(&Outcome) + Send + 'static) -> Self {
        self.judge = Some(Box::new(judge));
        self
    }

    /// Whether it runs on HIP what is the same on every backend: another transport or setting, or a
    /// very large message. Level Zero's test driver runs all those.
    pub(crate) fn is_variant_on_hip(&self) -> bool {
        let is_main_setup = matches!(self.setup, None | Some(Setup::SharedMemory | Setup::Strict));
        let has_settings = !self.variables.is_empty() || !self.rank_variables.is_empty();
        self.backend == Some(Backend::Hip) && (!is_main_setup || has_settings || self.is_alone)
    }

    pub(crate) fn trial_name(&self) -> String {
        let backend = self.backend.map(|it| it.description().mpi_name);
        let parts = [backend, self.setup.map(Setup::name), Some(&self.name)];
        parts.into_iter().flatten().collect::<Vec<_>>().join("::")
    }
}
