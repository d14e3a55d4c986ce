//! Pinned lists of runs, for launches with more than their parameters hold.

use std::collections::VecDeque;
use std::ops::Range;
use std::{ptr, slice};

use super::copy::Entry;
use crate::cuda::pins::Pins;
use crate::pages::Pages;

/// Entries in a table.
pub(in crate::cuda) const TABLE_LEN: usize = 32 << 10;
const MOST_TABLES: usize = 16;

/// The tables of one queue, each with the number of the last group that read it. Oldest first.
#[derive(Default)]
pub(in crate::cuda) struct Tables(VecDeque<(u64, Pages)>);

impl Tables {
    /// A table for the group that follows the `running` ones, if one can be had.
    ///
    /// # Safety
    /// The context is current. `pins` is the same in every call, and is dropped before `self`.
    pub unsafe fn take(&mut self, running: Range<u64>, pins: &mut Pins) -> Option<&mut [Entry]> {
        let pages = if self.0.front().is_some_and(|(group, _)| *group < running.start) {
            self.0.pop_front()?.1
        } else if self.0.len() < MOST_TABLES {
            let pages = Pages::new(TABLE_LEN * size_of::<Entry>()).ok()?;
            // SAFETY: we keep the pages beyond the pins.
            unsafe { pins.add(pages.address(), pages.len()) }.ok()?;
            pages
        } else {
            return None;
        };
        let address = pages.address();
        self.0.push_back((running.end, pages));
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the pages hold this many entries, any bytes are one, and no launch reads them.
        pins.is_mapped(address).then(|| unsafe { slice::from_raw_parts_mut(start, TABLE_LEN) })
    }
}
