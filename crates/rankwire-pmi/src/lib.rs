//! Start-up over PMI-1 and PMIx for rankwire (internal).
//!
//! A rank uses [`Client`] to learn its place in the job and to swap addresses with its peers, under
//! `rankwire run`, Hydra, `srun` or a PMIx launcher. Our launcher feeds [`Server`] what its ranks send.
//! Under `rankwire run` a rank also has [`Inquiries`], for hang reports and traces.

mod client;
mod connection;
mod directory;
mod environment;
mod error;
mod extension;
pub mod frame;
pub mod hang;
mod inquiries;
mod line;
mod mapping;
mod names;
mod pmix;
mod secret;
mod server;
mod socket;
pub mod spawn;
mod store;

pub use client::Client;
pub use directory::{Directory, Failures};
pub use error::Error;
pub use inquiries::{Arrival, Event, Inquiries, Snapshot, Stage, Testimony, Wait};
pub use names::{NameRequest, Names};
pub use secret::Secret;
pub use server::{Action, Server};
