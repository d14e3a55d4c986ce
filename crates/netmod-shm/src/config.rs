//! The transport's settings.

use std::time::Duration;

/// The transport's settings. Ranks whose settings differ still talk.
#[derive(Clone, Debug)]
pub struct Config {
    /// Whether host buffers may be copied by `process_vm_readv` and `process_vm_writev`.
    pub cross_process_copy: bool,
    /// The launcher's process id. Where Yama confines cross-process copies, its descendants are
    /// let in. With `None`, the parent process stands in if it also started another rank.
    pub launcher: Option<u32>,
    /// Whether GPU memory is offered and accepted at all.
    pub ipc: bool,
    /// The most allocations of peers that stay mapped while not in use.
    pub ipc_cache_entries: usize,
    /// The most bytes of them. The latest allocation stays even if it alone is larger.
    pub ipc_cache_bytes: usize,
    /// How long a mapping of a peer's GPU memory outlives its last use.
    pub ipc_idle: Duration,
    /// How long a rank waits for the peer whose turn it is to make a GPU copy before making it.
    pub ipc_takeover: Duration,
    /// Whether routes change while copies wait for a CUDA GPU that other processes use too.
    pub adapts_to_contention: bool,
    /// The smallest message that goes through the bounce buffer, and is not left to staging.
    pub bounce_from: usize,
    /// The size of the device bounce buffer, which is made on first need. 0 turns it off.
    pub bounce_bytes: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cross_process_copy: true,
            launcher: None,
            ipc: true,
            ipc_cache_entries: 256,
            ipc_cache_bytes: 4 << 30,
            ipc_idle: Duration::from_millis(500),
            ipc_takeover: Duration::from_micros(500),
            adapts_to_contention: true,
            bounce_from: 256 << 10,
            bounce_bytes: 64 << 20,
        }
    }
}
