//! `strict`: a libfabric provider for tests, which asks of its user all that real fabrics do.
//!
//! This crate is internal to rankwire. Its shared library is the provider, for libfabric 1.17 and
//! later; [`Provider`] gives the environment that loads it.
//!
//! It carries messages and tagged messages over Unix sockets, and moves the Level Zero and HIP
//! memory of the test drivers with their copies.
//!
//! A domain has one endpoint, completion queue and address
//! vector. Progress is manual, queues are short, sends are sometimes turned away for no reason,
//! buffers are read late, and completions come in an order drawn from a seed.
//!
//! A broken rule is printed after [`VIOLATION`] and aborts the process:
//!
//! - a context that is missing, shared by two operations, or written to while we own it;
//! - a buffer outside its region, or a region that is missing, closed, not bound, not enabled,
//!   or registered for the other direction;
//! - Level Zero memory (device, host or shared) that is injected, registered under the wrong
//!   interface or device, or used without `FI_HMEM`;
//! - a region used after its memory was freed, even if the address is in use again;
//! - a region closed while in use, or left open when its domain closes;
//! - a message longer than its receive, or a tagged message with no posted receive;
//! - two threads at once in a domain opened with `FI_THREAD_DOMAIN`;
//! - more peers than `FI_UNIVERSE_SIZE` said when the provider was loaded, by default 1024;
//! - a domain opened on a NIC whose link is down.
//!
//! | variable | default | meaning |
//! |---|---|---|
//! | `FI_STRICT_HMEM` | 1 | 0: do not offer `FI_HMEM` |
//! | `FI_STRICT_REFUSE` | | kinds that cannot be registered: `host,device,usm-host,usm-shared` |
//! | `FI_STRICT_MAX_REGIONS` | no limit | live registrations in a domain |
//! | `FI_STRICT_MAX_DEVICE_REGIONS` | no limit | the same, of Level Zero memory alone |
//! | `FI_STRICT_MAX_DEVICE_BYTES` | no limit | their bytes, as a GPU's BAR limits them |
//! | `FI_STRICT_NICS` | `strict` | the domains, each a name with an optional `:down`, `:slow` or `:locked` |
//! | `FI_STRICT_LIKE_EFA` | 0 | 1: HMEM takes API 1.18, and `FI_MR_LOCAL` is only echoed |
//! | `FI_STRICT_LOSES` | 0 | so many first sends to each peer fail, as on a connection that is replaced |
//! | `FI_STRICT_QUEUE` | 8 | depth of the send queue; the receive queue is four times as deep |
//! | `FI_STRICT_SEED` | 1 | seeds completion order and spurious `FI_EAGAIN` |
//! | `FI_STRICT_REPORT` | | a folder in which each domain keeps its [`Counters`] |

mod abi;
mod completions;
mod counters;
mod endpoint;
mod environment;
mod gpu;
mod hip;
mod level_zero;
mod memory;
mod regions;
mod settings;
mod sockets;

pub use counters::Counters;
pub use environment::Provider;
pub use memory::Kind;

/// The provider's name, for `FI_PROVIDER`.
pub const NAME: &str = "strict";

/// Starts the line on standard error that reports a broken rule.
pub const VIOLATION: &str = "strict provider: ";

/// Reports a broken rule. An error code could be swallowed by a fallback; an abort cannot.
fn violation(rule: impl std::fmt::Display) -> ! {
    use std::io::Write;
    // Not `eprintln!`, whose output a test harness may capture and lose.
    let _ = std::io::stderr().write_all(format!("{VIOLATION}{rule}\n").as_bytes());
    std::process::abort()
}

/// Reports a violation unless the condition holds.
macro_rules! require {
    ($holds:expr, $($rule:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            $crate::violation(format_args!($($rule)+))
        }
    }};
}
pub(crate) use require;
