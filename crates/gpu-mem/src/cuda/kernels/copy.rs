//! Launching the kernels of `kernels/copy.cu`.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rankwire_core::Fault;

use super::module::Program;
use super::{Signal, launch};
use crate::cuda::api::{Api, Status};
use crate::strided::Rect;

const TILE: usize = 16384;
const FEW_RUNS: usize = 8;
/// The most runs that fit a launch's parameters.
pub(in crate::cuda) const MANY_RUNS: usize = 64;
/// One block copies a table's entry, so longer runs are launched apart.
const MOST_TILES_PER_ENTRY: u32 = 2;

/// The kernels' `Rect`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(in crate::cuda) struct Entry {
    to: usize,
    from: usize,
    to_pitch: usize,
    from_pitch: usize,
    width: u32,
    height: u32,
}

impl From<&Rect> for Entry {
    fn from(&Rect { to, from, to_pitch, from_pitch, width, height }: &Rect) -> Self {
        Self { to, from, to_pitch, from_pitch, width: width as u32, height: height as u32 }
    }
}

/// A tile is a part of one long row, or as many short rows as fit.
fn tiles(run: &Rect) -> u32 {
    let rows = if run.height == 1 { 1 } else { run.height.div_ceil((TILE / run.width).max(1)) };
    (rows * run.width.div_ceil(TILE)) as u32
}

#[repr(C)]
struct Batch<const CAPACITY: usize> {
    signal: Signal,
    count: usize,
    first_block: [u32; CAPACITY],
    entries: [Entry; CAPACITY],
}

impl<const CAPACITY: usize> Batch<CAPACITY> {
    /// Also returns the number of blocks.
    fn new(runs: &[Rect], signal: Signal) -> (Self, u32) {
        let (first_block, entries) = ([0; CAPACITY], [Entry::default(); CAPACITY]);
        let (mut batch, mut blocks) = (Self { signal, count: runs.len(), first_block, entries }, 0);
        for (index, run) in runs.iter().enumerate() {
            (batch.first_block[index], batch.entries[index]) = (blocks, run.into());
            blocks += tiles(run);
        }
        (batch, blocks)
    }
}

#[repr(C)]
struct Table {
    signal: Signal,
    entries: usize,
}

pub(in crate::cuda) struct CopyKernel {
    few: usize,
    many: usize,
    table: usize,
    list: usize,
    fetch_list: usize,
}

impl Program for CopyKernel {
    const PTX: &str = concat!(include_str!("../../../kernels/copy.ptx"), "\0");

    fn new(function: impl Fn(&CStr) -> Result<usize, Fault>) -> Result<Self, Fault> {
        let (few, many) = (function(c"copy_few")?, function(c"copy_many")?);
        let (list, fetch_list) = (function(c"copy_list")?, function(c"fetch_list")?);
        Ok(Self { few, many, table: function(c"copy_table")?, list, fetch_list })
    }
}

impl CopyKernel {
    /// Whether the kernel's 32-bit arithmetic covers a run.
    pub fn takes(run: &Rect) -> bool {
        run.width.max(run.height) <= i32::MAX as usize
    }

    /// Queues the copies that a [`CopyList`](crate::CopyList) will hold by then, of about `len` bytes.
    ///
    /// # Safety
    /// The context is current, and the kernel reaches the list and what it names until it has ended.
    pub unsafe fn launch_list(
        &self,
        (api, stream): (&Api, usize),
        list: usize,
        len: usize,
    ) -> Status {
        /// Enough to keep any GPU's memory busy.
        const MOST_BLOCKS: usize = 1024;
        /// So many read the list over the bus in less time than another launch takes.
        const FEW_BLOCKS: u32 = 4;
        static STAMPS: AtomicUsize = AtomicUsize::new(1);
        let blocks = len.div_ceil(2 * TILE).clamp(1, MOST_BLOCKS) as u32;
        let listed = [list, STAMPS.fetch_add(1, Relaxed)];
        // SAFETY: the parameter has the kernels' layout, and the caller vouches for the rest.
        unsafe {
            if blocks > FEW_BLOCKS {
                // If this fails, the blocks read the list themselves.
                let _ = launch(api, self.fetch_list, 1, &listed, stream);
            }
            launch(api, self.list, blocks, &listed, stream)
        }
    }

    /// Queues runs, which it may reorder, and adds its launches to `calls`. `signal_for` is told
    /// whether a launch is the last.
    ///
    /// # Safety
    /// The context is current and the kernel `takes` the runs. Until the launches have ended, it
    /// reaches them and the flag, and sees the table unchanged at the same address.
    pub unsafe fn launch(
        &self,
        (api, stream): (&Api, usize),
        runs: &mut [Rect],
        table: Option<&mut [Entry]>,
        mut signal_for: impl FnMut(bool) -> Signal,
        calls: &mut u64,
    ) -> Result<(), Status> {
        let mut count = |status: Status| status.into_result().inspect(|()| *calls += 1);
        let mut listed = 0;
        if let Some(table) = table {
            for index in 0..runs.len() {
                if listed < table.len() && tiles(&runs[index]) <= MOST_TILES_PER_ENTRY {
                    table[listed] = (&runs[index]).into();
                    runs.swap(listed, index);
                    listed += 1;
                }
            }
            if listed > 0 {
                let signal = signal_for(listed == runs.len());
                let parameter = Table { signal, entries: table.as_ptr().expose_provenance() };
                // SAFETY: the caller vouches for the table and its runs.
                count(unsafe { launch(api, self.table, listed as u32, &parameter, stream) })?;
            }
        }
        let mut batches = runs[listed..].chunks(MANY_RUNS).peekable();
        while let Some(runs) = batches.next() {
            let signal = signal_for(batches.peek().is_none());
            // SAFETY: each batch has its function's layout, and the caller vouches for the runs.
            count(unsafe {
                if runs.len() <= FEW_RUNS {
                    let (batch, blocks) = Batch::<FEW_RUNS>::new(runs, signal);
                    launch(api, self.few, blocks, &batch, stream)
                } else {
                    let (batch, blocks) = Batch::<MANY_RUNS>::new(runs, signal);
                    launch(api, self.many, blocks, &batch, stream)
                }
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_have_the_sizes_that_the_ptx_declares() {
        let few = size_of::<Batch<FEW_RUNS>>();
        let many = size_of::<Batch<MANY_RUNS>>();
        for (name, size) in [("few", few), ("many", many), ("table", size_of::<Table>())] {
            assert!(CopyKernel::PTX.contains(&format!("copy_{name}_param_0[{size}]")), "{name}");
        }
        assert!(include_str!("../../../kernels/copy.cu").contains(&format!("TILE = {TILE};")));
    }

    #[test]
    fn each_run_gets_a_block_for_each_tile() {
        let sizes = [(1, 1), (TILE, 1), (TILE + 1, 3), (64, 257), (TILE / 2 + 1, 5)];
        let runs = sizes.map(|(width, height)| Rect { width, height, ..Rect::default() });
        let (batch, blocks) = Batch::<FEW_RUNS>::new(&runs, Signal::default());
        assert_eq!((&batch.first_block[..5], blocks), (&[0, 1, 2, 8, 10][..], 15));
    }
}
