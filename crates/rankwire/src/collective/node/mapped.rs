//! Lets the ranks of a call read a shared buffer where it lies, which saves the copy into the slots.
//!
//! Its owner then stays in the call until every other rank has left it.

use rankwire_core::{Attached, Mappable};

use super::slots::{Form, Post};
use super::{Flow, Halt, Node, Part, Stage, clipped};
use crate::buffer::{Span, host_span};
use crate::{Error, ErrorKind};

/// Fewer bytes for each reader are not worth that wait.
const MAPPED_FROM: usize = 4 << 10;

/// A rank's entry in the list after a [`Mappable`]: the offset and length of its block.
pub(super) type Entry = [usize; 2];

/// The buffers of another rank that a call reads.
#[derive(Default)]
pub(super) struct Mapped {
    /// The last call that has read any.
    call: u64,
    /// The last call whose first post described one, and that buffer.
    first: Option<(u64, Span)>,
    /// Those of the first post and of a later one.
    mappings: [Attached; 2],
}

impl Node {
    /// The buffer that a rank's first post in this call described, once it has been attached.
    #[inline(always)]
    pub(super) fn mapped_input(&self, rank: usize) -> Option<Span> {
        self.mapped[rank].first.filter(|it| it.0 == self.slots.call()).map(|it| it.1)
    }
}

impl Part<'_> {
    /// Describes a part of this rank's buffers, of which each reader wants about `read` bytes, if
    /// they had better map it.
    #[inline(always)]
    pub(super) fn expose(&mut self, buffer: &Span, read: usize) -> Option<Mappable> {
        let is_worthwhile = read >= MAPPED_FROM && self.is_on_host();
        is_worthwhile.then(|| self.outside.expose(buffer, &mut self.node.is_exposed))?
    }

    /// Posts where a buffer lies, in a step.
    pub(super) fn post_mapped(
        &mut self,
        step: u32,
        memory: Mappable,
        total: usize,
        entries: impl ExactSizeIterator<Item = Entry>,
    ) -> Flow {
        let (mut end, len) = (size_of::<Mappable>(), entries.len() * size_of::<Entry>());
        let room = self.reserve_for(step, end + len)?;
        room.bytes().write(bytemuck::bytes_of(&memory));
        for entry in entries {
            room.bytes().part(end, size_of::<Entry>()).write(bytemuck::bytes_of(&entry));
            end += size_of::<Entry>();
        }
        self.node.slots.publish(room, Form::Mapped, total);
        self.cursor.is_read_in_place = true;
        Ok(())
    }

    /// Makes a whole buffer this rank's first post, if that is better, and says whether it did.
    #[inline(always)]
    pub(super) fn try_mapped(&mut self, buffer: &Span, read: usize, total: usize) -> Flow<bool> {
        let Some(memory) = self.expose(buffer, read) else { return Ok(false) };
        self.post_mapped(0, memory, total, [].into_iter())?;
        self.cursor.is_input_mapped = true;
        Ok(true)
    }

    /// The buffer that a post describes, and what follows the description.
    pub(super) fn attach(&mut self, rank: usize, post: Post) -> Flow<(Span, Span)> {
        let head = clipped(&post.bytes(), 0, size_of::<Mappable>());
        let memory = bytemuck::try_pod_read_unaligned(head.bytes()).unwrap_or_default();
        let attached = self.outside.attach(rank, &memory).ok_or_else(|| cannot_map(rank))?;
        // SAFETY: it stays mapped until the next call, and its owner leaves it alone until this rank
        // has left this one, or else says that it has given up.
        let buffer = unsafe { host_span(attached.address, memory.len) };
        let (mapped, call) = (&mut self.node.mapped[rank], self.node.slots.call());
        (mapped.call, mapped.mappings[usize::from(self.cursor.step > 0)]) = (call, attached);
        if self.cursor.step == 0 {
            mapped.first = Some((call, buffer));
        }
        self.cursor.has_attached = true;
        Ok((buffer, clipped(&post.bytes(), head.len(), usize::MAX)))
    }

    /// Ends a call in which buffers were read in place.
    #[inline(never)]
    pub(super) fn release_buffers(&mut self) -> Flow {
        if self.cursor.stage != Stage::Release {
            let Node { slots, mapped, .. } = &*self.node;
            let is_spoilt =
                |&rank: &usize| mapped[rank].call == slots.call() && slots.has_given_up(rank);
            if let Some(rank) = (0..self.size).find(is_spoilt) {
                return Err(Halt::Dissent(rank));
            }
            self.node.slots.end(false);
            self.enter(Stage::Release);
        }
        let mut left =
            if self.cursor.is_read_in_place { self.node.slots.await_all_left() } else { Ok(()) };
        for _ in 0..self.spins {
            if left.is_ok() {
                break;
            }
            std::hint::spin_loop();
            left = self.node.slots.await_all_left();
        }
        left.map_err(Halt::ForRoom)
    }
}

#[cold]
fn cannot_map(rank: usize) -> Halt {
    let text = format!(
        "cannot map the shared buffer of rank {rank}; raise the limit on address space (ulimit -v) \
         or vm.max_map_count"
    );
    Halt::Failed(Error::new(ErrorKind::Transport, text))
}
