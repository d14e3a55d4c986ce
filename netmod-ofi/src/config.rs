//! The transport's settings.

use std::path::PathBuf;
use std::time::Duration;

use crate::Key;

/// The transport's settings. libfabric's own variables, such as `FI_PROVIDER`, apply as well.
#[derive(Clone, Debug)]
pub struct Config {
    /// The libfabric file, or the folder that holds it. By default the loader looks for it.
    pub library: Option<PathBuf>,
    /// The provider to use, among those that `FI_PROVIDER` allows. By default the best one.
    pub provider: Option<String>,
    /// The NICs that the node's ranks share out. By default all the fastest of the best provider.
    pub nics: Vec<String>,
    /// How many of them a rank uses. By default one, and near ones that would otherwise be idle.
    pub nics_per_rank: Option<usize>,
    /// The lowest and highest CPU of each rank on this machine. Empty for a rank that is alone.
    pub neighbours: Vec<[u32; 2]>,
    /// This rank's place among them.
    pub local_rank: usize,
    /// Whether all ranks are on one node. TCP then uses loopback, unless `FI_TCP_IFACE` is set.
    pub one_node: bool,
    /// Whether to hand GPU buffers to a provider that takes them. Ranks need not agree.
    pub hmem: bool,
    /// The most bytes that stay registered while unused.
    pub cache_bytes: usize,
    /// The most allocations that stay registered while unused.
    pub cache_entries: usize,
    /// How long a peer's address may stay unreachable. A peer that is merely busy has no limit.
    pub connect_timeout: Duration,
    /// Ranks with different keys drop each other's messages.
    pub key: Key,
    /// Whether an error of the provider loses only its peer. That takes a job that outlives ranks.
    pub keeps_going: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            library: None,
            provider: None,
            nics: Vec::new(),
            nics_per_rank: None,
            neighbours: Vec::new(),
            local_rank: 0,
            one_node: false,
            hmem: true,
            cache_bytes: 2 << 30,
            cache_entries: 256,
            connect_timeout: Duration::from_secs(20),
            key: Key::default(),
            keeps_going: false,
        }
    }
}
