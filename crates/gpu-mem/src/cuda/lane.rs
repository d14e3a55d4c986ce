//! Copies in one CUDA context: sorts jobs by direction, merges neighbours and queues groups.

use std::sync::Arc;

use gpu_attr::Backend;
use rankwire_core::{Fault, Token};

use super::api::{PORTABLE_AND_MAPPED, Status};
use super::context::Context;
use super::kernel::Loader;
use super::method::{MAX_RUNS, Run, Way, choose, goes_alone};
use super::queue::{Flag, Queue};
use crate::backend::{End, Ended, Job, Lane};
use crate::pages::Pages;
use crate::strided::Rect;

/// Bytes between the queues' flags, so that each has a cache line.
const FLAG_SPACING: usize = 128;

/// Host ranges that the driver has pinned, unpinned on drop.
struct Pins {
    context: Arc<Context>,
    /// Where each starts, in order, and whether it was we who pinned it.
    starts: Vec<(usize, bool)>,
}

impl Pins {
    fn find(&self, address: usize) -> Result<usize, usize> {
        self.starts.binary_search_by_key(&address, |&(start, _)| start)
    }

    /// # Safety
    /// The range stays mapped until it is removed or `self` is dropped.
    unsafe fn add(&mut self, address: usize, len: usize) -> Result<(), Fault> {
        let _current = self.context.enter()?;
        // SAFETY: the context is current, and the caller keeps the range mapped.
        let status = unsafe { self.context.api.host_register(address, len, PORTABLE_AND_MAPPED) };
        // Another lane's pin is portable, and so serves this one too.
        if status != Status::ALREADY_REGISTERED {
            status.check("pin host memory")?;
        }
        match self.find(address) {
            Ok(at) => self.starts[at].1 |= status.is_ok(),
            Err(at) => self.starts.insert(at, (address, status.is_ok())),
        }
        Ok(())
    }

    fn remove(&mut self, address: usize) {
        let ours = self.find(address).is_ok_and(|at| self.starts.remove(at).1);
        if ours && let Ok(_current) = self.context.enter() {
            // SAFETY: we pinned the range in this context, and no copy is using it.
            let _ = unsafe { self.context.api.host_unregister(address) };
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        while let Some(&(address, _)) = self.starts.last() {
            self.remove(address);
        }
    }
}

pub(super) struct CudaLane {
    // Fields drop in order: the queues wait for the GPU, then what it used is given back.
    downloads: Queue,
    uploads: Queue,
    device_copies: Queue,
    loader: Loader,
    pins: Pins,
    _flags: Pages,
    context: Arc<Context>,
    /// The group being gathered.
    runs: Vec<Run>,
    tokens: Vec<Token>,
    /// Jobs that never reached a queue.
    failed: Ended,
}

impl CudaLane {
    pub fn new(context: Arc<Context>) -> Result<Self, Fault> {
        let current = context.enter()?;
        let flags = Pages::new(3 * FLAG_SPACING)?;
        let mut pins = Pins { context: context.clone(), starts: Vec::new() };
        let (host, mut device) = (flags.address(), 0);
        // SAFETY: the flags outlive the pins, here and in the lane, and the output is ours.
        unsafe {
            pins.add(host, flags.len())?;
            context.api.host_device_pointer(&mut device, host, 0).check("map host memory")?;
        }
        let queue = |index: usize| {
            let offset = index * FLAG_SPACING;
            let flag = Flag { host: host + offset, device: device + offset };
            // SAFETY: each queue gets its own zeroed word, which is unpinned after it has dropped.
            unsafe { Queue::new(&context, &current, flag) }
        };
        Ok(Self {
            downloads: queue(0)?,
            uploads: queue(1)?,
            device_copies: queue(2)?,
            loader: Loader::default(),
            pins,
            _flags: flags,
            context,
            runs: Vec::with_capacity(MAX_RUNS),
            tokens: Vec::new(),
            failed: Vec::new(),
        })
    }

