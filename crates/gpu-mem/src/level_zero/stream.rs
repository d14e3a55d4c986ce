//! Commands on the user's immediate command list. A flag is a host-visible event.
//!
//! A list need not run its commands in order, so ours stand between barriers.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut as raw};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpu_attr::level_zero::platform;
use gpu_attr::{Attributes, Backend, MemoryKind};
use level_zero_sys::*;
use rankwire_core::Fault;

use super::direct::ZeDirect;
use super::{check, fault};
use crate::stream::{Commands, own};
use crate::{Allocation, Device, Direct, Flag, Rect, Relay};

struct Event {
    ze: &'static Loader,
    pool: usize,
    handle: usize,
    _device: Device,
}

impl Flag for Event {
    fn is_set(&self) -> Result<bool, Fault> {
        // SAFETY: the event is ours.
        match unsafe { (self.ze.zeEventQueryStatus)(raw(self.handle)) } {
            ZE_RESULT_NOT_READY => Ok(false),
            code => check("zeEventQueryStatus", code).map(|()| true),
        }
    }

    fn set(&self) {
        // SAFETY: the event is ours. It fails only with the device, which then waits for nothing.
        unsafe { (self.ze.zeEventHostSignal)(raw(self.handle)) };
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: both are ours, and no queued command names them.
        unsafe {
            if self.handle != 0 {
                (self.ze.zeEventDestroy)(raw(self.handle));
            }
            (self.ze.zeEventPoolDestroy)(raw(self.pool));
        }
    }
}

/// USM, since a driver may read other host memory when a copy is appended.
impl Relay for Allocation {
    fn address(&self) -> usize {
        Allocation::address(self)
    }
}

pub(crate) struct ZeStream {
    ze: &'static Loader,
    pub(super) device: Device,
    list: usize,
    /// A list takes one thread at a time.
    appending: Arc<Mutex<()>>,
    is_ours: bool,
}

impl ZeStream {
    pub fn new(device: &Device) -> Result<Self, Fault> {
        let (mut made, mut list) = (Self::adopt(device, 0)?, null_mut());
        let wanted = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..Default::default()
        };
        let create = made.ze.zeCommandListCreateImmediate;
        // SAFETY: the device keeps its context, and the output is ours.
        let code =
            unsafe { create(raw(device.context()), raw(device.handle()), &wanted, &mut list) };
        check("zeCommandListCreateImmediate", code)?;
        (made.list, made.is_ours) = (list.expose_provenance(), true);
        Ok(made)
    }

    pub fn adopt(device: &Device, list: usize) -> Result<Self, Fault> {
        if device.backend() != Backend::LevelZero {
            return Err(fault(format!(
                "{device:?} has no command lists; give a Level Zero device"
            )));
        }
        let (ze, device) = (platform().map_err(fault)?.ze, device.clone());
        Ok(Self { ze, device, list, appending: Arc::default(), is_ours: false })
    }

    fn alone(&self) -> MutexGuard<'_, ()> {
        self.appending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// The caller is alone, and each event is 0 or outlives the command.
    unsafe fn barrier(&self, signal: usize, wait: usize) -> Result<(), Fault> {
        let (append, mut event) = (self.ze.zeCommandListAppendBarrier, raw(wait));
        let (count, waits) = if wait == 0 { (0, null_mut()) } else { (1, &raw mut event) };
        // SAFETY: the list is live, and the caller vouches for the rest.
        let code = unsafe { append(raw(self.list), raw(signal), count, waits) };
        check("zeCommandListAppendBarrier", code)
    }

    pub(super) fn between_barriers(
        &self,
        append: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let _alone = self.alone();
        // SAFETY: we are alone, and name no event.
        let barrier = || unsafe { self.barrier(0, 0) };
        barrier().and_then(|()| append()).and(barrier())
    }

    fn drain(&self) -> Result<(), Fault> {
        let end = self.flag()?;
        // SAFETY: the flag is kept until it is set, or the device is lost.
        unsafe { self.signal(&*end) }?;
        let event = raw(own::<Event>(&*end).handle);
        // SAFETY: the event is ours.
        check("zeEventHostSynchronize", unsafe {
            (self.ze.zeEventHostSynchronize)(event, u64::MAX)
        })
    }
}

