//! The CUDA backend.

mod api;
mod context;
pub(crate) mod direct;
mod fence;
mod imported;
mod ipc;
mod kernels;
mod lane;
mod memcpy;
mod memory;
mod method;
mod packer;
mod pins;
pub(crate) mod pool;
mod queue;
pub(crate) mod stream;
mod stream_kernel;
mod stream_pages;
pub(crate) mod turns;
mod virtual_memory;

use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use gpu_attr::{Attributes, Backend, MemoryKind};
use rankwire_core::Fault;

use self::api::{Api, api};
use self::context::{Context, Stream};
pub use self::fence::Fence;
use crate::backend::{Driver, Gpu, Lane, Memory, Ticket};
use crate::stream::Commands;
use crate::{Device, Refusal, Uuid};

/// The backend's entry points.
pub(crate) struct Cuda;

/// Starts the driver, which makes no context, and counts its devices.
fn start() -> Result<(&'static Api, u32), Fault> {
    let (api, mut count) = (api()?, 0);
    // SAFETY: starting the driver again is harmless, and the output is ours.
    unsafe {
        api.init(0).check("start")?;
        api.device_count(&mut count).check("count devices")?;
    }
    Ok((api, count as u32))
}

/// Loads the library's kernels into this thread's CUDA context, if it has one. That waits for the
/// context's kernels, but unlike a later look for an idle moment it cannot spoil a capture.
pub fn load_kernels_in_current_context() {
    let (Some(api), mut handle) = (gpu_attr::cuda::library().and_then(|_| api().ok()), 0) else {
        return;
    };
    // SAFETY: the output is ours, and a current context is live. The driver need not have started.
    unsafe {
        if api.context_current(&mut handle).is_ok() && handle != 0 {
            Context::of_handle(api, handle).iter().for_each(|context| context.load_kernels());
        }
    }
}

impl Driver for Cuda {
    fn names(&self) -> Vec<String> {
        let Ok((api, count)) = start() else { return Vec::new() };
        let name = |ordinal| {
            let (mut device, mut name) = (0, [0; 256]);
            // SAFETY: the outputs are ours, and the last byte stays 0. A failure leaves no name.
            unsafe {
                let _ = api.device_get(&mut device, ordinal);
                let _ = api.device_name(name.as_mut_ptr(), 255, device);
            }
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
        };
        (0..count as i32).map(name).collect()
    }

    fn open(&self, ordinal: u32) -> Result<Arc<dyn Gpu>, Fault> {
        let (api, count) = start()?;
        if ordinal >= count {
            return Err(Fault::Gpu(format!(
                "there is no CUDA device {ordinal}: this process sees {count}; \
                 check CUDA_VISIBLE_DEVICES"
            )));
        }
        let mut device = 0;
        // SAFETY: the output is ours.
        unsafe { api.device_get(&mut device, ordinal as i32) }.check("find a device")?;
        Ok(Context::primary(api, device)?)
    }

    fn owner(&self, memory: &Attributes) -> Result<Arc<dyn Gpu>, Fault> {
        Ok(Context::of(api()?, memory)?)
    }

    fn new_stream(&self, device: &Device) -> Result<Box<dyn Commands>, Fault> {
        Ok(Box::new(stream::CudaStream::new(device)?))
    }

    fn trim_relays(&self) {
        stream::trim();
    }
}

impl Gpu for Context {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn ordinal(&self) -> u32 {
        self.device as u32
    }

    fn context(&self) -> usize {
        self.handle
    }

    fn handle(&self) -> usize {
        self.device as usize
    }

    fn uuid(&self) -> Uuid {
        self.uuid
    }

    fn synchronize(&self) -> Result<(), Fault> {
        let _current = self.enter()?;
        // SAFETY: the context is current.
        unsafe { self.api.context_synchronize() }.check("finish queued work")
    }

    fn free_memory(&self) -> Option<usize> {
        let _current = self.enter().ok()?;
        let mut free = 0;
        // SAFETY: the context is current and the outputs are ours.
        unsafe { self.api.memory_info(&mut free, &mut 0) }.is_ok().then_some(free)
    }

    fn allocate(self: Arc<Self>, kind: MemoryKind, len: usize) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(memory::allocate(self, kind, len)?))
    }

    fn allocate_scratch(self: Arc<Self>, len: usize) -> Result<Box<dyn Memory>, Fault> {
        Ok(Box::new(memory::allocate_scratch(self, len)?))
    }

    unsafe fn copy_now(&self, to: usize, from: usize, len: usize) -> Result<(), Fault> {
        let current = self.enter()?;
        let stream = Stream::new(self.api, &current)?;
        // SAFETY: the caller vouches for the ranges, and we wait for the copy.
        unsafe { self.api.copy(to, from, len, stream.handle) }.check("copy")?;
        stream.synchronize()
    }

    fn load_kernels(&self) {
        self.kernels.copy.load(self);
        self.kernels.reduce.load(self);
    }

    fn lane(self: Arc<Self>) -> Result<Box<dyn Lane>, Fault> {
        Ok(Box::new(lane::CudaLane::new(self)?))
    }

    fn export(&self, memory: &Attributes) -> Result<(Ticket, Option<OwnedFd>), Refusal> {
        ipc::export(self, memory)
    }

    unsafe fn map(
        self: Arc<Self>,
        ticket: &Ticket,
        len: usize,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Box<dyn Memory>, Refusal> {
        ipc::map(self, ticket, len, fd)
    }
}
