//! Runs copies on one stream, with an event after those that start together.

use std::collections::VecDeque;
use std::sync::Arc;

use gpu_attr::Backend;
use hip_sys::*;
use rankwire_core::Fault;

use super::blocks::Block;
use super::check;
use super::gpu::HipGpu;
use super::kernel::Kernel;
use super::pins::Pin;
use super::queue::{Queue, copy_rect};
use crate::backend::{End, Ended, Job, Lane};

/// Jobs that have ended once their event has.
#[derive(Default)]
struct Batch {
    event: usize,
    jobs: Ended,
    /// What its kernel reads.
    table: Option<Block>,
}

pub(super) struct HipLane {
    queue: Queue,
    /// Oldest first.
    running: VecDeque<Batch>,
    spare: Vec<Batch>,
    ended: Ended,
    pins: Vec<Pin>,
    calls: u64,
}

impl HipLane {
    pub fn new(gpu: Arc<HipGpu>) -> Result<Self, Fault> {
        let (running, spare, ended, pins) = Default::default();
        Ok(Self { queue: Queue::take(gpu)?, running, spare, ended, pins, calls: 0 })
    }

    /// # Safety
    /// As for [`Lane::start`]. If this fails, the stream may yet run some of the jobs.
    unsafe fn submit(&mut self, jobs: &[Job]) -> Result<(), Fault> {
        let current = self.queue.gpu.enter()?;
        let (hip, stream) = (current.hip, self.queue.stream);
        let mut batch = self.spare.pop().unwrap_or_default();
        if batch.event == 0 {
            // SAFETY: the output is ours.
            let code =
                unsafe { (hip.hipEventCreateWithFlags)(&mut batch.event, hipEventDisableTiming) };
            check(hip, "create an event", code)?;
        }
        batch.jobs.clear();
        let gpu = &self.queue.gpu;
        let small = jobs.iter().filter(|job| Kernel::suits(gpu, job));
        let kernel = Kernel::is_worth(small.clone()).then(|| gpu.kernel()).flatten();
        // If the launch is refused, the runtime gets those jobs too.
        // SAFETY: the kernel suits these jobs, whose ranges the caller lends.
        batch.table = kernel.and_then(|it| unsafe { it.launch(gpu, &current, stream, small) }.ok());
        self.calls += u64::from(batch.table.is_some());
        for job in jobs {
            if batch.table.is_some() && Kernel::suits(gpu, job) {
                batch.jobs.push((job.token, Ok(())));
                continue;
            }
            // SAFETY: the caller lends the ranges until the job is reported or the lane dropped.
            let queued = unsafe { copy_rect(&current, stream, &job.rect, &mut self.calls) };
            batch.jobs.push((job.token, queued));
        }
        // SAFETY: both are ours, and of the current device.
        let recorded =
            check(hip, "record an event", unsafe { (hip.hipEventRecord)(batch.event, stream) });
        if recorded.is_ok() {
            self.running.push_back(batch)
        } else {
            self.spare.push(batch)
        }
        recorded
    }

    /// How the oldest batch ended, if it has. A stream ends its batches in order.
    fn test_oldest(&self) -> Option<Result<(), Fault>> {
        let (event, mut is_running) = (self.running.front()?.event, false);
        let result = self.queue.gpu.call("copy", |hip| {
            // SAFETY: the event is ours.
            let code = unsafe { (hip.hipEventQuery)(event) };
            is_running = code == hipErrorNotReady;
            if is_running { hipSuccess } else { code }
        });
        (!is_running).then_some(result)
    }
}

impl Lane for HipLane {
    /// The runtime copies to and from other devices by itself, through the host if it must.
    fn reaches(&self, end: &End) -> bool {
        end.pinned.is_some() || end.attributes.backend() == Some(Backend::Hip)
    }

    unsafe fn start(&mut self, jobs: &mut [Job]) {
        // SAFETY: the caller's promise, and a failure is reported only once the stream is idle.
        if let Err(fault) = unsafe { self.submit(jobs) } {
            let _ = self.queue.synchronize();
            self.ended.extend(jobs.iter().map(|job| (job.token, Err(fault.clone()))));
        }
    }

    fn poll(&mut self, ended: &mut Ended) {
        ended.append(&mut self.ended);
        while let Some(result) = self.test_oldest()
            && let Some(mut batch) = self.running.pop_front()
        {
            ended.extend(batch.jobs.drain(..).map(|(token, own)| (token, own.and(result.clone()))));
            self.spare.push(Batch { table: None, ..batch });
        }
    }

    fn driver_calls(&self) -> u64 {
        self.calls
    }

    unsafe fn pin(&mut self, address: usize, len: usize) -> Result<(), Fault> {
        if self.pins.iter().all(|pin| pin.address != address) {
            // SAFETY: the caller keeps the range mapped until we drop the pin.
            self.pins.push(unsafe { Pin::new(self.queue.gpu.clone(), address, len) }?);
        }
        Ok(())
    }

    fn unpin(&mut self, address: usize) {
        self.pins.retain(|pin| pin.address != address);
    }
}

impl Drop for HipLane {
    fn drop(&mut self) {
        let _ = self.queue.synchronize();
        for Batch { event, .. } in self.running.iter().chain(&self.spare) {
            // SAFETY: the event is ours, and the stream has passed it.
            let _ = self
                .queue
                .gpu
                .call("destroy an event", |hip| unsafe { (hip.hipEventDestroy)(*event) });
        }
    }
}
