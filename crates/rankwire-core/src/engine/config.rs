//! The settings of an engine.

/// The sizes and limits of an engine.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The bytes of a staging chunk.
    pub chunk: usize,
    /// Staging chunks in each direction.
    pub chunks: usize,
    /// Staging bytes for small messages in each direction; raised to hold two of the largest.
    pub arena: usize,
    /// The unreceived eager bytes that one peer may be sent. The same on every rank.
    pub credit: usize,
    /// The most sends, and the most receives, that may be pending. At most `1 << 23`.
    pub max_pending: usize,
    /// The most messages that may wait for a receive. Credit keeps eager ones far below it.
    pub max_unexpected: usize,
    /// Whether GPU memory may go to a provider that takes it.
    pub hmem_allowed: bool,
}

impl Config {
    /// The defaults for a job of `size` ranks.
    pub fn for_job(size: usize) -> Self {
        Self {
            chunk: 1 << 20,
            chunks: 8,
            arena: 4 << 20,
            credit: ((24 << 20) / size.max(1)).clamp(256 << 10, 8 << 20),
            max_pending: 1 << 22,
            max_unexpected: 1 << 24,
            hmem_allowed: true,
        }
    }
}
