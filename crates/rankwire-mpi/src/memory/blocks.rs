//! The regions of one side of a collective, as one buffer.

use std::ops::Range;

use super::{Bytes, Delivery, Region};
use crate::error::Result;

/// One side of a collective.
pub enum Blocks {
    /// The arguments mean nothing on this rank.
    None,
    Whole(Region),
    PerRank(Vec<Region>),
}

impl Blocks {
    /// One buffer that holds the blocks' present bytes, with each rank's range in it.
    pub fn join(&self) -> Result<(Bytes, Vec<Range<usize>>, Delivery)> {
        let regions = match self {
            Self::None => return Ok(Default::default()),
            Self::Whole(region) => match region.dense() {
                Some(bytes) => return Ok((bytes, Vec::new(), Delivery::default())),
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
        Ok((packed.clone(), ranges, Delivery::new(packed, regions.to_vec())))
    }
}
