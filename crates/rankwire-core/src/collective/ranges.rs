//! A list of ranges that allocates nothing once a call of its size has been made.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};

/// A call has at most this many lists at once.
const KEPT: usize = 6;

/// So many lie in the list itself.
const FEW: usize = 4;

thread_local! {
    static SPARES: RefCell<Vec<Vec<Range<usize>>>> = const { RefCell::new(Vec::new()) };
}

/// A range for each rank.
#[derive(Debug, Default)]
pub struct Ranges(Storage);

#[derive(Debug, Default)]
enum Storage {
    #[default]
    Empty,
    Few(usize, [Range<usize>; FEW]),
    Many(Reused),
}

#[derive(Debug)]
struct Reused(Vec<Range<usize>>);

impl Ranges {
    /// The range of each of `len` ranks, asked for in order.
    #[inline(always)]
    pub fn from_fn(len: usize, mut range_of: impl FnMut(usize) -> Range<usize>) -> Self {
        let mut list = Self(match len {
            ..=FEW => Storage::Few(len, Default::default()),
            _ => Storage::Many(Reused::with_len(len)),
        });
        list.iter_mut().enumerate().for_each(|(rank, range)| *range = range_of(rank));
        list
    }
}

impl Reused {
    #[inline(never)]
    fn with_len(len: usize) -> Self {
        let spare = SPARES.try_with(|spares| spares.borrow_mut().pop());
        let mut list = spare.ok().flatten().unwrap_or_default();
        list.resize(len, 0..0);
        Self(list)
    }
}

impl Drop for Reused {
    #[inline(never)]
    fn drop(&mut self) {
        let _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < KEPT {
                spares.push(std::mem::take(&mut self.0));
            }
        });
    }
}

impl From<&[Range<usize>]> for Ranges {
    fn from(ranges: &[Range<usize>]) -> Self {
        Self::from_fn(ranges.len(), |rank| ranges[rank].clone())
    }
}

impl Clone for Ranges {
    fn clone(&self) -> Self {
        self[..].into()
    }
}

impl PartialEq for Ranges {
    fn eq(&self, other: &Self) -> bool {
        self[..] == other[..]
    }
}

impl Eq for Ranges {}

impl FromIterator<Range<usize>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut list = Reused::with_len(0);
        list.0.extend(ranges);
        Self(Storage::Many(list))
    }
}

impl Deref for Ranges {
    type Target = [Range<usize>];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        match &self.0 {
            Storage::Empty => &[],
            Storage::Few(len, ranges) => &ranges[..*len],
            Storage::Many(list) => &list.0,
        }
    }
}

impl DerefMut for Ranges {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match &mut self.0 {
            Storage::Empty => &mut [],
            Storage::Few(len, ranges) => &mut ranges[..*len],
            Storage::Many(list) => &mut list.0,
        }
    }
}
