//! One HIP device, and making it the thread's current one.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use gpu_attr::{Attributes, Backend, MemoryKind};
use hip_sys::*;
use rankwire_core::Fault;

use super::kernel::Kernel;
use super::lane::HipLane;
use super::queue::{Queue, copy_rect};
use super::{check, memory, start};
use crate::backend::{Gpu, Lane, Memory, Ticket};
use crate::{Rect, Refusal, Uuid};

pub(super) struct HipGpu {
    pub hip: &'static Runtime,
    /// Streams that no [`Queue`] is using.
    pub idle_streams: Mutex<Vec<usize>>,
    kernel: OnceLock<Option<Kernel>>,
    ordinal: c_int,
    uuid: Uuid,
}

impl HipGpu {
    /// Each device is opened once, and kept for the life of the process.
    pub fn open(ordinal: u32) -> Result<Arc<Self>, Fault> {
        static OPEN: Mutex<BTreeMap<u32, Arc<HipGpu>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let (hip, count) = start()?;
        let number = c_int::try_from(ordinal).ok().filter(|&number| number < count);
        let number = number.ok_or_else(|| {
            Fault::Gpu(format!(
                "there is no HIP device {ordinal}: this process sees {count}; \
                 check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES"
            ))
        })?;
        let gpu = Self {
            hip,
            idle_streams: Mutex::default(),
            kernel: OnceLock::new(),
            ordinal: number,
            uuid: identify(hip, number)?,
        };
        Ok(open.entry(ordinal).or_insert(Arc::new(gpu)).clone())
    }

    /// The copy kernel, which the first call compiles.
    pub fn kernel(&self) -> Option<&Kernel> {
        let warn = |fault: &Fault| tracing::warn!("layouts on this GPU will be slower: {fault}");
        self.kernel.get_or_init(|| Kernel::load(self).inspect_err(warn).ok()).as_ref()
    }

    pub fn enter(&self) -> Result<Current, Fault> {
        let hip = self.hip;
        let (mut before, mut capture_mode) = (0, hipStreamCaptureModeRelaxed);
        // SAFETY: the outputs are ours, and dropping the result undoes both changes.
        unsafe {
            check(hip, "find the current device", (hip.hipGetDevice)(&mut before))?;
            if before != self.ordinal {
                check(hip, "make a device current", (hip.hipSetDevice)(self.ordinal))?;
            }
            (hip.hipThreadExchangeStreamCaptureMode)(&mut capture_mode);
        }
        let before = (before != self.ordinal).then_some(before);
        Ok(Current { hip, before, capture_mode, on_this_thread: PhantomData })
    }

    /// Makes one call with this device current.
    pub fn call(&self, action: &str, call: impl FnOnce(&Runtime) -> Status) -> Result<(), Fault> {
        let _current = self.enter()?;
        check(self.hip, action, call(self.hip))
    }
}

/// GPUs without a serial number all have one UUID, so the PCI address is mixed in.
fn identify(hip: &Runtime, ordinal: c_int) -> Result<Uuid, Fault> {
    let (mut uuid, mut address) = ([0; 16], [0; 16]);
    // SAFETY: the outputs are ours, and have the room that the calls are told of.
    unsafe {
        check(hip, "identify a device", (hip.hipDeviceGetUuid)(&mut uuid, ordinal))?;
        check(
            hip,
            "locate a device",
            (hip.hipDeviceGetPCIBusId)(address.as_mut_ptr(), 16, ordinal),
        )?;
    }
    Ok(Uuid(std::array::from_fn(|index| uuid[index] ^ address[index])))
}

/// While this lives, a device is current on this thread, and our calls cannot spoil a stream
/// capture that some thread has begun.
pub(super) struct Current {
    pub hip: &'static Runtime,
    before: Option<c_int>,
    capture_mode: c_uint,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            (self.hip.hipThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            if let Some(before) = self.before {
                (self.hip.hipSetDevice)(before);
            }
        }
    }
}

impl Gpu for HipGpu {
    fn backend(&self) -> Backend {
        Backend::Hip
    }

    fn ordinal(&self) -> u32 {
        self.ordinal as u32
    }

    fn context(&self) -> usize {
        gpu_attr::hip::context_of(self.ordinal())
    }

    fn handle(&self) -> usize {
        self.ordinal as usize
    }

    fn uuid(&self) -> Uuid {
        self.uuid
    }

    fn synchronize(&self) -> Result<(), Fault> {
        // SAFETY: it takes no arguments.
        self.call("finish queued work", |hip| unsafe { (hip.hipDeviceSynchronize)() })
    }

    fn free_memory(&self) -> Option<usize> {
        let mut free = 0;
        // SAFETY: the outputs are ours.
        let asked =
            self.call("measure memory", |hip| unsafe { (hip.hipMemGetInfo)(&mut free, &mut 0) });
        asked.ok().map(|()| free)
    }

    fn allocate(self: Arc<Self>, kind: MemoryKind, len: usize) -> Result<Box<dyn Memory>, Fault> {
        let memory = memory::allocate(self.clone(), kind, len)?;
        let queue = Queue::take(self.clone())?;
        // SAFETY: the memory is new, and outlives the queue's work.
        self.call("zero new memory", |hip| unsafe {
            (hip.hipMemsetAsync)(memory.address(), 0, len, queue.stream)
        })?;
        queue.synchronize()?;
        Ok(Box::new(memory))
    }

    fn allocate_scratch(self: Arc<Self>, len: usize) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(memory::allocate(self, MemoryKind::HipDevice, len)?))
    }

    unsafe fn copy_now(&self, to: usize, from: usize, len: usize) -> Result<(), Fault> {
        let queue = Queue::take(Self::open(self.ordinal())?)?;
        // SAFETY: the caller lends both ranges, and we wait for the copy.
        unsafe { copy_rect(&self.enter()?, queue.stream, &Rect::line(to, from, len), &mut 0) }?;
        queue.synchronize()
    }

    fn load_kernels(&self) {
        self.kernel();
    }

    fn lane(self: Arc<Self>) -> Result<Box<dyn Lane>, Fault> {
        Ok(Box::new(HipLane::new(self)?))
    }

    fn export(&self, memory: &Attributes) -> Result<(Ticket, Option<OwnedFd>), Refusal> {
        memory::export(self, memory).map(|ticket| (ticket, None))
    }

    unsafe fn map(
        self: Arc<Self>,
        ticket: &Ticket,
        len: usize,
        _fd: Option<BorrowedFd<'_>>,
    ) -> Result<Box<dyn Memory>, Refusal> {
        // SAFETY: the caller's promise is the one that `map` asks for.
        Ok(Box::new(unsafe { memory::map(self, ticket, len) }?))
    }
}
