//! The CUDA contexts that we work in, and noticing that the user has destroyed one.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use gpu_attr::Attributes;
use rankwire_core::Fault;

use super::api::{Api, Current, PORTABLE_AND_MAPPED, PointerAttribute, Status};
use super::kernels::Kernels;
use super::memory::Pool;
use crate::Uuid;
use crate::pages::Pages;

/// Every live context that we have met. Like CUDA's runtime, we keep primary ones for good:
/// giving anything back to the driver can wait for the user's kernels.
static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

/// A primary context, or one of the user's own.
pub(super) struct Context {
    pub api: &'static Api,
    pub handle: usize,
    pub device: c_int,
    pub uuid: Uuid,
    /// A primary context's handle stays valid, since we have retained it.
    pub is_primary: bool,
    /// Where our pool allocations come from, while there are any.
    pub pool: Mutex<Weak<Pool>>,
    pub kernels: Kernels,
    /// A page registered in this context, which the driver forgets when the context goes.
    /// Asking about it is safe, whereas a destroyed context's handle dangles.
    canary: usize,
    lost: AtomicBool,
}

impl Context {
    /// A device's primary context, made if need be.
    pub fn primary(api: &'static Api, device: c_int) -> Result<Arc<Self>, Fault> {
        Self::find_or_add(
            |known| known.is_primary && known.device == device,
            || {
                let mut handle = 0;
                // SAFETY: the output is ours, and names a live context once retained.
                unsafe {
                    api.primary_retain(&mut handle, device).check("open a device")?;
                    Self::new(api, handle)
                }
            },
        )
    }

    /// The context that some memory was allocated or mapped in.
    pub fn of(api: &'static Api, memory: &Attributes) -> Result<Arc<Self>, Fault> {
        let handle = memory.context();
        if handle == 0 {
            // Pool and virtual memory belong to a device, and any context on it can use them.
            return Self::primary(api, memory.device().unwrap_or(0) as c_int);
        }
        Self::find_or_add(
            |known| known.handle == handle,
            || {
                // Attributes can outlive their memory, and their context with it.
                if api.pointer(PointerAttribute::Context, memory.base()) != Ok(handle as u64) {
                    return Err(Fault::Gpu(format!(
                        "the CUDA memory at {:#x} has been freed, or its context destroyed",
                        memory.base()
                    )));
                }
                // SAFETY: the driver has just named this context as the owner of live memory.
                unsafe { Self::new(api, handle) }
            },
        )
    }

