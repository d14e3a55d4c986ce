//! Copies host bytes as `memmove` does, but steps round a fault of some CPUs.

/// The C library copies up to this many bytes with vector instructions, and more with `rep movsb`.
const BY_VECTORS: usize = 2 << 10;
/// On the CPUs in question it turns back to vectors above the size of the second-level cache.
const BY_STRING: usize = 1 << 20;
const PAGE: usize = 4 << 10;

/// Copies `len` bytes between ranges that may overlap.
///
/// On AMD's Zen 3, `rep movsb` falls from 50 GB/s to 3 if the target is 1 to 31 bytes further into its
/// page than the source. That is just where `malloc` puts a large block, and a ring starts on a page.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: passed on.
    unsafe {
        if len > BY_VECTORS && (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % PAGE)) {
            copy_in_pieces(from, to, len);
        } else {
            to.copy_from(from, len);
        }
    }
}

#[inline(never)]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    let is_whole = len > BY_STRING || to.addr().abs_diff(from.addr()) < len;
    let piece = if is_whole { len } else { BY_VECTORS };
    for offset in (0..len).step_by(piece) {
        // SAFETY: the pieces lie in the caller's ranges, and are several only if those are apart.
        unsafe { to.add(offset).copy_from(from.add(offset), piece.min(len - offset)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_whole_at_any_distance_and_with_overlap() {
        let bytes: Vec<u8> = (1..=251).cycle().take(8 * PAGE).collect();
        let distances =
            [0, 1, 16, 31, 32].into_iter().flat_map(|it| [it, PAGE + it, 4 * PAGE + it]);
        for distance in distances {
            for len in [0, 1, BY_VECTORS, BY_VECTORS + 1, PAGE, 3 * PAGE + 5] {
                for (from, to) in [(3, 3 + distance), (4 * PAGE + 3, 3 + distance % PAGE)] {
                    let (mut copied, mut expected) = (bytes.clone(), bytes.clone());
                    expected.copy_within(from..from + len, to);
                    let start = copied.as_mut_ptr();
                    // SAFETY: `copy_within` has checked both ranges.
                    unsafe { copy_bytes(start.add(from), start.add(to), len) };
                    assert_eq!(copied, expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
