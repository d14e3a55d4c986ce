//! Makes seeded variations of an honest input, for the tests of every parser in the launcher.

/// Pieces that parsers tend to trip on.
const AWKWARD: [&[u8]; 12] = [
    b"\n",
    b" ",
    b"=",
    b":",
    b"-1",
    b"0",
    b"\0",
    b"[",
    b"\xc3\xa9",
    b"\xff\xff\xff\xff\x0f",
    b"4294967296",
    b"18446744073709551615",
];

/// `count` damaged copies of `honest`, each with its seed.
pub fn damaged(honest: &[u8], count: u64) -> impl Iterator<Item = (u64, Vec<u8>)> {
    (0..count).map(|seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = honest.to_vec();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=bytes.len());
            let end = bytes.len().min(start + random.usize(..8));
            let replacement = match random.u8(..5) {
                0 => Vec::new(),
                1 => bytes[start..end].repeat(3),
                2 => (start..end).map(|_| random.u8(..)).collect(),
                3 => honest[random.usize(..honest.len())..].iter().copied().take(20).collect(),
                _ => AWKWARD[random.usize(..AWKWARD.len())].to_vec(),
            };
            bytes.splice(start..end, replacement);
        }
        (seed, bytes)
    })
}
