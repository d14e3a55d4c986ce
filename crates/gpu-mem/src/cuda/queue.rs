//! One stream of a lane: queues groups of copies and sees them end, in order.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rankwire_core::{Fault, Token};

use super::api::{BatchAttributes, Copy2d, Current, EVENT_WITHOUT_TIMING, Plane, Status};
use super::context::{Context, create_stream};
use super::kernel::Kernel;
use super::method::{MAX_RUNS, Method, Run, Signal, rows};
use crate::backend::Ended;

/// A failed stream never sets its flag, so the driver is asked after this long without one.
const PATIENCE: Duration = Duration::from_millis(1);
const POLLS_PER_CLOCK_READ: u32 = 32;

/// A word of pinned host memory, as the CPU and the GPU address it.
#[derive(Clone, Copy)]
pub(super) struct Flag {
    pub host: usize,
    pub device: usize,
}

/// What shows that a group has ended.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    /// The flag has reached this value.
    Flag(u32),
    Event(usize),
    /// The stream is idle. A later group replaces this with an event.
    Idle,
}

struct Group {
    mark: Mark,
    jobs: usize,
    result: Result<(), Fault>,
}

pub(super) struct Queue {
    context: Arc<Context>,
    stream: usize,
    flag: Flag,
    last_value: u32,
    groups: VecDeque<Group>,
    /// The jobs of all `groups`.
    tokens: VecDeque<Token>,
    spare_events: Vec<usize>,
    fruitless_polls: u32,
    waiting_since: Option<Instant>,
    pub driver_calls: u64,
}

impl Queue {
    /// # Safety
    /// The flag is zero, is this queue's alone, and stays pinned until the queue is dropped.
    pub unsafe fn new(
        context: &Arc<Context>,
        current: &Current,
        flag: Flag,
    ) -> Result<Self, Fault> {
        Ok(Self {
            context: context.clone(),
            stream: create_stream(context.api, current)?,
            flag,
            last_value: 0,
            groups: VecDeque::new(),
            tokens: VecDeque::new(),
            spare_events: Vec::new(),
            fruitless_polls: 0,
            waiting_since: None,
            driver_calls: 0,
        })
    }

    /// Queues up to [`MAX_RUNS`] runs, which carry out the jobs named by `tokens`.
    ///
    /// # Safety
    /// The context is current, and the runs stay allocated until their tokens come out of `poll`.
    /// They are uploads if the method is `Rows`, and within the kernel's reach if it is `Kernel`.
    pub unsafe fn submit(
        &mut self,
        runs: &[Run],
        tokens: &[Token],
        (method, signal): (Method, Signal),
        kernel: Option<&Kernel>,
    ) {
        self.mark_last_group();
        let (api, stream, flag) = (self.context.api, self.stream, self.flag.device);
        let value = self.last_value.wrapping_add(1);
        // SAFETY: the caller vouches for the runs and the method, and `new`'s for the flag.
        let (status, flagged) = unsafe {
            let status = match (method, kernel) {
                (Method::Kernel, Some(kernel)) => {
                    self.count(kernel.launch(runs, flag, value, stream))
                }
                (Method::Batch, _) => self.copy_batch(runs),
                (Method::Rows, _) => self.copy_rows(runs),
                _ => self.copy_each(runs),
            };
            let launched = status.is_ok() && method == Method::Kernel && kernel.is_some();
            // Older drivers lack the other methods, and repeating part of a copy does no harm.
            let retry = !status.is_ok() && method != Method::Plain;
            let status = if retry { self.copy_each(runs) } else { status };
            let write_flag = || api.stream_write(stream, flag, value, 0).is_ok();
            (status, launched || (signal == Signal::Flag && write_flag()))
        };
        if flagged {
            self.last_value = value;
        }
        // Even a failed group waits for its mark, since some of its copies may be running.
        let mark = if flagged { Mark::Flag(value) } else { Mark::Idle };
        self.groups.push_back(Group { mark, jobs: tokens.len(), result: status.check("copy") });
        self.tokens.extend(tokens);
    }

    fn count(&mut self, status: Status) -> Status {
        self.driver_calls += u64::from(status.is_ok());
        status
    }

    /// # Safety
    /// As for `submit`.
    unsafe fn copy_each(&mut self, runs: &[Run]) -> Status {
        let api = self.context.api;
        for run in runs {
            // SAFETY: the caller vouches for the run.
            let status = self.count(unsafe { api.copy(run.to, run.from, run.len, self.stream) });
            if !status.is_ok() {
                return status;
            }
        }
        Status::SUCCESS
    }

