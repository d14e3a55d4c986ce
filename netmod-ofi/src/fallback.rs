//! Explains a job that runs over sockets on a machine that has something faster.

use rankwire_core::Fault;

use crate::fabric::Offering;
use crate::placement::Machine;
use crate::{Config, choice};

const SLINGSHOT: &str = "Slingshot's NICs need the SLINGSHOT_ variables of a job step, so start \
                         the ranks with srun or the site's mpiexec";

/// One line with the cause and the cure. `failure` is that of the first candidate that did not open.
pub(crate) fn explain(
    used: &Offering,
    failure: Option<(Offering, Fault)>,
    config: &Config,
) -> Option<String> {
    used.is_slow().then_some(())?;
    let why = match failure.filter(|(failed, _)| !failed.is_slow()) {
        Some((failed, fault)) if failed.core() == "cxi" => format!("{fault}. {SLINGSHOT}"),
        Some((_, fault)) => {
            format!("{fault}. Check that `ulimit -l` is unlimited and that the NIC has an address")
        }
        // A provider that is not built in, or that the job has no right to, is not even listed.
        None => {
            let (nic, provider) = choice::is_ours(config).then(Machine::this)?.active_fabric()?;
            let cure = match provider {
                "cxi" => format!("{SLINGSHOT}, and use the site's libfabric"),
                _ => format!("Set RANKWIRE_LIBFABRIC to one that has the {provider} provider"),
            };
            format!("libfabric offers nothing faster on {nic}. {cure}")
        }
    };
    let Offering { provider, domain, .. } = used;
    Some(format!(
        "messages between nodes go slowly, by {provider} on {domain}, because {why}, or set \
         FI_PROVIDER={} to accept it",
        used.core()
    ))
}
