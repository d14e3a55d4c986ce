//! The libfabric transport: packets and bulk fragments over a reliable endpoint on each NIC.
//!
//! This crate is internal to rankwire and promises no stable interface.
//!
//! Packets for one peer are gathered into untagged messages, in buffers that are registered once.
//! Bulk fragments are tagged messages between the callers' own buffers. Their receives are posted
//! first, so the provider never holds or truncates one.

mod address;
mod cache;
mod choice;
mod config;
mod cuda;
mod describe;
mod endpoint;
mod fabric;
mod fallback;
mod fragments;
mod inbox;
mod key;
mod link;
mod message;
mod nics;
mod outbox;
mod placement;
mod rails;
mod registry;
mod share;
mod siblings;
mod transport;
mod watch;

pub use address::Lookup;
pub use config::Config;
pub use describe::{Description, Provider, describe};
pub use endpoint::Endpoint;
pub use key::Key;
pub use rails::{MOST_RAILS, Rails};
pub use transport::OfiTransport;
