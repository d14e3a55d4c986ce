//! The kernel that makes many small copies in one launch, where the runtime needs a call for each.

use std::ffi::CString;
use std::ptr::{null, with_exposed_provenance_mut};
use std::sync::Arc;

use gpu_attr::{MemoryKind, Placement};
use hip_sys::Runtime;
use rankwire_core::Fault;

use super::blocks::Block;
use super::check;
use super::gpu::{Current, HipGpu};
use crate::Relay;
use crate::backend::{End, Gpu, Job};

/// The most bytes for one block of threads. Longer rows are left to the runtime.
const TILE_LEN: usize = 32 << 10;
/// Fewer rows than this are left to the runtime, which costs about as much for each as a launch.
const FEWEST_ROWS: usize = 8;
const THREADS: u32 = 256;
const MOST_BLOCKS: usize = 1 << 16;

/// As in `copy.hip`.
#[repr(C)]
struct Tile {
    to: usize,
    from: usize,
    to_pitch: usize,
    from_pitch: usize,
    width: u32,
    height: u32,
}

/// The loaded kernel of one device.
pub(super) struct Kernel(usize);

impl Kernel {
    /// Compiles it, which takes some tenths of a second but waits for no GPU work.
    pub fn load(gpu: &HipGpu) -> Result<Self, Fault> {
        let source = CString::new(include_str!("copy.hip")).expect("the source is text");
        let (hip, _current) = (gpu.hip, gpu.enter()?);
        // The runtime may go on reading the code, and the module is never unloaded.
        let code = hip.compile(&source, gpu.ordinal().cast_signed()).map_err(Fault::Gpu)?.leak();
        let (mut module, mut function) = (0, 0);
        // SAFETY: the code is the compiler's, and the outputs are ours.
        unsafe {
            check(hip, "load a kernel", (hip.hipModuleLoadData)(&mut module, code.as_ptr()))?;
            let name = c"copy_tiles".as_ptr();
            check(hip, "find a kernel", (hip.hipModuleGetFunction)(&mut function, module, name))?;
        }
        Ok(Self(function))
    }

    /// Whether a kernel on `gpu` may and can make this copy.
    pub fn suits(gpu: &HipGpu, job: &Job) -> bool {
        let ends = [&job.to, &job.from].map(|end| &end.attributes);
        // Peers' memory would need peer access, and the owner of memory without an id is not sure.
        let is_reached = ends.iter().all(|memory| {
            memory.kind().placement() != Placement::Device
                || memory.device() == Some(gpu.ordinal()) && memory.id().is_some()
        });
        // Plain staging uses the copy engines, which the application's kernels cannot hold up.
        let may = job.is_layout || ends.iter().all(|memory| memory.is_device());
        is_reached && may && job.rect.width <= TILE_LEN
    }

    /// Whether jobs that it suits are enough for a launch.
    pub fn is_worth<'a>(jobs: impl Iterator<Item = &'a Job>) -> bool {
        jobs.map(|job| job.rect.height).sum::<usize>() >= FEWEST_ROWS
    }

    /// Queues the jobs. The result is their table, to be kept until the stream has run them.
    ///
    /// # Safety
    /// The kernel and the stream are those of `gpu`, which is current. It suits the jobs, whose
    /// ranges stay allocated until the stream has run them.
    pub unsafe fn launch<'a>(
        &self,
        gpu: &Arc<HipGpu>,
        current: &Current,
        stream: usize,
        jobs: impl Iterator<Item = &'a Job> + Clone,
    ) -> Result<Block, Fault> {
        let rows_per_tile = |job: &Job| TILE_LEN / job.rect.width;
        let mut count: usize =
            jobs.clone().map(|it| it.rect.height.div_ceil(rows_per_tile(it))).sum();
        let table = Block::take(gpu, count * size_of::<Tile>())?;
        let mut next = with_exposed_provenance_mut::<Tile>(table.address());
        let (hip, mut targets, mut sources) = (current.hip, Alias::default(), Alias::default());
        for job @ Job { rect, .. } in jobs {
            let to_shift = targets.shift(hip, &job.to)?;
            let from_shift = sources.shift(hip, &job.from)?;
            for first in (0..rect.height).step_by(rows_per_tile(job)) {
                let tile = Tile {
                    to: rect.row(first).to.wrapping_add(to_shift),
                    from: rect.row(first).from.wrapping_add(from_shift),
                    to_pitch: rect.to_pitch,
                    from_pitch: rect.from_pitch,
                    width: rect.width as u32,
                    height: rows_per_tile(job).min(rect.height - first) as u32,
                };
                // SAFETY: the block is ours and aligned, and has room for the tiles counted above.
                unsafe {
                    next.write(tile);
                    next = next.add(1);
                }
            }
        }
        let (mut tiles, blocks) = (table.address(), count.min(MOST_BLOCKS) as u32);
        let arguments = [(&raw mut tiles).cast(), (&raw mut count).cast()];
        // SAFETY: the arguments are the kernel's, and the caller vouches for the rest.
        let code = unsafe {
            (hip.hipModuleLaunchKernel)(
                self.0,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                arguments.as_ptr(),
                null(),
            )
        };
        check(hip, "launch a copy", code).map(|()| table)
    }
}

/// Where a kernel finds the pinned range that was last asked about.
#[derive(Default)]
struct Alias {
    on_host: usize,
    on_device: usize,
}

impl Alias {
    /// What to add to this end's addresses. Registered pages may have others on the GPU.
    fn shift(&mut self, hip: &Runtime, end: &End) -> Result<usize, Fault> {
        if end.pinned.is_none() && end.attributes.kind() != MemoryKind::HipPinned {
            return Ok(0);
        }
        if self.on_host != end.base() {
            // SAFETY: the output is ours, and the address is only looked up.
            let code = unsafe { (hip.hipHostGetDevicePointer)(&mut self.on_device, end.base(), 0) };
            check(hip, "find pinned memory", code)?;
            self.on_host = end.base();
        }
        Ok(self.on_device.wrapping_sub(self.on_host))
    }
}
