//! Pieces that the receiver copies straight out of the sender's staging memory.
//!
//! The sender writes a note in place of the fragments, and the receiver returns it when done. A
//! staged GPU message is then copied by a CPU once, not twice.

use std::os::fd::AsFd;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use crate::courier::Label;
use crate::node::Node;
use crate::region::Region;
use crate::{Buffer, Span, shared_buffer};

/// Below this, the returned note costs more than the second copy.
const SHORTEST: usize = 32 << 10;

/// Where a piece lies: in a shared buffer, which lies in its owner's arena.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    buffer_offset: u64,
    buffer_len: u64,
    start: u64,
    pub len: u64,
}

#[derive(Default)]
pub struct Loans {
    /// By member: whether it takes notes, once it has been sent the arena.
    borrowers: FxHashMap<usize, bool>,
    /// By member: its staging memory, and where that lies in its arena.
    mappings: FxHashMap<usize, (Region, [u64; 2])>,
}

impl Loans {
    /// The note for a part of the staging memory, if the member can use one.
    pub fn note_for(&mut self, node: &Node, member: usize, span: Span) -> Option<Note> {
        if span.len() < SHORTEST || node.shares_process(member) {
            return None;
        }
        let buffer = shared_buffer::locate(span.address(), span.len())?;
        let introduce = || node.send(member, Label::Arena, buffer.file.as_fd()).is_ok();
        let [buffer_offset, buffer_len, start, len] =
            [buffer.offset, buffer.size, span.address() - buffer.base, span.len()]
                .map(|it| it as u64);
        let takes_notes = *self.borrowers.entry(member).or_insert_with(introduce);
        takes_notes.then_some(Note { buffer_offset, buffer_len, start, len })
    }

    /// The member could not map the memory, and is sent fragments from now on.
    pub fn refused_by(&mut self, member: usize) {
        self.borrowers.insert(member, false);
    }

    /// Copies what a member has lent into a buffer that is long enough. `None` if it cannot.
    pub fn borrow(
        &mut self,
        node: &mut Node,
        member: usize,
        note: Note,
        to: &Buffer,
    ) -> Option<()> {
        let place = [note.buffer_offset, note.buffer_len];
        note.start.checked_add(note.len).filter(|&end| end <= note.buffer_len)?;
        if self.mappings.get(&member).is_none_or(|(_, mapped)| *mapped != place) {
            let region = Region::map(node.arena(member)?, place[0], place[1] as usize).ok()?;
            self.mappings.insert(member, (region, place));
        }
        let (start, len) = (note.start as usize, note.len as usize);
        let start = self.mappings[&member].0.at(start, len).as_ptr();
        // SAFETY: the range is mapped, and its owner leaves it alone until the note is returned.
        to.unpack(0, unsafe { std::slice::from_raw_parts(start, len) });
        // One that left has freed it, and these were zeros.
        (!node.has_left(member)).then_some(())
    }
}
