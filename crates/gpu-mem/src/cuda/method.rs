//! Which driver call makes a group of copies, and how its end is seen.
//!
//! Two processes on one GPU pay about 140 µs whenever its compute engine passes between them.
//! Kernels, copies of managed memory, device-to-device copies and the driver's small uploads use
//! that engine. Downloads and 2-D uploads use the copy engines, which also run while kernels
//! fill the GPU.

use super::kernels::CopyKernel;
use crate::strided::Rect;

/// Where a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Download,
    Upload,
    /// Between managed memory and host memory that kernels reach. The copy engines are no use.
    Mapped,
    /// Many short rows to or from such host memory, for which the copy engines are slow.
    Packed,
    /// Between two buffers that kernels of the lane's context can reach.
    Local,
    /// To or from another device or context.
    Foreign,
}

impl Way {
    pub const ALL: [Self; 6] =
        [Self::Local, Self::Mapped, Self::Packed, Self::Upload, Self::Download, Self::Foreign];

    pub fn suits_kernel(self) -> bool {
        matches!(self, Self::Local | Self::Mapped | Self::Packed)
    }
}

/// How a group of runs is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// A plain or 2-D copy for each.
    Each,
    /// The same, with short lines cut into two rows.
    Rows,
    /// The copies of `Rows` in one `cuMemcpy3DBatchAsync`.
    RowBatch,
    /// One `cuMemcpyBatchAsync` for all that are [`is_loose`], and a 2-D copy for each other.
    Batch,
    /// Our kernel.
    Kernel,
}

/// The most runs in a group that the driver copies.
pub(super) const MAX_RUNS: usize = 128;
/// The widest pitch that the driver's 2-D copies take.
pub(super) const MAX_PITCH: usize = i32::MAX as usize;
/// From this length the driver's own uploads take a copy engine.
const ENGINE_UPLOAD_LEN: usize = 64 << 10;
/// Staging a layout that has this much [`engine_cost`] is left to the kernel.
pub(super) const MOST_ENGINE_COST: usize = 4096;

/// Whether a copy of `len` bytes forms a group of its own.
pub(super) fn goes_alone(way: Way, len: usize) -> bool {
    match way {
        // Each chunk of a pipeline must be seen to end before the next does.
        Way::Download | Way::Upload | Way::Mapped | Way::Packed => len >= 128 << 10,
        // A driver call is nothing beside these, and the driver's copy is tuned to the chip.
        Way::Local | Way::Foreign => len >= 32 << 20,
    }
}

/// Whether the driver copies a run at least as well as the kernel would.
pub(super) fn is_long_line(way: Way, run: &Rect) -> bool {
    run.height == 1 && goes_alone(way, run.width)
}

/// Whether runs are one upload that the driver's plain copy makes sooner than [`Method::Rows`],
/// as long as this process has the compute engine.
pub(super) fn is_quicker_plain(way: Way, runs: &[Rect]) -> bool {
    way == Way::Upload && matches!(runs, [run] if run.height == 1 && run.width <= 4096)
}

/// Whether a run's rows cost less in a batch than a call of its own does.
pub(super) fn is_loose(run: &Rect) -> bool {
    run.height < 4
}

/// A rough measure of what a copy engine spends on a run beyond moving bytes, in short rows.
pub(super) fn engine_cost(run: &Rect) -> usize {
    64 + if run.width < 512 { run.height - 1 } else { 0 }
}

/// Makes `next` part of `last` if it continues its line, or follows its rows at their pitch.
pub(super) fn merge(last: &mut Rect, next: &Rect) -> bool {
    if next.height > 1 {
        return false;
    }
    let (to_pitch, from_pitch) = (next.to.wrapping_sub(last.to), next.from.wrapping_sub(last.from));
    let fits = |pitch| (last.width..=MAX_PITCH).contains(&pitch);
    *last = match last.height {
        1 if (to_pitch, from_pitch) == (last.width, last.width) => {
            Rect::line(last.to, last.from, last.width + next.width)
        }
        1 if next.width == last.width && fits(to_pitch) && fits(from_pitch) => {
            Rect { to_pitch, from_pitch, height: 2, ..*last }
        }
        2.. if *next == last.row(last.height) => Rect { height: last.height + 1, ..*last },
        _ => return false,
    };
    true
}

/// Chooses for one or more runs.
pub(super) fn choose(way: Way, runs: &[Rect], has_kernel: bool) -> Method {
    let is_for_driver = matches!(runs, [run] if is_long_line(way, run));
    if has_kernel && way.suits_kernel() && !is_for_driver && runs.iter().all(CopyKernel::takes) {
        return Method::Kernel;
    }
    let loose = || runs.iter().filter(|run| is_loose(run));
    let count = loose().count();
    if way == Way::Upload && loose().any(|run| run.width < ENGINE_UPLOAD_LEN) {
        // A plain batch sends short uploads through the compute engine at 2 GB/s, which pays only
        // for many tiny ones.
        let is_tiny = loose().map(Rect::len).sum::<usize>() < count * (2 << 10);
        return match count {
            ..=8 => Method::Rows,
            _ if is_tiny => Method::Batch,
            _ => Method::RowBatch,
        };
    }
    if count <= 2 || way == Way::Foreign { Method::Each } else { Method::Batch }
}

