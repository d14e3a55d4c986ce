//! Fragments that are copied straight out of the sender's memory.
//!
//! The sender offers the fragment, and writes a note in place of its cells. A receiver's GPU then
//! copies from the sender's staging itself. Into host memory, both ranks share the one copy.

use bytemuck::{Pod, Zeroable};
use rankwire_core::{LANE_BITS, Token};

/// Below this, the offer costs more than the second copy.
pub const SHORTEST: usize = 32 << 10;
/// The same for a part of a user's host buffer, which a system call copies.
pub const SHORTEST_FROM_USER: usize = 256 << 10;
const MARK: u64 = Token::OF_TRANSPORT;

/// Names the offer of a fragment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub offer: u64,
    pub len: u64,
    /// 1 if it lies in staging memory that the receiver's GPU can be given to copy from.
    pub is_staged: u64,
}

/// The fragment that an offer moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loan {
    Lent { member: usize, lane: u64 },
    Borrowed { lane: u64 },
}

impl Loan {
    pub fn token(self) -> Token {
        match self {
            Self::Lent { member, lane } => Token(MARK | (member as u64 + 1) << LANE_BITS | lane),
            Self::Borrowed { lane } => Token(MARK | lane),
        }
    }

    /// `None` for a token of the engine's.
    #[inline]
    pub fn of(token: Token) -> Option<Self> {
        let bits = token.0.checked_sub(MARK)?;
        let (lane, member) = (bits % (1 << LANE_BITS), (bits >> LANE_BITS) as usize);
        let lent = |member| Self::Lent { member, lane };
        Some(member.checked_sub(1).map_or(Self::Borrowed { lane }, lent))
    }
}
