//! The layout of an untagged message: a header, then packets, each after its length.

use rankwire_core::MAX_HEAD;

/// The largest payload of a packet.
pub(crate) const EAGER: usize = 64 << 10;

/// The bytes before each packet.
pub(crate) const PREFIX: usize = 4;

/// Buffers have sizes that are multiples of this, and start half of it off a multiple.
///
/// AMD Zen 3 copies 14 times slower when the target lies 1 to 31 bytes further into its page than
/// the source. Large allocations and the kernel's socket buffers begin at the start of a page, so
/// ours keep away from there.
pub(crate) const GRID: usize = 256;

/// The longest message: two of the largest packets, rounded up to the buffers' grid.
pub(crate) const CAPACITY: usize =
    (Header::LEN + 2 * (PREFIX + MAX_HEAD + EAGER)).next_multiple_of(GRID);

/// The start of every message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// Providers need not tell the source, and some are slower when they do.
    pub sender: u32,
    /// Counts the messages of this pair and direction, since they may complete in any order.
    pub sequence: u32,
    /// How much the sender has received from the receiver so far.
    pub received: u64,
    /// Shows that the sender has the job's key.
    pub proof: u64,
}

impl Header {
    pub const LEN: usize = 24;

    #[inline]
    pub fn write(&self, message: &mut [u8]) {
        message[..4].copy_from_slice(&self.sender.to_le_bytes());
        message[4..8].copy_from_slice(&self.sequence.to_le_bytes());
        message[8..16].copy_from_slice(&self.received.to_le_bytes());
        message[16..Self::LEN].copy_from_slice(&self.proof.to_le_bytes());
    }

    #[inline]
    pub fn read(message: &[u8]) -> Option<Self> {
        let (sender, rest) = message.split_first_chunk()?;
        let (sequence, rest) = rest.split_first_chunk()?;
        let (received, rest) = rest.split_first_chunk()?;
        Some(Self {
            sender: u32::from_le_bytes(*sender),
            sequence: u32::from_le_bytes(*sequence),
            received: u64::from_le_bytes(*received),
            proof: u64::from_le_bytes(*rest.first_chunk()?),
        })
    }
}

/// Fills `room`, which has just the length for it, with one packet.
#[inline]
pub(crate) fn write_packet(room: &mut [u8], head: &[u8], payload: &[u8]) {
    let (prefix, packet) = room.split_at_mut(PREFIX);
    prefix.copy_from_slice(&(packet.len() as u32).to_le_bytes());
    packet[..head.len()].copy_from_slice(head);
    packet[head.len()..].copy_from_slice(payload);
}

/// The first packet of `packets`, and the rest; `None` if it is cut short.
#[inline]
pub(crate) fn split_packet(packets: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = packets.split_first_chunk::<PREFIX>()?;
    rest.split_at_checked(u32::from_le_bytes(*len) as usize)
}
