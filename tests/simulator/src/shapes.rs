//! Random layouts, each beside a naive list of where its bytes are.

use std::fmt;

use fastrand::Rng;
use rankwire_core::{Axis, Layout};

use crate::setup::pick;

/// A layout, and what it ought to mean.
#[derive(Clone)]
pub struct Shape {
    /// The layout under test.
    pub layout: Layout,
    /// The offset of each packed byte, worked out without it.
    pub offsets: Vec<isize>,
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}

impl Shape {
    fn block(len: usize) -> Self {
        Self { layout: Layout::contiguous(len).unwrap(), offsets: (0..len as isize).collect() }
    }

    /// `count` blocks, whose starts are `stride` apart.
    pub fn strided(count: usize, block: usize, stride: isize) -> Self {
        Self::block(block).repeated(count, stride)
    }

    /// The offsets of a copy of this shape at each of `origins`.
    fn at(&self, origins: impl IntoIterator<Item = isize>) -> Vec<isize> {
        let copy = |origin| self.offsets.iter().map(move |offset| origin + offset);
        origins.into_iter().flat_map(copy).collect()
    }

    fn repeated(&self, count: usize, stride: isize) -> Self {
        let offsets = self.at((0..count as isize).map(|n| n * stride));
        Self { layout: self.layout.repeated(count, stride).unwrap(), offsets }
    }

    /// Any layout of up to `depth` levels. It may overlap itself.
    pub fn random(rng: &mut Rng, depth: usize) -> Self {
        if depth == 0 {
            let any = rng.usize(..140);
            return Self::block(pick(rng, &[1, 2, 3, 4, 4, 8, 8, 16, 64, any]));
        }
        let element = Self::random(rng, depth - 1);
        let (width, few) = (element.layout.touched().len() as isize, rng.isize(-9..9));
        let extent = pick(rng, &[width, width, 2 * width, width + 3, -width, -width - 5, few]);
        match rng.u8(..5) {
            0 => element,
            1 => element.repeated(pick(rng, &[0, 1, 2, 2, 3, 3, 5, 12]), extent),
            2 => element.random_subarray(rng, extent),
            3 => {
                let step = pick(rng, &[2 * extent, 3 * extent + 1]);
                let block =
                    |n| (n * step + pick(rng, &[0, 0, 0, few]), pick(rng, &[0, 1, 2, 2, 2]));
                let blocks: Vec<(isize, usize)> = (0..few.abs() % 6).map(block).collect();
                let origins = blocks.iter().flat_map(|&(displacement, count)| {
                    (0..count as isize).map(move |n| displacement + n * extent)
                });
                let offsets = element.at(origins);
                Self { layout: element.layout.indexed(extent, blocks).unwrap(), offsets }
            }
            _ => {
                let mut fields = vec![(few, element)];
                for _ in 0..rng.usize(..3) {
                    let (displacement, last) = &fields[fields.len() - 1];
                    let after = displacement + last.layout.touched().end;
                    let displacement = pick(rng, &[after, after + 4, after + few, -after - 100]);
                    fields.push((displacement, Self::random(rng, depth - 1)));
                }
                let offsets = fields.iter().flat_map(|(at, field)| field.at([*at])).collect();
                let layout = Layout::structure(fields.into_iter().map(|(at, it)| (at, it.layout)));
                Self { layout: layout.unwrap(), offsets }
            }
        }
    }

    fn random_subarray(&self, rng: &mut Rng, extent: isize) -> Self {
        let axes = rng.usize(1..=3);
        let axis = |_| {
            let (start, count) = (rng.usize(..2), rng.usize(1..=3));
            Axis { size: start + count + rng.usize(..2), start, count }
        };
        let axes: Vec<_> = (0..axes).map(axis).collect();
        let indices = axes.iter().fold(vec![0], |outer, &Axis { size, start, count }| {
            outer.iter().flat_map(|n| n * size + start..n * size + start + count).collect()
        });
        let offsets = self.at(indices.iter().map(|&index| index as isize * extent));
        Self { layout: self.layout.subarray(extent, &axes).unwrap(), offsets }
    }

    /// A layout of about `len` bytes that does not overlap itself.
    pub fn apart(rng: &mut Rng, len: usize) -> Self {
        loop {
            let element = Self::random(rng, 2);
            let (size, width) = (element.layout.len(), element.layout.touched().len());
            if size > 0 && width < 8 * size && !element.layout.overlaps_itself() {
                let stride = (width + rng.usize(..3)) as isize * pick(rng, &[1, 1, -1]);
                return element.repeated(len.div_ceil(size), stride);
            }
        }
    }

    /// Packs byte by byte.
    pub fn pack(&self, memory: &[u8], origin: isize) -> Vec<u8> {
        self.offsets.iter().map(|offset| memory[(origin + offset) as usize]).collect()
    }

    /// Unpacks byte by byte, as many as there are.
    pub fn unpack(&self, packed: &[u8], memory: &mut [u8], origin: isize) {
        for (offset, &byte) in self.offsets.iter().zip(packed) {
            memory[(origin + offset) as usize] = byte;
        }
    }
}
