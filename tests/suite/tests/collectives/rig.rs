//! Hands out buffers of several kinds of memory, so that neighbouring ranks and calls differ.

use std::cell::Cell;
use std::fmt::{Debug, Display};

use bytemuck::Pod;
use rankwire::{Communicator, RawBuffer};
use rankwire_suite::{Gpu, Kind, TestBuffer, fail};

pub struct Rig<'a> {
    pub world: &'a Communicator,
    gpu: Option<&'a Gpu>,
    kinds: Vec<Kind>,
    draws: Cell<u64>,
}

/// Elements in memory of some kind.
pub struct Data<T> {
    buffer: TestBuffer,
    kind: Kind,
    element: std::marker::PhantomData<T>,
}

impl<'a> Rig<'a> {
    pub fn new(world: &'a Communicator, gpu: Option<&'a Gpu>, kinds: &[Kind]) -> Self {
        Self { world, gpu, kinds: kinds.to_vec(), draws: Cell::new((world.rank() as u64) << 32) }
    }

    /// A number below `limit` that the other ranks do not know.
    pub fn draw(&self, limit: usize) -> usize {
        fastrand::Rng::with_seed(self.draws.replace(self.draws.get() + 1)).usize(..limit)
    }

    pub fn data<T: Pod>(&self, elements: &[T]) -> Data<T> {
        let kind = self.kinds[self.draw(self.kinds.len())];
        let buffer = TestBuffer::new(self.gpu, kind, size_of_val(elements));
        buffer.write(0, elements);
        Data { buffer, kind, element: std::marker::PhantomData }
    }
}

impl<T: Pod + Debug> Data<T> {
    pub fn lend(&self) -> RawBuffer<T> {
        self.buffer.part_of(..)
    }

    pub fn write(&self, elements: &[T]) {
        self.buffer.write(0, elements);
    }

    pub fn read(&self) -> Vec<T> {
        self.buffer.read(..)
    }

    /// Wants the same bits.
    pub fn expect(&self, expected: &[T], what: impl Display) {
        let found = self.read();
        assert_eq!(found.len(), expected.len(), "{what}");
        if bytemuck::cast_slice::<T, u8>(&found) == bytemuck::cast_slice(expected) {
            return;
        }
        let differs =
            |at: &usize| bytemuck::bytes_of(&found[*at]) != bytemuck::bytes_of(&expected[*at]);
        let at = (0..found.len()).find(differs).unwrap();
        let (kind, len, is, want) = (self.kind, found.len(), found[at], expected[at]);
        fail(format_args!("{what} in {kind}: element {at} of {len} is {is:?}, not {want:?}"));
    }
}
