//! One stream of a lane: marks groups of work and sees them end, in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rankwire_core::{Fault, Token};

use super::api::{Api, Current, EVENT_WITHOUT_TIMING};
use super::context::{Context, create_stream};
use super::kernels::Signal;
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
    /// Without one, kernels cannot set the flag themselves.
    counter: Option<u32>,
    groups: VecDeque<Group>,
    /// The jobs of all `groups`.
    tokens: VecDeque<Token>,
    spare_events: Vec<usize>,
    fruitless_polls: u32,
    waiting_since: Option<Instant>,
    ended_groups: u64,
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
            counter: context.kernels.take_counter(),
            groups: VecDeque::new(),
            tokens: VecDeque::new(),
            spare_events: Vec::new(),
            fruitless_polls: 0,
            waiting_since: None,
            ended_groups: 0,
        })
    }

    /// The numbers of the groups that have not ended. The next group gets the one after them.
    pub fn running(&self) -> Range<u64> {
        self.ended_groups..self.ended_groups + self.groups.len() as u64
    }

    /// Opens a group. Returns the stream, and the signal for a kernel that is its last work.
    /// The context is current.
    pub fn begin(&mut self) -> ((&'static Api, usize), Option<Signal>) {
        self.mark_last_group();
        let (flag, value) = (self.flag.device, self.last_value.wrapping_add(1));
        let signal = self.counter.map(|counter| Signal::new(flag, value, counter));
        ((self.context.api, self.stream), signal)
    }

    /// Closes a group whose last work is a kernel that was given `begin`'s signal.
    ///
    /// # Safety
    /// The context is current.
    pub unsafe fn end_launch(&mut self, tokens: &[Token]) {
        match self.counter {
            Some(_) => self.push(tokens, Ok(()), true),
            // SAFETY: the context is current.
            None => unsafe { self.end(tokens, Ok(()), true) },
        }
    }

    /// Closes a group that carries out the jobs named by `tokens`. Even a failed one is waited
    /// for, since some of its work may be running.
    ///
    /// # Safety
    /// The context is current.
    pub unsafe fn end(&mut self, tokens: &[Token], result: Result<(), Fault>, with_flag: bool) {
        let (api, value) = (self.context.api, self.last_value.wrapping_add(1));
        // SAFETY: the stream is ours, and `new`'s caller vouches for the flag.
        let write = || unsafe { api.stream_write(self.stream, self.flag.device, value, 0) };
        let flagged = with_flag && write().is_ok();
        self.push(tokens, result, flagged);
    }

    fn push(&mut self, tokens: &[Token], result: Result<(), Fault>, flagged: bool) {
        self.last_value = self.last_value.wrapping_add(flagged.into());
        let mark = if flagged { Mark::Flag(self.last_value) } else { Mark::Idle };
        self.groups.push_back(Group { mark, jobs: tokens.len(), result });
        self.tokens.extend(tokens);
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
            self.ended_groups += 1;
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
        if let Some(counter) = self.counter {
            self.context.kernels.return_counter(counter);
        }
    }
}