    fn way(&self, job: &Job) -> Way {
        let is_local = |end: &End| match end.attributes.context() {
            0 => end.attributes.device() == Some(self.context.device as u32),
            context => context == self.context.handle,
        };
        if !job.to.attributes.is_device() {
            Way::Download
        } else if !job.from.attributes.is_device() {
            Way::Upload
        } else if is_local(&job.to) && is_local(&job.from) {
            Way::Local
        } else {
            Way::Foreign
        }
    }

    /// Adds a job to the group, as part of the last run if it continues that.
    fn gather(&mut self, job: &Job, Rect { to, from, width: len, .. }: Rect) {
        // The driver refuses a copy that crosses from one allocation or pinned range to the next.
        match self.runs.last_mut() {
            Some(last)
                if (last.to + last.len, last.from + last.len) == (to, from)
                    && to != job.to.base()
                    && from != job.from.base() =>
            {
                last.len += len;
            }
            _ => self.runs.push(Run { to, from, len }),
        }
    }

    /// Queues the gathered group, if there is one.
    ///
    /// # Safety
    /// The context is current, and the group holds jobs given to `start` that all go `way`.
    unsafe fn submit(&mut self, way: Way) {
        let Some(shortest) = self.runs.iter().map(|run| run.len).min() else { return };
        let (queue, kernel) = match way {
            Way::Download => (&mut self.downloads, None),
            Way::Upload => (&mut self.uploads, None),
            Way::Local => (&mut self.device_copies, self.loader.kernel()),
            Way::Foreign => (&mut self.device_copies, None),
        };
        let choice = choose(way, self.runs.len(), shortest, kernel.is_some());
        // SAFETY: `choose` picks rows only for uploads, and only local runs get the kernel.
        unsafe { queue.submit(&self.runs, &self.tokens, choice, kernel) };
        self.runs.clear();
        self.tokens.clear();
    }
}

impl Lane for CudaLane {
    fn reaches(&self, end: &End) -> bool {
        // The driver takes pageable memory too, but then waits for the copy.
        end.pinned.is_some() || end.attributes.backend() == Some(Backend::Cuda)
    }

    unsafe fn start(&mut self, jobs: &mut [Job]) {
        let _current = match self.context.reenter() {
            Ok(current) => current,
            Err(fault) => {
                return self.failed.extend(jobs.iter().map(|job| (job.token, Err(fault.clone()))));
            }
        };
        let mut wants_kernel = false;
        for way in [Way::Local, Way::Upload, Way::Download, Way::Foreign] {
            for job in jobs.iter() {
                if self.way(job) != way {
                    continue;
                }
                let alone = goes_alone(way, job.rect.len());
                wants_kernel |= way == Way::Local && !alone;
                for row in job.rect.rows() {
                    if alone || self.runs.len() == MAX_RUNS {
                        // SAFETY: the context is current, and all that was gathered goes this way.
                        unsafe { self.submit(way) };
                    }
                    self.gather(job, row);
                }
                self.tokens.push(job.token);
                if alone {
                    // SAFETY: as above.
                    unsafe { self.submit(way) };
                }
            }
            // SAFETY: as above.
            unsafe { self.submit(way) };
        }
        // Last, so that these copies are on their way whatever the loading waits for.
        if wants_kernel {
            self.loader.start_if_quiet(&self.context);
        }
    }

    fn poll(&mut self, ended: &mut Ended) {
        self.device_copies.poll(ended);
        self.uploads.poll(ended);
        self.downloads.poll(ended);
        if !self.failed.is_empty() {
            ended.append(&mut self.failed);
        }
    }

    fn driver_calls(&self) -> u64 {
        self.downloads.driver_calls + self.uploads.driver_calls + self.device_copies.driver_calls
    }

    fn prepare(&mut self) {
        self.loader.load_now(&self.context);
    }

    unsafe fn pin(&mut self, address: usize, len: usize) -> Result<(), Fault> {
        // SAFETY: the caller's promise is the one that `add` asks for.
        unsafe { self.pins.add(address, len) }
    }

    fn unpin(&mut self, address: usize) {
        self.pins.remove(address);
    }

    fn is_lost(&self) -> bool {
        self.context.is_lost()
    }
}

impl Drop for CudaLane {
    fn drop(&mut self) {
        self.loader.join();
    }
}
