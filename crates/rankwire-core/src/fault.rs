//! Failures of the things under the engine.

/// A failure of a transport or a GPU. Its text names the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// A library, provider or resource is missing or has failed.
    #[error("{0}")]
    Transport(String),
    /// A GPU driver has failed.
    #[error("{0}")]
    Gpu(String),
    /// A rank ended without finalizing.
    #[error("rank {0} ended without finalizing; its own output says why")]
    PeerLost(usize),
}
