//! The one-node transport of rankwire. This crate is internal: its interface may change at will.
//!
//! The ranks of a node share one nameless segment, in which each has an inbox of a few rings.
//! Packets and bulk fragments go through those rings, and long packets through a pool of
//! buffers where they can. Offers bypass them: the two ends agree in a
//! slot of the segment, then copy straight between their buffers.

mod address;
mod config;
mod copying;
mod descriptors;
mod doorbell;
mod eager_pool;
mod endpoint;
mod fragments;
mod header;
mod layout;
mod loans;
mod mail;
mod mappings;
mod node;
mod region;
mod ring;
#[cfg(test)]
mod ring_tests;
mod shared_buffer;
mod shared_memory;
mod streaming;
mod sync;
mod transport;
mod watch;

pub use config::Config;
pub use copying::{IpcCounts, Offered, Pull, Reachable, take_back};
pub use endpoint::Endpoint;
pub use region::{demote, prefetch, prefetch_far, prefetch_for_write, prefetch_lines};
pub use shared_buffer::SharedBuffer;
pub use streaming::Stores;
pub use transport::ShmTransport;

/// The largest payload of a packet.
const EAGER: usize = 32 << 10;

type Span = rankwire_core::Span<gpu_attr::Attributes>;
type Buffer = rankwire_core::Buffer<gpu_attr::Attributes>;
type Strided = rankwire_core::Strided<gpu_attr::Attributes>;

/// Locks a mutex whose contents stay sound if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Words the failure of a system call that the transport cannot do without.
fn os_fault(action: &str, error: rustix::io::Errno) -> rankwire_core::Fault {
    use rustix::io::Errno;
    let cure = match error {
        Errno::MFILE | Errno::NFILE => "raise the limit on open files (ulimit -n)",
        Errno::NOMEM | Errno::NOSPC => "free some memory or run fewer ranks on this node",
        Errno::FBIG => "raise the limit on file size (ulimit -f)",
        _ => "set RANKWIRE_TRANSPORT=ofi to do without shared memory",
    };
    rankwire_core::Fault::Transport(format!("shared memory: cannot {action}: {error}; {cure}"))
}
