//! What each end says of its buffer, and what follows from the two statements.

use super::why::Why;
use crate::{Span, Strided};

/// How a buffer's bytes are spread: blocks and the distance between their starts. All 0 if not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    block: u32,
    stride: u32,
}

impl Shape {
    /// `None` if it cannot be told to a peer.
    #[inline]
    pub(super) fn of<A>(blocks: &Strided<A>) -> Option<Self> {
        if blocks.count <= 1 {
            return Some(Self::default());
        }
        Some(Self { block: blocks.block.try_into().ok()?, stride: blocks.stride.try_into().ok()? })
    }

    #[inline]
    pub(super) fn is_strided(self) -> bool {
        self.block != 0
    }

    /// Whether the first `len` packed bytes are a strided shape too.
    fn can_end_at(self, len: usize) -> bool {
        !self.is_strided() || len.is_multiple_of(self.block as usize)
    }

    /// The bytes, gaps and all, that hold `len` packed ones.
    #[inline]
    pub fn extent(self, len: usize) -> usize {
        let gaps = len.checked_div(self.block as usize).map_or(0, |count| count - 1);
        len + gaps * (self.stride - self.block) as usize
    }

    /// The first `len` packed bytes of `span`, which must be able to end there.
    pub fn over<A: Copy>(self, span: Span<A>, len: usize) -> Strided<A> {
        let (span, block) = (span.part(0, self.extent(len)), self.block as usize);
        match len.checked_div(block) {
            Some(count) => Strided { span, block, stride: self.stride as usize, count },
            None => Strided::contiguous(span),
        }
    }

    pub(super) fn to_word(self) -> u64 {
        u64::from(self.block) | u64::from(self.stride) << 32
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { block: word as u32, stride: (word >> 32) as u32 }
    }
}

/// One end's buffer, as the other end needs to know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Side {
    /// Where it starts in its owner's process.
    pub address: usize,
    /// Without gaps.
    pub len: usize,
    /// Where its bytes lie.
    pub shape: Shape,
    /// The start of the GPU allocation or shared buffer around it.
    pub base: usize,
    /// The bytes of that.
    pub size: usize,
    /// Never reused by its process: a GPU allocation's key, or a shared buffer's arena offset.
    pub key: u64,
    /// A digest of the GPU's UUID, for device memory of another process than the peer's. Else 0.
    pub gpu: u32,
    /// 0 for memory of no GPU backend.
    pub backend: u8,
    /// Any of the constants below.
    pub traits: u8,
}

impl Side {
    /// The CPU cannot touch it.
    pub const DEVICE: u8 = 1;
    /// The slot holds an IPC handle for it.
    pub const EXPORTED: u8 = 2;
    /// It lies in an arena that the peer has been sent.
    pub const SHARED: u8 = 4;
    /// This end would use a bounce buffer.
    pub const BOUNCES: u8 = 8;
    /// The kernel has refused this end a copy to or from the peer.
    pub const DENIED: u8 = 16;
    /// The user has forbidden such copies.
    pub const COPIES_OFF: u8 = 32;
    /// The user has forbidden mapping GPU memory.
    pub const IPC_OFF: u8 = 64;
    /// The slot holds its shape.
    pub const STRIDED: u8 = 128;

    /// Whether it has any of these traits.
    #[inline]
    pub fn is(&self, any_of: u8) -> bool {
        self.traits & any_of != 0
    }

    #[inline]
    pub(super) fn to_words(self) -> [u64; 6] {
        let rest =
            u64::from(self.gpu) | u64::from(self.backend) << 32 | u64::from(self.traits) << 40;
        [self.address as u64, self.len as u64, self.base as u64, self.size as u64, self.key, rest]
    }

    #[inline]
    pub(super) fn from_words([address, len, base, size, key, rest]: [u64; 6]) -> Self {
        let [address, len, base, size] = [address, len, base, size].map(|word| word as usize);
        let (gpu, backend, traits) = (rest as u32, (rest >> 32) as u8, (rest >> 40) as u8);
        Self { address, len, base, size, key, gpu, backend, traits, shape: Shape::default() }
    }
}

