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
    /// The memory that eager messages may take while they wait for receives. The same on every rank.
    pub eager_room: usize,
    /// The most sends, and the most receives, that may be pending. At most `1 << 22`.
    pub max_pending: usize,
    /// The most messages that may wait for a receive. Credit keeps eager ones far below it.
    pub max_unexpected: usize,
    /// Whether GPU memory may go to a provider that takes it.
    pub hmem_allowed: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            chunk: 1 << 20,
            chunks: 8,
            arena: 4 << 20,
            eager_room: 96 << 20,
            max_pending: 1 << 22,
            max_unexpected: 1 << 24,
            hmem_allowed: true,
        }
    }
}
