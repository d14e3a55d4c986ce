//! A value for each rank, whose memory grows with the ranks that are used and not with the job.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

/// So many consecutive ranks are found with no hashing. That covers most jobs, and most nodes of
/// the others.
const WINDOW: usize = 512;

/// A value for each rank, which is `T`'s default until it is written.
pub struct PeerMap<T> {
    first: usize,
    window: Box<[T]>,
    others: FxHashMap<usize, T>,
    blank: T,
}

impl<T: Default> PeerMap<T> {
    /// A map that is fastest for the ranks around `rank`, in a job of `size`.
    pub fn around(rank: u32, size: usize) -> Self {
        let len = size.min(WINDOW);
        let first = (rank as usize).saturating_sub(WINDOW / 2).min(size - len);
        let window = (0..len).map(|_| T::default()).collect();
        Self { first, window, others: FxHashMap::default(), blank: T::default() }
    }

    /// A rank's value.
    #[inline(always)]
    pub fn get(&self, rank: usize) -> &T {
        self.window.get(rank.wrapping_sub(self.first)).unwrap_or_else(|| self.other(rank))
    }

    #[inline(never)]
    fn other(&self, rank: usize) -> &T {
        self.others.get(&rank).unwrap_or(&self.blank)
    }
}

impl<T: Default> Index<usize> for PeerMap<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, rank: usize) -> &T {
        self.get(rank)
    }
}

impl<T: Default> IndexMut<usize> for PeerMap<T> {
    #[inline(always)]
    fn index_mut(&mut self, rank: usize) -> &mut T {
        #[inline(never)]
        fn other<T: Default>(others: &mut FxHashMap<usize, T>, rank: usize) -> &mut T {
            others.entry(rank).or_default()
        }
        let Self { first, window, others, .. } = self;
        window.get_mut(rank.wrapping_sub(*first)).unwrap_or_else(|| other(others, rank))
    }
}