    /// The context of a stream. That of a default stream is the current one.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn of_stream(api: &'static Api, stream: usize) -> Result<Arc<Self>, Fault> {
        let mut handle = 0;
        // SAFETY: the output is ours, and names a context that lives as long as the stream.
        unsafe {
            api.stream_context(stream, &mut handle).check("find a stream's context")?;
            Self::of_handle(api, handle)
        }
    }

    /// # Safety
    /// `handle` is a live context.
    pub unsafe fn of_handle(api: &'static Api, handle: usize) -> Result<Arc<Self>, Fault> {
        // SAFETY: passed on.
        Self::find_or_add(|known| known.handle == handle, || unsafe { Self::new(api, handle) })
    }

    /// A live context that we have met, unless finding it would mean waiting.
    pub fn known(handle: usize) -> Option<Arc<Self>> {
        let contexts = CONTEXTS.try_lock().ok()?;
        contexts.iter().find(|known| known.handle == handle && !known.is_lost()).cloned()
    }

    fn find_or_add(
        is_wanted: impl Fn(&Self) -> bool,
        make: impl FnOnce() -> Result<Self, Fault>,
    ) -> Result<Arc<Self>, Fault> {
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        contexts.retain(|known| !known.is_lost());
        if let Some(known) = contexts.iter().find(|known| is_wanted(known)) {
            return Ok(known.clone());
        }
        let context = Arc::new(make()?);
        contexts.push(context.clone());
        Ok(context)
    }

    /// # Safety
    /// `handle` is a live context.
    unsafe fn new(api: &'static Api, handle: usize) -> Result<Self, Fault> {
        let (mut device, mut uuid, mut active, mut primary) = (0, Uuid::default(), 0, 0);
        let page = Pages::new(1)?;
        let canary = page.address();
        // SAFETY: the context is live, the outputs are ours, and the page is never unmapped.
        unsafe {
            let _current = Current::enter(api, handle)?;
            api.context_device(&mut device).check("find a context's device")?;
            // Only the later call tells the instances of a partitioned GPU apart.
            if !api.device_uuid(&mut uuid.0, device).is_ok() {
                api.device_uuid_v1(&mut uuid.0, device).check("identify a device")?;
            }
            // Retaining an inactive primary context would make one.
            api.primary_state(device, &mut 0, &mut active).check("inspect a device")?;
            if active != 0 {
                api.primary_retain(&mut primary, device).check("open a device")?;
                if primary != handle {
                    let _ = api.primary_release(device);
                }
            }
            api.host_register(canary, page.len(), PORTABLE_AND_MAPPED).check("pin host memory")?;
        }
        mem::forget(page);
        crate::exit::precede_drivers();
        let (is_primary, pool, lost) = (primary == handle, Mutex::default(), false.into());
        Ok(Self {
            api,
            handle,
            device,
            uuid,
            is_primary,
            pool,
            kernels: Kernels::default(),
            canary,
            lost,
        })
    }

    /// Whether the context has been destroyed or reset, with all that we made in it.
    pub fn is_lost(&self) -> bool {
        if !self.was_lost() && !self.has_canary() {
            self.lost.store(true, Ordering::Relaxed);
        }
        self.was_lost()
    }

    /// What [`Self::is_lost`] last said.
    #[inline]
    pub fn was_lost(&self) -> bool {
        self.lost.load(Ordering::Relaxed)
    }

    fn has_canary(&self) -> bool {
        let ask = || self.api.pointer(PointerAttribute::MemoryType, self.canary);
        match ask() {
            Ok(1..) => true,
            Err(Status::DEINITIALIZED) => false,
            // The answer may be about this thread's current context rather than ours.
            _ if self.is_primary => {
                // SAFETY: we have retained the context.
                let current = unsafe { Current::enter(self.api, self.handle) };
                current.is_ok() && !matches!(ask(), Ok(0) | Err(Status::CONTEXT_DESTROYED))
            }
            answer => answer.is_err(),
        }
    }

    /// Makes the context current, unless it is lost.
    pub fn enter(&self) -> Result<Current, Fault> {
        self.is_lost();
        self.reenter()
    }

    /// Like [`Self::enter`], for a caller with jobs in hand, whose memory proves the context live.
    #[inline]
    pub fn reenter(&self) -> Result<Current, Fault> {
        if self.was_lost() {
            return Err(Fault::Gpu("the CUDA context has been destroyed or reset".into()));
        }
        // SAFETY: the context was live when last checked, and may not be destroyed while in use.
        unsafe { Current::enter(self.api, self.handle) }
    }

    /// Whether kernels of this context reach some GPU memory.
    pub fn holds(&self, memory: &Attributes) -> bool {
        match memory.context() {
            0 => memory.device() == Some(self.device as u32),
            context => context == self.handle,
        }
    }

    /// Whether kernels see some pinned memory, ours or the user's, at the CPU's address for it.
    /// The context is current.
    pub fn maps(&self, address: usize) -> bool {
        let mut mapped = 0;
        // SAFETY: the output is ours, and the address is only looked up.
        let status = unsafe { self.api.host_device_pointer(&mut mapped, address, 0) };
        status.is_ok() && mapped == address
    }

    /// Whether the device has a `CUdevice_attribute`, or any of the given bits of it.
    pub fn supports(&self, attribute: u32, bits: u32) -> bool {
        let mut value = 0;
        // SAFETY: the output is ours. An attribute that the driver does not know stays 0.
        let _ = unsafe { self.api.device_attribute(&mut value, attribute, self.device) };
        value as u32 & bits != 0
    }
}

/// Makes a stream in the current context that waits for no other, not even the default one.
///
/// It has the highest priority, so that its kernels get the first free multiprocessor and it
/// does not share a hardware queue with the user's ordinary streams.
pub(super) fn create_stream(api: &Api, _current: &Current) -> Result<usize, Fault> {
    const NON_BLOCKING: u32 = 1;
    let (mut stream, mut highest) = (0, 0);
    // SAFETY: a context is current and the outputs are ours.
    unsafe {
        api.priority_range(&mut 0, &mut highest).check("find stream priorities")?;
        api.stream_create(&mut stream, NON_BLOCKING, highest).check("create a stream")?;
    }
    Ok(stream)
}

/// A stream for one blocking operation.
pub(super) struct Stream<'a> {
    api: &'static Api,
    pub handle: usize,
    current: PhantomData<&'a Current>,
}

impl<'a> Stream<'a> {
    pub fn new(api: &'static Api, current: &'a Current) -> Result<Self, Fault> {
        Ok(Self { api, handle: create_stream(api, current)?, current: PhantomData })
    }

    pub fn synchronize(&self) -> Result<(), Fault> {
        // SAFETY: the stream is ours and its context is current.
        unsafe { self.api.stream_synchronize(self.handle) }.check("finish a copy")
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        // SAFETY: the stream is ours and its context is current.
        let _ = unsafe { self.api.stream_destroy(self.handle) };
    }
}
