//! Has a GPU copy between a user's buffer and staging, in one copy or in one for each strided run.

use super::{Engine, Purpose};
use crate::{Buffer, Copier, Fault, Span, Strided, Token};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    IntoStaging,
    OutOfStaging,
}

/// The copies that together serve one purpose.
pub(super) struct Group {
    purpose: Purpose,
    left: usize,
    verdict: Result<(), Fault>,
}

/// Returns the number of copies that it queued.
fn queue<A: Copy>(
    copier: &mut dyn Copier<A>,
    to: Strided<A>,
    from: Strided<A>,
    token: Token,
) -> usize {
    if to.count > 1 && copier.copy_strided(to, from, token) {
        return 1;
    }
    for n in 0..to.count {
        let block = |side: Strided<A>| side.span.part(n * side.stride, side.block);
        copier.copy(block(to), block(from), token);
    }
    to.count
}

impl<A: Copy> Engine<A> {
    /// Copies all of a non-empty `buffer` to or from the start of `staging`.
    pub(super) fn copy(
        &mut self,
        buffer: &Buffer<A>,
        staging: Span<A>,
        way: Direction,
        purpose: Purpose,
    ) {
        let Some(copier) = self.copier.as_deref_mut() else { return };
        let is_group = buffer.contiguous().is_none();
        let token =
            if is_group { Purpose::Group(self.groups.vacant_key() as u32) } else { purpose }
                .token();
        let mut left = 0;
        buffer.pair_with(staging.part(0, buffer.len()), |own, staged| {
            left += match way {
                Direction::IntoStaging => queue(copier, staged, own, token),
                Direction::OutOfStaging => queue(copier, own, staged, token),
            }
        });
        if is_group {
            self.groups.insert(Group { purpose, left, verdict: Ok(()) });
        }
        self.copies_in_flight += left;
        self.has_unflushed = true;
    }

    pub(super) fn copy_ended(&mut self, purpose: Purpose, verdict: Result<(), Fault>) {
        match purpose {
            Purpose::Pack(id) => self.packed(id, verdict),
            Purpose::Unpack(id) => self.unpacked(id, verdict),
            Purpose::Fragment(id) => self.fragment_copied(id, verdict),
            Purpose::Group(id) => {
                let group = &mut self.groups[id as usize];
                group.left -= 1;
                if verdict.is_err() {
                    group.verdict = verdict;
                }
                if group.left == 0 {
                    let Group { purpose, verdict, .. } = self.groups.remove(id as usize);
                    self.copy_ended(purpose, verdict);
                }
            }
            Purpose::Offer(_) | Purpose::Accept(_) | Purpose::Access(_) | Purpose::Delivered(_) => {
                unreachable!("the token is not a copy's")
            }
        }
    }
}
