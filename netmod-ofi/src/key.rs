//! Derives, from the job's secret, the values that set its traffic apart from a stranger's.

use std::fmt;

use siphasher::sip::SipHasher24;

/// The key of one job. `Debug` does not show it. The default is all zeros, and so no secret.
#[derive(Clone, Copy, Default)]
pub struct Key([u8; 16]);

impl Key {
    /// The key of the job that has this secret.
    pub fn new(secret: [u8; 32]) -> Self {
        Self(std::array::from_fn(|index| secret[index] ^ secret[index + 16]))
    }

    /// What every message from one rank to another carries. Never 0, which marks an empty buffer.
    pub(crate) fn proof(&self, sender: u32, receiver: u32) -> u64 {
        self.digest(&[sender.to_le_bytes(), receiver.to_le_bytes()].concat()).max(1)
    }

    /// What the tags of fragments are mixed with, in the `bits` that the provider matches.
    pub(crate) fn tag_mask(&self, bits: u32) -> u64 {
        self.digest(b"tag") >> (u64::BITS - bits)
    }

    fn digest(&self, bytes: &[u8]) -> u64 {
        SipHasher24::new_with_key(&self.0).hash(bytes)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
