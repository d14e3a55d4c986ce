//! Wire format, matching, planning and transfers of rankwire, with no I/O, clock or thread.
//!
//! This crate is internal to rankwire and makes no promise of stability.
#![deny(unsafe_code)]

mod copier;
mod fault;
mod route;
mod span;
mod transport;

pub use copier::Copier;
pub use fault::Fault;
pub use route::{Reason, Route};
pub use span::Span;
pub use transport::{
    LANE_BITS, Limits, MAX_HEAD, Offer, Piece, Posted, Registration, Sink, Sleep, Token, Transport,
};
