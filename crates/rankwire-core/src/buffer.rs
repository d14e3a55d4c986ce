//! The bytes of one message in memory: a span, or the parts of one that a layout picks.

use std::ops::Range;

use crate::{Layout, LayoutError, Run, Span};

/// Repeated structs are packed a field at a time, so this many packed bytes at a time stay cached.
const TILE: usize = 16 << 10;

/// `count` blocks of `block` bytes, whose starts lie `stride` bytes apart.
#[derive(Clone, Copy, Debug)]
pub struct Strided<A> {
    /// From the start of the first block to the end of the last. Gaps are never touched.
    pub span: Span<A>,
    /// Bytes in a block.
    pub block: usize,
    /// At least `block`.
    pub stride: usize,
    /// The number of blocks.
    pub count: usize,
}

impl<A: Copy> From<Span<A>> for Strided<A> {
    #[inline]
    fn from(span: Span<A>) -> Self {
        Self::contiguous(span)
    }
}

impl<A: Copy> Strided<A> {
    /// A whole span as one block.
    #[inline]
    pub fn contiguous(span: Span<A>) -> Self {
        Self { span, block: span.len(), stride: span.len(), count: 1 }
    }

    /// The blocks that start at `offset` in `memory`. Panics if there are none, or they leave it.
    pub fn within(
        memory: Span<A>,
        offset: usize,
        block: usize,
        stride: usize,
        count: usize,
    ) -> Self {
        Self { span: memory.part(offset, (count - 1) * stride + block), block, stride, count }
    }

    /// The bytes in all blocks.
    #[inline]
    pub fn packed_len(&self) -> usize {
        self.block * self.count
    }
}

#[derive(Clone, Debug)]
struct Spread {
    /// Its origin is the start of the span.
    layout: Layout,
    /// The layout's packed bytes that belong to the buffer.
    window: Range<usize>,
}

/// Where a message's bytes lie. Offsets and lengths count the bytes as they are packed.
#[derive(Clone, Debug)]
pub struct Buffer<A> {
    span: Span<A>,
    spread: Option<Box<Spread>>,
}

impl<A> From<Span<A>> for Buffer<A> {
    #[inline]
    fn from(span: Span<A>) -> Self {
        Self { span, spread: None }
    }
}

impl<A: Copy> Buffer<A> {
    /// The bytes of `memory` that `layout` picks, from an origin `origin` bytes into it.
    ///
    /// No other byte is touched, so others may use the gaps. If the layout
    /// [overlaps itself](Layout::overlaps_itself), a receive leaves any of the bytes sent there.
    pub fn laid_out(memory: Span<A>, origin: isize, layout: &Layout) -> Result<Self, LayoutError> {
        let touched = layout.shifted(origin)?.touched();
        if touched.start < 0 || touched.end as usize > memory.len() {
            return Err(LayoutError::OutsideBuffer { touched, len: memory.len() });
        }
        let layout = layout.shifted(origin - touched.start)?;
        let spread =
            (!layout.is_contiguous()).then(|| Box::new(Spread { window: 0..layout.len(), layout }));
        Ok(Self { span: memory.part(touched.start as usize, touched.len()), spread })
    }

