//! Equally spaced blocks, and cutting a copy between two such shapes into rectangles.

use gpu_attr::Attributes;
use rankwire_core::{Fault, Span};

/// Equally spaced blocks. Its span may go on past the last.
pub type Strided = rankwire_core::Strided<Attributes>;

/// The same bytes with a span that ends with them, as one block if they have no gaps.
pub(crate) fn checked(shape: Strided) -> Result<Strided, Fault> {
    let Strided { span, block, stride, count } = shape;
    let refused = |why: &str| {
        Fault::Gpu(format!("{count} blocks of {block} bytes with stride {stride} {why}"))
    };
    if block == 0 || count == 0 {
        return Ok(Strided::contiguous(span.part(0, 0)));
    }
    if count > 1 && stride < block {
        return Err(refused("overlap; copy them one by one"));
    }
    let extent = (count - 1).checked_mul(stride).and_then(|last| last.checked_add(block));
    let extent = extent.filter(|&extent| extent <= span.len());
    let extent = extent.ok_or_else(|| refused(&format!("leave a span of {}", span.len())))?;
    let span = span.part(0, extent);
    Ok(if extent == block * count { Strided::contiguous(span) } else { Strided { span, ..shape } })
}

/// A checked shape, from one of its packed bytes on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cursor {
    pub shape: Strided,
    pub at: usize,
}

impl Cursor {
    #[inline]
    pub fn start(shape: Strided) -> Self {
        Self { shape, at: 0 }
    }

    /// The address, and the bytes from there to the end of the block.
    #[inline]
    fn locate(&self) -> (usize, usize) {
        let Strided { span, block, stride, .. } = self.shape;
        let (index, within) =
            if self.at < block { (0, self.at) } else { (self.at / block, self.at % block) };
        (span.address() + index * stride + within, block - within)
    }

    /// How many rows of `width` bytes follow each other at one pitch, and that pitch.
    fn rows(&self, left_in_block: usize, width: usize) -> (usize, usize) {
        if width == self.shape.block {
            (usize::MAX, self.shape.stride)
        } else {
            (left_in_block / width, width)
        }
    }
}

/// A copy of `height > 0` rows of `width > 0` bytes. Pitches are at least the width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type explains its fields")]
pub struct Rect {
    pub to: usize,
    pub from: usize,
    pub to_pitch: usize,
    pub from_pitch: usize,
    pub width: usize,
    pub height: usize,
}

impl Rect {
    /// The copy between two shapes of the same blocks.
    pub fn between(to: Strided, from: Strided) -> Self {
        let line = Self::line(to.span.address(), from.span.address(), to.block);
        match to.count {
            1 => line,
            height => Self { to_pitch: to.stride, from_pitch: from.stride, height, ..line },
        }
    }

    #[inline]
    pub(crate) fn line(to: usize, from: usize, len: usize) -> Self {
        Self { to, from, to_pitch: len, from_pitch: len, width: len, height: 1 }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.width * self.height
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> Self {
        Self::line(self.to + row * self.to_pitch, self.from + row * self.from_pitch, self.width)
    }

    #[inline]
    pub(crate) fn rows(self) -> impl Iterator<Item = Self> {
        (0..self.height).map(move |row| self.row(row))
    }
}

/// The rectangles that copy `len` packed bytes. At most three if either side has one block.
#[inline]
pub(crate) fn rects(
    mut to: Cursor,
    mut from: Cursor,
    mut len: usize,
) -> impl Iterator<Item = Rect> {
    std::iter::from_fn(move || {
        if len == 0 {
            return None;
        }
        let ((to_address, to_left), (from_address, from_left)) = (to.locate(), from.locate());
        let mut rect = Rect::line(to_address, from_address, to_left.min(from_left).min(len));
        if rect.width < len {
            let (to_rows, to_pitch) = to.rows(to_left, rect.width);
            let (from_rows, from_pitch) = from.rows(from_left, rect.width);
            let height = to_rows.min(from_rows).min(len / rect.width);
            rect = Rect { to_pitch, from_pitch, height, ..rect };
        }
        (to.at, from.at, len) = (to.at + rect.len(), from.at + rect.len(), len - rect.len());
        Some(rect)
    })
}

/// At most `most` rectangles that copy one whole checked shape to another, if so few will do.
pub(crate) fn few_rects(to: Strided, from: Strided, most: usize) -> Option<Vec<Rect>> {
    let first = |len| rects(Cursor::start(to), Cursor::start(from), len);
    let direct: Vec<_> = first(to.packed_len()).take(most + 1).collect();
    if direct.len() <= most {
        return Some(direct);
    }
    // Both shapes start a block after each period, so a piece of the first recurs at one pitch.
    let period = to.block / greatest_common_divisor(to.block, from.block) * from.block;
    let (to_pitch, from_pitch) = (period / to.block * to.stride, period / from.block * from.stride);
    let repeated = |piece| Rect { to_pitch, from_pitch, height: to.packed_len() / period, ..piece };
    let periodic: Vec<_> =
        first(period).flat_map(Rect::rows).map(repeated).take(most + 1).collect();
    (periodic.len() <= most).then_some(periodic)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Copies `len` packed bytes between host spans. Stops at a block that overlaps its source.
pub(crate) fn copy_on_cpu(to: Cursor, from: Cursor, len: usize) -> Result<(), Fault> {
    let part = |span: Span<_>, address: usize, len| span.part(address - span.address(), len);
    for row in rects(to, from, len).flat_map(Rect::rows) {
        if row.to.abs_diff(row.from) >= row.width {
            let source = part(from.shape.span, row.from, row.width);
            part(to.shape.span, row.to, row.width).write(source.bytes());
        } else if row.to != row.from {
            return Err(Fault::Gpu("cannot copy between blocks that overlap".into()));
        }
    }
    Ok(())
}
