//! Runs the jobs that start together as one batch.

use std::collections::VecDeque;
use std::sync::Arc;

use gpu_attr::Backend;
use gpu_attr::level_zero::platform;
use level_zero_sys::ZE_RESULT_SUCCESS;
use rankwire_core::Fault;

use super::batch::Batch;
use super::fault;
use super::gpu::ZeGpu;
use crate::backend::{End, Ended, Gpu, Job, Lane};

pub(super) struct ZeLane {
    /// Oldest first. Dropping a batch waits for it.
    running: VecDeque<(Batch, Ended)>,
    spare_lists: Vec<Ended>,
    failed: Ended,
    /// By ordinal: whether our device can access that one's memory.
    reachable: Vec<bool>,
    submissions: u64,
    gpu: Arc<ZeGpu>,
}

impl ZeLane {
    pub fn new(gpu: Arc<ZeGpu>) -> Result<Self, Fault> {
        let devices = platform().map_err(fault)?.devices.iter().zip(0..);
        let reachable = devices.map(|(peer, ordinal)| {
            let mut can = 0;
            ordinal == gpu.ordinal() || {
                // SAFETY: both devices are the loader's.
                let code =
                    unsafe { (gpu.ze.zeDeviceCanAccessPeer)(gpu.device, peer.handle, &mut can) };
                code == ZE_RESULT_SUCCESS && can != 0
            }
        });
        let reachable = reachable.collect();
        let (running, spare_lists, failed) = Default::default();
        Ok(Self { running, spare_lists, failed, reachable, submissions: 0, gpu })
    }
}

impl Lane for ZeLane {
    fn reaches(&self, End { attributes, .. }: &End) -> bool {
        let is_reachable = |ordinal: u32| self.reachable.get(ordinal as usize) == Some(&true);
        !attributes.is_device()
            || attributes.backend() == Some(Backend::LevelZero)
                && attributes.context() == self.gpu.context()
                && attributes.device().is_none_or(is_reachable)
    }

    unsafe fn start(&mut self, jobs: &mut [Job]) {
        let mut batch = match Batch::take(&self.gpu) {
            Ok(batch) => batch,
            Err(fault) => {
                return self.failed.extend(jobs.iter().map(|job| (job.token, Err(fault.clone()))));
            }
        };
        let mut listed = self.spare_lists.pop().unwrap_or_default();
        for job in jobs {
            // SAFETY: the caller lends the ranges until the job is reported or the lane dropped.
            match unsafe { batch.copy_rect(&job.rect) } {
                Err(fault) if job.rect.height == 1 => self.failed.push((job.token, Err(fault))),
                // The first rows of a refused rectangle may be in the batch.
                result => listed.push((job.token, result)),
            }
        }
        if listed.is_empty() {
            return;
        }
        self.submissions += 1;
        match batch.submit() {
            Ok(()) => self.running.push_back((batch, listed)),
            Err(fault) => {
                self.failed.extend(listed.iter().map(|&(token, _)| (token, Err(fault.clone()))))
            }
        }
    }

    fn poll(&mut self, ended: &mut Ended) {
        ended.append(&mut self.failed);
        // One queue ends its batches in order, so only the oldest is asked.
        while let Some(result) = self.running.front_mut().and_then(|(batch, _)| batch.test())
            && let Some((_, mut listed)) = self.running.pop_front()
        {
            ended.extend(listed.drain(..).map(|(token, own)| (token, own.and(result.clone()))));
            self.spare_lists.push(listed);
        }
    }

    fn driver_calls(&self) -> u64 {
        self.submissions
    }

    fn prepare(&mut self) {
        // A failure comes up again, and is reported, with the first copy.
        drop(Batch::take(&self.gpu));
    }

    fn is_lost(&self) -> bool {
        self.gpu.registered.strong_count() == 0
    }
}
