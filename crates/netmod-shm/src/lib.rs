//! The one-node transport of rankwire. This crate is internal: its interface may change at will.
//!
//! The ranks of a node share one nameless segment, in which each has an inbox of a few rings.
//! Packets and bulk pieces go through those rings. Offers bypass them: the two ends agree in a
//! slot of the segment, then copy straight between their buffers.

mod address;
mod config;
mod courier;
mod doorbell;
mod endpoint;
mod layout;
mod mail;
mod node;
mod pieces;
mod region;
mod ring;
mod transport;
mod watch;

pub use config::Config;
pub use endpoint::Endpoint;
pub use transport::ShmTransport;

type Span = rankwire_core::Span<gpu_attr::Attributes>;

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
