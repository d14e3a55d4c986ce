//! Copies in one CUDA context: sorts jobs by direction, merges neighbours and queues groups.

use std::sync::Arc;
use std::time::Instant;

use gpu_attr::{Backend, MemoryKind};
use rankwire_core::{Fault, Token};

use super::api::Current;
use super::context::Context;
use super::kernels::{CopyKernel, MANY_RUNS, TABLE_LEN, Tables};
use super::memcpy::Memcpy;
use super::method::{self, MAX_RUNS, MOST_ENGINE_COST, Method, Way, goes_alone, is_long_line};
use super::packer::Packer;
use super::pins::Pins;
use super::queue::{Flag, Queue};
use super::turns::{TURN, Turns};
use crate::backend::{End, Ended, Job, Lane, Reduction};
use crate::pages::Pages;
use crate::strided::Rect;

/// Bytes between the queues' flags, so that each has a cache line.
const FLAG_SPACING: usize = 128;

pub(super) struct CudaLane {
    // Fields drop in order: the queues wait for the GPU, then what it used is given back.
    downloads: Queue,
    uploads: Queue,
    /// Takes all that may need a free multiprocessor, so that staging never waits behind it.
    compute: Queue,
    packer: Packer,
    pins: Pins,
    tables: Tables,
    packer_tables: Tables,
    _flags: Pages,
    context: Arc<Context>,
    /// The way of each job being started.
    ways: Vec<Way>,
    /// The group being gathered, and the allocations that its last run lies in.
    runs: Vec<Rect>,
    bases: (usize, usize),
    tokens: Vec<Token>,
    /// Its jobs, if it is for the packer.
    packed: Vec<Job>,
    /// Jobs that never reached a queue.
    failed: Ended,
    turns: Turns<8>,
    /// When the upload that takes the compute engine began, and the number of its group.
    plain_upload: Option<(Instant, u64)>,
    driver_calls: u64,
}

impl CudaLane {
    pub fn new(context: Arc<Context>) -> Result<Self, Fault> {
        let current = context.enter()?;
        let flags = Pages::new(4 * FLAG_SPACING)?;
        let mut pins = Pins::new(context.clone());
        let (host, mut device) = (flags.address(), 0);
        // SAFETY: the flags outlive the pins, here and in the lane, and the output is ours.
        unsafe {
            pins.add(host, flags.len())?;
            context.api.host_device_pointer(&mut device, host, 0).check("map host memory")?;
        }
        let flag =
            |at: usize| Flag { host: host + at * FLAG_SPACING, device: device + at * FLAG_SPACING };
        // SAFETY: each queue gets its own zeroed words, which are unpinned after it has dropped.
        let queue = |index| unsafe { Queue::new(&context, &current, flag(index)) };
        Ok(Self {
            downloads: queue(0)?,
            uploads: queue(1)?,
            compute: queue(2)?,
            // SAFETY: as above.
            packer: unsafe { Packer::new(&context, &current, flag(3)) }?,
            packer_tables: Tables::default(),
            packed: Vec::new(),
            pins,
            tables: Tables::default(),
            _flags: flags,
            context,
            ways: Vec::new(),
            runs: Vec::with_capacity(MAX_RUNS),
            bases: (0, 0),
            tokens: Vec::new(),
            failed: Vec::new(),
            turns: Turns::default(),
            plain_upload: None,
            driver_calls: 0,
        })
    }

    /// Whether our kernels reach some GPU memory.
    fn is_local(&self, end: &End) -> bool {
        self.context.holds(&end.attributes)
    }

    /// Fills `ways`, and loads the kernel if the jobs would gain from it.
    fn route(&mut self, jobs: &[Job], current: &Current) {
        let is_staged =
            |job: &Job| job.to.attributes.is_device() != job.from.attributes.is_device();
        let layouts = jobs.iter().filter(|job| job.is_layout && is_staged(job));
        let cost: usize = layouts.map(|job| method::engine_cost(&job.rect)).sum();
        let module = &self.context.kernels.copy;
        let packs = cost > MOST_ENGINE_COST
            && self.packer.is_available()
            && module.load_if_idle(&self.context, current).is_some();

        let (mut mapped, mut wants_kernel) = (None, false);
        self.ways.clear();
        for job in jobs {
            let way = if is_staged(job) {
                let (way, gpu, host) = match job.to.attributes.is_device() {
                    true => (Way::Upload, &job.to, job.from.base()),
                    false => (Way::Download, &job.from, job.to.base()),
                };
                let is_managed = gpu.attributes.kind() == MemoryKind::CudaManaged;
                let is_packed = packs && job.is_layout && CopyKernel::takes(&job.rect);
                if (is_managed || is_packed)
                    && self.is_local(gpu)
                    && (mapped == Some(host) || self.pins.is_mapped(host))
                {
                    mapped = Some(host);
                    if is_managed { Way::Mapped } else { Way::Packed }
                } else {
                    way
                }
            } else if self.is_local(&job.to) && self.is_local(&job.from) {
                Way::Local
            } else {
                Way::Foreign
            };
            wants_kernel |= way.suits_kernel() && !is_long_line(way, &job.rect);
            self.ways.push(way);
        }
        // Before these jobs are queued, since they would keep the context busy.
        if wants_kernel {
            module.load_if_idle(&self.context, current);
        }
    }

