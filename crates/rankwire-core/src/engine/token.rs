//! What the engine has asked a transport or a GPU to do, as a token that comes back.

use crate::{RequestId, Token};

/// What a [`Token`] stands for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Pack(RequestId),
    Unpack(RequestId),
    Offer(RequestId),
    Accept(RequestId),
    Access(RequestId),
    Fragment(u32),
    /// A fragment that its transport has put into the GPU's buffer, past the staging chunk.
    Delivered(u32),
    Group(u32),
}

impl Purpose {
    #[inline]
    pub fn token(self) -> Token {
        let (kind, key) = match self {
            Self::Pack(id) => (0, id.0),
            Self::Unpack(id) => (1, id.0),
            Self::Offer(id) => (2, id.0),
            Self::Accept(id) => (3, id.0),
            Self::Fragment(key) => (4, key),
            Self::Group(key) => (5, key),
            Self::Access(id) => (6, id.0),
            Self::Delivered(key) => (7, key),
        };
        Token(kind << 32 | u64::from(key))
    }

    #[inline]
    pub fn of(token: Token) -> Self {
        let key = token.0 as u32;
        match token.0 >> 32 {
            0 => Self::Pack(RequestId(key)),
            1 => Self::Unpack(RequestId(key)),
            2 => Self::Offer(RequestId(key)),
            3 => Self::Accept(RequestId(key)),
            4 => Self::Fragment(key),
            5 => Self::Group(key),
            6 => Self::Access(RequestId(key)),
            7 => Self::Delivered(key),
            _ => unreachable!("the token is not the engine's"),
        }
    }
}
