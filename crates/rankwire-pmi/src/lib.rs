//! Both ends of the PMI-1 start-up protocol for rankwire (internal).
//!
//! A rank uses [`Client`] to learn its place in the job and to swap addresses with its peers, under
//! `rankwire run`, Hydra or `srun --mpi=pmi2`. A launcher feeds [`Server`] what its ranks send.

mod client;
mod environment;
mod error;
mod line;
mod server;

pub use client::Client;
pub use error::Error;
pub use server::{Action, Server};