    /// Adds a job to the group, as part of the last run if it continues that.
    fn gather(&mut self, job: &Job) {
        // The driver refuses a copy that crosses from one allocation or pinned range to the next.
        let bases = (job.to.base(), job.from.base());
        let last = self.runs.last_mut().filter(|_| bases == self.bases);
        if !last.is_some_and(|last| method::merge(last, &job.rect)) {
            self.runs.push(job.rect);
        }
        self.bases = bases;
        self.tokens.push(job.token);
    }

    /// Queues the gathered group, if there is one.
    ///
    /// # Safety
    /// The context is current, and the group holds jobs given to `start` that all go `way`.
    unsafe fn submit(&mut self, way: Way) {
        if self.runs.is_empty() {
            return;
        }
        if way == Way::Packed {
            let (jobs, tables) =
                (std::mem::take(&mut self.packed), (&mut self.packer_tables, &mut self.pins));
            // SAFETY: `route` has found the packer and the kernel fit for these jobs.
            unsafe { self.packer.launch(&mut self.runs, jobs, tables, &mut self.driver_calls) };
            self.runs.clear();
            return self.tokens.clear();
        }
        let queue = match way {
            Way::Download => &mut self.downloads,
            Way::Upload => &mut self.uploads,
            _ => &mut self.compute,
        };
        let (runs, calls) = (&mut self.runs[..], &mut self.driver_calls);
        let kernel = self.context.kernels.copy.get();
        let mut method = method::choose(way, runs, kernel.is_some());
        // Behind other copies, its time would say nothing.
        if method::is_quicker_plain(way, runs)
            && queue.running().is_empty()
            && self.turns.allows_copy()
        {
            (method, self.plain_upload) =
                (Method::Each, Some((Instant::now(), queue.running().end)));
        }
        let (stream, signal) = queue.begin();
        // SAFETY: the kernel is chosen only for runs that it takes and reaches. Tables serve one
        // queue, and drop after the pins. `start`'s caller keeps the runs allocated.
        unsafe {
            let launched = kernel.filter(|_| method == Method::Kernel).is_some_and(|kernel| {
                let is_long = runs.len() > 2 * MANY_RUNS;
                let table = is_long.then(|| self.tables.take(queue.running(), &mut self.pins));
                let signal = signal.unwrap_or_default().at_end();
                kernel.launch(stream, runs, table.flatten(), signal, calls).is_ok()
            });
            if launched {
                queue.end_launch(&self.tokens);
            } else {
                let queued = Memcpy::queue(stream, way, method, runs, calls);
                let result = queued.map_err(|status| status.fault("copy"));
                queue.end(&self.tokens, result, method::is_flagged(way, runs));
            }
        }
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
        let current = match self.context.reenter() {
            Ok(current) => current,
            Err(fault) => {
                return self.failed.extend(jobs.iter().map(|job| (job.token, Err(fault.clone()))));
            }
        };
        self.route(jobs, &current);
        let has_kernel = self.context.kernels.copy.get().is_some();
        for way in Way::ALL {
            let most_runs = if has_kernel && way.suits_kernel() { TABLE_LEN } else { MAX_RUNS };
            for (index, job) in jobs.iter().enumerate() {
                if self.ways[index] != way {
                    continue;
                }
                let alone = goes_alone(way, job.rect.len());
                if alone || self.runs.len() == most_runs {
                    // SAFETY: the context is current, and all that was gathered goes this way.
                    unsafe { self.submit(way) };
                }
                self.gather(job);
                self.packed.extend((way == Way::Packed).then_some(*job));
                if alone {
                    // SAFETY: as above.
                    unsafe { self.submit(way) };
                }
            }
            // SAFETY: as above.
            unsafe { self.submit(way) };
        }
    }

    fn can_reduce(&mut self, operand: &End) -> bool {
        let Ok(current) = self.context.reenter() else { return false };
        let is_reached = match operand.attributes.is_device() {
            true => self.is_local(operand),
            false => self.pins.is_mapped(operand.base()),
        };
        self.reaches(operand)
            && is_reached
            && self.context.kernels.reduce.load_if_idle(&self.context, &current).is_some()
    }

    unsafe fn reduce(&mut self, reduction: &Reduction, token: Token) -> Result<(), Fault> {
        let _current = self.context.reenter()?;
        let kernel = self.context.kernels.reduce.get().expect("`can_reduce` found the kernel");
        let (stream, signal) = self.compute.begin();
        // SAFETY: the context is current, and the caller vouches for the operands.
        unsafe {
            kernel.launch(stream, reduction, signal.unwrap_or_default()).check("reduce")?;
            self.compute.end_launch(&[token]);
        }
        self.driver_calls += 1;
        Ok(())
    }

    fn poll(&mut self, ended: &mut Ended) {
        let mut taken_back = self.packer.poll(ended);
        if !taken_back.is_empty() {
            taken_back.iter_mut().for_each(|job| job.is_layout = false);
            // SAFETY: the jobs have not come out of a poll, so their ranges are still allocated.
            unsafe { self.start(&mut taken_back) };
        }
        self.compute.poll(ended);
        self.uploads.poll(ended);
        let has_ended = |&mut (_, group): &mut _| group < self.uploads.running().start;
        if let Some((start, _)) = self.plain_upload.take_if(has_ended) {
            self.turns.note(start.elapsed() >= TURN);
        }
        self.downloads.poll(ended);
        if !self.failed.is_empty() {
            ended.append(&mut self.failed);
        }
    }

    fn driver_calls(&self) -> u64 {
        self.driver_calls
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
