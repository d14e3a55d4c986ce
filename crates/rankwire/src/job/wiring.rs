//! Opens one worker's transports, and joins them to an engine.

use std::sync::Arc;

use gpu_attr::Attributes;
use rankwire_core::{Config, Copier, Links, Transport};

use super::warn;
use crate::progress::{Engine, Progress, Reporter, Step, Workers};
use crate::settings::{Hmem, Settings};
use crate::{Error, Result};

/// The transports' places in the engine.
pub(super) const SHM: usize = 0;
pub(super) const OFI: usize = 1;

/// What start-up has found out, and each of the rank's workers is made from.
pub(super) struct Wiring {
    pub rank: usize,
    /// With the job's key among libfabric's.
    pub settings: Settings,
    pub size: usize,
    /// The ranks that shared memory serves, rising and with this one. libfabric serves the others.
    pub near: Vec<usize>,
    /// The launcher's news of dead ranks, if the job outlives them.
    pub failures: Option<rankwire_pmi::Failures>,
    pub ranks_per_core: u32,
    pub reporter: Option<Arc<Reporter>>,
}

impl Wiring {
    /// The next rank after this one that libfabric serves, if it serves any.
    pub fn next_far(&self) -> Option<usize> {
        (self.rank..self.size)
            .chain(0..self.rank)
            .find(|rank| self.near.binary_search(rank).is_err())
    }

    pub fn open_shm(&self) -> Result<netmod_shm::Endpoint> {
        let (rank, size) = (self.rank, self.size);
        netmod_shm::Endpoint::open(rank, size, &self.settings.shm).map_err(Error::of_fault)
    }

    /// `None` if all ranks share memory. Otherwise each has a peer that it does not share with.
    pub fn open_ofi(&self) -> Result<Option<netmod_ofi::Rails>> {
        let open = || netmod_ofi::Rails::open(self.rank, self.size, &self.settings.ofi);
        self.next_far().is_some().then(open).transpose().map_err(Error::of_fault)
    }

    /// Makes an engine, without waiting for any peer. The addresses are those of the near ranks.
    pub fn connect<'a>(
        &self,
        (shm, ofi): (netmod_shm::Endpoint, Option<netmod_ofi::Rails>),
        addresses: impl Iterator<Item = &'a [u8]>,
        lookup: netmod_ofi::Lookup,
    ) -> Result<Engine> {
        let Self { settings, near, .. } = self;
        let usual = if ofi.is_some() { OFI } else { SHM };
        let links = Links::new(self.size, usual, near.iter().map(|&rank| (rank as u32, SHM)));
        let mut transports: Vec<Box<dyn Transport<Attributes>>> = Vec::new();
        if let Some(rails) = ofi {
            transports.push(
                rails
                    .connect_lazily(lookup, self.next_far().as_slice())
                    .map_err(Error::of_fault)?,
            );
        }
        transports.insert(
            SHM,
            Box::new(shm.connect_to(near.iter().copied().zip(addresses)).map_err(Error::of_fault)?),
        );
        let config = Config {
            chunk: settings.staging_chunk,
            chunks: settings.staging_chunks,
            eager_room: settings.unexpected_bytes,
            hmem_allowed: settings.hmem != Hmem::Off,
            ..Config::default()
        };
        let has_neighbours = near.len() > 1;
        let copier: Box<dyn Copier<Attributes>> = match has_neighbours {
            true => Box::new(super::staging::SharingCopier::default()),
            false => Box::new(gpu_mem::Copies::new()),
        };
        let mut engine = Engine::new(transports, links, copier, Attributes::HOST, config);
        if let Some(reporter) = self.reporter.as_ref().filter(|_| settings.trace) {
            engine.observe(reporter.tracer());
        }
        Ok(engine)
    }

    /// Logs the rank's NICs, and says once for the job if they are a slow way. Gives the provider.
    pub fn announce(&self, rails: &netmod_ofi::Rails) -> String {
        let providers = rails.providers();
        let nics: Vec<_> = providers.iter().map(|it| &*it.domain).collect();
        tracing::info!("rank {} uses {} on {}", self.rank, providers[0].name, nics.join(", "));
        rails.fallback().filter(|_| self.rank == 0).inspect(|text| warn(text));
        providers[0].name.clone()
    }

    /// Says once for the job that the provider does not do what `RANKWIRE_HMEM` asks for.
    pub fn check_hmem(&self, engine: &Engine, provider: &str) {
        let far = self.next_far().unwrap_or(0);
        if self.settings.hmem == Hmem::On && self.rank == 0 && !engine.limits_for(far as u32).hmem {
            warn(&format!(
                "RANKWIRE_HMEM is 1, but provider {provider} takes no GPU memory, so GPU buffers are \
                 staged; `rankwire info` lists the providers"
            ));
        }
    }

    /// Makes an engine the rank's worker of this index.
    pub fn start(
        &self,
        workers: &Arc<Workers>,
        index: usize,
        engine: Engine,
    ) -> Result<Arc<Progress>> {
        let (size, reporter) = (self.size, self.reporter.clone());
        let progress = Progress::open(
            workers,
            engine,
            [index, self.rank],
            size,
            self.ranks_per_core,
            reporter,
        );
        progress.enter().worker.failures = self.failures.clone();
        // The node's shared memory is handed round in polls, which must not wait for a user's call.
        progress.enter().wait(|state| match state.worker.failure() {
            Some(fault) => Step::Done(Err(Error::of_fault(fault))),
            None => (!state.worker.engine.needs_progress()).then_some(Ok(())).into(),
        })?;
        Ok(progress)
    }
}
