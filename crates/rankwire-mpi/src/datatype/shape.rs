//! A datatype as a layout, which rankwire packs inside its pipeline and on the GPU.

use std::convert::Infallible;
use std::sync::OnceLock;

use rankwire::layout::Layout;
use rustc_hash::FxHashMap;

use super::{Datatype, Part};
use crate::abi::*;
use crate::error::Result;

/// No page is smaller, and a page holds one kind of memory.
const PAGE: i64 = 4096;

pub struct Shape {
    /// One item, from the buffer's origin.
    pub layout: Layout,
    /// Whether it lists addresses so far apart that they may be of several kinds of memory.
    lists_addresses: bool,
    samples: OnceLock<Vec<i64>>,
}

impl Datatype {
    /// Made once. `None` if it is beyond a layout's limits.
    pub fn shape(&self) -> Option<&Shape> {
        if self.shape.get().is_none() {
            self.make_shapes();
        }
        self.shape.get()?.as_ref()
    }

    /// The layout of one item, with its runs listed if it is nested too deeply for a shape.
    pub fn layout(&self) -> Result<Layout> {
        if let Some(shape) = self.shape() {
            return Ok(shape.layout.clone());
        }
        let mut runs = Vec::new();
        let Ok(()) = self.runs(-self.true_lb, 1, &mut |start, len| {
            runs.push(start as usize..(start + len) as usize);
            Ok::<_, Infallible>(())
        });
        let layout = Layout::of::<u8>().indexed(runs)?.shifted(self.true_lb as isize)?;
        Ok(layout.with_extent(self.extent as isize))
    }

    /// Offsets in one item that between them lie in every page in which a run starts, wherever the
    /// item is. There are none unless it may span several kinds of memory.
    pub fn page_samples(&self) -> &[i64] {
        let Some(shape) = self.shape().filter(|it| it.lists_addresses) else { return &[] };
        shape.samples.get_or_init(|| {
            // A page's worth of offsets meets two pages at most: the lowest's and the highest's.
            let mut ends = FxHashMap::<i64, [i64; 2]>::default();
            let Ok(()) = self.runs(0, 1, &mut |start, _| {
                let [lowest, highest] = ends.entry(start.div_euclid(PAGE)).or_insert([start; 2]);
                (*lowest, *highest) = (start.min(*lowest), start.max(*highest));
                Ok::<_, Infallible>(())
            });
            let mut samples: Vec<_> = ends.into_values().flatten().collect();
            samples.dedup();
            samples
        })
    }

    /// Makes the shapes of its items before its own.
    #[cold]
    fn make_shapes(&self) {
        let mut levels = vec![(self, self.parts())];
        while let Some((datatype, parts)) = levels.last_mut() {
            if let Some(part) = parts.find(|part| part.item.shape.get().is_none()) {
                levels.push((part.item, part.item.parts()));
            } else {
                datatype.shape.get_or_init(|| datatype.make_shape());
                levels.pop();
            }
        }
    }

    fn make_shape(&self) -> Option<Shape> {
        let in_bytes = [COMBINER_STRUCT, COMBINER_HINDEXED, COMBINER_HINDEXED_BLOCK];
        let mut lists_addresses =
            self.true_extent > PAGE && in_bytes.contains(&self.contents.combiner);
        let (byte, lowest) = (Layout::of::<u8>(), self.true_lb as isize);
        let layout = if self.is_dense {
            byte.repeat(self.size as usize).ok()?.shifted(lowest)
        } else if self.parts().all(|part| part.is_dense()) {
            let block = |Part { offset, count, len, item, .. }: Part<&Self>| {
                let start = (offset + item.true_lb - self.true_lb) as usize;
                start..start + (count * len * item.size) as usize
            };
            byte.indexed(self.parts().map(block)).ok()?.shifted(lowest)
        } else {
            let field = |Part { offset, count, stride, len, item }: Part<&Self>| {
                let item = item.shape()?;
                lists_addresses |= item.lists_addresses;
                let run = item.layout.repeat(len as usize).ok()?;
                let runs = run.repeat_every(count as usize, stride as isize).ok()?;
                Some((0, runs.shifted(offset as isize).ok()?))
            };
            let layout = Layout::structure(0, self.parts().map_while(field));
            // A part that has no layout ends the fields early.
            Ok(layout.ok().filter(|layout| layout.bytes() == self.size as usize)?)
        };
        let layout = layout.ok()?.with_extent(self.extent as isize);
        Some(Shape { layout, lists_addresses, samples: OnceLock::new() })
    }
}
