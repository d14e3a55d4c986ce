//! Words the error of a collective on which the ranks disagree.
//!
//! A message or a post carries only a digest of its call. If this rank's own call would have that
//! digest with another length, then the length is what they disagree on.

use bytemuck::{Pod, Zeroable};
use rankwire_core::collective::{Blocks, Call, Collective, Reduction, Share, Tag};

use crate::{Error, ErrorKind};

/// A message may hold the blocks of several ranks. Each further guess could be right by chance.
const MOST_BLOCKS: usize = 16;

/// What a rank took a call for. It is the body of the notice by which it gives the call up.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Terms {
    signature: u64,
    len: u64,
}

impl Terms {
    pub fn of(call: &Call) -> Self {
        let len = length(&mut call.clone()).map_or(0, |len| *len as u64);
        Self { signature: call.signature().into(), len }
    }
}

/// The bytes of a call's buffer, or of each of its blocks, if all ranks must agree on them.
fn length(call: &mut Call) -> Option<&mut usize> {
    match &mut call.collective {
        Collective::Broadcast { len, .. }
        | Collective::Gather { blocks: Blocks::Even(len), .. }
        | Collective::Scatter { blocks: Blocks::Even(len), .. }
        | Collective::Allgather { blocks: Blocks::Even(len), .. }
        | Collective::Alltoall { received: Blocks::Even(len), .. }
        | Collective::Reduce(Reduction { share: Share::Scattered(Blocks::Even(len)), .. }) => {
            Some(len)
        }
        Collective::Reduce(Reduction { share: Share::Scattered(_), .. }) => None,
        Collective::Reduce(Reduction { len, .. }) => Some(len),
        _ => None,
    }
}

/// A peer's sign that it is not making this rank's call.
#[derive(Clone, Copy)]
pub(super) struct Dissent {
    pub peer: usize,
    pub sign: Sign,
}

#[derive(Clone, Copy)]
pub(super) enum Sign {
    /// It has given the call up.
    GivenUp,
    /// It has left the call in shared memory, or is in another there.
    Absence,
    Message {
        tag: Tag,
        len: usize,
    },
    Post {
        signature: u32,
        len: usize,
    },
    Notice(Terms),
}

impl Dissent {
    /// The error with both lengths, if those are all that differs from this rank's call.
    #[cold]
    pub fn lengths(self, own: &Call) -> Option<Error> {
        let mut call = own.clone();
        let own_len = *length(&mut call)?;
        let (len, most_blocks) = match self.sign {
            Sign::GivenUp | Sign::Absence => return None,
            Sign::Message { len, .. } | Sign::Post { len, .. } => (len, MOST_BLOCKS),
            Sign::Notice(terms) => (terms.len as usize, 1),
        };
        let guesses = (1..=most_blocks).filter(|&it| len.is_multiple_of(it)).map(|it| len / it);
        let theirs = guesses.filter(|&guess| guess != own_len).find(|&guess| {
            length(&mut call).into_iter().for_each(|len| *len = guess);
            match self.sign {
                // All reductions that take a census have one tag.
                Sign::Message { tag, .. } => {
                    !call.is_reduction_to_place() && Tag::of(tag.sequence(), &call) == tag
                }
                Sign::Post { signature, .. } => call.signature() == signature,
                Sign::Notice(terms) => u64::from(call.signature()) == terms.signature,
                Sign::GivenUp | Sign::Absence => false,
            }
        })?;
        let what = match &own.collective {
            Collective::Reduce(Reduction { share: Share::Scattered(_), .. }) => "blocks",
            Collective::Broadcast { .. } | Collective::Reduce(_) => "a buffer",
            _ => "blocks",
        };
        let peer = self.peer;
        Some(mismatch(format!(
            "rank {peer} has {what} of {theirs} bytes, and this rank of {own_len}"
        )))
    }

    #[cold]
    pub fn error(self) -> Error {
        let peer = self.peer;
        mismatch(match self.sign {
            Sign::GivenUp => format!("rank {peer} has given it up, and its own error says why"),
            _ => format!("rank {peer} is in another collective, or has other arguments"),
        })
    }
}

#[cold]
pub(crate) fn wrong_length(peer: usize, came: usize, due: usize) -> Error {
    mismatch(format!("rank {peer} sent {came} bytes where {due} were due"))
}

#[cold]
pub(super) fn mismatch(cause: String) -> Error {
    let cure = "all ranks must make the same calls in the same order, and agree on sizes, root, \
                element type and operation";
    Error::new(ErrorKind::Mismatch, format!("{cause}; {cure}"))
}
