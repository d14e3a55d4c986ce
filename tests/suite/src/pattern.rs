//! Bytes that tell their message and their place in it, made and checked at the speed of a copy.

use std::sync::LazyLock;

/// A prime, so that no chunk size divides it.
const PERIOD: usize = 1_048_573;

static TWO_PERIODS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period.repeat(2)
});

/// The pattern in pieces, each with its offset.
pub(crate) fn pieces(seed: u64, len: usize) -> impl Iterator<Item = (usize, &'static [u8])> {
    let phase = fastrand::Rng::with_seed(seed).usize(..PERIOD);
    (0..len).step_by(PERIOD).map(move |at| (at, &TWO_PERIODS[phase..][..PERIOD.min(len - at)]))
}

/// The bytes that [`TestBuffer::fill`](crate::TestBuffer::fill) writes for a seed.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    pieces(seed, len).map(|(_, piece)| piece).collect::<Vec<_>>().concat()
}