/// Who may copy an accepted offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub sender_can: bool,
    pub receiver_can: bool,
    /// Whether a bounce buffer steps in if neither can.
    pub may_bounce: bool,
}

/// Settles the terms, or says why the bytes must go another way.
pub fn terms(
    sender: &Side,
    receiver: &Side,
    one_process: bool,
    eager: usize,
) -> Result<Terms, Why> {
    let either = |traits| sender.is(traits) || receiver.is(traits);
    let both = |traits| sender.is(traits) && receiver.is(traits);
    let one_backend = sender.backend == receiver.backend;
    if receiver.len == 0 {
        return Err(Why::Declined);
    }
    if receiver.len > sender.len {
        return Err(Why::TooShort);
    }
    if either(Side::STRIDED) && !(both(Side::DEVICE) && sender.shape.can_end_at(receiver.len)) {
        return Err(Why::Layout);
    }
    if either(Side::DEVICE) && either(Side::IPC_OFF) {
        return Err(Why::IpcOff);
    }
    if sender.is(Side::DEVICE) && !receiver.is(Side::DEVICE) && sender.len <= eager {
        return Err(Why::SmallIntoHost);
    }
    let can = |own: &Side, other: &Side| match (either(Side::DEVICE), one_process) {
        (false, true) => true,
        (false, false) => {
            other.is(Side::SHARED) || !(own.is(Side::DENIED) || either(Side::COPIES_OFF))
        }
        (true, true) => own.is(Side::DEVICE),
        // An end with memory of a backend, if only pinned, has a context already.
        (true, false) => other.is(Side::SHARED) || (other.is(Side::EXPORTED) && one_backend),
    };
    let (sender_can, receiver_can) = (can(sender, receiver), can(receiver, sender));
    let may_bounce = both(Side::BOUNCES) && one_backend && !one_process && !either(Side::STRIDED);
    if sender_can || receiver_can || may_bounce {
        return Ok(Terms { sender_can, receiver_can, may_bounce });
    }
    Err(match () {
        () if !either(Side::DEVICE) && either(Side::COPIES_OFF) => Why::CopiesOff,
        () if !either(Side::DEVICE) => Why::KernelDenies,
        () if sender.backend == 0 || receiver.backend == 0 => Why::PlainHost,
        () if !one_backend => Why::OtherBackend,
        () => Why::NotExported,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn side(backend: u8, traits: u8) -> Side {
        Side { len: 1 << 20, backend, traits, ..Side::default() }
    }

    fn who(sender: Side, receiver: Side) -> Result<(bool, bool, bool), Why> {
        terms(&sender, &receiver, false, 1024)
            .map(|it| (it.sender_can, it.receiver_can, it.may_bounce))
    }

    #[test]
    fn an_end_with_plain_host_memory_is_never_asked_to_use_a_gpu() {
        let device = side(1, Side::DEVICE | Side::EXPORTED | Side::BOUNCES);
        assert_eq!(who(side(0, 0), device), Err(Why::PlainHost));
        assert_eq!(who(device, side(0, 0)), Err(Why::PlainHost));
        assert_eq!(who(side(0, Side::SHARED), device), Ok((false, true, false)));
        assert_eq!(who(device, side(0, Side::SHARED)), Ok((true, false, false)));
    }

    #[test]
    fn the_end_that_can_map_the_other_copies() {
        let (exported, opaque) = (side(1, Side::DEVICE | Side::EXPORTED), side(1, Side::DEVICE));
        assert_eq!(who(exported, exported), Ok((true, true, false)));
        assert_eq!(who(exported, opaque), Ok((false, true, false)));
        assert_eq!(who(side(1, 0), exported), Ok((true, false, false)));
        assert_eq!(who(opaque, opaque), Err(Why::NotExported));
        assert_eq!(who(exported, side(2, exported.traits)), Err(Why::OtherBackend));
    }
}
