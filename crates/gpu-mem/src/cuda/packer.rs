//! Packs and unpacks layouts by a kernel, and takes the work back if that cannot start.
//!
//! The user's kernel may fill the GPU while it waits for this very message. So a launch that is
//! overdue is cancelled, and its jobs go to the copy engines, which need no multiprocessor.

use std::collections::VecDeque;
use std::ptr::with_exposed_provenance;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rankwire_core::Fault;

use super::api::Current;
use super::context::{Context, create_stream};
use super::kernels::{MANY_RUNS, Signal, Tables};
use super::pins::Pins;
use super::queue::Flag;
use crate::backend::{Ended, Job};
use crate::strided::Rect;

/// Longer than the turns of a few other processes at the GPU.
const PATIENCE: Duration = Duration::from_millis(10);

/// The words at a cancellable [`Signal`]'s flag. The first two are numbers of launches.
#[repr(C)]
struct Words {
    ended: AtomicU32,
    started: AtomicU32,
    is_cancelled: AtomicU32,
}

pub(super) struct Packer {
    context: Arc<Context>,
    stream: usize,
    flag: Flag,
    counter: Option<u32>,
    launches: u64,
    /// Each group's jobs, after the number of its last launch.
    groups: VecDeque<(u64, Vec<Job>)>,
    /// The last launch that was seen to end, and since when the next has been waited for.
    waiting: Option<(u64, Instant)>,
}

impl Packer {
    /// # Safety
    /// The flag and the two words after it are zero, are ours alone, and outlast this value.
    pub unsafe fn new(
        context: &Arc<Context>,
        current: &Current,
        flag: Flag,
    ) -> Result<Self, Fault> {
        let (stream, counter) =
            (create_stream(context.api, current)?, context.kernels.take_counter());
        let (launches, groups, waiting) = Default::default();
        Ok(Self { context: context.clone(), stream, flag, counter, launches, groups, waiting })
    }

    fn words(&self) -> &Words {
        // SAFETY: `new`'s caller vouches for them.
        unsafe { &*with_exposed_provenance(self.flag.host) }
    }

    /// The whole number of a launch whose low bits the GPU has written.
    fn number(&self, word: &AtomicU32) -> u64 {
        self.launches - u64::from((self.launches as u32).wrapping_sub(word.load(SeqCst)))
    }

    /// Whether it takes jobs. It does not while cancelled launches are still queued.
    pub fn is_available(&self) -> bool {
        let Words { ended, is_cancelled, .. } = self.words();
        if self.groups.is_empty() && self.number(ended) == self.launches {
            is_cancelled.store(0, SeqCst);
        }
        self.counter.is_some() && is_cancelled.load(SeqCst) == 0
    }

    /// Launches the runs that make up some jobs.
    ///
    /// # Safety
    /// It is available, the context is current, and the kernel is loaded and takes and reaches the
    /// runs. They stay allocated until [`Self::poll`] has given their jobs back. The tables are this
    /// value's alone, and they and the pins are the same in every call and outlive it.
    pub unsafe fn launch(
        &mut self,
        runs: &mut [Rect],
        jobs: Vec<Job>,
        (tables, pins): (&mut Tables, &mut Pins),
        calls: &mut u64,
    ) {
        let (kernel, counter) = (self.context.kernels.copy.get(), self.counter);
        let (kernel, counter) = kernel.zip(counter).expect("the caller has seen to both");
        let (before, flag) = (self.launches, self.flag.device);
        let running = self.number(&self.words().ended) + 1..before + 1;
        let (mut asked, mut made) = (before, 0);
        let signal_for = |_| {
            asked += 1;
            Signal { is_cancellable: 1, ..Signal::new(flag, asked as u32, counter) }
        };
        // SAFETY: passed on. A table is read by the first of these launches alone.
        let outcome = unsafe {
            let table = (runs.len() > 2 * MANY_RUNS).then(|| tables.take(running, pins));
            kernel.launch(
                (self.context.api, self.stream),
                runs,
                table.flatten(),
                signal_for,
                &mut made,
            )
        };
        (self.launches, *calls) = (before + made, *calls + made);
        self.groups.push_back((self.launches, jobs));
        if outcome.is_err() {
            self.words().is_cancelled.store(1, SeqCst);
        }
    }

    /// Appends the jobs that have ended, and gives those that must be made another way.
    #[inline]
    pub fn poll(&mut self, ended: &mut Ended) -> Vec<Job> {
        if self.groups.is_empty() {
            return Vec::new();
        }
        let Words { ended: last, started, is_cancelled } = self.words();
        let last = self.number(last);
        if is_cancelled.load(SeqCst) != 0 {
            // A launch that has started ends by itself, unless the GPU has failed.
            let is_running = self.number(started) > last && !self.has_failed();
            let taken_back = self.groups.drain(..if is_running { 0 } else { self.groups.len() });
            self.waiting = None;
            return taken_back.flat_map(|(_, jobs)| jobs).collect();
        }
        while self.groups.front().is_some_and(|group| group.0 <= last) {
            let jobs = self.groups.pop_front().into_iter().flat_map(|(_, jobs)| jobs);
            ended.extend(jobs.map(|job| (job.token, Ok(()))));
        }
        self.waiting.take_if(|(seen, _)| *seen != last);
        if !self.groups.is_empty()
            && self.waiting.get_or_insert_with(|| (last, Instant::now())).1.elapsed() > PATIENCE
        {
            self.words().is_cancelled.store(1, SeqCst);
        }
        Vec::new()
    }

    fn has_failed(&self) -> bool {
        // SAFETY: the stream is ours, and its context is current.
        let query = |_current| unsafe { self.context.api.stream_query(self.stream) }.is_done();
        self.context.reenter().and_then(query).is_err()
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        // SAFETY: the stream is ours, and its context is current.
        unsafe {
            let _ = self.context.api.stream_synchronize(self.stream);
            let _ = self.context.api.stream_destroy(self.stream);
        }
        self.counter.into_iter().for_each(|counter| self.context.kernels.return_counter(counter));
    }
}
