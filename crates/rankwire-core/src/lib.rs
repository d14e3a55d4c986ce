//! Wire format, matching, planning and transfers of rankwire, with no I/O, clock or thread.
//!
//! This crate is internal to rankwire and makes no promise of stability.
#![deny(unsafe_code)]

mod buffer;
pub mod collective;
mod copier;
mod engine;
mod envelope;
mod fault;
mod layout;
mod matcher;
mod plan;
mod report;
mod route;
mod slots;
mod span;
mod staging;
mod stats;
mod transport;
mod wire;

pub use buffer::{Buffer, Strided};
pub use copier::Copier;
pub use engine::{
    Claimed, Config, Engine, Holdings, Landed, Observer, Operation, SendMode, Started,
};
pub use envelope::{Envelope, Pattern};
pub use fault::Fault;
pub use layout::{Axis, Layout, LayoutError, Run};
pub use plan::{Path, Plan, plan};
pub use report::{Failure, Report};
pub use route::{Reason, Route};
pub use slots::Slots;
pub use span::Span;
pub use stats::{Stats, Tally, Traffic};
pub use transport::{
    LANE_BITS, Limits, MAX_HEAD, Offer, Piece, Posted, Registration, Sink, Sleep, Token, Transport,
};
pub use wire::WIRE_VERSION;
