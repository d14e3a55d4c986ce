//! The benchmark's memory, with one interface for every kind.

use std::ops::{Deref, DerefMut};

use cudarc::driver::CudaSlice;
use rankwire::{Buffer, BufferMut, GpuBuffer, SharedBuffer};

use super::Result;

/// The bytes of each of a rank's two arenas.
pub const ARENA: usize = 256 << 20;

/// `count` parts of `len` elements, each `pitch` after the one before.
#[derive(Clone, Copy)]
pub struct Window {
    pub count: usize,
    pub len: usize,
    pub pitch: usize,
}

impl Window {
    pub fn single(len: usize) -> Self {
        Self { count: 1, len, pitch: len }
    }

    pub fn extent(self) -> usize {
        self.count * self.pitch
    }

    fn ranges(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..self.count).map(move |part| part * self.pitch..part * self.pitch + self.len)
    }
}

pub trait Arena {
    /// Overwrites the start.
    fn write(&mut self, elements: &[f32]) -> Result<()>;
    /// Reads the start.
    fn read(&self, elements: &mut [f32]) -> Result<()>;
    fn parts(&self, window: Window) -> Result<Vec<impl Buffer<Element = f32>>>;
    fn parts_mut(&mut self, window: Window) -> Result<Vec<impl BufferMut<Element = f32>>>;
}

/// Heap memory that starts on a page, as the yardstick's does.
pub struct Heap {
    elements: Vec<f32>,
    start: usize,
}

impl Heap {
    pub fn new(len: usize) -> Self {
        const PAGE: usize = 4096;
        let elements = vec![0.0_f32; len + PAGE];
        Self { start: elements.as_ptr().align_offset(PAGE), elements }
    }
}

impl Deref for Heap {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.elements[self.start..]
    }
}

impl DerefMut for Heap {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.elements[self.start..]
    }
}

trait OnHost: DerefMut<Target = [f32]> {}

impl OnHost for Heap {}

impl OnHost for SharedBuffer<f32> {}

impl<H: OnHost> Arena for H {
    fn write(&mut self, elements: &[f32]) -> Result<()> {
        self[..elements.len()].copy_from_slice(elements);
        Ok(())
    }

    fn read(&self, elements: &mut [f32]) -> Result<()> {
        elements.copy_from_slice(&self[..elements.len()]);
        Ok(())
    }

    fn parts(&self, window: Window) -> Result<Vec<impl Buffer<Element = f32>>> {
        Ok(window.ranges().map(|range| &self[range]).collect())
    }

    fn parts_mut(&mut self, window: Window) -> Result<Vec<impl BufferMut<Element = f32>>> {
        let slots = self[..window.extent()].chunks_mut(window.pitch);
        Ok(slots.map(|slot| &mut slot[..window.len]).collect())
    }
}

impl Arena for GpuBuffer<f32> {
    fn write(&mut self, elements: &[f32]) -> Result<()> {
        Ok(GpuBuffer::write(self, 0, elements)?)
    }

    fn read(&self, elements: &mut [f32]) -> Result<()> {
        Ok(GpuBuffer::read(self, 0, elements)?)
    }

    fn parts(&self, window: Window) -> Result<Vec<impl Buffer<Element = f32>>> {
        window.ranges().map(|range| Ok(self.slice(range)?)).collect()
    }

    fn parts_mut(&mut self, window: Window) -> Result<Vec<impl BufferMut<Element = f32>>> {
        let slots = self.slice_mut(..window.extent())?.chunks(window.pitch);
        slots.map(|slot| Ok(slot.split_at(window.len)?.0)).collect()
    }
}

impl Arena for CudaSlice<f32> {
    fn write(&mut self, elements: &[f32]) -> Result<()> {
        let stream = self.stream().clone();
        Ok(stream.memcpy_htod(elements, &mut self.slice_mut(..elements.len()))?)
    }

    fn read(&self, elements: &mut [f32]) -> Result<()> {
        self.stream().memcpy_dtoh(&self.slice(..elements.len()), elements)?;
        Ok(self.stream().synchronize()?)
    }

    fn parts(&self, window: Window) -> Result<Vec<impl Buffer<Element = f32>>> {
        Ok(window.ranges().map(|range| self.slice(range)).collect())
    }

    fn parts_mut(&mut self, window: Window) -> Result<Vec<impl BufferMut<Element = f32>>> {
        let whole = std::ptr::from_mut(self);
        // SAFETY: the ranges are disjoint, and all borrow `self` for as long as the result does.
        // cudarc's own splitting cannot give more than two parts one lifetime.
        Ok(window.ranges().map(|range| unsafe { &mut *whole }.slice_mut(range)).collect())
    }
}
