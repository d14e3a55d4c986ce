//! Says what libfabric offers on this machine.

use rankwire_core::Fault;

use crate::choice::{self, Candidate};
use crate::nics::{self, Order};
use crate::{Config, fallback};

/// The libfabric that was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// Its version, such as `1.17`.
    pub version: String,
    /// The providers that the settings allow, in the order that they are tried, or why none is.
    pub providers: Result<Vec<Provider>, Fault>,
    /// The NICs of a rank that is placed as this process is.
    pub nics: Vec<String>,
    /// Why the best provider is far slower than the machine's network, if it is.
    pub fallback: Option<String>,
    /// Each GPU of the node by its PCI address, with the NICs of a rank that uses it.
    pub nics_of_gpus: Vec<(String, Vec<String>)>,
}

/// A provider that can carry this transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// Its name, as `FI_PROVIDER` takes it.
    pub name: String,
    /// The network interface or adapter.
    pub domain: String,
    /// Whether it claims to take GPU buffers. It may still refuse each of them.
    pub claims_hmem: bool,
}

impl Provider {
    pub(crate) fn of(candidate: &Candidate) -> Self {
        Self {
            name: candidate.plain.offering.provider.clone(),
            domain: candidate.plain.offering.domain.clone(),
            claims_hmem: candidate.with_hmem.is_some(),
        }
    }
}

/// Loads libfabric and lists its providers, without opening any.
pub fn describe(config: &Config) -> Result<Description, Fault> {
    let library = choice::load(config, 1)?;
    let (mut nics, mut nics_of_gpus, mut fallback) = (Vec::new(), Vec::new(), None);
    let providers = choice::candidates(library, config).map(|candidates| {
        nics_of_gpus = nics::of_gpus(&candidates, config);
        let Order { candidates, own } = nics::arrange(candidates, config);
        nics = candidates[..own].iter().map(|it| it.plain.offering.domain.clone()).collect();
        fallback = fallback::explain(&candidates[0].plain.offering, None, config);
        let mut providers: Vec<Provider> = Vec::new();
        for provider in candidates.iter().map(Provider::of) {
            if !providers.iter().any(|it| it.name == provider.name && it.domain == provider.domain)
            {
                providers.push(provider);
            }
        }
        providers
    });
    let (major, minor) = library.version();
    Ok(Description { version: format!("{major}.{minor}"), providers, nics, fallback, nics_of_gpus })
}
