//! The bytes of a file that one rank sees.

use std::convert::Infallible;

use crate::{Layout, LayoutError};

/// Each of the two slices on a piece's way may double a layout's depth.
const DEEPEST_TILE: usize = Layout::MAX_DEPTH / 4 - 1;

/// A tile that repeats to the end of the file. Positions count only the bytes that it picks.
#[derive(Clone, Debug)]
pub struct View {
    tile: Layout,
    extent: isize,
}

impl View {
    /// The first tile has its origin at the start of the file, and the others follow `extent` apart.
    pub fn new(mut tile: Layout, extent: isize) -> Result<Self, LayoutError> {
        if tile.depth() > DEEPEST_TILE {
            let mut blocks = Vec::new();
            let Ok(()) = tile.try_for_each_block(&mut |offset, len| {
                blocks.push((offset, len));
                Ok::<_, Infallible>(())
            });
            tile = Layout::contiguous(1)?.indexed(1, blocks)?;
        }
        Ok(Self { tile, extent })
    }

    /// Where `len` bytes from a position lie. An empty view has none.
    pub fn access(&self, position: u64, len: usize) -> Result<Layout, LayoutError> {
        let size = self.tile.len();
        if size == 0 || len == 0 {
            return Layout::contiguous(0);
        }
        let (first, within) = (position / size as u64, (position % size as u64) as usize);
        let shift = isize::try_from(first).ok().and_then(|it| it.checked_mul(self.extent));
        let (shift, end) = shift.zip(within.checked_add(len)).ok_or(LayoutError::TooLarge)?;
        self.tile.repeated(end.div_ceil(size), self.extent)?.slice(within..end)?.shifted(shift)
    }

    /// The offset in the file of a position.
    pub fn offset_of(&self, position: u64) -> Result<u64, LayoutError> {
        Ok(self.access(position, 1)?.touched().start as u64)
    }

    /// The first position that is not in a file of `len` bytes.
    pub fn end_in(&self, len: u64) -> u64 {
        let (len, touched) = (len as isize, self.tile.touched());
        if self.extent <= 0 || len < touched.end {
            return self.tile.len_before(len) as u64;
        }
        let whole = (len - touched.end) / self.extent + 1;
        let rest = self.tile.len_before(len - whole * self.extent);
        (whole as u64).saturating_mul(self.tile.len() as u64).saturating_add(rest as u64)
    }
}
