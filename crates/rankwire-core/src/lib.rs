//! Wire format, matching, planning and transfers of rankwire, with no I/O, clock or thread.
//!
//! This crate is internal to rankwire and makes no promise of stability.
#![deny(unsafe_code)]

mod buffer;
pub mod collective;
mod copier;
mod credit;
mod engine;
mod envelope;
mod fault;
pub mod file;
mod layout;
mod matcher;
mod node_map;
mod peer_map;
mod plan;
mod report;
mod request;
pub mod rma;
mod route;
mod shared_ids;
pub mod single_copy;
mod slots;
mod span;
mod spares;
mod staging;
mod stats;
mod survey;
mod transport;
mod wire;

pub use buffer::{Buffer, Strided};
pub use copier::Copier;
pub use engine::{
    Claimed, Config, Engine, Holdings, Links, Observer, Roster, SendMode, Started, Vote,
};
pub use envelope::{Envelope, Pattern};
pub use fault::Fault;
pub use layout::{Axis, Layout, LayoutError, Order, Run};
pub use node_map::NodeMap;
pub use peer_map::PeerMap;
pub use plan::{Path, Plan, plan};
pub use report::{Failure, Report};
pub use request::{Request, RequestId, RequestKind, Requests};
pub use route::{Reason, Route};
pub use shared_ids::{FIRST_SHARED_ID, SharedIds};
pub use slots::Slots;
pub use span::{Span, copy_bytes};
pub use staging::StagingPool;
pub use stats::{Stats, Tally, Traffic};
pub use survey::{RADIX, Survey};
pub use transport::{
    Attached, Exposure, Fragment, LANE_BITS, Limits, MAX_HEAD, Mappable, Offer, Posted,
    Registration, Remote, SharedMemory, Sink, Sleep, Token, Transport,
};
pub use wire::WIRE_VERSION;
