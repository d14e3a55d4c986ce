//! Finds which bytes of a domain the ranks' pieces cover between them.

use std::convert::Infallible;
use std::ops::Range;

use crate::Layout;

const BITS: usize = u64::BITS as usize;

/// The ranges that some piece holds, in order, joined across gaps of at most `gap` bytes.
///
/// Pieces may overlap, so their lengths do not tell whether a hole is left. None has a negative offset.
pub fn covered<'a>(
    pieces: impl Iterator<Item = &'a Layout> + Clone,
    gap: usize,
) -> Vec<Range<usize>> {
    let bounds = || pieces.clone().filter(|it| !it.is_empty()).map(Layout::touched);
    let Some(start) = bounds().map(|it| it.start).min() else { return Vec::new() };
    let len = bounds().map(|it| (it.end - start) as usize).fold(0, usize::max);
    let mut ranges: Vec<Range<usize>> = Vec::new();
    let mut add = |range: Range<usize>| {
        let range = start as usize + range.start..start as usize + range.end;
        match ranges.last_mut() {
            Some(last) if range.start <= last.end + gap => last.end = last.end.max(range.end),
            _ => ranges.push(range),
        }
    };
    let blocks = |each: &mut dyn FnMut(Range<usize>)| {
        for piece in pieces.clone() {
            let Ok(()) = piece.try_for_each_block(&mut |offset, len| {
                let first = (offset - start) as usize;
                each(first..first + len);
                Ok::<_, Infallible>(())
            });
        }
    };

    // Sorting suits few blocks, and a bit for each byte suits many.
    let count: usize = pieces.clone().map(|it| it.len() / it.mean_block().max(1)).sum();
    if count <= len / (4 * BITS) {
        let mut all = Vec::with_capacity(count);
        blocks(&mut |block| all.push(block));
        all.sort_by_key(|block| block.start);
        all.into_iter().for_each(add);
        return ranges;
    }
    let mut words = vec![0_u64; len.div_ceil(BITS)];
    blocks(&mut |block| mark(&mut words, block));
    for (index, mut word) in words.into_iter().enumerate() {
        while word != 0 {
            let first = word.trailing_zeros();
            let end = first + (word >> first).trailing_ones();
            add(index * BITS + first as usize..index * BITS + end as usize);
            word &= u64::MAX.checked_shl(end).unwrap_or(0);
        }
    }
    ranges
}

#[inline]
fn mark(words: &mut [u64], Range { start, end }: Range<usize>) {
    let (first, last) = (start / BITS, (end - 1) / BITS);
    let (head, tail) = (u64::MAX << (start % BITS), u64::MAX >> (BITS - 1 - (end - 1) % BITS));
    if first == last {
        words[first] |= head & tail;
    } else {
        words[first] |= head;
        words[first + 1..last].fill(u64::MAX);
        words[last] |= tail;
    }
}
