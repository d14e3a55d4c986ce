//! How jobs reach each other: ports, and the transport between their ranks.
//!
//! This crate is internal to rankwire and promises no stable interface.
//!
//! It uses plain TCP, which any two jobs have in common. The end of a connection also tells of a
//! peer's death, where no launcher knows both jobs.

mod address;
mod inbound;
mod listener;
mod outbound;
mod port;
mod transport;

pub use address::{Address, Name, random};
pub use port::{Port, PortName};
pub use transport::TcpTransport;

/// The bytes before each packet or fragment on a connection: its lane and its length.
const RECORD_HEAD: usize = 16;

/// Stands for the lane of a packet.
const PACKET: u64 = u64::MAX;

/// The largest payload of a packet.
const EAGER: usize = 32 << 10;
