//! The CPU's copies of evenly spaced blocks.

use crate::Run;

const CACHE_LINE: isize = 64;
/// How far ahead of a strided copy its cache lines are asked for.
const BLOCKS_AHEAD: isize = 16;

/// Copies `run.count` blocks of `run.block` bytes, with no call for each if they are short.
///
/// # Safety
/// Each block is valid at both ends, and no target overlaps a source.
pub unsafe fn copy_blocks(
    to: *mut u8,
    to_stride: isize,
    from: *const u8,
    from_stride: isize,
    run: Run,
) {
    let blocks = Blocks { to, to_stride, from, from_stride, count: run.count, len: run.block };
    let is_sparse = run.count >= 2 * BLOCKS_AHEAD as usize && run.stride.abs() >= CACHE_LINE;
    #[cfg(target_arch = "x86_64")]
    if is_sparse && run.block >= 32 && is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the CPU has the feature.
        return unsafe { blocks.copy_wide() };
    }
    // SAFETY: the caller's promise.
    unsafe { if is_sparse { blocks.copy::<true>() } else { blocks.copy::<false>() } }
}

/// `count` blocks of `len` bytes, and where they go.
#[derive(Clone, Copy)]
struct Blocks {
    to: *mut u8,
    to_stride: isize,
    from: *const u8,
    from_stride: isize,
    count: usize,
    len: usize,
}

impl Blocks {
    /// With half as many stores to a line, twice as many lines can be on their way.
    ///
    /// # Safety
    /// As for [`copy_blocks`].
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_wide(self) {
        // SAFETY: the caller's promise.
        unsafe { self.copy::<true>() }
    }

    /// # Safety
    /// As for [`copy_blocks`].
    #[inline(always)]
    unsafe fn copy<const PREFETCH: bool>(self) {
        // SAFETY: the caller's promise; each arm's width is at most the block, and at least half.
        unsafe {
            match self.len {
                1 => self.copy_short::<PREFETCH, 1>(),
                2..4 => self.copy_short::<PREFETCH, 2>(),
                4..8 => self.copy_short::<PREFETCH, 4>(),
                8..16 => self.copy_short::<PREFETCH, 8>(),
                16..32 => self.copy_short::<PREFETCH, 16>(),
                32..64 => self.copy_short::<PREFETCH, 32>(),
                64..128 => self.copy_short::<PREFETCH, 64>(),
                len => self.each::<PREFETCH>(|to, from| super::copy_bytes(from, to, len)),
            }
        }
    }

    /// Copies each block as its first `WIDTH` bytes and, if it is longer, its last.
    ///
    /// # Safety
    /// As for [`copy_blocks`], and `WIDTH <= len <= 2 * WIDTH`.
    #[inline(always)]
    unsafe fn copy_short<const PREFETCH: bool, const WIDTH: usize>(self) {
        // SAFETY: both copies lie inside the block.
        unsafe {
            match self.len - WIDTH {
                0 => self.each::<PREFETCH>(|to, from| to.copy_from_nonoverlapping(from, WIDTH)),
                tail => self.each::<PREFETCH>(|to, from| {
                    to.copy_from_nonoverlapping(from, WIDTH);
                    to.add(tail).copy_from_nonoverlapping(from.add(tail), WIDTH);
                }),
            }
        }
    }

    #[inline(always)]
    fn each<const PREFETCH: bool>(self, copy: impl Fn(*mut u8, *const u8)) {
        let Self { mut to, to_stride, mut from, from_stride, .. } = self;
        let to_ahead = to_stride.wrapping_mul(BLOCKS_AHEAD);
        let from_ahead = from_stride.wrapping_mul(BLOCKS_AHEAD);
        for _ in 0..self.count {
            if PREFETCH {
                prefetch(to.wrapping_offset(to_ahead), from.wrapping_offset(from_ahead));
            }
            copy(to, from);
            (to, from) = (to.wrapping_offset(to_stride), from.wrapping_offset(from_stride));
        }
    }
}

/// Asks for the cache lines of a later copy. A CPU's own guesses stop at gaps and at each page.
#[inline]
fn prefetch(to: *mut u8, from: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        std::arch::asm!(
            "prefetchw [{}]",
            "prefetcht0 [{}]",
            in(reg) to.addr(),
            in(reg) from.addr(),
            options(nostack, preserves_flags, nomem),
        );
    }
    let _ = (to, from);
}
