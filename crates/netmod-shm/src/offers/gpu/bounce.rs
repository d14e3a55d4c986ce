//! A sender's device bounce buffers, one for each of its GPUs, and the room in them.

use gpu_attr::{Attributes, Backend};
use gpu_mem::{Allocation, Device};

use super::recall::take_back;
use crate::Span;

const ALIGNMENT: usize = 256;

/// Room in a bounce buffer.
#[derive(Clone, Copy)]
pub struct Room {
    buffer: usize,
    offset: usize,
    pub span: Span,
}

struct Buffer {
    owner: (Option<Backend>, Option<u32>),
    /// `None` if the allocation was refused.
    allocation: Option<Allocation>,
    /// The start and end of each range in use, in order.
    taken: Vec<(usize, usize)>,
}

pub struct Bounce {
    capacity: usize,
    buffers: Vec<Buffer>,
}

/// No buffer could be allocated.
pub struct Refused;

impl Bounce {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, buffers: Vec::new() }
    }

    /// Takes room for the first bytes of `from`, or `None` while there is too little.
    pub fn take(&mut self, from: &Span) -> Result<Option<Room>, Refused> {
        let index = self.buffer_for(from.attributes());
        let buffer = &mut self.buffers[index];
        let allocation = buffer.allocation.as_ref().ok_or(Refused)?;
        // Each further part of a message costs two turns at the GPU, so scraps are not worth it.
        let least = from.len().min(self.capacity.div_ceil(4));
        let start_of = |gap: usize| gap.checked_sub(1).map_or(0, |last| buffer.taken[last].1);
        let end_of = |gap: usize| buffer.taken.get(gap).map_or(self.capacity, |next| next.0);
        let fits = |&gap: &usize| end_of(gap).saturating_sub(start_of(gap)) >= least;
        let Some(gap) = (0..=buffer.taken.len()).rev().find(fits) else { return Ok(None) };
        let (offset, len) = (start_of(gap), from.len().min(end_of(gap) - start_of(gap)));
        buffer.taken.insert(gap, (offset, (offset + len).next_multiple_of(ALIGNMENT)));
        // SAFETY: the range is this room's alone, and the buffers outlive every copy.
        let span = unsafe { allocation.span() }.part(offset, len);
        Ok(Some(Room { buffer: index, offset, span }))
    }

    pub fn give_back(&mut self, room: Room) {
        self.buffers[room.buffer].taken.retain(|&(start, _)| start != room.offset);
    }

    fn buffer_for(&mut self, memory: &Attributes) -> usize {
        let owner = (memory.backend(), memory.device());
        self.buffers.iter().position(|buffer| buffer.owner == owner).unwrap_or_else(|| {
            let allocation = Device::of(memory)
                .and_then(|device| Allocation::for_scratch(&device, self.capacity))
                .inspect_err(|fault| tracing::info!("no device bounce buffer: {fault}"));
            self.buffers.push(Buffer { owner, allocation: allocation.ok(), taken: Vec::new() });
            self.buffers.len() - 1
        })
    }

    /// Frees the buffers. No copy is in flight.
    pub fn close(&mut self) {
        for allocation in self.buffers.drain(..).filter_map(|buffer| buffer.allocation) {
            take_back(allocation.attributes());
        }
    }
}
