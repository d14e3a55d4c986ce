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
    /// For a receive, where `Accept` is for a message.
    AcceptBriefly(u32),
}

impl Job {
    #[inline]
    pub fn token(self) -> Token {
        let (kind, id) = match self {
            Self::Pack(id) => (0, id),
            Self::Unpack(id) => (1, id),
            Self::Offer(id) => (2, id),
            Self::Accept(id) => (3, id),
            Self::Piece(id) => (4, id),
            Self::Group(id) => (5, id),
            Self::AcceptBriefly(id) => (6, id),
        };
        Token(kind << 32 | u64::from(id))
    }

    #[inline]
    pub fn of(token: Token) -> Self {
        let id = token.0 as u32;
        match token.0 >> 32 {
            0 => Self::Pack(id),
            1 => Self::Unpack(id),
            2 => Self::Offer(id),
            3 => Self::Accept(id),
            4 => Self::Piece(id),
            5 => Self::Group(id),
            6 => Self::AcceptBriefly(id),
            _ => unreachable!("the token is not the engine's"),
        }
    }
}