/// Whether the stream shows the end of the driver's copies by writing to host memory, which is
/// seen soonest and is the cheapest to poll. Otherwise the driver is asked, which puts nothing
/// between the chunks of a pipeline.
pub(super) fn is_flagged(way: Way, runs: &[Rect]) -> bool {
    match way {
        Way::Local => true,
        Way::Foreign => false,
        _ => !matches!(runs, [run] if is_long_line(way, run)),
    }
}

/// The copies that keep an upload on a copy engine.
///
/// The driver takes a single row for a plain copy, so a short line is cut into two. An odd length
/// gets a second copy for its last two bytes. A single byte cannot be helped, since its
/// neighbours are not ours.
pub(super) fn in_rows(run: &Rect) -> impl Iterator<Item = Rect> + use<> {
    let rows = |at, width| Rect { height: 2, ..Rect::line(run.to + at, run.from + at, width) };
    let len = run.width;
    let is_cut = run.height == 1 && (2..ENGINE_UPLOAD_LEN).contains(&len);
    let body = if is_cut { rows(0, len / 2) } else { *run };
    std::iter::once(body).chain((is_cut && len % 2 == 1).then(|| rows(len - 2, 1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(count: usize, len: usize) -> Vec<Rect> {
        vec![Rect::line(0, 0, len); count]
    }

    fn merged(lines: impl IntoIterator<Item = (usize, usize, usize)>) -> Vec<Rect> {
        let mut runs = Vec::new();
        for (to, from, len) in lines {
            let line = Rect::line(to, from, len);
            if !runs.last_mut().is_some_and(|last| merge(last, &line)) {
                runs.push(line);
            }
        }
        runs
    }

    fn bytes(runs: impl IntoIterator<Item = Rect>) -> Vec<(usize, usize)> {
        let rows = runs.into_iter().flat_map(Rect::rows);
        rows.flat_map(|row| (0..row.width).map(move |at| (row.to + at, row.from + at))).collect()
    }

    #[test]
    fn two_rows_cover_every_byte_and_no_other() {
        for len in 1..100 {
            let line = Rect::line(100, 1000, len);
            let mut covered = bytes(in_rows(&line));
            covered.dedup();
            assert_eq!(covered, bytes([line]));
            assert!(in_rows(&line).all(|rows| rows.height == len.min(2)));
        }
    }

    #[test]
    fn merging_keeps_every_byte_in_its_place() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let line = |at| (at * random.usize(2..4), at * random.usize(1..4), random.usize(1..4));
            let lines: Vec<_> = (0..5).map(line).collect();
            let runs = merged(lines.clone());
            assert!(runs.iter().all(|run| run.to_pitch.min(run.from_pitch) >= run.width));
            let apart = lines.iter().map(|&(to, from, len)| Rect::line(to, from, len));
            assert_eq!(bytes(runs), bytes(apart), "{lines:?}");
        }
    }

    #[test]
    fn a_regular_window_is_one_run() {
        assert_eq!(merged((0..64).map(|at| (at * 8, at * 8, 8))), [Rect::line(0, 0, 512)]);
        let rows = Rect { from_pitch: 128, height: 64, ..Rect::line(0, 0, 8) };
        assert_eq!(merged((0..64).map(|at| (at * 8, at * 128, 8))), [rows]);
    }

    #[test]
    fn staging_never_needs_a_free_multiprocessor() {
        for way in [Way::Upload, Way::Download] {
            for (count, len) in (1..=MAX_RUNS).flat_map(|count| [(count, 1), (count, 1 << 20)]) {
                assert_ne!(choose(way, &lines(count, len), true), Method::Kernel);
            }
        }
    }

    #[test]
    fn small_uploads_keep_off_the_compute_engine_unless_many_and_tiny() {
        for (count, len) in [(1, 8), (8, 8), (1, 4097), (1, 16 << 10)] {
            assert_eq!(choose(Way::Upload, &lines(count, len), true), Method::Rows);
        }
        assert_eq!(choose(Way::Upload, &lines(64, 4096), true), Method::RowBatch);
    }

    #[test]
    fn an_irregular_window_of_small_copies_takes_one_call() {
        for way in [Way::Upload, Way::Download, Way::Local, Way::Mapped] {
            assert_eq!(choose(way, &lines(64, 8), false), Method::Batch);
        }
        for way in [Way::Local, Way::Mapped] {
            assert_eq!(choose(way, &lines(64, 8), true), Method::Kernel);
        }
    }
}
