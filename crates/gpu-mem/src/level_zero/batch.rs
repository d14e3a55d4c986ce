//! Command lists that are filled, submitted in one call, and used again.
//!
//! A fence marks the end: unlike an event, it also says that the list may be reset. Queues and
//! idle lists hang on the context's registration, so they are destroyed before the context is.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpu_attr::level_zero::Context;
use level_zero_sys::*;
use rankwire_core::Fault;

use super::gpu::ZeGpu;
use super::{check, fault};
use crate::strided::Rect;

/// The idle lists kept per queue.
const MOST_IDLE: usize = 64;

/// A context's queues, by device.
type Queues = Mutex<BTreeMap<usize, Queue>>;

struct Queue {
    ze: &'static Loader,
    handle: ze_command_queue_handle_t,
    group: u32,
    idle: Vec<List>,
}

// SAFETY: a queue may be used from any thread, and `Queues` lets in one at a time.
unsafe impl Send for Queue {}

impl Queue {
    fn new(gpu: &ZeGpu) -> Result<Self, Fault> {
        let (ze, group, mut handle) = (gpu.ze, copy_group(gpu)?, null_mut());
        let wanted = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal: group,
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..Default::default()
        };
        // SAFETY: the caller holds the context.
        let code =
            unsafe { (ze.zeCommandQueueCreate)(gpu.context, gpu.device, &wanted, &mut handle) };
        check("zeCommandQueueCreate", code)?;
        Ok(Self { ze, handle, group, idle: Vec::new() })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.idle.clear();
        // SAFETY: every batch holds the context, so none is left to use the queue.
        unsafe { (self.ze.zeCommandQueueDestroy)(self.handle) };
    }
}

/// Prefers an engine that only copies, since the user's kernels cannot hold that up.
fn copy_group(gpu: &ZeGpu) -> Result<u32, Fault> {
    let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
    let mut groups = [ze_command_queue_group_properties_t { stype, ..Default::default() }; 16];
    let (get, mut count) = (gpu.ze.zeDeviceGetCommandQueueGroupProperties, groups.len() as u32);
    // SAFETY: there is room for `count` groups.
    let code = unsafe { get(gpu.device, &mut count, groups.as_mut_ptr()) };
    check("zeDeviceGetCommandQueueGroupProperties", code)?;
    let copying = (0..count)
        .zip(groups)
        .filter(|(_, group)| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY != 0);
    let best =
        copying.min_by_key(|(_, group)| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE);
    best.map(|(ordinal, _)| ordinal).ok_or_else(|| fault("the Level Zero device cannot copy"))
}

#[derive(Clone, Copy)]
struct Handles {
    list: ze_command_list_handle_t,
    fence: ze_fence_handle_t,
}

/// Owns a command list and its fence.
struct List(&'static Loader, Handles);

impl List {
    fn new(gpu: &ZeGpu, queue: &Queue) -> Result<Self, Fault> {
        let ze = gpu.ze;
        let list = ze_command_list_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
            commandQueueGroupOrdinal: queue.group,
            ..Default::default()
        };
        let fence = ze_fence_desc_t { stype: ZE_STRUCTURE_TYPE_FENCE_DESC, ..Default::default() };
        let mut made = Self(ze, Handles { list: null_mut(), fence: null_mut() });
        // SAFETY: the caller holds the context and the queue.
        unsafe {
            let code = (ze.zeCommandListCreate)(gpu.context, gpu.device, &list, &mut made.1.list);
            check("zeCommandListCreate", code)?;
            check("zeFenceCreate", (ze.zeFenceCreate)(queue.handle, &fence, &mut made.1.fence))?;
        }
        Ok(made)
    }
}

impl Drop for List {
    fn drop(&mut self) {
        let Self(ze, Handles { list, fence }) = *self;
        // SAFETY: both are ours, and the device has let go of them.
        unsafe {
            if !fence.is_null() {
                (ze.zeFenceDestroy)(fence);
            }
            if !list.is_null() {
                (ze.zeCommandListDestroy)(list);
            }
        }
    }
}

/// Commands that start together and run in any order. Dropping it waits until they have ended.
pub(super) struct Batch {
    ze: &'static Loader,
    handles: Handles,
    /// Taken on drop.
    owner: Option<List>,
    queue: ze_command_queue_handle_t,
    device: usize,
    is_running: bool,
    context: Arc<Context>,
}

// SAFETY: a list and its fence may be used from any one thread at a time.
unsafe impl Send for Batch {}

fn queues(context: &Context) -> MutexGuard<'_, BTreeMap<usize, Queue>> {
    let queues = context.attachment::<Queues>().expect("only this module attaches to a context");
    queues.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

