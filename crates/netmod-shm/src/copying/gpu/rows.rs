//! Merges the copies of whole messages that lie at equal distances at both ends into one strided copy.

use std::sync::Arc;

use rankwire_core::single_copy::Side;
use slab::Slab;

use super::launches::Launches;
use super::mappings::{Key, Mapped, Mappings};
use crate::{Span, Strided};

/// Marks the keys of merged copies.
pub const ROWS: usize = 1 << 31;
/// Longer messages keep a copy of their own, so that each ends as early as it can.
const LONGEST_SHARING: usize = 1 << 20;
/// The widest distance between the messages of a batch, which every backend's copies take.
const WIDEST_PITCH: usize = 1 << 30;

/// Where a batch's messages lie at one end: the first, and the distance to each next.
#[derive(Clone, Copy)]
struct Rows {
    first: Span,
    pitch: usize,
}

impl Rows {
    /// The pitch that makes `address` follow `count` rows, if one does.
    #[inline]
    fn pitch_to(&self, address: usize, count: usize) -> Option<usize> {
        let distance = address.wrapping_sub(self.first.address());
        match count {
            1 => (self.first.len()..=WIDEST_PITCH).contains(&distance).then_some(distance),
            _ => (distance == count * self.pitch).then_some(self.pitch),
        }
    }

    /// # Safety
    /// The `count` rows lie in one allocation, and each is lent as the first is.
    unsafe fn blocks(&self, count: usize) -> Strided {
        let (first, block) = (&self.first, self.first.len());
        let extent = (count - 1) * self.pitch + block;
        // SAFETY: the caller's promise, and a strided copy leaves the gaps alone.
        let span = unsafe { Span::new(first.address(), extent, true, *first.attributes()) };
        Strided { span, block, stride: self.pitch, count }
    }
}

/// Messages of one length from one allocation of a peer into one of ours.
struct Batch {
    owner: usize,
    /// The keys of the peer's allocation and of ours.
    keys: [u64; 2],
    mapped: Arc<Mapped>,
    /// What turns the peer's addresses into ours.
    shift: usize,
    to: Rows,
    from: Rows,
    /// The key of each.
    messages: Vec<usize>,
}

impl Batch {
    /// The two pitches with which a message continues this batch, if it does.
    #[inline]
    fn pitches_with(&self, owner: usize, own: &Side, theirs: &Side) -> Option<[usize; 2]> {
        let is_alike = (owner, [theirs.key, own.key]) == (self.owner, self.keys)
            && own.len == self.to.first.len()
            && own.len <= LONGEST_SHARING;
        let (count, from) = (self.messages.len(), theirs.address.wrapping_add(self.shift));
        is_alike
            .then_some([self.to.pitch_to(own.address, count)?, self.from.pitch_to(from, count)?])
    }
}

#[derive(Default)]
pub struct Merger {
    /// The newest batch, while more messages may join it.
    gathering: Option<Batch>,
    batches: Slab<Batch>,
    spare_lists: Vec<Vec<usize>>,
}

impl Merger {
    /// Takes on the copy of all of a peer's contiguous buffer, if that is mapped.
    /// [`Self::queue_gathered`] must follow.
    #[inline]
    pub fn add(
        &mut self,
        parts: (&Mappings, &mut Launches),
        (owner, key): (usize, usize),
        [own, theirs]: [&Side; 2],
        into: &Span,
    ) -> Option<()> {
        if let Some(batch) = &mut self.gathering
            && let Some(pitches) = batch.pitches_with(owner, own, theirs)
        {
            [batch.to.pitch, batch.from.pitch] = pitches;
            batch.messages.push(key);
            return Some(());
        }
        self.start_batch(parts, (owner, key), [own, theirs], into)
    }

    #[inline(never)]
    fn start_batch(
        &mut self,
        (mappings, launches): (&Mappings, &mut Launches),
        (owner, key): (usize, usize),
        [own, theirs]: [&Side; 2],
        into: &Span,
    ) -> Option<()> {
        let (keys, len) = ([theirs.key, own.key], own.len);
        let mapped = match &self.gathering {
            Some(last) if (last.owner, last.keys) == (owner, keys) => Arc::clone(&last.mapped),
            _ => mappings.find(&Key::new(owner, theirs, into.attributes()))?,
        };

        self.queue_gathered(launches);
        let (start, attributes) = mapped.start();
        let shift = start.wrapping_sub(theirs.base);
        // SAFETY: the peer lent this part of what `mapped` maps, our claim keeps it lent, and the
        // batch keeps it mapped.
        let from = unsafe { Span::new(theirs.address.wrapping_add(shift), len, true, attributes) };
        let [to, from] = [*into, from].map(|first| Rows { first, pitch: len });
        let mut messages = self.spare_lists.pop().unwrap_or_default();
        messages.push(key);
        self.gathering = Some(Batch { owner, keys, mapped, shift, to, from, messages });
        Some(())
    }

    /// Queues the copy of the newest batch.
    #[inline]
    pub fn queue_gathered(&mut self, launches: &mut Launches) {
        if let Some(batch) = self.gathering.take() {
            let count = batch.messages.len();
            // SAFETY: each row is a message's buffer, and all at one end have the same key.
            let (to, from) = unsafe { (batch.to.blocks(count), batch.from.blocks(count)) };
            launches.queue(to, from, self.batches.insert(batch) | ROWS);
        }
    }

    /// Gives the key of each message of a copy that has ended.
    pub fn end(&mut self, key: usize, each: impl FnMut(usize)) {
        let mut messages = self.batches.remove(key & !ROWS).messages;
        messages.drain(..).for_each(each);
        self.spare_lists.push(messages);
    }
}
