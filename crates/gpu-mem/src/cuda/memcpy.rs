//! Queues runs through the driver's own copy calls.

use super::api::{Api, BatchAttributes, BatchedRect, Copy2d, Plane, Status};
use super::method::{MAX_PITCH, Method, Way, in_rows, is_loose};
use crate::strided::Rect;

/// Puts copies that all go one way on a stream.
pub(super) struct Memcpy<'a> {
    api: &'a Api,
    stream: usize,
    way: Way,
    calls: &'a mut u64,
}

impl<'a> Memcpy<'a> {
    /// Queues runs, and adds the calls that it took to `calls`.
    ///
    /// # Safety
    /// The stream's context is current. The runs go `way`, and stay allocated until copied.
    pub unsafe fn queue(
        (api, stream): (&'a Api, usize),
        way: Way,
        method: Method,
        runs: &[Rect],
        calls: &'a mut u64,
    ) -> Result<(), Status> {
        let mut this = Self { api, stream, way, calls };
        // Older drivers have no batches, and repeating part of a copy does no harm.
        match method {
            Method::RowBatch if this.batch_rows(runs).is_ok() => Ok(()),
            Method::Rows | Method::RowBatch => {
                runs.iter().flat_map(in_rows).try_for_each(|rows| this.rect(&rows))
            }
            Method::Batch if this.batch(runs).is_ok() => {
                runs.iter().filter(|run| !is_loose(run)).try_for_each(|run| this.rect(run))
            }
            _ => runs.iter().try_for_each(|run| this.rect(run)),
        }
    }

    fn count(&mut self, status: Status) -> Result<(), Status> {
        status.into_result().inspect(|()| *self.calls += 1)
    }

    /// One 2-D copy, or if the driver takes none, a plain one for each row.
    fn rect(&mut self, run: &Rect) -> Result<(), Status> {
        let &Rect { to, from, to_pitch, from_pitch, width, height } = run;
        if height > 1 && to_pitch.max(from_pitch) <= MAX_PITCH {
            let (to, from) = match self.way {
                Way::Upload => (Plane::device(to, to_pitch), Plane::host(from, from_pitch)),
                Way::Download => (Plane::host(to, to_pitch), Plane::device(from, from_pitch)),
                _ => (Plane::unified(to, to_pitch), Plane::unified(from, from_pitch)),
            };
            // SAFETY: `queue`'s caller vouches for the run.
            let status =
                unsafe { self.api.copy_2d(&Copy2d { from, to, width, height }, self.stream) };
            if self.count(status).is_ok() {
                return Ok(());
            }
        }
        run.rows().try_for_each(|row| {
            // SAFETY: as above.
            self.count(unsafe { self.api.copy(row.to, row.from, width, self.stream) })
        })
    }

    fn batch_rows(&mut self, runs: &[Rect]) -> Result<(), Status> {
        let mut rects: Vec<_> = runs.iter().flat_map(in_rows).map(BatchedRect::from).collect();
        let (api, count, rects) = (self.api, rects.len(), rects.as_mut_ptr());
        // SAFETY: there are `count` rectangles, and `queue`'s caller vouches for them.
        self.count(unsafe {
            match api.copy_rects {
                Some(_) => api.copy_rects(count, rects, 0, self.stream),
                None => api.copy_rects_v1(count, rects, &mut 0, 0, self.stream),
            }
        })
    }

    /// Queues the loose runs.
    fn batch(&mut self, runs: &[Rect]) -> Result<(), Status> {
        let rows = runs.iter().copied().filter(is_loose).flat_map(Rect::rows);
        let (to, from, lens): (Vec<_>, Vec<_>, Vec<_>) =
            rows.map(|row| (row.to, row.from, row.width)).collect();
        let (api, stream, count) = (self.api, self.stream, lens.len());
        let [to, from, lens] = [&to, &from, &lens].map(|column| column.as_ptr());
        let attributes = BatchAttributes::beside_compute();
        // SAFETY: each column has `count` entries, and `queue`'s caller vouches for the runs.
        self.count(unsafe {
            match api.copy_batch {
                Some(_) => api.copy_batch(to, from, lens, count, &attributes, &0, 1, stream),
                None => {
                    api.copy_batch_v1(to, from, lens, count, &attributes, &0, 1, &mut 0, stream)
                }
            }
        })
    }
}
