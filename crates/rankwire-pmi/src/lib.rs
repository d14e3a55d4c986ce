//! Both ends of the PMI-1 start-up protocol for rankwire (internal).
//!
//! A rank uses [`Client`] to learn its place in the job and to swap addresses with its peers, under
//! `rankwire run`, Hydra or `srun --mpi=pmi2`. A launcher feeds [`Server`] what its ranks send.
//! Under `rankwire run` a rank also has [`Inquiries`], for hang reports and traces.

mod client;
mod environment;
mod error;
mod extension;
pub mod frame;
mod inquiries;
mod line;
mod mapping;
mod secret;
mod server;
mod socket;

pub use client::Client;
pub use error::Error;
pub use inquiries::{Arrival, Event, Inquiries, Snapshot, Stage, Testimony, Wait};
pub use secret::Secret;
pub use server::{Action, Server};
