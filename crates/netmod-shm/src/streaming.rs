//! Copies that write past the caches, and the choice of when a ring should use them.
//!
//! Between cores of an EPYC that share a cache, a ring carries 20 GB/s with plain stores and 9 with
//! streaming ones. Between cores that do not, each line must be fetched back before it is written,
//! and the figures are 3 and 8. Threads and virtual CPUs move, so the stores are timed as they run.

use std::time::Instant;

use crate::{Buffer, Span};

/// Plain stores are slow below this many bytes a microsecond.
const SLOW_BELOW: u128 = 4500;
const TIME_ONE_IN: u32 = 4;
const SLOW_IN_A_ROW: u32 = 6;
/// The copies that stream before plain stores get another try.
const STREAM_FOR: u32 = 1024;
const SHORTEST: usize = 8 << 10;

/// Whether the CPU is AMD's, which alone has SSE4a. On a Xeon, whose cores share one cache, plain
/// stores can be as slow, but streaming ones only make the reader fetch from memory.
fn may_pay() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Chooses the stores for one ring.
#[derive(Default)]
pub struct Stores {
    copies: u32,
    slow: u32,
    left_to_stream: u32,
    /// Where a layout is packed before it is streamed.
    packed: Vec<u8>,
}

impl Stores {
    /// Fills `to` with the bytes of `from` that start at `offset`, packing them if it has a layout.
    pub fn copy(&mut self, from: &Buffer, offset: usize, to: &mut [u8]) {
        let is_long = to.len() >= SHORTEST && may_pay();
        if is_long && self.left_to_stream > 0 {
            self.left_to_stream -= 1;
            let span = from.contiguous().map(|span| span.part(offset, to.len()));
            let from = span.as_ref().map(Span::bytes).unwrap_or_else(|| {
                self.packed.resize(to.len(), 0);
                from.pack(offset, &mut self.packed);
                &self.packed
            });
            // SAFETY: the two slices have one length, and one is borrowed exclusively.
            return unsafe { stream(from.as_ptr(), to.as_mut_ptr(), to.len()) };
        }
        self.copies = self.copies.wrapping_add(u32::from(is_long));
        let start = (is_long && self.copies.is_multiple_of(TIME_ONE_IN)).then(Instant::now);
        from.pack(offset, to);
        let Some(start) = start else { return };
        let is_slow = start.elapsed().as_nanos() * SLOW_BELOW > to.len() as u128 * 1000;
        self.slow = if is_slow { self.slow + 1 } else { 0 };
        if self.slow == SLOW_IN_A_ROW {
            (self.slow, self.left_to_stream) = (0, STREAM_FOR);
        }
    }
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
