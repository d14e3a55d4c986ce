//! Data sieving: writes many small blocks as one, by reading the gaps between them first.
//!
//! A write to a gap between that read and that write would be lost. So while a file allows sieving,
//! every write to it holds a lock on its range.

use std::ops::Range;

use super::disk::Disk;
use crate::Result;

/// A block joins the one before if both and their gap are this short. To read and write so many
/// bytes costs about as much as a system call.
const PAIR: usize = 8 << 10;
/// Fewer blocks go one by one.
const FEWEST: usize = 4;
/// The most that is read at once, which stays in the CPU's cache until it is written.
const WINDOW: usize = 256 << 10;

/// Writes ascending ranges of `bytes`, which stand for the file from `start` on. The caller holds
/// a lock on all that they span.
pub(super) fn write(disk: &Disk, start: u64, bytes: &[u8], ranges: &[Range<usize>]) -> Result<()> {
    let joins = |a: &Range<usize>, b: &Range<usize>| {
        b.end - a.start <= PAIR && a.start / WINDOW == b.start / WINDOW
    };
    let mut window = Vec::new();
    for blocks in ranges.chunk_by(joins) {
        if blocks.len() < FEWEST {
            disk.write_each(start, bytes, blocks)?;
            continue;
        }
        let first = blocks[0].start;
        window.resize(blocks[blocks.len() - 1].end - first, 0);
        let in_file = disk.read(start + first as u64, &mut window)?;
        window[in_file..].fill(0);
        for block in blocks {
            window[block.start - first..block.end - first].copy_from_slice(&bytes[block.clone()]);
        }
        disk.write(start + first as u64, &window)?;
    }
    Ok(())
}
