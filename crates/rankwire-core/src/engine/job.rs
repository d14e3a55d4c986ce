//! What the engine has asked a transport or a GPU to do, as a token that comes back.

use crate::Token;

/// What a [`Token`] stands for.
#[derive(Clone, Copy)]
pub(super) enum Job {
    Pack(u32),
    Unpack(u32),
    Offer(u32),
    Accept(u32),
    Piece(u32),
    Group(u32),
}

impl Job {
    pub fn token(self) -> Token {
        let (kind, id) = match self {
            Self::Pack(id) => (0, id),
            Self::Unpack(id) => (1, id),
            Self::Offer(id) => (2, id),
            Self::Accept(id) => (3, id),
            Self::Piece(id) => (4, id),
            Self::Group(id) => (5, id),
        };
        Token(kind << 32 | u64::from(id))
    }

    pub fn of(token: Token) -> Self {
        let kinds = [Self::Pack, Self::Unpack, Self::Offer, Self::Accept, Self::Piece, Self::Group];
        kinds[(token.0 >> 32) as usize](token.0 as u32)
    }
}
