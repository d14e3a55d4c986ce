//! Says what libfabric offers on this machine.

use rankwire_core::Fault;

use crate::Config;
use crate::choice::{self, Candidate};

/// The libfabric that was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// Its version, such as `1.17`.
    pub version: String,
    /// The providers that the settings allow, in the order that they are tried, or why none is.
    pub providers: Result<Vec<Provider>, Fault>,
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
    let library = choice::load(config)?;
    let providers = choice::candidates(library, config).map(|candidates| {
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
    Ok(Description { version: format!("{major}.{minor}"), providers })
}
