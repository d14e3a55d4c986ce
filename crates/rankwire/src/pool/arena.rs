//! Buffers cut from large chunks, on the host and on backends whose own pools we do not use.
//!
//! A peer maps a chunk once for all the buffers in it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpu_attr::Attributes;

use crate::buffer::Memory;
use crate::stream::{Fence, keeper};
use crate::{Device, Error, GpuBuffer, Result, SharedBuffer, Stream};

const ALIGNMENT: usize = 256;
const SMALLEST_CHUNK: usize = 2 << 20;

struct Chunk {
    len: usize,
    attributes: Attributes,
    _memory: Box<dyn Send>,
}

/// Bytes of one chunk.
#[derive(Clone, Copy)]
struct Range {
    address: usize,
    len: usize,
}

#[derive(Default)]
struct Books {
    chunks: BTreeMap<usize, Chunk>,
    /// Lengths by address. Neighbours within a chunk are joined.
    unused: BTreeMap<usize, usize>,
    /// Freed, but queued work may still use them.
    cooling: Vec<(Range, Fence)>,
}

impl Books {
    fn reserved(&self) -> usize {
        self.chunks.values().map(|chunk| chunk.len).sum()
    }

    fn cut(&mut self, len: usize) -> Option<usize> {
        let (&address, &room) = self.unused.iter().find(|&(_, &room)| room >= len)?;
        self.unused.remove(&address);
        self.unused.extend((room > len).then_some((address + len, room - len)));
        Some(address)
    }

    /// Returns the range's chunk if that is now unused and beyond the threshold.
    fn put_back(
        &mut self,
        Range { mut address, mut len }: Range,
        threshold: usize,
    ) -> Option<Chunk> {
        if !self.chunks.contains_key(&(address + len)) {
            len += self.unused.remove(&(address + len)).unwrap_or(0);
        }
        if let Some((&before, &room)) = self.unused.range(..address).next_back()
            && before + room == address
            && !self.chunks.contains_key(&address)
        {
            (address, len) = (before, len + room);
        }
        self.unused.insert(address, len);
        let is_whole = self.chunks.get(&address).is_some_and(|chunk| chunk.len == len);
        if !is_whole || self.reserved() - len < threshold {
            return None;
        }
        self.unused.remove(&address);
        self.chunks.remove(&address)
    }
}

pub(super) struct Arena {
    device: Option<Device>,
    threshold: usize,
    books: Mutex<Books>,
}

impl Arena {
    pub fn new(device: Option<&Device>, initial: usize, threshold: usize) -> Result<Arc<Self>> {
        let arena = Self { device: device.cloned(), threshold, books: Mutex::default() };
        if initial > 0 {
            arena.grow(initial.next_multiple_of(ALIGNMENT), 0)?;
        }
        Ok(Arc::new(arena))
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn reserved(&self) -> usize {
        self.cool();
        self.books().reserved()
    }

    /// Adds a chunk whose first `taken` bytes are the caller's.
    fn grow(&self, len: usize, taken: usize) -> Result<usize> {
        let (address, attributes, _memory): (_, _, Box<dyn Send>) = match &self.device {
            Some(device) => {
                let chunk: GpuBuffer<u8> = device.alloc(len)?;
                (chunk.address(), chunk.memory().attributes, Box::new(chunk))
            }
            None => {
                let mut chunk = SharedBuffer::<u8>::new(len)?;
                (chunk.as_mut_ptr().expose_provenance(), Attributes::HOST, Box::new(chunk))
            }
        };
        let mut books = self.books();
        books.chunks.insert(address, Chunk { len, attributes, _memory });
        books.unused.extend((len > taken).then_some((address + taken, len - taken)));
        Ok(address)
    }

    /// Takes back the ranges whose streams are done with them, and says whether that was all.
    fn cool(&self) -> bool {
        let mut books = self.books();
        let cold: Vec<_> = books.cooling.extract_if(.., |(_, fence)| fence.has_passed()).collect();
        let released: Vec<_> =
            cold.iter().filter_map(|&(range, _)| books.put_back(range, self.threshold)).collect();
        let is_all = books.cooling.is_empty();
        drop(books);
        drop(released);
        is_all
    }

    pub fn take(self: &Arc<Self>, len: usize, stream: Option<&Stream>) -> Result<Memory> {
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        // The CPU zeroes host memory, and is not in any stream's order.
        let ordered = stream.filter(|_| self.device.is_some());
        self.cool();
        let mut books = self.books();
        let follows =
            |(range, fence): &(Range, Fence)| range.len == size && Some(&fence.stream) == ordered;
        let warm = books.cooling.iter().position(follows).map(|at| books.cooling.swap_remove(at));
        let found = warm.as_ref().map(|(range, _)| range.address).or_else(|| books.cut(size));
        drop(books);
        let address = found.map_or_else(|| self.grow(size.max(SMALLEST_CHUNK), size), Ok)?;
        let chunk = self.books().chunks.range(..=address).next_back().map(|(_, it)| it.attributes);
        let (attributes, range) =
            (chunk.expect("it lies in a chunk"), Range { address, len: size });
        if found.is_some() {
            self.zero(range, ordered).inspect_err(|_| self.give_back(range, stream.cloned()))?;
        }
        let (arena, device) = (Arc::clone(self), self.device.clone());
        let give_back = Box::new(move |stream| arena.give_back(range, stream));
        Ok(Memory { address, len, attributes, device, pool: None, give_back: Some(give_back) })
    }

    fn zero(&self, range: Range, stream: Option<&Stream>) -> Result<()> {
        let Range { address, len } = range;
        match (stream, &self.device) {
            (Some(stream), _) => {
                // SAFETY: the range is the caller's, and is reused only after the stream's work.
                unsafe { stream.commands().zero(address, len) }.map_err(Error::of_fault)
            }
            (None, Some(device)) => {
                let own = device.new_stream()?;
                self.zero(range, Some(&own)).and(own.synchronize())
            }
            (None, None) => {
                // SAFETY: the range is the caller's, and is host memory.
                unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, len) };
                Ok(())
            }
        }
    }

    fn give_back(self: &Arc<Self>, range: Range, stream: Option<Stream>) {
        let Some(fence) = stream.map(Fence::new) else {
            let released = self.books().put_back(range, self.threshold);
            return drop(released);
        };
        let mut books = self.books();
        books.cooling.push((range, fence));
        // The chore also keeps the chunks for as long as any range is cooling.
        if books.cooling.len() == 1 {
            let arena = Arc::clone(self);
            keeper::repeat(move || arena.cool());
        }
    }
}