impl Batch {
    /// An empty batch.
    pub fn take(gpu: &ZeGpu) -> Result<Self, Fault> {
        use std::collections::btree_map::Entry;
        let (context, device) = (gpu.hold()?, gpu.device.addr());
        let mut queues = queues(&context);
        let queue = match queues.entry(device) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Queue::new(gpu)?),
        };
        let list = queue.idle.pop().map_or_else(|| List::new(gpu, queue), Ok)?;
        let (ze, handles, queue) = (gpu.ze, list.1, queue.handle);
        drop(queues);
        Ok(Self { ze, handles, owner: Some(list), queue, device, is_running: false, context })
    }

    /// # Safety
    /// The ranges stay allocated until the batch has ended or been dropped.
    pub unsafe fn copy(&mut self, to: usize, from: usize, len: usize) -> Result<(), Fault> {
        let (append, list) = (self.ze.zeCommandListAppendMemoryCopy, self.handles.list);
        // SAFETY: the list is ours, and the caller lends the ranges.
        let code =
            unsafe { append(list, pointer(to), pointer(from), len, null_mut(), 0, null_mut()) };
        check("zeCommandListAppendMemoryCopy", code)
    }

    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<(), Fault> {
        // Regions are measured in 32 bits, and drivers multiply in as few.
        let most_rows = (u32::MAX as usize / rect.to_pitch.max(rect.from_pitch)).max(1);
        let (append, list) = (self.ze.zeCommandListAppendMemoryCopyRegion, self.handles.list);
        let (to_pitch, from_pitch) = (rect.to_pitch as u32, rect.from_pitch as u32);
        for first in (0..rect.height).step_by(most_rows) {
            let Rect { to, from, width, .. } = rect.row(first);
            let height = most_rows.min(rect.height - first) as u32;
            if height == 1 {
                // SAFETY: the caller lends the rows.
                unsafe { self.copy(to, from, width) }?;
                continue;
            }
            let region = &ze_copy_region_t { width: width as u32, height, ..Default::default() };
            let (to, from, signal, waits) = (pointer(to), pointer(from), null_mut(), null_mut());
            // SAFETY: the list is ours, and the caller lends the rows.
            let code = unsafe {
                append(list, to, region, to_pitch, 0, from, region, from_pitch, 0, signal, 0, waits)
            };
            check("zeCommandListAppendMemoryCopyRegion", code)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn zero(&mut self, to: usize, len: usize) -> Result<(), Fault> {
        static ZERO: u8 = 0;
        let (append, list) = (self.ze.zeCommandListAppendMemoryFill, self.handles.list);
        let pattern = (&raw const ZERO).cast();
        // SAFETY: the list is ours, and the caller lends the range.
        let code = unsafe { append(list, pointer(to), pattern, 1, len, null_mut(), 0, null_mut()) };
        check("zeCommandListAppendMemoryFill", code)
    }

    pub fn submit(&mut self) -> Result<(), Fault> {
        let (ze, Handles { mut list, fence }) = (self.ze, self.handles);
        // SAFETY: the list is ours, and the lock keeps other threads from the queue.
        unsafe {
            check("zeCommandListClose", (ze.zeCommandListClose)(list))?;
            let _alone = queues(&self.context);
            let code = (ze.zeCommandQueueExecuteCommandLists)(self.queue, 1, &mut list, fence);
            check("zeCommandQueueExecuteCommandLists", code)?;
        }
        self.is_running = true;
        Ok(())
    }

    /// How a submitted batch ended, if it has.
    pub fn test(&mut self) -> Option<Result<(), Fault>> {
        // SAFETY: the fence is ours.
        let code = unsafe { (self.ze.zeFenceQueryStatus)(self.handles.fence) };
        self.is_running = code == ZE_RESULT_NOT_READY;
        (!self.is_running).then(|| check("zeFenceQueryStatus", code))
    }

    /// Submits and waits.
    pub fn run(mut self) -> Result<(), Fault> {
        self.submit()?;
        self.wait()
    }

    /// Waits for everything submitted to this batch's queue.
    pub fn drain_queue(self) -> Result<(), Fault> {
        // SAFETY: we hold the context, and any threads may wait on a queue at once.
        let code = unsafe { (self.ze.zeCommandQueueSynchronize)(self.queue, u64::MAX) };
        check("zeCommandQueueSynchronize", code)
    }

    fn wait(&mut self) -> Result<(), Fault> {
        if !std::mem::take(&mut self.is_running) {
            return Ok(());
        }
        // SAFETY: the fence is ours, and was submitted.
        let code = unsafe { (self.ze.zeFenceHostSynchronize)(self.handles.fence, u64::MAX) };
        check("zeFenceHostSynchronize", code)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let (ze, Handles { list, fence }) = (self.ze, self.handles);
        let is_reusable = self.wait().is_ok() && {
            // SAFETY: both are ours, and the device has let go of them.
            let codes = unsafe { [(ze.zeCommandListReset)(list), (ze.zeFenceReset)(fence)] };
            codes == [ZE_RESULT_SUCCESS; 2]
        };
        let owner = self.owner.take().filter(|_| is_reusable);
        if let Some(queue) = queues(&self.context).get_mut(&self.device) {
            queue.idle.extend(owner.filter(|_| queue.idle.len() < MOST_IDLE));
        }
    }
}