impl Drop for ZeStream {
    fn drop(&mut self) {
        if self.is_ours && self.drain().is_ok() {
            // SAFETY: the list is ours, and has run all its commands.
            unsafe { (self.ze.zeCommandListDestroy)(raw(self.list)) };
        }
    }
}

impl Commands for ZeStream {
    fn backend(&self) -> Backend {
        Backend::LevelZero
    }

    fn handles(&self) -> (usize, usize) {
        (self.device.context(), self.list)
    }

    fn with_access(&self, act: &mut dyn FnMut()) -> Result<(), Fault> {
        let _alone = self.alone();
        act();
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool, Fault> {
        Ok(false)
    }

    /// Asking an event reports a lost device.
    fn check_health(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn direct(&self, memory: &Attributes) -> Option<Box<dyn Direct>> {
        let (device, appending) = (self.device.clone(), Arc::clone(&self.appending));
        let borrowed = Self { device, appending, is_ours: false, ..*self };
        Some(Box::new(ZeDirect::new(borrowed, memory)?))
    }

    fn flag(&self) -> Result<Box<dyn Flag>, Fault> {
        let one_visible = ze_event_pool_desc_t {
            stype: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            flags: 1,
            count: 1,
            ..Default::default()
        };
        let wanted = ze_event_desc_t {
            stype: ZE_STRUCTURE_TYPE_EVENT_DESC,
            signal: HOST_SCOPE,
            wait: HOST_SCOPE,
            ..Default::default()
        };
        let (ze, context) = (self.ze, raw(self.device.context()));
        let (mut pool, mut handle) = (null_mut(), null_mut());
        // SAFETY: the device keeps its context, and the output is ours.
        let code =
            unsafe { (ze.zeEventPoolCreate)(context, &one_visible, 0, null_mut(), &mut pool) };
        check("zeEventPoolCreate", code)?;
        let _device = self.device.clone();
        let mut event = Event { ze, pool: pool.expose_provenance(), handle: 0, _device };
        // SAFETY: the pool and the output are ours.
        check("zeEventCreate", unsafe { (ze.zeEventCreate)(pool, &wanted, &mut handle) })?;
        event.handle = handle.expose_provenance();
        Ok(Box::new(event))
    }

    fn relay(&self, len: usize) -> Result<Box<dyn Relay>, Fault> {
        Ok(Box::new(Allocation::new(&self.device, MemoryKind::LevelZeroHost, len)?))
    }

    unsafe fn signal(&self, flag: &dyn Flag) -> Result<(), Fault> {
        let _alone = self.alone();
        // SAFETY: we are alone, and the caller keeps the flag.
        unsafe { self.barrier(own::<Event>(flag).handle, 0) }
    }

    unsafe fn wait(&self, flag: &dyn Flag) -> Result<(), Fault> {
        let _alone = self.alone();
        // SAFETY: we are alone, and the caller keeps the flag.
        unsafe { self.barrier(0, own::<Event>(flag).handle) }
    }

    unsafe fn copy(&self, copies: &[Rect]) -> Result<(), Fault> {
        let (append, list) = (self.ze.zeCommandListAppendMemoryCopy, raw(self.list));
        self.between_barriers(|| {
            copies.iter().copied().flat_map(Rect::rows).try_for_each(|row| {
                let (to, from, len) = (row.to, raw::<c_void>(row.from), row.width);
                // SAFETY: we are alone, and the caller lends the ranges.
                let code = unsafe { append(list, raw(to), from, len, null_mut(), 0, null_mut()) };
                check("zeCommandListAppendMemoryCopy", code)
            })
        })
    }

    unsafe fn zero(&self, address: usize, len: usize) -> Result<(), Fault> {
        static ZERO: u8 = 0;
        let (append, list) = (self.ze.zeCommandListAppendMemoryFill, raw(self.list));
        self.between_barriers(|| {
            let zero = (&raw const ZERO).cast();
            // SAFETY: we are alone, and the caller lends the range.
            let code =
                unsafe { append(list, raw(address), zero, 1, len, null_mut(), 0, null_mut()) };
            check("zeCommandListAppendMemoryFill", code)
        })
    }
}
