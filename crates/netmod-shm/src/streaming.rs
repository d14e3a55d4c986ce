//! Copies into a ring, with plain stores or with ones that write past the caches.
//!
//! Between cores of an EPYC that share a cache, a ring carries 20 GB/s with plain stores and 9 with
//! streaming ones. Between cores that do not, each line must be fetched back before it is written,
//! and the figures are 3 and 8. Threads and virtual CPUs move, so the distance is timed as they run.

use std::time::{Duration, Instant};

use crate::Buffer;
use crate::region::is_amd;

/// A line comes from a core that shares a cache in 15 to 45 ns, and from another in 80 or more.
const FAR: Duration = Duration::from_nanos(65);
/// How many copies pass between timings: while those disagree, and otherwise.
const WHILE_UNSURE: u32 = 4;
const WHILE_SURE: u32 = 48;
/// How many more timings must say far than near before the stores change, and back.
const CONVINCED: u8 = 4;
/// Shorter copies are faster into lines that the producer has taken back beforehand.
const SHORTEST: usize = 3 << 10;
/// How many bytes ahead of a plain copy its lines are asked for.
#[cfg(target_arch = "x86_64")]
const FETCH_AHEAD: usize = 1024;

/// Chooses the stores for one ring.
#[derive(Default)]
pub struct Stores {
    copies_until_timing: u32,
    /// From 0 to [`CONVINCED`].
    farness: u8,
    is_streaming: bool,
    /// Where a layout is packed before it is streamed.
    packed: Vec<u8>,
}

impl Stores {
    /// Whether a copy of `len` bytes would stream.
    #[inline]
    pub fn streams(&self, len: usize) -> bool {
        self.is_streaming && len >= SHORTEST
    }

    /// Comes before each copy, and now and then times `fetch`. That must read a line of the
    /// consumer's, and say whether the consumer had written it since the last read.
    #[inline]
    pub fn gauge(&mut self, len: usize, fetch: impl FnOnce() -> bool) {
        // On a Xeon, whose cores share one cache, streaming only makes the reader fetch from memory.
        if len < SHORTEST || !is_amd() {
            return;
        }
        if let Some(left) = self.copies_until_timing.checked_sub(1) {
            self.copies_until_timing = left;
            return;
        }
        let [before, start] = [Instant::now(), Instant::now()];
        let is_timed = fetch();
        if is_timed {
            self.note(start.elapsed().saturating_sub(start - before));
        }
        let is_sure = is_timed && self.farness.is_multiple_of(CONVINCED);
        self.copies_until_timing = if is_sure { WHILE_SURE } else { WHILE_UNSURE };
    }

    fn note(&mut self, fetch: Duration) {
        self.farness = match fetch >= FAR {
            true => CONVINCED.min(self.farness + 1),
            false => self.farness.saturating_sub(1),
        };
        self.is_streaming = self.farness == CONVINCED || (self.is_streaming && self.farness > 0);
    }

    /// Copies between slices of one length.
    #[inline]
    pub fn copy(&self, from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        if self.streams(to.len()) {
            // SAFETY: the two slices have one length, and one is borrowed exclusively.
            return unsafe { stream(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        }
        copy_into_ring(to, from);
    }

    /// Fills `to` with the bytes of `from` that start at `offset`, packing them if it has a layout.
    pub fn pack(&mut self, from: &Buffer, offset: usize, to: &mut [u8]) {
        if let Some(span) = from.contiguous() {
            self.copy(span.part(offset, to.len()).bytes(), to);
        } else if self.streams(to.len()) {
            self.packed.resize(to.len(), 0);
            from.pack(offset, &mut self.packed);
            self.copy(&self.packed, to);
        } else {
            from.pack(offset, to);
        }
    }
}

/// Copies into lines that another core last read. `memcpy` turns to `rep movsb` for long ranges,
/// which takes such lines back a third slower.
#[inline]
fn copy_into_ring(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() > FETCH_AHEAD && is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has the feature.
        return unsafe { copy_lines(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_lines(to: &mut [u8], from: &[u8]) {
    use crate::region::{prefetch, prefetch_for_write};
    to[..FETCH_AHEAD].iter().step_by(64).for_each(|line| prefetch_for_write(line));
    // Lines past the end may be in the reader's use, so the last ones ask for none.
    let len = (from.len() - FETCH_AHEAD) / 64 * 64;
    for (to, from) in to[..len].as_chunks_mut::<64>().0.iter_mut().zip(from.as_chunks().0) {
        prefetch(from.as_ptr().wrapping_add(FETCH_AHEAD));
        prefetch_for_write(to.as_ptr().wrapping_add(FETCH_AHEAD));
        *to = *from;
    }
    to[len..].copy_from_slice(&from[len..]);
}

/// Copies without reading the target into the cache. The bytes are visible before any later store.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let head = (to.addr().wrapping_neg() % 64).min(len);
    let lines = if cfg!(target_arch = "x86_64") { (len - head) / 64 } else { 0 };
    let tail = head + lines * 64;
    // SAFETY: head, lines and tail together are the `len` bytes, and the lines are aligned.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        #[cfg(target_arch = "x86_64")]
        if lines != 0 {
            std::arch::asm!(
                "2:",
                "movdqu {a}, [{from}]",
                "movdqu {b}, [{from} + 16]",
                "movdqu {c}, [{from} + 32]",
                "movdqu {d}, [{from} + 48]",
                "movntdq [{to}], {a}",
                "movntdq [{to} + 16], {b}",
                "movntdq [{to} + 32], {c}",
                "movntdq [{to} + 48], {d}",
                "add {from}, 64",
                "add {to}, 64",
                "dec {lines}",
                "jnz 2b",
                "sfence",
                from = inout(reg) from.add(head) => _,
                to = inout(reg) to.add(head) => _,
                lines = inout(reg) lines => _,
                a = out(xmm_reg) _,
                b = out(xmm_reg) _,
                c = out(xmm_reg) _,
                d = out(xmm_reg) _,
                options(nostack),
            );
        }
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_stores_follow_the_distance_and_not_a_stray_timing() {
        let mut stores = super::Stores::default();
        let mut streams_after = |nanoseconds: &[u64]| {
            nanoseconds.iter().for_each(|&it| stores.note(super::Duration::from_nanos(it)));
            stores.streams(4096)
        };
        assert!(!streams_after(&[30, 30, 9000, 30, 150, 150, 30, 30]));
        assert!(streams_after(&[150; 4]));
        assert!(streams_after(&[0, 150, 30, 30, 150, 150]));
        assert!(!streams_after(&[30; 4]));
    }

    #[test]
    fn a_copy_into_a_ring_is_whole_at_any_length() {
        let from: Vec<u8> = (1..=251).cycle().take(1400).collect();
        for len in 0..from.len() {
            let mut to = vec![0; len + 2];
            super::copy_into_ring(&mut to[1..=len], &from[..len]);
            assert_eq!(to, [&[0], &from[..len], &[0]].concat(), "{len} bytes");
        }
    }

    #[test]
    fn streaming_copies_every_byte_and_no_other_at_any_alignment() {
        let from: Vec<u8> = (1..=255).collect();
        for (offset, len) in (0..64).flat_map(|offset| (0..250).map(move |len| (offset, len))) {
            let (mut to, mut expected) = ([0; 320], [0; 320]);
            expected[offset..offset + len].copy_from_slice(&from[3..3 + len]);
            // SAFETY: both ranges lie inside their own arrays.
            unsafe { super::stream(from[3..].as_ptr(), to[offset..].as_mut_ptr(), len) };
            assert_eq!(to, expected, "{len} bytes at {offset}");
        }
    }
}