    /// The packed length.
    #[inline]
    pub fn len(&self) -> usize {
        self.spread.as_ref().map_or(self.span.len(), |spread| spread.window.len())
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it must be kept from code that knows only host memory.
    #[inline]
    pub fn is_device(&self) -> bool {
        self.span.is_device()
    }

    /// The memory that it lies in, gaps and all.
    #[inline]
    pub fn memory(&self) -> Span<A> {
        self.span
    }

    /// As [`Self::memory`], without a copy.
    #[inline(always)]
    pub fn span(&self) -> &Span<A> {
        &self.span
    }

    /// Whether it has gaps, or its bytes are out of order.
    #[inline(always)]
    pub fn has_layout(&self) -> bool {
        self.spread.is_some()
    }

    /// Its bytes, if they are one run of host memory.
    #[inline(always)]
    pub(crate) fn host_bytes(&self) -> Option<&[u8]> {
        (!self.has_layout() && !self.is_device()).then(|| self.span.bytes())
    }

    /// Makes a buffer that has no layout a copy of another.
    #[inline(always)]
    pub(crate) fn set_from(&mut self, other: &Self) {
        #[cold]
        fn copy_layout<A>(to: &mut Buffer<A>, from: &Buffer<A>) {
            to.spread.clone_from(&from.spread);
        }
        self.span.set_from(&other.span);
        if other.has_layout() {
            copy_layout(self, other);
        }
    }

    /// Its bytes, unless it has a layout.
    #[inline]
    pub fn contiguous(&self) -> Option<Span<A>> {
        self.spread.is_none().then_some(self.span)
    }

    /// Its bytes, if they are one level of blocks that go upwards.
    pub fn strided(&self) -> Option<Strided<A>> {
        let Some(Spread { layout, window }) = self.spread.as_deref() else {
            return Some(Strided::contiguous(self.span));
        };
        self.blocks_of(layout.only_run(window.clone())?)
    }

    /// A run's blocks in memory, if they go upwards.
    fn blocks_of(&self, run: Run) -> Option<Strided<A>> {
        let stride = usize::try_from(run.stride).ok().filter(|&stride| stride >= run.block)?;
        Some(Strided::within(self.span, run.offset as usize, run.block, stride, run.count))
    }

    /// Keeps only the `len` bytes from `offset`. Panics if it has fewer.
    #[inline]
    pub fn narrow(&mut self, offset: usize, len: usize) {
        match self.spread.as_deref_mut() {
            None => self.span = self.span.part(offset, len),
            Some(Spread { window, .. }) => {
                assert!(offset <= window.len() && len <= window.len() - offset, "part outside");
                *window = window.start + offset..window.start + offset + len;
            }
        }
    }

    /// The `len` bytes from `offset`. Panics if it has fewer.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let mut part = self.clone();
        part.narrow(offset, len);
        part
    }

    /// Fills `packed` with the bytes from `offset`. Panics on device memory or if it has fewer.
    pub fn pack(&self, offset: usize, packed: &mut [u8]) {
        let Some(spread) = &self.spread else {
            return packed.copy_from_slice(self.span.part(offset, packed.len()).bytes());
        };
        for (index, tile) in packed.chunks_mut(TILE).enumerate() {
            let range = spread.range(offset + index * TILE, tile.len());
            spread.layout.runs_for_cpu(range, &mut |run| self.span.gather(run, tile));
        }
    }

    /// Writes `packed` to the bytes from `offset`. Panics on device memory or if it has fewer.
    #[inline(always)]
    pub fn unpack(&self, offset: usize, packed: &[u8]) {
        match &self.spread {
            None => self.span.part(offset, packed.len()).write(packed),
            Some(spread) => self.unpack_spread(spread, offset, packed),
        }
    }

    #[inline(never)]
    fn unpack_spread(&self, spread: &Spread, offset: usize, packed: &[u8]) {
        for (index, tile) in packed.chunks(TILE).enumerate() {
            let range = spread.range(offset + index * TILE, tile.len());
            spread.layout.runs_for_cpu(range, &mut |run| self.span.scatter(run, tile));
        }
    }

    /// Fills `packed`, which is as long. Panics on device memory.
    #[inline]
    pub fn pack_into(&self, packed: Span<A>) {
        match self.contiguous() {
            Some(span) => packed.copy_from(span),
            None if packed.is_empty() => {}
            None => packed.fill(|bytes| self.pack(0, bytes)),
        }
    }

    /// Cuts this buffer and `packed`, which is as long, into pairs of like shapes for a GPU.
    /// Blocks that go downwards or overlap come one by one.
    pub fn pair_with(&self, packed: Span<A>, mut each: impl FnMut(Strided<A>, Strided<A>)) {
        let Some(Spread { layout, window }) = self.spread.as_deref() else {
            return each(Strided::contiguous(self.span), Strided::contiguous(packed));
        };
        let mut give = |run: Run| {
            let other =
                Strided::within(packed, run.packed, run.block, run.packed_stride, run.count);
            self.blocks_of(run).map(|own| each(own, other))
        };
        layout.runs(window.clone(), &mut |run| {
            if give(run).is_none() {
                run.blocks().for_each(|block| give(block).expect("one block goes upwards"));
            }
        });
    }
}

impl Spread {
    fn range(&self, offset: usize, len: usize) -> Range<usize> {
        assert!(offset <= self.window.len() && len <= self.window.len() - offset, "range outside");
        self.window.start + offset..self.window.start + offset + len
    }
}
