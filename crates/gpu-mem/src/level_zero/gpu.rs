//! One Level Zero device in one context.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Once, Weak};

use gpu_attr::level_zero::{Context, Registration, platform};
use gpu_attr::{Attributes, Backend, MemoryKind};
use level_zero_sys::*;
use rankwire_core::Fault;

use super::batch::Batch;
use super::lane::ZeLane;
use super::{check, fault, memory, unregistered};
use crate::backend::{Gpu, Lane, Memory, Ticket};
use crate::{Refusal, Uuid};

pub(super) struct ZeGpu {
    pub ze: &'static Loader,
    pub context: ze_context_handle_t,
    pub device: ze_device_handle_t,
    /// Weak, so that a lane does not keep queues alive in a context that the user takes back.
    pub registered: Weak<Context>,
    ordinal: u32,
    uuid: Uuid,
    _registration: Option<Registration>,
}

// SAFETY: any threads may use a context or a device at once.
unsafe impl Send for ZeGpu {}
// SAFETY: as for `Send`.
unsafe impl Sync for ZeGpu {}

impl ZeGpu {
    pub fn open(
        context: &Arc<Context>,
        device: ze_device_handle_t,
        registration: Option<Registration>,
    ) -> Result<Arc<dyn Gpu>, Fault> {
        static STARTED: Once = Once::new();
        let platform = platform().map_err(fault)?;
        STARTED.call_once(crate::exit::precede_drivers);
        let ordinal = platform.ordinal(device);
        Ok(Arc::new(Self {
            ze: platform.ze,
            context: context.handle(),
            device,
            registered: Arc::downgrade(context),
            ordinal: ordinal
                .ok_or_else(|| fault("Level Zero does not list the memory's device"))?,
            uuid: Uuid(properties(platform.ze, device)?.uuid.id),
            _registration: registration,
        }))
    }

    /// Keeps the context registered, or fails if it has been taken back.
    pub fn hold(&self) -> Result<Arc<Context>, Fault> {
        self.registered.upgrade().ok_or_else(unregistered)
    }
}

pub(super) fn properties(
    ze: &Loader,
    device: ze_device_handle_t,
) -> Result<ze_device_properties_t, Fault> {
    let mut found =
        ze_device_properties_t { stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, ..Default::default() };
    // SAFETY: the device is one that the loader listed.
    check("zeDeviceGetProperties", unsafe { (ze.zeDeviceGetProperties)(device, &mut found) })?;
    Ok(found)
}

impl Gpu for ZeGpu {
    fn backend(&self) -> Backend {
        Backend::LevelZero
    }

    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn context(&self) -> usize {
        self.context.expose_provenance()
    }

    fn handle(&self) -> usize {
        self.device.expose_provenance()
    }

    fn uuid(&self) -> Uuid {
        self.uuid
    }

    /// Level Zero cannot list a context's queues, so this sees only ours.
    fn synchronize(&self) -> Result<(), Fault> {
        Batch::take(self)?.drain_queue()
    }

    fn free_memory(&self) -> Option<usize> {
        None
    }

    fn allocate(self: Arc<Self>, kind: MemoryKind, len: usize) -> Result<Box<dyn Memory>, Fault> {
        memory::allocate(self, kind, len)
    }

    unsafe fn copy_now(&self, to: usize, from: usize, len: usize) -> Result<(), Fault> {
        let mut batch = Batch::take(self)?;
        // SAFETY: the caller lends both ranges, and `run` waits for the copy.
        unsafe { batch.copy(to, from, len) }?;
        batch.run()
    }

    fn lane(self: Arc<Self>) -> Result<Box<dyn Lane>, Fault> {
        Ok(Box::new(ZeLane::new(self)?))
    }

    fn export(&self, memory: &Attributes) -> Result<(Ticket, Option<OwnedFd>), Refusal> {
        memory::export(self, memory).map(|(ticket, fd)| (ticket, Some(fd)))
    }

    unsafe fn map(
        self: Arc<Self>,
        ticket: &Ticket,
        _len: usize,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Box<dyn Memory>, Refusal> {
        let fd =
            fd.ok_or_else(|| Refusal::new("the allocation's file descriptor did not arrive", ""))?;
        // SAFETY: the caller's promise is the one that `map` asks for.
        unsafe { memory::map(self, ticket, fd) }
    }
}
