//! Which driver call makes a group of copies, and how its end is seen.
//!
//! Two processes on one GPU pay about 140 µs whenever its compute engine passes between them.
//! Kernels, device-to-device copies and the driver's small uploads use that engine. Downloads
//! and 2-D uploads use the copy engines, which also run while kernels fill the GPU.

/// Where a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Download,
    Upload,
    /// Between two buffers that kernels of the lane's context can reach.
    Local,
    /// To or from another device or context.
    Foreign,
}

/// One or more adjacent copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Run {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

/// How a group of runs is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// `cuMemcpyAsync` for each.
    Plain,
    /// A 2-D copy for each.
    Rows,
    /// One `cuMemcpyBatchAsync`.
    Batch,
    /// One launch of our kernel, which sets the flag itself.
    Kernel,
}

/// How the end of a group is seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    /// By asking the driver, which puts nothing more on the GPU.
    Query,
    /// By a value that the stream writes to host memory, which is the cheapest to poll.
    Flag,
}

/// The most runs in a group.
pub(super) const MAX_RUNS: usize = 128;

/// From this length the driver's own uploads take a copy engine.
const ENGINE_UPLOAD_LEN: usize = 64 << 10;

/// Whether a copy of `len` bytes forms a group of its own.
pub(super) fn goes_alone(way: Way, len: usize) -> bool {
    match way {
        // Each chunk of a pipeline must be seen to end before the next does.
        Way::Download | Way::Upload => len >= 128 << 10,
        // A driver call is nothing beside these, and the driver's copy is tuned to the chip.
        Way::Local | Way::Foreign => len >= 32 << 20,
    }
}

/// Chooses for `count` runs, the shortest of which has `shortest` bytes.
pub(super) fn choose(
    way: Way,
    count: usize,
    shortest: usize,
    has_kernel: bool,
) -> (Method, Signal) {
    match (way, count) {
        (Way::Download, 1..=2) => (Method::Plain, Signal::Query),
        (Way::Download, _) => (Method::Batch, Signal::Query),
        // Up to here, a call for each costs far less than a turn of the compute engine.
        (Way::Upload, 1..=8) if shortest < ENGINE_UPLOAD_LEN => (Method::Rows, Signal::Query),
        (Way::Upload, 1..=2) => (Method::Plain, Signal::Query),
        (Way::Upload, _) => (Method::Batch, Signal::Query),
        (Way::Local, 1) if goes_alone(way, shortest) => (Method::Plain, Signal::Flag),
        (Way::Local, _) if has_kernel => (Method::Kernel, Signal::Flag),
        (Way::Local, 1..=2) => (Method::Plain, Signal::Query),
        (Way::Local, _) => (Method::Batch, Signal::Query),
        (Way::Foreign, _) => (Method::Plain, Signal::Query),
    }
}

/// The 2-D copies, as offset, row length and rows, that cover `len > 0` bytes.
///
/// The driver may take a single row for a plain copy, so each has two where the length allows.
/// An odd length gets a second copy for its last two bytes.
pub(super) fn rows(len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let body = if len == 1 { (0, 1, 1) } else { (0, len / 2, 2) };
    let tail = (len > 1 && len % 2 == 1).then(|| (len - 2, 1, 2));
    std::iter::once(body).chain(tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_cover_every_byte_and_no_other() {
        for len in 1..100 {
            let mut covered = vec![false; len];
            for (offset, width, height) in rows(len) {
                covered[offset..offset + width * height].fill(true);
                assert_eq!(height, len.min(2));
            }
            assert!(covered.iter().all(|&byte| byte), "length {len}");
        }
    }

    #[test]
    fn staging_never_needs_a_free_multiprocessor() {
        for way in [Way::Upload, Way::Download] {
            for (count, len) in (1..=MAX_RUNS).flat_map(|count| [(count, 1), (count, 1 << 20)]) {
                assert_ne!(choose(way, count, len, true).0, Method::Kernel);
            }
        }
    }

    #[test]
    fn a_lone_small_upload_keeps_off_the_compute_engine() {
        for len in [1, 8, 4097, 16 << 10] {
            assert_eq!(choose(Way::Upload, 1, len, true).0, Method::Rows);
        }
    }

    #[test]
    fn a_window_of_small_copies_takes_one_call() {
        for way in [Way::Upload, Way::Download, Way::Local] {
            assert_eq!(choose(way, 64, 8, false).0, Method::Batch);
        }
        assert_eq!(choose(Way::Local, 64, 8, true).0, Method::Kernel);
    }
}