    /// # Safety
    /// As for `submit`.
    unsafe fn copy_rows(&mut self, uploads: &[Run]) -> Status {
        let api = self.context.api;
        for run in uploads {
            for (offset, width, height) in rows(run.len) {
                let from = Plane::host(run.from + offset, width);
                let copy =
                    Copy2d { from, to: Plane::device(run.to + offset, width), width, height };
                // SAFETY: the rows lie within the run, for which the caller vouches.
                let status = self.count(unsafe { api.copy_2d(&copy, self.stream) });
                if !status.is_ok() {
                    return status;
                }
            }
        }
        Status::SUCCESS
    }

    /// # Safety
    /// As for `submit`.
    unsafe fn copy_batch(&mut self, runs: &[Run]) -> Status {
        let (api, stream, count) = (self.context.api, self.stream, runs.len());
        let mut columns = [[0; MAX_RUNS]; 3];
        for (index, run) in runs.iter().enumerate() {
            (columns[0][index], columns[1][index], columns[2][index]) = (run.to, run.from, run.len);
        }
        let [to, from, lens] = columns.each_ref().map(|column| column.as_ptr());
        let attributes = BatchAttributes::beside_compute();
        // SAFETY: each column has `count` entries, and the caller vouches for the runs.
        self.count(unsafe {
            match api.copy_batch {
                Some(_) => api.copy_batch(to, from, lens, count, &attributes, &0, 1, stream),
                None => {
                    api.copy_batch_v1(to, from, lens, count, &attributes, &0, 1, &mut 0, stream)
                }
            }
        })
    }

    /// Lets the last group be seen to end before what is queued next. If the driver has no event
    /// for it, it is seen when the stream is idle.
    fn mark_last_group(&mut self) {
        let Some(last) = self.groups.back_mut().filter(|last| last.mark == Mark::Idle) else {
            return;
        };
        let (api, mut event) = (self.context.api, self.spare_events.pop().unwrap_or(0));
        // SAFETY: the stream and the event are ours, and their context is current.
        unsafe {
            if event == 0 && !api.event_create(&mut event, EVENT_WITHOUT_TIMING).is_ok() {
                return;
            }
            if api.event_record(event, self.stream).is_ok() {
                last.mark = Mark::Event(event);
            } else {
                self.spare_events.push(event);
            }
        }
    }

    /// Appends the jobs that have ended.
    #[inline]
    pub fn poll(&mut self, ended: &mut Ended) {
        while let Some(mark) = self.groups.front().map(|group| group.mark) {
            let outcome = match self.has_reached(mark) {
                Ok(false) => return,
                outcome => outcome.map(drop),
            };
            let Some(group) = self.groups.pop_front() else { return };
            if let Mark::Event(event) = mark {
                self.spare_events.push(event);
            }
            let result = group.result.and(outcome);
            ended.extend(self.tokens.drain(..group.jobs).map(|token| (token, result.clone())));
            (self.fruitless_polls, self.waiting_since) = (0, None);
        }
    }

    /// A fault means that the context has failed or gone, and runs nothing any more.
    fn has_reached(&mut self, mark: Mark) -> Result<bool, Fault> {
        if let Mark::Flag(value) = mark {
            // SAFETY: the flag is an aligned word that lives as long as we do.
            let flag =
                unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(self.flag.host)) };
            if flag.load(Ordering::Acquire).wrapping_sub(value) as i32 >= 0 {
                return Ok(true);
            }
            if !self.context.was_lost() && !self.is_overdue() {
                return Ok(false);
            }
        }
        let (api, _current) = (self.context.api, self.context.reenter()?);
        // SAFETY: the stream and the event are ours, and their context is current.
        let status = unsafe {
            match mark {
                Mark::Event(event) => api.event_query(event),
                Mark::Flag(_) | Mark::Idle => api.stream_query(self.stream),
            }
        };
        status.is_done()
    }

    fn is_overdue(&mut self) -> bool {
        self.fruitless_polls = self.fruitless_polls.wrapping_add(1);
        if !self.fruitless_polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
            return false;
        }
        let now = Instant::now();
        let overdue = now - *self.waiting_since.get_or_insert(now) > PATIENCE;
        if overdue {
            self.waiting_since = Some(now);
        }
        overdue
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let Ok(_current) = self.context.enter() else { return };
        let api = self.context.api;
        let marks = self.groups.iter().filter_map(|group| match group.mark {
            Mark::Event(event) => Some(event),
            _ => None,
        });
        // SAFETY: the stream and the events are ours, and their context is current.
        unsafe {
            let _ = api.stream_synchronize(self.stream);
            for event in marks.chain(self.spare_events.iter().copied()) {
                let _ = api.event_destroy(event);
            }
            let _ = api.stream_destroy(self.stream);
        }
    }
}
