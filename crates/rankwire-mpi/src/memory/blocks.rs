//! The regions of one side of a collective, as one buffer.

use rankwire::binding::Ranges;

use super::{Bytes, Delivery, LOWEST_ADDRESS, Region};
use crate::args::{Integers, Ptr};
use crate::error::Result;

/// Blocks of basic types as they lie, with each rank's range. `sizes_of` gives the bytes in a unit of
/// a rank's count and of its offset. `None` leaves all else to [`Blocks`].
#[inline(always)]
pub fn dense_blocks(
    buffer: Ptr<u8>,
    [counts, offsets]: [Integers; 2],
    ranks: usize,
    sizes_of: impl Fn(usize) -> Option<[i64; 2]>,
) -> Option<(Bytes, Ranges)> {
    let mut is_valid = true;
    let (mut start, mut end) = (usize::MAX, 0);
    let [count_of, offset_of] = [counts.reader()?, offsets.reader()?];
    let mut ranges = Ranges::from_fn(ranks, |rank| {
        let (count, offset) = (count_of(rank) as usize, offset_of(rank) as usize);
        // That leaves out negative numbers, and those that could overflow.
        is_valid &= (count | offset) < 1 << 48;
        if count == 0 || !is_valid {
            return 0..0;
        }
        let sizes = sizes_of(rank);
        is_valid &= sizes.is_some();
        let [size, unit] = sizes.unwrap_or_default().map(|it| it as usize);
        let range = offset * unit..offset * unit + count * size;
        (start, end) = (start.min(range.start), end.max(range.end));
        range
    });
    // What lies before the first block may be another allocation, or none.
    let start = start.min(end);
    if start > 0 {
        ranges
            .iter_mut()
            .filter(|it| it.end > 0)
            .for_each(|it| *it = it.start - start..it.end - start);
    }
    let is_mapped = buffer.address() as i64 >= LOWEST_ADDRESS;
    (is_valid && is_mapped).then(|| (Bytes::at(buffer.address() + start, end - start), ranges))
}

/// One side of a collective.
pub enum Blocks {
    /// The arguments mean nothing on this rank.
    None,
    Whole(Region),
    PerRank(Vec<Region>),
}

impl Blocks {
    /// One buffer that holds the blocks' present bytes, with each rank's range in it.
    pub fn join(&self) -> Result<(Bytes, Ranges, Delivery)> {
        let regions = match self {
            Self::None => return Ok(Default::default()),
            Self::Whole(region) => match region.dense() {
                Some(bytes) => return Ok((bytes, Ranges::default(), Delivery::default())),
                None => std::slice::from_ref(region),
            },
            Self::PerRank(regions) => regions,
        };
        if let Some(runs) = regions.iter().map(Region::dense).collect::<Option<Vec<_>>>() {
            let filled = || runs.iter().filter(|run| run.len > 0);
            let start = filled().map(|run| run.start).min().unwrap_or(0);
            let len = filled().map(|run| run.start + run.len - start).max().unwrap_or(0);
            let range = |run: &Bytes| {
                if run.len == 0 { 0..0 } else { run.start - start..run.start - start + run.len }
            };
            return Ok((
                Bytes::at(start, len),
                runs.iter().map(range).collect(),
                Delivery::default(),
            ));
        }
        let packed = Bytes::allocate(regions.iter().fold(0, |len, it| it.len.saturating_add(len)))?;
        let (mut ranges, mut offset) = (Vec::new(), 0);
        for region in regions {
            region.read(&packed.part(offset, region.len))?;
            ranges.push(offset..offset + region.len);
            offset += region.len;
        }
        Ok((packed.clone(), ranges.into_iter().collect(), Delivery::new(packed, regions.to_vec())))
    }
}
