//! A datatype as a layout, which rankwire packs inside its pipeline and on the GPU.

use rankwire::layout::Layout;

use super::{Datatype, Part};
use crate::abi::*;

/// No page is smaller, and a page holds one kind of memory.
pub const PAGE: i64 = 4096;

pub struct Shape {
    /// One item, from the buffer's origin.
    pub layout: Layout,
    /// Whether it lists addresses so far apart that they may be of several kinds of memory.
    pub lists_addresses: bool,
}

impl Datatype {
    /// Made once. `None` if it is beyond a layout's limits.
    pub fn shape(&self) -> Option<&Shape> {
        self.shape.get_or_init(|| self.make_shape()).as_ref()
    }

    fn make_shape(&self) -> Option<Shape> {
        let in_bytes = [COMBINER_STRUCT, COMBINER_HINDEXED, COMBINER_HINDEXED_BLOCK];
        let mut lists_addresses =
            self.true_extent > PAGE && in_bytes.contains(&self.contents.combiner);
        let layout = if self.is_dense {
            let run = Layout::of::<u8>().repeat(self.size as usize);
            run.and_then(|run| run.shifted(self.true_lb as isize))
        } else {
            let field = |Part { offset, count, stride, len, item }: &Part| {
                let item = item.shape()?;
                lists_addresses |= item.lists_addresses;
                let run = item.layout.repeat(*len as usize).ok()?;
                let runs = run.repeat_every(*count as usize, *stride as isize).ok()?;
                Some((0, runs.shifted(*offset as isize).ok()?))
            };
            Layout::structure(0, self.parts.iter().map(field).collect::<Option<Vec<_>>>()?)
        };
        Some(Shape { layout: layout.ok()?.with_extent(self.extent as isize), lists_addresses })
    }
}
